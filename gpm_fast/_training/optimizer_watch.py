"""Sees the steps of all optimisers, and warns of one that changes a protected model unattached."""

from collections.abc import Sequence
from functools import cache
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpm_fast._model.fsdp import sharded_parameters
from gpm_fast._model.names import joined, named_modules
from gpm_fast._model.patterns import covers
from gpm_fast._training.optimizers import held_optimizers, is_rehearsal, only_rounds, parameters_of
from gpm_fast._warnings import DriftWarning, warn

_watches: WeakSet["OptimizerWatch"] = WeakSet()


class OptimizerWatch:
    """Knows which optimisers one `GPM` has attached, and whether its loop restores by hand."""

    def __init__(self, model: nn.Module, exclude: Sequence[str]) -> None:
        self._model, self._exclude = model, exclude
        self._is_active = False
        self._attached: WeakSet[Optimizer] = WeakSet()
        self._dismissed: WeakSet[Optimizer] = WeakSet()  # These need no warning, or have had it.
        self._projections = self._restores = 0  # The user's own loop has made this many.
        self._at_last_step: WeakKeyDictionary[Optimizer, tuple[int, int, int]] = WeakKeyDictionary()
        _watches.add(self)

    def expect_attachment(self, is_active: bool, *, anew: bool = False) -> None:
        """Begin or end the watch. With `anew` there is a new memory, and earlier steps are void."""
        self._is_active = is_active
        if is_active:
            _install_global_hook()
        if anew:
            self._projections = self._restores = 0
            self._at_last_step.clear()

    def note_attached(self, optimizer: Optimizer) -> None:
        others = [watch for watch in _watches if watch is not self and optimizer in watch._attached]
        trained = set(parameters_of(optimizer))
        if any(trained & self._protected() & other._protected() for other in others):
            warn(
                DriftWarning,
                "the optimiser is already attached to another GPM of the same layers, and each "
                "will undo the other's restore; record all tasks with one GPM, or remove() the "
                "other's handle",
            )
        self._attached.add(optimizer)

    def note_removed(self, optimizer: Optimizer) -> None:
        self._attached.discard(optimizer)
        self._dismissed |= [optimizer, *held_optimizers(optimizer)]

    def note_manual_call(self, *, restores: bool) -> None:
        """Note that the user's loop projects or restores by itself."""
        self._projections += not restores
        self._restores += restores

    def _see_unattached_step(self, optimizer: Optimizer) -> None:
        if not self._is_active or optimizer in self._dismissed or is_rehearsal(optimizer):
            return
        projections, restores, unrestored = self._at_last_step.get(optimizer, (0, 0, 0))
        unrestored = unrestored + 1 if restores == self._restores else 0
        self._at_last_step[optimizer] = (self._projections, self._restores, unrestored)
        # This step's restore is still to come, and an interrupt may have cost the last one.
        may_go_on = unrestored <= 2 or only_rounds(optimizer)
        if not unrestored or (projections != self._projections and may_go_on):
            return
        self._dismissed.add(optimizer)
        protected = self._protected()
        if any(p.requires_grad and p in protected for p in parameters_of(optimizer)):
            warn(
                DriftWarning,
                f"this {type(optimizer).__name__} changes a model that a GPM protects, but is not "
                "attached to it, so nothing is protected; call gpm.attach(optimizer) for every new "
                "optimiser and for a copy of one, or gpm.restore_weights() after each step",
            )

    def _protected(self) -> set[Tensor]:
        shards = sharded_parameters(self._model)
        return {
            shards.get((module, name), parameter)
            for path, module in named_modules(self._model)
            for name, parameter in module.named_parameters(recurse=False)
            if not any(covers(pattern, joined(path, name)) for pattern in self._exclude)
        }


@cache
def _install_global_hook() -> None:
    register_optimizer_step_pre_hook(torch.compiler.disable(_see_step))


def _see_step(optimizer: Optimizer, *_: object) -> None:
    watches = [watch for watch in _watches if watch._is_active]
    if any(optimizer in watch._attached for watch in watches):
        return
    if not any(optimizer in held_optimizers(o) for watch in watches for o in watch._attached):
        for watch in watches:
            watch._see_unattached_step(optimizer)
