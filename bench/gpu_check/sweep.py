"""Checks and times each tiling of each kernel. The fastest become that chip's defaults."""

import copy
import gc
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple
from unittest import mock

import torch

from gpm_fast._backends.cuda import config as cuda
from gpm_fast._backends.interface import Layout, Mode, Problem
from gpm_fast._backends.registry import make_backend
from gpm_fast._backends.rule import UpdateKind
from gpm_fast._backends.self_check import Scratch
from gpm_fast._backends.trials import Request, UpdateTrial
from gpm_fast._backends.triton import config as triton
from gpm_fast._backends.triton import launcher as triton_launcher
from gpm_fast._backends.tuned import gpu_arch
from gpm_fast._cli.bench.workloads import Workload
from gpm_fast._timing import Step, race
from gpu_check import check_step
from gpu_check.summary import Row

_SHAPES = ((14_336, 4096), (4096, 14_336))  # most of Llama-3-8B's elements
_SCRATCH_BYTES = 1 << 30  # many waves of blocks, as in a whole model's step
_HEADLINE_CASES = 3  # bf16 rows at k = 16, 64 and 128
_COMPILERS = min(16, os.cpu_count() or 1)
# wgmma needs 64 vectors for every four warps, and the tests refuse a default without it.
_PANELS = ((64, 4), (128, 8))
_TRITON_TILINGS = [
    triton.Tiling(block_m, block_d, warps, stages)
    for block_m, warps in _PANELS
    for block_d, stages in ((32, 3), (32, 4), (64, 3), (64, 4), (128, 2), (128, 3))
]
_STEP_TURNS = ((64, 3), (128, 2), (128, 3), (128, 4))  # bytes of each vector, and stages


class Case(NamedTuple):
    backend: str
    dtype: torch.dtype
    transposed: bool
    rank: int
    device: torch.device
    tiny: bool
    step: Workload | None = None  # with this, the whole step's kernels are swept


def sweep(device: torch.device, name: str, tiny: bool) -> Iterator[Row]:
    """The headline cases come first, in case time runs out."""
    kinds = list(product((False, True), (torch.bfloat16, torch.float32), (16, 64, 128, 32, 256)))
    backend: Any = make_backend(name, device)
    by_key: dict[str, Case] = {}  # ranks that are padded alike share a configuration
    for transposed, dtype, rank in kinds[:1] if tiny else kinds:
        case = Case(name, dtype, transposed, rank, device, tiny)
        if name == "triton" or rank <= cuda.MAX_RANK:
            by_key.setdefault(_tuned_config(backend, case).tuning_key, case)
    cases = list(by_key.values())
    if name == "triton" and device.type == "cuda":
        steps = check_step.timed_cases(tiny)
        cases[_HEADLINE_CASES:_HEADLINE_CASES] = [
            Case(name, step.dtype, False, int(step.rank), device, tiny, step) for step in steps
        ]
    for case in _compiled(cases) if name == "triton" and not tiny else cases:
        try:
            yield from _rows(case, _SCRATCH_BYTES)
        except Exception as error:
            yield {"name": str(case), "error": f"{type(error).__name__}: {error}"}
        gc.collect()  # an error and its frames form a cycle, which holds gigabytes


def _compiled(cases: list[Case]) -> Iterator[Case]:
    """Yield the cases once their kernels are in Triton's cache on disk, the headline's first.

    Compiling is most of the time, so several processes share it. They rest while a case is timed.
    """
    starts = [0, *range(_HEADLINE_CASES, len(cases), _COMPILERS), len(cases)]
    with ProcessPoolExecutor(_COMPILERS, multiprocessing.get_context("spawn")) as pool:
        for start, end in pairwise(starts):
            with suppress(BrokenExecutor):
                list(pool.map(_compile, cases[start:end]))
            yield from cases[start:end]


def _compile(case: Case) -> None:
    with suppress(Exception):  # the timed run meets the same fault, and records it
        small = case.step and replace(case.step, shapes=((1024, 4096),))
        list(_rows(case._replace(step=small), 1 << 28, timed=False))
        gc.collect()
        torch.cuda.empty_cache()  # the timed run needs the memory


def _problem(case: Case, count: int, width: int) -> Problem:
    layout = Layout(count, width, count if case.transposed else width, case.transposed)
    return Problem(layout, case.dtype, True, case.rank, Mode.REMOVE)


