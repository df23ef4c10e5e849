"""The hooks around an optimiser's step."""

from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import ref

from torch import Tensor
from torch.compiler import disable
from torch.optim import LBFGS, Optimizer

from gpm_fast._memory.tolerances import HALF_TOLERANCES
from gpm_fast._model.unsupported import check_holds_model
from gpm_fast._torch_compat import fires_step_hooks, register_first_post_hook
from gpm_fast._training import optimizer_checks as checks
from gpm_fast._training import optimizers
from gpm_fast._training.adamw import rule_of
from gpm_fast._training.fused import Closure, FusedUpdate, Takeover, update_halves
from gpm_fast._training.step import Fusion, ProtectedStep, Selection

if TYPE_CHECKING:
    from gpm_fast._training.gpm import GPM

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Attachment:
    """What `GPM.attach` returns."""

    def __init__(self, gpm: "GPM", optimizer: Optimizer) -> None:
        self._gpm = gpm
        self._optimizer = ref(optimizer)
        self._ids = _parameter_ids(optimizer)
        self._selection: Selection = ()
        self._introduced: ProtectedStep | None = None
        self._stepped: ProtectedStep | None = None
        self._recordings = 0  # The memory had this many at the last step.
        self._fused: FusedUpdate | None = None
        self._projected: Selection = ()
        self._restored: Selection = ()
        self._unrecorded: list[Tensor] = []  # These are frozen, and need a warning if they thaw.
        self._takeover: Takeover | None = None
        self._may_lose_updates = checks.rounds_to_nearest(optimizer)  # It is said only once.
        self._hooks = []
        # A wrapper such as SAM may step the optimiser inside it without a step of its own.
        whole = [optimizer, *optimizers.inner_optimizers(optimizer)]
        for stepping in whole:
            self._hooks.append(stepping.register_step_pre_hook(disable(self._before_step)))
            self._hooks.append(stepping.register_step_post_hook(disable(self._after_step)))
            self._hooks.append(register_first_post_hook(stepping, disable(self._reveal)))
        # An AdamW with some of the parameters, as in ZeroRedundancyOptimizer, is only rounded.
        for part in filter(rule_of, optimizers.held_optimizers(optimizer)):
            if part not in whole and fires_step_hooks(part):
                self._hooks.append(part.register_step_pre_hook(disable(self._before_part)))
                self._hooks.append(register_first_post_hook(part, disable(self._reveal)))

    def remove(self) -> None:
        """Let the optimiser step freely again. The bases stay."""
        for hook in self._hooks:
            hook.remove()
        self._gpm._detach(self)

    def _introduce(self, step: ProtectedStep) -> None:
        """Do what the optimiser needs once for each new memory or scan."""
        if self._introduced is not step and (optimizer := self._optimizer()):
            self._unrecorded = checks.warn_of_futility(optimizer, step.scan, self._gpm._memory)
            self._introduced = step
            self._align(step)

    def _align(self, step: ProtectedStep) -> None:
        if optimizer := self._optimizer():
            for copies in optimizers.second_copies(optimizer):
                step.restore_copies(copies, anew=True)

    def _before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        gpm = self._gpm
        self._takeover = None  # The gradients that a failed step has hidden are outdated.
        if not gpm._memory.recordings:
            return None
        checks.check_fp16_eps(optimizer)
        if (ids := _parameter_ids(optimizer)) != self._ids:
            check_holds_model(optimizer, gpm._model)  # A wrapper may have swapped them since.
            gpm._update()
            self._ids = ids
            self._introduced = self._stepped = self._fused = None
        elif self._stepped is None:
            gpm._follow_parameters()  # Frozen ones may have been quantised since `attach`.
        step = gpm._begin_step(optimizer)
        if any(weight.requires_grad for weight in self._unrecorded):
            self._unrecorded = checks.warn_of_futility(optimizer, step.scan, gpm._memory)
        if step is not self._stepped:
            self._introduce(step)
            checks.warn_of_foreign_parameters(optimizer, gpm._model)
            if self._recordings != gpm._memory.recordings and isinstance(optimizer, LBFGS):
                optimizer.state.clear()  # Its history would move parameters that have no gradient.
            self._selection = step.select(set(self._ids))
            for own in self._selection:
                step.fusions.pop(own, None)
            self._fused = None
            self._stepped, self._recordings = step, gpm._memory.recordings
        self._projected = self._restored = self._selection
        given = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if rule_of(optimizer):
            return _with_closure(args, kwargs, self._take_over(optimizer, step, given))
        # A closure may add to the gradients and clip them, which must come before the projection.
        waits = callable(given) and optimizers.calls_closure_first(optimizer)
        gpm._project(step, () if waits else self._projected, optimizer)
        if callable(given):
            return _with_closure(args, kwargs, partial(self._run_closure, given))
        return None

    def _take_over(self, optimizer: Any, step: ProtectedStep, given: Closure | None) -> Takeover:
        """Open the step of an AdamW, and return the closure that updates the fused weights."""
        takeover = given if isinstance(given, Takeover) else _takeover(optimizer, given)
        if not (is_observed := self._is_observed(optimizer)):
            self._projected = self._fused_update(step, optimizer).others
        self._gpm._project(step, () if takeover.closure else self._projected, optimizer)
        if takeover.closure:
            takeover.closure = partial(self._run_closure, takeover.closure)
        takeover.updates.append(partial(self._update, step, optimizer, is_observed))
        self._takeover = takeover
        return takeover

    def _before_part(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> _Arguments | None:
        if not self._gpm._memory.recordings:
            return None
        given = kwargs.get("closure", args[1] if len(args) > 1 else None)
        self._takeover = _takeover(optimizer, given)
        return _with_closure(args, kwargs, self._takeover)

    def _is_observed(self, optimizer: Optimizer) -> bool:
        """Return whether other code may see the gradients, or change the weights, within a step."""
        return self._gpm._stats.is_enabled or optimizers.has_other_hooks(optimizer)

    def _fused_update(self, step: ProtectedStep, optimizer: Optimizer) -> FusedUpdate:
        if self._fused is None or self._fused.subspaces is not step.subspaces:
            rule, selection = rule_of(optimizer), step.select(set(self._ids))
            assert rule
            self._fused = FusedUpdate(
                step, selection, optimizer, rule, not wants_nearest(optimizer)
            )
        return self._fused

    def _update(self, step: ProtectedStep, optimizer: Any, is_observed: bool) -> list[Tensor]:
        updated = self._fused_update(step, optimizer).run(optimizer, is_observed=is_observed)
        if not is_observed:
            self._restored = [*set(self._selection).difference(updated)]
        return [own.placement.master for own in updated]

    def _forecast(self, step: ProtectedStep) -> None:
        """Tell `describe` how the next step is going to serve each weight."""
        if (outer := self._optimizer()) is None:
            return
        if ruled := next(filter(rule_of, [outer, *optimizers.inner_optimizers(outer)]), None):
            self._fused_update(step, ruled).forecast(ruled, is_observed=self._is_observed(ruled))
        else:
            own = Fusion(type(outer).__name__, "only the step of torch's AdamW is fused")
            step.fusions |= dict.fromkeys(step.select(set(self._ids)), own)

    def _run_closure(self, closure: Closure) -> Any:
        loss = closure()
        if self._stepped:
            self._stepped.stats.measured.clear()
            self._stepped.project_gradients(self._projected)
        return loss

    def _reveal(self, *_: object) -> None:
        takeover, self._takeover = self._takeover, None
        if takeover:
            takeover.reveal()

    def _after_step(self, optimizer: Optimizer, *_: object) -> None:
        if not (self._gpm._memory.recordings and (step := self._stepped)):
            return
        for copies in optimizers.second_copies(optimizer):
            step.restore_copies(copies)
        # A wrapper's own step, which ends later, must restore what this one has fused.
        restored, self._restored = self._restored, self._selection
        rarely = optimizers.only_rounds(optimizer)
        step.restore(restored, rarely=rarely, nearest=wants_nearest(optimizer))
        if self._may_lose_updates:
            trained = (p.dtype for p in optimizers.parameters_of(optimizer) if p.grad is not None)
            if half := next((dtype for dtype in trained if dtype in HALF_TOLERANCES), None):
                self._may_lose_updates = False
                checks.warn_of_lost_updates(optimizer, half)
        # torch.distributed.checkpoint loads only optimisers with an entry for each parameter.
        if 0 < len(optimizer.state) < len(self._ids):
            for parameter in (own.tensor for own in step.scan.held()):
                if id(parameter) in self._ids and parameter.requires_grad:
                    optimizer.state.setdefault(parameter, {})


def wants_nearest(optimizer: Optimizer) -> bool:
    """Return whether the user has turned stochastic rounding off."""
    return bool(rule_of(optimizer)) and getattr(optimizer, "stochastic_rounding", None) is False


def _takeover(optimizer: Optimizer, closure: Closure | None) -> Takeover:
    rule = rule_of(optimizer)
    assert rule
    return Takeover(
        closure, list if wants_nearest(optimizer) else partial(update_halves, optimizer, rule)
    )


def _with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Closure) -> _Arguments:
    """Return a step's arguments with another closure. The optimiser itself is the first."""
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, kwargs | {"closure": closure}


def _parameter_ids(optimizer: Optimizer) -> list[int]:
    return list(map(id, optimizers.parameters_of(optimizer)))
