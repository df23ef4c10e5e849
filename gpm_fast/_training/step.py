"""`ProtectedStep`: project the gradients before an update, and restore the weights after it."""

from collections.abc import Collection, Container, Mapping, Sequence

import torch
from torch import Tensor, nn

from gpm_fast._distributed.dtensor import is_dtensor, local_part
from gpm_fast._distributed.group import Processes
from gpm_fast._memory import anchors
from gpm_fast._memory.memory import Memory
from gpm_fast._memory.tolerances import HALF_TOLERANCES, margin, tolerance
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import Site
from gpm_fast._projection.plan import Anchor
from gpm_fast._training.batched import Rows
from gpm_fast._training.gradient_stats import GradientStats
from gpm_fast._training.habits import ChangeLog
from gpm_fast._training.held import HeldTensors
from gpm_fast._training.lora import is_new, prepare_adapters
from gpm_fast._training.projected import ProjectedWeights, Selection
from gpm_fast._training.sampling import Sampler

_STEPS_PER_RARE_RESTORE = 64


class ProtectedStep:
    """Applies one memory to one scan of the model, and owns all the state between steps.

    A weight that was changed between steps is anchored as it then is, so that no restore undoes a
    merge or a load. Anchoring all weights at every step would let rounding pile up in bf16.
    """

    def __init__(
        self, scan: ModelScan, memory: Memory, backend: str | None, stats: GradientStats
    ) -> None:
        self.scan = scan
        self.is_open = False  # It is set from `project` until `restore`.
        self.may_have_been_cast = False  # The last `project` met weights with half's few digits.
        self._bases = {site: memory.entry(site).basis for site in scan.sites}
        self._backend = backend
        self._stats = stats
        self._held = HeldTensors(scan)
        self._up_bases: dict[Site, Tensor] = {}
        self._adapters_are_prepared = False
        self._changes = ChangeLog()
        self._steps = 0
        self._build()

    def serves(self, scan: ModelScan, memory: Memory) -> bool:
        """Return whether nothing that this step was made from has changed."""
        if scan.identity() != self.scan.identity():
            return False
        pairs = zip(self._bases.values(), (memory.entry(s).basis for s in scan.sites), strict=True)
        return all(old is new or old.shape[1] == new.shape[1] == 0 for old, new in pairs)

    def describe(self) -> str:
        return self.projected.describe()

    def invalidate(self, modules: Container[nn.Module] | None = None) -> None:
        """Have the next step take these modules' tensors as they then are; by default, all."""
        for at, own in enumerate(self.projected.modules):
            if modules is None or any(module in modules for module in own):
                self._stale.add(at)
                self._first_anchors.pop(at, None)
        ups = (module for adapter in self.scan.adapters for module in adapter.up.modules)
        if modules is None or any(module in modules for module in ups):
            self._adapters_are_prepared = False
        if modules is None:
            self.is_open, self._steps = False, 0
        self._changes.forget()
        self._held.forget()

    def prepare(self, processes: Processes) -> None:
        """Prepare the adapters, and choose kernels with the other processes, if not yet done."""
        if not self._adapters_are_prepared:
            before = self._up_bases
            self._up_bases = prepare_adapters(self.scan.adapters, self._bases, processes, before)
            if before or self._up_bases:
                self._build()
        self.projected.synchronize(processes)

    def project(
        self, selection: Selection, processes: Processes, memory: Memory
    ) -> dict[Site, Tensor]:
        """Open a step: project the gradients, drop the held ones, and anchor what needs it.

        Return the anchors that the memory should keep from now on.
        """
        with torch.no_grad():  # After backward(create_graph=True), gradients require grad.
            self.prepare(processes)
            self._adapters_are_prepared = True
            changes, self.may_have_been_cast = self._find_changes(processes), False
            self.projected.project(selection, changes, self._stats)
            self._held.drop_gradients(selection)
            levels = changes.tolist()  # This is the step's one wait for a GPU.
            taken = self._follow_changes(levels, memory) if any(levels) else {}
            self._held.remember(self._samples[len(self.projected.weights) :])
        self.is_open = self._adapters_are_prepared
        return taken if self.is_open else taken | self.project(selection, processes, memory)

    def project_again(self, selection: Selection) -> None:
        """Project the gradients that a closure has made within an open step."""
        self._stats.expect_new_gradients()
        with torch.no_grad():
            self.projected.project(selection, None, self._stats)
            self._held.drop_gradients(selection)

    def restore(self, selection: Selection, *, rarely: bool = False, nearest: bool = False) -> None:
        """Close a step. With `rarely` the update only rounds W M, so few steps need a restore.

        Half-precision weights are rounded stochastically, unless `nearest` is set.
        """
        self._steps += 1
        if not rarely or self._steps % _STEPS_PER_RARE_RESTORE == 0:
            self.projected.restore(self.projected.trainable(selection), nearest=nearest)
        if (count := len(self.projected.weights)) and len(self._samples):
            # What is held keeps its sample from before the update, which must not change it.
            self._sampler.follow(self._watched())
            self._sampler.take_next_turn()
            self._samples[:count] = self._sampler.gather()[:count]
        self.is_open = False
        self._stats.expect_new_gradients()

    def restore_all(self) -> None:
        """Close a step, and also undo the changes by hand that have been warned of."""
        habits = set(self._changes.habitual())
        undone = [at for at in self._first_anchors if self.projected.labels[at] in habits]
        self.projected.set_anchors({at: self._first_anchors.pop(at) for at in undone})
        self.restore(None)
        self._held.put_back(habits=habits, accepted=set(self._changes.names) - habits)
        self._changes.forget(habits)

    def align(self, copies: Mapping[int, Tensor]) -> None:
        """Make second copies of the parameters, by their ids, agree with what is protected."""
        self.projected.align(copies)
        self._held.align(copies)

    def restore_copies(self, copies: Mapping[int, Tensor]) -> None:
        """Restore second copies of the weights, given by the weights' ids, to the same anchors."""
        tensors, anchored = self.projected.like_weights(copies), self.projected.anchors.entries
        self.projected.restore([t if at in anchored else None for at, t in enumerate(tensors)])

    def _build(self) -> None:
        downs = {adapter.down: self._bases[adapter.base] for adapter in self.scan.adapters}
        own = {site: basis for site, basis in self._bases.items() if site.is_projected}
        new_rows = [
            Rows(r, self._bases[r.head] if r.head else None)
            for r in self.scan.tensors
            if r.free_rows
        ]
        self.projected = ProjectedWeights(own | downs | self._up_bases, new_rows, self._backend)
        self._stale = set(range(len(self.projected.weights)))  # These get anchors once they train.
        self._first_anchors: dict[int, Anchor] = {}  # These held before the changes by hand.
        self._sampler = Sampler(len(self.projected.weights))
        self._samples = torch.zeros(0)

    def _watched(self) -> list[Tensor]:
        tensors = [*self.projected.weights, *self._held.tensors()]
        return list(map(local_part, tensors)) if self.scan.is_sharded else tensors

    def _find_changes(self, processes: Processes) -> Tensor:
        """Return, without waiting, 1 for each tensor that changed, and inf for each stale one."""
        if not (watched := self._watched()):
            return torch.zeros(0)
        if self._sampler.follow(watched):
            if self.projected.has_moved():
                self._build()
                self.projected.synchronize(processes)
                self._sampler.follow(watched)
            self._stale |= self.projected.reshaped()
        samples = self._sampler.gather()
        last = self._samples.to(samples.device) if len(self._samples) else samples
        changes, self._samples = (samples != last).any(dim=1).float(), samples
        trainable = self.projected.trainable(None) if self._stale else []
        if stale := [at for at in self._stale if trainable[at] is not None]:
            rows = torch.tensor(stale, device="cpu").to(changes.device, non_blocking=True)
            changes.index_fill_(0, rows, torch.inf)
        return changes

    def _follow_changes(self, levels: Sequence[float], memory: Memory) -> dict[Site, Tensor]:
        projected, count = self.projected, len(self.projected.weights)
        stale = {at for at, level in enumerate(levels) if level == torch.inf}
        changed = {at for at in projected.anchors.entries if levels[at]} - stale
        if self.is_open:  # The last step was cut short, or this one runs inside another.
            projected.restore(projected.only(changed))
            changed = set()
        new = projected.take_anchors(stale | changed)
        drifts = projected.drifts({at: new[at] for at in sorted(changed)})
        # A change within rounding, as by averaging, keeps the old anchor.
        moved = [at for at, drift in drifts.items() if drift > _tolerance(new[at])]
        taken = self._use_kept_anchors({at: new[at] for at in sorted(stale)}, memory)
        self._first_anchors = {
            at: projected.anchors.entries[at] for at in moved
        } | self._first_anchors
        projected.set_anchors({at: new[at] for at in [*stale, *moved]})
        self._stale -= stale
        labels = [projected.labels[at] for at in self._without_new_adapters(moved)]
        held = self._held.moved(levels[count:], self._samples[count:])
        touched = [projected.labels[at] for at in sorted(changed.difference(moved))]
        self._changes.note([*labels, *held], touched, self._steps, self._held)
        wide = [at for at in [*stale, *moved] if projected.weights[at].itemsize > 2]
        self.may_have_been_cast = bool(wide) and _fits_half(self._samples.cpu()[wide])
        return taken

    def _use_kept_anchors(self, new: Mapping[int, Anchor], memory: Memory) -> dict[Site, Tensor]:
        """Give half-precision weights the anchors that they had before their latest rounding."""
        taken: dict[Site, Tensor] = {}
        # A new adapter's A M is 0 but for rounding.
        downs = {
            a.down: self._bases[a.base] for a in self.scan.adapters if a.up not in self._up_bases
        }
        for at, anchor in new.items():
            sites = self.projected.members[at]
            if not sites or anchor.dtype not in HALF_TOLERANCES:
                continue
            first = sites[0]
            if (basis := downs.get(first, self._bases.get(first))) is None:
                continue
            if first in downs:
                # At k = d the anchor of a single layer is the weight itself.
                if anchor.values is not None and (len(sites) > 1 or basis.shape[1] < len(basis)):
                    anchor.values.zero_()
            elif anchors.keeps_anchor(first, basis, self.scan):  # An empty shard takes part too.
                own = {site: anchors.current(site, memory.entry(site)) for site in sites}
                self.projected.fill_anchor(at, anchor, [*own.values()])
                taken |= own
        return taken

    def _without_new_adapters(self, moved: Collection[int]) -> list[int]:
        """Return the moved weights, less those of adapters that start anew and so change nothing.

        Any adapter whose A has moved is marked, to be prepared again.
        """
        weights = self.projected.weights
        changed = {weights[at] for at in moved}
        adapters = {a.up: a for a in self.scan.adapters if a.down.weight in changed}.values()
        if any(is_dtensor(adapter.down.weight) for adapter in adapters):
            # Only some processes may see a shard change, and preparing needs them all.
            raise RuntimeError(
                "a sharded LoRA adapter was changed between steps; call gpm.reanchor() on "
                "every process after such a change"
            )
        if adapters:
            self._adapters_are_prepared = False
            downs = {adapter.down.weight for adapter in adapters}
            self._stale |= {at for at, weight in enumerate(weights) if weight in downs}
        restarted = {site.weight for adapter in adapters if is_new(adapter) for site in adapter}
        return [at for at in moved if weights[at] not in restarted]


def _tolerance(anchor: Anchor) -> float:
    return tolerance(anchor.dtype) * margin(0 if anchor.values is None else anchor.values.numel())


def _fits_half(samples: Tensor) -> bool:
    """Return whether bf16 or fp16 holds all the values of any row exactly."""
    is_exact = [(samples.to(dtype) == samples).all(dim=1) for dtype in (torch.bfloat16, torch.half)]
    return bool(torch.stack(is_exact).any())
