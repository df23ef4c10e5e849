"""A DTensor as this rank's part of it, and which of a basis's rows that part meets."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._peers import Group

_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass(frozen=True, eq=False)
class Split:
    """The axis of length `width` is cut among the ranks of `groups`."""

    width: int
    indices: Tensor  # of this rank's entries
    groups: tuple[Group, ...]


def are_alike(one: Split | None, other: Split | None) -> bool:
    if one is other or one is None or other is None:
        return one is other
    return one.groups == other.groups and torch.equal(one.indices, other.indices)


class Shard(NamedTuple):
    whole: Tensor
    local: Tensor
    split: Split | None  # None where this rank has whole vectors


def dtensor_types() -> tuple[type, ...]:
    """Nobody holds a DTensor until its module is loaded, which takes a second."""
    kind = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    return () if kind is None else (kind,)


def is_dtensor(tensor: object) -> bool:
    return type(tensor) not in _PLAIN and isinstance(tensor, dtensor_types())


def arrived(tensor: Any) -> Tensor:
    """Tensor parallelism hands out results that are still under way."""
    is_pending = type(tensor).__name__ == "AsyncCollectiveTensor"
    result: Tensor = tensor.wait() if is_pending else tensor
    return result


def local_part(tensor: Any) -> Tensor:
    return arrived(tensor._local_tensor) if is_dtensor(tensor) else tensor


def as_shard(label: str, tensor: Any, axes: Sequence[int]) -> Shard:
    """`axes` of the DTensor together form the one of length d."""
    mesh, local = tensor.device_mesh, local_part(tensor)
    if mesh.get_coordinate() is None:
        raise ValueError(f"{label}: this rank is not in the tensor's mesh; pass None for it")
    for placement in tensor.placements:
        if getattr(placement, "reduce_op", "sum") not in ("sum", "avg"):
            raise ValueError(f"{label}: placement {placement!r} is not linear; redistribute it")
    split = _split(mesh, tuple(tensor.placements), tuple((a, tensor.shape[a]) for a in axes))
    if split and len(split.indices) != math.prod(local.shape[axis] for axis in axes):
        raise ValueError(
            f"{label}: a shard of shape {tuple(local.shape)} is not what {tensor.placements} "
            f"gives this rank of {tuple(tensor.shape)}; tell from_local the shape and stride"
        )
    return Shard(tensor, local, split)


def joined_columns(own: Tensor, split: Split) -> Tensor:
    """A sum of the ranks' columns among zeros, which serves uneven and strided cuts alike."""
    whole = own.new_zeros(*own.shape[:-1], split.width)
    whole.index_copy_(-1, split.indices.to(own.device), own)
    for group in split.groups:
        torch.distributed.all_reduce(whole, group=group)
    return whole


def is_partial(tensor: Any) -> bool:
    return any(placement.is_partial() for placement in tensor.placements)


def local_indices(tensor: Any, axis: int) -> Tensor:
    """Where this rank's entries lie along an axis of the whole, ascending."""
    return _indices(tensor.device_mesh, tuple(tensor.placements), axis, tensor.shape[axis])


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
    """torch cuts the indices themselves, so uneven and strided shards need no rule here."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    along = [p if getattr(p, "dim", None) == axis else Replicate() for p in placements]
    numbers = torch.arange(size, device="cpu").view(*[1] * axis, size)
    return local_part(distribute_tensor(numbers, mesh, along, src_data_rank=None)).flatten().cpu()
