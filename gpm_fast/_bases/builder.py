"""`update_basis` and `BasisBuilder`: bases from samples that the caller supplies."""

from dataclasses import dataclass

from torch import Tensor

from gpm_fast._bases.accumulator import Accumulator, Outcome
from gpm_fast._bases.settings import DEFAULT_MEMORY_BUDGET, DEFAULT_THRESHOLD, Settings
from gpm_fast._projection.checks import check_dense
from gpm_fast._warnings import CoverageWarning, warn

_FIRST_DIRECTIONS = 256  # The randomized method starts with this many, and doubles them.


@dataclass(frozen=True, eq=False)
class BasisResult:
    """What `BasisBuilder.finish` returns."""

    basis: Tensor
    captured: float  # The share of the samples' energy in the basis's span, or a lower bound.
    samples: int
    method: str  # The method that ran, which is never "auto".
    energies: Tensor  # A lower bound for each column, as shares of all weight; fp64, on the CPU.


class BasisBuilder:
    """Does `update_basis` for samples that come in batches, in a fixed amount of memory.

    With the old columns' `energies`, as shares of all earlier energy, it rebalances instead: the
    result is the leading directions of all tasks, where this one counts `weight` times as much as
    the earlier ones together.
    """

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
        energies: Tensor | None = None,
        weight: float = 1.0,
    ) -> None:
        settings = Settings(threshold, max_rank, method, normalize, backend, memory_budget)
        settings = settings._replace(weight=weight, rebalance=energies is not None)
        self._accumulator = Accumulator("BasisBuilder", d, basis, settings, energies)

    def add(self, samples: Tensor, mask: Tensor | None = None) -> None:
        """Take `samples` of shape (..., d). `mask` (...) is true for those that count."""
        self._accumulator.add(samples, mask)

    def finish(self) -> BasisResult:
        """Return the basis for all samples so far. More may be added afterwards."""
        outcome = self._accumulator.finish()
        _warn_if_short(outcome)
        return BasisResult(
            outcome.basis, outcome.captured, outcome.samples, outcome.method, outcome.energies
        )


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
    """Return `basis`, followed by the fewest directions that bring it to `threshold` of the energy.

    `samples` is (..., d), one sample in each row. `max_rank` caps the result's width, and
    `normalize` gives each sample the same weight.
    """
    check_dense("update_basis", samples, "samples")
    if samples.ndim == 0:
        raise ValueError("update_basis: samples is a single number; expected shape (..., d)")
    settings = Settings(threshold, max_rank, method, normalize, backend, memory_budget).checked()
    width = samples.shape[-1]
    if method == "auto" and 8 * samples.numel() <= memory_budget:
        settings = settings._replace(method="exact")  # Few samples need no d × d matrix.
    directions = _FIRST_DIRECTIONS if method == "randomized" else None
    while True:
        accumulator = Accumulator("update_basis", width, basis, settings)
        if directions:
            accumulator.choice = accumulator.choice._replace(
                directions=min(directions, accumulator.most_directions)
            )
        accumulator.add_all(samples)
        outcome = accumulator.finish()
        if not (directions and outcome.stopped_by) or directions >= accumulator.most_directions:
            _warn_if_short(outcome)
            return outcome.basis
        directions *= 2


def _warn_if_short(outcome: Outcome) -> None:
    if outcome.samples == 0:
        warn(CoverageWarning, "no samples were given, so nothing is added")
    elif outcome.stopped_by:
        warn(
            CoverageWarning,
            f"{outcome.stopped_by} stopped the basis short of the threshold, at "
            f"{outcome.basis.shape[1]} columns and {outcome.captured:.2%} of the energy; "
            "a higher max_rank would protect more",
        )
