"""How much relative drift in W M is allowed: about three times what rounding explains."""

import torch
from torch import Tensor

FULL_TOLERANCE = 1e-4
HALF_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3}
# These are for steps at each of torch's precisions for fp32 products.
PRODUCT_TOLERANCES = {"highest": FULL_TOLERANCE, "high": 2e-3, "medium": 4e-3}
_ENOUGH_NUMBERS = 64


def tolerance(dtype: torch.dtype) -> float:
    """Return the drift that is allowed for weights of a dtype."""
    return HALF_TOLERANCES.get(dtype, FULL_TOLERANCE)


def unrestored_bound(dtype: torch.dtype, precision: str) -> float:
    """Return the drift that steps may leave between two restores."""
    if dtype in HALF_TOLERANCES:
        return HALF_TOLERANCES[dtype] / 2
    return FULL_TOLERANCE / 10 if precision == "highest" else PRODUCT_TOLERANCES[precision] / 2


def product_leak(eps: float) -> float:
    """Return the share of a gradient's norm that a projection leaves in the basis.

    `eps` is that of the products' operands. Sums in fp32 add their own share.
    """
    return 0.35 * eps + 2.5 * min(eps, torch.finfo(torch.float32).eps)


def tolerance_of_values(values: Tensor) -> float:
    """Return the tolerance of the coarsest dtype that holds the values, as after a cast."""
    held_by = (dtype for dtype in HALF_TOLERANCES if bool((values.to(dtype) == values).all()))
    return tolerance(next(held_by, values.dtype))


def margin(numbers: int) -> float:
    """Return a factor for the tolerance, since the rounding of a few numbers varies by chance."""
    own, usual = (
        1 + 3 / max(1, min(n, _ENOUGH_NUMBERS)) ** 0.5 for n in (numbers, _ENOUGH_NUMBERS)
    )
    return float(own / usual)


def is_beyond_rounding(change: float, size: float, dtype: torch.dtype, numbers: int) -> bool:
    """Return whether an anchor of this norm, and so many numbers, has really changed."""
    return change > size * tolerance(dtype) * margin(numbers)
