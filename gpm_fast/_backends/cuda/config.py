"""The kernel's configurations, and the rule that picks one. The sizes are those of csrc/cuda."""

from typing import NamedTuple

import torch

from gpm_fast._backends.interface import Problem
from gpm_fast._backends.tuned import tuned_setting

MAX_RANK = 128  # a warp's sums must fit its registers
MAX_WIDTH = 65_536  # longer chains of sums would miss the fp32 bound
MAX_COUNT = 2**31 - 1
CHUNK_BYTES = 128
_WARPS = 8
_COEFFICIENT_PADDING = 8
_RESERVED_BYTES = 1024  # of shared memory, for each block


class Tiling(NamedTuple):
    """What may be tuned: it changes the speed, and the result only by rounding."""

    panel: int  # vectors for each block
    blocks: int  # that a processor's shared memory is divided among


class Config(NamedTuple):
    """Layers with equal configurations share a launch."""

    dtype: torch.dtype
    transposed: bool
    padded_rank: int
    tiling: Tiling

    @property
    def tuning_key(self) -> str:
        """All but the tiling."""
        return " ".join(f"{name}={getattr(self, name)}" for name in self._fields[:-1])

    def slots(self, width: int, shared_limit: int) -> int:
        """The chunks that each warp keeps: all of its part of the panel, if there is room."""
        panel, blocks = self.tiling
        share = (shared_limit + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
        free = share - 4 * panel * (self.padded_rank + _COEFFICIENT_PADDING)
        needed = -(-width * self.dtype.itemsize // (_WARPS * CHUNK_BYTES))
        return min(needed, free // (_WARPS * panel * CHUNK_BYTES))


def padded_rank(rank: int) -> int:
    return max(16, 1 << (rank - 1).bit_length())


def built_panels(dtype: torch.dtype, rank: int) -> tuple[int, ...]:
    """Largest first: each panel reads the whole basis from L2, which a larger one repays better."""
    if dtype == torch.float32:
        return (16,) if padded_rank(rank) == 128 else (32,)
    return {16: (32, 16), 64: (64, 32)}.get(padded_rank(rank), (32,))


def choose_config(problem: Problem, shared_limit: int, arch: int = 0) -> Config:
    dtype, transposed, rank = problem.dtype, problem.layout.transposed, padded_rank(problem.rank)
    built = [Config(dtype, transposed, rank, Tiling(p, 1)) for p in built_panels(dtype, rank)]
    if measured := tuned_setting("cuda", arch, built[0].tuning_key):
        return built[0]._replace(tiling=Tiling(*measured))
    # With one slot, a copy could not overlap the arithmetic.
    return next((c for c in built if c.slots(MAX_WIDTH, shared_limit) >= 2), built[-1])
