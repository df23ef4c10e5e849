"""The kernel for the whole step: one launch projects, updates and restores every layer in a table.

A program takes one panel through three sweeps along d, with all coefficients on chip. The first
sums G M. The second projects G in registers, takes AdamW's step and sums W M. The third subtracts
(W M − A) Mᵀ. The gradient is never written.

In fp32 the second sweep stores its results. In 16 bits that would round the weight twice, and no
memory could hold it unrounded, so the third sweep takes AdamW's step again and stores everything.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from gpm_fast._backends.interface import Problem
from gpm_fast._backends.triton.adamw_rule import (
    Matrices,
    Numbers,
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
    store,
)
from gpm_fast._backends.triton.arithmetic import (
    accumulate,
    interleave,
    multiply,
    narrow,
    round_stochastically,
    round_to,
)
from gpm_fast._backends.triton.config import Config, choose_adamw_config, largest_adamw_rank
from gpm_fast._backends.triton.grid import TiledGrid, panel_counts
from gpm_fast._backends.triton.panels import (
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
    load_addend,
    load_pointer,
    open_basis,
    open_panel,
    sum_coefficients,
    summed_block,
)

largest_rank, choose_config = largest_adamw_rank, choose_adamw_config


def plan(config: Config, problems: Sequence[Problem]) -> TiledGrid:
    panels = panel_counts(config, problems)
    return TiledGrid(panels, panels, 1, [])


def launches(
    grid: TiledGrid, settings: dict[str, Any], restores: bool, *tables: Tensor
) -> list[Callable[[], object]]:
    return [partial(adamw_kernel[(sum(grid.tiles),)], *tables, len(grid.tiles), **settings)]


@triton.jit
def _update(
    matrices: Matrices,
    exp_avg_sq: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    protected: tl.tensor,
    rule: Numbers,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return one block's new weight and averages in fp32, given the gradient's `protected` part."""
    v = load_addend(exp_avg_sq + offsets, inside, rule.rate1 >= 0, TRANSPOSED)
    w, g, m = average(matrices, offsets, inside, protected, rule, TRANSPOSED)
    v = (1 - rule.rate2) * v + rule.rate2 * g * g
    w = rule.decay * w - rule.step_size * m / (tl.sqrt(v) * rule.correction2 + rule.eps)
    return w, m, v


