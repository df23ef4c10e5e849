"""Grows one basis from a stream of samples. It reports what happened, and its callers warn.

Small batches wait until they fill a kernel's panel. If the end comes first, they are all there is,
and the small matrix X Xᵀ gives the exact answer at less cost than XᵀX.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.reference import ReferenceBackend
from gpm_fast._backends.select import Chooser
from gpm_fast._bases.budget import Budget, MethodChoice
from gpm_fast._bases.methods import Sketch, Statistics
from gpm_fast._bases.samples import (
    Piece,
    Tally,
    check_form,
    fp64_rows,
    is_free_to_read,
    rows_and_peaks,
)
from gpm_fast._bases.settings import WIDEST_WEIGHT, Settings, check_count
from gpm_fast._bases.spectrum import (
    Spectrum,
    captured_share,
    directions_needed,
    is_within_reach,
    spectrum_of_rows,
)
from gpm_fast._linalg import orthonormalize, precise_device, to_fp64
from gpm_fast._projection.checks import ORTHONORMAL_ENOUGH, check_dense, check_orthonormal

_FP32_ROUNDING = 1e-7  # Rounding to fp32 leaves a basis this far from orthonormal.
PANEL_ROWS = 256
FP32_NOISE = 1e-6  # Sums in fp32 may invent directions with less than this share of the energy.
_STREAMING = "the streaming method's width"


class Outcome(NamedTuple):
    """What a recording made of one basis. All tensors but the basis are fp64 on the CPU."""

    basis: Tensor
    method: str
    energies: Tensor  # A lower bound for each column, as shares of all tasks' weight so far.
    task_energies: Tensor  # The same for these samples alone, as shares of their energy.
    added: int = 0  # Directions new to the span; at least 1 if the basis was rebalanced.
    captured: float = 0.0
    samples: int = 0
    effective_samples: float = 0.0  # So many equal samples would spread the energy as evenly.
    stopped_by: str | None = None  # What kept the basis short of the threshold, in words.
    share: float = 0.0  # These samples' part of all weight so far; 0 if they had no energy.
    is_rebalanced: bool = False  # Old columns were turned or dropped.
    distinct_samples: int = 0  # Nearly exact up to d, and a lower bound after that.
    examples_needed: int = 0  # It is set if a private recording's noise has left little.


class LayerRequest(NamedTuple):
    """What a recording is asked to do for one layer: its old basis, and how to grow it."""

    label: str
    basis: Tensor
    settings: Settings
    energies: Tensor  # One for each column of the old basis.


class Accumulator:
    """Takes a layer's batches, and solves for its basis.

    `energies` are those of the old columns, as shares of all earlier weight, and count as zeros if
    they are not given. An empty basis stands for no earlier weight. `choice` may be replaced until
    the first batch.
    """

    def __init__(
        self,
        label: str,
        width: int,
        basis: Tensor | None,
        settings: Settings,
        energies: Tensor | None = None,
        *,
        counts_distinct: bool = False,
    ) -> None:
        check_count(width, f"{label}: d", least=1)
        self.label = label
        self._settings = settings = settings.checked()
        self._width = width = int(width)
        self._max_rank = width if settings.max_rank is None else min(settings.max_rank, width)
        self._is_old_precise = True  # The old basis is orthonormal to the rounding of fp32.
        self._old = (
            torch.empty(width, 0, device="cpu") if basis is None else self._checked_basis(basis)
        )
        self._old_energies = checked_energies(label, energies, self._old.shape[1])
        choice = MethodChoice.of(width, self._old.shape[1], settings)
        self.choice = Budget([choice], settings.memory_budget).resolve(choice)
        self.most_directions = self._max_rank - (0 if choice.rebalances else choice.rank)
        self._device = None if basis is None else basis.device
        self.dtype = torch.float32  # The result has this dtype.
        self._statistics: Statistics | None = None
        self._waiting: list[tuple[Tensor, Tensor]] = []  # Each is rows and their peaks.
        self._waiting_rows = 0
        self._tally = Tally.counting_distinct(width) if counts_distinct else Tally()

    def fork(self) -> "Accumulator":
        """Return a copy that takes other samples from here on."""
        other = copy.copy(self)
        with plain_modes(self._device):
            other._statistics = self._statistics and self._statistics.fork()
        other._waiting = list(self._waiting)
        return other

    def add(self, samples: Tensor, mask: Tensor | None = None) -> None:
        check_form(self.label, samples, self._width, mask)
        if self._device not in (None, samples.device):
            raise ValueError(
                f"{self.label}: samples are on device {samples.device}, "
                f"but the basis or earlier samples are on {self._device}"
            )
        dtype = torch.promote_types(self.dtype, samples.dtype)
        if samples.numel():
            with plain_modes(samples.device):
                rows, peaks = rows_and_peaks(self.label, samples, mask)
                self._buffer_or_flush(rows, peaks, dtype)
                self._tally = self._tally.with_rows(rows, peaks, mask)
        self._device, self.dtype = samples.device, dtype

    def add_all(self, samples: Tensor) -> None:
        """Add the only batch there is, which a sketch may therefore read twice."""
        self.add(samples)
        if type(self._statistics) is Sketch:
            with plain_modes(self._device):
                self._statistics = self._statistics.for_second_pass()
            self._tally = Tally()
            self.add(samples)

    def count(self) -> int:
        return self._tally.checked_count(self.label)

    def export(self, dtype: torch.dtype) -> list[Tensor]:
        """Return what another process's `absorb` takes. `dtype` is the widest of all processes."""
        self.dtype, device = dtype, precise_device(self._old.device)
        with plain_modes(device):
            statistics = self._flushed(device, dtype)
            return [*self._tally.export(device), *statistics.export()]

    def absorb(self, exported: Sequence[Tensor]) -> None:
        """Add the samples that another accumulator has exported."""
        with plain_modes(self._device):
            statistics = self._flushed(exported[0].device, self.dtype)
            self._tally, rest = self._tally.with_exported(exported)
            statistics.absorb(rest)

    def finish(self) -> Outcome:
        """Return the outcome for the samples so far. More may be added afterwards."""
        old, choice = self._old.to(self.dtype, copy=True).to(self._device), self.choice
        samples, energies = self.count(), self._old_energies.clone()
        weight = min(max(self._settings.weight, 1 / WIDEST_WEIGHT), WIDEST_WEIGHT)
        with plain_modes(self._device):
            precise = orthonormalize(old)
            prior = energies.to(precise.device) / weight if choice.rebalances else None
            found = self._spectrum(precise, prior) if samples else None
            if found is None:
                if choice.rank > self._max_rank:
                    return self._shrunk(old, samples)
                captured, zeros = float(samples > 0), torch.zeros_like(energies)
                return Outcome(old, choice.method, energies, zeros, 0, captured, samples, samples)
            (spectrum, effective), share = found, weight / (1 + weight) if choice.rank else 1.0
            solve = self._rebalanced if choice.rebalances else self._appended
            outcome = solve(spectrum, precise, share)
            new = outcome.basis.to(old.dtype).to(old.device)
            basis = new.contiguous() if choice.rebalances else torch.cat([old, new], dim=1)
        outcome = outcome._replace(distinct_samples=self._tally.distinct())
        return outcome._replace(basis=basis, samples=samples, effective_samples=effective)

    def _shrunk(self, old: Tensor, samples: int) -> Outcome:
        """Return the strongest columns, for a rebalancing to a lower cap that saw no energy."""
        energies, order = self._old_energies.sort(descending=True, stable=True)
        kept = energies[: self._max_rank]
        basis, captured = old[:, order[: self._max_rank].to(old.device)], float(samples > 0)
        outcome = Outcome(basis, self.choice.method, kept, kept * 0, 1, captured, samples, samples)
        return outcome._replace(is_rebalanced=True)

    def _appended(self, spectrum: Spectrum, old: Tensor, share: float) -> Outcome:
        """Return an outcome whose basis holds only the new columns."""
        choice, threshold = self.choice, self._settings.threshold
        needed = min(directions_needed(spectrum, threshold), self._width - choice.rank)
        count = min(needed, self.most_directions if choice.method == "exact" else choice.directions)
        # Weak directions come out slightly askew to the old ones and to each other.
        new = spectrum.directions(count).contiguous()
        new = torch.linalg.qr(new.addmm_(old, old.T @ new, alpha=-1)).Q
        stopped_by = None
        if count < needed or not is_within_reach(spectrum, threshold):
            stopped_by = "max_rank" if count == self.most_directions else _STREAMING
        if self._settings.rebalance and choice.is_capped:  # The cap is intended.
            stopped_by = None
        assert spectrum.inside is not None
        own = torch.cat([spectrum.inside, spectrum.energies[:count]]).cpu().clamp_(min=0)
        own /= max(spectrum.total, float(own.sum()))
        energies = share * own
        energies[: choice.rank] += (1 - share) * self._old_energies
        captured = captured_share(spectrum, count)
        return Outcome(
            new, choice.method, energies, own, count, captured, stopped_by=stopped_by, share=share
        )

    def _rebalanced(self, spectrum: Spectrum, old: Tensor, share: float) -> Outcome:
        """Return the leading directions of all tasks. Reaching `max_rank` is no fault here."""
        choice, threshold, total = self.choice, self._settings.threshold, spectrum.total / share
        earlier, shares = (1 - share) * self._old_energies, spectrum.energies.cpu() / total
        # What a cap or a shrink has cut is gone. Weak directions must not be taken in its place.
        forgotten = min(max(0.0, 1 - share - float(earlier.sum())), (1 - threshold) * (1 - share))
        whole = spectrum._replace(total=total, unresolved=spectrum.unresolved + forgotten * total)
        needed = directions_needed(whole, threshold)
        # A sketch may leave the threshold out of reach. Rounding must not fill the rest.
        if self._statistics and not choice.in_fp64 and not is_within_reach(whole, threshold):
            needed = min(needed, int((shares > FP32_NOISE * share).sum()))
        count = min(needed, self.most_directions if choice.method == "exact" else choice.directions)
        falls_short = count < needed or not is_within_reach(spectrum, threshold)
        basis = torch.linalg.qr(spectrum.directions(count)).Q
        overlaps = (basis.T @ old).square_().cpu()
        carried = overlaps @ earlier
        # The old columns' rounding must not pass for the energy of a task that weighs little.
        own = ((shares[:count] - carried * (1 + 2 * _FP32_ROUNDING)) / share).clamp_(min=0)
        own /= max(1.0, float(own.sum()))
        return Outcome(
            basis,
            choice.method,
            shares[:count] / max(1.0, float(shares[:count].sum())),
            own,
            added=max(1, round(count - float(overlaps.sum()))),
            captured=float(own.sum()),
            stopped_by=_STREAMING if falls_short and not choice.is_capped else None,
            share=share,
            is_rebalanced=True,
        )

    def _checked_basis(self, basis: Tensor) -> Tensor:
        """Return a checked copy of the old basis, made orthonormal if it is only nearly so."""
        error = check_orthonormal(self.label, basis)
        width, rank = basis.shape
        if width != self._width:
            raise ValueError(
                f"{self.label}: basis has {width} rows, but samples have d = {self._width}"
            )
        if rank > self._max_rank and not self._settings.rebalance:
            raise ValueError(
                f"{self.label}: max_rank is {self._max_rank}, but the basis already has {rank} "
                "columns, and old columns are never dropped"
            )
        self._is_old_precise = error <= _FP32_ROUNDING
        if error <= ORTHONORMAL_ENOUGH:
            return basis.detach().clone(memory_format=torch.contiguous_format)
        return orthonormalize(basis)

    def _buffer_or_flush(self, rows: Tensor, peaks: Tensor, dtype: torch.dtype) -> None:
        """Keep a small batch waiting, or add it and all that wait to the statistics."""
        keep = peaks > 0 if is_free_to_read(rows.device) else None
        count = self._waiting_rows + (len(rows) if keep is None else int(keep.sum()))
        may_stay_few = self.choice.method == "exact" and not self._statistics
        if count >= (self._width if may_stay_few else min(PANEL_ROWS, self._width)):
            self._flushed(rows.device, dtype, (rows, peaks))
        elif count > self._waiting_rows:
            self.choice.check_room(
                self.label, 8 * count * (3 * self._width + 5 * count), rows.device
            )
            self._waiting.append(
                (rows.clone(), peaks) if keep is None else (rows[keep], peaks[keep])
            )
            self._waiting_rows = count

    def _flushed(
        self, device: torch.device, dtype: torch.dtype, batch: tuple[Tensor, Tensor] | None = None
    ) -> Statistics:
        """Return the statistics, with the waiting samples and `batch` in them."""
        if not self._statistics:
            choice = self.choice._replace(in_fp64=self.choice.in_fp64 or dtype == torch.float64)
            choice.check_room(self.label, choice.kept_bytes + choice.finishing_bytes, device)
            shape = (self._width, self._width if choice.uses_gram else choice.columns)
            chooser = Chooser(self._settings.backend, device)
            backend = ReferenceBackend() if choice.in_fp64 else chooser.for_bases(*shape)
            old = self._old.to(device)
            if not choice.uses_gram and (choice.in_fp64 or not self._is_old_precise):
                old = orthonormalize(old)  # A sketch would count its errors as energy.
            self.choice, self._statistics = choice, choice.new_statistics(backend, old)
        groups = [[batch], self._waiting] if batch else [self._waiting]
        if batch and len(batch[0]) < PANEL_ROWS:  # A larger one is not worth copying.
            groups = [[*self._waiting, batch]]
        for batches in groups:
            if batches:
                dtypes = self._statistics.backend.dtypes
                piece = Piece.scaled(*_joined(batches), self._settings.normalize, dtypes)
                self._tally = self._tally.with_energies(self._statistics.add(piece))
        self._waiting, self._waiting_rows = [], 0
        return self._statistics

    def _spectrum(self, old: Tensor, prior: Tensor | None) -> tuple[Spectrum, float] | None:
        """Return the spectrum and the effective number of samples, unless they have no energy.

        `prior` is in units of the samples' energy.
        """
        if self._statistics:
            self.choice.check_room(self.label, self.choice.finishing_bytes, old.device)
            solve = self._flushed(old.device, self.dtype).spectrum
            energy, squares = float(self._tally.energy), float(self._tally.squares)
        elif self._waiting:
            rows = fp64_rows(*_joined(self._waiting), self._settings.normalize)
            solve, energies = partial(spectrum_of_rows, rows), rows.square().sum(dim=1)
            energy, squares = float(energies.sum()), float(energies.square().sum())
        else:
            return None
        if not energy:
            return None
        return solve(old, None if prior is None else prior * energy), energy**2 / squares


