"""The one file of results: a record and a log for each task of each command, and a summary."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile

from gpu_check.summary import FINISHED, Record, summarize

NAME = "gpu-check.zip"
_LOG_BYTES = 256 << 10  # of each log's start and of its end


class Archive:
    """The archive in `folder`. It keeps what earlier commands put there."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / NAME
        self._members = _read(self.path) if self.path.exists() else {}

    def add(self, record: Record, log: bytes) -> None:
        """Add a task's record and log, or replace those that it had so far."""
        if len(log) > 2 * _LOG_BYTES:
            log = log[:_LOG_BYTES] + b"\n[left out]\n" + log[-_LOG_BYTES:]
        stem = f"{record['command']}/{record['task']}"
        self._members[f"{stem}.json"] = json.dumps(record, indent=1).encode()
        self._members[f"{stem}.log"] = log
        summary = "\n".join(summarize(_latest(_records(self._members)).values())) + "\n"
        # The rename leaves a whole archive, whenever the command is killed.
        draft = self.path.with_name(f"{NAME}.draft")
        with ZipFile(draft, "w", ZIP_DEFLATED, compresslevel=1) as archive:
            for name, content in (self._members | {"summary.txt": summary.encode()}).items():
                archive.writestr(name, content)
        draft.replace(self.path)


def records_in(folder: Path) -> dict[str, Record]:
    """Return each task's latest record, from all the archives that were gathered in `folder`."""
    archives = sorted(folder.glob("gpu-check*.zip"))
    return _latest(record for path in archives for record in _records(_read(path)))


def _latest(records: Iterable[Record]) -> dict[str, Record]:
    """A task that was cut short does not hide a finished run of the same sources."""
    found: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: (record["command"], record["began"])):
        old = found.get(record["task"])
        is_better = old and old["outcome"] in FINISHED and old["sources"] == record["sources"]
        if record["outcome"] in FINISHED or not is_better:
            found[record["task"]] = record
    return found


def _records(members: dict[str, bytes]) -> list[Any]:
    return [json.loads(text) for name, text in members.items() if name.endswith(".json")]


def _read(path: Path) -> dict[str, bytes]:
    try:
        with ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    except BadZipFile as error:
        raise ValueError(f"{path} is damaged ({error}); move it away") from error
