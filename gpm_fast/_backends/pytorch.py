"""The `torch` backend: `mm` + `addmm_` in place, on any device.

Half-precision tensors go through fp32 in slices, except where the device has matrix units.
A sum of n equal terms in one fp32 chain errs by up to 1.5e-8 · n, so the fp32 bound allows chains
of 256. A BLAS may cut its sums that short by itself, or not, so G M has several forms.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache
from math import isqrt

import torch
from torch import Tensor

from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    GramJob,
    Job,
    Launch,
    Layout,
    Mode,
    Problem,
    basis_divisor,
)
from gpm_fast._backends.precision import full_precision, is_capturing, without_autocast
from gpm_fast._backends.tuned import gpu_arch
from gpm_fast._torch_compat import cpu_multiplies_bf16

_NARROW_SUMS = (
    "allow_bf16_reduced_precision_reduction",
    "allow_fp16_reduced_precision_reduction",
    "allow_fp16_accumulation",
)
_LONG_CHAIN = 1 << 15  # what the bounds for half precision and TF32 allow
_CPU_VECTORS = 1024  # in a slice: enough for BLAS to reach its speed
_LARGEST_PROBE = 1 << 22  # elements, unless so many vectors have more
# Temporaries may have this many elements, or an eighth of the tensor's if that is more.
_SMALL_TEMPORARY = 1 << 18
_SMALL_GPU_TEMPORARY = 1 << 25  # smaller products leave a GPU idle
Product = Callable[[Tensor, Tensor], Tensor]

CHAIN = 256
_SKINNY = 128
_PROBE_BOUND = 4.5e-6  # leaves a tenth of the fp32 bound for the other roundings
_FEWEST_PROBED_SUMS = 256  # fewer could all round well by luck
_GRAM_CHAIN = 64  # as in the kernels; longer fp32 sums miss the bound on constant rows
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 20, 1 << 24  # of a temporary


@cache
def matrix_unit_dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    """Return the half-precision dtypes that the device multiplies faster than fp32."""
    if device.type == "cpu":
        return (torch.bfloat16,) if cpu_multiplies_bf16() else ()
    return (torch.bfloat16, torch.float16) if gpu_arch(device) >= 80 else ()


def allows_tf32(device: torch.device) -> bool:
    """Return whether PyTorch's fp32 products may round their operands to TF32."""
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


class TorchBackend(Backend):
    name = "torch"
    dtypes = (*KERNEL_DTYPES, torch.float64)

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def anchor_unit(self, problem: Problem) -> float:
        return basis_divisor(problem.layout.width, self.pack_key(problem))

    def pack_key(self, problem: Problem) -> torch.dtype:
        if problem.dtype in matrix_unit_dtypes(self._device):
            return problem.dtype
        return self.sum_dtype(problem.dtype)

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        """Return the basis times its headroom, and behind it the basis divided by its headroom.

        `alpha` cannot take the place of either, since BLAS may apply it where it overflows.
        On a CPU, two more parts of a half-precision basis hold the second one in fp32.
        """
        (width, rank), dtype = basis.shape, self.pack_key(problem)
        scale, is_half = basis_divisor(width, dtype), dtype.itemsize == 2
        wide, on_cpu = basis.to(self.sum_dtype(dtype)), self._device.type == "cpu"
        # A GPU's memory is scarce, and its steps divide a large basis in under 3% of their time.
        has_both = is_half or on_cpu or basis.numel() <= _SMALL_TEMPORARY
        # cuBLAS has its fast kernels only for rows of a multiple of 16 bytes. A CPU takes pairs.
        padding = -rank % (2 if on_cpu else 8) if is_half else 0
        parts = 4 if is_half and on_cpu else 1 + has_both
        packed = basis.new_zeros((parts, width, rank + padding), dtype=dtype)
        for copy, factor in zip(packed, (scale, 1 / scale), strict=False):
            copy[:, :rank] = wide * factor
        if parts == 4:
            _unrounded(packed)[:, :rank] = wide / scale
        return packed

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        @cache  # how BLAS sums depends on these two, which the user may change between steps
        def layers(threads: int, in_tf32: bool) -> list[_Layer]:
            return [_Layer(job, threads, in_tf32) for job in jobs]

        def launch(tensors: Sequence[Tensor]) -> None:
            with torch.no_grad(), _sums_in_fp32(self._device):
                planned = layers(torch.get_num_threads(), allows_tf32(self._device))
                for layer, tensor in zip(planned, tensors, strict=True):
                    layer.run(tensor)

        return launch

    def add_gram(self, job: GramJob) -> None:
        add_gram_in_torch(job)

    def describe(self, problem: Problem) -> str:
        return "torch (mm + addmm_)"


