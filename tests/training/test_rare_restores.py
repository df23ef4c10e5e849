"""`RowAdamW` restores seldom, and often enough that W M stays within its bound at every step."""

import pytest
import torch
from support import random_basis, relative
from torch import nn

from gpm_fast import GPM, RowAdamW, reference
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.reference import ReferenceBackend
from gpm_fast._backends.rule import Update

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]
COUNT, WIDTH, RANK = 48, 128, 24


class Run:
    """One layer, whose gradients have a share of their energy inside the memory."""

    def __init__(self, dtype=torch.float32, lr=1e-4, backend=None, **options):
        self.model = nn.Linear(WIDTH, COUNT, bias=False)
        self.weight, self.basis = self.model.weight, random_basis(WIDTH, RANK, torch.float64)
        nn.init.normal_(self.weight, std=0.02)
        self.gpm = GPM(self.model.to(dtype), backend=backend)
        self.gpm.import_bases([self.basis.float()])
        self.optimizer = RowAdamW([self.weight], self.gpm, lr, **options)
        self.anchor = self.weight.detach().double() @ self.basis

    def gradients(self, count, share=0.99):
        free = reference.project(torch.randn(count, COUNT, WIDTH), self.basis)
        inside = torch.randn(count, COUNT, RANK) @ self.basis.T.float()
        both = share**0.5 * inside / inside.norm() + (1 - share) ** 0.5 * free / free.norm()
        return both.to(self.weight.dtype)

    def drift(self):
        return relative(self.weight.detach().double() @ self.basis - self.anchor, self.anchor)

    def worst_drift(self, gradients):
        drifts = []
        for gradient in gradients:
            self.weight.grad = gradient.clone()
            self.optimizer.step()
            drifts.append(self.drift())
        return max(drifts)


@pytest.fixture
def restores(monkeypatch):
    """Whether each launch of the C++ kernel restored."""
    seen, prepare = [], CpuBackend.prepare_update

    def watched(self, jobs, kind):
        launch = prepare(self, jobs, kind)
        return lambda update: (launch(update), seen.append(update.restores))

    monkeypatch.setattr(CpuBackend, "prepare_update", watched)
    return seen


@pytest.fixture
def bf16_products(monkeypatch):
    """The reference backend leaks as a processor with fast bf16 products does under "medium"."""

    def leaking(self, jobs, kind, prepare=ReferenceBackend.prepare_update):
        launch, basis = prepare(self, jobs, kind), jobs[0].restore.packed

        def run(update: Update):
            g, rounded = update.gradients[0].double(), basis.bfloat16().double()
            sums = (g.bfloat16().double() @ rounded).bfloat16().double()
            error = (g @ basis) @ basis.T - sums @ rounded.T
            numbers, before = update.groups[0], update.state[0][0].clone()
            update.state[0][0].add_(error * (1 - numbers.beta1) / numbers.beta1)
            try:
                launch(update)
            except Exception:
                update.state[0][0].copy_(before)
                raise

        return run

    monkeypatch.setattr(ReferenceBackend, "prepare_update", leaking)
    monkeypatch.setattr(ReferenceBackend, "update_eps", lambda *_: 2**-7)


@pytest.fixture
def medium():
    torch.set_float32_matmul_precision("medium")
    yield
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("steps", [200, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("dtype", "lr", "backend", "bound"),
    [
        (torch.float32, 1e-3, None, 1e-5),
        (torch.float32, 1e-3, "torch", 1e-5),
        (torch.bfloat16, 1e-4, None, 5e-3),
        (torch.bfloat16, 1e-4, "torch", 5e-3),
    ],
    ids=str,
)
def test_the_drift_stays_within_its_bound(dtype, lr, backend, bound, steps):
    run = Run(dtype, lr, backend)
    start = run.weight.detach().clone()
    assert run.worst_drift(run.gradients(steps)) <= bound
    assert relative(run.weight - start, start) > 0.05


@pytest.mark.parametrize("steps", [200, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("lr", [3e-5, 1e-3])
def test_under_medium_even_a_leak_that_adds_up_stays_within_it(
    medium, bf16_products, backend, lr, steps
):
    run = Run(lr=lr, backend=backend)
    [same] = run.gradients(1)
    assert run.worst_drift(same * (-1) ** (step // 50) for step in range(steps)) <= 2e-3
    assert max(run.gpm.verify().values()) < 1e-5


def test_large_rows_do_not_hide_small_ones_that_leak_more(medium, bf16_products):
    run = Run(lr=3e-4, backend="reference")
    [same], [large] = run.gradients(1, share=0.999) / 100, run.gradients(1, share=0.5)
    same[::8] = large[::8]
    assert run.worst_drift(same * (-1) ** (step // 50) for step in range(100)) <= 2e-3
    assert max(run.gpm.verify().values()) < 1e-5


def test_weights_that_outgrow_their_anchors_are_restored_more_often():
    run = Run(lr=5e-3, weight_decay=0)
    assert run.worst_drift([*run.gradients(1, share=0.0)] * 130) <= 1e-5
    assert run.weight.std() > 30 * 0.02


def test_a_gradient_that_suddenly_turns_into_the_memory_brings_the_restores_forward(
    medium, bf16_products
):
    run = Run(lr=2e-4, backend="reference", betas=(0.9, 0.9))
    harmless, [leaking] = run.gradients(70, share=0.0), run.gradients(1, share=0.999)
    assert run.worst_drift([*harmless, *[leaking * 4] * 70]) <= 2e-3


@pytest.mark.parametrize(
    ("dtype", "options", "count"),
    [
        (torch.float32, {}, 2),
        (torch.float32, {"weight_decay": 1.1}, 14),
        (torch.bfloat16, {}, 44),
        (torch.bfloat16, {"stochastic_rounding": False}, 128),
    ],
    ids=str,
)
def test_restores_are_rare(restores, dtype, options, count):
    run = Run(dtype, **options)
    run.worst_drift(run.gradients(128, share=0.5))
    assert len(restores) == 128
    assert sum(restores) == count


@pytest.mark.parametrize(
    "look", ["verify", "save", "state_dict", "record", "shrink", "restore_weights"]
)
def test_what_looks_at_the_weights_finds_them_restored(tmp_path, medium, bf16_products, look):
    run = Run(lr=2e-5, backend="reference")
    assert run.worst_drift(run.gradients(12)) > 5e-5
    run.optimizer = None  # The restore is owed even when the optimiser is gone.
    if look == "record":
        with run.gpm.record():
            run.model(run.basis.T.float())
    else:
        getattr(run.gpm, look)(*{"save": [tmp_path / "memory"], "shrink": [RANK]}.get(look, []))
    assert run.drift() < 1e-6
    run.gpm.verify()  # `save` has left the decay.
    version = run.weight._version
    assert max(run.gpm.verify().values()) < 1e-6
    assert run.weight._version == version


def test_a_verify_after_every_step_does_not_lose_bf16s_decay():
    run = Run(torch.bfloat16, lr=1e-2, weight_decay=0.05)
    free = reference.project(run.weight.detach().double(), run.basis).norm()
    for _ in range(100):
        run.worst_drift([torch.zeros_like(run.weight)])
        run.gpm.verify()
    left = reference.project(run.weight.detach().double(), run.basis).norm() / free
    assert left == pytest.approx((1 - 5e-4) ** 100, abs=3e-3)
