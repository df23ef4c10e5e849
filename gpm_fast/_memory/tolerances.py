"""How much relative drift in W M is allowed: about three times what rounding explains."""

import torch

from gpm_fast._backends.precision import matmul_precision

FULL_TOLERANCE = 1e-4
HALF_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3}
_OF_PRODUCTS = {"highest": FULL_TOLERANCE, "high": 2e-3, "medium": 4e-3}
_ENOUGH_NUMBERS = 64


def tolerance(dtype: torch.dtype) -> float:
    """Return the drift that is allowed for weights of a dtype."""
    return HALF_TOLERANCES.get(dtype, FULL_TOLERANCE)


def product_tolerance() -> float:
    """Return the drift that is allowed for steps at torch's present precision for fp32 products."""
    return _OF_PRODUCTS[matmul_precision()]


def margin(numbers: int) -> float:
    """Return a factor for the tolerance, since the rounding of a few numbers varies by chance."""
    own, usual = (
        1 + 3 / max(1, min(n, _ENOUGH_NUMBERS)) ** 0.5 for n in (numbers, _ENOUGH_NUMBERS)
    )
    return float(own / usual)
