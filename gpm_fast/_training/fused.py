"""Takes weights out of an optimiser's hands for one step, by hooks alone, and updates them here.

The step gets a closure, which torch calls before it reads any gradient. That updates some weights
and hides their gradients, so that torch passes over them. So the optimiser keeps its class.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._backends.rule import Hyperparameters, Rule, Update, UpdateKind
from gpm_fast._memory.migrate import take_optimizer_anchors
from gpm_fast._memory.tolerances import HALF_TOLERANCES
from gpm_fast._model.layers.parts import is_plain
from gpm_fast._model.sharding import placement_of
from gpm_fast._model.sites import ProtectedTensor
from gpm_fast._projection.layer import Route
from gpm_fast._projection.rounding import Noise, slices_of, store_rounded
from gpm_fast._training.adamw import ADAMW
from gpm_fast._training.description import Fusion
from gpm_fast._training.optimizers import OptimizerInfo
from gpm_fast._training.protections import Tensors
from gpm_fast._training.step import ProtectedStep

Closure = Callable[[], Any]
States = Mapping[ProtectedTensor, dict[str, Any]]

eager = cache(torch.compiler.disable)  # As a decorator it would import Triton with the package.
_SHIFTS = (0, 8, 16, 16)  # These pick the random bits of the weight and of each of its moments.


class Updated(NamedTuple):
    """The weights that a step has taken from the optimiser."""

    weights: Collection[ProtectedTensor]
    restored: Collection[ProtectedTensor]  # These need no restore after this step.


class OutdatedPlanError(Exception):
    """A weight has changed since the last step, so this one must be planned again."""


class Takeover:
    """The closure of one step. All the attachments of an optimiser share it."""

    def __init__(
        self, optimizer: Optimizer, closure: Closure | None, *, rounds_halves: bool
    ) -> None:
        self.closure = closure
        # Each returns the weights that it has updated. They run from last to first.
        self.updates: list[Callable[[], Iterable[Tensor]]] = []
        if rounds_halves:
            self.updates.append(partial(_update_halves, optimizer))
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._eager_run = eager(Takeover._run)  # torch.compile cannot trace raw addresses.

    def __call__(self) -> Any:
        return self._eager_run(self)

    def reveal(self) -> None:
        for weight, gradient in self._hidden:
            weight.grad = gradient
        self._hidden.clear()

    def _run(self) -> Any:
        loss = self.closure() if self.closure else None
        with torch.no_grad():
            for update in reversed(self.updates):
                for weight in update():
                    self._hidden.append((weight, weight.grad))
                    weight.grad = None
        return loss


class FusedUpdate:
    """Projects, updates and restores one optimiser's weights in one pass.

    It takes on the projection of the `deferred` weights, whether or not it can fuse them. The
    others need messages or have no kernel, so the ordinary hooks serve them.
    """

    def __init__(self, step: ProtectedStep, optimizer: Optimizer, info: OptimizerInfo) -> None:
        assert info.rule
        self.subspaces = subspaces = step.subspaces
        self._step, self._rule, self._is_stochastic = step, info.rule, not info.rounds_to_nearest
        groups = {id(p): n for n, own in enumerate(optimizer.param_groups) for p in own["params"]}
        self._groups = {own: groups[id(own.placement.master)] for own in step.select(groups)}
        self.deferred: dict[ProtectedTensor, int] = {}  # Each has its group's number.
        served = set(subspaces.tensors)
        for own, group in self._groups.items():
            if own in subspaces.splits:
                self._note(own, "the weight is cut along its inputs")
            elif own in served:
                self.deferred[own] = group
            else:
                self._note(own, "it is served by batched products")
        self._plan: object = None
        self._routes: Mapping[ProtectedTensor, Route | str] = {}
        self._fused: set[ProtectedTensor] = set()

    def run(self, optimizer: Optimizer, is_observed: bool) -> Updated:
        """Update what can be fused, and project the rest.

        With `is_observed` the gradients have been projected already, for someone else to see.
        """
        numbers = list(map(hyperparameters, optimizer.param_groups))
        self._fuse(optimizer, self._gradients(), is_observed, numbers, self.deferred)
        return Updated(self._fused, () if is_observed else self._fused)

    def forecast(self, optimizer: Optimizer, is_observed: bool) -> None:
        """Tell `describe` what the first step is going to do, as far as the weights show."""
        unknown = {t: t.placement.master for t in self.deferred if t not in self._step.fusions}
        weights = self._eligible(optimizer, unknown, is_observed)
        matrices = self._matrices(weights)
        counts: Any = list(map(weights.get, self.subspaces.owners))  # Only their identity matters.
        update = Update(matrices, matrices, [], counts, [])
        self._note_routes(self.subspaces.engine.forecast_update(self._kind(), update))

    def _fuse(
        self,
        optimizer: Optimizer,
        gradients: Tensors,
        is_observed: bool,
        numbers: Sequence[Hyperparameters],
        places: Mapping[ProtectedTensor, int],
        *,
        restores: bool = True,
    ) -> None:
        """Launch the kernels. `places` has each weight's position among the `numbers`."""
        rule, step, owners = self._rule, self._step, self.subspaces.owners
        weights = self._eligible(optimizer, gradients, is_observed)
        states = self._states(optimizer, weights)
        steps, *state = ({t: states[t][name] for t in states} for name in ("step", *rule.state))
        update = Update(
            self._matrices(weights),
            self._matrices({own: gradients[own] for own in weights}),
            list(map(self._matrices, state)),
            list[Any](map(steps.get, owners)),
            numbers,
            *_loss_scaling(optimizer),
            restores,
            self._wait,
        )
        engine, anchors = self.subspaces.engine, self.subspaces.by_layer(step.anchors)
        groups = list[Any](map(places.get, owners))
        plan, launch = engine.plan_update(self._kind(), update, groups, anchors)
        if plan is not self._plan:
            self._plan, self._fused = plan, self._note_routes(plan.fused)
            by_label = {engine.layers[at].label: own for at, own in anchors.entries.items()}
            take_optimizer_anchors(optimizer, by_label)
        if not is_observed and len(self._fused) < len(gradients):
            step.project_gradients([own for own in gradients if own not in self._fused])
        if self.subspaces.in_pieces:  # The plan sees only views or shards of these.
            torch.autograd.graph.increment_version([weights[own] for own in self._fused])
        launch()
        self._wait()  # There may have been no kernel to launch.

    def _wait(self) -> None:
        if self._step.wait():
            raise OutdatedPlanError

    def _gradients(self) -> Tensors:
        return {t: g for t in self.deferred if (g := t.placement.master.grad) is not None}

    def _states(self, optimizer: Optimizer, weights: Tensors) -> States:
        states = {own: optimizer.state[weight] for own, weight in weights.items()}
        for own in (own for own, state in states.items() if not state):
            group = optimizer.param_groups[self._groups[own]]
            self._rule.make_state(optimizer, group, weights[own])
        return states

    def _kind(self) -> UpdateKind:
        return UpdateKind(self._rule, matmul_precision(), self._is_stochastic)

    def _eligible(self, optimizer: Optimizer, gradients: Tensors, is_observed: bool) -> Tensors:
        """Return the weights that the engine may fuse, and note why the others take three steps."""
        odd, weights = [_odd_option(self._rule, group) for group in optimizer.param_groups], {}
        rounds = self._is_stochastic and self._rule.always_restores
        for own, gradient in gradients.items():
            weight, reason = own.placement.master, odd[self.deferred[own]]
            # AdamW's three steps are slow where they round stochastically.
            if not reason and is_observed and not (rounds and weight.itemsize == 2):
                reason = "tracked gradients or other step hooks must see them"
            if not reason and own in self.subspaces.in_pieces:
                reason = _why_no_views(own, gradient, optimizer.state.get(weight, {}))
            if reason:
                self._note(own, reason)
            else:
                weights[own] = weight
        return weights

    def _matrices(self, tensors: Tensors) -> list[Any]:
        matrices = self.subspaces.matrices(tensors, [])
        return [getattr(m, "local", m) for m in matrices] if self.subspaces.in_pieces else matrices

    def _note(self, own: ProtectedTensor, reason: str, kernel: str = "") -> None:
        self._step.fusions[own] = Fusion(self._rule.name, reason, kernel)

    def _note_routes(self, routes: Mapping[int, Route | str]) -> set[ProtectedTensor]:
        """Tell `describe` of the engine's choices, and return the weights that are fused."""
        self._routes = by_weight = {
            self.subspaces.owners[at]: route for at, route in routes.items()
        }
        for own, route in by_weight.items():
            if isinstance(route, str):
                self._note(own, route)
            else:
                problem, (backend, reason), _ = route
                kernel = f"{problem.dtype}: {backend.describe_update(problem, self._kind())}"
                self._note(own, reason, kernel.removeprefix("torch."))
        return {own for own, route in by_weight.items() if not isinstance(route, str)}


