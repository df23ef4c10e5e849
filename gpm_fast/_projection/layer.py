"""One basis and axis, and how the tensors that come for it are served."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Mode, Problem
from gpm_fast._projection import checks
from gpm_fast._projection.choice import Chooser
from gpm_fast._projection.contest import Choice
from gpm_fast._projection.layout import matrix_layout, packed_rows
from gpm_fast._projection.overlap import check_no_self_overlap
from gpm_fast._projection.shards import Split, are_alike
from gpm_fast._projection.subspace import Subspace


class Route(NamedTuple):
    problem: Problem
    choice: Choice
    through_copies: bool  # no kernel can walk the tensor where it lies


class Layer:
    def __init__(self, label: str, subspace: Subspace, dim: int, chooser: Chooser) -> None:
        checks.check_dim(label, dim)
        self.label = label
        self.subspace = subspace
        self.dim = dim
        self.last_route: Route | None = None
        self._chooser = chooser
        self._part: tuple[Split, Layer] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_part": None}  # process groups cannot be copied

    def part(self, split: Split) -> "Layer":
        """For this rank's entries of the vectors."""
        if split.width != self.subspace.width:
            raise ValueError(
                f"{self.label}: tensor has {split.width} entries along dim {self.dim} but its "
                f"basis has {self.subspace.width} rows; is dim right?"
            )
        if self._part is None or not are_alike(self._part[0], split):
            rows = self.subspace.rows(split.indices)
            self._part = (split, Layer(self.label, rows, self.dim, self._chooser))
        return self._part[1]

    def check(self, tensor: Tensor) -> int:
        """Returns the bytes that the tensor spans: 0 for an empty one."""
        checks.check_dense(self.label, tensor)
        checks.check_fit(self.label, tensor, self.dim, self.subspace.width, self.subspace.device)
        check_no_self_overlap(self.label, tensor)
        self._chooser.check_dtype(self.label, tensor.dtype)
        nbytes = checks.extent(tensor)
        checks.check_storage(self.label, tensor, nbytes)
        return nbytes

    def route(self, tensor: Tensor, mode: Mode, choice: Choice | None = None) -> Route:
        """For a checked tensor that is not empty, and 0 < k < d."""
        width, dtype, address = self.subspace.width, tensor.dtype, tensor.data_ptr()
        layout = matrix_layout(tensor, self.dim)
        through_copies = False
        if layout is None or tensor.is_neg() or address % dtype.itemsize:
            layout, address, through_copies = packed_rows(tensor.numel() // width, width), 0, True
        problem = Problem(layout, dtype, layout.is_aligned(address, dtype), self._rank(mode), mode)
        choice = choice or self._chooser.choose(self.label, problem, self.subspace)
        return Route(problem, choice, through_copies)

    def describe(self) -> str:
        width, rank = self.subspace.width, self.subspace.rank
        head = f"{self.label}: d={width} k={rank} dim={self.dim}"
        if rank == 0:
            return f"{head}: no kernel, nothing is protected"
        if rank == width:
            return f"{head}: no kernel, every direction is protected"
        route, complement = self.last_route, self.subspace.prefers_complement
        if self._part:
            part = self._part[1]
            head += f", {part.subspace.width} of the basis's rows on this rank"
            route, complement = part.last_route, False
        if route:
            kernel, reason = route.choice.backend.describe(route.problem), route.choice.reason
        else:
            mode = Mode.KEEP if complement else Mode.REMOVE
            assumed = Problem(
                packed_rows(width, width), torch.float32, True, self._rank(mode), mode
            )
            kernel, reason = self._chooser.forecast(assumed)
        parts = [kernel]
        if complement:
            parts.append(f"projects in the complement of rank {width - rank}")
        if route and route.through_copies:
            parts.append("through small copies, as the strides form no matrix")
        seen = str(route.problem.dtype).removeprefix("torch.") if route else "float32 assumed"
        return f"{head} {seen}: {', '.join(parts)}; {reason}"

    def _rank(self, mode: Mode) -> int:
        return self.subspace.width - self.subspace.rank if mode is Mode.KEEP else self.subspace.rank
