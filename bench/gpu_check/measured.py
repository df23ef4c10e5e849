"""The parts that measure. Each row is written as it comes, and a failed one hides no other."""

import json
import subprocess
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

import gpm_fast
from gpm_fast._backends.cuda.config import MAX_RANK
from gpm_fast._bench import bases
from gpm_fast._bench.activations import synthetic_samples
from gpm_fast._bench.contenders import PEERS, Arena
from gpm_fast._bench.measure import measure
from gpm_fast._bench.workloads import ON_GPU
from gpu_check import sweep


def benchmark(device: torch.device, backend: str | None) -> Iterator[dict[str, Any]]:
    """`None` is the default choice, which alone meets the slow peers."""
    tiny = device.type == "cpu"
    peers = PEERS if backend is None and not tiny else ("mm+addmm_", "graph", "project_")
    timed = partial(measure, backend=backend, peers=peers, rounds=1 if tiny else 7)
    for workload in ON_GPU:
        if backend == "cuda" and not 1 <= workload.rank <= MAX_RANK:
            continue
        workload = workload.shrunk() if tiny else workload
        row: dict[str, Any] = {"backend": backend or "default", "workload": workload.name}
        try:
            row |= asdict(timed(Arena(workload, device)))
        except Exception as error:
            traceback.print_exc()
            row["error"] = f"{type(error).__name__}: {error}"
        yield row


def basis_benchmark(device: torch.device, backend: str | None) -> Iterator[dict[str, Any]]:
    """On synthetic samples, as there is no network for a model; and without the slow CPU peers."""
    tiny = device.type == "cpu"
    samples = synthetic_samples(tiny)[-1].to(device)
    for case in bases.CASES:
        row: dict[str, Any] = {"backend": backend or "default", "workload": case.__name__}
        try:
            row |= asdict(case(bases.Bench(samples, backend, 1 if tiny else 3, cpu_peers=False)))
        except Exception as error:
            traceback.print_exc()
            row["error"] = f"{type(error).__name__}: {error}"
        yield row


def run_backend(what: str, path: Path, device: torch.device, name: str) -> int:
    backend, done = None if name == "default" else name, []
    if what == "sweep":
        rows = sweep.sweep(device, name)
    else:
        rows = (basis_benchmark if what == "bases" else benchmark)(device, backend)
    for row in rows:
        done.append(row)
        with path.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)
        print(row, flush=True)
        if what == "sweep":  # the later parts run the installed copy, and should run it tuned
            sweep.write_settings(done, Path(gpm_fast.__file__).parent)
    return int(any("error" in row for row in done))


def main(what: str, path: str, device: str, name: str | None = None) -> int:
    if not gpm_fast.available_backends(device):
        sys.exit(f"torch {torch.__version__} finds no GPU here")
    fused = ["triton"] if device == "cpu" else ["cuda", "triton"]
    names = {"bench": ["default"], "bases": [*fused, "default"]}.get(what, fused)
    if name:
        return run_backend(what, Path(path), torch.device(device), name)
    # A process for each: after an illegal address, every later CUDA call in it fails.
    command = [sys.executable, "-m", "gpu_check.measured", what, path, device]
    return int(any([subprocess.run([*command, name]).returncode for name in names]))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
