"""Time the projection and the whole step, or the basis updates, beside the usual ways."""

import gc
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import torch

from gpm_fast._cli import add_backend, parse_device, positive
from gpm_fast._cli.bench import bases, workloads
from gpm_fast._cli.bench.bases import distilgpt2_samples, synthetic_samples
from gpm_fast._cli.bench.results import Row, as_data, as_table
from gpm_fast._cli.bench.steps import PEERS, WorkloadData, measure_projection
from gpm_fast._cli.bench.whole_steps import measure_step
from gpm_fast._timing import hardware


def add_arguments(parser: ArgumentParser) -> None:
    parser.epilog = (
        "In a workload's name, gpt2 is the 48 block matrices of GPT-2 small, and block is four of "
        "them. llama8b/32 is one block of Llama-3-8B. k0.4d means k = 0.4 d, conv1d that the "
        "matrices lie transposed, and medium is torch's matmul precision. A step needs ten times "
        "its matrices' memory, since each contender has its own weights and averages."
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="GLOB", help="default: those that suit the device")
    add("--bases", action="store_true", help="time the basis updates instead")
    add("--text", type=Path, metavar="FILE", help="for --bases: distilgpt2's activations on this")
    add("--list", action="store_true", help="name all workloads and stop")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    add("--device", type=parse_device, default=default, help="default: %(default)s")
    add_backend(parser)
    add("--skip", action="append", default=[], choices=PEERS, help="leave out a peer")
    add("--rounds", type=positive, default=15, help="default: %(default)s")
    add("--tiny", action="store_true", help="tiny sizes, only to see that it runs")
    add("--json", type=Path, metavar="FILE", help="also write the results here")


def run(arguments: Namespace) -> None:
    if arguments.list:
        print("\n".join(workload.name for workload in workloads.ALL))
        return
    device, path, text = arguments.device, arguments.json, arguments.text
    if arguments.bases and (arguments.workloads or arguments.skip):
        raise ValueError("--bases takes no workloads and no --skip")
    if text and not arguments.bases:
        raise ValueError("--text is for --bases")
    chosen = workloads.select(arguments.workloads, device)
    if path:
        path.open("a").close()  # A path that cannot be written should fail before the wait.
    samples = f"distilgpt2 on {text.name}" if text else "synthetic samples"
    rows, notes = [], {"samples": samples} if arguments.bases else {}
    for row in _basis_rows(arguments) if arguments.bases else _workload_rows(chosen, arguments):
        rows.append(row)
        if path:  # An interrupted run keeps the rows that it has.
            path.write_text(json.dumps(as_data(rows, device) | notes, indent=1) + "\n", "utf-8")
    kernels = sorted({kernel for row in rows for kernel in row.kernels})
    print(f"{hardware(device)}; {', '.join([*kernels, *notes.values()])}")
    print(as_table(rows), end="\n\n")
    if any(row.unprotected_seconds for row in rows):
        print("The cost is gpm_fast's time divided by that of the unprotected optimiser.")
    print("A ratio is the peer's time divided by gpm_fast's, so above 1 gpm_fast is faster.")
    for name, cause in dict.fromkeys(pair for row in rows for pair in row.failed_peers.items()):
        print(f"The peer {name!r} did not run: {cause}")


def _workload_rows(chosen: list[workloads.Workload], arguments: Namespace) -> Iterator[Row]:
    peers = [name for name in PEERS if name not in arguments.skip]
    options = {"backend": arguments.backend, "peers": peers, "rounds": arguments.rounds}
    for number, workload in enumerate(chosen, 1):
        workload = workload.shrunk() if arguments.tiny else workload
        print(f"[{number}/{len(chosen)}] {workload.name}", file=sys.stderr)
        if workload.optimizer:
            yield measure_step(workload, arguments.device, **options)
            gc.collect()  # An optimiser and its hooks form a cycle, which holds gigabytes.
        else:
            yield measure_projection(WorkloadData(workload, arguments.device), **options)


def _basis_rows(arguments: Namespace) -> Iterator[Row]:
    text, rounds = arguments.text, min(arguments.rounds, 5)
    for samples in distilgpt2_samples(text) if text else synthetic_samples(arguments.tiny):
        bench = bases.BasisBenchmark(samples.to(arguments.device), arguments.backend, rounds)
        for case in bases.CASES:
            print(f"d = {samples.shape[-1]}: {case.__name__}", file=sys.stderr)
            yield case(bench)
