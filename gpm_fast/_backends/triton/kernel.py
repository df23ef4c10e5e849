"""The fused kernel: one launch serves every layer in a table.

A program takes BLOCK_M vectors of one layer. It sweeps along d to sum their coefficients G M, then
sweeps back, over what is still in L2, to update G. The coefficients stay in registers; with TILED
they are made BLOCK_K at a time and wait in the program's own part of `scratch`. The packed basis
is padded with zeros to whole blocks, so only G needs masks.

Where that gives too few programs, each takes only a slice of d, and the two sweeps are two
launches (see `Phase`) that meet in `parts`.
"""

import triton
import triton.language as tl

from gpm_fast._backends.interface import Mode
from gpm_fast._backends.triton.config import WIDTH_UNIT, Config
from gpm_fast._backends.triton.table import WORD_MARK, Column, Phase

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_KEEP = tl.constexpr(Mode.KEEP.value)
_RESTORE = tl.constexpr(Mode.RESTORE.value)
_ANCHOR = tl.constexpr(Mode.ANCHOR.value)
_WHOLE = tl.constexpr(Phase.WHOLE.value)
_SUM = tl.constexpr(Phase.SUM.value)
_UPDATE = tl.constexpr(Phase.UPDATE.value)
_WIDTH_UNIT = tl.constexpr(WIDTH_UNIT)
_WORD_MARK = tl.constexpr(WORD_MARK)
_COLUMNS = tl.constexpr(len(Column))
_FIRST_TILE = tl.constexpr(Column.FIRST_TILE.value)
_POSITION = tl.constexpr(Column.POSITION.value)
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
def add_compensated(total: tl.tensor, lost: tl.tensor, term: tl.tensor) -> tuple[tl.tensor, ...]:
    """Tensor cores truncate as they add, so blocks are summed outside them, by Kahan's method."""
    term -= lost
    grown = total + term
    return grown, (grown - total) - term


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
    begin: tl.tensor,
    end: tl.tensor,
    width: tl.tensor,
    basis: tl.tensor,
    padded_rank: tl.tensor,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((vectors.shape[0], BLOCK_K), tl.float32)
    lost = tl.zeros_like(total)
    for start in range(begin, end, BLOCK_D):
        along = tl.multiple_of(start, BLOCK_D) + tl.arange(0, BLOCK_D)
        inside = present[:, None] & (along < width)[None, :]
        g = tl.load(vectors[:, None] + along.to(tl.int64)[None, :] * step, inside, other=0.0)
        m = tl.load(basis + along.to(tl.int64)[:, None] * padded_rank + tl.arange(0, BLOCK_K))
        if g.dtype == tl.float32:
            total, lost = add_compensated(total, lost, _dot(g, m))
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


