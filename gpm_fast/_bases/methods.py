"""The statistics that each method keeps of the samples: exact, randomized and incremental."""

import copy
from abc import ABC, abstractmethod
from math import gcd
from typing import Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._backends.precision import full_precision
from gpm_fast._backends.registry import make_backend
from gpm_fast._bases.samples import Piece
from gpm_fast._bases.spectrum import (
    Spectrum,
    descending_eigenpairs,
    largest_eigenvalue,
    nystrom,
    remove_span_,
    shift_for,
    whitening,
)
from gpm_fast._linalg import complement

_ROUNDING = {torch.float32: 5e-7, torch.float64: 1e-14}  # It bounds the sums' relative error.
_POWER_STEPS = 3
_DRAWN_TOGETHER = 16  # torch draws in blocks, and a longer draw begins with the same blocks.
_MERGE_FRACTION = 8  # A merge comes once an eighth of all rows are new since the last one.
_CHOLESKY_PASSES = 2  # Each takes a factor of 1 / √rounding off the condition number.


class Statistics(ABC):
    """The sums that a method keeps in place of the samples X."""

    backend: Backend
    in_place: tuple[str, ...]  # `add` changes these attributes in place.

    @abstractmethod
    def add(self, piece: Piece) -> Tensor:
        """Take in the samples and return each one's energy, without waiting for a GPU."""

    @abstractmethod
    def spectrum(self, old: Tensor, prior: Tensor | None) -> Spectrum:
        """Return the spectrum outside M = `old`, or that of M diag(prior) Mᵀ + XᵀX.

        `old` is orthonormal in fp64. More samples may be added afterwards.
        """

    def export(self) -> list[Tensor]:
        """Return what another process's `absorb` takes: fp64, in shapes that all agree on."""
        return [getattr(self, name) for name in self.in_place]

    def absorb(self, exported: list[Tensor]) -> None:
        for name, theirs in zip(self.in_place, exported, strict=True):
            getattr(self, name).add_(theirs)

    def fork(self) -> Self:
        other = copy.copy(self)
        for name in self.in_place:
            setattr(other, name, getattr(self, name).clone())
        return other


