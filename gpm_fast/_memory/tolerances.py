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
