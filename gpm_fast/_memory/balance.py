"""A layer's energies, which rebalancing and `shrink` rank its directions by."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.accumulator import Outcome, checked_energies
from gpm_fast._bases.settings import WIDEST_WEIGHT
from gpm_fast._linalg import to_fp64


class Task(NamedTuple):
    """What one recording did to a layer."""

    recording: int  # Recordings are counted from 1.
    k: int  # This is the basis's rank after the recording.
    samples: int
    captured: float  # The basis then protected this share of the samples' energy.
    method: str


@dataclass(frozen=True, eq=False)
class Balance:
    """The energy in each column of a basis, over all tasks and for each of them.

    It never changes, and layers that share a basis share it too.
    """

    energies: Tensor  # These are shares of `weight`, one for each column, in fp64 on the CPU.
    weight: float  # This sums the weights of the recordings that brought the layer any energy.
    # By recording, the estimated share of a task's energy in each of the first columns. These are
    # fp16, since every task keeps them. A task whose energies were guessed has none.
    estimates: Mapping[int, Tensor]
    is_guessed: bool = False  # This stays set until columns are first dropped, which warns.

    @classmethod
    def guessed(cls, rank: int, history: Sequence[Task]) -> "Balance":
        """Return a balance for a basis that came without energies, as an imported one does.

        Each recording has weight 1. The share that it captured lies on the columns that it added,
        or else on all so far, in proportion to 1, 1/2, 1/3, …, as they came strongest first.
        """
        spans, first = [], 0  # A span is a range of columns, and the share that lies on them.
        for task in history:
            last = max(first, min(task.k, rank))
            if last > first or (last and task.samples):
                share = min(1.0, max(0.0, task.captured)) if task.samples else 1.0
                spans.append((first if last > first else 0, last, share))
            first = last
        if first < rank:
            spans.append((first, rank, 1.0))
        energies = torch.zeros(rank, dtype=torch.float64, device="cpu")
        for first, last, share in spans:
            decay = 1 / torch.arange(1, last - first + 1, dtype=torch.float64, device="cpu")
            energies[first:last] += decay * (share / len(spans) / decay.sum())
        return cls(energies, float(len(spans)), {}, is_guessed=rank > 0)

    def relative(self, weight: float) -> float:
        """Return a new task's weight, relative to that of all earlier tasks together."""
        if not len(self.energies):
            return 1.0
        return min(max(weight / self.weight, 1 / WIDEST_WEIGHT), WIDEST_WEIGHT)

    def after_recording(
        self, number: int, old: Tensor, outcome: Outcome, weight: float
    ) -> "Balance":
        """Return the balance once recording `number` has replaced the basis `old`."""
        estimates, total = dict(self.estimates), self.weight
        if outcome.is_rebalanced:
            # The samples are gone, so an old column passes its energy on by its squared cosines.
            cosines = to_fp64(outcome.basis).T @ to_fp64(old.to(outcome.basis.device))
            squares = cosines.cpu().square()
            for recording, own in self.estimates.items():
                estimates[recording] = (squares[:, : len(own)] @ own.double()).half()
        if outcome.share:  # A recording that brought the layer no energy has no weight there.
            estimates[number] = outcome.task_energies.half()
            total = min(weight + total * (old.shape[1] > 0), sys.float_info.max)
        return Balance(
            outcome.energies, total, estimates, self.is_guessed and not outcome.is_rebalanced
        )

    def shrunk(self, max_rank: int) -> tuple[Tensor, "Balance"]:
        """Return the indices of the strongest columns, and the balance of those alone."""
        kept = self.energies.argsort(descending=True, stable=True)[:max_rank].sort().values
        estimates = {n: own[kept[kept < len(own)]] for n, own in self.estimates.items()}
        return kept, Balance(self.energies[kept], self.weight, estimates)

    def estimated_share(self, recording: int) -> float | None:
        """Return about how much of a task's energy is still protected, if that is known."""
        return float(self.estimates[recording].sum()) if recording in self.estimates else None

    def as_data(self) -> tuple[dict[str, Any], Tensor, Tensor]:
        """Return plain data, the energies, and all tasks' estimates in one tensor."""
        rows = [[recording, len(own)] for recording, own in self.estimates.items()]
        data = {"weight": self.weight, "guessed": self.is_guessed, "tasks": rows}
        estimates = torch.cat([self.energies[:0].half(), *self.estimates.values()])
        return data, self.energies.clone(), estimates

    @classmethod
    def from_data(
        cls, label: str, rank: int, data: Mapping[str, Any], energies: object, estimates: object
    ) -> "Balance":
        """Undo `as_data`, or raise a TypeError or ValueError that names the damage."""
        weight, rows = data["weight"], data["tasks"]
        if not (isinstance(weight, float) and 0 <= weight < math.inf and (weight or not rank)):
            raise ValueError(f"its weight is {weight!r:.40}")
        for row in rows:
            if list(map(type, row)) != [int, int] or not 0 <= row[1] <= rank:
                raise ValueError(f"its entry for a task is {row!r:.60}")
        sizes = [size for _, size in rows]
        energies = _vector("energies", energies, rank, torch.float64)
        checked_energies(label, energies, rank)
        each = _vector("estimates", estimates, sum(sizes), torch.float16).split_with_sizes(sizes)
        by_recording = {recording: own for (recording, _), own in zip(rows, each, strict=True)}
        return cls(energies, weight, by_recording, bool(data["guessed"]))


# Layers without a basis share this, so that those which get one basis also get one balance.
EMPTY_BALANCE = Balance.guessed(0, ())


def _vector(name: str, numbers: object, size: int, dtype: torch.dtype) -> Tensor:
    if not (isinstance(numbers, Tensor) and numbers.shape == (size,) and numbers.isfinite().all()):
        raise ValueError(f"its {name} are not {size} finite numbers")
    return numbers.detach().to("cpu", dtype, copy=True)
