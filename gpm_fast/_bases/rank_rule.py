"""Decides how many directions a basis takes. Every method ends here."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

_NOISE_FLOOR = 1e-12  # of the samples' largest energy; directions below it are rounding
_UNRESOLVED_NOISE = 1e-9  # of the total; a difference of sums is no more exact than this


class Spectrum(NamedTuple):
    """The directions to choose from, in fp64: the residual's, or all if the basis is rebalanced."""

    energies: Tensor  # in descending order; a streaming method's are lower bounds
    directions: Callable[[int], Tensor]  # the leading ones, plus any part of a fixed basis
    total: float  # the energy of the samples themselves
    largest: Callable[[], float]  # the energy of their strongest direction; may be costly
    unresolved: float = 0.0  # what is neither in `energies` nor in a fixed basis
    inside: Tensor | None = None  # the samples' energy in each column of a fixed basis


def directions_needed(spectrum: Spectrum, threshold: float) -> int:
    """Return the fewest that reach `threshold` of the energy, or at 1 the numerical rank."""
    energies, count = spectrum.energies, len(spectrum.energies)
    if threshold < 1:
        left_out = energies.flip(0).cumsum(0).flip(0)  # with 0, 1, 2, ... directions taken
        count = int((left_out + spectrum.unresolved > _allowance(spectrum, threshold)).sum())
    if count and energies[count - 1] <= _NOISE_FLOOR * spectrum.total:
        count = min(count, int((energies > _NOISE_FLOOR * spectrum.largest()).sum()))
    return count


def is_within_reach(spectrum: Spectrum, threshold: float) -> bool:
    noise = _UNRESOLVED_NOISE * spectrum.total
    return spectrum.unresolved <= max(noise, _allowance(spectrum, threshold))


def captured_share(spectrum: Spectrum, count: int) -> float:
    left_out = spectrum.energies[count:].sum().item() + spectrum.unresolved
    return max(0.0, 1 - left_out / spectrum.total)


def _allowance(spectrum: Spectrum, threshold: float) -> float:
    tie = min(1e-6, (1 - threshold) / 100)  # rounding must not decide an exact tie
    return (1 - threshold + tie) * spectrum.total
