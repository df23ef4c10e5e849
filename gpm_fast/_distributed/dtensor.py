"""A DTensor as this process's part of it, and which of a basis's rows that part meets."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpm_fast._distributed.group import Group, Processes
from gpm_fast._torch_compat import local_tensor

_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True, eq=False)
class Split:
    """The axis of length `width` is cut among the processes of `groups`."""

    width: int
    indices: Tensor  # These are this process's entries.
    groups: tuple["Group | None", ...]
    # So many of the cut vectors, before and after its own, have no entry in this process.
    absent: tuple[int, int] = (0, 0)


Term = tuple[Split, Tensor]
"""This process's part of a sum over the processes of a split. A matrix has a row for a vector."""


def are_alike(one: Split | None, other: Split | None) -> bool:
    if one is other or one is None or other is None:
        return one is other
    return one.groups == other.groups and torch.equal(one.indices, other.indices)


class Shard(NamedTuple):
    whole: Tensor
    local: Tensor
    split: Split | None  # It is None where this process has whole vectors.


def dtensor_types() -> tuple[type, ...]:
    """Return DTensor's class without loading its module, which takes a second."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return () if kind is None else (kind,)


def is_dtensor(tensor: object) -> bool:
    return type(tensor) not in _PLAIN and isinstance(tensor, dtensor_types())


def arrived(tensor: Any) -> Tensor:
    """Return a tensor's values, waiting for them if tensor parallelism is still sending them."""
    is_pending = type(tensor).__name__ == "AsyncCollectiveTensor"
    result: Tensor = tensor.wait() if is_pending else tensor
    return result


def local_part(tensor: Any) -> Tensor:
    return arrived(local_tensor(tensor)) if is_dtensor(tensor) else tensor


def as_shard(label: str, tensor: Any, axes: Sequence[int]) -> Shard:
    """Return this process's part of a DTensor whose `axes` together form the one of length d."""
    mesh, local = tensor.device_mesh, local_part(tensor)
    if mesh.get_coordinate() is None:
        raise ValueError(f"{label}: this process is not in the tensor's mesh; pass None for it")
    for placement in tensor.placements:
        if getattr(placement, "reduce_op", "sum") not in ("sum", "avg"):
            raise ValueError(f"{label}: placement {placement!r} is not linear; redistribute it")
    split = _split(mesh, tuple(tensor.placements), tuple((a, tensor.shape[a]) for a in axes))
    if split and len(split.indices) != math.prod(local.shape[axis] for axis in axes):
        raise ValueError(
            f"{label}: a shard of shape {tuple(local.shape)} is not what {tensor.placements} "
            f"gives this process of {tuple(tensor.shape)}; tell from_local the shape and stride"
        )
    return Shard(tensor, local, split)


def joined_columns(own: Tensor, split: Split) -> Tensor:
    """Return all processes' columns, as a sum among zeros that serves uneven cuts too."""
    joined = own.new_zeros(*own.shape[:-1], split.width)
    joined.index_copy_(-1, split.indices.to(own.device), own)
    for group in split.groups:
        torch.distributed.all_reduce(joined, group=group)
    return joined


def sum_terms_(terms: Sequence[Term]) -> None:
    """Replace each term by its sum, with one all-reduce for each process group."""
    for group in dict.fromkeys(group for split, _ in terms for group in split.groups):
        members = [(split, values) for split, values in terms if group in split.groups]
        sent = [_with_absent_vectors(*term) for term in members]
        dtype = reduce(torch.promote_types, (values.dtype for values in sent))
        flat = torch.cat([values.flatten().to(sent[0].device, dtype) for values in sent])
        if len(flat):
            Processes(group).sum_(flat)
        totals = flat.split([values.numel() for values in sent])
        for (split, values), like, total in zip(members, sent, totals, strict=True):
            total = total.view_as(like)
            values.copy_(
                total if like is values else total.narrow(-2, split.absent[0], values.size(-2))
            )


def _with_absent_vectors(split: Split, values: Tensor) -> Tensor:
    needs_zeros = values.ndim > 1 and any(split.absent)
    return functional.pad(values, (0, 0, *split.absent)) if needs_zeros else values


def axis_indices(tensor: Any) -> list[Tensor]:
    """Return, for each axis, where this process's entries lie along the whole, ascending."""
    mesh, placements = tensor.device_mesh, tuple(tensor.placements)
    return [_indices(mesh, placements, axis, size) for axis, size in enumerate(tensor.shape)]


def is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in getattr(tensor, "placements", ()))


def _split(
    mesh: Any, placements: tuple[Any, ...], axes: tuple[tuple[int, int], ...]
) -> Split | None:
    cut = [i for i, p in enumerate(placements) if getattr(p, "dim", None) in dict(axes)]
    groups = tuple(mesh.get_group(i) for i in cut if mesh.size(i) > 1)
    return _split_among(groups, mesh, placements, axes) if groups else None


@lru_cache(maxsize=256)
def _split_among(
    groups: tuple[Group, ...],
    mesh: Any,
    placements: tuple[Any, ...],
    axes: tuple[tuple[int, int], ...],
) -> Split:
    indices = torch.zeros(1, dtype=torch.int64, device="cpu")
    for axis, size in axes:
        indices = (indices[:, None] * size + _indices(mesh, placements, axis, size)).flatten()
    return Split(math.prod(size for _, size in axes), indices, groups)


@lru_cache(maxsize=256)
def _indices(mesh: Any, placements: tuple[Any, ...], axis: int, size: int) -> Tensor:
    """Let torch cut the indices themselves, so that uneven and strided shards need no rule."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    along = [p if getattr(p, "dim", None) == axis else Replicate() for p in placements]
    numbers = torch.arange(size, device="cpu").view(*[1] * axis, size)
    return local_part(distribute_tensor(numbers, mesh, along, src_data_rank=None)).flatten().cpu()
