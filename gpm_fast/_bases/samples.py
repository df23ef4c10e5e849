"""Checks and counts a batch of samples, and scales it for the kernels.

On a GPU nothing here waits for the device, so faults in the values are found at the end.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend, GramJob
from gpm_fast._backends.precision import without_autocast
from gpm_fast._linalg import precise_device
from gpm_fast._projection.checks import check_dense, check_storage, extent

# Only fp64 goes past these. Fourth powers are summed, and must stay finite.
_SMALLEST, _LARGEST = 1e-70, 1e50
_BAD_MASK = "mask has values other than 0 and 1; true or 1 means keep"
_MOST_ROWS = 8192
_SLOTS_PER_DIRECTION = 8
_FEWEST_SLOTS = 2048
_PRIMES = (2_654_435_761, 2_246_822_519, 3_266_489_917)
_ZERO = torch.zeros((), dtype=torch.float64, device="cpu")  # It adds to tensors on any device.


def is_free_to_read(device: torch.device) -> bool:
    """Return whether a value can be looked at without waiting for the device."""
    return device.type == "cpu"


def check_form(label: str, samples: Tensor, width: int, mask: Tensor | None) -> None:
    """Check the types and shapes of samples and their mask."""
    check_dense(label, samples, "samples")
    check_storage(label, samples, extent(samples), "samples")
    if samples.ndim == 0 or samples.shape[-1] != width:
        raise ValueError(
            f"{label}: samples have shape {tuple(samples.shape)}; "
            f"expected (..., {width}), with one sample in each row"
        )
    if mask is not None:
        check_mask(mask, label)
        if mask.shape != samples.shape[:-1]:
            raise ValueError(
                f"{label}: mask has shape {tuple(mask.shape)}; "
                f"expected {tuple(samples.shape[:-1])}, one entry for each sample"
            )


def check_mask(mask: object, label: str) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{label}: mask is a {type(mask).__name__}; expected a torch.Tensor")
    if is_free_to_read(mask.device) and _is_not_a_mask(mask):
        raise ValueError(f"{label}: {_BAD_MASK}")


def _is_not_a_mask(mask: Tensor) -> Tensor:
    return ((mask != 0) & (mask != 1)).any()


def check_peak(label: str, peak: Tensor, *, is_final: bool) -> None:
    """Raise if the largest peak from `rows_and_peaks` shows a bad mask or bad samples."""
    if peak.isnan():
        raise ValueError(f"{label}: {_BAD_MASK}")
    if (size := float(peak)) == torch.inf:
        raise ValueError(f"{label}: samples have a NaN or an inf")
    if size > _LARGEST or (is_final and 0 < size < _SMALLEST):
        limit = _LARGEST if size > _LARGEST else _SMALLEST
        raise ValueError(
            f"{label}: the samples' largest entry is {size:.1g}, past the limit of {limit:g}"
        )


def rows_and_peaks(label: str, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return samples that have passed `check_form` as a matrix, and each row's largest magnitude.

    A peak is 0 if the mask leaves its row out, inf if the row is not finite, and NaN if the mask
    is not one. So the largest peak carries every fault to the end of a recording.
    """
    device = precise_device(samples.device)
    rows = samples.detach().to(device).resolve_neg().reshape(-1, samples.shape[-1])
    if rows.stride(1) != 1 or rows.data_ptr() % rows.element_size():
        rows = rows.new_empty(rows.shape).copy_(rows)
    peaks = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).double()
    peaks = peaks.masked_fill(peaks.isnan(), torch.inf)
    if mask is not None:
        mask = mask.to(device, non_blocking=device.type != "cpu").reshape(-1)
        peaks = peaks.masked_fill(mask == 0, 0).masked_fill(_is_not_a_mask(mask), torch.nan)
    if is_free_to_read(device):
        check_peak(label, peaks.max(), is_final=False)
    return rows, peaks


def fp64_rows(rows: Tensor, peaks: Tensor, normalize: bool) -> Tensor:
    """Return a copy in fp64 in which masked rows are zero. `normalize` acts on the last axis."""
    x = rows.double().masked_fill((peaks == 0).view(-1, *[1] * (rows.ndim - 1)), 0)
    if normalize:
        energies = x.square().sum(dim=-1, keepdim=True)
        x *= energies.where(energies > 0, 1).rsqrt()
    return x


