"""Options and cases for the pytest-benchmark suite. The workloads are those of `gpm-fast bench`."""

import pytest
import torch

from gpm_fast._cli.bench import workloads
from gpm_fast._cli.bench.steps import OURS, peer_names


def pytest_addoption(parser: pytest.Parser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", type=torch.device, default=torch.device(default))
    parser.addoption("--backend", default=None, help="default: the fastest")
    parser.addoption("--tiny", action="store_true", help="tiny sizes, only to see that it runs")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    device, tiny = metafunc.config.getoption("device"), metafunc.config.getoption("tiny")
    cases = [
        pytest.param(workload.shrunk() if tiny else workload, name, id=f"{workload.name}-{name}")
        for workload in workloads.select([], device)
        if not workload.optimizer
        for name in (OURS, *peer_names(workload, device))
    ]
    metafunc.parametrize(("workload", "contender"), cases)
