"""The kernel's configurations, and the rule that picks one."""

from typing import NamedTuple

import torch

WIDTH_BLOCK = 64  # elements of d in one step


class Config(NamedTuple):
    """Layers with equal configurations share a launch."""

    dtype: torch.dtype
    transposed: bool
    aligned: bool  # every row of the matrix starts and ends on a 16-byte boundary
    block_m: int
    block_k: int
    tiled: bool  # the rank passes block_k, so coefficients go through scratch memory
    num_warps: int
    num_stages: int


def choose_config(rank: int, dtype: torch.dtype, transposed: bool, aligned: bool) -> Config:
    """The tile sizes depend on rank and dtype alone, so anchors and restores sum in one order."""
    single = dtype == torch.float32
    widest = 64 if single else 128  # beyond this the coefficients spill from the registers
    tiled = rank > widest
    block_k = 64 if tiled else max(16, 1 << (rank - 1).bit_length())
    return Config(
        dtype, transposed, aligned, 32, block_k, tiled, 8 if single else 4, 2 if single else 3
    )
