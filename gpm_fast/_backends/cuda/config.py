"""The kernel's configurations, and the rule that picks one. The sizes are those of csrc/cuda."""

from typing import NamedTuple

import torch

from gpm_fast._backends.interface import Problem
from gpm_fast._backends.tuned import tuned_setting

MAX_RANK = 128  # a warp's sums must fit its registers
MAX_WIDTH = 65_536  # for eight warps; longer chains of sums would miss the fp32 bound
MAX_COUNT = 2**31 - 1
CHUNK_BYTES = 128
WARPS = 8  # for each processor: with up to 255 registers a thread, it can run no more
_COEFFICIENT_PADDING = 8
_RESERVED_BYTES = 1024  # of shared memory, for each block
# Half of a processor's share of the L2 on an A100 or H100. The rest holds what passes through.
_L2_BYTES = 192 << 10


class Tiling(NamedTuple):
    """A tiling is what may be tuned. It changes the speed, and the result only by rounding."""

    panel: int  # vectors for each block
    blocks: int  # 1 or 2; they share out a processor's warps and shared memory


class Config(NamedTuple):
    """Layers with equal configurations share a launch."""

    dtype: torch.dtype
    transposed: bool
    padded_rank: int
    tiling: Tiling

    @property
    def tuning_key(self) -> str:
        """The key in tuned.json names every field but the tiling."""
        return " ".join(f"{name}={getattr(self, name)}" for name in self._fields[:-1])

    @property
    def warps(self) -> int:
        return WARPS // self.tiling.blocks

    def slots(self, width: int, shared_limit: int) -> int:
        """Return how many chunks each warp keeps: all that it works on, if there is room."""
        panel, blocks = self.tiling
        share = (shared_limit + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
        free = share - 4 * panel * (self.padded_rank + _COEFFICIENT_PADDING)
        needed = -(-width * self.dtype.itemsize // (self.warps * CHUNK_BYTES))
        return min(needed, free // (self.warps * panel * CHUNK_BYTES))

    def bytes_read_again(self, width: int, shared_limit: int) -> int:
        """Return how much of a processor's panels does not stay in its shared memory."""
        kept = self.slots(width, shared_limit) * self.warps * CHUNK_BYTES
        return self.tiling.blocks * self.tiling.panel * max(0, width * self.dtype.itemsize - kept)


def padded_rank(rank: int) -> int:
    return max(16, 1 << (rank - 1).bit_length())


def built_panels(dtype: torch.dtype, rank: int) -> tuple[int, ...]:
    """Return the panels' sizes, largest first: each panel reads the whole basis from L2."""
    if dtype == torch.float32:
        return (16,) if padded_rank(rank) == 128 else (32,)
    return {16: (32, 16), 64: (64, 32)}.get(padded_rank(rank), (32,))


def choose_config(problem: Problem, shared_limit: int, arch: int = 0) -> Config:
    """Return the tuned configuration, or else the largest panel that can overlap its copies.

    Two blocks share a processor, so that one's reduction overlaps the other's loads, as long as L2
    can hold what they read again. Past that, twice the panels would mean more reads of the memory.
    """
    dtype, transposed, rank = problem.dtype, problem.layout.transposed, padded_rank(problem.rank)
    width = problem.layout.width

    def tiled(panel: int, blocks: int) -> Config:
        return Config(dtype, transposed, rank, Tiling(panel, blocks))

    def overlaps(config: Config) -> bool:  # with one slot, a copy would wait for the arithmetic
        return config.slots(MAX_WIDTH, shared_limit) >= 2

    built = [tiled(panel, 1) for panel in built_panels(dtype, rank)]
    if measured := tuned_setting("cuda", arch, built[0].tuning_key):
        panel, blocks = measured
        # Half the warps make chains of sums twice as long.
        return tiled(panel, blocks if width * blocks <= MAX_WIDTH else 1)
    alone = next(filter(overlaps, built), built[-1])
    shared = tiled(alone.tiling.panel, 2)
    if overlaps(shared) and shared.bytes_read_again(width, shared_limit) <= _L2_BYTES:
        return shared
    return alone
