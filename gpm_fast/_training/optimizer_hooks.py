"""The hooks around an optimiser's step."""

from collections.abc import Callable
from functools import partial
from inspect import unwrap
from typing import TYPE_CHECKING, Any
from weakref import ref

from torch import Tensor
from torch.compiler import disable
from torch.optim import LBFGS, Optimizer

from gpm_fast._model.unsupported import check_holds_model
from gpm_fast._training import optimizers
from gpm_fast._training.adamw import AdamW
from gpm_fast._training.fused_update import FusedUpdate
from gpm_fast._training.optimizer_checks import warn_of_foreign_parameters, warn_of_futility
from gpm_fast._training.step import ProtectedStep

if TYPE_CHECKING:
    from gpm_fast._training.gpm import GPM

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Attachment:
    """What `GPM.attach` returns."""

    def __init__(self, gpm: "GPM", optimizer: Optimizer) -> None:
        self._gpm = gpm
        self._optimizer = ref(optimizer)
        self._ids = _parameter_ids(optimizer)
        self._selection = frozenset(self._ids)
        self._introduced: ProtectedStep | None = None
        self._stepped: ProtectedStep | None = None
        self._recordings = 0  # The memory had this many at the last step.
        self._fused: FusedUpdate | None = None
        self._projected = self._restored = self._selection  # The hooks serve these in this step.
        self._unrecorded: list[Tensor] = []  # These are frozen, and need a warning if they thaw.
        self._eager_update = disable(self._update)  # torch.compile cannot trace raw addresses.
        self._hooks = []
        # A wrapper such as SAM may step the optimiser inside it without a step of its own.
        for stepping in [optimizer, *optimizers.inner_optimizers(optimizer)]:
            self._hooks.append(stepping.register_step_pre_hook(disable(self._before_step)))
            self._hooks.append(stepping.register_step_post_hook(disable(self._after_step)))

    def remove(self) -> None:
        """Let the optimiser step freely again. The bases stay."""
        for hook in self._hooks:
            hook.remove()
        if isinstance(optimizer := self._optimizer(), AdamW):
            optimizer._fused_updates.pop(self, None)
        self._gpm._detach(self)

    def _introduce(self, step: ProtectedStep) -> None:
        """Do what the optimiser needs once for each new memory or scan."""
        if self._introduced is not step and (optimizer := self._optimizer()):
            self._unrecorded = warn_of_futility(optimizer, step.scan, self._gpm._memory)
            self._introduced = step
            self._align(step)

    def _align(self, step: ProtectedStep) -> None:
        if isinstance(optimizer := self._optimizer(), AdamW):
            optimizer._anchors.clear()  # They belong to an earlier memory.
        if optimizer:
            for copies in optimizers.second_copies(optimizer):
                step.align(copies)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        gpm = self._gpm
        if isinstance(optimizer, AdamW):
            optimizer._fused_updates.pop(self, None)  # A step may have failed before it was used.
        if not gpm._memory.recordings:
            return None
        if (ids := _parameter_ids(optimizer)) != self._ids:
            check_holds_model(optimizer, gpm._model)  # A wrapper may have swapped them since.
            gpm._update()
            self._ids, self._selection = ids, frozenset(ids)
            self._introduced = self._stepped = self._fused = None
        elif self._stepped is None:
            gpm._follow_parameters()  # Frozen ones may have been quantised since `attach`.
        step = gpm._begin_step(optimizer)
        if any(weight.requires_grad for weight in self._unrecorded):
            self._unrecorded = warn_of_futility(optimizer, step.scan, gpm._memory)
        if step is not self._stepped:
            self._introduce(step)
            warn_of_foreign_parameters(optimizer, gpm._model)
            if self._recordings != gpm._memory.recordings and isinstance(optimizer, LBFGS):
                optimizer.state.clear()  # Its history would move parameters that have no gradient.
            step.projected.forget_whole_steps(self._selection)
            self._stepped, self._recordings = step, gpm._memory.recordings
        self._projected = self._restored = self._selection
        if isinstance(optimizer, AdamW) and not self._is_observed(optimizer):
            self._projected -= self._fused_update(step).deferred
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        # A closure may add to the gradients and clip them, which must come before the projection.
        waits = callable(closure) and optimizers.calls_closure_first(optimizer)
        gpm._project(step, () if waits else self._projected)
        if isinstance(optimizer, AdamW):
            optimizer._fused_updates[self] = partial(self._eager_update, step)
        # A closure makes new gradients inside the step. The optimiser itself is args[0].
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._run_closure, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._run_closure, args[1]), *args[2:]), kwargs
        return None

    def _is_observed(self, optimizer: Optimizer) -> bool:
        """Return whether other code may see the gradients, or change the weights, within a step."""
        has_own_step = unwrap(type(optimizer).step) is not unwrap(AdamW.step)
        return has_own_step or self._gpm._stats.is_enabled or optimizers.has_other_hooks(optimizer)

    def _fused_update(self, step: ProtectedStep) -> FusedUpdate:
        if self._fused is None or self._fused.projected is not step.projected:
            self._fused = FusedUpdate(step.scan.model, step.projected, self._selection)
        return self._fused

    def _update(self, step: ProtectedStep, optimizer: AdamW) -> frozenset[int]:
        is_observed = self._is_observed(optimizer)
        updated = self._fused_update(step).run(optimizer, is_observed=is_observed)
        self._restored = self._selection if is_observed else self._selection - updated
        return updated

    def _forecast(self, step: ProtectedStep) -> None:
        if isinstance(optimizer := self._optimizer(), AdamW):
            self._fused_update(step).forecast(optimizer, is_observed=self._is_observed(optimizer))

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        if self._stepped:
            self._stepped.project_again(self._projected)
        return loss

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not (self._gpm._memory.recordings and (step := self._stepped)):
            return
        for copies in optimizers.second_copies(optimizer):
            step.restore_copies(copies)
        step.restore(self._restored, rarely=optimizers.only_rounds(optimizer))
        # torch.distributed.checkpoint loads only optimisers with an entry for each parameter.
        if 0 < len(optimizer.state) < len(self._ids):
            for _name, parameter, _reason in step.scan.held:
                if id(parameter) in self._selection and parameter.requires_grad:
                    optimizer.state.setdefault(parameter, {})


def _parameter_ids(optimizer: Optimizer) -> list[int]:
    return list(map(id, optimizers.parameters_of(optimizer)))
