"""The fused kernel: one launch serves every layer in a table.

A program takes BLOCK_M vectors of one layer. It sweeps along d to sum their coefficients G M, then
sweeps back, over what is still in L2, to update G. The coefficients stay in registers; with TILED
they are made BLOCK_K at a time and wait in the program's own slice of `scratch`. The packed basis is
padded with zeros to whole blocks, so only G needs masks.
"""

import triton
import triton.language as tl

from gpm_fast._backends.interface import Mode
from gpm_fast._backends.triton.config import WIDTH_BLOCK, Config
from gpm_fast._backends.triton.table import Column

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_KEEP = tl.constexpr(Mode.KEEP.value)
_RESTORE = tl.constexpr(Mode.RESTORE.value)
_ANCHOR = tl.constexpr(Mode.ANCHOR.value)
_COLUMNS = tl.constexpr(len(Column))
_FIRST_TILE = tl.constexpr(Column.FIRST_TILE.value)
_DATA = tl.constexpr(Column.DATA.value)
_COUNT = tl.constexpr(Column.COUNT.value)
_WIDTH = tl.constexpr(Column.WIDTH.value)
_STRIDE = tl.constexpr(Column.STRIDE.value)
_BASIS = tl.constexpr(Column.BASIS.value)
_RANK = tl.constexpr(Column.RANK.value)
_GAIN = tl.constexpr(Column.GAIN.value)
_MODE = tl.constexpr(Column.MODE.value)
_ANCHORS = tl.constexpr(Column.ANCHORS.value)


@triton.jit
def _round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), bits)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if a.dtype == tl.float32:
        return tl.dot(a, b, input_precision="tf32x3")
    elif INTERPRETED:  # the interpreter cannot multiply bf16
        return tl.dot(a.to(tl.float32), b.to(tl.float32))
    else:
        return tl.dot(a, b)


@triton.jit
def _find_layer(table: tl.tensor, layers: tl.tensor, tile: tl.tensor) -> tl.tensor:
    low = layers * 0
    high = layers
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(table + middle * _COLUMNS + _FIRST_TILE) <= tile
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return table + low * _COLUMNS


