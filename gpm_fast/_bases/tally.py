"""Running totals of a layer's samples."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.precision import without_autocast
from gpm_fast._bases.samples import check_peak

_SLOTS_PER_DIRECTION = 8
_FEWEST_SLOTS = 2048
_PRIMES = (2_654_435_761, 2_246_822_519, 3_266_489_917)
_ZERO = torch.zeros((), dtype=torch.float64, device="cpu")  # It adds to tensors on any device.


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
        if len(self.slots) == 1 or (self.slots.is_cpu and self.distinct() > 2 * rows.shape[1]):
            return self.slots
        with without_autocast(rows.device):
            products = rows @ _probe(rows.shape[1], rows.dtype, rows.device)
        # bf16 hides the last bits, in which one input may differ from batch to batch.
        features = (products / peaks[:, None]).bfloat16().view(torch.int16).long()
        mixed = torch.stack([x * prime for x, prime in zip(features.T, _PRIMES, strict=True)])
        places = (1 + (mixed.sum(dim=0) >> 8) % (len(self.slots) - 1)) * (peaks > 0)
        return self.slots.to(rows.device, non_blocking=not rows.is_cpu).index_fill(0, places, 1)


@lru_cache(maxsize=64)
def _probe(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(len(_PRIMES), width, generator=generator, device="cpu").div_(width**0.5)
    return probe.to(device, dtype, non_blocking=device.type != "cpu").T