class _Layer:
    """One job's slices, and all else that its steps would otherwise work out again."""

    def __init__(self, job: Job, threads: int, in_tf32: bool) -> None:
        (layout, dtype, _, rank, self._mode), packed, anchors = job
        count, width, stride, transposed = layout
        self._view = (count, width), (1, stride) if transposed else (stride, 1)
        self._grown, self._shrunk = packed[0].T, packed[1] if len(packed) > 1 else None
        if len(packed) == 4 and anchors is not None:
            self._shrunk = _unrounded(packed)  # A restore would take the rounding for drift.
        self._widens = dtype != packed.dtype
        self._narrows = packed.itemsize == 2 and (anchors is not None or dtype == torch.float16)
        if packed.dtype == torch.float16:
            self._powers = torch.arange(16, dtype=torch.float32, device=packed.device).exp2_()
            self._limits = self._powers[:-1] * 2**15
        is_exact = dtype == torch.float32 and not in_tf32

        def product(vectors: int) -> Product:
            if packed.itemsize == 2:
                return _mm_in_fp32 if self._narrows else plain
            if dtype == torch.float64 or width <= (CHAIN if is_exact else _LONG_CHAIN):
                return plain
            if is_exact:
                return exact_product(layout._replace(count=vectors), rank, packed.device, threads)
            return batched

        on_cpu = packed.device.type == "cpu"
        small = _SMALL_TEMPORARY if on_cpu else _SMALL_GPU_TEMPORARY
        room = max(small, count * width // 8)
        most = max(1, room // rank)
        if on_cpu and is_exact and width > CHAIN:  # a slice is probed on a matrix of its size
            most = min(most, max(_CPU_VECTORS, _LARGEST_PROBE // width))
        if self._widens or (self._narrows and not packed.is_cuda):
            most = min(most, max(room // width, rank))
        if product(_slice_length(count, most)) is batched:
            most = min(most, max(1, room // (width // CHAIN * rank)))
        step = _slice_length(count, most)
        self._slices = [
            (rows, product(rows.stop - rows.start), None if anchors is None else anchors[rows])
            for rows in (slice(first, min(count, first + step)) for first in range(0, count, step))
        ]

    def run(self, tensor: Tensor) -> None:
        """Project, restore or anchor the tensor, slice by slice."""
        is_matrix = (tensor.shape, tensor.stride()) == self._view
        matrix, shrunk = tensor if is_matrix else tensor.as_strided(*self._view), self._shrunk
        if shrunk is None:
            shrunk = self._grown.T * basis_divisor(matrix.shape[1], matrix.dtype) ** -2
        for rows, product, anchors in self._slices:
            part = matrix[rows] if len(self._slices) > 1 else matrix
            wide = part.float() if self._widens else part
            sums, grown = product(wide, shrunk), self._grown
            if anchors is not None:
                unpadded = sums[:, : anchors.shape[1]] if self._narrows else sums
                if self._mode is Mode.ANCHOR:
                    anchors.copy_(unpadded)
                    continue
                unpadded.sub_(anchors)
            if self._narrows:
                sums, grown = self._narrowed(sums)
            if self._mode is Mode.KEEP:
                wide.addmm_(sums, grown, beta=0)
            else:
                wide.addmm_(sums, grown, alpha=-1)
            if self._widens:
                part.copy_(wide)

    def _narrowed(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        """Return the second product's operands in half precision."""
        if self._grown.dtype == torch.bfloat16:
            return sums.bfloat16(), self._grown
        # Loss-scaled coefficients overflow fp16, so the basis takes over a power of two from them.
        peak = torch.linalg.vector_norm(sums.nan_to_num(0, 0, 0), torch.inf)
        excess = self._powers.take(torch.bucketize(peak, self._limits))
        narrow = torch.div(sums, excess, out=torch.empty_like(sums, dtype=torch.float16))
        return narrow, self._grown * excess


def _unrounded(packed: Tensor) -> Tensor:
    return packed[2:].view(torch.float32).view(packed.shape[1:])


def _slice_length(count: int, most: int) -> int:
    """Return the length of equal slices of about `most` vectors, aligned where they are long."""
    length = -(-count // -(-count // most))
    return min(count, length + -length % 8 if length > 64 else length)


def _mm_in_fp32(matrix: Tensor, basis: Tensor) -> Tensor:
    if matrix.is_cuda:  # no other device's mm leaves its sums unrounded
        return torch.mm(matrix, basis, out_dtype=torch.float32)
    return accumulated(matrix, basis)


@contextmanager
def _sums_in_fp32(device: torch.device) -> Iterator[None]:
    """Turn off, for a while, each switch that would take a product past the error bounds."""
    on_gpu, matmul = device.type == "cuda", torch.backends.cuda.matmul
    # On a GPU the user may allow TF32, which has a bound of its own.
    with (without_autocast if on_gpu else full_precision)(device), ExitStack() as stack:
        for flag in _NARROW_SUMS if on_gpu else ():
            if getattr(matmul, flag):
                setattr(matmul, flag, False)
                stack.callback(setattr, matmul, flag, True)
        yield


def plain(matrix: Tensor, basis: Tensor) -> Tensor:
    """Return the product by one `mm`, in the order that BLAS ran faster for transposed matrices."""
    if matrix.stride(1) == 1 or (basis.itemsize > 2 and basis.shape[1] <= _SKINNY):
        return torch.mm(matrix, basis)
    return torch.mm(basis.T, matrix.T).T


def accumulated(matrix: Tensor, basis: Tensor) -> Tensor:
    """Return the fp32 product by an `addmm_` for each chunk of d. BLAS may make that one chain."""
    pairs = zip(matrix.split(CHAIN, dim=1), basis.split(CHAIN), strict=True)
    chunks = ((left.float(), right.float()) for left, right in pairs)
    sums = torch.mm(*next(chunks))
    for chunk in chunks:
        sums.addmm_(*chunk)
    return sums


def batched(matrix: Tensor, basis: Tensor) -> Tensor:
    """Return the product by one `bmm` over the chunks of d, and a sum. No chain is long."""
    (count, width), (down, along), chunks = matrix.shape, matrix.stride(), len(basis) // CHAIN
    whole = chunks * CHAIN
    left = matrix.as_strided((chunks, count, CHAIN), (CHAIN * along, down, along))
    sums = torch.bmm(left, basis[:whole].view(chunks, CHAIN, -1)).sum(dim=0)
    return sums if whole == width else sums.add_(torch.mm(matrix[:, whole:], basis[whole:]))


@lru_cache(maxsize=4096)
def exact_product(layout: Layout, rank: int, device: torch.device, threads: int) -> Product:
    """Return the cheapest product that keeps the fp32 bound on this BLAS, with so many threads."""
    # A GPU's BLAS makes one chain, and the chunks' sums cost little until they outgrow G itself.
    is_worth_a_probe = device.type == "cpu" or (rank > CHAIN and not is_capturing())
    if is_worth_a_probe and layout.count * rank >= _FEWEST_PROBED_SUMS:
        for product in (plain, accumulated):
            if worst_error(product, layout, rank, device) <= _PROBE_BOUND:
                return product
    return batched


def worst_error(product: Product, layout: Layout, rank: int, device: torch.device) -> float:
    """Return the product's largest relative error on constant vectors, whose errors add up."""
    count, width, stride, transposed = layout
    rows, columns = (
        torch.linspace(1, top, size, dtype=torch.float32, device=device).sqrt_()
        for top, size in ((3.7, count), (4.3, rank))
    )
    matrix = rows.new_empty_strided((count, width), (1, stride) if transposed else (stride, 1))
    sums = product(matrix.copy_(rows[:, None]), columns.repeat(width, 1))
    return sums.div_(rows[:, None]).div_(columns * width).sub_(1).abs_().max().item()


def add_gram_in_torch(job: GramJob) -> None:
    """Add to the Gram matrix or its sketch, in the dtype of the job's energies."""
    limit = _CPU_ELEMENTS if job.rows.is_cpu else _GPU_ELEMENTS
    step = max(2, limit // job.rows.shape[1] // _GRAM_CHAIN) * _GRAM_CHAIN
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
    chains = 0 if left.dtype == torch.float64 else len(left) // _GRAM_CHAIN
    side, whole = max(64, isqrt(limit // max(4, chains)) // 16 * 16), chains * _GRAM_CHAIN
    for row, column in itertools.product(
        range(0, left.shape[1], side), range(0, right.shape[1], side)
    ):
        if left is not right or column <= row:
            place = slice(row, row + side), slice(column, column + side)
            a, b = left[:, place[0]], right[:, place[1]]
            tile = a[whole:].T @ b[whole:]
            if chains:
                a, b = (x[:whole].unflatten(0, (chains, _GRAM_CHAIN)) for x in (a, b))
                tile += torch.bmm(a.mT, b).sum(dim=0)
            yield place, tile
