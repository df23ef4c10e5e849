"""Keeps one long example from changing the others' samples, through how far they are padded.

Either the samples do not depend on the padding, which is tried, or its length must be fixed.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Sequence
from typing import Any

from torch import Tensor

from gpm_fast._recording import examples, rows
from gpm_fast._recording.batches import Attempt
from gpm_fast._recording.examples import Call

Spans = dict[int, tuple[Tensor, Tensor]]
"""For each padded length, where each row's real samples start and stop."""

_CURE = "pad every batch to one length that you fix beforehand, or give unpadded rows one at a time"


class PaddedLengths:
    """The shapes of the batches that were recorded, and whether their padding matters."""

    def __init__(self) -> None:
        self.has_several_rows = self.matter = False
        self._forms: set[frozenset[str]] = set()
        # Each column has lengths that a mask fits, lengths that none does, and further axes.
        self._masked, self._unmasked = (defaultdict[str, set[int]](set) for _ in range(2))
        self._widths = defaultdict[str, set[tuple[int, ...]]](set)
        self._full_rows = Counter[str]()
        self._tried = defaultdict[str, set[int]](set)  # Padding has been tried at these positions.

    def changes_samples(
        self, batch: Any, spans: Spans, take_call: Callable[..., Call]
    ) -> Generator[Any, None, bool]:
        """Yield the shortest row with its padding and without, unless earlier trials cover it.

        A model may change its ways from some length on, as long-context rotations do.
        """
        if not spans:
            return False
        row = int(sum(stop - start for start, stop in spans.values()).argmin())  # type: ignore[union-attr]
        kept = {n: slice(int(start[row]), int(stop[row])) for n, (start, stop) in spans.items()}
        trial = {
            name: range(kept[n].stop - kept[n].start, n)
            for name, column in rows.named_columns(batch).items()
            if (n := _length(column)) in kept and n not in self._unmasked[name]
        }
        if all(self._tried[name].issuperset(own) for name, own in trial.items()):
            return False
        yield (padded := rows.rows_of(batch, row, row + 1))
        with_padding = take_call()
        ids = {id(column) for name, column in rows.named_columns(padded).items() if name in trial}
        yield Attempt(
            rows.map_columns(padded, lambda x: x[:, kept[_length(x)]] if id(x) in ids else x)
        )
        for name, own in trial.items():
            self._tried[name].update(own)
        return not examples.are_same(with_padding, take_call(is_attempt=True))

    def forget_trials(self) -> None:
        self._tried.clear()

    def note(self, batch: Any, spans: Spans) -> None:
        """Keep the shapes of a batch whose samples count."""
        columns = rows.named_columns(batch)
        self._forms.add(frozenset(columns))
        for name, column in columns.items():
            self._widths[name].add(tuple(column.shape[2:]))
            if (length := _length(column)) in spans:
                start, stop = spans[length]
                self._masked[name].add(length)
                self._full_rows[name] += int((stop - start == length).sum())
            else:
                self._unmasked[name].add(length)


def spans_of(call: Call, axes: Sequence[int | None], count: int) -> Spans:
    """Return the part of each row that any of the call's masks keeps."""
    masks: dict[int, Tensor] = {}
    distinct = {id(own.mask): (own.mask, axis) for own, axis in zip(call.inputs, axes, strict=True)}
    for mask, axis in distinct.values():
        if mask is not None:
            keep = examples.rows_first(mask, axis, count).reshape(count, -1) != 0
            masks[keep.shape[1]] = keep | masks.get(keep.shape[1], keep).to(keep.device)
    return {length: rows.kept_span(keep.cpu()) for length, keep in masks.items()}


def check_fixed(parts: Sequence[PaddedLengths]) -> None:
    """Refuse all processes' batches if one example may have decided the form of others."""
    if len(forms := {form for own in parts for form in own._forms}) > 1:
        # The blank row has the first batch's form, and the memory shows what that row decides.
        name = min(frozenset.union(*forms) - frozenset.intersection(*forms))
        raise ValueError(
            f"only some batches have {name}, and a private recording needs batches of one form; "
            "record each kind of example on its own"
        )
    for name in sorted(*forms or [()]):
        masked = {length for own in parts for length in own._masked[name]}
        unmasked = {length for own in parts for length in own._unmasked[name]}
        widths = {width for own in parts for width in own._widths[name]}
        if max(len(unmasked), len(widths)) > 1 and any(own.has_several_rows for own in parts):
            raise ValueError(
                f"{name} changes its shape between batches, and no mask says what is padding, so "
                f"one example may change the others' samples; {_CURE}"
            )
        is_set_by_one = sum(own._full_rows[name] for own in parts) == 1
        if any(own.matter for own in parts) and (len(masked) > 1 or is_set_by_one):
            raise ValueError(
                f"{name} is padded to its longest row, and some layer's samples depend on the "
                f"padding, so one example would change the others'; {_CURE}"
            )


def _length(column: Any) -> int:
    return int((*getattr(column, "shape", ())[1:], -1)[0])
