"""A reading: the few numbers that stand for one tensor in the seal.

A layer's are Lᵀ W M ω, for fixed random L and ω, and a stack has these for each member. A held
parameter's or a buffer's are Lᵀ W R. They are linear in W, so shards and adapters add theirs up.
The random numbers are part of the format.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from hashlib import shake_128
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.precision import full_precision
from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._distributed.dtensor import sum_terms_
from gpm_fast._linalg import padded, to_fp64
from gpm_fast._memory.tolerances import FULL_TOLERANCE, margin, tolerance
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.peft import active_deltas
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sharding import placement_of, reshard

SHAPE = (16, 4)  # These are the columns of L, and of ω or R.
_ELEMENTS_AT_ONCE = 1 << 20  # This bounds the copy in fp64.
_SAME = 1e-12  # Sums in fp64 of the same numbers agree this closely, in any order.


class Reading(NamedTuple):
    """One tensor's part of the seal. Its numbers are fp64 on the CPU, in a row for each member."""

    values: Tensor  # A row has SHAPE.
    # A row has the norm that random directions would have given the values, and then the same
    # without adapters. That shows whether the tensor itself has changed; a NaN says that it may.
    scales: Tensor
    rows: int  # Rows that are added later are left out.
    columns: int
    tolerance: float  # A relative drift up to this is rounding.
    skipped: tuple[int, ...] = ()  # These rows are left out, as they are new tokens that learn.


class Subject(NamedTuple):
    """A tensor as a matrix, with what is added to it by adapters."""

    name: str
    tensor: Tensor
    region: Region
    bases: Sequence[Tensor] = ()  # A layer has one, and a stack has one for each member.
    adapted: Sequence[Any] = ()
    is_opaque: bool = False  # Only the tensor's shape counts, as its values cannot be read.
    max_norm: tuple[float, float] | None = None  # The rows count as a lookup would rescale them.

    @property
    def columns(self) -> int:
        return self.region.width(self.tensor) if shape_of(self.tensor)[1:] or self.bases else 1

    @property
    def rows(self) -> int:
        return math.prod(self.region.shape(self.tensor)) // max(1, self.columns)


def unknown_scales(members: int) -> Tensor:
    return torch.tensor([[0, math.nan]] * members, dtype=torch.float64, device="cpu")


