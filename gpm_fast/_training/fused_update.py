"""Updates an optimiser's protected weights in one pass, in place of the three separate steps."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._backends.rule import Update, UpdateKind
from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._memory.tolerances import tolerance
from gpm_fast._model.weights import values_of
from gpm_fast._projection.layer import Route
from gpm_fast._training.adamw import rule_of
from gpm_fast._training.projected import ProjectedWeights, WholeStep
from gpm_fast._training.takeover import hyperparameters, loss_scaling, wants_nearest


class FusedUpdate:
    """Serves one optimiser, and the weights of one `ProtectedStep`.

    It takes on the projection of the `deferred` parameters, whether or not it can fuse them. The
    others need messages or have no kernel, so the ordinary hooks serve them.
    """

    def __init__(self, projected: ProjectedWeights, selection: Collection[int]) -> None:
        self.projected = projected
        self._plan: object = None
        positions = projected.positions(selection)
        self._obstacles = {at: projected.obstacle_to_fusing(at) for at in positions}
        self._positions = [at for at, obstacle in self._obstacles.items() if not obstacle]
        self.deferred = frozenset(id(projected.weights[at]) for at in self._positions)

    def run(self, optimizer: Optimizer, *, is_observed: bool) -> list[Tensor]:
        """Update what can be fused, project the rest, and return the former.

        With `is_observed` the gradients have been projected already, for someone else to see.
        """
        projected, kind, groups = self.projected, _kind(optimizer), self._groups(optimizer)
        active = [at for at in self._positions if projected.weights[at].grad is not None]
        update = self._gather(optimizer, kind, self._eligible(optimizer, kind, active, is_observed))
        plan, run = projected.engine.plan_update(kind, update, groups, projected.anchors)
        if plan is not self._plan:
            self._plan = plan
            self._note(kind, plan.fused)
            self._take_loaded_anchors(optimizer)
        weights = (projected.weights[at] for at, r in plan.fused.items() if isinstance(r, Route))
        fused = {id(weight): weight for weight in weights}
        if not is_observed and len(fused) < len(active):
            projected.project_only(self.deferred - fused.keys())
        if not projected.is_plain:
            torch.autograd.graph.increment_version([*fused.values()])
        run()
        return [*fused.values()]

    def forecast(self, optimizer: Optimizer, *, is_observed: bool) -> None:
        """Tell the layers what the first step is going to do, as far as their weights show."""
        projected, kind = self.projected, _kind(optimizer)
        unknown = [at for at in self._positions if not projected.whole_step(at)]
        weights: Any = projected.only(self._eligible(optimizer, kind, unknown, is_observed))
        update = Update(self._local(weights), self._local(weights), [], weights, [])
        self._note(kind, projected.engine.forecast_update(kind, update))

    def _take_loaded_anchors(self, optimizer: Optimizer) -> None:
        """Take the anchors from a checkpoint of format 2's time, where they fit the weights."""
        projected, stored = self.projected, vars(optimizer).pop("_loaded_anchors", {})
        anchors: Mapping[int, Any] = projected.anchors.entries
        for at in anchors.keys() & self._positions:
            loaded, anchor = stored.get(projected.labels[at]), anchors[at]
            if loaded is not None and anchor.route and loaded.shape == anchor.values.shape:
                saved = replace(anchor, values=loaded.to(anchor.values))
                if projected.drifts({at: saved})[at] <= tolerance(anchor.dtype):
                    anchor.values.copy_(loaded)

    def _groups(self, optimizer: Optimizer) -> list[Any]:
        numbers = {id(p): n for n, g in enumerate(optimizer.param_groups) for p in g["params"]}
        return [numbers.get(id(weight)) for weight in self.projected.weights]

    def _eligible(
        self, optimizer: Optimizer, kind: UpdateKind, positions: Collection[int], is_observed: bool
    ) -> set[int]:
        projected, groups, reasons = self.projected, self._groups(optimizer), {}
        for at in positions:
            weight, group = projected.weights[at], optimizer.param_groups[groups[at]]
            if odd := [name for name, on in kind.rule.options.items() if bool(group[name]) != on]:
                reasons[at] = f"{odd[0]} is {'set' if group[odd[0]] else 'off'}"
            elif is_observed and not (kind.stochastic_rounding and weight.itemsize == 2):
                reasons[at] = "tracked gradients or other step hooks must see them"
            elif is_dtensor(weight) and not _is_cut_alike(weight, weight.grad):
                reasons[at] = "its gradient is sharded unlike it"
            elif not projected.is_viewed(at, [weight, *_companions(optimizer, weight)]):
                reasons[at] = "it is channels-last"
        self._note(kind, reasons | {at: why for at, why in self._obstacles.items() if why})
        return set(positions) - reasons.keys()

    def _gather(self, optimizer: Optimizer, kind: UpdateKind, positions: Collection[int]) -> Update:
        rule, groups = kind.rule, self._groups(optimizer)
        weights: Any = self.projected.only(positions)
        for at in positions:
            if not optimizer.state[weights[at]]:
                rule.make_state(optimizer, optimizer.param_groups[groups[at]], weights[at])
        steps, *state = (
            [None if weight is None else optimizer.state[weight][name] for weight in weights]
            for name in ("step", *rule.state)
        )
        gradients = [None if weight is None else weight.grad for weight in weights]
        weights, gradients, *state = map(self._local, (weights, gradients, *state))
        numbers = list(map(hyperparameters, optimizer.param_groups))
        return Update(weights, gradients, state, steps, numbers, *loss_scaling(optimizer))  # type: ignore[arg-type]

    def _local(self, tensors: list[Any]) -> list[Any]:
        if self.projected.is_plain:
            return tensors
        return [m if m is None else values_of(m) for m in self.projected.matrices(tensors)]

    def _note(self, kind: UpdateKind, routes: Mapping[int, Route | str]) -> None:
        for at, route in routes.items():
            if isinstance(route, str):
                own = WholeStep(None, route)
            else:
                problem, (backend, reason), _ = route
                dtype = str(problem.dtype).removeprefix("torch.")
                own = WholeStep(f"{dtype}: {backend.describe_update(problem, kind)}", reason)
            self.projected.set_whole_step(at, own)


def _kind(optimizer: Optimizer) -> UpdateKind:
    rule = rule_of(optimizer)
    assert rule
    return UpdateKind(rule, matmul_precision(), not wants_nearest(optimizer))


def _companions(optimizer: Optimizer, weight: Tensor) -> list[Tensor]:
    """Return the weight's gradient and state, as far as they exist yet."""
    tensors = (weight.grad, *optimizer.state.get(weight, {}).values())
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)]


def _is_cut_alike(weight: Any, gradient: Any) -> bool:
    return gradient is None or getattr(gradient, "placements", None) == weight.placements
