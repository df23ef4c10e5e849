"""What a backend is given, and what it must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from enum import IntEnum
from importlib import import_module, resources
from types import ModuleType
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from gpm_fast._backends.precision import product_eps
from gpm_fast._backends.rule import Rule, Update, UpdateKind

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
        """Return the tensor as a count × width matrix."""
        strides = (1, self.stride) if self.transposed else (self.stride, 1)
        return tensor.detach().as_strided((self.count, self.width), strides)

    def is_aligned(self, address: int, dtype: torch.dtype) -> bool:
        """Return whether every row of the matrix starts and ends on a 16-byte boundary."""
        row = self.count if self.transposed else self.width
        return (address | self.stride * dtype.itemsize | row * dtype.itemsize) % 16 == 0


def packed_rows(count: int, width: int) -> Layout:
    return Layout(count, width, width, transposed=False)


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
    anchors: Tensor | None  # count × rank and contiguous, in the backend's `anchor_unit`


Launch = Callable[[Sequence[Tensor]], None]
"""Takes a tensor for each job. Whoever calls it keeps the jobs alive."""


class UpdateJob(NamedTuple):
    """What stays the same for one weight from one fused step to the next."""

    restore: Job  # This is the weight's job for Mode.RESTORE on this backend, with its anchors.
    group: int  # This is a position in `Update.groups`.
    seed: int | None  # It is below 2³², for `reference.round_step`. None rounds to nearest.
    slack: float = 0.0  # This is for `reference.damp`, in the anchors' unit; 0 without a seed.


UpdateLaunch = Callable[[Update], None]
"""Runs one step. Whoever calls it keeps the jobs alive, and may rewrite their anchors in place."""


class GramJob(NamedTuple):
    """One batch's part of the sums that a basis is made from. All but `rows` is contiguous.

    Let X be the rows, each times its factor. Then `energies` ← each row's ‖x‖², `coefficients` ←
    X · probe, and `sums` += gain · Xᵀ W X · probe, where W is 1 / energies if `normalize`. Without
    a probe the sums are the Gram matrix, of which only the lower triangle is right.
    """

    rows: Tensor  # count × width and not empty, with neighbours in a row adjacent
    factors: Tensor  # fp32; they bring entries near or below 1. A 0 leaves its row out.
    normalize: bool
    probe: Tensor | None  # width × columns, in the backend's `gram_dtype`, as are the next two
    energies: Tensor  # zeros to begin with
    coefficients: Tensor | None  # given with a probe; defined only without `normalize`
    sums: Tensor | None  # fp64
    gain: Tensor  # one fp64 number

    @property
    def columns(self) -> int:
        return (self.rows if self.probe is None else self.probe).shape[1]

    def as_numbers(self) -> tuple[int, ...]:
        """Return the addresses and sizes, in the order of `GramJob` in csrc."""
        rows, factors, probe, energies, coefficients, sums, gain = (
            0 if part is None else part.data_ptr() for part in self if not isinstance(part, bool)
        )
        form = (KERNEL_DTYPES.index(self.rows.dtype), *self.rows.shape, self.rows.stride(0))
        given = (rows, *form, factors, self.normalize, probe, self.columns)
        return *given, energies, coefficients, sums, gain


class Backend(ABC):
    name: str
    dtypes: tuple[torch.dtype, ...] = KERNEL_DTYPES
    gram_dtype = torch.float32

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        """Return the dtype of the sums, and so of the anchors, for tensors of `dtype`."""
        return torch.promote_types(dtype, torch.float32)

    def anchor_unit(self, problem: Problem) -> float:
        """Return the factor that turns this backend's anchors into W M."""
        return basis_divisor(problem.layout.width, problem.dtype)

    def refusal(self, problem: Problem) -> str | None:
        """Return the limit that a problem of one of `dtypes` passes, if any."""
        return None

    @abstractmethod
    def pack_key(self, problem: Problem) -> Hashable:
        """Return a key that is equal wherever `pack` gives the same result for one basis."""

    @abstractmethod
    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        """Return `basis` in the form that the kernel reads."""

    @abstractmethod
    def prepare(self, jobs: Sequence[Job]) -> Launch:
        """Do once what steps would repeat, for jobs that are all on one device."""

    @abstractmethod
    def add_gram(self, job: GramJob) -> None:
        """Add a batch to its sums, without waiting for the device."""

    @abstractmethod
    def describe(self, problem: Problem) -> str:
        """Return the name of the kernel that the problem gets."""

    def fuses(self, rule: Rule) -> bool:
        """Return whether there is a kernel for the rule's whole step, on Mode.RESTORE problems."""
        return False

    def update_refusal(self, problem: Problem, kind: UpdateKind) -> str | None:
        """Return the limit of that kernel that a problem passes, if any."""
        return None

    def update_advice(self, problem: Problem, kind: UpdateKind) -> str | None:
        """Return why three separate steps are known to be faster than the fused one, or None."""
        return None

    def update_eps(self, problem: Problem, kind: UpdateKind) -> float:
        """Return the machine epsilon of the operands in the fused step's projection."""
        return product_eps(problem.dtype, kind.precision)

    def prepare_update(self, jobs: Sequence[UpdateJob], kind: UpdateKind) -> UpdateLaunch:
        """Do as `prepare`, for fused steps that the backend does not refuse."""
        raise NotImplementedError

    def describe_update(self, problem: Problem, kind: UpdateKind) -> str:
        """Return the name of the fused step's kernel."""
        return self.describe(problem)


class BackendUnavailableError(RuntimeError):
    """A backend cannot run on a device. The message says why."""


class BackendBrokenError(BackendUnavailableError):
    """A backend is installed and suits the device, but does not load."""


def headroom(width: int) -> float:
    """Return a power of two above √width. Coefficients divided by it cannot overflow."""
    return float(2 << ((width - 1).bit_length() + 1) // 2)


def basis_divisor(width: int, dtype: torch.dtype) -> float:
    """Return what a packed basis is divided by. fp16 has no range to spare, and needs none."""
    return 1.0 if dtype == torch.float16 else headroom(width)


def grouped(jobs: Sequence[Job], config: Callable[[Problem], C]) -> dict[C, list[int]]:
    """Group the jobs' positions by configuration, costly ones first so that none runs on alone."""
    groups: dict[C, list[int]] = {}
    for position in sorted(range(len(jobs)), key=lambda at: -jobs[at].packed.numel()):
        groups.setdefault(config(jobs[position].problem), []).append(position)
    return groups


def load_native(package: str, needs: str) -> ModuleType:
    """Return a compiled module, or raise an error that says why there is none."""
    try:
        return import_module(f"{package}._native")
    except ModuleNotFoundError as error:
        note = resources.files(package) / "native.build-error"  # written by setup.py
        cause = note.read_text(encoding="utf-8") if note.is_file() else "no build was tried"
        raise BackendUnavailableError(
            f"its kernels were not built ({cause}); install {needs}, then reinstall gpm-fast"
        ) from error
    except ImportError as error:
        raise BackendBrokenError(f"its kernels do not load ({error})") from error