def drift(subject: Subject, then: Reading, now: Reading, adapters: Tensor) -> tuple[float, bool]:
    """Return the worst member's drift, and whether any member's is more than rounding.

    `adapters` is the size of the adapters' part of each member's values.
    """
    if now.columns != then.columns or now.rows < then.rows:
        return math.inf, True
    if not (then.values.isfinite().all() and now.values.isfinite().all()):
        return (math.inf, True) if then.values.isfinite().all() else (0.0, False)
    members = len(then.values)
    if members == 1:  # Format 2 has one reading for a whole stack.
        values, (scale, own) = now.values.sum(dim=0, keepdim=True), now.scales.norm(dim=0)
        adapters = adapters.norm()
    elif members <= len(now.values):
        values, (scale, own) = now.values[:members], now.scales[:members].T
        adapters = adapters[:members]
    else:
        return math.inf, True
    change = (values - then.values).norm(dim=(1, 2))
    # W M may be nearly 0. Its rounding follows the present size of all of W, which may have grown.
    size = torch.maximum(then.values.norm(dim=(1, 2)), then.scales[:, 0])
    present = torch.maximum(size, scale)
    # A weight that is just as it was has not been rounded, whatever its dtype.
    rounded = adapters.where(torch.isclose(own, then.scales[:, 1], rtol=_SAME, atol=0), present)
    ranks = [basis.shape[1] for basis in subject.bases[:members]] or [then.columns]
    numbers = (min(SHAPE[0], then.rows // members) * min(SHAPE[1], rank) for rank in ranks)
    allowed = torch.maximum(max(then.tolerance, now.tolerance) * rounded, FULL_TOLERANCE * present)
    allowed = allowed * allowed.new_tensor(list(map(margin, numbers)))
    drifts = (change / size.where(size > 0, present)).nan_to_num(0, math.inf)
    return float(drifts.max()), bool((change > allowed).any())


@torch.no_grad()
def read(
    scan: ModelScan, subjects: list[Subject], spans: list[tuple[int, tuple[int, ...]]]
) -> list[tuple[Reading, Tensor]]:
    """Return each subject's reading, and the size of its adapters' part of each member's values.

    A span is a number of rows, and those among them that are left out.
    """
    if scan.is_sharded:
        reshard(scan.model)
    terms, partial_sums = [], []
    for subject, (count, skipped) in zip(subjects, spans, strict=True):
        left = _random(b"left", count)
        if skipped:
            places = torch.tensor(skipped, device="cpu")
            left = left.index_fill(0, places[places < count], 0)
        right, own = _right(subject), []
        deltas = (delta for layer in subject.adapted for delta in active_deltas(layer))
        tensors = [] if subject.is_opaque else [_as_looked_up(subject)]
        with full_precision(right.device):
            for tensor in chain(tensors, (delta for delta in deltas if not delta.is_meta)):
                own.append((sums := _local_sums(tensor, subject.region, left, right), tensor.dtype))
                if split := placement_of(tensor).holders():
                    partial_sums.append((split, sums))
        terms.append((own, right.square().sum(dim=(1, 2))))
    sum_terms_(partial_sums)
    return [
        _reading(subject, skipped, *own)
        for subject, (_, skipped), own in zip(subjects, spans, terms, strict=True)
    ]


def _as_looked_up(subject: Subject) -> Tensor:
    """Return the tensor, or a table whose every row is as it will be after its first lookup."""
    if subject.max_norm is None:
        return subject.tensor
    kind, limit = subject.max_norm
    return placement_of(subject.tensor).whole().renorm(kind, 0, limit)


def _reading(
    subject: Subject,
    skipped: tuple[int, ...],
    terms: list[tuple[Tensor, torch.dtype]],
    right_energies: Tensor,
) -> tuple[Reading, Tensor]:
    """Add up the sums of the tensor itself, unless it is opaque, and then of its adapters."""
    gains = right_energies.cpu() * SHAPE[0] / max(1, subject.columns)
    nothing = gains.new_zeros(len(gains), math.prod(SHAPE) + 1)
    own, *others = [nothing] * subject.is_opaque + [sums.cpu() for sums, _ in terms]
    added = sum(others, nothing)
    scale, own_scale, added_scale = ((gains * x[:, -1]).sqrt() for x in (own + added, own, added))
    values, scales = (own + added)[:, :-1].view(-1, *SHAPE), torch.stack([scale, own_scale], dim=1)
    allowed = max((tolerance(dtype) for _, dtype in terms), default=FULL_TOLERANCE)
    reading = Reading(values, scales, subject.rows, subject.columns, allowed, skipped)
    return reading, torch.maximum(added[:, :-1].norm(dim=1), added_scale)


def _right(subject: Subject) -> Tensor:
    """Return R, or M ω, for each member of the subject."""
    if not subject.bases:
        return _random(b"right", subject.columns)[None]
    bases = to_fp64(padded(subject.bases))
    return bases @ _random(b"right", bases.shape[2]).to(bases.device)


def _local_sums(tensor: Tensor, region: Region, left: Tensor, right: Tensor) -> Tensor:
    """Return this process's part of each member's Lᵀ W R and ‖W‖², over the rows that L has."""
    matrix, at_row, at_column = placement_of(tensor).vectors(region)
    at_row = at_row[at_row < len(left)]
    sums = to_fp64(matrix[:0]).new_zeros(len(right), math.prod(SHAPE) + 1)
    right = right.to(sums.device)[:, at_column.to(sums.device)]
    members = at_row // max(1, region.count(tensor) // len(right))
    step = max(1, _ELEMENTS_AT_ONCE // max(math.prod(SHAPE), len(at_column)))
    for first in range(0, len(at_row), step):
        rows, own = at_row[first : first + step], members[first : first + step]
        # A mask may hold infinities.
        part = to_fp64(matrix[first : first + len(rows)]).nan_to_num(math.nan, 0, 0)
        factors = left[rows].to(sums.device)
        if own[0] == own[-1]:
            sums[own[0], :-1] += (factors.T @ (part @ right[int(own[0])])).flatten()
            sums[own[0], -1] += torch.linalg.vector_norm(part) ** 2
        else:
            own = own.to(sums.device)
            products = factors[:, :, None] * torch.bmm(part[:, None], right[own])
            energies = part.square().sum(dim=1, keepdim=True)
            sums.index_add_(0, own, torch.cat([products.flatten(1), energies], dim=1))
    return sums


@lru_cache(maxsize=32)
def _random(side: bytes, count: int) -> Tensor:
    """Return numbers of variance 1 that never change. A longer table begins with a shorter one."""
    columns = SHAPE[side == b"right"]
    stream = bytearray(shake_128(b"gpm_fast seal " + side).digest(count * columns + 1))
    numbers = torch.frombuffer(stream, dtype=torch.uint8)[:-1].view(count, columns)
    return (numbers.double() - 127.5) / 73.9
