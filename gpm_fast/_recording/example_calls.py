"""Chooses the model's calls, so that each example's samples are known to be its own."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpm_fast._model.names import unwrapped
from gpm_fast._recording import examples, rows
from gpm_fast._recording.examples import Call, CallObserver, Place
from gpm_fast._recording.padded_lengths import PaddedLengths, spans_of

_HELD_BYTES = 1 << 30  # A batch is cut so that its copied inputs take about this much.

AddCall = Callable[[Call, Sequence[int | None], int], None]
"""Takes a call, the axis of each input that has the rows (None for one row), and their number."""


class Structure(NamedTuple):
    """What a call has shown of the model itself."""

    bypassed: frozenset[str]
    hidden_heads: frozenset[str]


class ExampleCalls:
    """Runs batches whole or row by row, and passes each example to `add` exactly once."""

    def __init__(self, model: nn.Module, observer: CallObserver, add: AddCall) -> None:
        self._model, self._observer, self._add = unwrapped(model), observer, add
        self.structures: set[Structure] = set()
        self.lengths = PaddedLengths()
        self._places: list[Place] | None = None  # They are sought once, in the first fit batch.
        self._runs_rows_alone = False
        self._held_per_entry = 0.0  # A call copies so many bytes for each entry of its main column.

    def prepare(self, row: Any, call: Call) -> None:
        """Take what the call on a blank row has shown."""
        held = sum(own.samples.nbytes for own in call.inputs)
        self._held_per_entry = held / max(1, _entries(rows.main_column(row)))
        # A tensor-parallel group must make the same calls, whatever rounding it sees.
        self._runs_rows_alone = bool(self._observer.tensor_parallel_group)

    def for_batch(self, batch: Any) -> Iterator[Any]:
        """Yield what to call the model on. Each call must have run before the next is asked for."""
        rows.check_rows_are_examples(batch)
        main = rows.main_column(batch)
        self.lengths.has_several_rows |= len(main) > 1
        size = max(1, int(_HELD_BYTES / (1 + self._held_per_entry * _entries(main))))
        for start in range(0, len(main), size):
            yield from self._for_part(self._trimmed(rows.rows_of(batch, start, start + size)))

    def _for_part(self, batch: Any) -> Iterator[Any]:
        """Yield the batch whole if its samples can be assigned to rows, or else row by row."""
        main = rows.main_column(batch)
        count, tokens = len(main), (*getattr(main, "shape", ())[1:], 1)[0]
        if count > 1 and not self._runs_rows_alone:
            yield batch
            call = self._take_call()
            if self._places is None:
                alone = {}
                for row in (0, _other_row(main)):
                    yield rows.rows_of(batch, row, row + 1)
                    alone[row] = self._take_call()
                if examples.differ(*alone.values()):
                    self._places = examples.find_places(call, alone, count, tokens)
                    self._runs_rows_alone = self._places is None
            # Padding that no mask fits is as long as the longest example, unless it is cut off.
            has_stray_padding = bool(call.faults) and self._can_trim(batch)
            if (
                self._places
                and not has_stray_padding
                and examples.fits(self._places, call, count, tokens)
                and (yield from self._try_to_add(batch, call, [p.axis for p in self._places]))
            ):
                return
            del call
        for row in range(count):
            yield (single := self._trimmed(rows.rows_of(batch, row, row + 1)))
            call = self._take_call()
            yield from self._try_to_add(single, call, [None] * len(call.inputs))

    def _try_to_add(
        self, batch: Any, call: Call, axes: Sequence[int | None]
    ) -> Generator[Any, None, bool]:
        """Add the call, unless its padding changes the samples and each row can do without."""
        count = len(rows.main_column(batch))
        spans = spans_of(call, axes, count)
        if (yield from self.lengths.changes_samples(batch, spans, self._take_call)):
            if count > 1 and self._can_trim(batch):
                self._runs_rows_alone = True
                self.lengths.forget_trials()
                return False
            self.lengths.matter = True
        self.lengths.note(batch, spans)
        self._add(call, axes, count)
        return True

    def _can_trim(self, batch: Any) -> bool:
        """Return whether the batch has padded tokens, for a model that takes any length."""
        is_hugging_face = getattr(self._model, "main_input_name", "") == "input_ids"
        return is_hugging_face and rows.has_padded_tokens(batch)

    def _trimmed(self, batch: Any) -> Any:
        if not self._can_trim(batch):
            return batch
        config: Any = self._model.config
        return rows.with_least_padding(batch, has_decoder=config.is_encoder_decoder)

    def _take_call(self, *, is_attempt: bool = False) -> Call:
        self._observer.raise_failure()
        call = self._observer.take_call()
        if not is_attempt:
            self.structures.add(Structure(call.bypassed, call.hidden_heads))
        return call


def _entries(column: Any) -> int:
    """Return how many numbers a row has."""
    return math.prod(getattr(column, "shape", ())[1:])


def _other_row(main: Any) -> int:
    """Return the last row that differs from the first, or else the last."""
    if not isinstance(main, Tensor):
        return len(main) - 1
    differs = (main != main[:1]).reshape(len(main), -1).any(dim=1)
    return len(main) - 1 - int(differs.flip(0).byte().argmax())
