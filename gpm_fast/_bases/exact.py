"""The exact method: the eigenvectors of XᵀX, or of X Xᵀ while that is the smaller, in fp64."""

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._bases.rank_rule import Spectrum


class ExactStatistics:
    """Holds at most d × d numbers: the rows while there are fewer than d, and then their Gram."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._rows: list[Tensor] = []
        self._count = 0
        self._gram: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        """`rows` are fp64, and are this object's to keep."""
        self._rows.append(rows)
        self._count += len(rows)
        if self._count >= self._width:
            if self._gram is None:
                self._gram = rows.new_zeros(self._width, self._width)
            waiting = torch.cat(self._rows) if len(self._rows) > 1 else rows
            self._gram.addmm_(waiting.T, waiting)
            self._rows.clear()

    def spectrum(self, old: Tensor) -> Spectrum:
        """`old` is orthonormal in fp64. At least one row has been added."""
        if self._gram is None:
            return _from_rows(torch.cat(self._rows), old)
        return _from_gram(self._gram, old)


def _from_gram(gram: Tensor, old: Tensor) -> Spectrum:
    residual = reference.project(reference.project(gram, old), old, dim=0)
    energies, vectors = _descending_eigenpairs(residual)
    return Spectrum(
        energies, lambda count: vectors[:, :count], gram.trace().item(), lambda: _largest(gram)
    )


def _from_rows(rows: Tensor, old: Tensor) -> Spectrum:
    residual = reference.project(rows, old)
    energies, mixtures = _descending_eigenpairs(residual @ residual.T)
    return Spectrum(
        energies,
        lambda count: residual.T @ mixtures[:, :count],
        rows.square().sum().item(),
        lambda: _largest(rows @ rows.T),
    )


def _descending_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = torch.linalg.eigh(matrix)
    return values.flip(0).clamp_(min=0), vectors.flip(1)


def _largest(matrix: Tensor) -> float:
    return float(torch.linalg.eigvalsh(matrix)[-1])
