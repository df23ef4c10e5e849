"""The `torch` backend: `mm` + `addmm_` in place, on any device."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from gpm_fast._backends.interface import KERNEL_DTYPES, Backend, Job, Mode, headroom

# BLAS libraries sum skinny products in one chain, which misses the fp32 bound on wide layers.
_CHAIN = 256
# Temporaries may have this many elements, or an eighth of the tensor's if that is more.
_SMALL_TEMPORARY = 1 << 18


class TorchBackend(Backend):
    name = "torch"
    dtypes = (*KERNEL_DTYPES, torch.float64)

    def pack_key(self, dtype: torch.dtype, transposed: bool) -> Hashable:
        return self.sum_dtype(dtype)

    def pack(self, basis: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
        # The headroom is undone here and not by `alpha`, which BLAS may apply to the coefficients.
        return basis.to(self.sum_dtype(dtype)).contiguous() * headroom(len(basis))

    def run(self, jobs: Sequence[Job]) -> None:
        device = jobs[0].tensor.device.type
        can_autocast = torch.amp.is_autocast_available(device)
        with torch.autocast(device, enabled=False) if can_autocast else nullcontext():
            for job in jobs:
                _run_in_slices(job)

    def describe(self, rank: int, dtype: torch.dtype) -> str:
        return "torch (mm + addmm_)"


def _run_in_slices(job: Job) -> None:
    matrix = job.matrix()
    count, width = matrix.shape
    temporary_width = job.rank if matrix.dtype == job.packed.dtype else width
    step = max(1, max(_SMALL_TEMPORARY, count * width // 8) // temporary_width)
    for first in range(0, count, step):
        anchors = None if job.anchors is None else job.anchors[first : first + step]
        _run(matrix[first : first + step], job.packed, job.mode, anchors)


def _run(matrix: Tensor, packed: Tensor, mode: Mode, anchors: Tensor | None) -> None:
    wide = matrix.to(packed.dtype)
    coefficients = _product(wide, packed, headroom(len(packed)) ** -2)
    if anchors is not None:
        if mode is Mode.ANCHOR:
            anchors.copy_(coefficients)
            return
        coefficients.sub_(anchors)
    if mode is Mode.KEEP:
        wide.addmm_(coefficients, packed.T, beta=0)
    else:
        wide.addmm_(coefficients, packed.T, alpha=-1)
    if wide is not matrix:
        matrix.copy_(wide)


def _product(matrix: Tensor, basis: Tensor, scale: float) -> Tensor:
    """matrix @ (basis · scale), summed pairwise over short chains."""
    chains = -(-len(basis) // _CHAIN)
    if chains == 1:
        return matrix @ (basis * scale)
    half = chains // 2 * _CHAIN
    left = _product(matrix[:, :half], basis[:half], scale)
    return left.add_(_product(matrix[:, half:], basis[half:], scale))
