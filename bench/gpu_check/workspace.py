"""The folder in which the package is staged and built, apart from the machine's own packages."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib import metadata
from pathlib import Path
from typing import Any

from gpu_check.summary import Record, Row
from gpu_check.supervisor import Supervised

ROOT = Path(__file__).resolve().parents[2]
NO_GPU = 69  # the exit status of a task that finds none

_BUILT = ("_native*", "*.build-error")
_MARGIN = 1.03  # A smaller lead over the default may be noise.
_LONGEST_QUERY = 10  # seconds


@dataclass(frozen=True)
class Workspace:
    folder: Path
    out: Path
    rehearse: bool
    commit: str | None = None

    @property
    def site(self) -> Path:
        """The folder from which all tasks import the package."""
        return self.folder / "site"

    @property
    def installed(self) -> Path:
        """The folder into which pip builds. Later commands reuse its native modules."""
        return self.folder / "installed"

    def stage(self) -> None:
        """Copy the Python sources, which are all that Triton and cuBLAS need."""
        shutil.rmtree(self.site, ignore_errors=True)
        left_out = shutil.ignore_patterns("__pycache__", *_BUILT)
        shutil.copytree(ROOT / "gpm_fast", self.site / "gpm_fast", ignore=left_out)

    def is_built(self) -> bool:
        stamp = self.installed / "stamp"
        return stamp.exists() and stamp.read_text(encoding="utf-8") == self._build_digest

    def take_build(self, is_complete: bool) -> None:
        """Add the native modules, or the notes on why they failed, to the staged package."""
        for path in (p for name in _BUILT for p in self.installed.glob(f"gpm_fast/**/{name}")):
            shutil.copy(path, self.site / path.relative_to(self.installed))
        if is_complete:
            (self.installed / "stamp").write_text(self._build_digest, encoding="utf-8")

    def take_tilings(self, records: Iterable[Record]) -> None:
        """Make the fastest tilings of a sweep of these very sources the staged package's."""
        sources = self.provenance["sources"]
        own = [r for r in records if r["part"] == "sweep" and r["sources"] == sources]
        write_tilings([row for record in own for row in record["rows"]], self.site / "gpm_fast")

    def environment(self, scratch: Path) -> dict[str, str]:
        """Return a task's variables. Each task autotunes afresh, so no old time chooses for it."""
        overriding = ("GPM_FAST_BACKEND", "TRITON_INTERPRET")
        found = {name: value for name, value in os.environ.items() if name not in overriding}
        paths = [self.site, ROOT / "bench", *[ROOT / "tests"] * self.rehearse]
        given = (Path(p).resolve() for p in found.get("PYTHONPATH", "").split(os.pathsep) if p)
        found["PYTHONPATH"] = os.pathsep.join(map(str, [*paths, *given]))
        found |= {"PYTHONUNBUFFERED": "1", "GPM_FAST_CACHE_DIR": str(scratch / "autotune")}
        if self.rehearse:
            found |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
        return found

    @cached_property
    def provenance(self) -> dict[str, Any]:
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        name, _, driver = ("" if self.rehearse else _output(*query)).partition(", ")
        versions = {"python": platform.python_version()}
        for package in ("torch", "triton"):
            versions[package] = next((d.version for d in metadata.distributions(name=package)), "")
        versions["nvcc"] = _output("nvcc", "--version").partition("release ")[2].partition(",")[0]
        versions["driver"] = driver.partition("\n")[0]
        return {
            "hardware": "simulated GPU" if self.rehearse else name or "unknown",
            "versions": {what: version for what, version in versions.items() if version},
            "commit": self.commit or _output("git", "describe", "--always", "--dirty") or "unknown",
            "sources": _digest(["gpm_fast/**/*.py", "csrc/**/*.*"]),
            "rehearsal": self.rehearse,
        }

    @cached_property
    def _build_digest(self) -> str:
        tools = [sys.version, self.provenance["versions"].get("nvcc"), self.rehearse]
        flags = sorted(item for item in os.environ.items() if item[0].startswith("GPM_FAST_"))
        return f"{_digest(['setup.py', 'pyproject.toml', 'csrc/**/*.*'])} {tools} {flags}"


def write_tilings(rows: Iterable[Row], package: Path) -> None:
    """Enter the fastest of a sweep's tilings for each configuration in the package's table."""
    path = package / "_backends/tuned.json"
    settings = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    timed = (row for row in rows if "seconds" in row)
    for row in sorted(timed, key=lambda r: -r["seconds"] * (1 if r.get("is_default") else _MARGIN)):
        settings.setdefault(f"{row['backend']} sm_{row['arch']}", {})[row["key"]] = row["tiling"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def _digest(patterns: list[str]) -> str:
    digest = hashlib.sha256()
    for path in sorted(path for pattern in patterns for path in ROOT.glob(pattern)):
        digest.update(bytes(path.relative_to(ROOT)) + path.read_bytes())
    return digest.hexdigest()[:16]


def _output(*words: str) -> str:
    """Return what a program prints; nothing if it is missing, fails or hangs."""
    if not shutil.which(words[0]):
        return ""
    with tempfile.TemporaryFile("w+") as output:
        process = Supervised(words, cwd=ROOT, stdout=output, stderr=subprocess.DEVNULL)
        end = time.monotonic() + _LONGEST_QUERY
        while process.poll() is None and time.monotonic() < end:
            time.sleep(0.01)
        process.stop()
        output.seek(0)
        return output.read().strip() if process.poll() == 0 else ""
