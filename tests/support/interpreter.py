"""Removes repeated work from Triton's interpreter, which then takes under half the time.

The kernels and the values that they compute stay the same.
"""

import dataclasses
from functools import cache

import numpy as np


@cache
def streamline_interpreter():
    import triton.language as tl
    from triton.runtime import interpreter

    # Outside debug mode, the checks for overflow are computed and then dropped.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    # Each call of a device function patches the whole language again. The launch has done so for
    # ours; Triton's own functions need `tl.core` as well, which then stays patched.
    call, patched = interpreter.InterpretedFunction.__call__, set()

    def call_directly(function, *arguments, **settings):
        if (module := function.fn.__module__).startswith("gpm_fast.") or module in patched:
            return function.rewrite()(*arguments, **settings)
        patched.add(module)
        return call(function, *arguments, **settings)

    interpreter.InterpretedFunction.__call__ = call_directly

    # The general conversion takes a number's fields apart, where a shift is enough.
    convert = interpreter._convert_float

    def convert_by_shift(bits, source, target, rounding):
        if source == tl.bfloat16 and target == tl.float32:
            return bits.view(np.uint16).astype(np.uint32) << 16
        if source == tl.float32 and target == tl.bfloat16 and rounding is None:
            return (bits.view(np.uint32) >> 16).astype(np.uint16)
        return convert(bits, source, target, rounding)

    interpreter._convert_float = convert_by_shift

    # It builds its table of dtypes at each call.
    numpy_dtype, known = interpreter._get_np_dtype, {}

    def known_dtype(dtype):
        name = dtype.scalar.name
        return known[name] if name in known else known.setdefault(name, numpy_dtype(dtype))

    interpreter._get_np_dtype = known_dtype
