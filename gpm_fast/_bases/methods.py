"""What each method costs, which one `auto` takes, and the refusal of what cannot fit."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._bases.exact import Gram
from gpm_fast._bases.incremental import Summary
from gpm_fast._bases.randomized import IteratedGram, Sketch
from gpm_fast._bases.statistics import Statistics

STREAMED_DIRECTIONS = 512  # what a streaming method adds at most, without a max_rank
_SMALLEST_BLOCK = 128  # with fewer samples, a merge costs more in calls than in work
_EIGH_COPIES = 5  # of its matrix: mirrored, scaled, the vectors, and LAPACK's workspace


class Plan(NamedTuple):
    method: str  # never "auto"
    width: int
    directions: int  # that a streaming method must resolve

    @property
    def columns(self) -> int:
        """Of the sketch; or of the summary and the block of samples that is merged into it."""
        if self.method == "randomized":
            return 2 * self._summary
        return self._summary + max(self._summary, _SMALLEST_BLOCK)

    @property
    def uses_gram(self) -> bool:
        """A streaming method does where the Gram matrix costs less, and is O(d × rank) too."""
        widest = self.columns * (4 if self.method == "randomized" else 1)
        return self.method == "exact" or self.width <= widest

    @property
    def kept_bytes(self) -> int:
        if self.uses_gram:
            return 8 * self.width**2
        return (12 if self.method == "randomized" else 4) * self.width * self.columns

    @property
    def finishing_bytes(self) -> int:
        if self.uses_gram:
            return _EIGH_COPIES * self.kept_bytes
        return 8 * (_EIGH_COPIES * self.columns**2 + 4 * self.width * self.directions)

    def begin(self, backend: Backend, old: Tensor) -> Statistics:
        if self.method == "randomized":
            if self.uses_gram:
                return IteratedGram(backend, self.width, old.device, self.directions)
            return Sketch(backend, old, self.columns)
        if self.uses_gram:
            return Gram(backend, self.width, old.device)
        return Summary(backend, old, self._summary, self.columns)

    @property
    def _summary(self) -> int:
        return 2 * max(8, self.directions)


def streamed_directions(width: int, rank: int, max_rank: int | None) -> int:
    wanted = STREAMED_DIRECTIONS if max_rank is None else max_rank - rank
    return max(0, min(wanted, width - rank))


def resolve_auto(layers: Sequence[tuple[int, int]], budget: float) -> list[str]:
    """For each layer's width and directions: exact, but for the widest until the rest fit.

    Of the streaming methods, the incremental one keeps less and loses less.
    """
    exact = [Plan("exact", *layer) for layer in layers]
    streamed = [Plan("incremental", *layer) for layer in layers]
    plans = exact
    for least in sorted({plan.width for plan in exact}, reverse=True):
        if sum(plan.kept_bytes for plan in plans) <= budget:
            break
        pairs = zip(exact, streamed, strict=True)
        plans = [s if s.width >= least and not s.uses_gram else e for e, s in pairs]
    return [plan.method for plan in plans]
