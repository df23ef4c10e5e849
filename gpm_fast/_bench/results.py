"""Rows as a table for people, and as data with the machine that they came from."""

import platform
import re
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

import torch

from gpm_fast import __version__
from gpm_fast._bench.contenders import PEERS
from gpm_fast._bench.measure import Row


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text(encoding="utf-8"))
    name = named[1] if named else platform.processor() or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {"gpm_fast": __version__, "python": platform.python_version()}
    found["torch"] = str(torch.__version__)
    return found | {dist.name: dist.version for dist in metadata.distributions(name="triton")}


def as_data(rows: Sequence[Row], device: torch.device) -> dict[str, object]:
    return {
        "hardware": hardware(device),
        "versions": versions(),
        "date": datetime.now(UTC).date().isoformat(),
        "rows": [asdict(row) for row in rows],
    }


def as_cells(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """A header and its rows. A peer's column holds its time divided by ours."""
    peers = [name for name in PEERS if any(name in row.peer_seconds for row in rows)]
    header = ["workload", "ms", "GB/s", "GFLOP/s", "of floor", *(f"vs {name}" for name in peers)]
    return header, [_cells(row, peers) for row in rows]


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    others = (row.peer_seconds.get(name) for name in peers)
    return [
        row.workload,
        f"{row.seconds * 1e3:.2f}",
        f"{row.bytes_moved / row.seconds / 1e9:.1f}",
        f"{row.operations / row.seconds / 1e9:.0f}",
        f"{row.floor_seconds / row.seconds:.0%}",
        *("-" if other is None else f"{other / row.seconds:.2f}×" for other in others),
    ]
