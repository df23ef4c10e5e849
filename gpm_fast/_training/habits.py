"""Tells a loop's habit, such as decay after each step, from one change by hand, such as a merge."""

from collections.abc import Collection, Iterable

from gpm_fast._training.held import HeldTensors
from gpm_fast._warnings import DriftWarning, some, warn

_CHANGES_OF_A_HABIT = 3
_SOON = 16  # In this many steps, the sample takes all its turns.


class ChangeLog:
    """Notes which protected tensors were changed between steps, and warns once of a habit."""

    def __init__(self) -> None:
        self._steps: dict[str, list[int]] = {}  # This has each name's first few changes.

    @property
    def names(self) -> Collection[str]:
        return self._steps.keys()

    def habitual(self) -> list[str]:
        """Return what was changed since a habit began. A clamp changes a held tensor only once."""
        starts = (steps[0] for steps in self._steps.values() if len(steps) >= _CHANGES_OF_A_HABIT)
        if (start := min(starts, default=None)) is None:
            return []
        return [name for name, steps in self._steps.items() if steps[0] >= start]

    def note(
        self, moved: Iterable[str], touched: Iterable[str], step: int, held: HeldTensors
    ) -> None:
        """Note a step's changes. Those that are only `touched` have kept their protected part.

        These count soon after a move, since a mask over whole rows moves that part only once.
        """
        had_habit = self.habitual()
        again = (n for n in touched if n in self._steps and step - self._steps[n][-1] <= _SOON)
        for name in [*moved, *again]:
            self._steps[name] = [*self._steps.get(name, ()), step][:_CHANGES_OF_A_HABIT]
        if not had_habit and (habitual := self.habitual()):
            _warn_of_habit(habitual, held)

    def forget(self, names: Iterable[str] | None = None) -> None:
        for name in list(self._steps if names is None else names):
            del self._steps[name]


def _warn_of_habit(names: list[str], held: HeldTensors) -> None:
    message = (
        f"{some(names)}: changed again and again outside the optimiser's step, and so are the "
        "protected outputs. If your code decays, clamps, prunes or updates weights, call "
        "gpm.restore_weights() after it"
    )
    if not held.buffer_names.isdisjoint(names):
        message += (
            ". A buffer is likely updated by its module's forward call, as in a codebook or a "
            "quantisation observer: turn that off, or exclude it"
        )
    if large := held.without_copy(names):
        message += f". GPM keeps no copy of {some(large)}, so your code must leave it alone"
    warn(DriftWarning, message)
