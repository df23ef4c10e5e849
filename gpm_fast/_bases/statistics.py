"""What each method keeps of the samples."""

import copy
from abc import ABC, abstractmethod
from typing import Self

import torch
from torch import Tensor

from gpm_fast._bases.pieces import Piece
from gpm_fast._bases.rank_rule import Spectrum


class Statistics(ABC):
    written: tuple[str, ...]  # the attributes that `add` changes in place

    @abstractmethod
    def add(self, piece: Piece) -> Tensor:
        """Returns each row's energy. On a GPU it never waits."""

    @abstractmethod
    def spectrum(self, old: Tensor) -> Spectrum:
        """`old` is the old basis, orthonormal in fp64. More may be added afterwards."""

    def export(self) -> list[Tensor]:
        """For another rank's `absorb`: fp64, of shapes that the plan fixes, and with no sample."""
        return [getattr(self, name) for name in self.written]

    def absorb(self, exported: list[Tensor]) -> None:
        for name, theirs in zip(self.written, exported, strict=True):
            getattr(self, name).add_(theirs)

    def fork(self) -> Self:
        other = copy.copy(self)
        for name in self.written:
            setattr(other, name, getattr(self, name).clone())
        return other


def mirrored(lower: Tensor) -> Tensor:
    whole = lower.tril()
    return whole.add_(lower.tril(-1).T)


def descending_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of a symmetric matrix. At a trace of 1, no solver meets the limits of its range."""
    trace = matrix.diagonal().abs().sum()
    if not trace > 0:
        return matrix.new_zeros(len(matrix)), torch.eye(len(matrix), out=torch.empty_like(matrix))
    values, vectors = torch.linalg.eigh(matrix / -trace)
    return values.mul_(-trace).clamp_(min=0), vectors


def largest_eigenvalue(matrix: Tensor) -> float:
    return float(torch.linalg.eigvalsh(matrix)[-1]) if len(matrix) else 0.0


def gaussian(rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """The same numbers in every run and on every device, without the global generator."""
    generator = torch.Generator().manual_seed(rows)
    numbers = torch.randn(rows, columns, generator=generator, device="cpu", dtype=torch.float32)
    return numbers.to(device, dtype)
