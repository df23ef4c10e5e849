"""The work of one call. All of it is checked and packed before `run` writes anything."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend, Job, Layout, Mode
from gpm_fast._projection.checks import check_writable, extent
from gpm_fast._projection.layer import Layer, Plan
from gpm_fast._projection.layout import pieces
from gpm_fast._projection.overlap import Region, check_disjoint


class Anchor(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    backend: Backend  # only the same kernel on the same packed basis reproduces the values
    values: Tensor | None  # W M; at k = d the weight itself, and at k = 0 nothing


class Batch:
    def __init__(self) -> None:
        self._regions: defaultdict[torch.device, list[Region]] = defaultdict(list)
        self._jobs: defaultdict[tuple[Backend, torch.device], list[Job]] = defaultdict(list)
        self._other_steps: list[Callable[[], object]] = []
        self._written: list[Tensor] = []

    def project(self, layer: Layer, tensor: Tensor) -> None:
        plan = self._admit(layer, tensor, may_require_grad=False)
        subspace = layer.subspace
        if subspace.rank == 0 or plan.span == 0:
            return
        self._written.append(tensor)
        if subspace.rank == subspace.width:
            # Not zero_: a NaN or an inf must stay visible to a loss scaler.
            self._other_steps.append(partial(tensor.sub_, tensor))
        else:
            mode = Mode.KEEP if subspace.prefers_complement else Mode.REMOVE
            self._add(layer, tensor, plan, plan.choice.backend, mode, None)

    def anchor(self, layer: Layer, weight: Tensor) -> Anchor:
        plan = layer.check(weight)
        subspace, backend = layer.subspace, plan.choice.backend
        if subspace.rank == 0 or plan.span == 0:
            values = None
        elif subspace.rank == subspace.width:
            values = weight.detach().clone()
        else:
            shape = (weight.numel() // subspace.width, subspace.rank)
            values = torch.empty(shape, dtype=backend.sum_dtype(plan.dtype), device=weight.device)
            self._add(layer, weight, plan, backend, Mode.ANCHOR, values)
        return Anchor(weight.shape, plan.dtype, backend, values)

    def restore(self, layer: Layer, weight: Tensor, anchor: Anchor) -> None:
        plan = self._admit(layer, weight, may_require_grad=True)
        if weight.shape != anchor.shape or plan.dtype != anchor.dtype:
            raise ValueError(
                f"{layer.label}: weight has shape {tuple(weight.shape)} and dtype {plan.dtype} but "
                f"its anchor was taken from {tuple(anchor.shape)} and {anchor.dtype}; "
                "take the anchors again"
            )
        if anchor.values is None:
            return
        self._written.append(weight)
        if layer.subspace.rank == layer.subspace.width:
            self._other_steps.append(partial(weight.copy_, anchor.values))
        else:
            # Never in the complement: all that was learned would be rounded again at each step.
            self._add(layer, weight, plan, anchor.backend, Mode.RESTORE, anchor.values)

    def keep_clear_of(self, label: str, tensor: Tensor) -> None:
        """Refuse the call if it would write to `tensor`."""
        if span := extent(tensor):
            start = tensor.data_ptr()
            self._regions[tensor.device].append(Region(start, start + span, label, tensor))

    def run(self) -> None:
        for regions in self._regions.values():
            check_disjoint(regions)
        torch.autograd.graph.increment_version(self._written)  # kernels write behind torch's back
        with torch.no_grad():
            for (backend, _), jobs in self._jobs.items():
                backend.run(jobs)
            for step in self._other_steps:
                step()

    def _admit(self, layer: Layer, tensor: Tensor, *, may_require_grad: bool) -> Plan:
        plan = layer.check(tensor)
        check_writable(layer.label, tensor, may_require_grad=may_require_grad)
        if plan.span:
            start = tensor.data_ptr()
            region = Region(start, start + plan.span, layer.label, tensor)
            self._regions[tensor.device].append(region)
        return plan

    def _add(
        self,
        layer: Layer,
        tensor: Tensor,
        plan: Plan,
        backend: Backend,
        mode: Mode,
        anchors: Tensor | None,
    ) -> None:
        subspace, layout, complement = layer.subspace, plan.layout, mode is Mode.KEEP
        if tensor.is_neg() or tensor.data_ptr() % plan.dtype.itemsize:
            layout = None
        transposed = layout is not None and layout.transposed
        packed = subspace.packed(backend, plan.dtype, transposed=transposed, complement=complement)
        rank = subspace.width - subspace.rank if complement else subspace.rank
        if layout is None:
            vectors = tensor.detach().movedim(layer.dim, -1)
            step = partial(_run_through_copies, backend, vectors, packed, rank, mode, anchors)
            self._other_steps.append(step)
        else:
            job = Job(tensor, layout, packed, rank, mode, anchors)
            self._jobs[backend, tensor.device].append(job)


def _run_through_copies(
    backend: Backend, vectors: Tensor, packed: Tensor, rank: int, mode: Mode, anchors: Tensor | None
) -> None:
    width, first = vectors.shape[-1], 0
    for piece in pieces(vectors):
        copy = piece.new_empty(piece.shape).copy_(piece)
        count = copy.numel() // width
        part = None if anchors is None else anchors[first : first + count]
        backend.run([Job(copy, Layout(count, width, width, False), packed, rank, mode, part)])
        if mode is not Mode.ANCHOR:
            piece.copy_(copy)
        first += count
