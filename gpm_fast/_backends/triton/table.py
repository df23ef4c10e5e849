"""The tables that the kernels read. Each entry is an int64, which is called a word."""

import math
import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from gpm_fast._backends.interface import Job, basis_divisor
from gpm_fast._backends.rule import Hyperparameters

WORD_COUNTS = (8, 32, 128)  # the sizes in which values are sent to the device
WORD_MARK = 1 << 62
FP16_LIFT = 1 << 14  # This brings a basis's entries to the top of fp16's range.


class Column(IntEnum):
    """The table of layers has a row of these for each."""

    FIRST_TILE = 0  # the number of the layer's first program
    FIRST_PATCH = 1  # the same for the second product of a large rank
    POSITION = 2  # of its tensor among the addresses, which each call brings anew
    COUNT = 3
    WIDTH = 4
    STRIDE = 5
    BASIS = 6
    PADDED_RANK = 7
    RANK = 8
    GAIN = 9  # undoes the packed basis's divisor in both products
    MODE = 10
    ANCHORS = 11
    LIFT = 12  # For fp32, the divided basis was multiplied by this before it was cut in two.


class Phase(IntEnum):
    WHOLE = 0  # a program takes whole vectors
    SUM = 1  # a program takes a slice of d, and leaves its part of the coefficients in memory
    UPDATE = 2  # it adds up the parts of all slices, and updates its own


class StateWords(NamedTuple):
    """One weight's words for the whole step. They seldom change, so they are seldom sent."""

    weight: int
    exp_avg: int
    exp_avg_sq: int
    step_address: int  # 0 for a step count that the host holds
    lag: int  # of such a count, behind `StepWords.latest`
    group: int
    seed: int  # plus 1, or 0 to round to nearest
    slack: int  # the bits of an fp32 number


class StepWords(NamedTuple):
    """The words that all weights share. An address of 0 stands for None."""

    latest: int  # the largest step count that the host holds
    grad_scale_address: int
    found_inf_address: int


class GroupWords(NamedTuple):
    """One parameter group's words. All but the address hold the bits of an fp32 number."""

    lr: int
    lr_address: int  # 0 for a rate that the host holds
    rate1: int  # 1 − β₁
    log_beta1: int
    rate2: int
    log_beta2: int
    eps: int
    weight_decay: int
    sign: int  # of the gradient


def group_words(group: Hyperparameters, lr: float, lr_address: int) -> GroupWords:
    logs = [math.log(beta) if beta else -math.inf for beta in (group.beta1, group.beta2)]
    numbers = [lr, 1 - group.beta1, logs[0], 1 - group.beta2, logs[1]]
    numbers += [group.eps, group.weight_decay, -1 if group.maximize else 1]
    lr_bits, *others = map(fp32_bits, numbers)
    return GroupWords(lr_bits, lr_address, *others)


def fp32_bits(number: float) -> int:
    return int.from_bytes(struct.pack("<f", number), "little")


def build_table(
    jobs: Sequence[Job], positions: Sequence[int], tiles: Sequence[int], patches: Sequence[int]
) -> list[int]:
    """Return the rows, one after another, for jobs with these numbers of tiles and patches."""
    table: list[int] = []
    first_tile = first_patch = 0
    for job, position, own_tiles, own_patches in zip(jobs, positions, tiles, patches, strict=True):
        ((count, width, stride, _), dtype, _, rank, mode), packed, anchors = job
        gain = int(basis_divisor(width, dtype) ** 2)
        table += first_tile, first_patch, position, count, width, stride, packed.data_ptr()
        table += (
            packed.shape[1],
            rank,
            gain,
            int(mode),
            0 if anchors is None else anchors.data_ptr(),
        )
        table.append(int(basis_divisor(width, dtype)) * FP16_LIFT)
        first_tile += own_tiles
        first_patch += own_patches
    return table


def as_word(value: int) -> int:
    """Make a value odd and 64 bits wide, since Triton compiles anew for small or round integers."""
    return WORD_MARK | value << 1 | 1
