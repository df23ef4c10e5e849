"""`RowUpdate`: the fused step of `RowAdamW`, which restores only as often as rounding demands."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from math import inf
from typing import Any
from zlib import crc32

import torch
from torch import Tensor

from gpm_fast._backends.precision import product_eps
from gpm_fast._backends.rule import Hyperparameters
from gpm_fast._memory.tolerances import product_leak, unrestored_bound
from gpm_fast._model.sites import ProtectedTensor
from gpm_fast._projection.layer import Route
from gpm_fast._training.backlog import MOST_UNRESTORED_STEPS, Backlog, DriftModel
from gpm_fast._training.fused import FusedUpdate, States, Updated, hyperparameters
from gpm_fast._training.optimizers import OptimizerInfo
from gpm_fast._training.protections import Tensors, local_values
from gpm_fast._training.row_adamw import ROWS, stored_backlog
from gpm_fast._training.step import ProtectedStep

_BacklogsByTensor = dict[ProtectedTensor, Backlog]
Counts = Mapping[ProtectedTensor, int]

_SAMPLED_VECTORS = 8


class RowUpdate(FusedUpdate):
    """Updates all the optimiser's projected weights: by a kernel, or else in plain PyTorch.

    All put off their decay alike, so that every route gives the same result. Only the `deferred`
    ones also put off their restores.
    """

    def __init__(self, step: ProtectedStep, optimizer: Any, info: OptimizerInfo) -> None:
        super().__init__(step, optimizer, info)
        # Each has the axis along which samples of vectors are cut, and the axes of a vector.
        self._axes: dict[ProtectedTensor, tuple[int, tuple[int, ...]]] = {}
        for own in list(self._groups):
            region = optimizer._region(own.placement.master) if step.projects(own) else None
            if region and all(site.region._replace(rows=None) == region for site in own.sites):
                inputs = tuple(region.axes(own.tensor))
                self._axes[own] = max(set(range(own.tensor.ndim)) - {*inputs}, default=0), inputs
            elif self.deferred.pop(own, None) is not None:
                self._note(own, "only a recording or another GPM shows its rows")
        bases = self.subspaces.bases
        self._checksums = {t: _checksum(bases[site] for site in t.sites) for t in self.deferred}
        self._models: dict[ProtectedTensor, DriftModel] = {}
        self._models_are_for: object = None

    def run(self, optimizer: Any, is_observed: bool) -> Updated:
        weights = {t: w for t in self._axes if (w := t.placement.master).grad is not None}
        states, gradients = self._states(optimizer, weights), self._gradients()
        counts = {own: int(state["step"].item()) + 1 for own, state in states.items()}
        stored = {own: stored_backlog(state) for own, state in states.items()}
        backlogs = {own: Backlog.read(numbers) for own, numbers in stored.items()}
        watched = {} if is_observed else gradients  # Another's hook may move W M at any step.
        self._follow_bases(watched, states, counts, backlogs)
        places, numbers, restores = self._schedule(optimizer, backlogs, counts)
        sampled, ratios = self._sampled_ratios(watched, states, counts)
        self._fuse(optimizer, gradients, is_observed, numbers, places, restores=restores)
        unfused = [own for own in weights if own not in self._fused]
        optimizer._update_rows({weights[own]: numbers[places[own]] for own in unfused})

        owed = set(unfused if restores else ())  # The ordinary restore follows for these.
        if self._models_are_for != (present := (self._step.anchors, self._kind())):
            self._models_are_for, self._models = present, {}
        for (own, size), norm in zip(sampled, ratios.tolist(), strict=True):
            ratio = norm / max(1, size) ** 0.5
            step = (self._model(own), numbers[places[own]], counts[own], ratio, restores)
            backlog, is_urgent = backlogs[own].stepped(*step)
            backlog.write(stored[own])
            if is_urgent:
                owed.add(own)
        for own in weights.keys() - watched.keys():
            Backlog(backlogs[own].decay, step=counts[own]).write(stored[own])
        self._step.backlogs.add(stored, nearest=not self._is_stochastic)
        return Updated(weights, watched.keys() - owed)

    def _follow_bases(
        self, watched: Tensors, states: States, counts: Counts, backlogs: _BacklogsByTensor
    ) -> None:
        """Project first moments from under another basis, and now and then measure the weights."""
        moments = {}
        for own in watched:
            backlog, checksum = backlogs[own], self._checksums[own]
            if backlog.basis != checksum and counts[own] > 1:
                moments[own] = states[own]["exp_avg"]
            if backlog.basis != checksum or counts[own] % MOST_UNRESTORED_STEPS == 0:
                size = _size(local_values(own).detach())
                backlogs[own] = backlog._replace(size=size, basis=checksum)
        self.subspaces.project(moments)

    def _schedule(
        self, optimizer: Any, backlogs: _BacklogsByTensor, counts: Counts
    ) -> tuple[Counts, list[Hyperparameters], bool]:
        """Return each weight's place among the numbers, those, and whether the step restores.

        The backlogs get the decay that is left. A group's weights share their numbers, unless some
        have missed steps.
        """
        groups, known = list(map(hyperparameters, optimizer.param_groups)), dict[Any, int]()
        places, planned = {}, list[tuple[Hyperparameters, float]]()
        restores = any(backlog.is_due for backlog in backlogs.values())
        # Rounding to nearest can lose the same part of every update, which no estimate covers.
        restores |= not self._is_stochastic and any(t.tensor.itemsize == 2 for t in backlogs)
        for own, backlog in backlogs.items():
            group, count = self._groups[own], counts[own]
            places[own] = place = known.setdefault((group, backlog.decay, count), len(known))
            if place == len(planned):
                restores |= (decays := backlog.is_decay_due(groups[group], count))
                planned.append(backlog.numbers(groups[group], decays=decays))
            backlogs[own] = Backlog(planned[place][1], *backlog[1:])
        return places, [numbers for numbers, _ in planned], restores

    def _sampled_ratios(
        self, gradients: Tensors, states: States, counts: Counts
    ) -> tuple[list[tuple[ProtectedTensor, int]], Tensor]:
        """Return each weight's number of sampled vectors, and the norms of their ratios.

        The norms reach the host by the step's one wait. Each step takes other vectors.
        """
        alike = defaultdict[object, dict[ProtectedTensor, tuple[Tensor, Tensor]]](dict)
        for own, gradient in gradients.items():
            placement = own.placement
            values, rows = map(
                placement.local, (placement.like_master(gradient), states[own][ROWS])
            )
            axis, inputs = self._axes[own]
            size = min(length := rows.shape[axis], _SAMPLED_VECTORS)
            first = counts[own] * size % (length - size + 1)
            values, rows = values.narrow(axis, first, size), rows.narrow(axis, first, size)
            alike[values.shape, inputs, values.dtype, values.device][own] = values, rows
        if not alike:
            return [], torch.zeros(0, device="cpu")
        device, norms, counted = next(iter(gradients.values())).device, [], []
        # Equal shapes share their launches, each of which takes a GPU longer than its work does.
        for group in alike.values():
            vectors, moments = map(torch.stack, zip(*group.values(), strict=True))
            axes = [axis + 1 for axis in self._axes[next(iter(group))][1]]
            ratios = torch.linalg.vector_norm(vectors, 2, axes, True) * moments.rsqrt()
            # A vector that has never had a gradient gives 0 / 0.
            each = ratios.nan_to_num_(0.0, 1e9).flatten(1)
            norms.append(torch.linalg.vector_norm(each, dim=1).to(device))
            counted += [(own, each.shape[1]) for own in group]
        return counted, torch.cat(norms).to("cpu", non_blocking=self._step.will_wait_for(device))

    def _eligible(self, optimizer: Any, gradients: Tensors, is_observed: bool) -> Tensors:
        by_hand = {t for t in gradients if t.placement.master in optimizer._by_hand}
        for own in by_hand:
            self._note(own, "project_gradients() has taken the norms that a kernel would need")
        rest = {own: gradient for own, gradient in gradients.items() if own not in by_hand}
        return super()._eligible(optimizer, rest, is_observed)

    def _model(self, own: ProtectedTensor) -> DriftModel:
        if own not in self._models:
            dtype, kind, route = own.tensor.dtype, self._kind(), self._routes.get(own)
            products = product_eps(dtype, kind.precision)
            if isinstance(route, Route):
                products = route.choice.backend.update_eps(route.problem, kind)
            # Of a stack, the member with the smallest anchor counts.
            anchors = (anchor for anchor in self._step.anchors[own] if anchor.route)
            sizes = ((a.values.shape[1], _size(a.values) * a.unit) for a in anchors)
            rank, size = min(sizes, key=lambda pair: pair[0] * pair[1] ** 2, default=(1, inf))
            limits = product_leak(products), unrestored_bound(dtype, kind.precision)
            eps = torch.finfo(dtype).eps
            bias = eps / 4 if dtype.itemsize > 2 else 0.0
            self._models[own] = DriftModel(own.sites[0].width, rank, size, eps, bias, *limits)
        return self._models[own]


def _size(values: Tensor) -> float:
    """Return the root mean square."""
    norm = torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32))
    return float(norm / max(1, values.numel()) ** 0.5)


def _checksum(bases: Iterable[Tensor]) -> int:
    """Return a checksum that is the same on any device. It is never 0, which stands for none."""
    rows = [basis.float().view(torch.int32).sum(dim=1).cpu() for basis in bases]
    return 1 + crc32(torch.cat(rows).numpy().tobytes())
