"""Sees the batches that a Trainer draws for itself, and keeps those that may not come again."""

import sys
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from gpm_fast._distributed.group import Processes
from gpm_fast._recording.batches import leaves_of, map_leaves
from gpm_fast._warnings import CoverageWarning, warn

_KEPT_BYTES = 1 << 30


def batches_of_this_step() -> list[Any]:
    """Return copies of what the calling Trainer is about to train on, or none under another loop.

    Callbacks are not given the batches, and drawing others would advance the data's own state.
    """
    frames = (frame for frame, _ in walk_stack(sys._getframe()))
    loop = next((own for own in frames if "batch_samples" in own.f_code.co_varnames), None)
    batches = list(loop.f_locals.get("batch_samples", ()) if loop else ())
    return [map_leaves(batch, _copied) for batch in batches]


class KeptStream:
    """The start of a stream's first epoch, since training may use the stream up."""

    def __init__(self, processes: Processes, budget: float, *, is_open: bool) -> None:
        self.batches: list[Any] = []
        self.is_open = is_open
        self._processes, self._budget, self._room = processes, budget, _KEPT_BYTES

    def add(self, batches: list[Any], tokens: int) -> None:
        """Keep a step's batches. All processes must call this, and they stop together."""
        self.batches += batches
        own = (tokens, sum(getattr(leaf, "nbytes", 0) for leaf in leaves_of(batches)))
        counts, sizes = zip(*self._processes.each(lambda: own), strict=True)
        self._budget, self._room = self._budget - sum(counts), self._room - max(sizes)
        self.is_open = min(self._budget, self._room) > 0

    def then(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Return the kept batches and what the loader still has; or that alone if it restarts."""
        if not self.batches:
            return iter(loader)
        if self._budget <= 0:
            return iter(self.batches)
        try:
            first = list(islice(rest := iter(loader), 1))
        except Exception:  # Accelerate raises various errors on a stream that is used up.
            first, rest = [], iter(())
        if not first and self._room <= 0:
            warn(
                CoverageWarning,
                "training has used up its stream, so only the first GiB of its batches is "
                "recorded; for more, call gpm.consolidate on a new stream",
            )
        restarts = all(self._processes.each(lambda: _are_same(first, self.batches[:1])))
        return chain([] if restarts else self.batches, first, rest)


def _copied(leaf: Any) -> Any:
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, Tensor) else leaf


def _are_same(one: Any, other: Any) -> bool:
    ours, theirs = ([x.cpu() for x in leaves_of(own) if torch.is_tensor(x)] for own in (one, other))
    return 0 < len(ours) == len(theirs) and all(map(torch.equal, ours, theirs))
