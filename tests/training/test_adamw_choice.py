"""The check and the timing that a fused kernel must pass before a GPU uses it."""

import re
from dataclasses import replace

import pytest
import torch
from support import BOUNDS, random_basis
from torch import nn

from gpm_fast import GPM, AdamW, GPMWarning, RowAdamW, register_layer
from gpm_fast._backends import autotune, select, trials
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Mode
from gpm_fast._backends.pytorch import TorchBackend
from gpm_fast._backends.rule import Update, UpdateKind
from gpm_fast._projection.engine import Anchors, Engine, LayerSpec
from gpm_fast._training import adamw
from gpm_fast._training.row_adamw import ROW_ADAMW

pytestmark = pytest.mark.host
PREPARE_UPDATE = CpuBackend.prepare_update


class Transposed(nn.Linear):
    """Its inputs meet the weight's first axis."""


@pytest.fixture(autouse=True)
def _as_gpu(monkeypatch):
    register_layer(Transposed, dim=0)
    monkeypatch.setattr(select, "gpu_backends", lambda device: ["cpu"])
    autotune.autotuner.cache_clear()
    yield
    autotune.autotuner.cache_clear()


def forgetful(backend, jobs, kind):
    """This whole step leaves out the restore."""

    def launch(update):
        for job, weight in zip(jobs, update.weights, strict=True):
            anchoring = job.restore.problem._replace(mode=Mode.ANCHOR)
            backend.prepare([job.restore._replace(problem=anchoring)])([weight])
        PREPARE_UPDATE(backend, jobs, kind)(update)

    return launch


def first_step(layers, dtype=torch.float32, by_rows=False, rank=3):
    return next(steps(layers, dtype, by_rows, rank))


def steps(layers, dtype=torch.float32, by_rows=False, rank=3):
    """Take steps on layers of (vectors, d, dim), and after each yield the layers' descriptions."""
    autotune.autotuner.cache_clear()
    model = nn.ModuleList(
        nn.Linear(d, m, bias=False) if dim else Transposed(m, d, bias=False) for m, d, dim in layers
    ).to(dtype)
    gpm, options = GPM(model), {"eps": 1e-3, "stochastic_rounding": False}
    gpm.import_bases([random_basis(d, rank) for _, d, _ in layers])
    if by_rows:
        optimizer = RowAdamW(model.parameters(), gpm, **options)
    else:
        gpm.attach(optimizer := AdamW(model.parameters(), **options))
    while True:
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        optimizer.step()
        yield gpm.describe().splitlines()[1:]


def assert_refused(monkeypatch, *arguments, fault=forgetful):
    monkeypatch.setattr(CpuBackend, "prepare_update", fault)
    monkeypatch.setattr(autotune.TimingCache, "get", lambda *_: {})
    with pytest.warns(GPMWarning, match="'cpu' is not used for the whole step.*past the bound"):
        assert all(re.search("takes three steps.*cpu failed", x) for x in first_step(*arguments))


@pytest.mark.parametrize("dtype", BOUNDS)
def test_the_check_before_use_on_a_gpu_passes_a_sound_kernel_and_no_other(monkeypatch, dtype):
    layers = [(40, 200, 1), (33, 200, 0)]
    for line in first_step(layers, dtype):
        assert re.search(r"checked, and fastest \[(cpu|three steps) [^]]* ms, [^]]* ms\]$", line)
        assert "three steps" in line.rpartition("[")[2]
    assert_refused(monkeypatch, layers, dtype)


def leaky(backend, jobs, kind):
    """Between restores, a tenth of what the gradient has in the span reaches the weight."""

    def launch(update):
        PREPARE_UPDATE(backend, jobs, kind)(update)
        for job, weight, g in zip(jobs, update.weights, update.gradients, strict=True):
            free, problem = g.clone(), job.restore.problem._replace(mode=Mode.REMOVE)
            backend.prepare([job.restore._replace(problem=problem, anchors=None)])([free])
            weight.sub_(g - free, alpha=0 if update.restores else 0.02)

    return launch


def always(restores):
    return lambda *given: lambda update: PREPARE_UPDATE(*given)(update._replace(restores=restores))


@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("rank", [3, 22])
def test_the_step_by_rows_is_checked_in_both_forms_and_timed_without_a_restore(
    monkeypatch, dtype, rank
):
    def watched(*given):
        return lambda update: (seen.append(update.restores), PREPARE_UPDATE(*given)(update))

    seen = []
    monkeypatch.setattr(CpuBackend, "prepare_update", watched)
    monkeypatch.setattr(CpuBackend, "update_advice", lambda *_: None)
    [line] = first_step([(40, 24, 1)], dtype, True, rank)
    assert "checked, and fastest [" in line
    assert seen[:6] == [False, True, False, False, False, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fault",
    [lambda *_: lambda update: None, leaky, always(False), always(True)],
    ids=["idles", "leaks", "never restores", "always restores"],
)
def test_a_faulty_step_by_rows_is_refused(monkeypatch, dtype, fault):
    assert_refused(monkeypatch, [(40, 200, 1)], dtype, True, fault=fault)


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_step_whose_trial_found_no_memory_is_fused_later(monkeypatch, by_rows):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(autotune, "laps", lambda own, *_, **__: {n: [len(n) + 0.0] for n in own})
    run = steps([(40, 200, 1)], by_rows=by_rows)
    with monkeypatch.context() as patch:
        patch.setattr(trials, "Scratch", no_memory)
        assert re.search("takes three steps.*no memory", next(run)[0])
    *_, [line] = (next(run) for _ in range(4))
    assert "fused with" in line


def test_anchors_that_change_backend_between_restores_take_in_no_drift():
    basis, (weight, g, exp_avg) = random_basis(24, 3), torch.randn(3, 8, 24)
    engine, wanted = Engine([LayerSpec("layer", basis, 1, g.device)], "cpu"), weight @ basis
    anchors = Anchors(
        engine, engine.anchor([weight], {0: select.Choice(TorchBackend(g.device), "")})
    )
    update = Update([weight.add_(0.01)], [g], [[exp_avg], [torch.ones(8, 1)]], [torch.ones(())], [])
    engine.plan_update(UpdateKind(ROW_ADAMW), update, [0], anchors)
    [anchor] = anchors.entries.values()
    assert anchor.route.choice.backend.name == "cpu"
    torch.testing.assert_close(anchor.values * anchor.unit, wanted)


@pytest.mark.parametrize("dim", [1, 0])
def test_a_gpus_trial_has_every_layers_vectors_in_bounded_memory(monkeypatch, dim):
    def fused(backend, jobs, kind):
        vectors.append(sum(job.restore.problem.layout.count for job in jobs))
        return PREPARE_UPDATE(backend, jobs, kind)

    def unfused(update, options):
        vectors.append(sum(map(len, update.weights)))
        sizes.append(update.weights[0].untyped_storage().nbytes())
        adamw.ADAMW.unfused_step(update, options)

    monkeypatch.setattr(trials, "scratch_size", lambda *_: 64_000)
    monkeypatch.setattr(CpuBackend, "prepare_update", fused)
    monkeypatch.setattr(adamw, "RULES", [replace(adamw.ADAMW, unfused_step=unfused)])
    vectors, sizes, layers = [], [], [(700, 16, dim), (40, 24, dim)] * 4
    first_step(layers)
    assert vectors == [4 * 740] * len(vectors)
    assert len(vectors) >= 3
    assert max(sizes) <= 64_000
    assert_refused(monkeypatch, layers)
