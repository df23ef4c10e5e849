"""The kernel for the whole step: one launch projects, updates and restores every layer in a table.

A program takes one panel through three sweeps along d, with all coefficients on chip. The first
sums G M. The second projects G in registers, takes AdamW's step and sums W M. The third subtracts
(W M − A) Mᵀ. The gradient is never written.

In fp32 the second sweep stores its results. In 16 bits that would round the weight twice, and no
memory could hold it unrounded, so the third sweep takes AdamW's step again and stores everything.
"""

from collections.abc import Callable, Sequence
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
)
from gpm_fast._backends.triton.arithmetic import (
    accumulate,
    cut,
    empty_sum,
    multiply,
    narrow,
    reciprocal,
    round_stochastically,
    transposed,
    value_of,
)
from gpm_fast._backends.triton.config import Config, choose_adamw_config, largest_adamw_rank
from gpm_fast._backends.triton.grid import TiledGrid, panel_counts
from gpm_fast._backends.triton.kernel import readied
from gpm_fast._backends.triton.panels import (
    FIRST_TILE,
    GAIN,
    POSITION,
    Basis,
    Block,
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
    store,
    sum_coefficients,
)

largest_rank, choose_config = largest_adamw_rank, choose_adamw_config


def plan(config: Config, problems: Sequence[Problem]) -> TiledGrid:
    panels = panel_counts(config, problems)
    return TiledGrid(panels, panels, 1, [])


def launches(
    grid: TiledGrid, settings: dict[str, Any], restores: bool, *tables: Tensor
) -> list[Callable[[], object]]:
    return [readied(adamw_kernel, (sum(grid.tiles),), *tables, len(grid.tiles), **settings)]


@triton.jit
def _update(
    matrices: Matrices,
    exp_avg_sq: tl.tensor,
    place: Block,
    protected: tl.tensor,
    rule: Numbers,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return one block's new weight and averages in fp32, given the gradient's `protected` part."""
    v = load_addend(exp_avg_sq, place, rule.rate1 >= 0, TRANSPOSED)
    w, g, m = average(matrices, place, protected, rule, TRANSPOSED)
    v = (1 - rule.rate2) * v + rule.rate2 * g * g
    w = rule.decay * w - rule.step_size * m * reciprocal(tl.sqrt(v) * rule.correction2 + rule.eps)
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
    EXACT: tl.constexpr,
    STAGES: tl.constexpr,
) -> tl.tensor:
    """Sweep back through AdamW's step, and with `SUM` return the new weight's W M."""
    DTYPE: tl.constexpr = matrices.weight.dtype.element_ty
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    operand, scale = narrow(coefficients, DTYPE)
    scale *= gain * basis.unit
    zeros = tl.full(panel.offsets.shape, 0.0, tl.float32)
    total = empty_sum(coefficients.shape[0], coefficients.shape[1])
    last = (panel.width - 1) // BLOCK_D
    for turn in tl.range(0, last + 1, num_stages=STAGES):
        start = (last - turn) * BLOCK_D
        place = block_at(panel, start)
        block = basis_block(basis, start, 0, BLOCK_D, coefficients.shape[1])
        protected = multiply(operand, transposed(block), zeros, EXACT) * scale
        w, m, v = _update(matrices, exp_avg_sq, place, protected, rule, TRANSPOSED)
        if tl.float32 == DTYPE:
            store(matrices.weight, place, w)
            store(matrices.exp_avg, place, m)
            store(exp_avg_sq, place, v)
        if SUM:
            # With eps = 0, the columns past the edge hold 0 / 0.
            w = tl.where(start + tl.arange(0, BLOCK_D)[None, :] < panel.width, w, 0.0)
            if tl.float32 == DTYPE:
                total = accumulate(total, w, block, True)
            else:  # what rounding would lose goes through a second product
                high, low = cut(w, DTYPE)
                total = accumulate(accumulate(total, high, block, False), low, block, False)
    return value_of(total, basis.unit, DTYPE)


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
        place = block_at(panel, start)
        block = transposed(basis_block(basis, start, 0, BLOCK_D, coefficients.shape[1]))
        protected = multiply(operand, block, zeros, False) * (scale * gain)
        w, m, v = _update(matrices, exp_avg_sq, place, protected, rule, TRANSPOSED)
        w -= multiply(excess_operand, block, zeros, False) * (excess_scale * gain)
        if is_stochastic:
            noise = noise_at(counters, start, BLOCK_D)
            w = round_stochastically(w, noise, DTYPE)
            m = round_stochastically(m, noise >> 8, DTYPE)
            v = round_stochastically(v, noise >> 16, DTYPE)
        store(matrices.weight, place, w)
        store(matrices.exp_avg, place, m)
        store(exp_avg_sq, place, v)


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
    EXACT: tl.constexpr,
) -> None:
    if is_skipped(numbers):
        return
    layer = find_layer(table, layers, tl.program_id(0), FIRST_TILE)
    position = tl.load(layer + POSITION).to(tl.int32)
    gradient = load_pointer(gradients + position, DTYPE, ALIGNED)
    basis = open_basis(layer, DTYPE, BLOCK_K * ALIGNED)
    number = tl.program_id(0) - tl.load(layer + FIRST_TILE).to(tl.int32)
    # Where fp32 leaves too few registers to sum W M during the update, it gets a sweep apart.
    APART: tl.constexpr = tl.float32 == DTYPE and (BLOCK_K > 32 or not ALIGNED)
    # Elsewhere, a sweep that reads one matrix and not four has room for wider blocks.
    WIDE: tl.constexpr = min(2 * BLOCK_D, 64) if ALIGNED and not APART else BLOCK_D
    wide = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, WIDE)
    blocks = (wide.width - 1) // WIDE + 1
    coefficients = sum_coefficients(gradient, wide, basis, 0, 0, blocks, BLOCK_K, EXACT)

    panel = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, BLOCK_D)
    state = state_of(states, position)
    matrices = open_matrices(state, gradient, ALIGNED)
    exp_avg_sq = open_second_moment(state, DTYPE, ALIGNED)
    step = load_step(state, numbers)
    rule = load_rule(state, numbers, step)
    gain = tl.load(layer + GAIN).to(tl.float32)
    excess = _update_and_sum(
        matrices, exp_avg_sq, panel, basis, coefficients, gain, rule, TRANSPOSED, not APART, EXACT,
        STAGES,
    )  # fmt: skip
    tl.debug_barrier()  # the next sweep may give an element to another thread
    if APART:
        # Opened anew, the panel has held no registers during the update.
        wide = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, WIDE)
        basis = open_basis(layer, DTYPE, BLOCK_K * ALIGNED)
        excess = sum_coefficients(matrices.weight, wide, basis, 0, 0, blocks, BLOCK_K, True)
        tl.debug_barrier()
    anchors, real = anchors_of(layer, wide, 0, BLOCK_K)
    excess -= tl.load(anchors, real, other=0.0)
    if tl.float32 == DTYPE:
        add_product(
            matrices.weight, wide, basis, 0, blocks, excess, -gain, gain > 0, TRANSPOSED,
            FORWARD=not APART, EXACT=EXACT, STAGES=STAGES,
        )  # fmt: skip
    else:
        # Loaded anew, these have held no registers during the last sweep.
        panel = open_panel(layer, number, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, BLOCK_D)
        step = load_step(state, numbers)
        gain = tl.load(layer + GAIN).to(tl.float32)
        _update_and_restore(
            matrices, exp_avg_sq, panel, basis, coefficients, damp(excess, state), gain, rule,
            state, step, TRANSPOSED, STAGES,
        )  # fmt: skip
