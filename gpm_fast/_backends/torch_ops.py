"""The `torch` backend: `mm` + `addmm_` in place, on any device.

Half-precision tensors go through fp32 in slices, except bf16 where the device has matrix units.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    Job,
    Launch,
    Mode,
    Moments,
    Problem,
    headroom,
)
from gpm_fast._backends.torch_moments import add_moments_in_fp64
from gpm_fast._backends.tuned import gpu_arch

# BLAS libraries sum skinny products in one chain, which misses the fp32 bound on wide layers.
_CHAIN = 256
# Temporaries may have this many elements, or an eighth of the tensor's if that is more.
_SMALL_TEMPORARY = 1 << 18
_SMALL_GPU_TEMPORARY = 1 << 25  # smaller products leave a GPU idle


@cache
def has_bf16_matrix_units(device: torch.device) -> bool:
    if device.type == "cpu":
        return bool(torch.cpu._is_amx_tile_supported())
    return gpu_arch(device) >= 80


class TorchBackend(Backend):
    name = "torch"
    dtypes = (*KERNEL_DTYPES, torch.float64)
    moment_dtype = torch.float64

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def pack_key(self, problem: Problem) -> torch.dtype:
        if problem.dtype == torch.bfloat16 and has_bf16_matrix_units(self._device):
            return torch.bfloat16
        return self.sum_dtype(problem.dtype)

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        # The headroom is undone here and not by `alpha`, which BLAS may apply to the coefficients.
        dtype, scale = self.pack_key(problem), headroom(len(basis))
        if dtype != torch.bfloat16:
            return basis.to(dtype).contiguous() * scale
        # cuBLAS has its fast kernels only for rows that are multiples of 16 bytes.
        width, rank = basis.shape
        both = basis.new_zeros((2, width, rank + -rank % 8), dtype=dtype)
        both[0, :, :rank], both[1, :, :rank] = basis.float() / scale, basis.float() * scale
        return both

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        return partial(self._run, jobs)

    def add_moments(self, job: Moments) -> None:
        add_moments_in_fp64(job)

    def describe(self, problem: Problem) -> str:
        return "torch (mm + addmm_)"

    def _run(self, jobs: Sequence[Job], tensors: Sequence[Tensor]) -> None:
        small = _SMALL_TEMPORARY if self._device.type == "cpu" else _SMALL_GPU_TEMPORARY
        with _sums_in_fp32(self._device):
            for job, tensor in zip(jobs, tensors, strict=True):
                _run_in_slices(job, job.problem.layout.view(tensor), small)


@contextmanager
def _sums_in_fp32(device: torch.device) -> Iterator[None]:
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        matmul, flag = torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
        if device.type == "cuda" and getattr(matmul, flag):
            setattr(matmul, flag, False)
            stack.callback(setattr, matmul, flag, True)
        yield


def _run_in_slices(job: Job, matrix: Tensor, small: int) -> None:
    problem, packed, anchors = job
    count, width = matrix.shape
    run = _run_bf16 if packed.dtype == torch.bfloat16 else _run_wide
    widens = matrix.dtype != packed.dtype or (run is _run_bf16 and _widens_for(matrix, anchors))
    step = max(1, max(small, count * width // 8) // (width if widens else problem.rank))
    if step >= count:
        return run(matrix, packed, problem.mode, anchors)
    for first in range(0, count, step):
        part = None if anchors is None else anchors[first : first + step]
        run(matrix[first : first + step], packed, problem.mode, part)


def _widens_for(matrix: Tensor, anchors: Tensor | None) -> bool:
    """Anchors meet unrounded sums, which only CUDA's mm gives for bf16 operands."""
    return anchors is not None and not matrix.is_cuda


def _run_bf16(matrix: Tensor, packed: Tensor, mode: Mode, anchors: Tensor | None) -> None:
    shrunk, grown = packed
    if anchors is None:
        return _update(matrix, _mm_along_memory(matrix, shrunk), grown, mode)
    if _widens_for(matrix, anchors):
        sums = matrix.float() @ shrunk.float()
    else:
        sums = torch.mm(matrix, shrunk, out_dtype=torch.float32)
    if mode is Mode.ANCHOR:
        anchors.copy_(sums[:, : anchors.shape[1]])
    else:
        sums[:, : anchors.shape[1]].sub_(anchors)
        _update(matrix, sums.bfloat16(), grown, mode)


def _mm_along_memory(matrix: Tensor, basis: Tensor) -> Tensor:
    return matrix @ basis if matrix.stride(1) == 1 else (basis.T @ matrix.T).T


def _run_wide(matrix: Tensor, packed: Tensor, mode: Mode, anchors: Tensor | None) -> None:
    wide = matrix.to(packed.dtype)
    coefficients = _product(wide, packed, headroom(len(packed)) ** -2)
    if anchors is not None:
        if mode is Mode.ANCHOR:
            anchors.copy_(coefficients)
            return
        coefficients.sub_(anchors)
    _update(wide, coefficients, packed, mode)
    if wide is not matrix:
        matrix.copy_(wide)


def _update(matrix: Tensor, coefficients: Tensor, basis: Tensor, mode: Mode) -> None:
    if mode is Mode.KEEP:
        matrix.addmm_(coefficients, basis.T, beta=0)
    else:
        matrix.addmm_(coefficients, basis.T, alpha=-1)


def _product(matrix: Tensor, basis: Tensor, scale: float) -> Tensor:
    """matrix @ (basis · scale), summed pairwise over short chains."""
    chains = -(-len(basis) // _CHAIN)
    if chains == 1:
        return matrix @ (basis * scale)
    half = chains // 2 * _CHAIN
    left = _product(matrix[:, :half], basis[:half], scale)
    return left.add_(_product(matrix[:, half:], basis[half:], scale))
