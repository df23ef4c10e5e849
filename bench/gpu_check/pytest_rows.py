"""A pytest plugin that keeps only the tests that use a GPU.

It writes a row for each test as it ends, so a run that is cut keeps them.
"""

import json
from pathlib import Path

import pytest
import torch

from gpu_check.workspace import NO_GPU

_ALL_ON_THE_DEVICE = (
    "test_compile.py",
    "test_cuda_clusters.py",
    "test_cuda_kernel.py",
    "test_triton.py",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--rows", type=Path, help="the file for the rows")
    parser.addoption("--rehearse", action="store_true", help="run without a GPU")


def pytest_configure(config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # xdist sends its workers' reports to the first process
        return
    if not config.getoption("rehearse") and not torch.cuda.is_available():
        pytest.exit(f"torch {torch.__version__} finds no GPU here", NO_GPU)
    config.pluginmanager.register(RowWriter(config.getoption("rows")))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not uses_gpu(item)])
    items[:] = filter(uses_gpu, items)


def uses_gpu(item: pytest.Item) -> bool:
    """Return whether the test runs on a GPU, or in a rehearsal on the interpreter in its place."""
    callspec = getattr(item, "callspec", None)
    if target := callspec and callspec.params.get("target"):
        return bool(target.device == "cuda" or target.is_interpreted)
    return bool(item.get_closest_marker("gpu")) or item.path.name in _ALL_ON_THE_DEVICE


class RowWriter:
    def __init__(self, path: Path) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._write(report)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._write(report)

    def _write(self, report: pytest.TestReport | pytest.CollectReport) -> None:
        row = {"name": report.nodeid}
        if not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            row["error"] = f"{crash.message if crash else report.outcome}\n{report.longreprtext}"
            row["error"] = row["error"][:2000]
        with self._path.open("a", encoding="utf-8") as file:
            print(json.dumps(row), file=file)
