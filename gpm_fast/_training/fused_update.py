"""Updates an `AdamW`'s protected weights in one pass, in place of the three separate steps."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import AdamW

from gpm_fast._backends.adamw import AdamWStep, Hyperparameters
from gpm_fast._backends.autotune import Choice
from gpm_fast._backends.precision import matmul_precision
from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._memory.tolerances import tolerance
from gpm_fast._model.weights import values_of
from gpm_fast._projection.adamw_choice import choose_fusions
from gpm_fast._projection.adamw_plan import AdamWPlan, Fusion, shared_problem
from gpm_fast._torch_compat import add_to_each, make_adam_state
from gpm_fast._training.projected import ProjectedWeights, WholeStep
from gpm_fast._training.takeover import wants_nearest

_FUSED_OPTIONS = {"amsgrad": False, "differentiable": False, "decoupled_weight_decay": True}


class FusedUpdate:
    """Serves one optimiser, and the weights of one `ProtectedStep`.

    It takes on the projection of the `deferred` parameters, whether or not it can fuse them. The
    others need messages or have no kernel, so the ordinary hooks serve them.
    """

    def __init__(self, projected: ProjectedWeights, selection: Collection[int]) -> None:
        self.projected = projected
        positions = projected.positions(selection)
        self._obstacles = {at: projected.obstacle_to_fusing(at) for at in positions}
        self._positions = [at for at, obstacle in self._obstacles.items() if not obstacle]
        self.deferred = frozenset(id(projected.weights[at]) for at in self._positions)

    def run(self, optimizer: AdamW, *, is_observed: bool) -> list[Tensor]:
        """Update what can be fused, project the rest, and return the former.

        With `is_observed` the gradients have been projected already, for someone else to see.
        """
        weights, groups = self.projected.weights, self._groups(optimizer)
        active = {at: weights[at] for at in self._positions if weights[at].grad is not None}
        step = self._gather(optimizer, active, groups)
        options = [[group[name] for name in _FUSED_OPTIONS] for group in optimizer.param_groups]
        plan = self.projected.anchors.adamw_plans.find_for_parameters(
            [matrix for matrices in step[:4] for matrix in matrices],
            lambda: self._plan(optimizer, step, groups, is_observed),
            (groups, options, matmul_precision(), wants_nearest(optimizer), is_observed),
        )
        plan.check(step)
        fused = {id(active[at]): at for at in plan.positions}
        if not is_observed and len(plan.positions) < len(active):
            self.projected.project_only(self.deferred - fused.keys())
        if fused:
            counts = [step.steps[at] for at in fused.values()]
            # Kernels write behind torch's back.
            torch.autograd.graph.increment_version([active[at] for at in fused.values()])
            add_to_each(counts, torch.ones((), device="cpu"))
            plan.run(step)
            if step.found_inf is not None:
                add_to_each(counts, -step.found_inf)
        return [active[at] for at in fused.values()]

    def forecast(self, optimizer: AdamW, *, is_observed: bool) -> None:
        """Tell the layers what the first step is going to do, as far as their weights show."""
        unknown = {at for at in self._positions if not self.projected.whole_step(at)}
        weights = self._local(self.projected.only(unknown))
        step = AdamWStep(weights, weights, weights, weights, [], [])
        self._choose(optimizer, step, self._groups(optimizer), is_observed, autotune=False)

    def _take_loaded_anchors(self, optimizer: AdamW) -> None:
        """Take the anchors from a checkpoint of format 2's time, where they fit the weights."""
        projected, stored = self.projected, vars(optimizer).pop("_loaded_anchors", {})
        anchors: Mapping[int, Any] = projected.anchors.entries
        for at in anchors.keys() & self._positions:
            loaded, anchor = stored.get(projected.labels[at]), anchors[at]
            if loaded is not None and anchor.route and loaded.shape == anchor.values.shape:
                saved = anchor._replace(values=loaded.to(anchor.values))
                if projected.drifts({at: saved})[at] <= tolerance(anchor.dtype):
                    anchor.values.copy_(loaded)

    def _groups(self, optimizer: AdamW) -> dict[int, int]:
        numbers = {id(p): n for n, g in enumerate(optimizer.param_groups) for p in g["params"]}
        return {at: numbers[id(self.projected.weights[at])] for at in self._positions}

    def _gather(
        self, optimizer: AdamW, active: Mapping[int, Tensor], groups: Mapping[int, int]
    ) -> AdamWStep:
        fields: list[list[Any]] = [[None] * len(self.projected.weights) for _ in range(5)]
        weights, gradients, exp_avgs, exp_avg_sqs, steps = fields
        for at, weight in active.items():
            if not (state := optimizer.state[weight]):
                make_adam_state(optimizer, optimizer.param_groups[groups[at]], weight)
            weights[at], gradients[at], steps[at] = weight, weight.grad, state["step"]
            exp_avgs[at], exp_avg_sqs[at] = state["exp_avg"], state["exp_avg_sq"]
            if is_dtensor(weight) and not _is_cut_alike(weight, weight.grad):
                weights[at] = None  # As a partial sum, the gradient has yet to be reduced.
        scaling = (getattr(optimizer, name, None) for name in ("grad_scale", "found_inf"))
        numbers = list(map(_hyperparameters, optimizer.param_groups))
        return AdamWStep(*map(self._local, fields[:4]), steps, numbers, *scaling)  # type: ignore[call-arg, arg-type]

    def _local(self, tensors: list[Any]) -> list[Any]:
        if self.projected.is_plain:
            return tensors
        return [m if m is None else values_of(m) for m in self.projected.matrices(tensors)]

    def _plan(
        self, optimizer: AdamW, step: AdamWStep, groups: Mapping[int, int], is_observed: bool
    ) -> AdamWPlan:
        problems, fusions = self._choose(optimizer, step, groups, is_observed, autotune=True)
        choices = {at: Choice(f.backend, f.reason) for at, f in fusions.items() if f.backend}
        self.projected.move_anchors(choices)
        self._take_loaded_anchors(optimizer)
        layers = {at: self.projected.engine.layers[at] for at in choices}
        plan = AdamWPlan(matmul_precision(), stochastic_rounding=not wants_nearest(optimizer))
        return plan.add(layers, problems, self.projected.anchors.entries, step, groups)

    def _choose(
        self,
        optimizer: AdamW,
        step: AdamWStep,
        groups: Mapping[int, int],
        is_observed: bool,
        *,
        autotune: bool,
    ) -> tuple[dict[int, Any], dict[int, Fusion]]:
        projected, precision = self.projected, matmul_precision()
        is_stochastic = not wants_nearest(optimizer)
        found: dict[int, Any] = {at: reason for at, reason in self._obstacles.items() if reason}
        for at in self._positions:
            weight, group = projected.weights[at], optimizer.param_groups[groups[at]]
            if step.gradients[at] is None:
                continue
            if option := next(
                (n for n, on in _FUSED_OPTIONS.items() if bool(group[n]) != on), None
            ):
                found[at] = f"{option} is {'set' if group[option] else 'off'}"
            elif is_observed and not (is_stochastic and weight.itemsize == 2):
                found[at] = "tracked gradients or other step hooks must see them"
            elif step.weights[at] is None:
                found[at] = "its gradient is sharded unlike it"
            elif not projected.is_viewed(at, [weight, *_companions(optimizer, weight)]):
                found[at] = "it is channels-last"
            else:
                found[at] = shared_problem(projected.engine.layers[at], [m[at] for m in step[:4]])
        work = {
            at: (projected.engine.layers[at], p)
            for at, p in found.items()
            if not isinstance(p, str)
        }
        fusions = {at: Fusion(None, why) for at, why in found.items() if isinstance(why, str)}
        fusions |= choose_fusions(
            work, precision, stochastic_rounding=is_stochastic, autotune=autotune
        )
        # torch updates whole parameters, so the parts of one are fused together or not at all.
        unfused = {id(projected.weights[at]): f for at, f in fusions.items() if not f.backend}
        for at, fusion in fusions.items():
            kernel = None
            if fusion.backend:
                fusion = fusions[at] = unfused.get(id(projected.weights[at]), fusion)
            if fusion.backend:
                dtype = str(found[at].dtype).removeprefix("torch.")
                kernel = f"{dtype}: {fusion.backend.describe_adamw(found[at], precision)}"
            projected.set_whole_step(at, WholeStep(kernel, fusion.reason))
        return found, fusions


def _companions(optimizer: AdamW, weight: Tensor) -> list[Tensor]:
    """Return the weight's gradient and state, as far as they exist yet."""
    tensors = (weight.grad, *optimizer.state.get(weight, {}).values())
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)]


def _is_cut_alike(weight: Any, gradient: Any) -> bool:
    return is_dtensor(gradient) and gradient.placements == weight.placements


def _hyperparameters(group: Mapping[str, Any]) -> Hyperparameters:
    numbers = (*group["betas"], group["eps"], group["weight_decay"])
    return Hyperparameters(group["lr"], *map(float, numbers), group["maximize"])  # type: ignore[call-arg, arg-type]
