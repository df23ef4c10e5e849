"""A sample of a Trainer's own batches, in the form that a recording needs."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from math import ceil
from typing import Any

from torch import Tensor

from gpm_fast._distributed.group import Processes
from gpm_fast.integrations._examples import unpacked
from gpm_fast.integrations._text import padded_batches

_LABELS = ("labels", "shift_labels")


def training_batches(
    loader: Iterable[Any], model: Any, tokens: int | None, rows: int, processes: Processes
) -> Iterable[Any]:
    """Return the loader's first batches, until all processes together have `tokens` tokens.

    In data without tokens an example counts as one, and `rows` is how many a batch has.
    """
    batches = iter(loader)
    first = list(islice(batches, 1))
    batches = chain(first, batches)
    if tokens is None or not any(processes.each(lambda: any(map(_has_tokens, first)))):
        count = tokens and ceil(tokens / (rows * processes.size))
        return (own for batch in islice(batches, count) for own in _recordable(batch, model))
    kept: list[Any] = []

    def take_one() -> int:
        new = [own for batch in islice(batches, 1) for own in _recordable(batch, model)]
        kept.extend(new)
        return sum(map(_count_tokens, new))

    # The processes stop together, since drawing a batch may itself be a collective.
    while tokens > 0 and (taken := sum(processes.each(take_one))):
        tokens -= taken
    return kept


def _has_tokens(batch: Any) -> bool:
    return isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor)


def _count_tokens(batch: Mapping[str, Any]) -> int:
    mask = batch.get("attention_mask")
    is_flat = isinstance(mask, Tensor) and mask.shape == batch["input_ids"].shape
    return int(batch["attention_mask"].count_nonzero() if is_flat else batch["input_ids"].numel())


def _recordable(batch: Any, model: Any) -> Iterator[Any]:
    config = getattr(model, "config", None)
    # A model of the user's own may need its labels, and an encoder-decoder reads them as inputs.
    if not isinstance(batch, Mapping) or getattr(config, "is_encoder_decoder", True):
        yield batch
    elif _is_packed(batch):
        yield from padded_batches(unpacked(batch), getattr(config, "pad_token_id", None))
    else:  # Given labels, a fused loss would use the head's weight without calling the head.
        yield {key: value for key, value in batch.items() if key not in _LABELS}


def _is_packed(batch: Mapping[str, Any]) -> bool:
    positions = batch.get("position_ids")
    return (
        _has_tokens(batch)
        and batch.get("attention_mask") is None
        and isinstance(positions, Tensor)
        and positions.shape == batch["input_ids"].shape
        and not any(
            isinstance(v, Tensor) and v.is_floating_point() and v.ndim > 1 for v in batch.values()
        )
    )
