"""`update_basis` and `BasisBuilder`."""

import warnings
from dataclasses import dataclass

from torch import Tensor

from gpm_fast._bases.growth import Growth, Outcome
from gpm_fast._bases.settings import DEFAULT_MEMORY_BUDGET, DEFAULT_THRESHOLD, Settings
from gpm_fast._projection.checks import check_dense
from gpm_fast._warnings import CoverageWarning

_FIRST_DIRECTIONS = 256  # of a sketch that may be widened


@dataclass(frozen=True, eq=False)
class BasisResult:
    basis: Tensor
    captured: float  # the share of the samples' energy in the basis's span, or a bound below it
    samples: int
    method: str  # the one that "auto" took


class BasisBuilder:
    """`update_basis` for samples that come in batches. Its memory does not grow with them."""

    def __init__(
        self,
        d: int,
        basis: Tensor | None = None,
        *,
        threshold: float = DEFAULT_THRESHOLD,
        max_rank: int | None = None,
        method: str = "auto",
        normalize: bool = False,
        backend: str | None = None,
        memory_budget: float = DEFAULT_MEMORY_BUDGET,
    ) -> None:
        settings = Settings(threshold, max_rank, method, normalize, backend, memory_budget)
        self._growth = Growth("BasisBuilder", d, basis, settings)

    def add(self, samples: Tensor, mask: Tensor | None = None) -> None:
        """`samples` is (..., d), and `mask` (...) is true for those that count."""
        self._growth.add(samples, mask)

    def finish(self) -> BasisResult:
        """The basis for all samples so far. More may be added afterwards."""
        outcome = self._growth.finish()
        _warn_if_short(outcome)
        return BasisResult(outcome.basis, outcome.captured, outcome.samples, outcome.method)


def update_basis(
    samples: Tensor,
    basis: Tensor | None = None,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    max_rank: int | None = None,
    method: str = "auto",
    normalize: bool = False,
    backend: str | None = None,
    memory_budget: float = DEFAULT_MEMORY_BUDGET,
) -> Tensor:
    """`basis`, followed by the fewest directions that bring it to `threshold` of the energy.

    `samples` is (..., d), one sample in each row. `max_rank` caps the result's width, and
    `normalize` gives each sample the same weight.
    """
    check_dense("update_basis", samples, "samples")
    if samples.ndim == 0:
        raise ValueError("update_basis: samples is a single number; expected shape (..., d)")
    settings = Settings(threshold, max_rank, method, normalize, backend, memory_budget).checked()
    width = samples.shape[-1]
    if method == "auto" and 8 * samples.numel() <= memory_budget:
        settings = settings._replace(method="exact")  # few samples need no d × d matrix
    directions = _FIRST_DIRECTIONS if method == "randomized" else None
    while True:
        growth = Growth("update_basis", width, basis, settings, directions)
        growth.add_all(samples)
        outcome = growth.finish()
        if not (directions and outcome.stopped_by) or directions >= growth.free:
            _warn_if_short(outcome)
            return outcome.basis
        directions *= 2


def _warn_if_short(outcome: Outcome) -> None:
    if outcome.samples == 0:
        warnings.warn("no samples were given, so nothing is added", CoverageWarning, stacklevel=3)
    elif outcome.stopped_by:
        message = (
            f"{outcome.stopped_by} stopped the basis short of the threshold, at "
            f"{outcome.basis.shape[1]} columns and {outcome.captured:.2%} of the energy; "
            "a higher max_rank would protect more"
        )
        warnings.warn(message, CoverageWarning, stacklevel=3)
