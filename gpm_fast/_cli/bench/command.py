"""Time the projection and the whole step, or the basis updates, beside the usual ways."""

import gc
import json
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path

import torch

from gpm_fast._cli import arguments as shared
from gpm_fast._cli.bench import bases, workloads
from gpm_fast._cli.bench.activations import distilgpt2_samples, synthetic_samples
from gpm_fast._cli.bench.contenders import PEERS, Arena
from gpm_fast._cli.bench.measure import Row, measure
from gpm_fast._cli.bench.results import as_cells, as_data
from gpm_fast._cli.bench.whole_step import StepRow, measure_step
from gpm_fast._cli.bench.workloads import StepWorkload, Workload
from gpm_fast._machine import hardware
from gpm_fast._table import format_table


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("workloads", nargs="*", metavar="GLOB", help="default: those that suit the device")
    add("--bases", action="store_true", help="time the basis updates instead")
    add("--text", type=Path, metavar="FILE", help="for --bases: distilgpt2's activations on this")
    add("--list", action="store_true", help="name all workloads and stop")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", type=shared.device, default=default, help="default: %(default)s")
    shared.add_backend(parser)
    add("--skip", action="append", default=[], choices=PEERS, help="leave out a projection's peer")
    add("--rounds", type=shared.positive, default=15, help="default: %(default)s")
    add("--tiny", action="store_true", help="tiny sizes, only to see that it runs")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def run(arguments: Namespace) -> None:
    if arguments.list:
        print("\n".join(workloads.NAMES))
        return
    device, path = arguments.device, arguments.json
    if arguments.bases and (arguments.workloads or arguments.skip):
        raise ValueError("--bases takes no workloads and no --skip")
    if arguments.text and not arguments.bases:
        raise ValueError("--text is for --bases")
    chosen: list[Workload | StepWorkload] = [
        *workloads.select(arguments.workloads, device),
        *workloads.select_steps(arguments.workloads, device),
    ]
    if path:
        path.open("a").close()  # a path that cannot be written fails before the wait
    if arguments.bases:
        return _run_bases(arguments)
    peers = [name for name in PEERS if name not in arguments.skip]
    options = {"backend": arguments.backend, "rounds": arguments.rounds}
    rows: list[Row] = []
    step_rows: list[StepRow] = []
    for number, workload in enumerate(chosen, 1):
        workload = workload.shrunk() if arguments.tiny else workload
        print(f"[{number}/{len(chosen)}] {workload.name}", file=sys.stderr)
        if isinstance(workload, StepWorkload):
            step_rows.append(measure_step(workload, device, **options))
            gc.collect()  # an optimiser and its hooks form a cycle, which holds gigabytes
        else:
            rows.append(measure(Arena(workload, device), peers=peers, **options))
        _save(path, as_data(rows, device) | {"step_rows": list(map(asdict, step_rows))})
    _print(device, rows, step_rows)


def _print(device: torch.device, rows: list[Row], step_rows: list[StepRow]) -> None:
    kernels = [row.kernels for row in rows] + [row.kernels for row in step_rows]
    print(f"{hardware(device)}; {', '.join(sorted(set().union(*kernels)))}")
    if rows:
        print(format_table(*as_cells(rows)), end="\n\n")
    if step_rows:
        print(format_table(StepRow.HEADER, [row.cells() for row in step_rows]), end="\n\n")
        print("The cost is gpm_fast's time divided by that of unprotected fused AdamW.")
    print("A ratio is the peer's time divided by gpm_fast's, so above 1 gpm_fast is faster.")
    for name, cause in {pair: None for row in rows for pair in row.failed_peers.items()}:
        print(f"The peer {name!r} did not run: {cause}")


def _run_bases(arguments: Namespace) -> None:
    text, device = arguments.text, arguments.device
    source = f"distilgpt2 on {text.name}" if text else "synthetic samples"
    rows = []
    for samples in distilgpt2_samples(text) if text else synthetic_samples(arguments.tiny):
        bench = bases.Bench(samples.to(device), arguments.backend, min(arguments.rounds, 5))
        for case in bases.CASES:
            print(f"d = {samples.shape[-1]}: {case.__name__}", file=sys.stderr)
            rows.append(case(bench))
            _save(arguments.json, as_data(rows, device) | {"samples": source})
    print(f"{hardware(device)}; {source}")
    print(format_table(bases.BasisRow.HEADER, [row.cells() for row in rows]))


def _save(path: Path | None, data: dict[str, object]) -> None:
    if path:
        path.write_text(json.dumps(data, indent=1) + "\n", encoding="utf-8")
