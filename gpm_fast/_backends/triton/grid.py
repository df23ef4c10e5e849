"""How the layers of one configuration are shared among programs and launches.

Only run-time arguments come from here, so no plan changes which compiled kernel a layer gets.
"""

from collections.abc import Sequence
from typing import NamedTuple

from gpm_fast._backends.interface import Problem
from gpm_fast._backends.triton.config import WIDTH_UNIT, Config

_SHORTEST_SLICE = 4 * WIDTH_UNIT  # less work than this would not repay a second launch
_SCRATCH_BYTES = (8 << 20, 128 << 20)  # between these, scratch may take a quarter of the tensors
_TALLEST_BAND = 8  # panels


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def panel_counts(config: Config, problems: Sequence[Problem]) -> list[int]:
    """Return each layer's number of panels. A panel is `block_m` whole vectors."""
    return [cdiv(problem.layout.count, config.tiling.block_m) for problem in problems]


def scratch_limit(problems: Sequence[Problem]) -> int:
    """Return the bytes that coefficients in memory may take."""
    nbytes = sum(p.layout.count * p.layout.width * p.dtype.itemsize for p in problems)
    return min(max(nbytes // 4, _SCRATCH_BYTES[0]), _SCRATCH_BYTES[1])


def slice_length(panels: Sequence[int], widths: Sequence[int], processors: int) -> int | None:
    """Return the length of the slices along d that fill the chip, if whole panels do not."""
    if sum(panels) >= processors:
        return None
    work = sum(count * width for count, width in zip(panels, widths, strict=True))
    length = max(_SHORTEST_SLICE, cdiv(work, 2 * processors * WIDTH_UNIT) * WIDTH_UNIT)
    return length if length < max(widths) else None


class FusedGrid(NamedTuple):
    tiles: list[int]  # each layer's programs: one for each slice of each panel
    slice_length: int
    scratch_floats: int  # 0 unless the panels are sliced


def plan_fused(config: Config, problems: Sequence[Problem], processors: int) -> FusedGrid:
    """Give each panel a program, or several if the chip would idle and their scratch fits."""
    panels, widths = panel_counts(config, problems), [p.layout.width for p in problems]
    if length := slice_length(panels, widths, processors):
        tiles = [count * cdiv(width, length) for count, width in zip(panels, widths, strict=True)]
        floats = sum(tiles) * config.tiling.block_m * config.block_k
        if 4 * floats <= scratch_limit(problems):
            return FusedGrid(tiles, length, floats)
    return FusedGrid(panels, cdiv(max(widths), WIDTH_UNIT) * WIDTH_UNIT, 0)


class Round(NamedTuple):
    """One launch of each product, over as many panels as the scratch holds coefficients for."""

    tiles: range  # blocks of G M, numbered through all layers
    patches: range  # blocks of G, likewise


class TiledGrid(NamedTuple):
    tiles: list[int]  # of each layer
    patches: list[int]
    band: int  # panels that the second product takes side by side; no round divides them
    rounds: list[Round]


def plan_tiled(config: Config, problems: Sequence[Problem]) -> TiledGrid:
    """Plan a large rank's products. Its scratch has the tensors' dtype, and a scale for a row."""
    return plan_rounds(config, problems, config.block_k, config.block_k * config.dtype.itemsize + 4)


def plan_rounds(
    config: Config, problems: Sequence[Problem], patch_width: int, row_bytes: int
) -> TiledGrid:
    """Cut the matrix products into rounds that fit the scratch, or else take one panel each."""
    panels = panel_counts(config, problems)
    tiles_across = [cdiv(p.rank, config.block_k) for p in problems]
    patches_across = [cdiv(p.layout.width, patch_width) for p in problems]
    tile_bytes = config.tiling.block_m * row_bytes
    most_tiles = max(scratch_limit(problems) // tile_bytes, *tiles_across)
    band = min(_TALLEST_BAND, most_tiles // max(tiles_across))
    rounds: list[Round] = []
    first_tile = first_patch = tile = patch = 0
    for count, own_tiles, own_patches in zip(panels, tiles_across, patches_across, strict=True):
        for top in range(0, count, band):
            height = min(band, count - top)
            if tile + height * own_tiles - first_tile > most_tiles:
                rounds.append(Round(range(first_tile, tile), range(first_patch, patch)))
                first_tile, first_patch = tile, patch
            tile += height * own_tiles
            patch += height * own_patches
    rounds.append(Round(range(first_tile, tile), range(first_patch, patch)))
    return TiledGrid(
        [count * across for count, across in zip(panels, tiles_across, strict=True)],
        [count * across for count, across in zip(panels, patches_across, strict=True)],
        band,
        rounds,
    )
