"""A region of a weight or a gradient as the `Engine` takes it, whether sharded or not."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._distributed.dtensor import (
    Shard,
    Split,
    as_shard,
    axis_indices,
    is_dtensor,
    local_part,
)
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.sites import Site

Matrix = Tensor | Shard


class LocalVectors(NamedTuple):
    """This process's part of a region, as a matrix with a vector in each row."""

    matrix: Tensor
    rows: Tensor  # These are its places among the region's vectors.
    columns: Tensor  # These are its places along d.
    total: int  # The whole region has this many vectors.


def local_vectors(tensor: Tensor, region: Region) -> LocalVectors:
    values = _local_region(region, tensor).select(local_part(tensor).detach())
    indices, shape = axis_indices(tensor), region.shape(tensor)
    if region.rows:
        first, end = region.rows
        indices[0] = indices[0][(first <= indices[0]) & (indices[0] < end)] - first
    across = [axis for axis in region.axes(tensor) if axis < tensor.ndim]
    down = [axis for axis in range(tensor.ndim) if axis not in across]
    rows, columns = (_flat(indices, shape, axes) for axes in (down, across))
    matrix = values.permute([*down, *across]).reshape(len(rows), len(columns))
    return LocalVectors(matrix, rows, columns, math.prod(shape[axis] for axis in down))


def local_anchor(site: Site, whole: Tensor) -> Tensor:
    """Return this process's rows of W M. Of the terms of a split weight, the first takes it all."""
    _, rows, columns, _ = local_vectors(site.weight, site.region)
    return whole[rows] * (0 in columns)


def matrix_of(site: Site, tensor: Tensor) -> Matrix:
    if not is_dtensor(tensor):
        return site.region.matrix(tensor)
    shard = as_shard(site.label, tensor, site.region.axes(tensor))
    return shard._replace(local=_local_region(site.region, tensor).matrix(shard.local))


def split_of(site: Site) -> Split | None:
    """Return how the processes share the weight's input axis, if they do."""
    if not is_dtensor(site.weight):
        return None
    return as_shard(site.label, site.weight, site.region.axes(site.weight)).split


def values_of(matrix: Matrix) -> Tensor:
    return matrix.local if isinstance(matrix, Shard) else local_part(matrix)


def write_back(site: Site, matrix: Matrix, tensor: Tensor) -> None:
    if site.region.flattens:
        _local_region(site.region, tensor).write_back(values_of(matrix), local_part(tensor))


def _flat(indices: list[Tensor], shape: tuple[int, ...], axes: list[int]) -> Tensor:
    flat = torch.zeros(1, dtype=torch.int64, device="cpu")
    for axis in axes:
        flat = (flat[:, None] * shape[axis] + indices[axis]).flatten()
    return flat


def _local_region(region: Region, tensor: Tensor) -> Region:
    if region.rows is None or not is_dtensor(tensor):
        return region
    bounds = torch.tensor(region.rows, device="cpu")
    first, end = torch.searchsorted(axis_indices(tensor)[0], bounds).tolist()
    return region._replace(rows=(first, end))
