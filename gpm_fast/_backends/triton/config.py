"""The kernel's configurations, and the rules that pick one."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gpm_fast._backends.tuned import tuned_setting

WIDTH_UNIT = 128  # every block_d divides this; packed bases and slices are multiples of it
_SHORTEST_SLICE = 4 * WIDTH_UNIT  # less work than this would not repay a second launch
_SMALL_SCRATCH = 8 << 20  # bytes; more only up to a quarter of the tensors' own


class Tiling(NamedTuple):
    """What may be tuned: it changes the speed, and the result only by rounding."""

    block_m: int
    block_d: int
    num_warps: int
    num_stages: int


class Config(NamedTuple):
    """Layers with equal configurations share a launch."""

    dtype: torch.dtype
    transposed: bool
    aligned: bool  # every row of the matrix starts and ends on a 16-byte boundary
    block_k: int
    tiled: bool  # the rank passes block_k, so coefficients go through scratch memory
    tiling: Tiling

    @property
    def tuning_key(self) -> str:
        """All but the tiling."""
        return " ".join(f"{name}={getattr(self, name)}" for name in self._fields[:-1])


def rank_block(rank: int, dtype: torch.dtype) -> int:
    """The directions in one tile. Past the widest, the coefficients would spill from registers."""
    widest = 64 if dtype == torch.float32 else 128
    return widest // 2 if rank > widest else max(16, 1 << (rank - 1).bit_length())


def choose_config(
    rank: int, dtype: torch.dtype, transposed: bool, aligned: bool, arch: int = 0
) -> Config:
    block_k = rank_block(rank, dtype)
    tiling = Tiling(32, 32, 4, 3) if dtype == torch.float32 else Tiling(32, 64, 4, 3)
    config = Config(dtype, transposed, aligned, block_k, rank > block_k, tiling)
    measured = tuned_setting("triton", arch, config.tuning_key)
    return config._replace(tiling=Tiling(*measured)) if measured else config


def slice_length(tiles: Sequence[int], widths: Sequence[int], processors: int) -> int | None:
    """Layers with too few tiles to occupy the chip are also cut along d, into slices this long."""
    if sum(tiles) >= processors:
        return None
    work = sum(count * width for count, width in zip(tiles, widths, strict=True))
    length = max(_SHORTEST_SLICE, -(-work // (2 * processors * WIDTH_UNIT)) * WIDTH_UNIT)
    return length if length < max(widths) else None


class Grid(NamedTuple):
    tiles: list[int]  # of each layer
    programs: int
    slice_length: int | None
    scratch_floats: int  # of each buffer that is in use


def plan_grid(
    config: Config, shapes: Sequence[tuple[int, int]], padded_rank: int, processors: int
) -> Grid:
    """As many programs as fill the chip, unless their scratch would rival the tensors' size."""
    block_m, widths = config.tiling.block_m, [width for _, width in shapes]
    panels = [-(-count // block_m) for count, _ in shapes]
    nbytes = sum(count * width for count, width in shapes) * config.dtype.itemsize
    floats = block_m * padded_rank
    affordable = max(1, max(_SMALL_SCRATCH, nbytes // 4) // (4 * floats))
    if length := slice_length(panels, widths, processors):
        tiles = [n * -(-width // length) for n, width in zip(panels, widths, strict=True)]
        if sum(tiles) * (1 + config.tiled) <= affordable:
            return Grid(tiles, sum(tiles), length, sum(tiles) * floats)
    if not config.tiled:
        return Grid(panels, sum(panels), None, 0)
    programs = min(sum(panels), 2 * processors, affordable)  # they take turns
    return Grid(panels, programs, None, programs * floats)
