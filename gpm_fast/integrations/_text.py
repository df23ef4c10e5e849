"""`text_batches`: text, chats or tokens as the batches that a recording takes."""

import os
import random
from collections.abc import Iterable, Iterator, Sized
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from gpm_fast._bases.settings import check_count
from gpm_fast._distributed.group import Processes
from gpm_fast._recording.rows import Pieces
from gpm_fast.integrations._examples import examples_in
from gpm_fast.integrations._forms import Reader, Text, located
from gpm_fast.integrations._tokens import Tokens, bare, text_tokens

Batch = dict[str, Tensor]

DEFAULT_TOKENS = 65536
NEEDS_LENGTH = (
    "a private recording reads every example once, so it needs data with a length, and no stream"
)
_BATCH_TOKENS = 1024  # The logits of a batch are most of a recording's transient memory.
_MAX_LENGTH = 1024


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

    `data` is a list, a `datasets.Dataset`, a stream, or the paths of files or folders. It holds
    strings, chats, prompts with answers, or tokens. What is longer than `max_length` is cut up.
    """
    inner, rng = bare(tokenizer), random.Random(seed)
    check_count(max_length, "max_length", least=1)
    if tokens is not None:
        check_count(tokens, "tokens", least=1)
    reader, faults = Reader(tokenizer), list[str]()
    cutter = _Cutter(inner, min(max_length, inner.model_max_length), rng)

    def documents() -> Iterator[Iterator[Tokens]]:
        for example in examples_in(data, "data", rng, tokens, cutter.passage):
            rows = reader.rows(example)
            if any(own[1:] for own in rows):
                faults.append("text_batches has split packed rows or pairs; give it single texts")
            rng.shuffle(texts := [*chain(*rows)])
            cutter.has_cut |= example.continues and bool(texts)
            yield from (cutter.pieces(text, example.where) for text in texts)

    # A DataLoader draws from the global generator.
    with token_bar("tokenising", tokens, progress) as bar, torch.random.fork_rng(devices=[]):
        sequences = within_budget(_in_turns(documents()), tokens, bar)
    if not sequences:
        raise ValueError("data has no text; was it an iterator that has been used up?")
    reader.warn_of_losses()
    if sum(map(len, sequences)) == tokens:
        faults.append(f"at tokens={tokens} one example displaces others; pass tokens=None")
    if cutter.has_cut:
        cure = "pass tokens=None, and raise max_length or shorten the examples"
        faults.append(f"text_batches has cut some into pieces of {cutter.length} tokens; {cure}")
    batches = padded_batches(sequences, inner.pad_token_id)
    return [Pieces(batch, faults[-1]) for batch in batches] if faults else batches


def first_pieces(tokenizer: Any, data: Any) -> list[Tokens]:
    """Return the start of every example, so that each is one row whatever the others are."""
    if not isinstance(data, Sized | os.PathLike):
        raise TypeError(f"protect is a {type(data).__name__}; {NEEDS_LENGTH}")
    inner, reader, rng, starts = bare(tokenizer), Reader(tokenizer), random.Random(0), []
    cutter = _Cutter(inner, min(_MAX_LENGTH, inner.model_max_length), rng)
    for example in examples_in(data, "protect", rng, None, cutter.passage):
        for row in () if example.continues else reader.rows(example):
            pieces = (next(cutter.pieces(text, example.where), []) for text in row)
            starts.append([*chain(*pieces)][: cutter.length])
    reader.warn_of_losses()
    return [*filter(None, starts)]


def token_bar(title: str, tokens: int | None, progress: bool) -> "tqdm[Any]":
    """Return a progress bar that only the first process shows."""
    is_shown = progress and Processes(None).index == 0
    return tqdm(desc=title, total=tokens, unit="token", disable=not is_shown, leave=False)


def within_budget(
    sequences: Iterable[Tokens], tokens: int | None, bar: "tqdm[Any] | None" = None
) -> list[Tokens]:
    """Return the first sequences, with the last one cut where the budget ends."""
    kept, count = [], 0
    for sequence in sequences:
        kept.append(sequence[: tokens and tokens - count])
        count += len(kept[-1])
        if bar is not None:
            bar.update(len(kept[-1]))
        if count == tokens:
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


def _in_turns(documents: Iterable[Iterator[Tokens]]) -> Iterator[Tokens]:
    """Yield each document's first piece before any second, so that long ones share the budget."""
    while documents:
        unfinished = []
        for document in documents:
            if piece := next(document, None):
                yield piece
                unfinished.append(document)
        documents = unfinished


class _Cutter:
    """Cuts texts into pieces of at most `length` tokens, each with the special tokens.

    A tokenizer takes a hundred times a text's size, so a long text is tokenised by passages of a
    few pieces each, and only as they are asked for.
    """

    def __init__(self, tokenizer: Any, length: int, rng: random.Random) -> None:
        self._tokenizer, self._rng = tokenizer, rng
        self.length, self.passage, self.has_cut = length, max(1024, 16 * length), False
        self._head, self._tail = _special_tokens(tokenizer)
        if length <= len(self._head) + len(self._tail):
            raise ValueError(f"max_length is {length}, which the special tokens alone would fill")

    def pieces(self, text: Text, where: str) -> Iterator[Tokens]:
        """Yield the text's start, and then its other pieces shuffled."""
        with located(where):
            spans = self._passages(text) if isinstance(text, str) else [slice(None)]
            yield from _in_turns(self._cut(text[span]) for span in self._shuffled(spans))

    def _passages(self, text: str) -> list[slice]:
        spans, start, size = [], 0, self.passage
        while len(text) - start > 2 * size:
            end = max(text.rfind(gap, start + size // 2, start + size) for gap in " \n")
            spans.append(slice(start, start := end if end > 0 else start + size))
        return [*spans, slice(start, None)]

    def _cut(self, text: Text) -> Iterator[Tokens]:
        tokens = text_tokens(self._tokenizer, text) if isinstance(text, str) else text
        if len(tokens) <= self.length:
            return iter([tokens])
        head = self._head if tokens[: len(self._head)] == self._head else []
        tail = self._tail if tokens[len(tokens) - len(self._tail) :] == self._tail else []
        body = tokens[len(head) : len(tokens) - len(tail)]
        step = self.length - len(head) - len(tail)
        starts = self._shuffled([*range(0, len(body), step)])
        return (head + body[at : at + step] + tail for at in starts)

    def _shuffled(self, parts: list[Any]) -> list[Any]:
        """Return the first part, and then the others shuffled."""
        self.has_cut |= len(parts) > 1
        self._rng.shuffle(others := parts[1:])
        return [parts[0], *others]
