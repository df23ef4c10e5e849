"""`update_basis` and `BasisBuilder`."""

import warnings
from dataclasses import dataclass

from torch import Tensor

from gpm_fast._bases.growth import Growth, Outcome
from gpm_fast._bases.settings import DEFAULT_THRESHOLD
from gpm_fast._projection.checks import check_dense
from gpm_fast._warnings import CoverageWarning


@dataclass(frozen=True, eq=False)
class BasisResult:
    basis: Tensor
    captured: float  # the share of the samples' energy that lies in the basis's span
    samples: int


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
    ) -> None:
        self._growth = Growth(
            "BasisBuilder",
            d,
            basis,
            threshold=threshold,
            max_rank=max_rank,
            method=method,
            normalize=normalize,
        )

    def add(self, samples: Tensor, mask: Tensor | None = None) -> None:
        """`samples` is (..., d), and `mask` (...) is true for those that count."""
        self._growth.add(samples, mask)

    def finish(self) -> BasisResult:
        """The basis for all samples so far. More may be added afterwards."""
        outcome = self._growth.finish()
        _warn_if_short(outcome)
        return BasisResult(outcome.basis, outcome.captured, outcome.samples)


def update_basis(
    samples: Tensor,
    basis: Tensor | None = None,
    *,
    threshold: float = DEFAULT_THRESHOLD,
    max_rank: int | None = None,
    method: str = "auto",
    normalize: bool = False,
) -> Tensor:
    """`basis`, followed by the fewest directions that bring it to `threshold` of the energy.

    `samples` is (..., d), one sample in each row. `max_rank` caps the result's width, and
    `normalize` gives each sample the same weight.
    """
    check_dense("update_basis", samples, "samples")
    if samples.ndim == 0:
        raise ValueError("update_basis: samples is a single number; expected shape (..., d)")
    growth = Growth(
        "update_basis",
        samples.shape[-1],
        basis,
        threshold=threshold,
        max_rank=max_rank,
        method=method,
        normalize=normalize,
    )
    growth.add(samples)
    outcome = growth.finish()
    _warn_if_short(outcome)
    return outcome.basis


def _warn_if_short(outcome: Outcome) -> None:
    if outcome.samples == 0:
        warnings.warn("there were no samples, so the basis did not grow", CoverageWarning, 3)
    elif outcome.stopped_short:
        message = (
            f"max_rank = {outcome.basis.shape[1]} stopped the basis at {outcome.captured:.4%} "
            "of the energy, short of the threshold"
        )
        warnings.warn(message, CoverageWarning, 3)
