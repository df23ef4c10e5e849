"""Device functions that find a program's panel in the table, and sweep along it.

A panel is BLOCK_M vectors of one layer, and a sweep takes it in blocks of BLOCK_D along d. The
packed basis is padded with zeros to whole blocks, so only the panel has ragged edges. For fp32 it
is two matrices, its high and its low part.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpm_fast._backends.interface import Mode
from gpm_fast._backends.triton.arithmetic import (
    Parts,
    accumulate,
    empty_sum,
    multiply,
    narrow,
    round_to,
    transposed,
    value_of,
)
from gpm_fast._backends.triton.config import WIDTH_UNIT
from gpm_fast._backends.triton.table import Column

KEEP = tl.constexpr(Mode.KEEP.value)
RESTORE = tl.constexpr(Mode.RESTORE.value)
ANCHOR = tl.constexpr(Mode.ANCHOR.value)
FIRST_TILE = tl.constexpr(Column.FIRST_TILE.value)
FIRST_PATCH = tl.constexpr(Column.FIRST_PATCH.value)
POSITION = tl.constexpr(Column.POSITION.value)
COUNT = tl.constexpr(Column.COUNT.value)
WIDTH = tl.constexpr(Column.WIDTH.value)
RANK = tl.constexpr(Column.RANK.value)
GAIN = tl.constexpr(Column.GAIN.value)
MODE = tl.constexpr(Column.MODE.value)
_STRIDE = tl.constexpr(Column.STRIDE.value)
_BASIS = tl.constexpr(Column.BASIS.value)
_PADDED_RANK = tl.constexpr(Column.PADDED_RANK.value)
_LIFT = tl.constexpr(Column.LIFT.value)
_ANCHORS = tl.constexpr(Column.ANCHORS.value)
_COLUMNS = tl.constexpr(len(Column))
_WIDTH_UNIT = tl.constexpr(WIDTH_UNIT)


class Panel(NamedTuple):
    first: tl.tensor  # the number of its first vector
    corner: tl.tensor  # the offset of that in the tensor
    offsets: tl.tensor  # of its first block's elements from the corner: BLOCK_M × BLOCK_D
    present: tl.tensor  # BLOCK_M × 1: whether the layer has each vector
    step: tl.tensor  # elements between neighbours along d
    width: tl.tensor


class Block(NamedTuple):
    corner: tl.tensor
    offsets: tl.tensor
    inside: tl.tensor


class Basis(NamedTuple):
    high: tl.tensor
    low: tl.tensor
    stride: tl.tensor
    unit: tl.tensor  # turns a product with these parts into one with the divided basis


@triton.jit
def find_layer(
    table: tl.tensor, layers: tl.tensor, number: tl.tensor, COLUMN: tl.constexpr
) -> tl.tensor:
    """Return the last row of the table whose entry in `COLUMN` is at most `number`."""
    low = layers * 0
    high = layers
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _COLUMNS + COLUMN) <= number
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return table + low * _COLUMNS


@triton.jit
def locate_patch(
    layer: tl.tensor,
    patch: tl.tensor,
    band: tl.tensor,
    BLOCK_M: tl.constexpr,
    PATCH_D: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the number of the patch's panel, and its start along d."""
    # Patches are numbered down a band of panels first, so that neighbours share M's rows in L2.
    number = patch - tl.load(layer + FIRST_PATCH).to(tl.int32)
    in_band = band * ((tl.load(layer + WIDTH).to(tl.int32) - 1) // PATCH_D + 1)
    top = number // in_band * band
    height = tl.minimum(band, ((tl.load(layer + COUNT) - 1) // BLOCK_M).to(tl.int32) + 1 - top)
    return top + number % in_band % height, number % in_band // height * PATCH_D


@triton.jit
def load_pointer(word: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(word).to(tl.pointer_type(DTYPE))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def open_basis(layer: tl.tensor, DTYPE: tl.constexpr, STRIDE: tl.constexpr) -> Basis:
    """Return the layer's basis. `STRIDE` is its padded rank if that is fixed, or else 0."""
    stride = STRIDE if STRIDE else tl.multiple_of(tl.load(layer + _PADDED_RANK).to(tl.int32), 16)
    if tl.float32 == DTYPE:
        high = load_pointer(layer + _BASIS, tl.float16, True)
        length = ((tl.load(layer + WIDTH) - 1) // _WIDTH_UNIT + 1) * _WIDTH_UNIT
        unit = tl.div_rn(1.0, tl.load(layer + _LIFT).to(tl.float32))
        return Basis(high, high + length * stride, stride, unit)
    else:
        high = load_pointer(layer + _BASIS, DTYPE, True)
        return Basis(high, high, stride, 1.0)


@triton.jit
def open_panel(
    layer: tl.tensor,
    number: tl.tensor,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> Panel:
    count = tl.load(layer + COUNT)
    width = tl.load(layer + WIDTH).to(tl.int32)
    stride = tl.load(layer + _STRIDE)
    if ALIGNED:  # the host has proved each of these, and they give 16-byte accesses
        PER_16_BYTES: tl.constexpr = 128 // DTYPE.primitive_bitwidth
        stride = tl.multiple_of(stride, PER_16_BYTES)
        if TRANSPOSED:
            count = tl.multiple_of(count, PER_16_BYTES)
        else:
            width = tl.multiple_of(width, PER_16_BYTES)
    first = number.to(tl.int64) * BLOCK_M
    vectors, along = tl.arange(0, BLOCK_M)[:, None], tl.arange(0, BLOCK_D)[None, :]
    near = stride.to(tl.int32) if ALIGNED else stride  # this halves the offsets' registers
    if TRANSPOSED:
        return Panel(first, first, vectors + along * near, first + vectors < count, stride, width)
    else:
        present = vectors < tl.minimum(count - first, BLOCK_M).to(tl.int32)
        return Panel(first, first * stride, vectors * near + along, present, 1, width)


@triton.jit
def block_at(panel: Panel, start: tl.tensor) -> Block:
    """Return the place of the block that begins at `start` along d."""
    along = start + tl.arange(0, panel.offsets.shape[1])[None, :]
    inside = panel.present & (along < panel.width)
    return Block(panel.corner + start * panel.step, panel.offsets, inside)


@triton.jit
def load(matrix: tl.tensor, block: Block) -> tl.tensor:
    # `store` adds in another order. Sharing the sums would hold them through all stages.
    return tl.load(matrix + (block.corner + block.offsets), block.inside, other=0.0)


@triton.jit
def store(matrix: tl.tensor, block: Block, values: tl.tensor) -> None:
    rounded = round_to(values, matrix.dtype.element_ty)
    tl.store(matrix + block.corner + block.offsets, rounded, block.inside)


@triton.jit
def load_addend(
    matrix: tl.tensor, block: Block, wanted: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Load, as fp32, a block that is combined with a product. It is 0 unless `wanted`."""
    values = load(matrix, Block(block.corner, block.offsets, tl.where(wanted, block.inside, False)))
    if TRANSPOSED:
        # This changes no value, and works only if `wanted` is not a constant. Without it Triton
        # orders the block in shared memory by rows, as the product is, and can then copy it
        # neither asynchronously nor in pieces of 16 bytes.
        values = tl.where(wanted, values, 0.0)
    return values.to(tl.float32)


@triton.jit
def basis_block(
    basis: Basis, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Parts:
    """Load the block of the packed basis whose first entry is at `row` and `column`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    within, inside = tl.arange(0, ROWS)[:, None] * basis.stride + columns, columns < basis.stride
    corner = row.to(tl.int64) * basis.stride + column
    high = tl.load(basis.high + corner + within, inside, other=0.0)
    return Parts(high, tl.load(basis.low + corner + within, inside, other=0.0))


@triton.jit
def sum_coefficients(
    data: tl.tensor,
    panel: Panel,
    basis: Basis,
    first_direction: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    BLOCK_K: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """Sweep forward over these blocks, and return their part of G M."""
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    total = empty_sum(panel.offsets.shape[0], BLOCK_K)
    for block in range(first_block, end_block):
        start = tl.cast(block * BLOCK_D, tl.int32)
        g = load(data, block_at(panel, start))
        m = basis_block(basis, start, first_direction, BLOCK_D, BLOCK_K)
        total = accumulate(total, g, m, EXACT)
    return value_of(total, basis.unit, data.dtype.element_ty)


@triton.jit
def anchors_of(
    layer: tl.tensor, panel: Panel, first: tl.tensor, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Return the addresses and the mask of the panel's anchors, from direction `first` on."""
    rank = tl.load(layer + RANK).to(tl.int32)
    anchors = load_pointer(layer + _ANCHORS, tl.float32, False) + panel.first * rank
    directions = first + tl.arange(0, BLOCK_K)[None, :]
    within = tl.arange(0, panel.offsets.shape[0])[:, None] * rank + directions
    return anchors + within, panel.present & (directions < rank)


@triton.jit
def signed_gain(layer: tl.tensor, mode: tl.tensor) -> tl.tensor:
    """Return the factor with which the second product is added."""
    return tl.load(layer + GAIN).to(tl.float32) * tl.where(mode == KEEP, 1.0, -1.0)


@triton.jit
def add_product(
    data: tl.tensor,
    panel: Panel,
    basis: Basis,
    first_block: tl.tensor,
    end_block: tl.tensor,
    coefficients: tl.tensor,
    gain: tl.tensor,
    kept: tl.tensor,
    TRANSPOSED: tl.constexpr,
    FORWARD: tl.constexpr,
    EXACT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Sweep over these blocks, and add gain · coefficients · Mᵀ.

    A sweep finds L2 warm if it runs against the one before. Unless the old values are `kept`, they
    are not read, and the product replaces them.
    """
    DTYPE: tl.constexpr = data.dtype.element_ty
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    BLOCK_K: tl.constexpr = coefficients.shape[1]
    operand, scale = narrow(coefficients, DTYPE)
    scale *= gain * basis.unit
    zeros = tl.full(panel.offsets.shape, 0.0, tl.float32)
    # Unless a loop names its stages, Triton pipelines only the loads that feed a product.
    for turn in tl.range(0, end_block - first_block, num_stages=STAGES):
        start = tl.cast(first_block + turn if FORWARD else end_block - 1 - turn, tl.int32) * BLOCK_D
        old = load_addend(data, block_at(panel, start), kept, TRANSPOSED)
        m = transposed(basis_block(basis, start, 0, BLOCK_D, BLOCK_K))
        new = old + multiply(operand, m, zeros, EXACT) * scale
        store(data, block_at(panel, start), new)
