"""The mathematics in plain PyTorch, in the dtype of the input. In fp64 it is the tests' oracle.

`basis` is d × k with orthonormal columns, and `dim` names the axis of length d.
"""

import torch
from torch import Tensor

__all__ = ["anchor", "project", "restore", "update_basis"]


def project(g: Tensor, basis: Tensor, *, dim: int = -1) -> Tensor:
    """Remove from each vector along `dim` its part in the span of `basis`: g − M(Mᵀg)."""
    vectors, basis = g.movedim(dim, -1), basis.to(g.dtype)
    return (vectors - (vectors @ basis) @ basis.T).movedim(-1, dim)


def anchor(weight: Tensor, basis: Tensor, *, dim: int = -1) -> Tensor:
    """A = W M, with the k coefficients on the last axis."""
    return weight.movedim(dim, -1) @ basis.to(weight.dtype)


def restore(weight: Tensor, basis: Tensor, anchor: Tensor, *, dim: int = -1) -> Tensor:
    """The nearest weight for which W M = A again: W − (W M − A) Mᵀ."""
    vectors, basis = weight.movedim(dim, -1), basis.to(weight.dtype)
    return (vectors - (vectors @ basis - anchor.to(weight.dtype)) @ basis.T).movedim(-1, dim)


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