@triton.jit
def _update_and_sum(
    matrices: Matrices,
    exp_avg_sq: tl.tensor,
    panel: Panel,
    basis: Basis,
    coefficients: tl.tensor,
    gain: tl.tensor,
    rule: Numbers,
    TRANSPOSED: tl.constexpr,
    SUM: tl.constexpr,
    TF32: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Sweep back through AdamW's step, and with `SUM` return the new weight's W M."""
    DTYPE: tl.constexpr = matrices.weight.dtype.element_ty
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    operand, scale = narrow(coefficients, DTYPE)
    operand = interleave(operand)
    zeros = tl.full(panel.offsets.shape, 0.0, tl.float32)
    total = tl.full(coefficients.shape, 0.0, tl.float32)
    carry = total
    last = (panel.width - 1) // BLOCK_D
    for turn in tl.range(0, last + 1, num_stages=STAGES):
        start = (last - turn) * BLOCK_D
        offsets, inside = block_at(panel, start)
        block = basis_block(basis, start, 0, BLOCK_D, coefficients.shape[1])
        protected = multiply(operand, tl.trans(interleave(block)), zeros, TF32) * (scale * gain)
        w, m, v = _update(matrices, exp_avg_sq, offsets, inside, protected, rule, TRANSPOSED)
        if tl.float32 == DTYPE:
            store(matrices.weight, panel, start, inside, w)
            store(matrices.exp_avg, panel, start, inside, m)
            store(exp_avg_sq, panel, start, inside, v)
        if SUM:
            # With eps = 0, the columns past the edge hold 0 / 0.
            w = tl.where(start + tl.arange(0, BLOCK_D)[None, :] < panel.width, w, 0.0)
            high = round_to(w, DTYPE)
            if tl.float32 == DTYPE:
                block = summed_block(basis, panel, start, 0, coefficients.shape[1])
            total, carry = accumulate(total, carry, high, block, False)
            if tl.float32 != DTYPE:  # what rounding would lose goes through a second product
                total = multiply(round_to(w - high.to(tl.float32), DTYPE), block, total, False)
    return total


@triton.jit
def _update_and_restore(
    matrices: Matrices,
    exp_avg_sq: tl.tensor,
    panel: Panel,
    basis: Basis,
    coefficients: tl.tensor,
    excess: tl.tensor,
    gain: tl.tensor,
    rule: Numbers,
    state: tl.tensor,
    step: tl.tensor,
    TRANSPOSED: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Sweep forward through AdamW's step again, subtract `excess` · Mᵀ, and round to 16 bits."""
    DTYPE: tl.constexpr = matrices.weight.dtype.element_ty
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    operand, scale = narrow(coefficients, DTYPE)
    excess_operand, excess_scale = narrow(excess, DTYPE)
    zeros = tl.full(panel.offsets.shape, 0.0, tl.float32)
    is_stochastic, counters = open_noise(state, step, panel)
    for turn in tl.range(0, (panel.width - 1) // BLOCK_D + 1, num_stages=STAGES):
        start = tl.cast(turn * BLOCK_D, tl.int32)
        offsets, inside = block_at(panel, start)
        block = tl.trans(basis_block(basis, start, 0, BLOCK_D, coefficients.shape[1]))
        protected = multiply(operand, block, zeros, False) * (scale * gain)
        w, m, v = _update(matrices, exp_avg_sq, offsets, inside, protected, rule, TRANSPOSED)
        w -= multiply(excess_operand, block, zeros, False) * (excess_scale * gain)
        if is_stochastic:
            noise = noise_at(counters, start, BLOCK_D)
            w = round_stochastically(w, noise, DTYPE)
            m = round_stochastically(m, noise >> 8, DTYPE)
            v = round_stochastically(v, noise >> 16, DTYPE)
        store(matrices.weight, panel, start, inside, w)
        store(matrices.exp_avg, panel, start, inside, m)
        store(exp_avg_sq, panel, start, inside, v)


@triton.jit(do_not_specialize=["layers"])
def adamw_kernel(
    table: tl.tensor,
    gradients: tl.tensor,
    states: tl.tensor,
    numbers: tl.tensor,
    layers: tl.int32,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    TF32: tl.constexpr,
) -> None:
    if is_skipped(numbers):
        return
    layer = find_layer(table, layers, tl.program_id(0), FIRST_TILE)
    position = tl.load(layer + POSITION).to(tl.int32)
    gradient = load_pointer(gradients + position, DTYPE, ALIGNED)
    basis = open_basis(layer, DTYPE, BLOCK_K * ALIGNED)
    number = tl.program_id(0) - tl.load(layer + FIRST_TILE).to(tl.int32)
    # Where fp32 leaves too few registers to sum W M during the update, it gets a sweep apart.
    APART: tl.constexpr = tl.float32 == DTYPE and ((64 if TF32 else 32) < BLOCK_K or not ALIGNED)
    # Elsewhere, a sweep that reads one matrix and not four has room for wider blocks.
    WIDE: tl.constexpr = min(2 * BLOCK_D, 64) if ALIGNED and not APART else BLOCK_D
    wide = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, WIDE)
    blocks = (wide.width - 1) // WIDE + 1
    coefficients = sum_coefficients(gradient, wide, basis, 0, 0, blocks, BLOCK_K, TF32)

    panel = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, BLOCK_D)
    state = state_of(states, position)
    matrices = open_matrices(state, gradient, ALIGNED)
    exp_avg_sq = open_second_moment(state, DTYPE, ALIGNED)
    step = load_step(state, numbers)
    rule = load_rule(state, numbers, step)
    gain = tl.load(layer + GAIN).to(tl.float32)
    if tl.float32 == DTYPE and BLOCK_K >= 64 and not TF32:
        # This loads nothing. It takes the coefficients out of the tensor cores' layout, so that
        # Triton keeps their two TF32 parts in shared memory; in registers they would spill.
        within = tl.arange(0, BLOCK_M)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        coefficients -= tl.load(basis.data + within, within < 0, other=0.0)
    excess = _update_and_sum(
        matrices, exp_avg_sq, panel, basis, coefficients, gain, rule, TRANSPOSED, not APART, TF32,
        STAGES,
    )  # fmt: skip
    tl.debug_barrier()  # the next sweep may give an element to another thread
    if APART:
        # Opened anew, the panel has held no registers during the update.
        wide = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, WIDE)
        basis = open_basis(layer, DTYPE, BLOCK_K * ALIGNED)
        excess = sum_coefficients(matrices.weight, wide, basis, 0, 0, blocks, BLOCK_K, False)
        tl.debug_barrier()
    anchors, real = anchors_of(layer, wide, 0, BLOCK_K)
    excess -= tl.load(anchors, real, other=0.0)
    if tl.float32 == DTYPE:
        add_product(
            matrices.weight, wide, basis, 0, blocks, excess, -gain, gain > 0, TRANSPOSED,
            FORWARD=not APART, TF32=TF32, STAGES=STAGES,
        )  # fmt: skip
    else:
        _update_and_restore(
            matrices, exp_avg_sq, panel, basis, coefficients, damp(excess, state), gain, rule,
            state, step, TRANSPOSED, STAGES,
        )  # fmt: skip
