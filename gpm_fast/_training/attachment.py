"""The hooks around an optimiser's step."""

import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.optim import LBFGS, Optimizer

from gpm_fast._training.fsdp import own_parameters
from gpm_fast._training.guard import Guard
from gpm_fast._training.plain_sgd import STEPS_PER_RESTORE, only_rounds
from gpm_fast._training.refusals import check_holds_model, check_optimizer
from gpm_fast._warnings import CoverageWarning

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def parameter_ids(optimizer: Optimizer) -> set[int]:
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def stepping_optimizer(optimizer: Optimizer) -> Optimizer:
    """Accelerate's and Lightning's wrappers pass for optimisers, but have no hooks of their own."""
    check_optimizer(optimizer)
    check_optimizer(inner := getattr(optimizer, "optimizer", None))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; expected a torch optimiser")
    if "_optimizer_step_pre_hooks" in vars(optimizer):
        return optimizer
    if not isinstance(inner, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} fires no step hooks; attach the one it wraps")
    return stepping_optimizer(inner)


class Attachment:
    """What `GPM.attach` returns."""

    def __init__(
        self, guard: Guard, optimizer: Optimizer, on_remove: Callable[["Attachment"], None]
    ) -> None:
        self._guard = guard
        self._on_remove = on_remove
        self._moving = parameter_ids(optimizer)
        self._recordings = 0
        self._unrestored = 0  # steps
        self._restarts = guard.restarts
        kinds = (kind for kind in type(optimizer).__mro__ if kind is not Optimizer)
        steps = (inspect.unwrap(vars(kind)["step"]) for kind in kinds if "step" in vars(kind))
        self._step_codes = {getattr(step, "__code__", None) for step in steps}
        self._hooks = [
            optimizer.register_step_pre_hook(self._before_step),
            optimizer.register_step_post_hook(self._after_step),
        ]

    def remove(self) -> None:
        """Let the optimiser step freely again. The bases stay."""
        for hook in self._hooks:
            hook.remove()
        self._on_remove(self)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        guard = self._guard
        if not guard.memory.recordings or self._is_within_step(optimizer):
            return None
        if (moving := parameter_ids(optimizer)) != self._moving:
            check_holds_model(optimizer, guard.model)  # a wrapper may have swapped them since
            guard.engage()
            self._moving = moving
            self._note_strangers(optimizer)
        elif self._recordings != guard.memory.recordings:
            self._note_strangers(optimizer)
        if self._recordings != guard.memory.recordings and isinstance(optimizer, LBFGS):
            optimizer.state.clear()  # its history would move parameters that have no gradient
        self._recordings = guard.memory.recordings
        guard.begin_step(moving)
        guard.confine_gradients(moving)
        # A closure makes new gradients inside the step. The optimiser itself is args[0].
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._run_closure, kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._run_closure, args[1]), *args[2:]), kwargs
        return None

    def _note_strangers(self, optimizer: Optimizer) -> None:
        known = set(map(id, own_parameters(self._guard.model)))
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        if strangers := [p for p in parameters if id(p) not in known and p.requires_grad]:
            message = (
                f"the optimiser also trains {len(strangers)} parameters that are not in GPM's "
                "model, and nothing protects against those; make the GPM on the outermost "
                "module, and exclude what should train freely"
            )
            warnings.warn(message, CoverageWarning, stacklevel=2)

    def _is_within_step(self, optimizer: Optimizer) -> bool:
        """`super().step()` fires the hooks again, and would have half an update taken for a merge.

        The call stack tells; a flag would stay set after a step that raised.
        """
        frame = inspect.currentframe() if len(self._step_codes) > 1 else None
        while frame:
            code = frame.f_code
            if code in self._step_codes and frame.f_locals.get(code.co_varnames[0]) is optimizer:
                return True
            frame = frame.f_back
        return False

    def _run_closure(self, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._guard.expect_new_gradients()
        self._guard.confine_gradients(self._moving)
        return loss

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if self._guard.memory.recordings:
            if self._restarts != self._guard.restarts:  # so that all ranks restore in one step
                self._restarts, self._unrestored = self._guard.restarts, 0
            period = STEPS_PER_RESTORE if only_rounds(optimizer) else 1
            self._unrestored = (self._unrestored + 1) % period
            self._guard.end_step(self._moving, restore=not self._unrestored)
            # torch.distributed.checkpoint loads only optimisers with an entry for each parameter.
            for _name, parameter, _why in self._guard.inventory.held if optimizer.state else ():
                if id(parameter) in self._moving and parameter.requires_grad:
                    optimizer.state.setdefault(parameter, {})
