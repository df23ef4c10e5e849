import gc
import os
import uuid

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import ON_TWIN, Target, targets
from support.twin import TwinBackend

from gpm_fast._backends import pytorch as torch_ops
from gpm_fast._backends import registry
from gpm_fast._backends.interface import Backend

# Triton fixes its mode when it is imported, which nothing above does.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for kernels there.
for variable in ("GPM_FAST_BACKEND", "GPM_FAST_CPU_ISA"):
    os.environ.pop(variable, None)
if ON_TWIN:
    registry._FACTORIES["cuda"] = TwinBackend

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_and_threads(request):
    """The kernels' tests get two threads. Elsewhere a second only waits for a busy core."""
    torch.manual_seed(0)
    torch.set_num_threads(2 if request.path.parent.name == "kernels" else 1)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    # Few tests make this folder, and `tmp_path` would list all earlier ones for each.
    folder = tmp_path_factory.getbasetemp() / f"choices-{uuid.uuid4().hex}"
    monkeypatch.setenv("GPM_FAST_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def fused_steps(monkeypatch):
    """The number of layers in each launch of a fused step, on any backend."""
    steps = type("Steps", (list,), {"rules": set()})()  # It also names the launches' rules.
    for backend in Backend.__subclasses__():

        def counted(self, jobs, kind, prepare=backend.prepare_update):
            launch = prepare(self, jobs, kind)
            steps.rules.add(kind.rule.name)
            return lambda update: (launch(update), steps.append(len(jobs)))

        monkeypatch.setattr(backend, "prepare_update", counted)
    return steps


@pytest.fixture(params=targets(), ids=str)
def target(request, monkeypatch) -> Target:
    """Each backend, instruction set and device in turn."""
    if request.param.backend == "cpu" and request.param.isa:
        monkeypatch.setenv("GPM_FAST_CPU_ISA", request.param.isa)
    if request.param.isa == "matrix":  # the route that GPUs take for half precision
        monkeypatch.setattr(torch_ops, "matrix_unit_dtypes", lambda _: (torch.bfloat16, torch.half))
    request.param.require()
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' millions of objects stay for good, so no collection need visit them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def deterministic(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("longest"))
    if not torch.cuda.is_available():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("gpu")])
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


def pytest_sessionfinish(session):
    """In CI a skip is a failure: it would mean that a kernel went untested."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("GPM_FAST_FORBID_SKIPS") and reporter and reporter.stats.get("skipped"):
        reporter.write_line("\nGPM_FAST_FORBID_SKIPS is set, and tests were skipped", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
