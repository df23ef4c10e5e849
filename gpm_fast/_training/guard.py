"""Applies the memory to the model as it now is."""

from collections.abc import Container, Sequence

from torch import nn

from gpm_fast._training.anchoring import Anchoring
from gpm_fast._training.inventory import take_inventory
from gpm_fast._training.memory import Memory
from gpm_fast._training.module_hooks import ModuleHooks


class Guard:
    """Its steps take the ids of the parameters that may move, or None for all."""

    def __init__(self, model: nn.Module, exclude: Sequence[str], backend: str | None) -> None:
        self.model = model
        self.memory = Memory()
        self.inventory = take_inventory(model, exclude, self.memory.bypassed)
        self._exclude = exclude
        self._backend = backend
        self._hooks = ModuleHooks()
        self._anchoring: Anchoring | None = None
        self._anchoring_is_checked = False

    def refresh(self) -> None:
        """Find the modules by name again: users replace heads and add adapters."""
        inventory = take_inventory(self.model, self._exclude, self.memory.bypassed)
        self.memory.follow(self.inventory.sites, inventory.sites)
        self.inventory = inventory
        self._anchoring_is_checked = False

    def engage(self) -> None:
        self.refresh()
        if self.memory.recordings:
            self._hooks.install(self.inventory)

    def disengage(self) -> None:
        self._hooks.remove()
        self.outdate_anchors()  # without the hooks, a load would go unseen

    def outdate_anchors(self) -> None:
        if self._anchoring:
            self._anchoring.outdate()

    def anchoring(self) -> Anchoring:
        anchoring = self._anchoring
        if anchoring is None or not self._anchoring_is_checked or anchoring.has_moved():
            everywhere = {site: self.memory.entry(site).basis for site in self.inventory.sites}
            sites = [site for site, basis in everywhere.items() if basis.shape[1]]
            bases = [everywhere[site] for site in sites]
            if anchoring is None or not anchoring.serves(sites, bases):
                anchoring = self._anchoring = Anchoring(sites, bases, self._backend)
            anchoring.sites = sites
            self._anchoring_is_checked = True
        return anchoring

    def begin_step(self, moving: Container[int] | None) -> None:
        anchoring = self.anchoring()
        if self._hooks.loaded:
            anchoring.outdate(self._hooks.loaded)
            self._hooks.loaded.clear()
        anchoring.accept_changes(moving)

    def confine_gradients(self, moving: Container[int] | None) -> None:
        self.anchoring().project_gradients(moving)
        for _, parameter, _ in self.inventory.held:
            if moving is None or id(parameter) in moving:
                parameter.grad = None

    def end_step(self, moving: Container[int] | None) -> None:
        self.anchoring().restore_weights(moving)