class StackAccumulator:
    """Sums the Gram matrices of a stack's members in one batched product.

    The members must be narrow enough for every method to keep a Gram matrix. At the end each
    member's own accumulator absorbs its sums, and solves on the CPU.
    """

    def __init__(self, label: str, members: Sequence[LayerRequest], device: torch.device) -> None:
        self.label, self._normalize = label, members[0].settings.normalize
        self.dtype = reduce(torch.promote_types, (m.basis.dtype for m in members), torch.float32)
        self._members = [
            Accumulator(label, len(basis), basis.cpu(), settings, energies)
            for label, basis, settings, energies in members
        ]
        width, device = len(members[0].basis), precise_device(device)
        # It is replaced and never written, since a batch may come in inference mode.
        self._grams = torch.zeros(len(members), width, width, dtype=torch.float64, device=device)
        zeros = self._grams.new_zeros(len(members))
        self._tally = Tally.counting_distinct(width)._replace(energy=zeros, squares=zeros)

    def add(self, samples: Tensor, mask: Tensor | None = None) -> None:
        """Take samples whose last axis holds all members' entries, one member after the other."""
        if not samples.numel():
            return
        self.dtype = torch.promote_types(self.dtype, samples.dtype)
        rows, peaks = rows_and_peaks(self.label, samples, mask)
        by_member = rows.unflatten(1, self._grams.shape[:2])
        x = fp64_rows(by_member, peaks, self._normalize).transpose(0, 1)
        self._grams = self._grams.baddbmm(x.mT, x)
        self._tally = self._tally.with_rows(rows, peaks, mask).with_energies(x.square().sum(dim=2))

    def count(self) -> int:
        return self._tally.checked_count(self.label)

    def export(self, dtype: torch.dtype) -> list[Tensor]:
        self.dtype = dtype
        return [*self._tally.export(self._grams.device), self._grams]

    def absorb(self, exported: Sequence[Tensor]) -> None:
        self._tally, (grams,) = self._tally.with_exported(exported)
        self._grams = self._grams + grams

    def finish(self) -> list[Outcome]:
        """Return each member's outcome. It can be called only once."""
        self.count()  # This raises any fault in the samples.
        samples, energies, squares, slots, grams = (x.cpu() for x in self.export(self.dtype))
        outcomes = []
        for at, member in enumerate(self._members):
            member.dtype = torch.float64
            member.absorb([samples, energies[at], squares[at], slots, grams[at]])
            outcomes.append(member.finish())
        return [outcome._replace(basis=outcome.basis.to(self.dtype)) for outcome in outcomes]


