"""The exact method: the eigenvectors of XᵀX, or of X Xᵀ while that is the smaller."""

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._bases.methods.statistics import Statistics, descending_eigenpairs, spectrum_of_factor
from gpm_fast._bases.rank_rule import Spectrum
from gpm_fast._bases.samples import Piece
from gpm_fast._linalg import complement


class Gram(Statistics):
    """The lower triangle of XᵀX."""

    written = ("_lower",)

    def __init__(self, backend: Backend, width: int, device: torch.device) -> None:
        self.backend = backend
        self._lower = torch.zeros(width, width, dtype=torch.float64, device=device)

    def add(self, piece: Piece) -> Tensor:
        return piece.add_to(self.backend, self._lower)

    def spectrum(self, old: Tensor, prior: Tensor | None) -> Spectrum:
        gram, (width, rank) = self._mirrored(), old.shape
        total, free, inside = gram.trace().item(), None, None
        if prior is not None:
            gram.addmm_(old * prior, old.T)
        elif 4 * rank > width:  # the smaller eigenproblem repays the change of axes
            inside, free = (gram @ old).mul_(old).sum(dim=0), complement(old)
            gram = free.T @ (gram @ free)
        else:
            inside = remove_span_(gram, old)
        energies, vectors = descending_eigenpairs(gram)
        return Spectrum(
            energies,
            lambda count: vectors[:, :count] if free is None else free @ vectors[:, :count],
            total,
            lambda: _largest_eigenvalue(self._lower) if prior is None else float(energies[0]),
            inside=inside,
        )

    def _mirrored(self) -> Tensor:
        return self._lower.tril().add_(self._lower.tril(-1).T)


def remove_span_(gram: Tensor, old: Tensor) -> Tensor:
    """Turn G into (I − M Mᵀ) G (I − M Mᵀ), and return the diagonal of MᵀG M."""
    half = gram @ old
    inside = old.T @ half
    half.addmm_(old, inside, alpha=-0.5)
    gram.addmm_(old, half.T, alpha=-1).addmm_(half, old.T, alpha=-1)
    return inside.diagonal().clone()


def spectrum_of_rows(rows: Tensor, old: Tensor, prior: Tensor | None) -> Spectrum:
    """Return `Statistics.spectrum` for samples that are all at hand, in fp64."""
    inner, cross = rows @ rows.T, (rows @ old).T
    found = spectrum_of_factor(inner, cross, rows.T.matmul, float(inner.trace()), old, prior)
    if prior is None:
        found = found._replace(largest=lambda: _largest_eigenvalue(rows @ rows.T))
    return found._replace(unresolved=0.0)


def _largest_eigenvalue(lower: Tensor) -> float:
    return float(torch.linalg.eigvalsh(lower)[-1])
