"""Streams the examples of local files, which `datasets` opens, decompresses and parses."""

import glob
import heapq
import json
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from gpm_fast.integrations._forms import Example, is_one_example, located

_JSON_LINES, _TEXT = (".jsonl", ".ndjson"), (".txt", ".md", ".rst")
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_FORMATS = (*_JSON_LINES, ".json", *_SEPARATORS, ".parquet", *_TEXT)
_NOT_DATA = (".", "README", "LICENSE")
_CHUNK_BYTES = 1 << 18


def format_of(path: Path) -> str | None:
    """Return the last suffix that names a format. That of a compression may follow it."""
    return next((s.lower() for s in reversed(path.suffixes) if s.lower() in _FORMATS), None)


def files_in(paths: Iterable[Any]) -> list[Path]:
    """Return each file, and each folder's files. All are checked before any is read."""
    files: list[Path] = []
    for path in (Path(own).expanduser() for own in paths):
        if os.path.isdir(path):
            found = (own.relative_to(path) for own in sorted(path.rglob("*")) if own.is_file())
            files += [path / f for f in found if not any(p.startswith(_NOT_DATA) for p in f.parts)]
        elif os.path.exists(path):
            files.append(path)
        else:
            raise FileNotFoundError(
                f"there is no file or folder {str(path)!r:.200}; give a text as [{{'text': ...}}], "
                "and a data set as datasets.load_dataset(name, split=..., streaming=True)"
            )
    if odd := next((path for path in files if not format_of(path)), None):
        raise ValueError(
            f"{odd} is none of {', '.join(_FORMATS)}; give plain text as [path.read_text()], and "
            "open other formats with datasets.load_dataset or datasets.load_from_disk"
        )
    return files


def read(files: Iterable[Path], passage: int) -> Iterator[Example]:
    """Yield the examples in order. Text comes in passages of about so many characters, or lines."""
    for path in files:
        with located(str(path)):
            kind = format_of(path)
            if kind in _TEXT:
                yield from _passages(path, passage)
            elif kind in (".json", *_JSON_LINES):
                yield from _json_values(path, may_be_one_value=kind == ".json")
            elif kind in _SEPARATORS:
                yield from _numbered(path, _csv_rows(path, _SEPARATORS[kind]))
            else:
                yield from _numbered(path, _stream("parquet", path, batch_size=256))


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


def _stream(loader: str, path: Path, **options: Any) -> Iterator[dict[str, Any]]:
    from datasets import IterableDataset  # The import takes a second, and only files need it.

    # load_dataset would report to the network, and the usual cache would keep a lock for each file.
    with TemporaryDirectory() as cache:
        load = getattr(IterableDataset, f"from_{loader}")
        rows = load(glob.escape(str(path.absolute())), cache_dir=cache, **options)
    yield from rows


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    rows = _stream("text", path, encoding="utf-8-sig", keep_linebreaks=True, chunksize=_CHUNK_BYTES)
    return enumerate((row["text"] for row in rows), 1)


def _numbered(path: Path, rows: Iterable[Any]) -> Iterator[Example]:
    return (Example(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _passages(path: Path, size: int) -> Iterator[Example]:
    if not size:
        yield from (Example(f"{path}, line {n}", line.strip()) for n, line in _lines(path))
        return
    first, text = 1, ""
    for number, line in _lines(path):
        if len(text := text + line) >= size:
            yield Example(f"{path}, line {first}", text, continues=first > 1)
            first, text = number + 1, ""
    yield Example(f"{path}, line {first}", text, continues=first > 1)


def _json_values(path: Path, *, may_be_one_value: bool) -> Iterator[Example]:
    """Yield each line's value, or the items of a file that is one value.

    The JSON loader of `datasets` fits all rows to one schema: it fails on null rows and bare chats,
    and turns the message "7" into a number.
    """
    lines = ((number, line) for number, line in _lines(path) if line.strip())
    first = next(lines, (1, "{}"))
    # Dataset.to_json writes an object on each line, whatever the suffix.
    if may_be_one_value and not re.fullmatch(r"\s*{.*}\s*", first[1]):
        whole = json.loads("".join(line for _, line in _lines(path)))
        is_list = isinstance(whole, list) and not is_one_example(whole)
        yield from _numbered(path, whole if is_list else [whole])
        return
    for number, line in chain([first], lines):
        try:
            yield Example(f"{path}, line {number}", json.loads(line))
        except json.JSONDecodeError as error:
            raise ValueError(f"line {number} is not JSON: {error.msg}") from error


def _csv_rows(path: Path, separator: str) -> Iterator[dict[str, str]]:
    """Yield the cells as they are written, so that "007" and "NA" stay text."""
    # With a header, pandas would take a cell too many for an index, and drop it in silence.
    options = {"sep": separator, "header": None, "na_filter": False}
    names = [str(name).strip() for name in next(_stream("csv", path, **options)).values()]
    rows = _stream("csv", path, converters=dict.fromkeys(range(len(names)), str), **options)
    next(rows)
    for row in rows:
        yield dict(zip(names, row.values(), strict=True))
