"""The two kernels of the step by rows, each of which serves every layer in a table.

A program of the first takes one panel. It sums G M and the squares of G along d, updates the
panel's second moments, and leaves G M in `scratch`, in fp32. A program of the second takes a strip
of a panel, STRIP_BYTES wide, with its coefficients on chip. It streams G, the first moment, the
weight and M through shared memory in blocks of BLOCK_D, and updates each after its product.

To restore, the first kernel has a second program for each panel, which sums the old W M and leaves
the correction's coefficients in `scratch`. A 16-bit strip takes them in its one sweep, so that it
is rounded once. In fp32 both sets would not fit on chip, so the strip gets a second sweep.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import Problem
from gpm_fast._backends.triton.adamw_rule import (
    average,
    damp,
    is_skipped,
    load_rule,
    load_step,
    noise_at,
    open_matrices,
    open_noise,
    open_second_moment,
    state_of,
)
from gpm_fast._backends.triton.arithmetic import (
    Sum,
    accumulate,
    dot,
    empty_sum,
    multiply,
    narrow,
    round_stochastically,
    transposed,
    value_of,
)
from gpm_fast._backends.triton.config import STRIP_BYTES, WIDEST_BLOCK, Config, choose_row_config
from gpm_fast._backends.triton.grid import TiledGrid, plan_rounds
from gpm_fast._backends.triton.kernel import readied
from gpm_fast._backends.triton.panels import (
    FIRST_PATCH,
    FIRST_TILE,
    GAIN,
    POSITION,
    Basis,
    Panel,
    add_product,
    anchors_of,
    basis_block,
    block_at,
    find_layer,
    load,
    load_pointer,
    locate_patch,
    open_basis,
    open_panel,
    store,
    sum_coefficients,
)

_STRIP_BITS = tl.constexpr(8 * STRIP_BYTES)
_ENERGY_FLOOR = tl.constexpr(reference.ENERGY_FLOOR)

choose_config = choose_row_config


def largest_rank(dtype: torch.dtype, aligned: bool, arch: int) -> int:
    return WIDEST_BLOCK


def plan(config: Config, problems: Sequence[Problem]) -> TiledGrid:
    strip = STRIP_BYTES // config.dtype.itemsize
    return plan_rounds(config, problems, strip, row_bytes=2 * 4 * config.block_k)


def launches(
    grid: TiledGrid, settings: dict[str, Any], restores: bool, *tables: Tensor
) -> list[Callable[[], object]]:
    rows = max(len(tiles) for tiles, _ in grid.rounds) * settings["BLOCK_M"]
    scratch = tables[0].new_empty(rows * (1 + restores), settings["BLOCK_K"], dtype=torch.float32)
    variant, found = settings | {"RESTORES": restores}, list[Callable[[], object]]()
    # A tall panel has a processor to itself, and the sums load one matrix and not three.
    deeper = settings | {"num_stages": settings["STAGES"] + 2 * (settings["BLOCK_M"] >= 128)}
    for tiles, strips in grid.rounds:
        given = (*tables, scratch, len(grid.tiles), tiles.start)
        found += [
            readied(row_sums_kernel, (len(tiles), 1 + restores), *given, **deeper),
            readied(row_update_kernel, (len(strips),), *given, strips.start, grid.band, **variant),
        ]
    return found


@triton.jit
def _tile(
    scratch: tl.tensor, slot: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    within = tl.arange(0, BLOCK_M)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    return scratch + slot * (BLOCK_M * BLOCK_K) + within


@triton.jit
def _sum_with_squares(
    gradient: tl.tensor,
    panel: Panel,
    basis: Basis,
    unscale: tl.tensor,
    BLOCK_K: tl.constexpr,
    EXACT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the panel's G M, and each vector's ‖g‖² without the loss's scale."""
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    zeros = tl.full((panel.offsets.shape[0], BLOCK_K), 0.0, tl.float32)
    total = empty_sum(panel.offsets.shape[0], BLOCK_K)
    squares = tl.full(panel.offsets.shape, 0.0, tl.float32)
    for block in range((panel.width - 1) // BLOCK_D + 1):
        start = tl.cast(block * BLOCK_D, tl.int32)
        g = load(gradient, block_at(panel, start))
        m = basis_block(basis, start, 0, BLOCK_D, BLOCK_K)
        unscaled = g.to(tl.float32) * unscale
        squares += unscaled * unscaled
        if g.dtype == tl.float32:
            total = accumulate(total, g, m, EXACT)
        else:
            # Triton would fold a plain sum into the product, and leave that in flight while the
            # next turn overwrites G's registers.
            total = Sum(tl.fma(dot(g, m.high, zeros), 1.0, total.total), zeros, total.exponent)
    coefficients = value_of(total, basis.unit, gradient.dtype.element_ty)
    return coefficients, tl.sum(squares, axis=1, keep_dims=True)


@triton.jit(do_not_specialize=["layers", "first_tile"])
def row_sums_kernel(
    table: tl.tensor,
    gradients: tl.tensor,
    states: tl.tensor,
    numbers: tl.tensor,
    scratch: tl.tensor,
    layers: tl.int32,
    first_tile: tl.int32,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    if is_skipped(numbers):
        return
    tile = first_tile + tl.program_id(0)
    slot = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    layer = find_layer(table, layers, tile, FIRST_TILE)
    position = tl.load(layer + POSITION).to(tl.int32)
    gradient = load_pointer(gradients + position, DTYPE, ALIGNED)
    state = state_of(states, position)
    rule = load_rule(state, numbers, load_step(state, numbers))
    basis = open_basis(layer, DTYPE, BLOCK_K * ALIGNED)
    # In 16 bits a sweep that reads one matrix and not three has room for whole cache lines.
    WIDE: tl.constexpr = max(BLOCK_D, 64) if ALIGNED and tl.float32 != DTYPE else BLOCK_D
    number = tile - tl.load(layer + FIRST_TILE).to(tl.int32)
    panel = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, WIDE)
    if tl.program_id(1) == 1:
        weight = open_matrices(state, gradient, ALIGNED).weight
        blocks = (panel.width - 1) // WIDE + 1
        excess = sum_coefficients(weight, panel, basis, 0, 0, blocks, BLOCK_K, True)
        addresses, real = anchors_of(layer, panel, 0, BLOCK_K)
        anchors = tl.load(addresses, real, other=0.0)
        correction = rule.decay * damp(excess - anchors, state) - (1 - rule.decay) * anchors
        tl.store(_tile(scratch, slot, BLOCK_M, BLOCK_K), correction)
        return

    coefficients, whole = _sum_with_squares(gradient, panel, basis, rule.unscale, BLOCK_K, EXACT)
    tl.store(_tile(scratch, slot, BLOCK_M, BLOCK_K), coefficients)
    coefficients *= rule.unscale
    gain = tl.load(layer + GAIN).to(tl.float32)
    free = whole - gain * tl.sum(coefficients * coefficients, axis=1, keep_dims=True)
    energy = tl.where(free > _ENERGY_FLOOR * whole, free, _ENERGY_FLOOR * whole) / panel.width
    rows = open_second_moment(state, tl.float32, False) + panel.first
    rows += tl.arange(0, BLOCK_M)[:, None]
    old = tl.load(rows, panel.present, other=0.0)
    tl.debug_barrier()  # several threads load each moment, and one stores it
    tl.store(rows, (1 - rule.rate2) * old + rule.rate2 * energy, panel.present)


@triton.jit(do_not_specialize=["layers", "first_tile", "first_strip", "band"])
def row_update_kernel(
    table: tl.tensor,
    gradients: tl.tensor,
    states: tl.tensor,
    numbers: tl.tensor,
    scratch: tl.tensor,
    layers: tl.int32,
    first_tile: tl.int32,
    first_strip: tl.int32,
    band: tl.int32,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EXACT: tl.constexpr,
    RESTORES: tl.constexpr,
) -> None:
    if is_skipped(numbers):
        return
    strip = first_strip + tl.program_id(0)
    layer = find_layer(table, layers, strip, FIRST_PATCH)
    STRIP: tl.constexpr = _STRIP_BITS // DTYPE.primitive_bitwidth
    number, left = locate_patch(layer, strip, band, BLOCK_M, STRIP)
    panel = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, BLOCK_D)
    first, end = left // BLOCK_D, (tl.minimum(left + STRIP, panel.width) - 1) // BLOCK_D + 1
    position = tl.load(layer + POSITION).to(tl.int32)
    state = state_of(states, position)
    matrices = open_matrices(state, load_pointer(gradients + position, DTYPE, ALIGNED), ALIGNED)
    step = load_step(state, numbers)
    rule = load_rule(state, numbers, step)
    basis, gain = open_basis(layer, DTYPE, BLOCK_K * ALIGNED), tl.load(layer + GAIN).to(tl.float32)

    rows = open_second_moment(state, tl.float32, False) + panel.first
    v = tl.load(rows + tl.arange(0, BLOCK_M)[:, None], panel.present, other=1.0)
    rate = rule.step_size / (tl.sqrt(v) * rule.correction2 + rule.eps)
    slot = (tl.load(layer + FIRST_TILE).to(tl.int32) + number - first_tile) * (1 + RESTORES)
    tile = _tile(scratch, slot, BLOCK_M, BLOCK_K)
    operand, scale = narrow(tl.load(tile), DTYPE)
    if tl.float32 != DTYPE:
        is_stochastic, counters = open_noise(state, step, panel)
        if RESTORES:
            correction, its_scale = narrow(tl.load(tile + BLOCK_M * BLOCK_K), DTYPE)
    zeros = tl.full(panel.offsets.shape, 0.0, tl.float32)
    for turn in tl.range(0, end - first, num_stages=STAGES):
        start = tl.cast(first + turn, tl.int32) * BLOCK_D
        place = block_at(panel, start)
        block = transposed(basis_block(basis, start, 0, BLOCK_D, BLOCK_K))
        protected = multiply(operand, block, zeros, EXACT) * (scale * (gain * basis.unit))
        if RESTORES and tl.float32 != DTYPE:
            removed = multiply(correction, block, zeros, False)
        w, _, m = average(matrices, place, protected, rule, TRANSPOSED)
        w = (rule.decay * w if RESTORES else w) - rate * m
        if tl.float32 != DTYPE:
            if RESTORES:
                w -= removed * (its_scale * gain)
            if is_stochastic:
                noise = noise_at(counters, start, BLOCK_D)
                w = round_stochastically(w, noise, DTYPE)
                m = round_stochastically(m, noise >> 8, DTYPE)
        store(matrices.weight, place, w)
        store(matrices.exp_avg, place, m)
    if RESTORES and tl.float32 == DTYPE:
        tl.debug_barrier()  # the next sweep may give an element to another thread
        add_product(
            matrices.weight, panel, basis, first, end, tl.load(tile + BLOCK_M * BLOCK_K), -gain,
            gain > 0, TRANSPOSED, FORWARD=False, EXACT=EXACT, STAGES=STAGES,
        )  # fmt: skip
