"""One basis and axis, and how the tensors that come for it are served."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Layout
from gpm_fast._projection import checks
from gpm_fast._projection.choice import Choice, Chooser
from gpm_fast._projection.layout import matrix_layout
from gpm_fast._projection.overlap import check_no_self_overlap
from gpm_fast._projection.subspace import Subspace


class Plan(NamedTuple):
    """What follows from a tensor's shape, strides, dtype and device. Steps repeat these."""

    signature: tuple[object, ...]
    dtype: torch.dtype
    span: int  # bytes; 0 for an empty tensor
    layout: Layout | None
    choice: Choice


class Layer:
    def __init__(self, label: str, subspace: Subspace, dim: int, chooser: Chooser) -> None:
        checks.check_dim(label, dim)
        self.label = label
        self.subspace = subspace
        self.dim = dim
        self._chooser = chooser
        self._plan: Plan | None = None

    def check(self, tensor: Tensor) -> Plan:
        checks.check_dense(self.label, tensor)
        signature = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
        plan = self._plan
        if plan is None or plan.signature != signature:
            checks.check_fit(self.label, tensor, self.dim, self.subspace.basis)
            check_no_self_overlap(self.label, tensor)
            span = checks.extent(tensor)
            layout = matrix_layout(tensor, self.dim) if span else None
            choice = self._chooser.choose(self.label, tensor.dtype)
            plan = self._plan = Plan(signature, tensor.dtype, span, layout, choice)
        checks.check_storage(self.label, tensor, plan.span)
        return plan

    def describe(self) -> str:
        width, rank, plan = self.subspace.width, self.subspace.rank, self._plan
        head = f"{self.label}: d={width} k={rank} dim={self.dim}"
        if rank == 0:
            return f"{head}: no kernel, nothing is protected"
        if rank == width:
            return f"{head}: no kernel, every direction is protected"
        dtype = plan.dtype if plan else torch.float32
        backend, reason = plan.choice if plan else self._chooser.choose(self.label, dtype)
        complement = self.subspace.prefers_complement
        parts = [backend.describe(width - rank if complement else rank, dtype)]
        if complement:
            parts.append(f"projects in the complement of rank {width - rank}")
        if plan and plan.span and plan.layout is None:
            parts.append("through small copies, as the strides form no matrix")
        seen = str(dtype).removeprefix("torch.") + ("" if plan else " assumed")
        return f"{head} {seen}: {', '.join(parts)}; {reason}"
