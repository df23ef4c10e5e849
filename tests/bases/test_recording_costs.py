"""What a recording really allocates and runs, against its plan."""

from collections import Counter
from itertools import accumulate

import pytest
import torch
from support import random_basis
from torch.utils._python_dispatch import TorchDispatchMode

from gpm_fast._bases import methods
from gpm_fast._bases.accumulator import Accumulator
from gpm_fast._bases.settings import Settings

pytestmark = pytest.mark.host
each_backend = pytest.mark.parametrize("backend", ["cpu", "torch"])
each_method = pytest.mark.parametrize("method", ["exact", "randomized", "incremental"])


def allocations(work):
    """Return the work's result, the bytes that it leaves allocated, and their peak."""
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        result = work()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    levels = [*accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))]
    return result, levels[-1], max(levels)


@each_method
@pytest.mark.parametrize(
    ("backend", "threshold", "old_rank", "rebalance"),
    [
        ("cpu", 0.99, 0, False),
        ("torch", 0.99, 0, False),
        ("torch", 0.99, 12, False),
        ("cpu", 0.99, 24, True),
        ("cpu", 1.0, 12, False),
    ],
)
def test_the_plan_is_what_a_layer_allocates(method, backend, threshold, old_rank, rebalance):
    width = 300 if method == "exact" else 2000
    x, old, energies = torch.randn(300, width), random_basis(width, old_rank), torch.ones(old_rank)
    options = Settings(threshold, 24, method, False, backend, 1e9, rebalance=rebalance)

    def record():
        accumulator = Accumulator("layer", width, old, options, energies / 30)
        accumulator.add(x)
        accumulator.add(x)
        return accumulator

    accumulator, kept, _ = allocations(record)
    choice, (_, _, finishing) = accumulator.choice, allocations(accumulator.finish)
    assert kept == pytest.approx(choice.kept_bytes + choice.shared_bytes, rel=0.01)
    assert 0.4 * choice.finishing_bytes < finishing < 1.02 * choice.finishing_bytes


@pytest.mark.parametrize("method", ["randomized", "incremental"])
@pytest.mark.parametrize("width", [400, 403])
def test_layers_of_one_width_draw_one_probe_and_find_what_they_would_alone(
    monkeypatch, method, width
):
    def gaussian(*arguments, real=methods.gaussian):
        draws.append(arguments)
        return real(*arguments)

    def recorded(old):
        accumulator = Accumulator("layer", width, old, Settings(0.99, 14, method, False, None, 1e9))
        accumulator.add(x)
        return accumulator

    monkeypatch.setattr(methods, "gaussian", gaussian)
    draws, x, olds = [], torch.randn(256, width), [random_basis(width, k) for k in (0, 0, 2, 5)]
    together = [layer.finish().basis for layer in [*map(recorded, olds)]]
    assert len(draws) == 1
    assert recorded(olds[-1]).finish().basis.equal(together[-1])
    assert len(draws) == 2  # the first draw went with its layers


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen.add((func.__name__.partition(".")[0], getattr(args and args[0], "dtype", None)))
        return func(*args, **(kwargs or {}))


@each_backend
@each_method
def test_batches_run_no_fp64_product_and_only_merges_factorise(method, backend):
    x, batches = torch.randn(256, 200), Counter()
    options = Settings(0.99, 12, method, False, backend, 1e9)
    accumulator = Accumulator("layer", 200, random_basis(200, 2), options)
    for _ in range(32):
        with Operators() as operators:
            accumulator.add(x)
        products = {dtype for name, dtype in operators.seen if name.rstrip("_").endswith("mm")}
        assert torch.float64 not in products
        batches.update(seen for seen in operators.seen if "linalg" in seen[0])
    solvers = [(f"linalg_{name}", torch.float32) for name in ("cholesky_ex", "solve_triangular")]
    batches.pop(("linalg_vector_norm", torch.float32), None)
    assert batches == (dict.fromkeys(solvers, 16) if method == "incremental" else {})
