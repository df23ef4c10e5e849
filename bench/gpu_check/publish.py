"""Makes the docs' page and plot, and the default tilings, from the archives. It needs no GPU."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpu_check.archive import records_in
from gpu_check.summary import Record, Row, describe_machine, describe_row, tally
from gpu_check.workspace import write_tilings

_SECTIONS = {
    "headline": "One block of Llama-3-8B",
    "whole-step": "The whole step on that block, and on four",
    "step": "An attached step on one block",
    "recording": "A recording on one block",
    "train": "The demo's transformer on its digits",
    "check": "The kernels against the reference",
    "check-step": "The whole step's kernels against the reference",
    "bench": "Whole models, by the default choice",
    "kernels": "Whole models, by each kernel",
    "bases": "Bases, on synthetic samples",
}


def publish(results: Path, root: Path) -> None:
    records = list(records_in(results).values())
    rows = [row | {"part": record["part"]} for record in records for row in record["rows"]]
    shown = [row for row in rows if "result" in row and "error" not in row]
    if not shown:
        sys.exit(f"{results} holds no check or benchmark that ran, so there is nothing to publish")
    write_tilings([row for row in rows if row["part"] == "sweep"], root / "gpm_fast")
    (root / "docs").mkdir(exist_ok=True)
    page = [
        "# GPU results",
        "[`make gpu-check`](development.md#make-gpu-check) writes this page, "
        "and [Speed](speed.md) gives the method.",
        *_outcomes(records),
    ]
    # A fast kernel that is wrong is no result, so the failures come first.
    failed = [(r["task"], row) for r in records for row in r["rows"] if "error" in row]
    if failed:
        page += ["## Failures", "\n".join(f"- {task}, {describe_row(row)}" for task, row in failed)]
    if timed := [row for row in shown if "floor_seconds" in row]:
        _plot(timed, root / "docs/gpu-results.png")
        page.append("![Share of the floor, by workload and backend](gpu-results.png)")
    for part, title in _SECTIONS.items():
        if cells := [[r["name"], r["backend"], r["result"]] for r in shown if r["part"] == part]:
            page += [f"## {title}", _table(["case", "backend", "result"], cells)]
    (root / "docs/gpu-results.md").write_text("\n\n".join(page) + "\n", encoding="utf-8")
    print(f"wrote {root / 'docs/gpu-results.md'}")


def _outcomes(records: Sequence[Record]) -> Iterator[str]:
    for machine in dict.fromkeys(map(describe_machine, records)):
        own = [record for record in records if describe_machine(record) == machine]
        cells = [[r["task"], r["command"][:10], r["outcome"] + tally(r)] for r in own]
        yield f"On {machine}:"
        yield _table(["task", "date", "outcome"], cells)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def _plot(rows: Sequence[Row], path: Path) -> None:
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
