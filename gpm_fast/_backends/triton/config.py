"""The kernels' configurations, and the rules that pick one.

A configuration names one compiled kernel. It depends on the layer and the chip, and never on the
other layers of a call.
"""

from typing import NamedTuple

import torch

from gpm_fast._backends.interface import Problem
from gpm_fast._backends.tuned import tuned_setting

WIDTH_UNIT = 128  # every block_d divides this; packed bases and slices are multiples of it
WIDEST_BLOCK = 128  # directions; more coefficients than these would spill from registers
STRIP_BYTES = 2048  # of each vector, that one program of the step by rows updates
_LINE_BYTES = 128
_LONGEST_STRIDE = 1 << 23
_WITHOUT_WGMMA = range(80, 90)  # these chips need registers for both operands of a product too


class Tiling(NamedTuple):
    """What may be tuned: it changes the speed, and the result only by rounding."""

    block_m: int  # vectors that one program takes; wgmma needs 64 for every four warps
    block_d: int  # elements that one turn of a loop takes
    num_warps: int
    num_stages: int


class Config(NamedTuple):
    """Layers with equal configurations share their launches."""

    dtype: torch.dtype
    transposed: bool
    aligned: bool  # every row of the matrix starts and ends on a 16-byte boundary
    block_k: int
    tiled: bool  # the coefficients do not fit in registers, so the two products are two kernels
    tiling: Tiling
    rule: str = ""  # the module of a whole step's kernels
    rounded: bool = False  # an fp32 step leaves out the operands' low parts, except in W M

    @property
    def tuning_key(self) -> str:
        """The key in tuned.json, which holds every field but the tiling."""
        return " ".join(
            f"{name}={value}" for name, value in self._asdict().items() if name != "tiling"
        )


def is_aligned(problem: Problem) -> bool:
    """Return whether the layer suits the kernels with wide loads, whose offsets have 32 bits."""
    return problem.aligned and problem.layout.stride <= _LONGEST_STRIDE


def rank_block(rank: int, dtype: torch.dtype) -> int:
    """Return the number of directions to whose multiple the packed basis is padded."""
    # In 16 bits memory limits the speed up to the widest block, so padding costs little.
    sizes = (16, 32, 64) if dtype == torch.float32 else (16, 64)
    return next((size for size in sizes if size >= rank), WIDEST_BLOCK)


def choose_config(
    rank: int, dtype: torch.dtype, transposed: bool, aligned: bool, arch: int = 0
) -> Config:
    """Return the tiling that a sweep measured on this chip, or else the rule's."""
    # Narrow loads limit an unaligned layer anyway, so one size serves all its ranks.
    block_k = rank_block(rank, dtype) if aligned else 64
    tiled = rank > block_k
    block_d = 64 if aligned and dtype != torch.float32 else 32
    tiling = Tiling(128, block_d, 8, 3) if tiled else Tiling(64, block_d, 4, 3)
    if tiled and dtype == torch.float32 and arch in _WITHOUT_WGMMA:
        tiling = tiling._replace(block_m=64)
    return _tuned(Config(dtype, transposed, aligned, block_k, tiled, tiling), arch)


def largest_adamw_rank(dtype: torch.dtype, aligned: bool, arch: int) -> int:
    """Return the rank up to which the whole step keeps its coefficients on chip."""
    lacks_room = dtype == torch.float32 and arch not in (0, 90)
    return WIDEST_BLOCK if aligned and not lacks_room else 64


def choose_adamw_config(
    rank: int, dtype: torch.dtype, transposed: bool, aligned: bool, exact: bool, arch: int = 0
) -> Config:
    """Return the whole step's configuration. Unless it must be `exact`, it may be `rounded`."""
    block_k = rank_block(rank, dtype) if aligned else 64
    rounded = not exact and _gains_from_rounding(dtype, aligned, block_k)
    if not aligned:  # each element needs four addresses of its own, which leaves fewer registers
        halves = Tiling(64, 16, 8 if transposed else 4, 2)
        tiling = Tiling(32, 16, 4, 2) if dtype == torch.float32 else halves
    elif arch in (0, 90) and block_k == WIDEST_BLOCK and dtype == torch.float16:
        tiling = Tiling(64, 32, 4, 4)  # whole lines would spill, as would a third stage below
    elif arch in (0, 90) and block_k == WIDEST_BLOCK and dtype == torch.bfloat16 and transposed:
        tiling = Tiling(64, 64, 4, 2)
    elif arch in (0, 90) or block_k == 16:
        tiling = _in_whole_lines(dtype, block_k)
    else:  # these have less shared memory
        tiling = Tiling(64, _LINE_BYTES // 2 // dtype.itemsize, 4, 3)
    config = Config(dtype, transposed, aligned, block_k, False, tiling, "adamw", rounded)
    return _tuned(config, arch)


def choose_row_config(
    rank: int, dtype: torch.dtype, transposed: bool, aligned: bool, exact: bool, arch: int = 0
) -> Config:
    """Do as `choose_adamw_config` for the step by rows."""
    block_k = max(rank_block(rank, dtype), 16 if aligned else 64)
    rounded = not exact and _gains_from_rounding(dtype, aligned, block_k)
    line, is_wide = _LINE_BYTES // dtype.itemsize, block_k == WIDEST_BLOCK
    if not aligned:
        tiling = Tiling(32 if dtype == torch.float32 else 64, 16, 4, 2)
    elif arch not in (0, 90) and block_k > line:  # these have less shared memory
        tiling = Tiling(64, line // 2, 4, 2 if is_wide and dtype == torch.float32 else 3)
    else:
        tiling = _in_whole_lines(dtype, block_k)
    config = Config(dtype, transposed, aligned, block_k, True, tiling, "row_adamw", rounded)
    return _tuned(config, arch)


def _in_whole_lines(dtype: torch.dtype, block_k: int) -> Tiling:
    """Return a step's tiling. On an H100, half a cache line a turn takes 1.4 times as long."""
    line = _LINE_BYTES // dtype.itemsize
    # At the widest block, a shorter panel would read more of M than of G.
    return Tiling(128, line, 8, 3) if block_k == WIDEST_BLOCK else Tiling(64, line, 4, 3)


def _gains_from_rounding(dtype: torch.dtype, aligned: bool, block_k: int) -> bool:
    """Return whether the products are a large part of the time. Others keep their accuracy."""
    return dtype == torch.float32 and aligned and block_k >= 64


def _tuned(config: Config, arch: int) -> Config:
    measured = tuned_setting("triton", arch, config.tuning_key)
    return config._replace(tiling=Tiling(*measured)) if measured else config
