"""Device functions for rounding, and for products on tensor cores."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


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
def _round_to_tf32(x: tl.tensor) -> tl.tensor:
    """Round to the nearest TF32 value, where tensor cores would truncate. A NaN may be lost."""
    return ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def _three_products(a: tl.tensor, b: tl.tensor, start: tl.tensor) -> tl.tensor:
    """Return `start` + a b at fp32 accuracy. The low parts keep any NaN."""
    a_high, b_high = _round_to_tf32(a), _round_to_tf32(b)
    start = tl.dot(a - a_high, b_high, start, input_precision="tf32")
    start = tl.dot(a_high, b - b_high, start, input_precision="tf32")
    return tl.dot(a_high, b_high, start, input_precision="tf32")


@triton.jit
def _even_and_odd_columns(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return even, odd


@triton.jit
def multiply(a: tl.tensor, b: tl.tensor, start: tl.tensor, TF32: tl.constexpr) -> tl.tensor:
    """Return `start` + a b in fp32. fp32 operands take three TF32 products, or one with `TF32`."""
    if a.dtype == tl.float32 and TF32:
        a = tl.where(a == a, _round_to_tf32(a), a)
        return tl.dot(a, _round_to_tf32(b), start, input_precision="tf32")
    elif a.dtype == tl.float32 and a.shape[1] > 64:  # both parts of all of `a` would spill
        a_even, a_odd = _even_and_odd_columns(a)
        b_even, b_odd = _even_and_odd_columns(tl.trans(b))
        start = _three_products(a_even, tl.trans(b_even), start)
        return _three_products(a_odd, tl.trans(b_odd), start)
    elif a.dtype == tl.float32:
        return _three_products(a, b, start)
    elif INTERPRETED:  # the interpreter cannot multiply bf16
        return tl.dot(a.to(tl.float32), b.to(tl.float32), start)
    else:
        return tl.dot(a, b, start)


@triton.jit
def interleave(x: tl.tensor) -> tl.tensor:
    """Reorder each eight fp32 columns from 0, 1, 2, ... to 0, 2, 4, 6, 1, 3, 5, 7.

    A thread holds neighbouring columns of a product, but columns four apart of a TF32 operand.
    Unless both operands are reordered so, Triton shuffles the coefficients in each turn of a sweep.
    """
    if x.dtype == tl.float32:
        pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 8, 4, 2))
        return tl.reshape(tl.permute(pairs, (0, 1, 3, 2)), x.shape)
    else:
        return x


@triton.jit
def accumulate(
    total: tl.tensor, carry: tl.tensor, a: tl.tensor, b: tl.tensor, TF32: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Add a b to a long sum, and return the sum and what its rounding left out.

    Tensor cores truncate as they add, so at fp32 accuracy the blocks are summed outside them, by
    Kahan's method. The next product starts from the carry, so the two share their registers.
    """
    if a.dtype == tl.float32 and not TF32:
        term = multiply(a, b, carry, TF32)
        grown = total + term
        return grown, term - (grown - total)
    else:
        return multiply(a, b, total, TF32), carry


@triton.jit
def narrow(coefficients: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the coefficients in `DTYPE`, and the factor by which their product must be scaled.

    fp16 lacks the range, so there each row is brought to a peak near 2¹³ by a power of two.
    """
    if tl.float16 == DTYPE:
        peak = tl.max(tl.abs(coefficients), axis=1, keep_dims=True)
        exponent = tl.maximum((peak.to(tl.int32, bitcast=True) >> 23) & 0xFF, 32)
        down = ((267 - exponent) << 23).to(tl.float32, bitcast=True)
        up = ((exponent - 13) << 23).to(tl.float32, bitcast=True)
        return (coefficients * down).to(DTYPE), up
    else:
        return round_to(coefficients, DTYPE), 1.0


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