def _odd_option(rule: Rule, group: Mapping[str, Any]) -> str:
    odd = (name for name, wanted in rule.options.items() if bool(group[name]) != wanted)
    return next((f"{name} is {'set' if group[name] else 'off'}" for name in odd), "")


def _why_no_views(own: ProtectedTensor, gradient: Tensor, state: Mapping[str, Any]) -> str:
    if not own.placement.is_like_master(gradient):
        return "its gradient is sharded unlike it"
    tensors = (own.placement.master, gradient, *state.values())
    are_dense = (own.placement.local(t).is_contiguous() for t in tensors if isinstance(t, Tensor))
    return "it is channels-last" if own.sites[0].region.flattens and not all(are_dense) else ""


def hyperparameters(group: Mapping[str, Any]) -> Hyperparameters:
    numbers = map(float, (*group["betas"], group["eps"], group["weight_decay"]))
    return Hyperparameters._make((group["lr"], *numbers, group["maximize"]))


def _loss_scaling(optimizer: Optimizer) -> tuple[Tensor | None, Tensor | None]:
    """Return what a `GradScaler` has left for this step of a fused optimiser."""
    return getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)


def _update_halves(optimizer: Optimizer) -> Iterator[Tensor]:
    """Update the half-precision weights that still have a gradient, and yield each."""
    for number, group in enumerate(optimizer.param_groups):
        for at, weight in enumerate(() if group.get("differentiable") else group["params"]):
            if weight.dtype not in HALF_TOLERANCES or weight.grad is None:
                continue
            if is_plain(weight) and not weight.grad.is_sparse:
                _update_in_fp32(optimizer, group, weight, f"{number}.{at}")
                yield weight


