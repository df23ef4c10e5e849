"""Draws examples from whatever holds them: a list, a data set, a stream or files."""

import heapq
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from gpm_fast.integrations import _files
from gpm_fast.integrations._forms import Example, is_one_example

_CHARACTERS_PER_TOKEN = 64  # So many of a file are held for each token that is wanted.
_LOOKED_AT = 8  # So many items decide whether a list holds paths or texts.
_PATH = re.compile(
    r"(~|\.\.?|[a-z]:|/[\w.-]+)[/\\].*"  # It starts at a root,
    r"|[^\W\d][\w.-]*([/\\][\w.*-]+)+/?"  # or joins names by slashes,
    rf"|\S+\.({'|'.join(own[1:] for own in _files.FORMATS)}|gz)",  # or has a suffix of data.
    re.IGNORECASE,
)
_NAME = re.compile(r"[a-z][\w.-]*|\S*/\S*")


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
    if _names_files(first):
        read = partial(_files.read, _files.files_in(chain(first, rest)), passage)
        room = _CHARACTERS_PER_TOKEN * (tokens or 0)
        return in_random_order(read, room, order) if room else read()
    if is_indexed:
        return (Example(f"{label}[{at}]", data[at]) for at in _shuffled(len(data), order))
    return (Example(f"{label}[{at}]", value) for at, value in enumerate(chain(first, rest)))


def is_stream(data: Any) -> bool:
    return any(kind.__name__ == "IterableDataset" for kind in type(data).__mro__)


def _as_collection(data: Any, label: str) -> Any:
    if isinstance(data, str | os.PathLike):
        return [Path(data) if _is_path(str(data).replace(" ", "_")) else data]
    if isinstance(data, Mapping):
        if data and all(hasattr(split, "column_names") for split in data.values()):
            raise TypeError(f"{label} has the splits {list(data)}; pass one of them")
        texts = data.get("text")
        return [{"text": text} for text in texts] if isinstance(texts, list) else [data]
    if hasattr(data, "iloc"):  # Its brackets take labels, and not positions.
        return data.to_dict("records") if data.ndim == 2 else data.tolist()
    return [data] if is_one_example(data) else data


def _names_files(items: list[Any]) -> bool:
    """Return whether half of the items are paths, or the only one is like a data set's name."""
    if len(items) == 1 and isinstance(items[0], str) and _NAME.fullmatch(items[0]):
        return True
    return 0 < len(items) <= 2 * sum(map(_is_path, items))


def _is_path(item: Any) -> bool:
    """Count a missing file too, since recording its name as text would go unnoticed."""
    if not isinstance(item, str):
        return isinstance(item, os.PathLike)
    return len(item) < 1000 and bool(_PATH.fullmatch(item) or os.path.exists(item))


def in_random_order(
    examples: Callable[[], Iterable[Example]], room: int, order: random.Random
) -> Iterator[Example]:
    """Yield a stream shuffled as a whole, since files are often sorted.

    Each example gets a random key, and a pass keeps the lowest keys that fit in `room` characters.
    If those do not satisfy the reader, another pass with more room goes on from there.
    """
    seed, floor = order.random(), 0.0
    while floor < 1:
        keys, kept, held, ceiling = random.Random(seed), list[tuple[float, int, Example]](), 0, 1.0
        for example in examples():
            if floor <= (key := keys.random()) < ceiling:
                heapq.heappush(kept, (-key, size := len(str(example)), example))
                held += size
                while held > room and len(kept) > 1:
                    dropped, size, _ = heapq.heappop(kept)
                    ceiling, held = -dropped, held - size
        yield from (example for *_, example in sorted(kept, reverse=True))
        floor, room = ceiling, 4 * room


def _shuffled(count: int, order: random.Random) -> Iterator[int]:
    """Yield a permutation by Fisher and Yates's method, in time and memory for what is drawn."""
    moved: dict[int, int] = {}
    for at in range(count):
        drawn = order.randrange(at, count)
        yield moved.get(drawn, drawn)
        moved[drawn] = moved.pop(at, at)
