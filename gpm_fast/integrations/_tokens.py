"""Turns text into tokens, and takes tokenised rows out of their padding and packing."""

from collections.abc import Mapping
from itertools import pairwise
from numbers import Integral
from typing import Any

Tokens = list[int]

_IGNORED_LABEL = -100


def text_tokens(tokenizer: Any, text: str, *, special: bool = True) -> Tokens:
    """Return the text's tokens. A blank text has none, not even the special ones."""
    if special and not text.strip():
        return []
    text.encode()  # This names half of a surrogate pair, where the tokenizer would not.
    return list(bare(tokenizer)(text, add_special_tokens=special, verbose=False)["input_ids"])


def bare(tokenizer: Any) -> Any:
    """Return the tokenizer itself, which a processor wraps."""
    inner = getattr(tokenizer, "tokenizer", tokenizer)
    if not hasattr(inner, "pad_token_id") or not callable(inner):
        raise TypeError(
            f"tokenizer is a {type(tokenizer).__name__}; expected a Hugging Face tokenizer"
        )
    return inner


def unpacked(batch: Mapping[str, Any]) -> list[Tokens]:
    """Return the sequences of a tokenised row or batch, without their padding."""
    return [sequence for row in sequences_by_row(batch) for sequence in row]


def sequences_by_row(batch: Mapping[str, Any]) -> list[list[Tokens]]:
    keys = ("input_ids", "attention_mask", "position_ids", "seq_lengths", "labels")
    row = {key: _listed(batch[key]) for key in keys if batch.get(key) is not None}
    tokens = row["input_ids"]
    if isinstance(tokens, list) and tokens and all(isinstance(t, list) for t in tokens):
        columns = {k: v for k, v in row.items() if isinstance(v, list) and len(v) == len(tokens)}
        rows = (dict(zip(columns, own, strict=True)) for own in zip(*columns.values(), strict=True))
        return [unpacked(own) for own in rows]
    if not isinstance(tokens, list) or not all(type(token) is int for token in tokens):
        raise TypeError(f"input_ids is {tokens!r:.120}; expected whole numbers")
    mask = row.get("attention_mask", [1] * len(tokens))
    if len(mask) != len(tokens):
        raise ValueError(f"attention_mask has {len(mask)} entries for {len(tokens)} input_ids")
    starts = {at for at, place in enumerate(row.get("position_ids", ())) if place == 0}
    end = 0
    for length in row.get("seq_lengths", ()):
        starts.add(end := min(end + length, len(tokens)))
    spans = list(pairwise(sorted({0, *starts, len(tokens)})))
    if len(spans) > 1 and isinstance(labels := row.get("labels"), list):
        # A packed row has no mask: its padding is a last sequence of one token with no labels.
        last = slice(*spans[-1])
        if len(set(tokens[last])) == 1 and set(labels[last]) == {_IGNORED_LABEL}:
            spans.pop()
    return [[[tokens[at] for at in range(*span) if mask[at]] for span in spans]]


def is_tokens(value: Any) -> bool:
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) == 1 and len(value):
        value = value[:1].tolist()
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Integral)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value
