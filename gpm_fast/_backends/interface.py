"""What a backend is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""In the order of `Dtype` in csrc."""


class Mode(IntEnum):
    """The numbers are shared with the kernels."""

    REMOVE = 0  # G ← G − (G M) Mᵀ
    KEEP = 1  # G ← (G M) Mᵀ, where M spans the complement
    RESTORE = 2  # G ← G − (G M − A) Mᵀ
    ANCHOR = 3  # A ← G M


class Layout(NamedTuple):
    """`count` vectors of length `width`: the rows of a matrix, or its columns if `transposed`."""

    count: int  # type: ignore[assignment]
    width: int
    stride: int  # elements between the matrix's rows
    transposed: bool


class Job(NamedTuple):
    """One matrix, not empty, that has passed every check."""

    tensor: Tensor
    layout: Layout
    packed: Tensor
    rank: int  # of the packed basis; at least 1
    mode: Mode
    anchors: Tensor | None  # count × rank and contiguous, in units of the backend's choosing

    def matrix(self) -> Tensor:
        """The tensor as a count × width view."""
        count, width, stride, transposed = self.layout
        strides = (1, stride) if transposed else (stride, 1)
        return self.tensor.detach().as_strided((count, width), strides)


class Backend(ABC):
    name: str
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the sums, and so of the anchors, for tensors of `dtype`."""
        return torch.promote_types(dtype, torch.float32)

    @abstractmethod
    def pack_key(self, dtype: torch.dtype, transposed: bool) -> Hashable:
        """Equal wherever `pack` gives the same result."""

    @abstractmethod
    def pack(self, basis: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
        """`basis` in the form that the kernel reads, for tensors of this dtype and orientation."""

    @abstractmethod
    def run(self, jobs: Sequence[Job]) -> None:
        """Do jobs that are all on one device."""

    @abstractmethod
    def describe(self, rank: int, dtype: torch.dtype) -> str:
        """The kernel that a job of this rank and dtype gets."""


class BackendUnavailableError(RuntimeError):
    """The message says why."""


def headroom(width: int) -> float:
    """A power of two above √width. Coefficients divided by it cannot overflow."""
    return float(2 << ((width - 1).bit_length() + 1) // 2)
