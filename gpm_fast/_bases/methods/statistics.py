"""What every method keeps of the samples, and the steps that the methods share at the end."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._bases.rank_rule import Spectrum
from gpm_fast._bases.samples import Piece


class Statistics(ABC):
    backend: Backend
    written: tuple[str, ...]  # the attributes that `add` changes in place

    @abstractmethod
    def add(self, piece: Piece) -> Tensor:
        """Take in the samples and return each one's energy, without waiting for a GPU."""

    @abstractmethod
    def spectrum(self, old: Tensor, prior: Tensor | None) -> Spectrum:
        """Return the spectrum outside M = `old`, or that of M diag(prior) Mᵀ + XᵀX.

        `old` is orthonormal in fp64. More samples may be added afterwards.
        """

    def export(self) -> list[Tensor]:
        """Return what another process's `absorb` takes: fp64, in shapes that the plan fixes."""
        return [getattr(self, name) for name in self.written]

    def absorb(self, exported: list[Tensor]) -> None:
        for name, theirs in zip(self.written, exported, strict=True):
            getattr(self, name).add_(theirs)

    def fork(self) -> Self:
        other = copy.copy(self)
        for name in self.written:
            setattr(other, name, getattr(self, name).clone())
        return other


def spectrum_of_factor(
    inner: Tensor,
    cross: Tensor,
    times: Callable[[Tensor], Tensor],
    total: float,
    old: Tensor,
    prior: Tensor | None,
    inside: Tensor | None = None,
) -> Spectrum:
    """Return the spectrum from a factor B with B Bᵀ ⪯ XᵀX, by an eigenproblem of B's width.

    `inner` is BᵀB, `cross` is MᵀB, `times` multiplies B by a matrix, and `total` is ‖X‖².
    `inside` is the samples' energy in each column of M, where that is known exactly.
    """
    if prior is not None:
        rank, roots = len(prior), prior.sqrt()[:, None]
        joined = torch.block_diag(prior.diag(), inner)
        joined[rank:, :rank] = (roots * cross).T
        energies, mixtures = descending_eigenpairs(joined)

        def directions(count: int) -> Tensor:
            return times(mixtures[rank:, :count]).addmm_(old, roots * mixtures[:rank, :count])

        unresolved = max(0.0, total - float(inner.trace()))
        return Spectrum(energies, directions, total, lambda: float(energies[0]), unresolved)
    inside = cross.square().sum(dim=1) if inside is None else inside
    energies, mixtures = descending_eigenpairs(inner.addmm_(cross.T, cross, alpha=-1))
    return Spectrum(
        energies,
        lambda count: times(mixtures[:, :count]),
        total,
        lambda: min(total, float(inside.sum() + energies[0])),  # at most k + 1 times the truth
        max(0.0, total - float(inside.sum() + energies.sum())),
        inside,
    )


def descending_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenpairs of a symmetric matrix, of which only the lower triangle is read."""
    trace = matrix.diagonal().abs().sum()  # at a trace of 1, no solver meets its range's limits
    if not trace > 0:
        return matrix.new_zeros(len(matrix)), torch.eye(len(matrix), out=torch.empty_like(matrix))
    values, vectors = torch.linalg.eigh(matrix / -trace)
    return values.mul_(-trace).clamp_(min=0), vectors


def gaussian(rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the same numbers in every run and on every device, without the global generator."""
    generator = torch.Generator().manual_seed(rows)
    numbers = torch.randn(rows, columns, generator=generator, device="cpu", dtype=torch.float32)
    return numbers.to(device, dtype)
