"""Turns text, chats, tokens or a Trainer's own data into the batches that a recording takes."""

import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from math import ceil
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from gpm_fast._bases.settings import check_count
from gpm_fast._distributed.group import Processes
from gpm_fast._recording.loaders import loader_over
from gpm_fast._recording.rows import Pieces, main_column
from gpm_fast.integrations._examples import (
    Tokens,
    bare,
    examples_in,
    is_stream,
    rows_in,
    text_tokens,
    unpacked,
)

Batch = dict[str, Tensor]

DEFAULT_TOKENS = 65536
_BATCH_TOKENS = 1024  # The logits of a batch are most of a recording's transient memory.
_MAX_LENGTH = 1024
_NEEDS_LENGTH = (
    "a private recording reads every example once, so it needs data with a length, and no stream"
)
_LABELS = ("labels", "shift_labels")


def text_batches(
    tokenizer: Any,
    data: Any,
    *,
    tokens: int | None = DEFAULT_TOKENS,
    max_length: int = _MAX_LENGTH,
    seed: int = 0,
    progress: bool = True,
) -> list[Batch]:
    """Return a seeded sample of at most `tokens` tokens of `data`, as batches to record.

    `data` is a list, a `datasets.Dataset`, a stream or a file's path. It holds strings, chats,
    prompts with completions, or tokens. Whatever is longer than `max_length` is cut into pieces.
    """
    inner, rng = bare(tokenizer), random.Random(seed)
    check_count(max_length, "max_length", least=1)
    if tokens is not None:
        check_count(tokens, "tokens", least=1)
    length = min(max_length, inner.model_max_length)
    head, tail = _special_tokens(inner)
    if length <= len(head) + len(tail):
        raise ValueError(f"max_length is {length}, which the special tokens alone would fill")
    documents, count, fault = [], 0, ""
    # A DataLoader draws from the global generator.
    with token_bar("tokenising", tokens, progress) as bar, torch.random.fork_rng(devices=[]):
        for example in examples_in(data, "data", rng):
            rows = rows_in(tokenizer, example)
            if any(own[1:] for own in rows):
                fault = "text_batches has split packed rows; give it the examples before packing"
            rng.shuffle(sequences := [*chain(*rows)])
            for sequence in filter(None, sequences):
                documents.append(_pieces(sequence, length, head, tail, rng))
                # Only the first piece counts, so that a few long documents do not take it all.
                count += len(documents[-1][0])
            bar.update(min(count, tokens or count) - bar.n)
            if tokens and count >= tokens:
                fault = f"at tokens={tokens} one example displaces others; pass tokens=None"
                break
    if not documents:
        raise ValueError("data has no text; was it an iterator that has been used up?")
    pieces = (piece for turn in zip_longest(*documents) for piece in turn if piece)
    batches = padded_batches(within_budget(pieces, tokens), inner.pad_token_id)
    if any(own[1:] for own in documents):
        cure = "pass tokens=None, and raise max_length or shorten the examples"
        fault = f"text_batches has cut some into pieces of {length} tokens; {cure}"
    return [Pieces(batch, fault) for batch in batches] if fault else batches


def first_pieces(tokenizer: Any, data: Any) -> list[Tokens]:
    """Return the start of every example, so that each is one row whatever the others are."""
    if not isinstance(data, Sized | os.PathLike):
        raise TypeError(f"protect is a {type(data).__name__}; {_NEEDS_LENGTH}")
    length = min(_MAX_LENGTH, bare(tokenizer).model_max_length)
    examples = examples_in(data, "protect", random.Random(0))
    rows = (row for example in examples for row in rows_in(tokenizer, example))
    return [own for row in rows if (own := [*chain(*row)][:length])]


def token_bar(title: str, tokens: int | None, progress: bool) -> "tqdm[Any]":
    """Return a progress bar that only the first process shows."""
    is_shown = progress and Processes(None).index == 0
    return tqdm(desc=title, total=tokens, unit="token", disable=not is_shown, leave=False)


def within_budget(sequences: Iterable[Tokens], tokens: int | None) -> list[Tokens]:
    """Return the first sequences, with the last one cut where the budget ends."""
    if tokens is None:
        return list(sequences)
    kept = []
    for sequence in sequences:
        kept.append(sequence[:tokens])
        if (tokens := tokens - len(sequence)) <= 0:
            break
    return kept


