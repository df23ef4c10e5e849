"""Bounds from below how much of an earlier task's energy a changing basis still protects.

The samples are gone, so two bounds are carried along, and the better one counts.

By columns: the task's samples are a part inside the basis, with bounded amplitude in each column,
plus a part of bounded energy. A new basis moves some of the first into the second. This is exact
while columns are only appended or dropped, and is given up once turning has left it far behind.

By strength: whatever a rebalanced memory has lost of any task lies in what it cut. So by Ky Fan's
inequality, the energy of a task's j strongest columns is protected, less the j strongest energies
of every cut since. This fades slowly over many tasks, and takes one number for each halving of j.

Both are worst cases, and fall even for a task that loses nothing. So warnings also ask an estimate,
which passes each column's energy on to the new columns by their squared cosines.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.accumulator import Outcome
from gpm_fast._linalg import to_fp64


class Retention(NamedTuple):
    """One task in one layer. Energies are shares of the task's own, and tensors fp64 on the CPU."""

    share: float  # the task's part of all weight so far
    lost: float  # bounds the energy of the part that is not followed
    has_turned: bool  # the two parts may no longer be orthogonal
    strongest: int  # the largest j; 0 if the task was appended to others
    by_strength: Tensor  # the bound for that j and for each halving of it
    amplitudes: Tensor  # bound the followed part's norm in the first columns; it is 0 in the rest
    estimates: Tensor  # of its energy in the first columns; fp16, since every task keeps them

    @property
    def protected(self) -> float:
        """A lower bound on the share of the task's energy in the basis's span."""
        return min(1.0, max(0.0, 1 - self.lost, *self.by_strength.tolist()))


def after_recording(tasks: Sequence[Retention], old: Tensor, outcome: Outcome) -> list[Retention]:
    """Return the earlier `tasks` once `outcome` has replaced the basis `old`, and then its own."""
    own, cut = outcome.task_energies, outcome.cut
    tasks = [task._replace(share=task.share * (1 - outcome.share)) for task in tasks]
    strongest = len(own) if cut is not None or not old.shape[1] else 0
    sums = _leading_sums(own.sort(descending=True).values, strongest)
    lost = max(0.0, 1 - float(own.sum()))
    new = Retention(outcome.share, lost, False, strongest, sums, own.sqrt(), own.half())
    if cut is None:
        return [*tasks, new]
    turn = (to_fp64(outcome.basis).T @ to_fp64(old.to(outcome.basis.device))).cpu()
    leak = torch.eye(old.shape[1], dtype=turn.dtype, device="cpu") - turn.T @ turn
    turn, leak, squares = turn.abs(), leak.abs(), turn.square()
    passed_on = (squares[:, : len(task.estimates)] @ task.estimates.double() for task in tasks)
    tasks = [task._replace(estimates=e.half()) for task, e in zip(tasks, passed_on, strict=True)]
    return [*(_turned(task, turn, leak, outcome) for task in tasks), _after_cut(new, cut)]


def strongest_columns(energies: Tensor, max_rank: int) -> Tensor:
    """Return the indices of the columns that shrinking to `max_rank` keeps, in their old order."""
    return energies.argsort(descending=True, stable=True)[:max_rank].sort().values


def after_shrinking(tasks: Sequence[Retention], energies: Tensor, kept: Tensor) -> list[Retention]:
    """Return `tasks` once a basis with these energies has only the columns `kept`."""
    cut = energies.index_fill(0, kept, 0).sort(descending=True).values

    def shrunk(task: Retention) -> Retention:
        own = kept[kept < len(task.amplitudes)]
        dropped = float(task.amplitudes.index_fill(0, own, 0).square().sum())
        lost = _joined(task.lost, dropped) if task.has_turned else min(1.0, task.lost + dropped)
        task = task._replace(estimates=task.estimates[kept[kept < len(task.estimates)]])
        return _after_cut(task, cut)._replace(lost=lost, amplitudes=task.amplitudes[own])

    return list(map(shrunk, tasks))


def halvings(count: int) -> list[int]:
    """Return `count`, its half rounded up, and so on down to 1."""
    return [count, *halvings((count + 1) // 2)] if count > 1 else [1] * count


def _turned(task: Retention, turn: Tensor, leak: Tensor, outcome: Outcome) -> Retention:
    assert outcome.cut is not None
    before, after = task.amplitudes, _after_cut(task, outcome.cut)
    if not (count := len(before)):
        return after
    moved, amplitudes = float(before @ leak[:count, :count] @ before), turn[:, :count] @ before
    if task.strongest and task.share:  # such a task lies below the memory's own energies
        moved = min(moved, outcome.displaced / task.share)
        amplitudes = amplitudes.minimum((outcome.energies / task.share).sqrt())
    given_up = after._replace(lost=1.0, amplitudes=before.new_zeros(0))
    if 1 - (lost := _joined(task.lost, moved)) <= given_up.protected / 2:
        return given_up
    return after._replace(lost=lost, has_turned=True, amplitudes=amplitudes.clamp(max=1))


def _joined(lost: float, more: float) -> float:
    """Bound the energy of a sum of two parts that may point the same way."""
    return min(1.0, float((lost**0.5 + more**0.5) ** 2))


def _after_cut(task: Retention, cut: Tensor) -> Retention:
    """Lower the bounds by strength. A larger j loses more, so one that falls behind is dropped."""
    if task.strongest and task.share:
        bounds = task.by_strength - _leading_sums(cut, task.strongest) / task.share
        if bounds[best := int(bounds.argmax())] > 0:
            strongest = halvings(task.strongest)[best]
            return task._replace(strongest=strongest, by_strength=bounds[best:])
    return task._replace(strongest=0, by_strength=cut.new_zeros(0))


def _leading_sums(descending: Tensor, strongest: int) -> Tensor:
    sums = torch.nn.functional.pad(descending, (1, strongest - len(descending))).cumsum(0)
    return sums[halvings(strongest)]
