"""Device functions for rounding, and for products on tensor cores.

An fp32 operand becomes two fp16 parts, which have as many bits as TF32's, in half the bytes and at
twice the rate. fp16 lacks the range, so a power of two first brings each row to a peak near 2¹³.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_PEAK_EXPONENT = tl.constexpr(127 + 13)
_LEAST_EXPONENT = tl.constexpr(32)  # so that the scales of a row of zeros stay in range


class Parts(NamedTuple):
    """An operand. The compiler drops a low part that no product takes."""

    high: tl.tensor
    low: tl.tensor


class Sum(NamedTuple):
    total: tl.tensor
    carry: tl.tensor  # what the rounding of the total left out
    exponent: tl.tensor  # of each row's peak, by which both are scaled


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round fp32 values to the nearest of `DTYPE`."""
    if INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter would truncate
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, bits + 0x7FFF + ((bits >> 16) & 1), bits)
        return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(DTYPE)


@triton.jit
def halve(x: tl.tensor, HALF: tl.constexpr) -> Parts:
    """Return fp32 values rounded to `HALF`, and what that loses, rounded likewise."""
    high = round_to(x, HALF)
    return Parts(high, round_to(x - high.to(tl.float32), HALF))


@triton.jit
def cut(x: tl.tensor, HALF: tl.constexpr) -> Parts:
    """Do as `halve` where both parts are used. Truncating saves a slow conversion."""
    mask: tl.constexpr = -0x10000 if tl.bfloat16 == HALF else -0x2000
    high = (x.to(tl.int32, bitcast=True) & mask).to(tl.float32, bitcast=True)
    return Parts(round_to(high, HALF), round_to(x - high, HALF))


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Return 1 / x to one ulp. A division takes six more instructions, for subnormal numbers."""
    if INTERPRETED:
        return 1 / x
    else:
        return tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1
        )


@triton.jit
def transposed(x: Parts) -> Parts:
    return Parts(tl.trans(x.high), tl.trans(x.low))


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Return `start` + a b in fp32, for operands of 16 bits."""
    if INTERPRETED:  # the interpreter cannot multiply bf16
        return tl.dot(a.to(tl.float32), b.to(tl.float32), start)
    else:
        return tl.dot(a, b, start)


@triton.jit
def multiply(a: Parts, b: Parts, start: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """Return `start` + a b. Only an `EXACT` product takes in the low parts."""
    if EXACT:
        start = dot(a.high, b.low, dot(a.low, b.high, start))
    return dot(a.high, b.high, start)


@triton.jit
def _peak_exponents(x: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Return the biased exponent of each row's largest value."""
    peak = tl.max(tl.abs(x), axis=1, keep_dims=True)
    return tl.maximum((peak.to(tl.int32, bitcast=True) >> 23) & 0xFF, least)


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return (tl.maximum(exponent + 127, 0) << 23).to(tl.float32, bitcast=True)


@triton.jit
def narrow(coefficients: tl.tensor, DTYPE: tl.constexpr) -> tuple[Parts, tl.tensor]:
    """Return the coefficients as an operand, and the factor by which their product is scaled."""
    if tl.bfloat16 == DTYPE:
        return halve(coefficients, DTYPE), 1.0
    else:
        exponent = _peak_exponents(coefficients, _LEAST_EXPONENT) - _PEAK_EXPONENT
        return halve(coefficients * _power_of_two(-exponent), tl.float16), _power_of_two(exponent)


@triton.jit
def empty_sum(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> Sum:
    zeros = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    return Sum(zeros, zeros, tl.full((ROWS, 1), _LEAST_EXPONENT, tl.int32))


@triton.jit
def accumulate(own: Sum, a: tl.tensor, b: Parts, EXACT: tl.constexpr) -> Sum:
    """Add a b to a long sum. The scale of an fp32 row follows its largest value so far.

    Tensor cores truncate as they add, so `EXACT` blocks are summed outside them, by Kahan's
    method. The next product starts from the carry, so the two share their registers.
    """
    if a.dtype == tl.float32:
        exponent = _peak_exponents(a, own.exponent)
        a *= _power_of_two(_PEAK_EXPONENT - exponent)
        shrink = _power_of_two(own.exponent - exponent)
        total = own.total * shrink
        if EXACT:
            term = multiply(cut(a, tl.float16), b, own.carry * shrink, True)
            taken = (total + term) - total  # Adding this, the total can stay in its registers.
            return Sum(total + taken, term - taken, exponent)
        else:
            return Sum(dot(a.to(tl.float16), b.high, total), own.carry, exponent)
    else:
        return Sum(dot(a, b.high, own.total), own.carry, own.exponent)


@triton.jit
def value_of(own: Sum, unit: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the sum of products with rows of `DTYPE`, and with a basis in this `unit`."""
    if tl.float32 == DTYPE:
        return own.total * unit * _power_of_two(own.exponent - _PEAK_EXPONENT)
    else:
        return own.total


@triton.jit
def mix_bits(x: tl.tensor) -> tl.tensor:
    """Return MurmurHash3's finaliser of uint32 values, which is the reference's generator."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def round_stochastically(x: tl.tensor, noise: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return, in fp32, what `reference.round_stochastically` gives for the low 16 bits of noise."""
    if tl.float16 == DTYPE:
        # Subnormals are lifted among the smallest normal numbers, which are spaced alike.
        lift = tl.where(tl.abs(x) < 2.0**-14, tl.where(x < 0, -(2.0**-14), 2.0**-14), 0.0)
        bits = (x + lift).to(tl.uint32, bitcast=True) + ((noise >> 3) & 0x1FFF)
        rounded = (bits & 0xFFFFE000).to(tl.float32, bitcast=True) - lift
    else:
        bits = x.to(tl.uint32, bitcast=True) + (noise & 0xFFFF)
        rounded = (bits & 0xFFFF0000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, x)
