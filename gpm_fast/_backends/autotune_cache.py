"""The autotuner's times on disk, in one JSON file for each device and set of versions."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import torch

from gpm_fast._machine import hardware, versions

Seconds = dict[str, float]  # by candidate


class TimingCache:
    """Its entries are only hints, so a file that cannot be read or written does no harm."""

    def __init__(self, device: torch.device) -> None:
        self._owner = {"hardware": hardware(device), "versions": versions()}
        digest = hashlib.sha256(json.dumps(self._owner).encode()).hexdigest()[:16]
        base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpm_fast")
        self._path = Path(os.environ.get("GPM_FAST_CACHE_DIR") or base, f"choices-{digest}.json")

    def get(self, key: str) -> Seconds:
        entry = self._read().get(key)
        if isinstance(entry, dict) and all(type(t) is float and t > 0 for t in entry.values()):
            return entry
        return {}

    def put(self, key: str, seconds: Seconds) -> None:
        text = json.dumps(self._owner | {"seconds": self._read() | {key: seconds}}, indent=1)
        draft = self._path.with_suffix(f".{uuid4().hex}")  # other processes may be writing too
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            try:
                draft.write_text(text, encoding="utf-8")
                draft.replace(self._path)
            finally:
                draft.unlink(missing_ok=True)

    def _read(self) -> dict[str, object]:
        try:
            return dict(json.loads(self._path.read_bytes())["seconds"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}
