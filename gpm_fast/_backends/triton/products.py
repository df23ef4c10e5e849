"""The kernels for ranks past one block: the two products, each tiled as a matrix product.

A program of the first sums one tile of G M, BLOCK_M × BLOCK_K, and leaves it in `scratch`, rounded
for the tensor cores. A panel's tiles have neighbouring numbers, so their programs run side by side
and G comes from memory once. A program of the second updates one patch of G, of the same size.
"""

import triton
import triton.language as tl

from gpm_fast._backends.triton.arithmetic import Parts, multiply, narrow, transposed
from gpm_fast._backends.triton.panels import (
    ANCHOR,
    FIRST_PATCH,
    FIRST_TILE,
    KEEP,
    MODE,
    POSITION,
    RANK,
    RESTORE,
    Basis,
    anchors_of,
    basis_block,
    block_at,
    find_layer,
    load_addend,
    load_pointer,
    locate_patch,
    open_basis,
    open_panel,
    signed_gain,
    store,
    sum_coefficients,
)


@triton.jit
def _locate_tile(
    layer: tl.tensor, tile: tl.tensor, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the number of the tile's panel, and its first direction."""
    across = (tl.load(layer + RANK).to(tl.int32) - 1) // BLOCK_K + 1
    number = tile - tl.load(layer + FIRST_TILE).to(tl.int32)
    return number // across, number % across * BLOCK_K


@triton.jit
def _store_tile(
    scratch: tl.tensor,
    scales: tl.tensor,
    slot: tl.tensor,
    coefficients: tl.tensor,
    EXACT: tl.constexpr,
) -> None:
    """An `EXACT` row's low part follows its high one."""
    HALF: tl.constexpr = scratch.dtype.element_ty
    BLOCK_M: tl.constexpr = coefficients.shape[0]
    BLOCK_K: tl.constexpr = coefficients.shape[1]
    operand, scale = narrow(coefficients, HALF)
    rows = slot * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    addresses = scratch + rows * ((1 + EXACT) * BLOCK_K) + tl.arange(0, BLOCK_K)[None, :]
    tl.store(addresses, operand.high)
    if EXACT:
        tl.store(addresses + BLOCK_K, operand.low)
    if tl.float16 == HALF:
        tl.store(scales + rows, scale)


@triton.jit
def _patch_product(
    layer: tl.tensor,
    basis: Basis,
    scratch: tl.tensor,
    scales: tl.tensor,
    first_tile: tl.tensor,
    own_panel: tl.tensor,
    start: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """Return one patch of the product of the coefficients in `scratch` with Mᵀ."""
    rank = tl.load(layer + RANK).to(tl.int32)
    across = (rank - 1) // BLOCK_K + 1
    first_slot = tl.load(layer + FIRST_TILE).to(tl.int32) + own_panel * across - first_tile
    DEPTH: tl.constexpr = min(BLOCK_D, BLOCK_K)
    zeros = tl.full((BLOCK_M, BLOCK_K), 0.0, tl.float32)
    total = zeros
    for block in tl.range(0, (rank - 1) // DEPTH + 1, num_stages=STAGES):
        first = block * DEPTH
        rows = (first_slot + first // BLOCK_K) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
        within = block % (BLOCK_K // DEPTH) * DEPTH + tl.arange(0, DEPTH)[None, :]
        addresses = scratch + rows * ((1 + EXACT) * BLOCK_K) + within
        operand = Parts(tl.load(addresses), tl.load(addresses + EXACT * BLOCK_K))
        m = transposed(basis_block(basis, start, first, BLOCK_K, DEPTH))
        if tl.float16 == scratch.dtype.element_ty:  # each tile's rows have scales of their own
            total += multiply(operand, m, zeros, EXACT) * (tl.load(scales + rows) * basis.unit)
        else:
            total = multiply(operand, m, total, False)
    return total


@triton.jit(do_not_specialize=["layers", "first_tile"])
def coefficients_kernel(
    table: tl.tensor,
    addresses: tl.tensor,
    scratch: tl.tensor,
    scales: tl.tensor,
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
    slot = tl.program_id(0)
    layer = find_layer(table, layers, first_tile + slot, FIRST_TILE)
    data = load_pointer(addresses + tl.load(layer + POSITION), DTYPE, ALIGNED)
    own_panel, first = _locate_tile(layer, first_tile + slot, BLOCK_K)
    panel = open_panel(layer, own_panel, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, BLOCK_D)
    basis = open_basis(layer, DTYPE, 0)
    blocks = (panel.width - 1) // BLOCK_D + 1
    coefficients = sum_coefficients(data, panel, basis, first, 0, blocks, BLOCK_K, EXACT)

    mode = tl.load(layer + MODE)
    if mode == ANCHOR:
        anchors, real = anchors_of(layer, panel, first, BLOCK_K)
        tl.store(anchors, coefficients, real)
        return
    if mode == RESTORE:
        anchors, real = anchors_of(layer, panel, first, BLOCK_K)
        coefficients -= tl.load(anchors, real, other=0.0)
    _store_tile(scratch, scales, slot, coefficients, EXACT)


@triton.jit(do_not_specialize=["layers", "first_tile", "first_patch", "band"])
def update_kernel(
    table: tl.tensor,
    addresses: tl.tensor,
    scratch: tl.tensor,
    scales: tl.tensor,
    layers: tl.int32,
    first_tile: tl.int32,
    first_patch: tl.int32,
    band: tl.int32,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    STAGES: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    patch = first_patch + tl.program_id(0)
    layer = find_layer(table, layers, patch, FIRST_PATCH)
    mode = tl.load(layer + MODE)
    if mode == ANCHOR:
        return
    own_panel, start = locate_patch(layer, patch, band, BLOCK_M, BLOCK_K)
    total = _patch_product(
        layer, open_basis(layer, DTYPE, 0), scratch, scales, first_tile, own_panel, start,
        BLOCK_M, BLOCK_D, BLOCK_K, STAGES, EXACT,
    )  # fmt: skip
    data = load_pointer(addresses + tl.load(layer + POSITION), DTYPE, ALIGNED)
    panel = open_panel(layer, own_panel, DTYPE, TRANSPOSED, ALIGNED, BLOCK_M, BLOCK_K)
    place = block_at(panel, start)
    old = load_addend(data, place, mode != KEEP, False)
    new = old + total * signed_gain(layer, mode)
    store(data, place, new)