def gaussian(rows: int, columns: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """Return the same numbers in every run and on every device, without the global generator."""
    generator = torch.Generator().manual_seed(rows)
    numbers = torch.randn(rows, columns, generator=generator, device="cpu", dtype=torch.float32)
    return numbers.to(device, dtype)


class Gram(Statistics):
    """The exact method, which keeps the lower triangle of XᵀX."""

    in_place = ("_lower",)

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
        elif 4 * rank > width:  # The smaller eigenproblem repays the change of axes.
            inside, free = (gram @ old).mul_(old).sum(dim=0), complement(old)
            gram = free.T @ (gram @ free)
        else:
            inside = remove_span_(gram, old)
        energies, vectors = descending_eigenpairs(gram)
        return Spectrum(
            energies,
            lambda count: vectors[:, :count] if free is None else free @ vectors[:, :count],
            total,
            lambda: largest_eigenvalue(self._lower) if prior is None else float(energies[0]),
            inside=inside,
        )

    def _mirrored(self) -> Tensor:
        return self._lower.tril().add_(self._lower.tril(-1).T)


class _SharedProbe:
    """Gaussian numbers, drawn once for all sketches of a width, and kept while any of them is."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self._width, self._numbers = width, torch.empty(0, device=device, dtype=dtype)

    def probe(self, columns: int) -> Tensor:
        width, numbers = self._width, self._numbers
        if len(numbers) < width * columns:
            spare = -columns % (_DRAWN_TOGETHER // gcd(width, _DRAWN_TOGETHER))
            numbers = gaussian(width, columns + spare, numbers.device, numbers.dtype)
            self._numbers = numbers = numbers.mul_(width**-0.5).flatten()
        return numbers[: width * columns].view(width, columns)


_shared_probes: WeakValueDictionary[tuple[object, ...], _SharedProbe] = WeakValueDictionary()


class Sketch(Statistics):
    """The randomized method: one pass that sums Y = Xᵀ(X Ω), for a Gaussian probe Ω.

    For any probe, Nyström's Y (ΩᵀY)⁻¹ Yᵀ never exceeds XᵀX, so the energy that it claims is truly
    there. The probe is made orthogonal to `fixed`, the basis to append to, so that no sample needs
    projecting. `_totals` has the samples' whole energy, and then that in each column of `fixed`.
    """

    in_place = ("_sums", "_totals")

    def __init__(self, backend: Backend, fixed: Tensor, columns: int) -> None:
        self.backend, dtype = backend, backend.gram_dtype
        width, rank = fixed.shape
        key = (width, fixed.device, dtype)
        self._shared_probe = _shared_probes.setdefault(key, _SharedProbe(*key))
        probe = self._shared_probe.probe(columns)
        self._fixed = fixed.to(dtype).contiguous()
        self._probe = self._outside_fixed(probe)
        self._sums = fixed.new_zeros(probe.shape, dtype=torch.float64)
        self._totals = fixed.new_zeros(1 + rank, dtype=torch.float64)
        self._rounding = _ROUNDING[dtype]

    def add(self, piece: Piece) -> Tensor:
        energies = self._add_to_sums(piece)
        self._totals[0] += energies.sum()
        if self._fixed.shape[1]:
            self._totals[1:] += piece.energies_along(self.backend, self._fixed)
        return energies

    def export(self) -> list[Tensor]:
        return [*super().export(), self._totals.new_full((1,), self._rounding)]

    def absorb(self, exported: list[Tensor]) -> None:
        super().absorb(exported[:-1])
        self._rounding = max(self._rounding, exported[-1].item())  # Their sums may be in fp32.

    def for_second_pass(self) -> "Sketch":
        """Return an empty sketch that probes along what this one found: one power step."""
        other = copy.copy(self)
        found = self._outside_fixed(self._sums.to(self._probe.dtype))
        other._probe = self._outside_fixed(torch.linalg.qr(found).Q.contiguous())
        other._sums, other._totals = torch.zeros_like(self._sums), torch.zeros_like(self._totals)
        return other

    def spectrum(self, old: Tensor, prior: Tensor | None) -> Spectrum:
        total, inside = float(self._totals[0]), self._totals[1:]
        return nystrom(self._probe, self._sums, total, self._rounding, old, prior, inside)

    def _add_to_sums(self, piece: Piece) -> Tensor:
        return piece.add_to(self.backend, self._sums, self._probe)

    def _outside_fixed(self, columns: Tensor) -> Tensor:
        """Return the columns' parts outside the fixed basis. Their accuracy affects no bound."""
        if not self._fixed.shape[1]:
            return columns
        with full_precision(columns.device):
            return columns.addmm(self._fixed, self._fixed.T @ columns, alpha=-1)


class IteratedGram(Gram):
    """The randomized method on XᵀX, for layers so narrow that it costs less than a sketch."""

    def __init__(self, backend: Backend, width: int, device: torch.device, directions: int) -> None:
        super().__init__(backend, width, device)
        self._directions = directions

    def spectrum(self, old: Tensor, prior: Tensor | None) -> Spectrum:
        (width, rank), dtype = old.shape, self.backend.gram_dtype
        columns = self._directions + max(16, self._directions // 8)
        if 3 * columns > (width - rank if prior is None else width):
            return super().spectrum(old, prior)
        gram, inside = self._mirrored(), None
        total = gram.trace().item()
        if prior is None:
            inside = remove_span_(gram, old)
        target = gram if prior is None else gram.addmm(old * prior, old.T)
        target = (target / (total if prior is None else total + prior.sum())).to(dtype)
        probe = gaussian(width, columns, gram.device, dtype)
        for _ in range(_POWER_STEPS):
            probe = torch.linalg.qr(target @ probe).Q
        return nystrom(probe, gram @ probe.double(), total, _ROUNDING[dtype], old, prior, inside)


class AdaptiveSketch(Sketch):
    """The incremental method: a sketch whose probe follows the samples' leading directions.

    A batch costs one launch of the sketch's kernel. From time to time a merge truncates the sketch
    to its Nyström factor B, takes a power step on B Bᵀ and the present batch for a better probe,
    and sketches both again with that. B Bᵀ stays below XᵀX whatever the probes were.

    Merges grow rarer as the stream grows longer, so neither their time nor their rounding piles up.
    They take only products and Cholesky factors in the kernel's dtype, and never wait for a GPU.
    """

    def __init__(self, backend: Backend, fixed: Tensor, columns: int) -> None:
        super().__init__(backend, fixed, columns)
        self._rows = self._merged_at = 0
        # A merge's products are small, but sum over all of d. A GPU kernel leaves each such sum
        # to one block, while `torch` splits it into chains that fill the chip.
        is_on_one_block = backend.name in ("cuda", "triton")
        self._merging = make_backend("torch", fixed.device) if is_on_one_block else backend

    def export(self) -> list[Tensor]:
        """Return Bᵀ, since each process has its own probe."""
        total = float(self._totals[0]) or 1.0
        white = whitening(self._probe, self._sums, total, self._rounding)
        return [white.T @ self._sums.T, self._totals]

    def absorb(self, exported: list[Tensor]) -> None:
        factor, totals = exported
        rows = (factor / _one_if_zero(totals[0]).sqrt()).to(self._probe.dtype)
        self._merge(Piece.plain(rows, totals[0]))
        self._totals += totals

    def _add_to_sums(self, piece: Piece) -> Tensor:
        self._rows += len(piece.rows)
        if self._rows - self._merged_at < max(self._sums.shape[1], self._rows // _MERGE_FRACTION):
            return super()._add_to_sums(piece)
        self._merged_at = self._rows
        return self._merge(piece)

    def _merge(self, piece: Piece) -> Tensor:
        total, add = self._totals[0].clone(), super()._add_to_sums
        with full_precision(total.device):
            summary = Piece.plain(self._factor(_one_if_zero(total)), total)
            self._probe = self._power_step(_one_if_zero(total + add(piece).sum()))
        self._sums.zero_()
        summary.add_to(self._merging, self._sums, self._probe)
        return add(piece)

    def _factor(self, total: Tensor) -> Tensor:
        """Return Bᵀ / ‖X‖, as `whitening` would give it."""
        rows = self._probe.new_empty(self._sums.T.shape).copy_(self._scaled_sums(total).T)
        core = Piece.plain(rows).times(self._merging, self._probe)
        core = (core + core.T) / 2
        shift = shift_for(core, self._rounding)
        inverse = _inverse_root(core, shift)
        return inverse.addmm((inverse * (shift / 2)) @ inverse.T, inverse) @ rows

    def _power_step(self, total: Tensor) -> Tensor:
        """Return a nearly orthonormal probe that spans Y, and the old probe where Y has no rank."""
        probe = self._outside_fixed(self._scaled_sums(total))
        probe /= probe.norm() + self._rounding**2
        probe.add_(self._probe, alpha=16 * self._rounding)
        for _ in range(_CHOLESKY_PASSES):
            lower = self._sums.new_zeros(probe.shape[1], probe.shape[1])
            Piece.plain(probe).add_to(self._merging, lower)
            lower = lower.tril_().to(probe.dtype)
            probe = probe @ _inverse_root(lower, 2 * self._rounding * lower.norm()).T
        return self._outside_fixed(probe)

    def _scaled_sums(self, total: Tensor) -> Tensor:
        return torch.div(self._sums, total, out=torch.empty_like(self._probe))


def _one_if_zero(total: Tensor) -> Tensor:
    return total.where(total > 0, 1)


def _inverse_root(lower: Tensor, shift: Tensor) -> Tensor:
    """Return L⁻¹, where L Lᵀ is the symmetric matrix with `shift` added to its diagonal.

    Asking whether that failed would wait for a GPU, so a far larger shift is always at hand.
    """
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    root, failure = torch.linalg.cholesky_ex(lower.addcmul(identity, shift))
    spare, _ = torch.linalg.cholesky_ex(lower.addcmul(identity, shift, value=1000))
    inverse: Tensor = torch.linalg.solve_triangular(
        root.where(failure == 0, spare), identity, upper=False
    )
    return inverse
