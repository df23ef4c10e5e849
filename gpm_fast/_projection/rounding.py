"""Stochastic rounding in plain PyTorch, for the half-precision weights that no kernel rounds."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.precision import full_precision

# In ulps of a typical anchor. This leaves the drift near that of one rounding, at any rate.
_SLACK = 1.5
# A CPU's slice stays in its caches, and a GPU's is large enough to keep it busy.
_CPU_ELEMENTS, _GPU_ELEMENTS = 1 << 18, 1 << 24


def slack_of(anchors: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the slack for `reference.damp`, for each matrix of anchors."""
    return anchors.abs().mean(dim=(-2, -1), keepdim=True) * (_SLACK * torch.finfo(dtype).eps)


def slices_of(tensor: Tensor) -> Iterator[slice]:
    """Cut the first axis into parts whose copies in fp32 stay small."""
    most = _CPU_ELEMENTS if tensor.is_cpu else _GPU_ELEMENTS
    step = max(1, most // max(1, tensor.shape[1:].numel()))
    return (slice(first, first + step) for first in range(0, len(tensor), step))


class Noise:
    """Hands out the bits of `reference.round_step`, for one part of a tensor after another."""

    def __init__(self, seed: int, step: Tensor) -> None:
        self._next = _mixed(step.int() + _signed(reference.mix_bits(seed)))

    def draw(self, like: Tensor) -> Tensor:
        counters = torch.arange(like.numel(), dtype=torch.int32, device=like.device)
        counters += self._next
        self._next = self._next + like.numel()
        return _mixed(counters).view(like.shape)


def store_rounded(target: Tensor, values: Tensor, bits: Tensor) -> None:
    """Copy fp32 values, and round them by the low 16 of the bits if the target is narrower."""
    if target.itemsize == 2:
        values = reference.round_stochastically(values, target.dtype, bits & 0xFFFF)
    target.copy_(values)


def scale_rounded(tensor: Tensor, factor: float, seed: int | None) -> None:
    """Multiply in place. With a seed, half precision is rounded stochastically."""
    if seed is None or tensor.itemsize > 2:
        tensor.mul_(factor)
        return
    noise = Noise(seed, torch.zeros((), device="cpu"))
    for part in slices_of(tensor):
        store_rounded(tensor[part], values := tensor[part].float() * factor, noise.draw(values))


def subtract_rounded(vectors: Tensor, excess: Tensor, basis: Tensor, seed: int) -> None:
    """Subtract `excess` · Mᵀ from vectors along the last axis. A stack has a basis for each row."""
    # Not every optimiser counts its steps, so the excess stands in for the number.
    noise = Noise(seed, excess.float().view(torch.int32).sum(dtype=torch.int32))
    excess = excess.view(*vectors.shape[:-1], excess.shape[-1])
    with full_precision(vectors.device):
        for part in slices_of(vectors):
            own = basis[part] if basis.ndim > 2 else basis
            values = torch.matmul(excess[part], own.mT).neg_().add_(vectors[part])
            store_rounded(vectors[part], values, noise.draw(values))


def _mixed(x: Tensor) -> Tensor:
    """Do `reference.mix_bits` in place, and in int32, which is several times as fast."""
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    x *= _signed(0x85EBCA6B)
    x ^= (x >> 13).bitwise_and_(0x7FFFF)
    x *= _signed(0xC2B2AE35)
    x ^= (x >> 16).bitwise_and_(0xFFFF)
    return x


def _signed(bits: int) -> int:
    return bits - (bits >> 31 << 32)
