"""The hooks around optimisers' steps. They protect attached ones, and notice the others."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial
from itertools import chain
from typing import TYPE_CHECKING, Any
from weakref import WeakSet, ref

from torch import Tensor, nn
from torch.compiler import disable
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.flat import FlatShard
from gpm_fast._memory.tolerances import HALF_TOLERANCES
from gpm_fast._model.scan import ModelScan, advice_on_embeddings
from gpm_fast._model.sharding import own_parameters
from gpm_fast._torch_compat import fires_step_hooks, register_first_post_hook
from gpm_fast._training import adamw, optimizers
from gpm_fast._training.description import Fusion
from gpm_fast._training.fused import Closure, FusedUpdate, OutdatedPlanError, Takeover
from gpm_fast._training.optimizers import OptimizerInfo, held_optimizers, parameters_of
from gpm_fast._training.row_adamw import RowAdamW
from gpm_fast._training.row_update import RowUpdate
from gpm_fast._training.step import ProtectedStep, Selection
from gpm_fast._warnings import CoverageWarning, GPMWarning, some, warn

if TYPE_CHECKING:
    from gpm_fast._training.attachments import Attachments

_Arguments = tuple[tuple[Any, ...], dict[str, Any]]

all_attachments: WeakSet["Attachments"] = WeakSet()


class Attachment:
    """What `GPM.attach` returns."""

    def __init__(
        self, attachments: "Attachments", optimizer: Optimizer, masters: Mapping[Tensor, FlatShard]
    ) -> None:
        self._attachments, self._step, self._masters = attachments, attachments.step, masters
        self._optimizer, self._info = ref(optimizer), OptimizerInfo.of(optimizer)
        self._ids = _parameter_ids(optimizer)
        self._prepared_for: ModelScan | None = None  # The warnings at attach were for this scan.
        self._stepped: ModelScan | None = None  # The last step began with this one.
        self._selected: tuple[object, Selection] = (None, ())
        self._deferred: Container[object] = ()  # In this step, the fused update projects these.
        self._restored: Container[object] = ()  # It has also restored these.
        self._recordings = 0  # The memory had this many at the last step.
        self._unrecorded: list[Tensor] = []  # These are frozen, and need a warning if they thaw.
        self._fused: FusedUpdate | None = None
        self._takeover: Takeover | None = None
        self._hooks: dict[object, Any] = {}
        self._running = 0  # So many hooked steps are under way, one within the other.
        # A wrapper such as SAM may step the optimiser inside it without a step of its own.
        whole = [optimizer, *optimizers.inner_optimizers(optimizer)]
        self._whole = WeakSet(whole)
        for own in dict.fromkeys(filter(fires_step_hooks, [*whole, *held_optimizers(optimizer)])):
            info = OptimizerInfo.of(own)
            if own in whole:
                self._add_hook(own.register_step_pre_hook, partial(self._before_step, info))
                self._add_hook(own.register_step_post_hook, partial(self._after_step, info))
            elif info.rule:  # It has some parameters, as in ZeroRedundancyOptimizer.
                self._add_hook(own.register_step_pre_hook, partial(self._before_part, info))
            if info.rule:
                self._add_hook(partial(register_first_post_hook, own), self._reveal)

    def remove(self) -> None:
        """Let the optimiser step freely again. The bases stay."""
        for handle in self._hooks.values():
            handle.remove()
        self._attachments.remove(self)

    def _add_hook(self, register: Callable[[Any], object], hook: Callable[..., Any]) -> None:
        eager = disable(hook)
        self._hooks[eager] = register(eager)

    def _protects_step_of(self, optimizer: Optimizer) -> bool:
        """Return whether a step is hooked, or is a part of one that is, however it is reached."""
        if optimizer in self._whole or not self._running:
            return optimizer in self._whole
        return set(chain(*self._ids)).issuperset(chain(*_parameter_ids(optimizer)))

    def _parameters(self, optimizer: Optimizer) -> list[Tensor]:
        """Return the model's parameters that the optimiser trains, itself or through masters."""
        return list(self._masters) or parameters_of(optimizer)

    def _held_masters(self) -> list[Tensor]:
        """Return the parameters whose masters no later optimiser has taken over."""
        now = self._step.protected.masters
        return [p for p, own in self._masters.items() if p in now and now[p].flat is own.flat]

    def _selection(self, without: Container[object] = ()) -> Selection:
        """Return the optimiser's protected parameters, as the step's present scan lists them."""
        if self._selected[0] is not self._step.scan:
            self._selected = self._step.scan, self._step.select(set(chain(*self._ids)))
        return [own for own in self._selected[1] if own not in without]

    def _prepare_for_scan(self) -> None:
        """Do what the optimiser needs once for each new memory or scan."""
        if self._prepared_for is not self._step.scan and (optimizer := self._optimizer()):
            self._unrecorded = _warn_if_nothing_can_learn(self._parameters(optimizer), self._step)
            self._prepared_for = self._step.scan
            self._align_second_copies()

    def _align_second_copies(self) -> None:
        if optimizer := self._optimizer():
            for copies in optimizers.second_copies(optimizer):
                self._step.restore_copies(copies, anew=True)

    def _forecast_fusion(self) -> None:
        """Tell `describe` how the next step is going to serve each weight."""
        if (outer := self._optimizer()) is None:
            return
        for own in (outer, *optimizers.inner_optimizers(outer)):
            if (info := OptimizerInfo.of(own)).rule:
                return _new_update(self._step, own, info).forecast(own, self._is_observed(own))
        ruled = " and ".join(rule.name for rule in adamw.RULES)
        unfused = Fusion(type(outer).__name__, f"only the steps of {ruled} are fused")
        self._step.fusions |= dict.fromkeys(self._selection(), unfused)

    def _before_step(
        self, info: OptimizerInfo, optimizer: Optimizer, args: Any, kwargs: Any
    ) -> _Arguments | None:
        self._running += 1
        self._takeover = None  # The gradients that a failed step has hidden are outdated.
        self._deferred = self._restored = ()
        if not self._attachments.has_stepped:
            self._attachments.note_step()
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not self._step.protected.memory.recordings:
            own = partial(self._run_closure_before_memory, optimizer, closure)
            is_users = callable(closure) and not isinstance(closure, Takeover)
            return _with_closure(args, kwargs, own) if is_users else None
        is_state_init = partial(optimizers.is_state_init_step, optimizer)
        self._begin(optimizer, is_state_init)
        if not info.rule:
            # A closure may add to the gradients and clip them, which must come before projecting.
            waits = callable(closure) and info.calls_closure_first
            self._step.project(() if waits else self._selection(), is_state_init)
            own = partial(self._run_closure, closure)
            return _with_closure(args, kwargs, own) if callable(closure) else None
        takeover = closure if isinstance(closure, Takeover) else _takeover(optimizer, info, closure)
        if not (is_observed := self._is_observed(optimizer)):
            self._deferred = self._fused_update(optimizer, info).deferred
        # Unless other code comes first, the wait for a GPU is left until just before the launch.
        selection = () if takeover.closure else self._selection(self._deferred)
        self._step.project(selection, is_state_init, waits=is_observed or bool(takeover.closure))
        if takeover.closure:
            takeover.closure = partial(self._run_closure, takeover.closure)
        takeover.updates.append(partial(self._update, optimizer, info, is_observed))
        self._takeover = takeover
        return _with_closure(args, kwargs, takeover)

    def _before_part(
        self, info: OptimizerInfo, optimizer: Optimizer, args: Any, kwargs: Any
    ) -> _Arguments | None:
        """Have half-precision weights rounded stochastically. The wrapper's hooks do the rest."""
        if not self._step.protected.memory.recordings:
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        self._takeover = _takeover(optimizer, info, closure)
        return _with_closure(args, kwargs, self._takeover)

    def _begin(self, optimizer: Optimizer, is_state_init: Callable[[], bool]) -> None:
        """Check the optimiser, and follow any change in its parameters, the model or the memory."""
        step, protected = self._step, self._step.protected
        optimizers.check_fp16_eps(optimizer)
        if not self._masters and (ids := _parameter_ids(optimizer)) != self._ids:
            optimizers.check_holds_model(optimizer, protected.model)  # A wrapper may swap them.
            step.update()
            self._ids, self._selected = ids, (None, ())
            self._prepared_for = self._stepped = None
        elif self._stepped is None:
            step.follow_model()  # Frozen ones may have been quantised since `attach`.
        step.begin(is_state_init)
        if isinstance(optimizer, RowAdamW):
            step.before_projection = optimizer._note_energies
        if any(weight.requires_grad for weight in self._unrecorded):
            self._unrecorded = _warn_if_nothing_can_learn(self._parameters(optimizer), step)
        if step.scan is not self._stepped:
            self._check_masters(optimizer)
            self._prepare_for_scan()
            _warn_of_foreign_parameters(self._parameters(optimizer), protected.model)
            if self._recordings != protected.memory.recordings and isinstance(optimizer, LBFGS):
                optimizer.state.clear()  # Its history would move parameters that have no gradient.
            for own in self._selection():  # An earlier optimiser may have served them.
                step.fusions.pop(own, None)
            self._stepped, self._recordings = step.scan, protected.memory.recordings
            self._fused = None

    def _check_masters(self, optimizer: Optimizer) -> None:
        """Refuse a step on another copy of the weights than the one that is now protected."""
        trained = set(self._parameters(optimizer))
        for own in (own for own in self._step.select() if own.tensor in trained):
            updated = self._masters[own.tensor].flat if self._masters else own.tensor
            if own.placement.master is not updated:
                raise RuntimeError(
                    f"the optimiser updates another copy of {own.name} than GPM protects; attach "
                    f"the optimiser that trains it last, and {deepspeed.HOW_TO_ATTACH}"
                )

    def _is_observed(self, optimizer: Optimizer) -> bool:
        """Return whether other code may see the gradients, or change the weights, within a step."""
        return self._step.stats.is_enabled or self._has_other_hooks(optimizer)

    def _has_other_hooks(self, optimizer: Optimizer) -> bool:
        return optimizers.has_other_hooks(optimizer, [*self._hooks, global_hook()])

    def _fused_update(self, optimizer: Optimizer, info: OptimizerInfo) -> FusedUpdate:
        if self._fused is None or self._fused.subspaces is not self._step.subspaces:
            self._fused = _new_update(self._step, optimizer, info)
        return self._fused

    def _update(self, optimizer: Optimizer, info: OptimizerInfo, is_observed: bool) -> list[Tensor]:
        try:
            updated, self._restored = self._fused_update(optimizer, info).run(
                optimizer, is_observed
            )
        except OutdatedPlanError:
            return self._update(optimizer, info, is_observed)
        return [own.placement.master for own in updated]

    def _run_closure(self, closure: Closure) -> Any:
        loss = closure()
        self._step.stats.measured.clear()
        self._step.project_gradients(self._selection(self._deferred))
        return loss

    def _run_closure_before_memory(self, optimizer: Optimizer, closure: Closure) -> Any:
        """Protect the step if its closure brings the first memory, as Lightning's hooks may."""
        loss = closure()
        if self._step.protected.memory.recordings:
            self._begin(optimizer, is_state_init=bool)
            self._step.project(self._selection())
        return loss

    def _reveal(self, *_: object) -> None:
        takeover, self._takeover = self._takeover, None
        if takeover:
            takeover.reveal()

    def _after_step(self, info: OptimizerInfo, optimizer: Optimizer, *_: object) -> None:
        self._running = max(0, self._running - 1)
        if not (step := self._step).protected.memory.recordings:
            return
        if not self._stepped:  # Another hook brought the first memory, too late for this step.
            step.protected.compare_with_seal().warn_of_drift()
            return
        for copies in optimizers.second_copies(optimizer):
            step.restore_copies(copies)
        # A wrapper's own step, which ends later, must restore what this one has fused.
        unrestored, self._restored = self._selection(self._restored), ()
        rarely = optimizers.is_plain_fp32_sgd(optimizer) and not self._has_other_hooks(optimizer)
        step.restore(unrestored, rarely=rarely, nearest=info.rounds_to_nearest)
        if self._info.loses_small_updates:
            trained = (p.dtype for p in parameters_of(optimizer) if p.grad is not None)
            if half := next((dtype for dtype in trained if dtype in HALF_TOLERANCES), None):
                self._info = self._info._replace(loses_small_updates=False)  # It is said once.
                warn(
                    GPMWarning,
                    f"{type(optimizer).__name__} trains weights in {half}, and its own rounding "
                    "loses small updates, with or without GPM; use torch.optim.AdamW, which GPM "
                    "rounds stochastically, or keep the weights in fp32",
                )
        # torch.distributed.checkpoint loads only optimisers with an entry for each parameter.
        if 0 < len(optimizer.state) < sum(map(len, self._ids)):
            for own in self._selection():
                if own.reason and not own.free_rows and own.placement.master.requires_grad:
                    optimizer.state.setdefault(own.placement.master, {})


