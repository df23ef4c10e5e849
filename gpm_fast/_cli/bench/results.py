"""The benchmark's results: one kind of row, as a table for people and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any

import torch

from gpm_fast._timing import hardware, versions
from gpm_fast._utils import format_table

# These are gpm_fast too, so "fastest" leaves them out.
_OWN_PEERS = ("project_", "attach", "gpm_fast.AdamW")


@dataclass(kw_only=True)
class Row:
    """One workload's median times, in seconds. What was not measured for it is None."""

    workload: str
    kernels: list[str] = field(default_factory=list)
    seconds: float
    bytes_moved: int | None = None  # by one read and one write
    operations: int | None = None
    floor_seconds: float | None = None
    unprotected_seconds: float | None = None
    state_bytes: int | None = None  # of the optimiser
    peer_seconds: dict[str, float]
    failed_peers: dict[str, str] = field(default_factory=dict)
    quality: str | None = None  # of a basis update's result

    @property
    def fastest_peer(self) -> str | None:
        others = (name for name in self.peer_seconds if name not in _OWN_PEERS)
        return min(others, key=self.peer_seconds.__getitem__, default=None)

    def speed_up(self, peer: str) -> float:
        """Return the peer's time divided by ours."""
        return self.peer_seconds[peer] / self.seconds

    def cells(self) -> dict[str, str]:
        """Return the row's text in each column for which it has a figure."""
        cells = {"workload": self.workload, "ms": f"{self.seconds * 1e3:.2f}"}
        if self.bytes_moved and self.operations and self.floor_seconds:
            cells["GB/s"] = f"{self.bytes_moved / self.seconds / 1e9:.1f}"
            cells["GFLOP/s"] = f"{self.operations / self.seconds / 1e9:.0f}"
            cells["of floor"] = f"{self.floor_seconds / self.seconds:.0%}"
        if fastest := self.fastest_peer:
            cells["vs fastest"] = f"{self.speed_up(fastest):.2f}×"
        if self.quality:  # Each basis update has another peer, so one column names them all.
            return cells | {"peer": fastest or "-", "quality": self.quality}
        cells |= {f"vs {peer}": f"{self.speed_up(peer):.2f}×" for peer in self.peer_seconds}
        if self.unprotected_seconds:
            cells["cost"] = f"{self.seconds / self.unprotected_seconds:.2f}×"
        if self.state_bytes:
            cells["state, MB"] = f"{self.state_bytes / 1e6:.0f}"
        return cells

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def as_table(rows: Sequence[Row]) -> str:
    """Return a table with every column that any of the rows has."""
    cells = [row.cells() for row in rows]
    header = list(dict.fromkeys(column for own in cells for column in own))
    return format_table(header, ([own.get(column, "-") for column in header] for own in cells))


def as_data(rows: Sequence[Row], device: torch.device) -> dict[str, object]:
    """Return what `--json` writes: the rows, and the machine that they came from."""
    return {
        "hardware": hardware(device),
        "versions": versions(),
        "date": datetime.now(UTC).date().isoformat(),
        "rows": [row.to_dict() for row in rows],
    }
