"""The table of layers that one launch reads: a row of int64 for each."""

from collections.abc import Sequence
from enum import IntEnum

from gpm_fast._backends.interface import Job, basis_divisor

WORD_COUNTS = (16, 128)  # the sizes in which values are sent to the device
WORD_MARK = 1 << 62


class Column(IntEnum):
    FIRST_TILE = 0
    POSITION = 1  # of its tensor among the addresses, which each call brings anew
    COUNT = 2
    WIDTH = 3
    STRIDE = 4
    BASIS = 5
    RANK = 6
    GAIN = 7
    MODE = 8
    ANCHORS = 9


class Phase(IntEnum):
    WHOLE = 0  # a program takes whole vectors
    SUM = 1  # a program takes a slice of d, and leaves its part of the coefficients in memory
    UPDATE = 2  # it adds up the parts of all slices, and updates its own


def build_table(jobs: Sequence[Job], positions: Sequence[int], tiles: Sequence[int]) -> list[int]:
    """The rows, one after another, for jobs that have these numbers of tiles."""
    table: list[int] = []
    first_tile = 0
    for job, position, own_tiles in zip(jobs, positions, tiles, strict=True):
        ((count, width, stride, _), dtype, _, rank, mode), packed, anchors = job
        gain = int(basis_divisor(width, dtype) ** 2)
        table += first_tile, position, count, width, stride, packed.data_ptr()
        table += rank, gain, int(mode), 0 if anchors is None else anchors.data_ptr()
        first_tile += own_tiles
    return table


def as_word(value: int) -> int:
    """Odd and 64 bits wide, since Triton compiles anew for integers that are small or round."""
    return WORD_MARK | value << 1 | 1