@triton.jit(do_not_specialize=["layers", "tiles", "slice_units"])
def project_kernel(
    table: tl.tensor,
    addresses: tl.tensor,
    scratch: tl.tensor,
    parts: tl.tensor,
    layers: tl.int32,
    tiles: tl.int32,
    slice_units: tl.int32,
    DTYPE: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TILED: tl.constexpr,
    PHASE: tl.constexpr,
) -> None:
    PER_16_BYTES: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    directions = tl.arange(0, BLOCK_K)
    # Both buffers hold, for each block of k, one BLOCK_M × BLOCK_K block for each program.
    in_block = tl.arange(0, BLOCK_M)[:, None] * BLOCK_K + directions
    per_direction = tl.num_programs(0).to(tl.int64) * BLOCK_M
    parked = scratch + tl.program_id(0).to(tl.int64) * (BLOCK_M * BLOCK_K)

    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        layer = _find_layer(table, layers, tile)
        data = tl.load(addresses + tl.load(layer + _POSITION)).to(tl.pointer_type(DTYPE))
        count = tl.load(layer + _COUNT)
        width = tl.load(layer + _WIDTH).to(tl.int32)
        stride = tl.load(layer + _STRIDE)
        basis = tl.multiple_of(tl.load(layer + _BASIS).to(tl.pointer_type(DTYPE)), 16)
        rank = tl.load(layer + _RANK).to(tl.int32)
        mode = tl.load(layer + _MODE)
        anchors = tl.load(layer + _ANCHORS).to(tl.pointer_type(tl.float32))
        padded_rank = tl.cdiv(rank, BLOCK_K) * BLOCK_K if TILED else BLOCK_K
        if ALIGNED:  # the launcher has proved each of these
            data = tl.multiple_of(data, 16)
            stride = tl.multiple_of(stride, PER_16_BYTES)
            if TRANSPOSED:
                count = tl.multiple_of(count, PER_16_BYTES)
            else:
                width = tl.multiple_of(width, PER_16_BYTES)

        panel = tile - tl.load(layer + _FIRST_TILE)
        begin, end = 0, width
        if PHASE != _WHOLE:
            slices = tl.cdiv(width, slice_units * _WIDTH_UNIT)
            own_slice = (panel % slices).to(tl.int32)
            panel //= slices
            begin = own_slice * slice_units * _WIDTH_UNIT
            end = tl.minimum(begin + slice_units * _WIDTH_UNIT, width)
        index = panel * BLOCK_M + tl.arange(0, BLOCK_M)
        present = index < count
        vectors = data + index if TRANSPOSED else data + index * stride
        step = stride if TRANSPOSED else 1

        coefficients = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
        for first in range(0, padded_rank, BLOCK_K):
            block_of_parts = parts + first * per_direction
            if PHASE == _UPDATE:
                coefficients = tl.zeros((BLOCK_M, BLOCK_K), tl.float32)
                for other in range(tile - own_slice, tile - own_slice + slices):
                    coefficients += tl.load(block_of_parts + other * (BLOCK_M * BLOCK_K) + in_block)
            else:
                coefficients = _coefficients(
                    vectors, present, step, begin, end, width, basis + first, padded_rank,
                    BLOCK_D, BLOCK_K,
                )  # fmt: skip
            if PHASE == _SUM:
                tl.store(block_of_parts + tile * (BLOCK_M * BLOCK_K) + in_block, coefficients)
            else:
                anchor = anchors + index[:, None] * rank + first + directions
                real = present[:, None] & (first + directions < rank)
                if mode == _RESTORE:
                    coefficients -= tl.load(anchor, real, other=0.0)
                elif mode == _ANCHOR and begin == 0:
                    tl.store(anchor, coefficients, real)
                if TILED:
                    tl.store(parked + first * per_direction + in_block, coefficients)
        tl.debug_barrier()  # other threads read these coefficients, and overwrite G

        if PHASE != _SUM and mode != _ANCHOR:
            gain = tl.load(layer + _GAIN).to(tl.float32) * tl.where(mode == _KEEP, 1.0, -1.0)
            kept = index < count * (mode != _KEEP).to(tl.int64)
            narrow, scale = _narrow(coefficients, DTYPE)
            last = tl.cdiv(end, BLOCK_D) - 1
            for block in range(tl.cdiv(end - begin, BLOCK_D)):
                along = (last - block) * BLOCK_D + tl.arange(0, BLOCK_D)
                transposed_basis = basis + along.to(tl.int64) * padded_rank + directions[:, None]
                if TILED:
                    product = tl.zeros((BLOCK_M, BLOCK_D), tl.float32)
                    for first in range(0, padded_rank, BLOCK_K):
                        part = tl.load(parked + first * per_direction + in_block)
                        part, part_scale = _narrow(part, DTYPE)
                        product += _dot(part, tl.load(transposed_basis + first)) * part_scale
                else:
                    product = _dot(narrow, tl.load(transposed_basis)) * scale
                where = vectors[:, None] + along.to(tl.int64)[None, :] * step
                inside = (along < width)[None, :]
                old = tl.load(where, kept[:, None] & inside, other=0.0).to(tl.float32)
                tl.store(where, _round_to(old + product * gain, DTYPE), present[:, None] & inside)
        tl.debug_barrier()  # the next tile reuses the scratch


@triton.jit(do_not_specialize=["first"])
def write_kernel(out: tl.tensor, first: tl.int32, words: tl.tuple) -> None:
    for i in tl.static_range(len(words)):
        tl.store(out + first + i, (words[i] - _WORD_MARK) >> 1)


def constants(config: Config, phase: Phase) -> dict[str, object]:
    """The kernel's compile-time arguments."""
    return {
        "DTYPE": getattr(tl, str(config.dtype).removeprefix("torch.")),
        "TRANSPOSED": config.transposed,
        "ALIGNED": config.aligned,
        "BLOCK_M": config.tiling.block_m,
        "BLOCK_D": config.tiling.block_d,
        "BLOCK_K": config.block_k,
        "TILED": config.tiled,
        "PHASE": phase.value,
    }


def options(config: Config) -> dict[str, object]:
    """The compiler's options."""
    return {
        "num_warps": config.tiling.num_warps,
        "num_stages": config.tiling.num_stages,
        "maxnreg": 255,  # or ptxas spills a few values to fit one more block on a processor
        "enable_fp_fusion": True,  # Triton's default differs by version
    }
