"""Checks and times each tiling of each kernel. The fastest become that chip's defaults."""

import copy
import json
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from gpm_fast._backends.cuda import config as cuda
from gpm_fast._backends.interface import Layout, Mode, Problem
from gpm_fast._backends.registry import make_backend
from gpm_fast._backends.triton import config as triton
from gpm_fast._backends.triton import launcher as triton_launcher
from gpm_fast._backends.tuned import gpu_arch
from gpm_fast._projection.trial import Trial
from gpm_fast._timing import race

_SHAPES = ((14_336, 4096), (4096, 14_336))  # most of Llama-3-8B's elements
_SCRATCH_BYTES = 1 << 30  # many waves of blocks, as in a whole model's step
_TRITON_TILINGS = [
    triton.Tiling(block_m, block_d, warps, 3)
    for block_m, warps in ((16, 4), (32, 4), (64, 4), (64, 8), (128, 8))
    for block_d in (32, 64, 128)
]


class Case(NamedTuple):
    backend: str
    dtype: torch.dtype
    transposed: bool
    rank: int
    device: torch.device


def sweep(device: torch.device, name: str) -> Iterator[dict[str, Any]]:
    """The headline cases come first, in case time runs out."""
    kinds = list(product((False, True), (torch.bfloat16, torch.float32), (16, 64, 128, 32, 256)))
    cases = [
        Case(name, dtype, transposed, rank, device)
        for transposed, dtype, rank in (kinds[:1] if device.type == "cpu" else kinds)
        # Triton tiles fp32 from rank 65, so 256 would repeat 128's configuration.
        if rank <= cuda.MAX_RANK or (name == "triton" and dtype != torch.float32)
    ]
    if name == "triton":  # compiling is most of the time, and fills a cache on disk
        context = multiprocessing.get_context("spawn")
        with suppress(BrokenExecutor), ProcessPoolExecutor(min(8, len(cases)), context) as pool:
            list(pool.map(_compile, cases))
    for case in cases:
        try:
            yield from _rows(case, _SCRATCH_BYTES)
        except Exception as error:
            yield {"backend": name, "case": str(case), "error": f"{type(error).__name__}: {error}"}


def write_settings(rows: Sequence[dict[str, Any]], package: Path) -> None:
    path = package / "_backends/tuned.json"
    settings = json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}
    timed = (row for row in rows if "seconds" in row)
    for row in sorted(timed, key=lambda row: -row["seconds"]):
        settings.setdefault(f"{row['backend']} sm_{row['arch']}", {})[row["key"]] = row["tiling"]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(settings, indent=1, sort_keys=True) + "\n", encoding="utf-8")


def _compile(case: Case) -> None:
    with suppress(Exception):  # the timed run meets the same fault, and records it
        list(_rows(case, 1 << 28, timed=False))


def _rows(case: Case, scratch_bytes: int, timed: bool = True) -> Iterator[dict[str, Any]]:
    backend: Any = make_backend(case.backend, case.device)
    trials = []
    for count, width in [(24, 64)] if case.device.type == "cpu" else _SHAPES:
        layout = Layout(count, width, count if case.transposed else width, case.transposed)
        problem = Problem(layout, case.dtype, True, case.rank, Mode.REMOVE)
        basis = torch.linalg.qr(torch.randn(width, case.rank, device=case.device).double()).Q
        trials.append(Trial(problem, basis.float(), 2 if count < 64 else 16, scratch_bytes))
    default = backend.config(problem)
    rows, steps = {}, {}
    for tiling in _tilings(case, backend, default):
        row = {"backend": case.backend, "arch": gpu_arch(case.device), "key": default.tuning_key}
        rows[tiling] = row = row | {"tiling": list(tiling)}
        forced = copy.copy(backend)
        forced.config = lambda _, tiling=tiling: default._replace(tiling=tiling)
        try:
            for index, trial in enumerate(trials):
                steps[tiling, index] = _checked_step(trial, forced)
        except Exception as error:
            unfit = type(error).__name__ in ("OutOfResources", "SpillError")
            row["unfit" if unfit else "error"] = f"{type(error).__name__}: {error}"
            steps = {key: step for key, step in steps.items() if key[0] != tiling}
            yield rows.pop(tiling)  # now, as the fault may make all that follows fail
    for (tiling, _), seconds in race(steps if timed else {}, case.device, 5, budget=0.1).items():
        rows[tiling]["seconds"] = rows[tiling].get("seconds", 0) + seconds
    yield from rows.values()


def _tilings(case: Case, backend: Any, default: Any) -> list[Any]:
    if case.backend == "triton":
        return _TRITON_TILINGS[:2] if case.device.type == "cpu" else _TRITON_TILINGS
    tilings = [cuda.Tiling(*t) for t in product(cuda.built_panels(case.dtype, case.rank), (1, 2))]
    limit = backend.shared_limit
    return [t for t in tilings if default._replace(tiling=t).slots(cuda.MAX_WIDTH, limit) >= 2]


class SpillError(Exception):
    """The tests would refuse this tiling as a default."""


def _checked_step(trial: Trial, backend: Any) -> Any:
    if backend.name != "triton":
        return trial.checked_step(backend)
    kernel = triton_launcher._kernel().project_kernel
    run = kernel.run

    def run_unless_it_spills(*arguments: Any, **settings: Any) -> None:
        if spills := getattr(run(*arguments, **settings), "n_spills", 0):
            raise SpillError(f"{spills} registers")

    with mock.patch.object(kernel, "run", run_unless_it_spills):
        return trial.checked_step(backend)
