"""The exact method: the eigenvectors of XᵀX, or of X Xᵀ while that is the smaller."""

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import Backend
from gpm_fast._bases.pieces import Piece
from gpm_fast._bases.rank_rule import Spectrum
from gpm_fast._bases.statistics import (
    Statistics,
    descending_eigenpairs,
    largest_eigenvalue,
    mirrored,
)
from gpm_fast._projection.subspace import complement


class Gram(Statistics):
    written = ("_lower",)

    def __init__(self, backend: Backend, width: int, device: torch.device) -> None:
        self._backend = backend
        self._lower = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, piece: Piece) -> Tensor:
        return piece.add_to(self._backend, self._lower)

    def spectrum(self, old: Tensor) -> Spectrum:
        gram, (width, rank) = mirrored(self._lower), old.shape
        total = gram.trace().item()
        if 4 * rank > width:  # the smaller eigenproblem repays the change of axes
            free = complement(old)
            energies, vectors = descending_eigenpairs(free.T @ (gram @ free))
            return Spectrum(energies, lambda n: free @ vectors[:, :n], total, self._largest)
        energies, vectors = descending_eigenpairs(outside_(gram, old))
        return Spectrum(energies, lambda n: vectors[:, :n], total, self._largest)

    def _largest(self) -> float:
        return largest_eigenvalue(self._lower)  # LAPACK reads only that triangle


def outside_(gram: Tensor, old: Tensor) -> Tensor:
    """(I − M Mᵀ) G (I − M Mᵀ), in place."""
    if old.shape[1]:
        half = gram @ old
        half.addmm_(old, old.T @ half, alpha=-0.5)
        update = old @ half.T
        gram.sub_(update).sub_(update.T)
    return gram


def spectrum_of_rows(rows: Tensor, old: Tensor) -> Spectrum:
    residual = reference.project(rows, old)
    energies, mixtures = descending_eigenpairs(residual @ residual.T)
    return Spectrum(
        energies,
        lambda count: residual.T @ mixtures[:, :count],
        rows.square().sum().item(),
        lambda: largest_eigenvalue(rows @ rows.T),
    )
