"""The Gaussian mechanism: its parameters, the size of its noise, and the noise itself."""

import math
import os
from functools import lru_cache
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

_LEAST_EPSILON, _MOST_EPSILON = 1e-6, 1e15
_WEAK_EPSILON, _WEAK_DELTA = 50.0, 0.01
_STRIP_ROWS = 256


class Privacy(NamedTuple):
    """The (ε, δ) of one recording's differential privacy."""

    epsilon: float
    delta: float

    @classmethod
    def of(cls, epsilon: object, delta: object) -> "Privacy | None":
        """Return the checked pair, or None if neither is given."""
        return None if epsilon is None and delta is None else cls.checked(epsilon, delta)

    @classmethod
    def checked(cls, epsilon: object, delta: object) -> "Privacy":
        if epsilon is None or delta is None:
            raise ValueError(
                f"{'delta' if delta is None else 'epsilon'} is missing; a private recording needs "
                "both, such as epsilon=3.0, delta=1e-6, with delta well below 1 / examples"
            )
        own = cls(_number("epsilon", epsilon), _number("delta", delta))
        if not _LEAST_EPSILON <= own.epsilon <= _MOST_EPSILON:
            raise ValueError(
                f"epsilon is {epsilon}; expected a number from {_LEAST_EPSILON:g} to "
                f"{_MOST_EPSILON:g}, or neither epsilon nor delta to record without noise"
            )
        if not 0 < own.delta < 1:
            raise ValueError(f"delta is {delta}; expected a probability above 0 and below 1")
        return own

    @property
    def is_weak(self) -> bool:
        """Whether the promise is so loose that the data may as well have had no noise."""
        return self.epsilon > _WEAK_EPSILON or self.delta > _WEAK_DELTA


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


@lru_cache(maxsize=16)
def noise_multiplier(privacy: Privacy) -> float:
    """Return the least deviation of the noise for a sensitivity of 1 (Balle and Wang, 2018)."""
    too_little, enough = 0.0, min(1.0, privacy.epsilon**-0.5)
    while not _suffices(enough, privacy):
        too_little, enough = enough, 2 * enough
    while enough - too_little > 1e-9 * enough:
        middle = (too_little + enough) / 2
        too_little, enough = (
            (too_little, middle) if _suffices(middle, privacy) else (middle, enough)
        )
    return enough


def _suffices(z: float, privacy: Privacy) -> bool:
    """Return whether Φ(1/2z − εz) − exp(ε) Φ(−1/2z − εz) ≤ δ, in logarithms, as exp(ε) is huge."""
    epsilon, delta = privacy
    points = [sign / (2 * z) - epsilon * z for sign in (1, -1)]
    logs = torch.special.log_ndtr(torch.tensor(points, dtype=torch.float64, device="cpu"))
    first, second = map(float, logs)
    # The two terms nearly cancel, so their rounding is counted against us.
    gap = max(0.0, first - second - epsilon) + 1e-15 * (epsilon - first - second)
    return first + math.log(-math.expm1(-gap)) <= math.log(delta)


def standard_normal(*shape: int) -> Tensor:
    """Return normal numbers in fp64 from the system's entropy.

    torch's generator would not do: users seed it, and its seeds are few enough to try them all.
    """
    bits = torch.frombuffer(bytearray(os.urandom(8 * math.prod(shape))), dtype=torch.int64)
    uniform = (bits & (2**52 - 1)).double().add_(0.5).mul_(2.0**-52)
    normal: Tensor = torch.special.ndtri(uniform)
    return normal.view(shape)


def with_noise(lower: Tensor, sigma: float) -> Tensor:
    """Return the symmetric matrix that has this lower triangle, plus σ (N + Nᵀ) / 2."""
    noisy = lower.clone()
    for first in range(0, len(noisy), _STRIP_ROWS):
        strip = noisy[first : first + _STRIP_ROWS, : first + _STRIP_ROWS]
        noise = standard_normal(*strip.shape)
        noise.diagonal(first).mul_(2**0.5)
        strip.add_(noise.to(strip.device), alpha=sigma / 2**0.5)
    return noisy.tril_().add_(noisy.tril(-1).T)
