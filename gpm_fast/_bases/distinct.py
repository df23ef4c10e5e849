"""Counts a layer's distinct samples, in a table of fixed size and without waiting for a GPU."""

from functools import lru_cache

import torch
from torch import Tensor

from gpm_fast._backends.precision import without_autocast

_SLOTS_PER_DIRECTION = 8
_FEWEST_SLOTS = 2048
_PRIMES = (2_654_435_761, 2_246_822_519, 3_266_489_917)


class DistinctSamples:
    """Each sample marks the slot that its hash names. Slot 0 takes those that do not count.

    Up to `width` samples, which is all that a basis can span, the count falls short by under 7%.
    The object never changes, so that forks of an accumulator may share it.
    """

    def __init__(self, slots: Tensor) -> None:
        self.slots = slots

    @classmethod
    def empty(cls, width: int) -> "DistinctSamples":
        size = max(_FEWEST_SLOTS, _SLOTS_PER_DIRECTION * width)
        return cls(torch.zeros(size, dtype=torch.uint8, device="cpu"))

    def count(self) -> int:
        return int(self.slots[1:].count_nonzero())

    def with_rows(self, rows: Tensor, peaks: Tensor) -> "DistinctSamples":
        """Add the rows whose peak, or largest magnitude, is above 0."""
        if len(self.slots) == 1 or (self.slots.is_cpu and self.count() > 2 * rows.shape[1]):
            return self
        with without_autocast(rows.device):
            products = rows @ _probe(rows.shape[1], rows.dtype, rows.device)
        # bf16 hides the last bits, in which one input may differ from batch to batch.
        features = (products / peaks[:, None]).bfloat16().view(torch.int16).long()
        mixed = torch.stack([x * prime for x, prime in zip(features.T, _PRIMES, strict=True)])
        places = (1 + (mixed.sum(dim=0) >> 8) % (len(self.slots) - 1)) * (peaks > 0)
        slots = self.slots.to(rows.device, non_blocking=not rows.is_cpu)
        return DistinctSamples(slots.index_fill(0, places, 1))

    def with_slots(self, slots: Tensor) -> "DistinctSamples":
        """Add the samples that another process has counted."""
        return DistinctSamples(torch.maximum(self.slots.to(slots.device), slots))


UNCOUNTED = DistinctSamples(torch.zeros(1, dtype=torch.uint8, device="cpu"))


@lru_cache(maxsize=64)
def _probe(width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    probe = torch.randn(len(_PRIMES), width, generator=generator, device="cpu").div_(width**0.5)
    return probe.to(device, dtype, non_blocking=device.type != "cpu").T
