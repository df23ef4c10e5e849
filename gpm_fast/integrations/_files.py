"""Streams the examples of local files, which `datasets` opens and decompresses."""

import glob
import io
import json
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TextIO

from gpm_fast.integrations._forms import Example, is_one_example, located

_TEXT = (".txt", ".md", ".rst")
FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *_TEXT)
_NOTES = ("readme", "license", "requirements")
_LONGEST_PROMPT = 1 << 22


def files_in(paths: Iterable[Any]) -> list[Path]:
    """Return each file, and each folder's files. All are checked before any is read."""
    files: list[Path] = []
    for given in paths:
        if not isinstance(given, str | os.PathLike):
            raise TypeError(f"a list of paths holds {given!r:.120}; expected paths alone")
        if os.path.isdir(path := Path(os.path.expanduser(given))):
            files += (own for own in path.rglob("*") if own.is_file() and _is_data(own, path))
        elif os.path.exists(path):
            files.append(path)
        else:
            raise FileNotFoundError(
                f"there is no file or folder {str(given)!r:.200}; give a text as [{{'text': ...}}],"
                " and a data set as datasets.load_dataset(name, split=..., streaming=True)"
            )
    return sorted(files)  # A set or a glob has no order, and a seed must give one sample.


def read(files: Iterable[Path], passage: int) -> Iterator[Example]:
    """Yield the examples in order. Text comes in passages of about so many characters, or lines."""
    from datasets import StreamingDownloadManager  # The import takes a second.

    archives = StreamingDownloadManager()
    for path in files:
        with located(str(path)):
            for url in archives.iter_files(archives.extract(str(path.absolute()))):
                if not url.startswith("zip://"):
                    yield from _read(path, url, passage)
                elif _is_data(member := path / url.partition("::")[0][len("zip://") :], path):
                    yield from _read(member, url, passage)


def _read(path: Path, url: str, passage: int) -> Iterator[Example]:
    from datasets.utils.file_utils import xopen

    if (kind := _format_of(path)) in (".csv", ".tsv"):
        yield from _numbered(path, _table(url, "," if kind == ".csv" else "\t"))
    elif kind == ".parquet":
        yield from _numbered(path, _stream("parquet", url, batch_size=256))
    else:
        # The text loader holds a whole line, and ignores a compressed file's encoding.
        with io.TextIOWrapper(xopen(url, "rb"), "utf-8-sig") as file:
            if kind in (None, *_TEXT):
                yield from _passages(path, file, passage)
            else:
                yield from _json_values(path, file, may_span_lines=kind == ".json")


def _format_of(path: Path) -> str | None:
    """Return the last suffix that names a format. That of a compression may follow it."""
    return next((s.lower() for s in reversed(path.suffixes) if s.lower() in FORMATS), None)


def _is_data(path: Path, folder: Path) -> bool:
    """Return whether to read a file of a folder or an archive, or refuse one of no known format."""
    is_note = path.stem.lower() in _NOTES and _format_of(path) in (None, *_TEXT)
    if is_note or any(part.startswith(".") for part in path.relative_to(folder).parts):
        return False
    if not _format_of(path):
        raise ValueError(
            f"{path} is none of {', '.join(FORMATS)}; list the files to read, or open them with "
            "datasets.load_dataset or datasets.load_from_disk"
        )
    return True


def _numbered(path: Path, rows: Iterable[Any]) -> Iterator[Example]:
    return (Example(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))


def _stream(loader: str, url: str, **options: Any) -> Iterator[dict[str, Any]]:
    from datasets import IterableDataset

    # load_dataset would report to the network, and the usual cache would keep a lock for each file.
    with TemporaryDirectory() as cache:
        load = getattr(IterableDataset, f"from_{loader}")
        rows = load(glob.escape(url), cache_dir=cache, **options)
    yield from rows


def _table(url: str, separator: str) -> Iterator[dict[str, str]]:
    """Yield the cells as they are written, so that "007" and "NA" stay text."""
    # With a header, pandas would take a cell too many for an index, and drop it in silence.
    load = partial(_stream, "csv", url, sep=separator, header=None, na_filter=False)
    names = [str(name).strip() for name in next(load()).values()]
    rows = load(converters=dict.fromkeys(range(len(names)), str))
    next(rows)
    for number, row in enumerate(rows, 1):
        if separator == "\t" and any("\t" in own and "\n" in own for own in row.values()):
            raise ValueError(
                f"a quote that opens in row {number} takes in the rows after it; open the file "
                'with datasets.load_dataset("csv", sep="\\t", quoting=csv.QUOTE_NONE, ...)'
            )
        yield dict(zip(names, row.values(), strict=True))


def _passages(path: Path, file: TextIO, size: int) -> Iterator[Example]:
    if not size:
        for number, line in enumerate(iter(partial(file.readline, _LONGEST_PROMPT), ""), 1):
            if len(line) == _LONGEST_PROMPT:
                raise ValueError(f"line {number} is too long for a prompt; put one on each line")
            yield Example(f"{path}, line {number}", line.strip())
        return
    number, rest, continues = 1, "", False
    while text := rest + (new := file.read(size)):
        end = max(map(text.rfind, " \n")) if len(new) == size else 0
        text, rest = (text[:end], text[end:]) if end > size // 2 else (text, "")
        yield Example(f"{path}, line {number}", text, continues)
        number, continues = number + text.count("\n"), True


def _json_values(path: Path, file: TextIO, *, may_span_lines: bool) -> Iterator[Example]:
    """Yield each line's value, or the items of a file that is one array.

    The JSON loader of `datasets` fits all rows to one schema: it fails on null rows and bare chats,
    and turns the message "7" into a number.
    """
    for number, line in enumerate(file, 1):
        try:
            value = json.loads(line.strip() or "null")
        except json.JSONDecodeError as error:
            if not may_span_lines:
                raise ValueError(f"line {number} is not JSON: {error.msg}") from error
            value = json.loads("\n" * (number - 1) + line + file.read())
        if may_span_lines and isinstance(value, list) and not is_one_example(value):
            yield from _numbered(path, value)
        else:
            yield Example(f"{path}, line {number}", value)
