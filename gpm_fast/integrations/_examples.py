"""Reads the usual forms of text data, and turns each example into tokens."""

import json
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Integral
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

Tokens = list[int]
Chat = list[Mapping[str, Any]]

_IGNORED_LABEL = -100
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_LIKE_A_FILE = re.compile(r".*\.(jsonl?|txt|md|csv|parquet|gz)|\S*/\S*")
_FORMS = (
    "a string, a chat, token ids, or a dict with text, messages, prompt and completion, or "
    "input_ids; for another column pass dataset[name]"
)


def examples_in(data: Any, label: str, order: random.Random) -> Iterator[Any]:
    """Yield the examples, shuffled if they can be indexed, since files are often sorted."""
    if isinstance(data, os.PathLike) or (isinstance(data, str) and _names_a_file(data)):
        data = _read(Path(data).expanduser())
    if isinstance(data, Mapping):
        if data and all(hasattr(split, "column_names") for split in data.values()):
            raise TypeError(f"{label} has the splits {list(data)}; pass one of them")
        data = data["text"] if isinstance(data.get("text"), list) else [data]
    elif isinstance(data, str) or is_chat(data) or _is_tokens(data):
        data = [data]
    if hasattr(data, "iloc"):  # Its brackets take labels, and not positions.
        data = data.to_dict("records") if data.ndim == 2 else data.tolist()
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream(data):
        return (data[index] for index in _shuffled(len(data), order))
    if not isinstance(data, Iterable):
        raise TypeError(f"{label} is a {type(data).__name__}; expected a list, dataset or file")
    return iter(data)


def rows_in(tokenizer: Any, example: Any) -> list[list[Tokens]]:
    """Return each row's sequences. A whole batch has several rows, and a packed row sequences."""
    row = as_row(example)
    if "input_ids" in row:
        return _sequences_by_row(row)
    if "messages" in row:
        return [[chat_tokens(tokenizer, row["messages"], row)]]
    if isinstance(row.get("text"), str):
        return [[text_tokens(tokenizer, row["text"])]]
    prompt, completion = row.get("prompt"), row.get("completion")
    if isinstance(prompt, str) and isinstance(completion, str):
        return [[text_tokens(tokenizer, prompt + completion)]]
    if is_chat(prompt) and is_chat(completion):
        return [[chat_tokens(tokenizer, [*prompt, *completion], row)]]
    raise TypeError(f"an example is {example!r:.120}; expected {_FORMS}")


def as_row(example: Any) -> dict[str, Any]:
    """Return an example as a dataset's row, with its chat under "messages"."""
    example = _unboxed(example)
    if isinstance(example, str):
        return {"text": example}
    if is_chat(example):
        return {"messages": example}
    if not isinstance(example, Mapping):
        is_tokenised = hasattr(example, "tolist") or _is_tokens(example)
        return {"input_ids": example} if is_tokenised else {}
    # A dataset fills in None for the columns that only other rows have.
    row = {key: _unboxed(value) for key, value in example.items() if value is not None}
    if "conversations" in row:
        row.setdefault("messages", row["conversations"])
    return row


def is_chat(value: Any) -> TypeGuard[Chat]:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and ("role" in first or {"from", "value"} <= first.keys())


def text_tokens(tokenizer: Any, text: str, *, special: bool = True) -> Tokens:
    """Return the text's tokens. A blank text has none, not even the special ones."""
    if special and not text.strip():
        return []
    return list(bare(tokenizer)(text, add_special_tokens=special, verbose=False)["input_ids"])


def chat_tokens(tokenizer: Any, chat: Chat, row: Mapping[str, Any], *, ask: bool = False) -> Tokens:
    # The template writes the special tokens itself.
    return text_tokens(tokenizer, chat_text(tokenizer, chat, row, ask=ask), special=False)


def chat_text(tokenizer: Any, chat: Chat, row: Mapping[str, Any], *, ask: bool = False) -> str:
    """Return a chat through the template. With `ask`, it ends where the model's answer begins."""
    if not is_chat(chat):
        raise TypeError(f"a chat is {chat!r:.120}; expected a list of dicts with role and content")
    if not has_template(tokenizer):
        raise ValueError(
            "the data has chats, but the tokenizer has no chat template; set "
            "tokenizer.chat_template, or pass plain text"
        )
    messages = list(map(_message, chat))
    while ask and len(messages) > 1 and messages[-1]["role"] == "assistant":
        messages.pop()
    tools = row.get("tools")
    options = {"tools": (json.loads(tools) if isinstance(tools, str) else tools) or None}
    options |= row.get("chat_template_kwargs", {})
    return str(
        tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=ask, **options
        )
    )


def has_template(tokenizer: Any) -> bool:
    return bool(getattr(tokenizer, "chat_template", None))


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
    return [sequence for row in _sequences_by_row(batch) for sequence in row]


def _sequences_by_row(batch: Mapping[str, Any]) -> list[list[Tokens]]:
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


def _unboxed(value: Any) -> Any:
    """Return numpy's array of messages or strings as a list."""
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype.kind in "OU" else value


def _message(message: Mapping[str, Any]) -> dict[str, Any]:
    if "role" not in message and {"from", "value"} <= message.keys():
        role = _SHAREGPT_ROLES.get(message["from"], message["from"])
        return {"role": role, "content": message["value"]}
    # Templates ask whether a key is there, so a dataset's None must not stand in for it.
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def _is_tokens(value: Any) -> bool:
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) == 1 and len(value):
        value = value[:1].tolist()
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Integral)


def _listed(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_listed(item) for item in value] if isinstance(value, list | tuple) else value


def is_stream(data: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _shuffled(count: int, order: random.Random) -> Iterator[int]:
    """Yield a permutation by Fisher and Yates's method, in time and memory for what is drawn."""
    moved: dict[int, int] = {}
    for at in range(count):
        drawn = order.randrange(at, count)
        yield moved.get(drawn, drawn)
        moved[drawn] = moved.pop(at, at)


def _names_a_file(text: str) -> bool:
    """Count a missing file too, since recording its name as text would go unnoticed."""
    is_short = len(text) < 1000
    return is_short and (os.path.isfile(text) or _LIKE_A_FILE.fullmatch(text) is not None)


def _read(path: Path) -> Sequence[Any]:
    if path.suffix in (".csv", ".parquet", ".gz"):
        raise ValueError(f"{path} is not text, JSON or JSONL; open it with datasets.load_dataset")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeError as error:
        raise ValueError(f"{path} is not UTF-8 text") from error
    if path.suffix not in (".json", ".jsonl"):
        return [text]
    if path.suffix == ".json":
        try:
            whole = json.loads(text)
            return whole if isinstance(whole, list) else [whole]
        except ValueError:
            pass  # Files of JSON lines often have this suffix too.
    examples = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            examples += [json.loads(line)] if line.strip() else []
        except ValueError as error:
            raise ValueError(f"{path}, line {number}, is not JSON: {error}") from error
    return examples
