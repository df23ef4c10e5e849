"""Rows as a table for people, and as data with the machine that they came from."""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime

import torch

from gpm_fast._cli.bench.bases import BasisRow
from gpm_fast._cli.bench.contenders import PEERS
from gpm_fast._cli.bench.measure import Row
from gpm_fast._machine import hardware, versions


def as_data(rows: Sequence[Row | BasisRow], device: torch.device) -> dict[str, object]:
    return {
        "hardware": hardware(device),
        "versions": versions(),
        "date": datetime.now(UTC).date().isoformat(),
        "rows": [asdict(row) for row in rows],
    }


def as_cells(rows: Sequence[Row]) -> tuple[list[str], list[list[str]]]:
    """Return a header and its rows. A peer's column holds its time divided by ours."""
    peers = [name for name in PEERS if any(name in row.peer_seconds for row in rows)]
    header = ["workload", "ms", "GB/s", "GFLOP/s", "of floor"]
    header += [f"vs {name}" for name in ("fastest", *peers)]
    return header, [_cells(row, peers) for row in rows]


def _cells(row: Row, peers: Sequence[str]) -> list[str]:
    others = (row.peer_seconds.get(name) for name in peers)
    return [
        row.workload,
        f"{row.seconds * 1e3:.2f}",
        f"{row.bytes_moved / row.seconds / 1e9:.1f}",
        f"{row.operations / row.seconds / 1e9:.0f}",
        f"{row.floor_seconds / row.seconds:.0%}",
        "-" if row.speed_up is None else f"{row.speed_up:.2f}×",
        *("-" if other is None else f"{other / row.seconds:.2f}×" for other in others),
    ]