def _update_in_fp32(optimizer: Optimizer, group: dict[str, Any], weight: Any, name: str) -> None:
    """Take AdamW's own step on slices in fp32, and round the results stochastically."""
    if not (state := optimizer.state[weight]):
        ADAMW.make_state(optimizer, group, weight)
    placement, before = placement_of(weight), state["step"]
    moments = [
        state[key] for key in (*ADAMW.state, *["max_exp_avg_sq"] * bool(group.get("amsgrad")))
    ]
    tensors = [placement.like_master(weight.grad), weight, *moments]
    gradient, *targets = (torch.atleast_1d(placement.local(t).detach()) for t in tensors)
    (scale, found_inf), noise = _loss_scaling(optimizer), Noise(placement.seed(name), before + 1)
    for part in slices_of(gradient):
        options: dict[str, Any] = {"memory_format": torch.contiguous_format, "copy": True}
        g, w, *own = ([t[part].to(torch.float32, **options)] for t in (gradient, *targets))
        numbers = [before.clone()], [hyperparameters(group)]
        ADAMW.unfused_step(Update(w, g, own, *numbers, scale, found_inf), group)
        bits = noise.draw(w[0])
        for target, (values,), shift in zip(targets, (w, *own), _SHIFTS, strict=False):
            store_rounded(target[part], values, bits >> shift)
    before += 1 if found_inf is None else 1 - found_inf.to(before.device).view(())
    torch.autograd.graph.increment_version(weight)
