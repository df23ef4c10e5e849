"""Device functions that find a program's panel in the table, and sweep along it.

A panel is BLOCK_M vectors of one layer, and a sweep takes it in blocks of BLOCK_D along d. The
packed basis is padded with zeros to whole blocks, so only the panel has ragged edges. In fp32 its
transpose follows it in memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpm_fast._backends.interface import Mode
from gpm_fast._backends.triton.arithmetic import accumulate, interleave, multiply, narrow, round_to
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
_ANCHORS = tl.constexpr(Column.ANCHORS.value)
_COLUMNS = tl.constexpr(len(Column))
_WIDTH_UNIT = tl.constexpr(WIDTH_UNIT)


class Panel(NamedTuple):
    first: tl.tensor  # the number of its first vector
    offsets: tl.tensor  # of its first block's elements in the tensor: BLOCK_M × BLOCK_D, int64
    present: tl.tensor  # BLOCK_M × 1: whether the layer has each vector
    step: tl.tensor  # elements between neighbours along d
    width: tl.tensor


class Basis(NamedTuple):
    data: tl.tensor
    stride: tl.tensor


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
    data = load_pointer(layer + _BASIS, DTYPE, True)
    if STRIDE:
        return Basis(data, STRIDE)
    else:
        return Basis(data, tl.multiple_of(tl.load(layer + _PADDED_RANK).to(tl.int32), 16))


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
    vectors = first + tl.arange(0, BLOCK_M)[:, None]
    along = tl.arange(0, BLOCK_D)[None, :]
    if TRANSPOSED:
        return Panel(first, vectors + along * stride, vectors < count, stride, width)
    else:
        return Panel(first, vectors * stride + along, vectors < count, 1, width)


@triton.jit
def block_at(panel: Panel, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the offsets and the mask of the block that begins at `start` along d."""
    along = start + tl.arange(0, panel.offsets.shape[1])[None, :]
    return panel.offsets + start * panel.step, panel.present & (along < panel.width)


@triton.jit
def load_addend(
    addresses: tl.tensor, mask: tl.tensor, wanted: tl.tensor, TRANSPOSED: tl.constexpr
) -> tl.tensor:
    """Load, as fp32, a block that is combined with a product. It is 0 unless `wanted`."""
    values = tl.load(addresses, tl.where(wanted, mask, False), other=0.0)
    if TRANSPOSED:
        # This changes no value, and works only if `wanted` is not a constant. Without it Triton
        # orders the block in shared memory by rows, as the product is, and can then copy it
        # neither asynchronously nor in pieces of 16 bytes.
        values = tl.where(wanted, values, 0.0)
    return values.to(tl.float32)


@triton.jit
def basis_block(
    basis: Basis, row: tl.tensor, column: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """Load the block of the packed basis whose first entry is at `row` and `column`."""
    columns = tl.arange(0, COLUMNS)[None, :]
    within = tl.arange(0, ROWS)[:, None] * basis.stride + columns
    corner = basis.data + row.to(tl.int64) * basis.stride + column
    return tl.load(corner + within, columns < basis.stride, other=0.0)


@triton.jit
def summed_block(
    basis: Basis, panel: Panel, start: tl.tensor, first: tl.tensor, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load the block of the basis that meets the panel's block at `start`, for a sum along d."""
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    if basis.data.dtype.element_ty == tl.float32:
        # TF32 needs the summed axis contiguous, and transposing on chip has 16-way bank conflicts.
        length = ((panel.width - 1) // _WIDTH_UNIT + 1) * _WIDTH_UNIT
        directions = tl.arange(0, BLOCK_K)[:, None]
        corner = basis.data + length.to(tl.int64) * (basis.stride + first) + start
        within = directions * length + tl.arange(0, BLOCK_D)[None, :]
        return tl.trans(tl.load(corner + within, directions < basis.stride, other=0.0))
    else:
        return basis_block(basis, start, first, BLOCK_D, BLOCK_K)


@triton.jit
def sum_coefficients(
    data: tl.tensor,
    panel: Panel,
    basis: Basis,
    first_direction: tl.tensor,
    first_block: tl.tensor,
    end_block: tl.tensor,
    BLOCK_K: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tensor:
    """Sweep forward over these blocks, and return their part of G M."""
    BLOCK_D: tl.constexpr = panel.offsets.shape[1]
    total = tl.full((panel.offsets.shape[0], BLOCK_K), 0.0, tl.float32)
    carry = total
    for block in range(first_block, end_block):
        start = tl.cast(block * BLOCK_D, tl.int32)
        offsets, inside = block_at(panel, start)
        g = tl.load(data + offsets, inside, other=0.0)
        m = summed_block(basis, panel, start, first_direction, BLOCK_K)
        total, carry = accumulate(total, carry, g, m, TF32)
    return total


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
    TF32: tl.constexpr,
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
    operand = interleave(operand)
    zeros = tl.full(panel.offsets.shape, 0.0, tl.float32)
    # Unless a loop names its stages, Triton pipelines only the loads that feed a product.
    for turn in tl.range(0, end_block - first_block, num_stages=STAGES):
        start = tl.cast(first_block + turn if FORWARD else end_block - 1 - turn, tl.int32) * BLOCK_D
        offsets, inside = block_at(panel, start)
        old = load_addend(data + offsets, inside, kept, TRANSPOSED)
        m = interleave(basis_block(basis, start, 0, BLOCK_D, BLOCK_K))
        new = old + multiply(operand, tl.trans(m), zeros, TF32) * (scale * gain)
        tl.store(data + offsets, round_to(new, DTYPE), inside)
