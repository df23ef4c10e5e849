"""Plumbing: tables and sizes as plain text, and the atomic replacement of a file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def printable(text: str) -> str:
    """Return the text with control characters spelt out, so that a terminal obeys none."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def format_bytes(count: float) -> str:
    """Return a size with three digits, in powers of 1,000."""
    power = min((len(str(round(count))) - 1) // 3, 4)
    return f"{float(f'{count / 1000**power:.3g}'):g} {' kMGT'[power].strip()}B"


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table with its first column aligned to the left, and the others to the right."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *map(str.rjust, cells, others)]).rstrip()
        for name, *cells in lines
    )


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a draft to write. It replaces the target once it has reached the disk."""
    # A private folder hides the draft, and the writer's own, even if a kill leaves them behind.
    with TemporaryDirectory(prefix="_gpm_draft_", dir=target.parent) as folder:
        yield (draft := Path(folder, "draft"))
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        draft.chmod(0o600)
        draft.replace(target)
