"""A backend's kernels against the fp64 reference, first in the launches that will be timed."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast import BasisBuilder, Projector, reference
from gpm_fast._backends.self_check import ERROR_BOUNDS
from gpm_fast._cli.bench.workloads import LLAMA_BLOCK
from gpu_check.benchmarks import HEADLINE_RANKS
from gpu_check.rows import GPU, Setting, attempt, random_basis
from gpu_check.summary import Row

_GUARD = 64  # elements on each side of a tensor, which keep its alignment


class Case(NamedTuple):
    model: str
    shapes: Sequence[tuple[int, int]]  # each matrix's number of vectors, and d
    dtype: torch.dtype
    rank: int
    dim: int = 1

    @property
    def name(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.")
        return f"{self.model}-{dtype}-k{self.rank}" + "-conv1d" * (self.dim == 0)


_CASES = [
    *(Case("block", LLAMA_BLOCK, torch.bfloat16, rank) for rank in HEADLINE_RANKS),
    Case("block", LLAMA_BLOCK, torch.float32, 50),
    Case("block", LLAMA_BLOCK, torch.float16, 50),
    Case("block", LLAMA_BLOCK, torch.bfloat16, 50, dim=0),
    Case("ragged", ((333, 1021), (67, 4099)), torch.bfloat16, 31),
    Case("complement", ((520, 136),), torch.float32, 120),
]
_TINY_CASES = [
    Case("tiny", ((24, 64), (8, 72)), torch.bfloat16, 16),
    Case("tiny", ((19, 41),), torch.float32, 30, dim=0),
]


def check(setting: Setting) -> Iterator[Row]:
    errors = []
    for case in _TINY_CASES if setting.tiny else _CASES:
        if setting.takes(case.rank):
            yield (row := attempt(case.name, partial(_projection, case, setting.backend)))
            errors += [max(row["errors"].values()) / row["bound"]] if "errors" in row else []
    for method in ("exact", "randomized", "incremental"):
        yield attempt(f"basis-{method}", partial(_basis, method, setting))
    if errors:
        yield {"name": "largest error", "result": f"{max(errors):.2f} of its dtype's bound"}


def _projection(case: Case, backend: str | None) -> Row:
    by_width = {width: random_basis(width, case.rank) for _, width in set(case.shapes)}
    bases = [by_width[width] for _, width in case.shapes]
    projector = Projector(bases, dims=case.dim, backend=backend)
    counts = [count for count, _ in case.shapes]
    draw = partial(half_in_span, case)
    starts, moved = (list(map(draw, counts, bases)) for _ in range(2))
    buffers, tensors = zip(*map(_guarded, starts), strict=True)

    anchors = projector.anchors(tensors)
    projector.project_(tensors)
    projecting = [
        relative_error(found, reference.project(start.double(), basis, dim=case.dim), start)
        for found, start, basis in zip(tensors, starts, bases, strict=True)
    ]
    again = [start.clone() for start in starts]
    projector.project_(again)
    repeats = all(map(torch.equal, tensors, again))

    for tensor, values in zip(tensors, moved, strict=True):
        tensor.copy_(values)
    projector.restore_(tensors, anchors)
    restoring = []
    for found, start, weight, basis in zip(tensors, starts, moved, bases, strict=True):
        anchor = reference.anchor(start.double(), basis, dim=case.dim)
        wanted = reference.restore(weight.double(), basis, anchor, dim=case.dim)
        restoring.append(relative_error(found, wanted, weight))

    errors, bound = (
        {"project_": max(projecting), "restore_": max(restoring)},
        ERROR_BOUNDS[case.dtype],
    )
    faults = [
        f"{call}'s error is {e:.2g}, past {bound:g}" for call, e in errors.items() if e > bound
    ]
    if not repeats:
        faults.append("the same call gave other bits, which suggests a race")
    if not all(torch.cat([b[:_GUARD], b[-_GUARD:]]).eq(7).all() for b in buffers):
        faults.append("it wrote outside a tensor")
    row: Row = {"errors": errors, "bound": bound, "kernels": projector.describe()}
    return row | ({"error": "; ".join(faults)} if faults else {})


def half_in_span(case: Case, count: int, basis: Tensor) -> Tensor:
    """Return vectors with half their energy in the span, so that doing nothing fails."""
    (width, rank), random = basis.shape, partial(torch.randn, device=GPU, dtype=basis.dtype)
    rows: Tensor = random(count, width) + random(count, rank) @ basis.T * (width / rank) ** 0.5
    return rows.to(case.dtype).movedim(1, case.dim).contiguous()


def _guarded(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return a buffer of sevens, and a copy of `values` in its middle."""
    buffer = values.new_full((values.numel() + 2 * _GUARD,), 7)
    return buffer, buffer[_GUARD:-_GUARD].view_as(values).copy_(values)


def relative_error(found: Tensor, wanted: Tensor, given: Tensor) -> float:
    return float(((found - wanted).norm() / given.double().norm()).nan_to_num(torch.inf, torch.inf))


def _basis(method: str, setting: Setting) -> Row:
    """Two tasks of masked bf16 samples must reach the threshold, in fp64, with few directions."""
    count, width, threshold = (48, 24, 0.9) if setting.tiny else (4099, 1032, 0.9)
    basis = torch.zeros(width, 0, device=GPU)
    for _ in range(2):
        sizes = 1 / torch.arange(1, width + 1, device=GPU)
        samples = (torch.randn(count, width, device=GPU) * sizes).double()
        samples = (samples @ random_basis(width, width)).bfloat16()
        keep = torch.arange(count, device=GPU) % 8 != 0
        builder = BasisBuilder(
            width, basis, threshold=threshold, max_rank=64, method=method, backend=setting.backend
        )
        for rows, mask in zip(samples.chunk(2), keep.chunk(2), strict=True):
            builder.add(rows, mask)
        earlier, basis = basis, builder.finish().basis
    kept = samples[keep].double()
    fewest = reference.update_basis(kept, earlier, threshold=threshold).shape[1]
    captured = float((kept @ basis.double()).square().sum() / kept.square().sum())
    row: Row = {"captured": captured, "rank": basis.shape[1], "fewest": fewest}
    if not captured >= threshold - 1e-5 or row["rank"] > fewest + 2:
        row["error"] = f"k = {row['rank']} captures {captured:.6f}; {fewest} reach {threshold}"
    return row
