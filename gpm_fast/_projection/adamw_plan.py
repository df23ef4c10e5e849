"""The launches that project, update with AdamW and restore in one pass. See `Plan`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.adamw import AdamWBackend, AdamWJob, AdamWLaunch, AdamWStep
from gpm_fast._backends.interface import Job, Mode, Problem
from gpm_fast._projection.checks import check_writable
from gpm_fast._projection.layer import Layer
from gpm_fast._projection.overlap import Span, check_disjoint
from gpm_fast._projection.plan import Anchor, check_anchor
from gpm_fast._projection.rounding import slack_of


class Fusion(NamedTuple):
    """How a layer's step is taken: by a backend's one kernel, or with None in three steps."""

    backend: AdamWBackend | None
    reason: str


def shared_problem(layer: Layer, matrices: Sequence[Any]) -> Problem | str:
    """Return the problem of a weight, its gradient and its averages, or why they have no one."""
    weight = matrices[0]
    if layer.basis.rank == layer.basis.width:
        return "the weight cannot move"
    if any(type(m) not in (Tensor, torch.nn.Parameter) or m.is_sparse for m in matrices):
        return "its gradient or state is no plain dense tensor"
    if any(
        (m.shape, m.dtype, m.device) != (weight.shape, weight.dtype, weight.device)
        for m in matrices
    ):
        return "its gradient or state differs from it in dtype, shape or device"
    if not all(map(layer.check, matrices)):
        return "this process holds none of it"
    problems, need_copies = zip(*(layer.problem(m, Mode.RESTORE) for m in matrices), strict=True)
    if any(need_copies) or len({problem.layout for problem in problems}) > 1:
        return "its gradient and state do not lie in memory as one kind of matrix"
    problem: Problem = problems[0]._replace(aligned=all(p.aligned for p in problems))
    return problem


class AdamWPlan:
    """Runs the fused layers of an `AdamWStep` whose lists have a place for every layer."""

    def __init__(self, precision: str, *, stochastic_rounding: bool) -> None:
        self.positions: list[int] = []
        self._precision = precision
        self._is_stochastic = stochastic_rounding
        self._jobs = defaultdict[tuple[AdamWBackend, torch.device], dict[int, AdamWJob]](dict)
        self._spans: list[Span] = []
        self._disjoint: list[int] = []  # Tensors at these addresses do not overlap.
        self._operands: list[Tensor] = []  # Launches hold the addresses of these.
        self._addresses: list[int] = []
        self._launches: list[tuple[AdamWLaunch, list[int]]] = []

    def add(
        self,
        layers: Mapping[int, Layer],
        problems: Mapping[int, Problem],
        anchors: Mapping[int, Anchor],
        step: AdamWStep,
        groups: Mapping[int, int],
    ) -> "AdamWPlan":
        """Plan these layers, each on the backend that took its anchor."""
        for at, layer in layers.items():
            weight, problem, (_, _, route, values, _) = step.weights[at], problems[at], anchors[at]
            check_anchor(layer.label, weight, anchors[at])
            for field, tensors in enumerate(step[:4]):
                check_writable(layer.label, tensors[at], may_require_grad=True)
                place = field * len(tensors) + at
                self._spans.append(Span(place, layer.check(tensors[at]), layer.label))
            backend = route and route.choice.backend
            assert isinstance(backend, AdamWBackend)
            assert values is not None
            job = Job(problem, layer.basis.packed(layer.label, backend, problem), values)
            own = AdamWJob(job, groups[at], None)
            if self._is_stochastic and weight.itemsize == 2:
                own = own._replace(seed=layer.seed, slack=float(slack_of(values, weight.dtype)))
            self._jobs[backend, weight.device][at] = own
            self._operands += [job.packed, values]
            self.positions.append(at)
        return self

    def check(self, step: AdamWStep) -> None:
        """Refuse tensors that overlap, which only their addresses show."""
        matrices = list(chain(*step[:4]))
        if (
            places := [matrices[span.position].data_ptr() for span in self._spans]
        ) != self._disjoint:
            check_disjoint(self._spans, matrices)
            self._disjoint = places

    def run(self, step: AdamWStep) -> None:
        if (addresses := list(map(Tensor.data_ptr, self._operands))) != self._addresses:
            self._launches = [
                (backend.prepare_adamw([*jobs.values()], self._precision), [*jobs])
                for (backend, _), jobs in self._jobs.items()
            ]
            self._addresses = addresses
        for launch, positions in self._launches:
            own: list[Any] = [[tensors[at] for at in positions] for tensors in step[:5]]
            device = own[0][0].device
            own.append(step.groups)
            own += [None if t is None else t.to(device, non_blocking=True) for t in step[6:]]
            launch(AdamWStep(*own))
