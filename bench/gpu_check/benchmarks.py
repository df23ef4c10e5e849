"""The parts whose rows are those of `gpm-fast bench`."""

import gc
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

import torch

from gpm_fast._cli.bench import bases, results, workloads
from gpm_fast._cli.bench.bases import synthetic_samples
from gpm_fast._cli.bench.steps import PEERS, WorkloadData, measure_projection
from gpm_fast._cli.bench.whole_steps import measure_step
from gpm_fast._cli.bench.workloads import LLAMA_BLOCK, Workload
from gpu_check.rows import GPU, Setting, attempt
from gpu_check.summary import Row

HEADLINE_RANKS = (16, 50, 128, 512)

# The rows of the first five minutes. Any workload of `gpm-fast bench` can be added here.
HEADLINE = [Workload("llama8b-block", LLAMA_BLOCK, k, torch.bfloat16) for k in HEADLINE_RANKS]

# These are RowAdamW's targets on an H100: against this rival, and in unprotected steps.
_RIVAL, _LEAST_SPEED_UP, _MOST_COST = "gpm_fast.AdamW", 1.7, 1.0

# torch.compile takes minutes, and the dense projector does tens of times the arithmetic.
_QUICK_PEERS = [name for name in PEERS if name not in ("compile", "dense")]


def headline(setting: Setting) -> Iterator[Row]:
    return _timed(HEADLINE, setting, _QUICK_PEERS)


def whole_steps(setting: Setting) -> Iterator[Row]:
    """Our optimisers meet PyTorch's three steps, and AdamW with no protection. Rows come first."""

    def measured(workload: Workload) -> Row:
        row = measure_step(workload, GPU, backend=setting.backend, rounds=1 if setting.tiny else 7)
        is_fused = all("whole step" in kernel for kernel in row.kernels)
        cells = row.cells()
        result = (
            f"{row.seconds * 1e3:.3f} ms {'fused' if is_fused else 'in three steps'}, "
            f"{cells['vs mm+addmm_']} the speed of PyTorch's three steps, "
            f"{cells['cost']} the time of unprotected AdamW"
        )
        if workload.optimizer == "rows":
            is_cheap = row.seconds <= _MOST_COST * (row.unprotected_seconds or 0)
            is_fast = row.speed_up(_RIVAL) >= _LEAST_SPEED_UP
            result += (
                f" (target {_MOST_COST}: {'met' if is_cheap else 'missed'}), "
                f"{cells[f'vs {_RIVAL}']} the speed of {_RIVAL}"
                f" (target {_LEAST_SPEED_UP}: {'met' if is_fast else 'missed'})"
            )
        return row.to_dict() | {"result": result}

    chosen = sorted(workloads.STEPS_ON_GPU, key=lambda workload: workload.optimizer != "rows")
    chosen += workloads.LONGER_STEPS_ON_GPU if setting.backend is None else []
    if setting.tiny:  # one for each optimiser, at a rank that the interpreter takes quickly
        chosen = list({w.optimizer: replace(w, rank=16).shrunk() for w in chosen[::-1]}.values())
    for workload in chosen:
        yield attempt(workload.name, partial(measured, workload))
        gc.collect()  # an optimiser and its hooks form a cycle, which holds gigabytes


def whole_models(setting: Setting) -> Iterator[Row]:
    """Only the default choice also meets the slow peers."""
    meets_all = setting.backend is None and not setting.tiny
    return _timed(workloads.ON_GPU, setting, PEERS if meets_all else _QUICK_PEERS)


def basis_updates(setting: Setting) -> Iterator[Row]:
    """The samples are synthetic, as there is no network for a model. No peer runs on the CPU."""
    samples = synthetic_samples(setting.tiny)[0 if setting.tiny else -1].to(GPU)
    samples = samples[:, :128] if setting.tiny else samples
    bench = bases.BasisBenchmark(
        samples, setting.backend, 1 if setting.tiny else 3, cpu_peers=False
    )

    def measured(case: Callable[[bases.BasisBenchmark], results.Row]) -> Row:
        row = case(bench)
        against = "".join(f", {row.speed_up(peer):.2f}× {peer}" for peer in row.peer_seconds)
        result = f"{row.seconds:.3f} s{against}; {row.quality}"
        return row.to_dict() | {"name": row.workload, "result": result}

    for case in bases.CASES:
        yield attempt(case.__name__, partial(measured, case))


def _timed(chosen: Iterable[Workload], setting: Setting, peers: Collection[str]) -> Iterator[Row]:
    chosen = [workload for workload in chosen if setting.takes(workload.rank)]
    if setting.tiny:  # one of each kind shows that the code runs
        kinds = {replace(w, model="", shapes=(), rank=0, dtype=torch.half): w for w in chosen[::-1]}
        chosen = [workload.shrunk() for workload in kinds.values()]
    for workload in chosen:
        yield attempt(workload.name, partial(_measured, workload, setting, peers))


def _measured(workload: Workload, setting: Setting, peers: Collection[str]) -> Row:
    data, rounds = WorkloadData(workload, GPU), 1 if setting.tiny else 7
    row = measure_projection(data, backend=setting.backend, peers=peers, rounds=rounds)
    backends = " and ".join(dict.fromkeys(kernel.split()[0] for kernel in row.kernels))
    cells = row.cells()
    return row.to_dict() | {
        "result": f"{row.seconds * 1e3:.3f} ms on {backends}, {cells['of floor']} of the floor, "
        f"{cells['vs fastest']} the speed of the fastest peer ({row.fastest_peer})"
    }
