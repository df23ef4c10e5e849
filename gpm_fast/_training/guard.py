"""Applies the memory to the model as it now is."""

import warnings
from collections.abc import Container, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from gpm_fast._peers import Group, Peers
from gpm_fast._projection.agreement import Likeness, check_alike
from gpm_fast._projection.shards import is_dtensor
from gpm_fast._training.adapters import settle
from gpm_fast._training.anchoring import Anchoring
from gpm_fast._training.inventory import Site, take_inventory
from gpm_fast._training.memory import Memory
from gpm_fast._training.module_hooks import ModuleHooks
from gpm_fast._training.refusals import check_model
from gpm_fast._training.survival import Survival
from gpm_fast._warnings import CoverageWarning


class _SameInCopies(NamedTuple):
    group: "Group | None"

    def __deepcopy__(self, _: object) -> "_SameInCopies":
        return self


class Guard:
    """Its steps take the ids of the parameters that may move, or None for all."""

    def __init__(
        self, model: nn.Module, exclude: Sequence[str], backend: str | None, group: "Group | None"
    ) -> None:
        self.model = model
        self.memory = Memory()
        self.inventory = take_inventory(model, exclude, self.memory.bypassed)
        self.survival: Survival | None = None
        self.restarts = 0  # how often all the anchors were given up
        self._exclude = exclude
        self._backend = backend
        self._group = _SameInCopies(group)
        self._hooks = ModuleHooks()
        self._anchoring: Anchoring | None = None
        self._anchoring_is_checked = False
        self._up_bases: dict[Tensor, Tensor] = {}  # by LoRA's B; an adapter not here is unsettled

    def __getstate__(self) -> dict[str, object]:
        """A copy takes anchors of its own."""
        return vars(self) | {"_anchoring": None, "_up_bases": {}}

    @property
    def peers(self) -> Peers:
        """Looked up at each use: a Trainer may start torch.distributed after this was made."""
        return Peers(self._group.group)

    def refresh(self) -> None:
        """Find the modules by name again: users replace heads and add adapters."""
        inventory = take_inventory(self.model, self._exclude, self.memory.bypassed)
        self.memory.follow(self.inventory.sites, inventory.sites)
        self.inventory = inventory
        self._anchoring_is_checked = False

    def engage(self) -> None:
        check_model(self.model)
        self.refresh()
        if self.memory.recordings:
            self._hooks.install(self.inventory)
        else:
            self._hooks.remove()

    def disengage(self) -> None:
        self._hooks.remove()
        self.outdate_anchors()  # without the hooks, a load would go unseen

    def outdate_anchors(self) -> None:
        self._up_bases = {}
        self.restarts += 1
        if self._anchoring:
            self._anchoring.outdate()

    def settle_adapters(self, again: bool = False) -> None:
        adapters = self.inventory.adapters
        if not again and all(adapter.up.weight in self._up_bases for adapter in adapters):
            return
        before = self._up_bases
        self._up_bases = {
            a.up.weight: settle(a, self.memory.entry(a.base).basis, self.peers) for a in adapters
        }
        self._anchoring_is_checked = False
        anchored = [a for a in adapters if self._up_bases[a.up.weight].shape[1]]
        if any(a.up.weight not in before or not before[a.up.weight].shape[1] for a in anchored):
            message = (
                f"{len(anchored)} LoRA adapters, first {anchored[0].base.label}, already act on "
                "the protected inputs, so they are anchored as they stand and B can barely learn; "
                "merge them (merge_and_unload) and add a new adapter"
            )
            warnings.warn(message, CoverageWarning, stacklevel=3)

    def anchoring(self) -> Anchoring:
        anchoring = self._anchoring
        if anchoring is None or not self._anchoring_is_checked or anchoring.has_moved():
            everywhere = self._bases()
            sites = [site for site, basis in everywhere.items() if basis.shape[1]]
            bases = [everywhere[site] for site in sites]
            if anchoring is None or not anchoring.serves(sites, bases):
                anchoring = self._anchoring = Anchoring(sites, bases, self._backend)
            anchoring.sites = sites
            self._anchoring_is_checked = True
        return anchoring

    def check_peers_remember(self) -> None:
        """A rank with no memory would step freely, while the others wait for it."""
        own = {"the model": Likeness({"recordings": self.memory.recordings}, 0)}
        check_alike(self.peers, self.peers.each(lambda: own))

    def agree_ahead(self) -> None:
        """So that even the first step sends nothing. Adapters are not settled until they train."""
        are_settled = all(a.up.weight in self._up_bases for a in self.inventory.adapters)
        if self.peers.are_several and self.memory.recordings and are_settled:
            self.anchoring().agree(self.peers)

    def begin_step(self, moving: Container[int] | None) -> None:
        adapters = self.inventory.adapters
        self.settle_adapters(again=bool(self._hooks.loaded))
        anchoring = self.anchoring()
        if self._hooks.loaded:
            anchoring.outdate(self._hooks.loaded)
            self._hooks.loaded.clear()
        changed = anchoring.changed(moving)
        if downs := [a.down for a in adapters if a.down in changed]:
            # Only some ranks may see a shard change, and settling needs them all.
            if any(is_dtensor(s.weight) and anchoring.is_anchored(changed[s]) for s in downs):
                raise RuntimeError(
                    "a sharded LoRA adapter was changed between steps; call gpm.reanchor() on "
                    "every rank after such a change"
                )
            self.settle_adapters(again=True)
            anchoring = self.anchoring()
            changed = anchoring.changed(moving)
        if not anchoring.is_agreed:
            anchoring.agree(self.peers)
        anchoring.accept(changed, moving)

    def confine_gradients(self, moving: Container[int] | None) -> None:
        self.anchoring().project_gradients(moving, self.survival)
        for _, parameter, _ in self.inventory.held:
            if moving is None or id(parameter) in moving:
                parameter.grad = None

    def expect_new_gradients(self) -> None:
        if self.survival:
            self.survival.rearm()

    def end_step(self, moving: Container[int] | None, *, restore: bool = True) -> None:
        anchoring = self.anchoring()
        (anchoring.restore_weights if restore else anchoring.note_weights)(moving)
        self.expect_new_gradients()

    def _bases(self) -> dict[Site, Tensor]:
        bases = {site: self.memory.entry(site).basis for site in self.inventory.sites}
        for base, down, up in self.inventory.adapters:
            bases[down] = bases[base]
            if up.weight in self._up_bases:
                bases[up] = self._up_bases[up.weight] = self._up_bases[up.weight].to(
                    up.basis_device
                )
        return bases
