"""Any tensor as the matrices that kernels take. Vectors keep their logical order throughout."""

from collections.abc import Iterator
from itertools import pairwise

from torch import Tensor

from gpm_fast._backends.interface import Layout

_PIECE_ELEMENTS = 1 << 18


def matrix_layout(tensor: Tensor, dim: int) -> Layout | None:
    """Return how a kernel can walk the tensor where it lies, or None if it needs copies."""
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    width, step = axes.pop(dim)
    others = [axis for axis in axes if axis[0] != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(others)):
        return None
    count = tensor.numel() // width
    between = others[-1][1] if others else width
    if step == 1 or width == 1:
        return Layout(count, width, between, transposed=False)
    if between == 1 or count == 1:
        return Layout(count, width, step, transposed=True)
    return None


def pieces(vectors: Tensor) -> Iterator[Tensor]:
    """Yield small consecutive views of a tensor whose last axis holds the vectors."""
    if vectors.ndim == 1 or vectors.numel() <= _PIECE_ELEMENTS:
        yield vectors
    elif step := _PIECE_ELEMENTS // vectors[0].numel():
        yield from vectors.split(step)
    else:
        for part in vectors:
            yield from pieces(part)
