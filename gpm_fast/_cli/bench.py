"""Time the projection beside PyTorch's ways of doing it."""

import json
import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

import torch

from gpm_fast._bench import workloads
from gpm_fast._bench.contenders import PEERS, Arena
from gpm_fast._bench.measure import Row, measure
from gpm_fast._bench.results import as_cells, as_data
from gpm_fast._cli import arguments as shared
from gpm_fast._machine import hardware
from gpm_fast._table import format_table


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("workloads", nargs="*", metavar="GLOB", help="default: those that suit the device")
    add("--list", action="store_true", help="name all workloads and stop")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", type=shared.device, default=default, help="default: %(default)s")
    shared.add_backend(parser)
    add("--skip", action="append", default=[], choices=PEERS, help="leave out a peer")
    add("--rounds", type=shared.positive, default=15, help="default: %(default)s")
    add("--tiny", action="store_true", help="tiny sizes, only to see that it runs")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def run(arguments: Namespace) -> None:
    if arguments.list:
        print("\n".join(workload.name for workload in workloads.ALL))
        return
    device, path = arguments.device, arguments.json
    chosen = workloads.select(arguments.workloads, device)
    if path:
        path.open("a").close()  # a path that cannot be written fails before the wait
    peers = [name for name in PEERS if name not in arguments.skip]
    rows: list[Row] = []
    for number, workload in enumerate(chosen, 1):
        workload = workload.shrunk() if arguments.tiny else workload
        print(f"[{number}/{len(chosen)}] {workload.name}", file=sys.stderr)
        rows.append(
            measure(
                Arena(workload, device),
                backend=arguments.backend,
                peers=peers,
                rounds=arguments.rounds,
            )
        )
        if path:
            path.write_text(json.dumps(as_data(rows, device), indent=1) + "\n", encoding="utf-8")
    print(f"{hardware(device)}; {', '.join(sorted({k for row in rows for k in row.kernels}))}")
    print(format_table(*as_cells(rows)))
    print("A ratio is the peer's time divided by gpm_fast's, so above 1 gpm_fast is faster.")
    for name, cause in {pair: None for row in rows for pair in row.failed_peers.items()}:
        print(f"The peer {name!r} did not run: {cause}")
