"""A region of a weight or a gradient as the `Engine` takes it, whether sharded or not."""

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


def _local_region(region: Region, tensor: Tensor) -> Region:
    if region.rows is None or not is_dtensor(tensor):
        return region
    bounds = torch.tensor(region.rows, device="cpu")
    first, end = torch.searchsorted(axis_indices(tensor)[0], bounds).tolist()
    return region._replace(rows=(first, end))