def _tuned_config(backend: Any, case: Case) -> Any:
    """The CUDA kernel for clusters has nothing to tune, so the other one is swept."""
    problem = _problem(case, *_SHAPES[0])
    if case.backend == "cuda":
        return cuda.choose_config(problem, backend.shared_limit, gpu_arch(case.device))
    return backend.config(problem)


def _rows(case: Case, scratch_bytes: int, timed: bool = True) -> Iterator[Row]:
    backend: Any = make_backend(case.backend, case.device)
    problem = _problem(case, *_SHAPES[0])
    trials: Sequence[Scratch | UpdateTrial]
    if case.step:
        kind = UpdateKind(check_step.rule_of(case.step), case.step.precision, True)
        default, trials = backend.update_config(problem, kind), [_step_trial(case, case.step, kind)]
    else:
        default, trials = _tuned_config(backend, case), _scratches(case, scratch_bytes)
    rows: dict[Any, Row] = {}
    steps: dict[tuple[Any, int], Step] = {}
    for tiling in _tilings(case, backend, default):
        row = {"backend": case.backend, "arch": gpu_arch(case.device), "key": default.tuning_key}
        rows[tiling] = row = row | {"name": f"{row['key']} {tiling}", "tiling": list(tiling)}
        row["is_default"] = tiling == default.tiling
        try:
            with _refusing_spills() if case.backend == "triton" else nullcontext():
                forced = _forced(backend, default._replace(tiling=tiling), bool(case.step))
                checked = [trial.checked_step(forced) for trial in trials]
            steps |= {(tiling, index): step for index, step in enumerate(checked)}
        except Exception as error:
            unfit = type(error).__name__ in ("OutOfResources", "SpillError")
            row["unfit" if unfit else "error"] = f"{type(error).__name__}: {error}"
            yield rows.pop(tiling)  # now, as the fault may make all that follows fail
    for (tiling, _), seconds in race(steps if timed else {}, case.device, 5, budget=0.1).items():
        rows[tiling]["seconds"] = rows[tiling].get("seconds", 0) + seconds
    yield from rows.values()


def _scratches(case: Case, scratch_bytes: int) -> list[Scratch]:
    found = []
    for count, width in [(24, 64)] if case.tiny else _SHAPES:
        problems = [_problem(case, count, width)] * (2 if case.tiny else 16)
        found.append(Scratch(problems, {width: _basis(case, width)}, scratch_bytes))
    return found


def _step_trial(case: Case, workload: Workload, kind: UpdateKind) -> UpdateTrial:
    """The autotuner's trial times the kernels alone, without an optimiser's work on the host."""
    problems = [_problem(case, *shape)._replace(mode=Mode.RESTORE) for shape in workload.shapes]
    requests = [Request("", p, partial(_basis, case, p.layout.width)) for p in problems]
    return UpdateTrial(requests, case.device, kind, lambda _: make_backend("torch", case.device))


def _basis(case: Case, width: int) -> torch.Tensor:
    basis: torch.Tensor = torch.linalg.qr(
        torch.randn(width, case.rank, device=case.device).double()
    ).Q
    return basis.float()


def _forced(backend: Any, config: Any, is_step: bool) -> Any:
    forced = copy.copy(backend)
    setattr(forced, "update_config" if is_step else "config", lambda *_: config)
    return forced


def _tilings(case: Case, backend: Any, default: Any) -> list[Any]:
    if case.backend == "triton":
        steps = (
            triton.Tiling(block_m, nbytes // case.dtype.itemsize, warps, stages)
            for (block_m, warps), (nbytes, stages) in product(_PANELS, _STEP_TURNS)
        )
        others = steps if case.step else _TRITON_TILINGS
        return list(dict.fromkeys([default.tiling, *others]))[: 2 if case.tiny else None]
    tilings = [cuda.Tiling(*t) for t in product(cuda.built_panels(case.dtype, case.rank), (1, 2))]
    limit = backend.shared_limit
    return [t for t in tilings if default._replace(tiling=t).slots(cuda.MAX_WIDTH, limit) >= 2]


class SpillError(Exception):
    """The tests would refuse this tiling as a default."""


def _refusing_spills() -> AbstractContextManager[object]:
    kernels = type(triton_launcher._kernel().project_kernel)

    def run_unless_it_spills(*arguments: Any, _run: Any = kernels.run, **settings: Any) -> Any:
        if compiled := _run(*arguments, **settings):  # The interpreter returns nothing.
            compiled[1, 1, 1]  # This loads it, and so counts its spills.
            if compiled.n_spills:
                raise SpillError(f"{compiled.n_spills} registers")
        return compiled

    return mock.patch.object(kernels, "run", run_unless_it_spills)
