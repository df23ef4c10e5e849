"""The Gram matrix and its sketch in PyTorch, in the dtype of the job's energies."""

from collections.abc import Iterator
from itertools import product
from math import isqrt

import torch
from torch import Tensor

from gpm_fast._backends.interface import GramJob
from gpm_fast._backends.precision import full_precision

_CHAIN = 64  # as in the kernels; longer fp32 sums miss the bound on constant rows
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 20, 1 << 24  # of a temporary


def add_gram_in_torch(job: GramJob) -> None:
    limit = _CPU_ELEMENTS if job.rows.is_cpu else _GPU_ELEMENTS
    step = max(2, limit // job.rows.shape[1] // _CHAIN) * _CHAIN
    with full_precision(job.rows.device):
        for first in range(0, len(job.rows), step):
            part = slice(first, first + step)
            factors = job.factors[part, None]
            x = job.rows[part].to(job.energies.dtype, copy=True)
            x.mul_(factors).masked_fill_(factors == 0, 0)
            job.energies[part] = energies = x.square().sum(dim=1)
            if job.normalize:
                x *= energies.where(energies > 0, 1).rsqrt()[:, None]
            right = x
            if job.probe is not None and job.coefficients is not None:
                right = job.coefficients[part]
                for place, tile in _tiles(x.T, job.probe, limit):
                    right[place] = tile
            if job.sums is not None:
                for place, tile in _tiles(x, right, limit):
                    job.sums[place].addcmul_(tile, job.gain)


def _tiles(left: Tensor, right: Tensor, limit: int) -> Iterator[tuple[tuple[slice, slice], Tensor]]:
    """Yield the tiles of leftᵀ · right with their places, but not a Gram matrix's upper ones."""
    chains = 0 if left.dtype == torch.float64 else len(left) // _CHAIN
    side, whole = max(64, isqrt(limit // max(4, chains)) // 16 * 16), chains * _CHAIN
    for row, column in product(range(0, left.shape[1], side), range(0, right.shape[1], side)):
        if left is not right or column <= row:
            place = slice(row, row + side), slice(column, column + side)
            a, b = left[:, place[0]], right[:, place[1]]
            tile = a[whole:].T @ b[whole:]
            if chains:
                a, b = (x[:whole].unflatten(0, (chains, _CHAIN)) for x in (a, b))
                tile += torch.bmm(a.mT, b).sum(dim=0)
            yield place, tile
