"""Each workload and contender under pytest-benchmark, for comparing commits: `pytest bench`."""

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from gpm_fast._cli.bench.steps import OURS, Arena, measure
from gpm_fast._cli.bench.workloads import Workload


def test_step(
    benchmark: BenchmarkFixture, pytestconfig: pytest.Config, workload: Workload, contender: str
) -> None:
    device, backend = pytestconfig.getoption("device"), pytestconfig.getoption("backend")
    arena = Arena(workload, device)
    projector = arena.projector(backend)
    is_ours = contender == OURS
    step = arena.ours(projector, workload.restore) if is_ours else arena.peer(contender, projector)

    def step_and_wait() -> None:
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    benchmark.group = workload.name
    benchmark.pedantic(step_and_wait, rounds=7, warmup_rounds=1)
    if is_ours and benchmark.enabled:  # rates and ratios come from one interleaved run
        cells = measure(arena, backend=backend, rounds=5).cells()
        benchmark.extra_info.update(cells, copies=arena.copies)
    assert all(tensor.isfinite().all() for tensor in arena.tensors[0])
