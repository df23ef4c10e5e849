"""The check and the timing that a fused kernel must pass before a GPU uses it."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import BOUNDS, random_basis
from torch import nn

from gpm_fast import GPM, AdamW, GPMWarning, register_layer
from gpm_fast._backends import autotune, select, trials
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Mode
from gpm_fast._training import adamw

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


def first_step(layers, dtype=torch.float32):
    """Take a step on layers of (vectors, d, dim), and return the description of each."""
    autotune.autotuner.cache_clear()
    model = nn.ModuleList(
        nn.Linear(d, m, bias=False) if dim else Transposed(m, d, bias=False) for m, d, dim in layers
    ).to(dtype)
    gpm, optimizer = GPM(model), AdamW(model.parameters(), eps=1e-3, stochastic_rounding=False)
    gpm.import_bases([random_basis(d, 3) for _, d, _ in layers])
    gpm.attach(optimizer)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    optimizer.step()
    return gpm.describe().splitlines()[1:]


def assert_refused(monkeypatch, *arguments):
    monkeypatch.setattr(CpuBackend, "prepare_update", forgetful)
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


@pytest.mark.parametrize("dim", [1, 0])
def test_a_gpus_trial_has_every_layers_vectors_in_bounded_memory(monkeypatch, dim):
    def fused(backend, jobs, kind):
        vectors.append(sum(job.restore.problem.layout.count for job in jobs))
        return PREPARE_UPDATE(backend, jobs, kind)

    def unfused(update, options):
        vectors.append(sum(map(len, update.weights)))
        sizes.append(update.weights[0].untyped_storage().nbytes())
        adamw.ADAMW.unfused_step(update, options)

    monkeypatch.setattr(trials, "Scratch", partial(trials.Scratch, scratch_bytes=64_000))
    monkeypatch.setattr(CpuBackend, "prepare_update", fused)
    monkeypatch.setattr(adamw, "RULES", [replace(adamw.ADAMW, unfused_step=unfused)])
    vectors, sizes, layers = [], [], [(700, 16, dim), (40, 24, dim)] * 4
    first_step(layers)
    assert vectors == [4 * 740] * len(vectors)
    assert len(vectors) >= 3
    assert max(sizes) <= 64_000
    assert_refused(monkeypatch, layers)
