"""Each workload and contender under pytest-benchmark, for comparing commits: `pytest bench`."""

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture

from gpm_fast._cli.bench.steps import OURS, WorkloadData, measure_projection
from gpm_fast._cli.bench.workloads import Workload


def test_step(
    benchmark: BenchmarkFixture, pytestconfig: pytest.Config, workload: Workload, contender: str
) -> None:
    device, backend = pytestconfig.getoption("device"), pytestconfig.getoption("backend")
    data = WorkloadData(workload, device)
    projector = data.projector(backend)
    is_ours = contender == OURS
    step = data.ours(projector, workload.restore) if is_ours else data.peer(contender, projector)

    def step_and_wait() -> None:
        step()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    benchmark.group = workload.name
    benchmark.pedantic(step_and_wait, rounds=7, warmup_rounds=1)
    if is_ours and benchmark.enabled:  # rates and ratios come from one interleaved run
        cells = measure_projection(data, backend=backend, rounds=5).cells()
        benchmark.extra_info.update(cells, copies=data.copies)
    assert all(tensor.isfinite().all() for tensor in data.tensors[0])
