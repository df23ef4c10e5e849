"""Makes the docs' page and plot, and the default configurations, from the results. Needs no GPU."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from gpm_fast._bench.bases import BasisRow
from gpm_fast._bench.measure import Row
from gpm_fast._bench.results import as_cells
from gpu_check.parts import PARTS
from gpu_check.sweep import write_settings

Record = dict[str, Any]


def publish(results: Path, root: Path) -> None:
    paths = {name: results / f"{name}.json" for name in PARTS}
    records = {name: json.loads(p.read_bytes()) for name, p in paths.items() if p.exists()}
    rows = [row for part in ("bench", "kernels") for row in records.get(part, {}).get("rows", [])]
    timed = [row for row in rows if "error" not in row]
    if not timed:
        sys.exit(f"{results} holds no benchmark that ran, so there is nothing to publish")
    write_settings(records.get("sweep", {}).get("rows", []), root / "gpm_fast")
    (root / "docs").mkdir(exist_ok=True)
    page = [
        "# GPU results",
        "`make gpu-check` writes this page. [Speed](speed.md) gives the method. A ratio is the "
        "peer's time divided by ours.",
        _table(["part", "outcome", "tests", "hardware", "versions", "commit"], _statuses(records)),
        "![Share of the floor, by workload and backend](gpu-results.png)",
    ]
    for backend in dict.fromkeys(row["backend"] for row in timed):
        own = [_as(Row, row) for row in timed if row["backend"] == backend]
        page += [f"## Backend: {backend}", _table(*as_cells(own))]
    rows += (basis_rows := records.get("bases", {}).get("rows", []))
    cells = [[r["backend"], *_as(BasisRow, r).cells()] for r in basis_rows if "error" not in r]
    if cells:
        page += ["## Bases, on synthetic samples", _table(["backend", *BasisRow.HEADER], cells)]
    if failed := [f"- {r['workload']} on {r['backend']}" for r in rows if "error" in r]:
        page += ["## Did not run", "\n".join(failed)]
    (root / "docs/gpu-results.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
    _plot(timed, root / "docs/gpu-results.png")


def _as(kind: Any, row: Record) -> Any:
    return kind(**{field.name: row[field.name] for field in fields(kind)})


def _statuses(records: dict[str, Record]) -> Iterable[list[str]]:
    for name, record in records.items():
        count = record.get("tests")
        tests = f"{count - len(record['not_passed'])} of {count}" if count else ""
        versions = record.get("versions", {}) | {"nvcc": record["nvcc"], "driver": record["driver"]}
        listed = ", ".join(f"{what} {version}" for what, version in versions.items() if version)
        hardware = record.get("hardware", "unknown") + " (rehearsal)" * record["rehearsal"]
        yield [name, record["outcome"], tests, hardware, listed, record["commit"]]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _plot(rows: Sequence[Record], path: Path) -> None:
    from matplotlib.figure import Figure

    workloads = list(dict.fromkeys(row["workload"] for row in rows))
    backends = list(dict.fromkeys(row["backend"] for row in rows))
    figure = Figure(figsize=(8, 1.5 + 0.45 * len(workloads)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(backends)
    for index, backend in enumerate(backends):
        own = [row for row in rows if row["backend"] == backend]
        places = [workloads.index(row["workload"]) - 0.4 + (index + 0.5) * height for row in own]
        shares = [100 * row["floor_seconds"] / row["seconds"] for row in own]
        axes.barh(places, shares, height, label=backend)
    axes.set_yticks(range(len(workloads)), workloads)
    axes.invert_yaxis()
    axes.set_xlabel("share of the measured floor (%)")
    axes.legend()
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    publish(Path(sys.argv[1]), Path(sys.argv[2]))
