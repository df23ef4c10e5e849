"""The mathematics in plain PyTorch, in the dtype of the input. In fp64 it is the tests' oracle.

`basis` is d × k with orthonormal columns, and `dim` names the axis of length d.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

__all__ = ["anchor", "project", "rebalance", "restore", "update_basis"]

# With less of its energy outside the basis, a gradient's rounding would be scaled up to a step.
ENERGY_FLOOR = 1e-3

_Integers = TypeVar("_Integers", int, Tensor)


def project(g: Tensor, basis: Tensor, *, dim: int = -1) -> Tensor:
    """Remove from each vector along `dim` its part in the span of `basis`: g − M(Mᵀg)."""
    vectors, basis = g.movedim(dim, -1), basis.to(g.dtype)
    return (vectors - (vectors @ basis) @ basis.T).movedim(-1, dim)


def anchor(weight: Tensor, basis: Tensor, *, dim: int = -1) -> Tensor:
    """Return A = W M, with the k coefficients on the last axis."""
    return weight.movedim(dim, -1) @ basis.to(weight.dtype)


def restore(weight: Tensor, basis: Tensor, anchor: Tensor, *, dim: int = -1) -> Tensor:
    """Return the nearest weight for which W M = A again: W − (W M − A) Mᵀ."""
    vectors, basis = weight.movedim(dim, -1), basis.to(weight.dtype)
    return (vectors - (vectors @ basis - anchor.to(weight.dtype)) @ basis.T).movedim(-1, dim)


def adamw_step(
    weight: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    basis: Tensor,
    anchor: Tensor,
    *,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    maximize: bool = False,
    slack: float = 0.0,
    dim: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Project, take step number `step` of torch's AdamW, and restore. For `slack`, see `damp`.

    Returns the new weight, `exp_avg` and `exp_avg_sq`.
    """
    g = project(-g if maximize else g, basis, dim=dim)
    exp_avg = beta1 * exp_avg + (1 - beta1) * g
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * g * g
    update = exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + eps)
    weight = (1 - lr * weight_decay) * weight - lr * update
    if slack:
        excess = weight.movedim(dim, -1) @ basis.to(weight.dtype) - anchor
        anchor = anchor + excess - damp(excess, slack)
    return restore(weight, basis, anchor, dim=dim), exp_avg, exp_avg_sq


def row_adamw_step(
    weight: Tensor,
    g: Tensor,
    exp_avg: Tensor,
    exp_avg_sq_row: Tensor,
    basis: Tensor,
    anchor: Tensor,
    *,
    step: float,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    maximize: bool = False,
    slack: float = 0.0,
    restores: bool = True,
    dim: int = -1,
) -> tuple[Tensor, Tensor, Tensor]:
    """Do as `adamw_step`, with one second moment for each vector: `dim` has length 1 there.

    The update is orthogonal to the basis, so the restore only clears the rounding of earlier
    steps, and comes first. Decay pulls toward A Mᵀ, and so leaves W M alone.
    """
    p = project(-g if maximize else g, basis, dim=dim)
    energy, whole = (x.square().mean(dim, keepdim=True) for x in (p, g))
    exp_avg = beta1 * exp_avg + (1 - beta1) * p
    exp_avg_sq_row = beta2 * exp_avg_sq_row + (1 - beta2) * energy.maximum(ENERGY_FLOOR * whole)
    update = exp_avg / (1 - beta1**step) / ((exp_avg_sq_row / (1 - beta2**step)).sqrt() + eps)
    vectors, basis = weight.movedim(dim, -1), basis.to(weight.dtype)
    if restores:
        excess = vectors @ basis - anchor
        vectors = vectors - (damp(excess, slack) if slack else excess) @ basis.T
    vectors = vectors - lr * weight_decay * (vectors - anchor @ basis.T)
    return vectors.movedim(-1, dim) - lr * update, exp_avg, exp_avg_sq_row


def damp(excess: Tensor, slack: float | Tensor) -> Tensor:
    """Return the part of W M − A that a restore removes before it rounds stochastically.

    Removing all of it would round every weight anew, which leaves the next excess, and so the
    weights would wander even at a rate of 0. At most 0.39 · `slack` stays in a coefficient.
    """
    return torch.where(excess.abs() < slack, excess * (excess / slack).square(), excess)