@triton.jit
def _coefficients(
    vectors: tl.tensor,
    present: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    basis: tl.tensor,
    padded_rank: tl.tensor,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((vectors.shape[0], BLOCK_K), tl.float32)
    lost = tl.zeros_like(total)
    for start in range(0, width, BLOCK_D):
        along = start + tl.arange(0, BLOCK_D)
        inside = present[:, None] & (along < width)[None, :]
        g = tl.load(vectors[:, None] + along.to(tl.int64)[None, :] * step, inside, other=0.0)
        m = tl.load(basis + along.to(tl.int64)[:, None] * padded_rank + tl.arange(0, BLOCK_K))
        if g.dtype == tl.float32:
            # Tensor cores truncate as they add, so blocks are summed outside them, with Kahan's
            # compensation.
            term = _dot(g, m) - lost
            grown = total + term
            lost = (grown - total) - term
            total = grown
        else:
            total += _dot(g, m)
    return total


@triton.jit
def _narrow(coefficients: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row scaled by a power of two to a peak near 2¹³, which fp16 holds; and that power."""
    peak = tl.max(tl.abs(coefficients), axis=1, keep_dims=True)
    exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23) & 0xFF, 32)
    down = ((267 - exponent) << 23).to(tl.float32, bitcast=True)
    up = ((exponent - 13) << 23).to(tl.float32, bitcast=True)
    return _round_to(coefficients * down, DTYPE), up


@triton.jit(do_not_specialize=["layers", "tiles"])
def project_kernel(
    table: tl.tensor,
    layers: tl.int32,
    tiles: tl.int32,
    scratch: tl.tensor,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILED: tl.constexpr,
) -> None:
    PER_16_BYTES: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    directions = tl.arange(0, BLOCK_K)
    # The programs' scratch tiles are interleaved, so that a program needs no slice size.
    parked = scratch + tl.program_id(0).to(tl.int64) * (BLOCK_M * BLOCK_K)
    parked += tl.arange(0, BLOCK_M)[:, None] * BLOCK_K + directions
    parked_step = tl.num_programs(0).to(tl.int64) * BLOCK_M

    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        layer = _find_layer(table, layers, tile)
        data = tl.load(layer + _DATA).to(tl.pointer_type(DTYPE))
        count = tl.load(layer + _COUNT)
        width = tl.load(layer + _WIDTH).to(tl.int32)
        stride = tl.load(layer + _STRIDE)
        basis = tl.multiple_of(tl.load(layer + _BASIS).to(tl.pointer_type(DTYPE)), 16)
        rank = tl.load(layer + _RANK).to(tl.int32)
        mode = tl.load(layer + _MODE)
        padded_rank = tl.cdiv(rank, BLOCK_K) * BLOCK_K if TILED else BLOCK_K
        if ALIGNED:  # the launcher has proved each of these
            data = tl.multiple_of(data, 16)
            stride = tl.multiple_of(stride, PER_16_BYTES)
            if TRANSPOSED:
                count = tl.multiple_of(count, PER_16_BYTES)
            else:
                width = tl.multiple_of(width, PER_16_BYTES)

        index = (tile - tl.load(layer + _FIRST_TILE)) * BLOCK_M + tl.arange(0, BLOCK_M)
        present = index < count
        vectors = data + index if TRANSPOSED else data + index * stride
        step = stride if TRANSPOSED else 1
        anchors = tl.load(layer + _ANCHORS).to(tl.pointer_type(tl.float32))

        coefficients = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for first in range(0, padded_rank, BLOCK_K):
            coefficients = _coefficients(
                vectors, present, step, width, basis + first, padded_rank, BLOCK_D, BLOCK_K
            )
            anchor = anchors + index[:, None] * rank + first + directions
            real = present[:, None] & (first + directions < rank)
            tl.store(anchor, coefficients, real & (mode == _ANCHOR))
            coefficients -= tl.load(anchor, real & (mode == _RESTORE), other=0.0)
            if TILED:
                tl.store(parked + first * parked_step, coefficients)
        tl.debug_barrier()  # other threads read these coefficients, and overwrite G

        if mode != _ANCHOR:
            gain = tl.load(layer + _GAIN).to(tl.float32) * tl.where(mode == _KEEP, 1.0, -1.0)
            narrow, scale = _narrow(coefficients, DTYPE)
            blocks = tl.cdiv(width, BLOCK_D)
            for block in range(blocks):
                along = (blocks - 1 - block) * BLOCK_D + tl.arange(0, BLOCK_D)
                transposed_basis = basis + along.to(tl.int64) * padded_rank + directions[:, None]
                if TILED:
                    product = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
                    for first in range(0, padded_rank, BLOCK_K):
                        part, part_scale = _narrow(tl.load(parked + first * parked_step), DTYPE)
                        product += _dot(part, tl.load(transposed_basis + first)) * part_scale
                else:
                    product = _dot(narrow, tl.load(transposed_basis)) * scale
                where = vectors[:, None] + along.to(tl.int64)[None, :] * step
                inside = present[:, None] & (along < width)[None, :]
                old = tl.load(where, inside & (mode != _KEEP), other=0.0).to(tl.float32)
                tl.store(where, _round_to(old + product * gain, DTYPE), inside)
        tl.debug_barrier()  # the next tile reuses the scratch


def constants(config: Config) -> dict[str, object]:
    """The kernel's compile-time arguments."""
    return {
        "DTYPE": getattr(tl, str(config.dtype).removeprefix("torch.")),
        "TRANSPOSED": config.transposed,
        "ALIGNED": config.aligned,
        "BLOCK_M": config.block_m,
        "BLOCK_D": WIDTH_BLOCK,
        "BLOCK_K": config.block_k,
        "TILED": config.tiled,
    }
