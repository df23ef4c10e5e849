"""Draws examples from whatever holds them: a list, a data set, a stream or files."""

import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gpm_fast.integrations import _files
from gpm_fast.integrations._forms import Example, is_one_example

_CHARACTERS_PER_TOKEN = 64  # So many of a file are held for each token that is wanted.
_LOOKED_AT = 8  # So many items decide whether a list holds paths or texts.
_PATH = re.compile(r"[\w.~:*-]*([/\\][\w.~*/\\-]*|\.[a-z]\w*)", re.ASCII)


def examples_in(
    data: Any, label: str, order: random.Random, tokens: int | None, passage: int
) -> Iterator[Example]:
    """Yield the examples, shuffled unless they come from a stream, since data is often sorted.

    `tokens` is how many are wanted. A text file comes in passages of about `passage` characters,
    or with 0 by lines.
    """
    data = _as_collection(data, label)
    is_indexed = hasattr(data, "__len__") and hasattr(data, "__getitem__") and not is_stream(data)
    if not (is_indexed or isinstance(data, Iterable)):
        raise TypeError(f"{label} is a {type(data).__name__}; expected a list, dataset or file")
    rest = (data[index] for index in range(len(data))) if is_indexed else iter(data)
    first = list(islice(rest, _LOOKED_AT))
    if _are_paths(first):
        # A set or a glob has no order of its own, and a seed must give one sample.
        files = _files.files_in(sorted(map(str, chain(first, rest))))
        read = partial(_files.read, files, passage)
        room = _CHARACTERS_PER_TOKEN * (tokens or 0)
        return _files.in_random_order(read, room, order) if room else read()
    if is_indexed:
        return (Example(f"{label}[{at}]", data[at]) for at in _shuffled(len(data), order))
    return (Example(f"{label}[{at}]", value) for at, value in enumerate(chain(first, rest)))


def is_stream(data: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _as_collection(data: Any, label: str) -> Any:
    if isinstance(data, str | os.PathLike):
        # A single word is more likely a data set's name than all that should be recorded.
        return [Path(data) if re.fullmatch(r"[!-~]+", str(data)) else data]
    if isinstance(data, Mapping):
        if data and all(hasattr(split, "column_names") for split in data.values()):
            raise TypeError(f"{label} has the splits {list(data)}; pass one of them")
        texts = data.get("text")
        return [{"text": text} for text in texts] if isinstance(texts, list) else [data]
    if hasattr(data, "iloc"):  # Its brackets take labels, and not positions.
        return data.to_dict("records") if data.ndim == 2 else data.tolist()
    return [data] if is_one_example(data) else data


def _are_paths(items: list[Any]) -> bool:
    """Count missing files too, since recording their names as text would go unnoticed."""
    names = [item for item in items if isinstance(item, str) and _is_like_a_path(item)]
    return (
        any(isinstance(item, os.PathLike) for item in items)
        or any(re.search(r"\w[./]\w", name) and os.path.exists(name) for name in names)
        or 0 < len(names) == len(items)
    )


def _is_like_a_path(text: str) -> bool:
    if not 0 < len(text) < 1000:
        return False
    is_data_file = re.fullmatch(r".*\.\w+", text) and _files.format_of(Path(text))
    return bool(is_data_file or _PATH.fullmatch(text) or os.path.exists(text))


def _shuffled(count: int, order: random.Random) -> Iterator[int]:
    """Yield a permutation by Fisher and Yates's method, in time and memory for what is drawn."""
    moved: dict[int, int] = {}
    for at in range(count):
        drawn = order.randrange(at, count)
        yield moved.get(drawn, drawn)
        moved[drawn] = moved.pop(at, at)