class Piece(NamedTuple):
    """Samples as the kernels take them, scaled so that no square leaves the range of fp32.

    Its Gram matrix is gain · XᵀX, where X is the rows times their factors, normalised or not.
    """

    rows: Tensor
    factors: Tensor
    normalize: bool
    gain: Tensor

    @classmethod
    def plain(cls, rows: Tensor, gain: Tensor | None = None) -> "Piece":
        """Wrap rows that are scaled already."""
        gain = rows.new_ones((), dtype=torch.float64) if gain is None else gain
        return cls(rows, rows.new_ones(len(rows), dtype=torch.float32), False, gain)

    @classmethod
    def scaled(
        cls, rows: Tensor, peaks: Tensor, normalize: bool, dtypes: tuple[torch.dtype, ...]
    ) -> "Piece":
        """Return a piece whose factors are powers of two, so that scaling rounds nothing."""
        keep, peaks = peaks > 0, peaks if normalize else peaks.max()
        needs_cast = rows.dtype not in dtypes  # These are fp64, and the first batch was not.
        limit = 500 if needs_cast else 126
        exponents = torch.frexp(peaks).exponent.clamp(-limit, limit).long()
        scales = ((1023 - exponents) << 52).view(torch.float64)
        gain = peaks.new_ones(()) if normalize else (peaks > 0) / scales.square()
        if needs_cast:
            return cls((rows * (scales * keep)[:, None]).float(), keep.float(), normalize, gain)
        return cls(rows, (scales * keep).float(), normalize, gain)

    def split(self, size: int) -> Iterator["Piece"]:
        for rows, factors in zip(self.rows.split(size), self.factors.split(size), strict=True):
            yield self._replace(rows=rows, factors=factors)

    def add_to(self, backend: Backend, sums: Tensor, probe: Tensor | None = None) -> Tensor:
        """Add the Gram matrix, or its product with `probe`, and return each row's energy."""
        parts = [part._run(backend, sums, probe).energies for part in self.split(_MOST_ROWS)]
        energies = torch.cat(parts)
        return (energies > 0).double() if self.normalize else energies.double() * self.gain

    def times(self, backend: Backend, matrix: Tensor) -> Tensor:
        """Return X · matrix, for a piece that is not normalised."""
        product = self._run(backend, None, matrix).coefficients
        assert product is not None
        return product

    def energies_along(self, backend: Backend, columns: Tensor) -> Tensor:
        """Return the samples' energy along each of the unit `columns`."""
        found = columns.new_zeros(columns.shape[1], dtype=torch.float64)
        for part in self._replace(normalize=False).split(_MOST_ROWS):
            job = part._run(backend, None, columns)
            assert job.coefficients is not None
            squares = job.coefficients.square_().masked_fill_(part.factors[:, None] == 0, 0)
            if self.normalize:
                squares /= job.energies.where(job.energies > 0, 1)[:, None]
            found += squares.sum(dim=0)
        return found * self.gain

    def _run(self, backend: Backend, sums: Tensor | None, probe: Tensor | None) -> GramJob:
        energies = self.factors.new_zeros(len(self.rows), dtype=backend.gram_dtype)
        products = None if probe is None else probe.new_empty(len(self.rows), probe.shape[1])
        job = GramJob(*self[:3], probe, energies, products, sums, self.gain)
        backend.add_gram(job)
        return job


class Tally(NamedTuple):
    """Running totals of a layer's samples. They are replaced and never written, so can be shared.

    Each sample marks the slot that its hash names, and masked ones mark slot 0. That counts up to
    d distinct samples, which is all that a basis can span, and misses under 7% of them.
    """

    samples: Tensor = _ZERO
    energy: Tensor = _ZERO
    squares: Tensor = _ZERO  # The sum of each sample's energy squared.
    slots: Tensor = _ZERO.byte()[None]  # With only slot 0, distinct samples are not counted.
    peak: Tensor = _ZERO

    @classmethod
    def counting_distinct(cls, width: int) -> "Tally":
        size = max(_FEWEST_SLOTS, _SLOTS_PER_DIRECTION * width)
        return cls(slots=torch.zeros(size, dtype=torch.uint8, device="cpu"))

    def checked_count(self, label: str) -> int:
        """Return the number of samples. On a GPU, this is where their faults are raised."""
        check_peak(label, self.peak, is_final=True)
        return int(self.samples)

    def distinct(self) -> int:
        return int(self.slots[1:].count_nonzero())

    def with_rows(self, rows: Tensor, peaks: Tensor, mask: Tensor | None) -> "Tally":
        kept = torch.tensor(len(rows), device="cpu") if mask is None else mask.bool().sum()
        samples = self.samples + (kept if kept.is_cpu else kept.to(rows.device))
        peak = torch.maximum(self.peak, peaks.max())
        return self._replace(samples=samples, peak=peak, slots=self._marked(rows, peaks))

    def with_energies(self, energies: Tensor) -> "Tally":
        """Add the samples' energies, which lie along the last axis."""
        energy, squares = energies.sum(dim=-1), energies.square().sum(dim=-1)
        return self._replace(energy=self.energy + energy, squares=self.squares + squares)

    def export(self, device: torch.device) -> list[Tensor]:
        return [total.to(device) for total in (self.samples, self.energy, self.squares, self.slots)]

    def with_exported(self, exported: Sequence[Tensor]) -> tuple["Tally", list[Tensor]]:
        """Add the exported totals that a message starts with, and return the rest of it too."""
        samples, energy, squares, slots, *rest = exported
        slots = torch.maximum(self.slots.to(slots.device), slots)
        sums = (self.samples + samples, self.energy + energy, self.squares + squares)
        return Tally(*sums, slots, self.peak), rest

    def _marked(self, rows: Tensor, peaks: Tensor) -> Tensor:
        """Return the slots, with those of these rows marked."""
        if len(self.slots) == 1 or (self.slots.is_cpu and self.distinct() > 2 * rows.shape[1]):
            return self.slots
        with without_autocast(rows.device):
            products = rows @ _hash_vectors(rows.shape[1], rows.dtype, rows.device)
        # bf16 hides the last bits, in which one input may differ from batch to batch.
        features = (products / peaks[:, None]).bfloat16().view(torch.int16).long()
        mixed = torch.stack([x * prime for x, prime in zip(features.T, _PRIMES, strict=True)])
        places = (1 + (mixed.sum(dim=0) >> 8) % (len(self.slots) - 1)) * (peaks > 0)
        return self.slots.to(rows.device, non_blocking=not rows.is_cpu).index_fill(0, places, 1)


@lru_cache(maxsize=64)
def _hash_vectors(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(len(_PRIMES), width, generator=generator, device="cpu").div_(width**0.5)
    return probe.to(device, dtype, non_blocking=device.type != "cpu").T