@cache
def global_hook() -> object:
    """Install the hook that sees every optimiser's step, once, and return it."""
    register_optimizer_step_pre_hook(hook := disable(_see_step))
    return hook


def _see_step(optimizer: Optimizer, *_: object) -> None:
    watches = [watch for watch in all_attachments if watch.step.protected.memory.recordings]
    if any(optimizer in watch._attached for watch in watches):
        return
    attached = (own for watch in watches for own in watch._attached.values())
    if not any(own._protects_step_of(optimizer) for own in attached):
        for watch in watches:
            watch._see_unattached_step(optimizer)


def _takeover(optimizer: Optimizer, info: OptimizerInfo, closure: Closure | None) -> Takeover:
    rounds_halves = info.rule is adamw.ADAMW and not info.rounds_to_nearest
    return Takeover(optimizer, closure, rounds_halves=rounds_halves)


def _new_update(step: ProtectedStep, optimizer: Optimizer, info: OptimizerInfo) -> FusedUpdate:
    return (RowUpdate if isinstance(optimizer, RowAdamW) else FusedUpdate)(step, optimizer, info)


def _with_closure(args: tuple[Any, ...], kwargs: dict[str, Any], closure: Closure) -> _Arguments:
    """Return a step's arguments with another closure. The optimiser itself is the first."""
    if len(args) > 1:
        return (args[0], closure, *args[2:]), kwargs
    return args, kwargs | {"closure": closure}


