"""Training repeats its calls, so one that looks like a recent one skips the checks it passed."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpm_fast._projection.capture import is_capturing
from gpm_fast._projection.schedule import Schedule

Make = Callable[[Sequence[Tensor | None]], Schedule]

_KEPT = 8  # enough for several optimisers that take turns


class RecentSchedules:
    def __init__(self) -> None:
        self._recent: deque[tuple[object, Schedule]] = deque(maxlen=_KEPT)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy starts empty: these schedules hold the addresses of the original's bases."""
        return RecentSchedules, ()

    def find(self, tensors: Sequence[Tensor | None], make: Make) -> Schedule:
        # A graph outlives any schedule here, so it gets tables of its own.
        signature = None if is_capturing() else _signature(tensors)
        for known, schedule in tuple(self._recent):
            if known == signature:
                return schedule
        schedule = make(tensors)
        if signature:
            self._recent.appendleft((signature, schedule))
        return schedule


def _signature(tensors: Sequence[Any]) -> object:
    """All that a schedule's checks and choices read. None where the checks must explain a fault."""
    try:
        forms = [
            t
            if t is None
            else (
                type(t),
                t.shape,
                t.stride(),
                t.dtype,
                t.device,
                t.requires_grad,
                t.is_inference(),
                t.is_neg(),
                t.storage_offset(),
                t.untyped_storage().nbytes(),
                (address := t.data_ptr()) and 1 + address % 16,
            )
            for t in tensors
        ]
    except (AttributeError, TypeError, RuntimeError):
        return None
    modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled())
    return modes, torch.are_deterministic_algorithms_enabled(), forms