def _joined(batches: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    rows, peaks = map(torch.cat, zip(*batches, strict=True)) if batches[1:] else batches[0]
    return rows, peaks


def checked_energies(label: str, energies: Tensor | None, rank: int) -> Tensor:
    """Return a copy in fp64 on the CPU, or zeros if none are given."""
    if energies is None:
        return torch.zeros(rank, dtype=torch.float64, device="cpu")
    check_dense(label, energies, "energies")
    if energies.shape != (rank,):
        raise ValueError(
            f"{label}: energies have shape {tuple(energies.shape)}; "
            f"expected ({rank},), one for each column of the basis"
        )
    shares = to_fp64(energies).to("cpu", copy=True)
    if not (shares >= 0).all():
        raise ValueError(f"{label}: energies have a NaN or a negative entry")
    if (total := float(shares.sum())) > 1 + max(1e-4, torch.finfo(energies.dtype).eps):
        raise ValueError(
            f"{label}: energies sum to {total:.4g}; expected shares of all earlier energy, "
            "which sum to at most 1"
        )
    return shares / max(1.0, total)


@contextmanager
def plain_modes(device: torch.device | None) -> Iterator[None]:
    """Leave inference mode, which a later batch may lack, and autocast, which lowers precision."""
    kind = precise_device(device or torch.device("cpu")).type
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=False):
        yield