def round_step(
    results: Sequence[Tensor], dtype: torch.dtype, *, seed: int, step: int, dim: int = -1
) -> list[Tensor]:
    """Round a step's weight and moments stochastically to bf16 or fp16.

    An element's 32 random bits depend only on `seed`, `step` and its index, which counts along
    `dim` first. The weight takes the low 16, `exp_avg` the middle and `exp_avg_sq` the high ones.
    """
    vectors = results[0].movedim(dim, -1)
    index = torch.arange(vectors.numel(), device=vectors.device).view(vectors.shape)
    bits = mix_bits(mix_bits(mix_bits(seed) + step) + index).movedim(-1, dim)
    return [
        round_stochastically(x, dtype, bits >> shift & 0xFFFF)
        for x, shift in zip(results, (0, 8, 16), strict=False)
    ]


def round_stochastically(x: Tensor, dtype: torch.dtype, noise: Tensor) -> Tensor:
    """Round to a neighbour in bf16 or fp16, without bias if `noise` is uniform below 2¹⁶.

    The noise is added to the bits of fp32 that `dtype` lacks, and then they are cut off.
    """
    x = x.float()
    if dtype == torch.bfloat16:
        rounded = (x.view(torch.int32) + noise.int() & -(1 << 16)).view(torch.float32)
    else:  # fp16's subnormals are lifted among its smallest normal numbers, which are spaced alike.
        lift = ((x.abs() < 2**-14) * 2**-14).float().copysign(x)
        bits = (x + lift).view(torch.int32) + (noise >> 3).int() & -(1 << 13)
        rounded = bits.view(torch.float32) - lift
    return torch.where(x.isnan(), x, rounded).to(dtype)


def mix_bits(x: _Integers) -> _Integers:
    """Mix the low 32 bits with MurmurHash3's finaliser, which kernels compute in uint32."""
    x = x & 0xFFFFFFFF
    x = (x ^ x >> 16) * (0x85EBCA6B - 2**32) & 0xFFFFFFFF  # negative, so that int64 holds it
    x = (x ^ x >> 13) * (0xC2B2AE35 - 2**32) & 0xFFFFFFFF
    return x ^ x >> 16


def update_basis(
    samples: Tensor, basis: Tensor | None = None, *, threshold: float = 0.97
) -> Tensor:
    """Append to `basis` the fewest directions that bring it to `threshold` of the energy."""
    x = samples.reshape(-1, samples.shape[-1]).double()
    old = x.new_zeros(x.shape[1], 0) if basis is None else basis.double()
    _, singular, directions = torch.linalg.svd(project(x, old), full_matrices=False)
    energy = singular.square()
    count = int((energy > 1e-12 * torch.linalg.matrix_norm(x, 2).square()).sum())
    if threshold < 1:
        tie = min(1e-6, (1 - threshold) / 100)
        left_out = energy.flip(0).cumsum(0).flip(0)  # with 0, 1, 2, ... directions appended
        count = min(count, int((left_out > (1 - threshold + tie) * x.square().sum()).sum()))
    return torch.cat([old, directions[:count].T], dim=1).to(samples.dtype)


def rebalance(
    samples: Tensor,
    basis: Tensor,
    energies: Tensor,
    *,
    threshold: float = 0.97,
    max_rank: int | None = None,
    weight: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return the leading eigenvectors and eigenvalues of M diag(e) Mᵀ + weight · XᵀX / ‖X‖².

    Energies are shares of all weight so far, before and after, and an empty basis stands for no
    earlier weight. The fewest that sum to `threshold` are kept, and at most `max_rank`. If the
    earlier energies fall short of `threshold`, the new ones need not make up for that.
    """
    x = samples.reshape(-1, samples.shape[-1]).double()
    share = weight / (1 + weight) if basis.shape[1] else 1.0
    earlier = basis.double() * ((1 - share) * energies.double().to(x.device)).sqrt()
    rows = torch.cat([earlier.T, x * (share**0.5 / x.norm())])
    _, singular, directions = torch.linalg.svd(rows, full_matrices=False)
    energy = singular.square()
    count = int((energy > 1e-12 * energy[0]).sum())
    if threshold < 1:
        tie = min(1e-6, (1 - threshold) / 100)
        goal = threshold - (1 - share) * max(0.0, threshold - float(energies.sum()))
        count = min(count, 1 + int((energy.cumsum(0) < goal - tie).sum()))
    count = count if max_rank is None else min(count, max_rank)
    return directions[:count].T.to(samples.dtype), energy[:count]
