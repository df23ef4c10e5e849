"""A study's folder: its finished runs, its summary and its plot."""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout
from matplotlib.figure import Figure
from tqdm import tqdm

from studies.inputs import InputError, reading
from studies.provenance import provenance

Result = dict[str, Any]
Settings = TypeVar("Settings")  # a dataclass with all that decides a run's result


class Store:
    def __init__(self, folder: Path) -> None:
        self._folder, self._runs = folder, folder / "runs.jsonl"
        self._provenance = provenance()

    def results(
        self, title: str, runs: Sequence[Settings], run: Callable[[Settings], Result]
    ) -> list[Result]:
        """Each run's result, computing those that no process has finished."""
        keyed = {_key(settings): settings for settings in runs}
        self.create()
        kept = len(keyed.keys() & self._finished().keys())
        with tqdm(desc=f"{title} ({kept} kept)", total=len(keyed), unit="run") as bar:
            # First take what is free, then wait for the rest. A process that dies frees its lock.
            for patience in (0, -1):
                for key in list(keyed):
                    with suppress(Timeout), self._lock(key).acquire(patience, poll_interval=1):
                        if key not in self._finished():
                            self._keep(key, run(keyed[key]))
                        del keyed[key]
                        bar.update()
        finished = self._finished()
        return [finished[_key(settings)] for settings in runs]

    def create(self) -> None:
        try:
            (self._folder / ".locks").mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write to {self._folder}: {error.strerror}") from error

    def publish(self, options: Any, summary: Result, figure: Figure | None = None) -> None:
        whole = {"options": asdict(options), **summary, "machine": self._provenance}
        with self._lock("folder"):
            _replace(self._folder / "summary.json", json.dumps(whole, indent=1) + "\n")
            if figure:
                figure.savefig(self._folder / "plot.png", dpi=100)
        print(f"The results are in {self._folder}")

    def _lock(self, name: str) -> FileLock:
        return FileLock(self._folder / ".locks" / hashlib.sha256(name.encode()).hexdigest()[:16])

    def _text(self) -> str:
        return self._runs.read_text(encoding="utf-8") if self._runs.exists() else ""

    def _finished(self) -> dict[str, Result]:
        with reading(self._runs):
            runs = [json.loads(line) for line in self._text().splitlines()]
            if not all(isinstance(r, dict) and {"settings", "result"} <= r.keys() for r in runs):
                raise ValueError("a line is not a run")
        return {json.dumps(run["settings"], sort_keys=True): run["result"] for run in runs}

    def _keep(self, key: str, result: Result) -> None:
        run = {"settings": json.loads(key), "result": result, "machine": self._provenance}
        with self._lock("folder"):
            _replace(self._runs, self._text() + json.dumps(run) + "\n")


def _key(settings: Any) -> str:
    return json.dumps(asdict(settings), sort_keys=True)


def _replace(path: Path, text: str) -> None:
    """A reader, or a crash, sees the old file or the new one."""
    draft = path.with_suffix(".draft")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
