"""The fused kernel, for ranks that fit one block: one launch serves every layer in a table.

A program takes one panel. It sweeps along d to sum the coefficients G M, which stay in registers,
and then sweeps back to update G. Both sweeps stream G and M through shared memory.

Where that gives too few programs, each takes only a slice of d, and the two sweeps are two
launches that meet in `parts`. The `Phase` is an argument, so all forms run the same compiled code.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import triton
import triton.language as tl

from gpm_fast._backends.triton.arithmetic import INTERPRETED as INTERPRETED
from gpm_fast._backends.triton.config import Config
from gpm_fast._backends.triton.panels import (
    ANCHOR,
    FIRST_TILE,
    KEEP,
    MODE,
    POSITION,
    RESTORE,
    WIDTH,
    add_product,
    anchors_of,
    find_layer,
    load_pointer,
    open_basis,
    open_panel,
    signed_gain,
    sum_coefficients,
)
from gpm_fast._backends.triton.table import WORD_MARK, Phase

_SUM = tl.constexpr(Phase.SUM.value)
_UPDATE = tl.constexpr(Phase.UPDATE.value)
_WORD_MARK = tl.constexpr(WORD_MARK)


@triton.jit(do_not_specialize=["layers", "slice_length", "phase"])
def project_kernel(
    table: tl.tensor,
    addresses: tl.tensor,
    parts: tl.tensor,
    layers: tl.int32,
    slice_length: tl.int32,
    phase: tl.int32,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    layer = find_layer(table, layers, tile, FIRST_TILE)
    data = load_pointer(addresses + tl.load(layer + POSITION), DTYPE, ALIGNED)
    basis, mode = open_basis(layer, DTYPE, BLOCK_K * ALIGNED), tl.load(layer + MODE)
    blocks = (tl.load(layer + WIDTH).to(tl.int32) - 1) // BLOCK_D + 1
    slice_blocks = slice_length // BLOCK_D
    slices = (blocks - 1) // slice_blocks + 1
    number = tile - tl.load(layer + FIRST_TILE).to(tl.int32)
    panel = open_panel(layer, number // slices, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, BLOCK_D)
    own_slice = number % slices
    first = own_slice * slice_blocks
    end = tl.minimum(first + slice_blocks, blocks)

    summed = tl.where(phase == _UPDATE, first, end)
    coefficients = sum_coefficients(data, panel, basis, 0, first, summed, BLOCK_K, EXACT)
    in_part = tl.arange(0, BLOCK_M)[:, None] * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
    if phase == _SUM:
        tl.store(parts + tile * (BLOCK_M * BLOCK_K) + in_part, coefficients)
        return
    if phase == _UPDATE:
        for other in range(tile - own_slice, tile - own_slice + slices):
            coefficients += tl.load(parts + other * (BLOCK_M * BLOCK_K) + in_part)

    if mode == ANCHOR:
        if own_slice == 0:
            anchors, real = anchors_of(layer, panel, 0, BLOCK_K)
            tl.store(anchors, coefficients, real)
        return
    if mode == RESTORE:
        anchors, real = anchors_of(layer, panel, 0, BLOCK_K)
        coefficients -= tl.load(anchors, real, other=0.0)
    tl.debug_barrier()  # other threads may still be reading G
    add_product(
        data, panel, basis, first, end, coefficients, signed_gain(layer, mode), mode != KEEP,
        TRANSPOSED, FORWARD=False, EXACT=EXACT, STAGES=STAGES,
    )  # fmt: skip


@triton.jit(do_not_specialize=["first"])
def write_kernel(out: tl.tensor, first: tl.int32, words: tl.tuple) -> None:
    out += first
    for i in tl.static_range(len(words)):
        tl.store(out + i, (words[i] - _WORD_MARK) >> 1)


def readied(
    kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object
) -> Callable[[], object]:
    """Return a launch with Triton's work on the host done, since the GPU may idle until it runs."""
    if INTERPRETED:
        return partial(kernel[grid], *arguments, **options)
    compiled = kernel.warmup(*arguments, grid=grid, **options)
    constants = (options[name] for name in kernel.arg_names[len(arguments) :])
    return partial(compiled[(*grid, 1, 1)[:3]], *arguments, *constants)


def settings(config: Config) -> dict[str, object]:
    """Return the compile-time arguments and the compiler's options."""
    return {
        "EXACT": config.dtype.itemsize == 4 and not config.rounded,
        "DTYPE": getattr(tl, str(config.dtype).removeprefix("torch.")),
        "TRANSPOSED": config.transposed,
        "ALIGNED": config.aligned,
        "BLOCK_M": config.tiling.block_m,
        "BLOCK_D": config.tiling.block_d,
        "BLOCK_K": config.block_k,
        "STAGES": config.tiling.num_stages,
        "num_warps": config.tiling.num_warps,
        "num_stages": config.tiling.num_stages,
        "maxnreg": 255,  # or ptxas spills a few values to fit one more block on a processor
        "enable_fp_fusion": True,  # Triton's default differs by version
    }
