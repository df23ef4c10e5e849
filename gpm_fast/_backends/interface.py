"""What a backend is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

C = TypeVar("C")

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

    def view(self, tensor: Tensor) -> Tensor:
        """The tensor as a count × width matrix."""
        strides = (1, self.stride) if self.transposed else (self.stride, 1)
        return tensor.detach().as_strided((self.count, self.width), strides)

    def is_aligned(self, address: int, dtype: torch.dtype) -> bool:
        """Whether every row of the matrix starts and ends on a 16-byte boundary."""
        row = self.count if self.transposed else self.width
        return (address | self.stride * dtype.itemsize | row * dtype.itemsize) % 16 == 0


class Problem(NamedTuple):
    """A class of layers: all that the choice of a kernel depends on. It is never empty."""

    layout: Layout
    dtype: torch.dtype
    aligned: bool
    rank: int  # of the packed basis; at least 1
    mode: Mode


class Job(NamedTuple):
    """One matrix's work. Its tensor comes with each launch, having passed every check."""

    problem: Problem
    packed: Tensor
    anchors: Tensor | None  # count × rank and contiguous, in units of the backend's choosing


Launch = Callable[[Sequence[Tensor]], None]
"""Takes a tensor for each job. Whoever calls it keeps the jobs alive."""


class Backend(ABC):
    name: str
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """The dtype of the sums, and so of the anchors, for tensors of `dtype`."""
        return torch.promote_types(dtype, torch.float32)

    def refusal(self, problem: Problem) -> str | None:
        """The limit that a problem of one of `dtypes` passes, if any."""
        return None

    @abstractmethod
    def pack_key(self, problem: Problem) -> Hashable:
        """Equal wherever `pack` gives the same result for one basis."""

    @abstractmethod
    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        """`basis` in the form that the kernel reads."""

    @abstractmethod
    def prepare(self, jobs: Sequence[Job]) -> Launch:
        """Do once what steps would repeat, for jobs that are all on one device."""

    @abstractmethod
    def describe(self, problem: Problem) -> str:
        """The kernel that the problem gets."""


class BackendUnavailableError(RuntimeError):
    """The message says why."""


class BackendBrokenError(BackendUnavailableError):
    """It is installed and suits the device, but does not load."""


def headroom(width: int) -> float:
    """A power of two above √width. Coefficients divided by it cannot overflow."""
    return float(2 << ((width - 1).bit_length() + 1) // 2)


def basis_divisor(width: int, dtype: torch.dtype) -> float:
    """For a basis packed in `dtype`. fp16 has no range to spare, and cannot overflow fp32."""
    return 1.0 if dtype == torch.float16 else headroom(width)


def grouped(jobs: Sequence[Job], config: Callable[[Problem], C]) -> dict[C, list[int]]:
    """The jobs' positions by configuration. Costly ones come first, so cheap ones fill the tail."""
    groups: dict[C, list[int]] = {}
    for position in sorted(range(len(jobs)), key=lambda at: -jobs[at].packed.numel()):
        groups.setdefault(config(jobs[position].problem), []).append(position)
    return groups
