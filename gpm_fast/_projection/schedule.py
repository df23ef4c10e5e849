"""The work of one call. All of it is checked and packed before `run` writes anything.

A schedule holds none of the call's tensors, only their positions, so later calls can reuse it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend, Job, Launch, Mode
from gpm_fast._projection.checks import check_writable, extent
from gpm_fast._projection.layer import Layer, Route
from gpm_fast._projection.layout import packed_rows, pieces
from gpm_fast._projection.overlap import Span, check_disjoint
from gpm_fast._projection.shards import Split


class Anchor(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    route: Route | None  # only the same kernel on the same packed basis reproduces the values
    values: Tensor | None  # W M; at k = d the weight itself, and at k = 0 nothing
    split: Split | None = None


class Schedule:
    def __init__(self) -> None:
        self._spans: list[Span] = []
        self._written: list[int] = []
        self._routes: list[tuple[Layer, Route]] = []
        self._jobs: defaultdict[tuple[Backend, torch.device], dict[int, Job]] = defaultdict(dict)
        self._other_steps: dict[int, Callable[[Tensor], object]] = {}

    def project(self, position: int, layer: Layer, tensor: Tensor) -> None:
        subspace = layer.subspace
        if not self.admit(position, layer, tensor, may_require_grad=False):
            return
        if subspace.rank == subspace.width:
            self._other_steps[position] = _clear
        else:
            mode = Mode.KEEP if subspace.prefers_complement else Mode.REMOVE
            self.add(position, layer, layer.route(tensor, mode), None)

    def anchor(self, position: int, layer: Layer, weight: Tensor) -> Anchor:
        subspace, route = layer.subspace, None
        if not layer.check(weight) or subspace.rank == 0:
            values = None
        elif subspace.rank == subspace.width:
            values = weight.detach().clone()
        else:
            route = layer.route(weight, Mode.RESTORE)
            values = self.measure(position, layer, weight, route)
        return Anchor(weight.shape, weight.dtype, route, values)

    def measure(self, position: int, layer: Layer, tensor: Tensor, restoring: Route) -> Tensor:
        """Where `run` will put the tensor's coefficients, as that route takes them for anchors."""
        shape = (tensor.numel() // layer.subspace.width, layer.subspace.rank)
        values = tensor.new_empty(shape, dtype=restoring.choice.backend.sum_dtype(tensor.dtype))
        self.add(position, layer, layer.route(tensor, Mode.ANCHOR, restoring.choice), values)
        return values

    def restore(self, position: int, layer: Layer, weight: Tensor, anchor: Anchor) -> None:
        self.admit(position, layer, weight, may_require_grad=True)
        check_anchor(layer.label, weight, anchor)
        if anchor.route:
            # Never in the complement: all that was learned would be rounded again at each step.
            route = layer.route(weight, Mode.RESTORE, anchor.route.choice)
            self.add(position, layer, route, anchor.values)
        elif anchor.values is not None:
            self._other_steps[position] = partial(Tensor.copy_, other=anchor.values)

    def keep_clear_of(self, position: int, label: str, tensor: Tensor) -> None:
        """Refuse the call if it would write to `tensor`."""
        if nbytes := extent(tensor):
            self._spans.append(Span(position, nbytes, label))

    def check_apart_from(self, other: "Schedule", tensors: Sequence[Any]) -> None:
        if other._spans:
            check_disjoint([*self._spans, *other._spans], tensors)

    def run(self, tensors: Sequence[Any]) -> None:
        """`tensors` differ from those that were scheduled only in their addresses and values."""
        check_disjoint(self._spans, tensors)
        launches = self._launches
        for layer, route in self._routes:
            layer.last_route = route
        # Kernels write behind torch's back.
        torch.autograd.graph.increment_version([tensors[at] for at in self._written])
        with torch.no_grad():
            for launch, positions in launches:
                launch([tensors[at] for at in positions])
            for position, step in self._other_steps.items():
                step(tensors[position])

    @cached_property
    def _launches(self) -> list[tuple[Launch, list[int]]]:
        groups = self._jobs.items()
        return [(backend.prepare([*jobs.values()]), [*jobs]) for (backend, _), jobs in groups]

    def admit(self, position: int, layer: Layer, tensor: Tensor, may_require_grad: bool) -> bool:
        """Returns whether the tensor is to be written."""
        nbytes = layer.check(tensor)
        check_writable(layer.label, tensor, may_require_grad=may_require_grad)
        if nbytes:
            self._spans.append(Span(position, nbytes, layer.label))
        if has_work := bool(nbytes and layer.subspace.rank):
            self._written.append(position)
        return has_work

    def add(self, position: int, layer: Layer, route: Route, anchors: Tensor | None) -> None:
        backend = route.choice.backend
        job = Job(
            route.problem, layer.subspace.packed(layer.label, backend, route.problem), anchors
        )
        self._routes.append((layer, route))
        if route.through_copies:
            self._other_steps[position] = partial(_run_through_copies, backend, job, layer.dim)
        else:
            self._jobs[backend, job.packed.device][position] = job


def check_anchor(label: str, weight: Tensor, anchor: Anchor) -> None:
    if weight.shape != anchor.shape or weight.dtype != anchor.dtype:
        raise ValueError(
            f"{label}: weight has shape {tuple(weight.shape)} and dtype {weight.dtype} "
            f"but its anchor was taken from {tuple(anchor.shape)} and {anchor.dtype}; "
            "take the anchors again"
        )


def _clear(tensor: Tensor) -> None:
    tensor.sub_(tensor)  # not zero_: a NaN or an inf must stay visible to a loss scaler


def _run_through_copies(backend: Backend, job: Job, dim: int, tensor: Tensor) -> None:
    (layout, dtype, _, _, mode), first = job.problem, 0
    for piece in pieces(tensor.detach().movedim(dim, -1)):
        copy = piece.new_empty(piece.shape).copy_(piece)
        rows = packed_rows(copy.numel() // layout.width, layout.width)
        problem = job.problem._replace(layout=rows, aligned=rows.is_aligned(copy.data_ptr(), dtype))
        anchors = None if job.anchors is None else job.anchors[first : first + rows.count]
        backend.prepare([Job(problem, job.packed, anchors)])([copy])
        if mode is not Mode.ANCHOR:
            piece.copy_(copy)
        first += rows.count
