"""The `torch` backend: `mm` + `addmm_` in place, on any device.

Half-precision tensors go through fp32 in slices, except where the device has matrix units.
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
    basis_divisor,
    headroom,
)
from gpm_fast._backends.torch_moments import add_moments_in_fp64
from gpm_fast._backends.tuned import gpu_arch

# BLAS libraries sum skinny products in one chain, which misses the fp32 bound on wide layers.
_CHAIN = 256
_NARROW_SUMS = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
# Temporaries may have this many elements, or an eighth of the tensor's if that is more.
_SMALL_TEMPORARY = 1 << 18
_SMALL_GPU_TEMPORARY = 1 << 25  # smaller products leave a GPU idle


@cache
def matrix_unit_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    if device.type == "cpu":
        return (torch.bfloat16,) if torch.cpu._is_amx_tile_supported() else ()
    return (torch.bfloat16, torch.float16) if gpu_arch(device) >= 80 else ()


class TorchBackend(Backend):
    name = "torch"
    dtypes = (*KERNEL_DTYPES, torch.float64)
    moment_dtype = torch.float64

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def anchor_unit(self, problem: Problem) -> float:
        return basis_divisor(problem.layout.width, self.pack_key(problem))

    def pack_key(self, problem: Problem) -> torch.dtype:
        if problem.dtype in matrix_unit_dtypes(self._device):
            return problem.dtype
        return self.sum_dtype(problem.dtype)

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        # The headroom is undone here and not by `alpha`, which BLAS may apply to the coefficients.
        dtype = self.pack_key(problem)
        scale = basis_divisor(len(basis), dtype)
        if dtype.itemsize > 2:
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
        matmul = torch.backends.cuda.matmul
        for flag in _NARROW_SUMS if device.type == "cuda" else ():
            if getattr(matmul, flag):
                setattr(matmul, flag, False)
                stack.callback(setattr, matmul, flag, True)
        yield


def _run_in_slices(job: Job, matrix: Tensor, small: int) -> None:
    problem, packed, anchors = job
    count, width = matrix.shape
    run = _run_half if packed.element_size() == 2 else _run_wide
    widens = matrix.dtype != packed.dtype or (run is _run_half and not matrix.is_cuda)
    widens &= not (packed.dtype == torch.bfloat16 and anchors is None)
    step = max(1, max(small, count * width // 8) // (width if widens else problem.rank))
    if step >= count:
        return run(matrix, packed, problem.mode, anchors)
    for first in range(0, count, step):
        part = None if anchors is None else anchors[first : first + step]
        run(matrix[first : first + step], packed, problem.mode, part)


def _run_half(matrix: Tensor, packed: Tensor, mode: Mode, anchors: Tensor | None) -> None:
    shrunk, grown = packed
    if anchors is None and matrix.dtype == torch.bfloat16:
        return _update(matrix, _mm_along_memory(matrix, shrunk), grown, mode)
    if matrix.is_cuda:
        sums = torch.mm(matrix, shrunk, out_dtype=torch.float32)
    else:  # no other device's mm leaves its sums unrounded
        sums = matrix.float() @ shrunk.float()
    if anchors is not None:
        if mode is Mode.ANCHOR:
            anchors.copy_(sums[:, : anchors.shape[1]])
            return None
        sums[:, : anchors.shape[1]].sub_(anchors)
    if matrix.dtype == torch.float16:
        # Loss-scaled coefficients overflow fp16, so the basis takes over a power of two from them.
        peak = torch.linalg.vector_norm(sums, torch.inf, dim=1).nan_to_num_(0, 0).max()
        excess = (peak / 2**15).clamp_(min=1).log2_().ceil_().exp2_()
        sums, grown = sums.div_(excess), grown * excess
    return _update(matrix, sums.to(matrix.dtype), grown, mode)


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
    """matrix @ (basis · scale), summed pairwise. `addmm_` would let BLAS continue the chain."""
    chains = -(-len(basis) // _CHAIN)
    if chains == 1:
        return matrix @ (basis * scale)
    half = chains // 2 * _CHAIN
    left = _product(matrix[:, :half], basis[:half], scale)
    return left.add_(_product(matrix[:, half:], basis[half:], scale))
