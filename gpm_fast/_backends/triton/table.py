"""The table of layers that one launch reads: a row of int64 for each."""

from collections.abc import Sequence
from enum import IntEnum

import torch

from gpm_fast._backends.interface import Job, headroom


class Column(IntEnum):
    FIRST_TILE = 0
    DATA = 1
    COUNT = 2
    WIDTH = 3
    STRIDE = 4
    BASIS = 5
    RANK = 6
    GAIN = 7
    MODE = 8
    ANCHORS = 9


def basis_divisor(width: int, dtype: torch.dtype) -> float:
    """What the packed basis is divided by. fp16 has no range to spare, and cannot overflow fp32."""
    return 1.0 if dtype == torch.float16 else headroom(width)


def build_table(jobs: Sequence[Job], block_m: int) -> tuple[list[tuple[int, ...]], int]:
    """The rows, and the number of tiles in all."""
    rows: list[tuple[int, ...]] = []
    tiles = 0
    for tensor, (count, width, stride, _), packed, rank, mode, anchors in jobs:
        gain = int(basis_divisor(width, tensor.dtype) ** 2)
        anchor_address = 0 if anchors is None else anchors.data_ptr()
        matrix = (tensor.data_ptr(), count, width, stride)
        rows.append((tiles, *matrix, packed.data_ptr(), rank, gain, mode.value, anchor_address))
        tiles += -(-count // block_m)
    return rows, tiles