def _parameter_ids(optimizer: Optimizer) -> list[list[int]]:
    return [list(map(id, group["params"])) for group in optimizer.param_groups]


def _warn_of_foreign_parameters(parameters: Sequence[Tensor], model: nn.Module) -> None:
    known = set(own_parameters(model))
    if foreign := [p for p in parameters if p.requires_grad and p not in known]:
        warn(
            CoverageWarning,
            f"the optimiser also trains {len(foreign)} parameters that are not in GPM's model, "
            "and nothing protects against those; make the GPM on the outermost module, and "
            "exclude what should train freely. If the model has replaced them, as a resize does "
            "an untied head, make a new optimiser",
        )


def _warn_if_nothing_can_learn(parameters: Sequence[Tensor], step: ProtectedStep) -> list[Tensor]:
    """Warn of layers that train with no basis, and of an optimiser that can move nothing.

    Return the optimiser's frozen weights that have no basis.
    """
    scan, memory = step.scan, step.protected.memory
    trained = {p for p in parameters if p.requires_grad}
    owners = [(site, site) for site in scan.sites if site.is_projected]
    owners += [(site, adapter.base) for adapter in scan.adapters for site in adapter[1:]]
    entries = [(base, site, memory.entry(base)) for site, base in owners if site.weight in trained]
    if unrecorded := [*dict.fromkeys(base.label for base, _, e in entries if not e.history)]:
        warn(
            CoverageWarning,
            f"{some(unrecorded)}: the layer trains but was never recorded, so nothing is protected "
            "there or after it; record the old tasks again, freeze it, or exclude it if it is new",
        )
    stuck = {site.weight for _, site, _ in entries}
    stuck -= {site.weight for _, site, e in entries if e.basis.shape[1] < len(e.basis)}
    if trained <= stuck | {held.tensor for held in scan.held()}:
        warn(
            CoverageWarning,
            "nothing in the optimiser can move: each of its parameters is frozen, held still or "
            "in a full layer; gpm.report() says why, and exclude= frees one"
            + advice_on_embeddings(scan),
        )
    frozen = set(parameters) - trained
    return [s.weight for s, base in owners if s.weight in frozen and not memory.entry(base).history]
