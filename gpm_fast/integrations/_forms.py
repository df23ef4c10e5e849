"""Says what each usual form of example is trained on, and what it asks of a model."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from json import JSONDecodeError
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from gpm_fast._warnings import CoverageWarning, some, warn
from gpm_fast.integrations._chats import (
    Chat,
    Message,
    from_json,
    has_template,
    is_chat,
    is_message,
    messages_in,
    rendered,
)
from gpm_fast.integrations._tokens import Tokens, is_tokens, sequences_by_row, text_tokens

Row = dict[str, Any]
Text = Tokens | str  # Plain text stays a string, since only a part of a long one is tokenised.

_PAIR, _OUTPUTS = ("chosen", "rejected"), ("output", "response")
_INSTRUCTION = ("instruction", "question", "input", "context")
_CHATS = ("messages", "conversations")
_COLUMNS = {"input_ids", "text", "instruction", *_CHATS, "prompt", *_PAIR}
_SPELT_CHAT = re.compile(
    r"""(?s)\s*\[\s*{.*["'](role|from)["']: ?["'](user|assistant|human|gpt)\b"""
)
_FORMS = (
    "a string, a chat, token ids, or a dict with text, messages, prompt and completion, "
    "instruction and output, chosen and rejected, or input_ids; for another column pass "
    "dataset[name]"
)


class Example(NamedTuple):
    """An item of the data, and its place for messages."""

    where: str
    value: Any
    continues: bool = False  # It is a later passage of a text file.


def is_one_example(value: Any) -> bool:
    """Return whether a list is a chat or tokens, and so no list of examples."""
    return is_chat(value) or is_tokens(value)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Raise any error of the block as one that opens with the place in the data."""
    try:
        yield
    except (MemoryError, ImportError):
        raise
    except Exception as error:
        kinds = {UnicodeError: "not UTF-8 text: ", JSONDecodeError: "not JSON: "}
        cause = next((text for kind, text in kinds.items() if isinstance(error, kind)), "")
        own = TypeError if isinstance(error, TypeError) else ValueError
        raise own(f"{where}: {cause}{str(error).strip()}") from error


class Reader:
    """Reads examples for one tokenizer, and keeps note of the text that their chats lose."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._losses: dict[str, list[str]] = {}

    def rows(self, example: Example) -> list[list[Text]]:
        """Return each row's sequences. A batch has several rows, and a packed row sequences."""
        with located(example.where):
            if not (row := _as_row(example.value)):
                return []
            if row.get("input_ids") is not None:
                return [[*own] for own in sequences_by_row(row)]
            return [[self._text(example, row, own) for own in _trained_on(row)]]

    def prompt(self, example: Example) -> Tokens:
        """Return the tokens that the model should continue, which are none for a blank example."""
        with located(example.where):
            value = example.value
            row = _as_row({"prompt": value} if isinstance(value, str) else value)
            asked = _asked(row) or next(iter(_pair(row)), None)
            if isinstance(asked, str) and has_template(self._tokenizer) and row.get("prompt"):
                asked = [_turn("user", asked)]
            if asked:
                return self._tokens(self._text(example, row, asked, ask=True))
        sequences = [sequence for own in self.rows(example) for sequence in own]
        with located(example.where):
            if len(sequences) > 1:
                raise ValueError("a prompt holds several sequences; pass them one by one")
            return self._tokens(sequences[0]) if sequences else []

    def warn_of_losses(self) -> None:
        if self._losses:
            names = dict.fromkeys(own[0] for own in self._losses.values())
            warn(
                CoverageWarning,
                f"{some([*self._losses])}: the chat's rendering lacks all or part of "
                f"{some([*names])}, which is therefore not recorded; if you train on that, set "
                "tokenizer.chat_template to the training's own, or pass the tokens",
            )

    def _tokens(self, text: Text) -> Tokens:
        return text_tokens(self._tokenizer, text) if isinstance(text, str) else text

    def _text(self, example: Example, row: Row, own: Any, *, ask: bool = False) -> Text:
        if isinstance(own, str):
            return own
        chat = messages_in(own)
        while ask and len(chat) > 1 and chat[-1]["role"] == "assistant":
            chat.pop()
        if row.get("system") and (system := _turn("system", row["system"])) not in chat:
            chat.insert(0, system)
        # Rows of plain strings are also for base models, which have no template.
        is_plain = not any(is_chat(cell) or is_message(cell) for cell in row.values())
        if is_plain and not has_template(self._tokenizer):
            return "\n\n".join(turn["content"] for turn in chat) + "\n\n" * ask
        text, lost = rendered(self._tokenizer, chat, row, ask=ask)
        if lost:
            self._losses[example.where] = lost
        return text_tokens(self._tokenizer, text, special=False)  # The template writes those.


def _as_row(example: Any) -> Row:
    """Return an example as a table's row, with None for blank cells. A blank row is empty."""
    if (example := _cell(example)) is None:
        return {}
    if isinstance(example, str):
        return {"text": example}
    if is_chat(example):
        return {"messages": example}
    if hasattr(example, "tolist") or is_tokens(example):
        return {"input_ids": example}
    if not isinstance(example, Mapping):
        raise TypeError(f"an example is {example!r:.120}; expected {_FORMS}")
    row = {key: _cell(value) for key, value in example.items()}
    for key in row.keys() & {*_CHATS, "prompt", "completion", *_PAIR}:
        # A table's cell holds a chat as JSON. Python's own spelling of one is refused here.
        if isinstance(own := row[key], str) and (key in _CHATS or _SPELT_CHAT.match(own)):
            row[key] = messages_in(from_json(own))
    return row if any(value is not None for value in row.values()) else {}


def _cell(value: Any) -> Any:
    """Return None for what tables hold in place of nothing, and numpy's objects as Python's."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OU":
        value = value.tolist()
    if isinstance(value, list | tuple | str):
        return value if (value.strip() if isinstance(value, str) else value) else None
    is_nan = isinstance(value, float) and value != value
    return None if is_nan or type(value).__name__ == "NAType" else value


def _first_of(row: Row, *keys: str) -> Any:
    return next((row[key] for key in keys if row.get(key) is not None), None)


def _turn(role: str, content: Any) -> Message:
    return {"role": role, "content": _string(content)}


def _string(value: Any) -> str:
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"found {value!r:.120} in place of a text; expected {_FORMS}")
    return "" if value is None else str(value)


def _asked(row: Row) -> str | Chat | None:
    """Return what comes before a row's answer: a text, a chat, or Alpaca's instruction as one."""
    if (prompt := row.get("prompt")) is not None and not is_chat(prompt):
        return [_turn("user", prompt)] if row.get("system") else _string(prompt)
    if (chat := _first_of(row, "prompt", *_CHATS)) is not None:
        return messages_in(chat)
    return _instruction(row) if _first_of(row, "instruction") or _pair(row) else None


def _pair(row: Row) -> list[Any]:
    """Return a preference's answers, or none if its columns only label another text."""
    answers = [row[key] for key in _PAIR if row.get(key) is not None]
    has_other = row.keys() & {"text", "completion", *_CHATS, *_OUTPUTS}
    are_labels = all(
        isinstance(own, Number) or (has_other and isinstance(own, str) and not own.split()[1:])
        for own in answers
    )
    return [] if are_labels or not row.keys() >= {*_PAIR} else answers


def _instruction(row: Row) -> Chat:
    keys = _INSTRUCTION if _has_whole_text(row) else (*_INSTRUCTION, "text")
    parts = [_string(row[key]) for key in keys if row.get(key) is not None]
    history = from_json(row.get("history")) or ()
    earlier = [zip(("user", "assistant"), pair, strict=True) for pair in history]
    turns = [_turn(*turn) for pair in earlier for turn in pair]
    return [*turns, _turn("user", "\n\n".join(parts))] if parts else [*turns]


def _has_whole_text(row: Row) -> bool:
    """Return whether `text` has the answer too, as Alpaca's does, and so is no mere input."""
    text = _string(row.get("text"))
    parts = (row.get("instruction"), _first_of(row, *_OUTPUTS, "chosen"))
    return bool(text) and all(str(own).strip() in text for own in parts if own is not None)


def _trained_on(row: Row) -> list[str | Chat]:
    """Return a row's texts or chats. The order of the forms is that in which trainers read them."""
    if answers := _pair(row):
        system = [_turn("system", row["system"])] if row.get("system") else None
        return [_answered(_asked(row) or system, answer) for answer in answers]
    if (chat := _first_of(row, *_CHATS)) is not None:
        chat, answer = messages_in(chat), row.get("completion")
        is_there = answer in (chat[-1:], chat[-1].get("content"))
        return [chat if is_there else _answered(chat, answer)]
    if {"prompt", "completion"} <= row.keys() and _first_of(row, "prompt", "completion"):
        return [_answered(_asked(row), row["completion"])]
    if "instruction" in row and row.keys() & _OUTPUTS and not _has_whole_text(row):
        return [_answered(_instruction(row), _first_of(row, *_OUTPUTS))]
    if row.get("text") is not None:
        return [_string(row["text"])]
    if any(row[key] is None for key in row.keys() & _COLUMNS):
        return []
    raise TypeError(f"an example has the keys {list(row)}; expected {_FORMS}")


def _answered(prompt: str | Chat | None, answer: Any) -> str | Chat:
    """Return a prompt joined with its answer, as a chat if either is one."""
    answer = [answer] if is_message(answer) else answer
    if not (is_chat(prompt) or is_chat(answer)):
        return _string(prompt or None) + _string(answer)
    asked: Chat = [_turn("user", prompt)] if isinstance(prompt, str) else prompt or []
    if not is_chat(answer):
        return asked if answer is None else [*asked, _turn("assistant", answer)]
    # The answers of many preference sets are whole chats, which repeat the prompt.
    question = next((turn for turn in asked if turn["role"] == "user"), asked and asked[0])
    return chat if question in (chat := messages_in(answer)) else [*asked, *chat]
