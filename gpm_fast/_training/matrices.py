"""A region of a weight or a gradient as the `Projector` takes it, whether sharded or not."""

import torch
from torch import Tensor

from gpm_fast._kinds.parts import Region
from gpm_fast._projection.shards import Shard, as_shard, is_dtensor, local_indices, local_part
from gpm_fast._training.inventory import Site

Matrix = Tensor | Shard


def matrix_of(site: Site, tensor: Tensor) -> Matrix:
    if not is_dtensor(tensor):
        return site.region.matrix(tensor)
    dim, _, flattens = site.region
    shard = as_shard(site.label, tensor, range(dim, tensor.ndim if flattens else dim + 1))
    return shard._replace(local=_local_region(site.region, tensor).matrix(shard.local))


def values_of(matrix: Matrix) -> Tensor:
    return matrix.local if isinstance(matrix, Shard) else matrix


def write_back(site: Site, matrix: Matrix, tensor: Tensor) -> None:
    if site.region.flattens:
        _local_region(site.region, tensor).write_back(values_of(matrix), local_part(tensor))


def _local_region(region: Region, tensor: Tensor) -> Region:
    if region.rows is None or not is_dtensor(tensor):
        return region
    bounds = torch.tensor(region.rows, device="cpu")
    first, end = torch.searchsorted(local_indices(tensor, 0), bounds).tolist()
    return region._replace(rows=(first, end))
