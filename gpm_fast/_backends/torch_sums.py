"""The `torch` backend's first product, G M, in the cheapest form that keeps the error bound.

A sum of n equal terms in one fp32 chain errs by up to 1.5e-8 · n, so the fp32 bound allows chains
of 256. A BLAS may cut its sums that short by itself, or not, depending on the shape.
"""

from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor

from gpm_fast._backends.capture import is_capturing
from gpm_fast._backends.interface import Layout

Product = Callable[[Tensor, Tensor], Tensor]

CHAIN = 256
_SKINNY = 128
_PROBE_BOUND = 4.5e-6  # leaves a tenth of the fp32 bound for the other roundings
_FEWEST_PROBED_SUMS = 256  # fewer could all round well by luck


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