def padded_batches(sequences: Iterable[Tokens], pad: int | None) -> list[Batch]:
    """Return batches of similar lengths, the longest first.

    Padding is on the right whatever the tokenizer prefers, so each token keeps its position.
    """
    rest, batches, start = sorted(filter(None, sequences), key=len, reverse=True), [], 0
    while start < len(rest):
        count = max(1, _BATCH_TOKENS // len(rest[start]))
        batches.append(padded_batch(rest[start : start + count], pad or 0, "right"))
        start += count
    return batches


def padded_batch(sequences: Iterable[Tokens], pad: int, side: str) -> Batch:
    """Return the sequences as one batch, with the mask of its padding."""
    rows = [torch.tensor(sequence) for sequence in sequences]
    return {
        "input_ids": pad_sequence(rows, batch_first=True, padding_value=pad, padding_side=side),
        "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), True, padding_side=side),
    }


def _special_tokens(tokenizer: Any) -> tuple[Tokens, Tokens]:
    """Return what the tokenizer puts before and after a text."""
    whole, inside = (text_tokens(tokenizer, "a", special=special) for special in (True, False))
    at = next((i for i in range(len(whole)) if whole[i : i + len(inside)] == inside), 0)
    return (whole[:at], whole[at + len(inside) :]) if inside else ([], [])


def _pieces(
    sequence: Tokens, length: int, head: Tokens, tail: Tokens, rng: random.Random
) -> list[Tokens]:
    """Return the sequence's start, then its other pieces shuffled, each with the special tokens."""
    if len(sequence) <= length:
        return [sequence]
    head = head if sequence[: len(head)] == head else []
    tail = tail if sequence[len(sequence) - len(tail) :] == tail else []
    body, step = sequence[len(head) : len(sequence) - len(tail)], length - len(head) - len(tail)
    first, *others = (head + body[at : at + step] + tail for at in range(0, len(body), step))
    rng.shuffle(others)
    return [first, *others]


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


def check_whole_dataset(loader: Any) -> None:
    """Refuse a loader whose examples cannot each be fetched once."""
    dataset = getattr(loader, "dataset", None)
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")) or is_stream(dataset):
        raise TypeError(f"the training data is a {type(dataset).__name__}; {_NEEDS_LENGTH}")


def all_training_batches(loader: Any, model: Any, rows: int, part: slice) -> Iterator[Any]:
    """Yield this part of the loader's whole dataset, with one row for each example.

    The loader itself may repeat examples or drop some, and a budget would let one displace others.
    """
    order, collate = range(len(loader.dataset))[part], partial(_row_by_row, loader.collate_fn)
    for batch in chain.from_iterable(loader_over(loader, order, rows, collate)):
        if _needs_no_labels(batch, model) and _is_packed(batch):
            # With a cache, transformers would let a row's sequences attend to each other.
            batch = {**batch, "use_cache": False}
        yield _without_labels(batch, model)


def _row_by_row(collate: Any, examples: list[Any]) -> list[Any]:
    """Return the examples as one batch, or each as its own if the collator joins their rows."""
    batch = collate(examples)
    with suppress(ValueError):
        if len(main_column(batch)) == len(examples):
            return [batch]
    singles = [collate([example]) for example in examples]
    if most := max(len(main_column(single)) for single in singles) - 1:
        raise ValueError(
            f"the data collator makes {most + 1} rows of one example, and a private recording "
            "needs one; call gpm.consolidate with batches of your own"
        )
    return singles


def _has_tokens(batch: Any) -> bool:
    return isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor)


def _count_tokens(batch: Mapping[str, Any]) -> int:
    mask = batch.get("attention_mask")
    is_flat = isinstance(mask, Tensor) and mask.shape == batch["input_ids"].shape
    return int(batch["attention_mask"].count_nonzero() if is_flat else batch["input_ids"].numel())


def _recordable(batch: Any, model: Any) -> Iterator[Any]:
    """Yield a training batch in a form for recording: unpacked, or without its labels."""
    if _needs_no_labels(batch, model) and _is_packed(batch):
        yield from padded_batches(unpacked(batch), getattr(model.config, "pad_token_id", None))
    else:
        yield _without_labels(batch, model)


def _needs_no_labels(batch: Any, model: Any) -> bool:
    """Return False for a model of the user's own, and for an encoder-decoder, which reads them."""
    config = getattr(model, "config", None)
    return isinstance(batch, Mapping) and not getattr(config, "is_encoder_decoder", True)


def _without_labels(batch: Any, model: Any) -> Any:
    """Drop the labels, with which a fused loss would use the head's weight without calling it."""
    if not _needs_no_labels(batch, model):
        return batch
    return {key: value for key, value in batch.items() if key not in _LABELS}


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
