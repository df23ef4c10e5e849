"""The sums that bases are made from, in two launches: X P with the rows' energies, then Xᵀ (X P).

Without a probe P the first only measures, and the second makes the lower half of XᵀX. Rows are
masked, widened and scaled as they are loaded, so no fp32 copy of X exists. P comes transposed, as
TF32 needs the summed axis contiguous.
"""

import triton
import triton.language as tl

SIDE = 64
OPTIONS = {"num_warps": 4, "num_stages": 2, "maxnreg": 255, "enable_fp_fusion": True}

_SIDE = tl.constexpr(SIDE)
_DEPTH = tl.constexpr(16)


@triton.jit
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to the nearest TF32 value, where tensor cores would truncate. A NaN may be lost."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _accumulate(
    total: tl.tensor, carry: tl.tensor, a: tl.tensor, b: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Do as `arithmetic.accumulate` in TF32, whose range any two columns of samples fit."""
    a_high, b_high = _round_to_tf32(a), _round_to_tf32(b)
    term = tl.dot(a - a_high, b_high, carry, input_precision="tf32")
    term = tl.dot(a_high, b - b_high, term, input_precision="tf32")
    term = tl.dot(a_high, b_high, term, input_precision="tf32")
    grown = total + term
    return grown, term - (grown - total)


@triton.jit
def _tile(
    matrix: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    cols: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """Load a tile of scaled rows. A row whose scale is 0 is not read."""
    inside = (scale != 0)[:, None] & (cols < width)[None, :]
    values = tl.load(matrix + rows.to(tl.int64)[:, None] * stride + cols, inside, other=0.0)
    return values.to(tl.float32) * scale[:, None]


@triton.jit(do_not_specialize=["count"])
def gram_coefficients_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    energies: tl.tensor,
    probe: tl.tensor,
    coefficients: tl.tensor,
    stride: tl.int64,
    count: tl.int32,
    width: tl.int32,
    columns: tl.int32,
    GRAM: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * _SIDE + tl.arange(0, _SIDE)
    cols = tl.program_id(1) * _SIDE + tl.arange(0, _SIDE)
    scale = tl.load(factors + rows, rows < count, other=0.0)
    energy = tl.zeros((_SIDE,), tl.float64)
    total = tl.zeros((_SIDE, _SIDE), tl.float32)
    carry = total
    for start in range(0, width, _DEPTH):
        along = start + tl.arange(0, _DEPTH)
        left = _tile(x, stride, rows, scale, along, width)
        # Fused with the squares, the sum would round differently in threads that store it together.
        energy += tl.sum(tl.abs(left * left), axis=1).to(tl.float64)
        if not GRAM:
            right = _tile(probe, width, cols, tl.where(cols < columns, 1.0, 0.0), along, width)
            total, carry = _accumulate(total, carry, left, tl.trans(right))
    if tl.program_id(1) == 0:
        tl.store(energies + rows, energy.to(tl.float32), rows < count)
    if not GRAM:
        inside = (rows < count)[:, None] & (cols < columns)[None, :]
        tl.store(coefficients + rows.to(tl.int64)[:, None] * columns + cols, total, inside)


@triton.jit(do_not_specialize=["count", "normalize"])
def gram_sums_kernel(
    x: tl.tensor,
    factors: tl.tensor,
    energies: tl.tensor,
    coefficients: tl.tensor,
    sums: tl.tensor,
    gain: tl.tensor,
    stride: tl.int64,
    count: tl.int32,
    width: tl.int32,
    columns: tl.int32,
    normalize: tl.int32,
    GRAM: tl.constexpr,
) -> None:
    if tl.program_id(1) <= (tl.program_id(0) if GRAM else tl.num_programs(1)):
        lines = tl.program_id(0) * _SIDE + tl.arange(0, _SIDE)
        cols = tl.program_id(1) * _SIDE + tl.arange(0, _SIDE)
        total = tl.zeros((_SIDE, _SIDE), tl.float32)
        carry = total
        for start in range(0, count, _DEPTH):
            rows = start + tl.arange(0, _DEPTH)
            scale = tl.load(factors + rows, rows < count, other=0.0)
            energy = tl.load(energies + rows, rows < count, other=0.0)
            left = _tile(x, stride, rows, scale, lines, width)
            if GRAM:
                right = _tile(x, stride, rows, scale, cols, width)
            else:
                right = _tile(
                    coefficients, columns, rows, tl.where(scale != 0, 1.0, 0.0), cols, columns
                )
            weight = 1.0 / tl.where((normalize != 0) & (energy > 0), energy, 1.0)
            total, carry = _accumulate(total, carry, tl.trans(left), right * weight[:, None])
        where = sums + lines.to(tl.int64)[:, None] * columns + cols
        inside = (lines < width)[:, None] & (cols < columns)[None, :]
        tl.store(where, tl.load(where, inside) + total.to(tl.float64) * tl.load(gain), inside)
