"""`Balance`: a layer's energies, which rebalancing and `shrink` need, and what each task keeps."""

import math
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases import retention
from gpm_fast._bases.accumulator import Outcome, checked_energies
from gpm_fast._bases.retention import Retention
from gpm_fast._bases.settings import WIDEST_WEIGHT

_MOST_DIRECTIONS = 2**24


class Task(NamedTuple):
    """What one recording did to a layer."""

    recording: int  # It is counted from 1.
    k: int  # This is the rank afterwards.
    samples: int
    captured: float  # This is the share of their energy.
    method: str


@dataclass(frozen=True, eq=False)
class Balance:
    """It never changes, and layers that share a basis share it too."""

    energies: Tensor  # These are shares of `weight`, one for each column, in fp64 on the CPU.
    weight: float  # This sums the weights of the recordings that brought the layer any energy.
    tasks: Mapping[int, Retention]  # The keys are recordings. Those with guessed energies lack one.
    is_guessed: bool = False  # It is set until the first cut, which warns.

    @classmethod
    def guessed(cls, rank: int, history: Sequence[Task]) -> "Balance":
        """Return the balance of a basis without energies.

        Each recording has weight 1. The share that it captured lies on the columns that it added,
        or else on all so far, in proportion to 1, 1/2, 1/3, …, as they came strongest first.
        """
        spans, first = [], 0
        for task in history:
            last = max(first, min(task.k, rank))
            if last > first or (last and task.samples):
                share = min(1.0, max(0.0, task.captured)) if task.samples else 1.0
                spans.append((first if last > first else 0, last, share))
            first = last
        spans += [(first, rank, 1.0)] * (first < rank)
        energies = torch.zeros(rank, dtype=torch.float64, device="cpu")
        for first, last, share in spans:
            own = 1 / torch.arange(1, last - first + 1, dtype=torch.float64, device="cpu")
            energies[first:last] += own * (share / len(spans) / own.sum())
        return cls(energies, float(len(spans)), {}, is_guessed=rank > 0)

    def relative(self, weight: float) -> float:
        """Return a new task's weight against all earlier ones together."""
        if not len(self.energies):
            return 1.0
        return min(max(weight / self.weight, 1 / WIDEST_WEIGHT), WIDEST_WEIGHT)

    def after_recording(
        self, number: int, old: Tensor, outcome: Outcome, weight: float
    ) -> "Balance":
        *earlier, new = retention.after_recording(list(self.tasks.values()), old, outcome)
        tasks, total = dict(zip(self.tasks, earlier, strict=True)), self.weight
        if outcome.share:
            tasks[number] = new
            total = min(weight + total * (old.shape[1] > 0), sys.float_info.max)
        return Balance(outcome.energies, total, tasks, self.is_guessed and outcome.cut is None)

    def shrunk(self, max_rank: int) -> tuple[Tensor, "Balance"]:
        """Return the indices of the strongest columns, and the balance of those alone."""
        kept = retention.strongest_columns(self.energies, max_rank)
        after = retention.after_shrinking(list(self.tasks.values()), self.energies, kept)
        tasks = dict(zip(self.tasks, after, strict=True))
        return kept, replace(self, energies=self.energies[kept], tasks=tasks, is_guessed=False)

    def protected(self, task: Task) -> float | None:
        """Return a lower bound on the share of the task's energy that is still protected."""
        if task.recording in self.tasks:
            return min(task.captured, self.tasks[task.recording].protected)
        return task.captured if self.is_guessed and task.samples else None

    def as_data(self) -> tuple[dict[str, Any], Tensor, Tensor]:
        """Return plain data, the energies followed by each task's bounds, and the estimates."""
        tasks = self.tasks.values()
        rows = [[n, *t[:4], len(t.amplitudes), len(t.estimates)] for n, t in self.tasks.items()]
        bounds = (vector for task in tasks for vector in (task.by_strength, task.amplitudes))
        estimates = [self.energies[:0].half(), *(task.estimates for task in tasks)]
        data = {"weight": self.weight, "guessed": self.is_guessed, "tasks": rows}
        return data, torch.cat([self.energies, *bounds]), torch.cat(estimates)

    @classmethod
    def from_data(
        cls, label: str, rank: int, data: Mapping[str, Any], numbers: object, estimates: object
    ) -> "Balance":
        """Undo `as_data`, or raise a TypeError or ValueError that names the damage."""
        weight, is_guessed, rows = data["weight"], data["guessed"], data["tasks"]
        if not (isinstance(weight, float) and 0 <= weight < math.inf and (weight or not rank)):
            raise ValueError(f"its weight is {weight!r:.40}")
        sizes = [rank]
        for row in rows:
            if list(map(type, row)) != [int, float, float, bool, int, int, int] or not (
                all(0 <= x <= 1 for x in row[1:3])
                and 0 <= row[4] < _MOST_DIRECTIONS
                and all(0 <= n <= rank for n in row[5:])
            ):
                raise ValueError(f"its bounds for a task are {row!r:.60}")
            sizes += [len(retention.halvings(row[4])), row[5]]
        energies, *bounds = _split("energies and bounds", numbers, sizes, torch.float64)
        checked_energies(label, energies, rank)
        _, *each = _split("estimates", estimates, [0, *(row[6] for row in rows)], torch.float16)
        tasks = {
            row[0]: Retention._make([*row[1:5], *bounds[2 * at : 2 * at + 2], each[at]])
            for at, row in enumerate(rows)
        }
        return cls(energies, weight, tasks, bool(is_guessed))


def _split(name: str, numbers: object, sizes: list[int], dtype: torch.dtype) -> Sequence[Tensor]:
    if not (
        isinstance(numbers, Tensor) and numbers.shape == (sum(sizes),) and numbers.isfinite().all()
    ):
        raise ValueError(f"its {name} are not {sum(sizes)} finite numbers")
    return torch.split(numbers.detach().to("cpu", dtype, copy=True), sizes)
