"""Optimisers, and the things that training loops do around them."""

import copy
import pickle

import pytest
import torch
from support import models, relative, same_bits
from support.scene import Scene, mlp
from torch import nn, optim

from gpm_fast import CoverageWarning
from gpm_fast._projection.engine import Engine

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.AdamW(p, 1e-2, foreach=True),
        lambda p: optim.Adafactor(p, 5e-2, weight_decay=0.1),
        lambda p: optim.Muon([w for w in p if w.ndim == 2], 2e-2),
    ],
    ids=["foreach", "adafactor", "muon"],
)
def test_a_new_optimiser_for_each_task(make):
    scene = Scene()
    scene.train(scene.attached(make), steps=2)
    scene.record().train(scene.attached(make))
    scene.assert_protected_and_learning()


class Decaying(optim.Adam):
    fails = False

    @torch.no_grad()
    def step(self, closure=None):
        if self.fails:
            raise KeyboardInterrupt
        for parameter in self.param_groups[0]["params"]:
            if parameter.grad is not None:
                parameter.mul_(0.99)
        return super().step(closure)


def test_a_subclass_whose_step_calls_that_of_its_base_and_may_raise():
    scene = Scene().record()
    optim.Adam(scene.model.parameters())  # from now on torch fires the hooks for both classes
    optimizer = scene.attached(lambda p: Decaying(p, 1e-2))
    optimizer.fails = True
    with pytest.raises(KeyboardInterrupt):
        scene.train(optimizer)
    optimizer.fails = False
    scene.train(optimizer)
    scene.assert_protected_and_learning()


def test_a_scheduler_accumulation_clipping_and_autocast():
    scene = Scene().record()
    optimizer = scene.attached()
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 2e-2, total_steps=40)
    for step in range(40):
        optimizer.zero_grad(set_to_none=step % 2)
        with torch.autocast("cpu"):
            for x, y in zip(scene.new.chunk(2), scene.labels.chunk(2), strict=True):
                (scene.model.train()(x) - y).square().mean().backward()
            if step % 3:
                scene.gpm.project_gradients()
            nn.utils.clip_grad_norm_(scene.model.parameters(), 0.5)
            optimizer.step()
        scheduler.step()
    scene.assert_protected_and_learning()


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_with_skipped_steps(fused):
    scene = Scene().record()
    optimizer = scene.attached(lambda p: optim.AdamW(p, 1e-2, fused=fused))
    scaler, weight = torch.amp.GradScaler("cpu"), scene.model[0].weight
    for step in range(50):
        optimizer.zero_grad()
        scaler.scale((scene.model.train()(scene.new) - scene.labels).square().mean()).backward()
        if overflows := step % 7 == 0:
            weight.grad[0, 0] = torch.inf
        before = weight.detach().clone()
        scaler.step(optimizer)
        scaler.update()
        assert (relative(weight - before, before) < 1e-6) == overflows
    scene.assert_protected_and_learning()


def test_gradient_checkpointing():
    model, old = models.llama(use_cache=False), models.tokens(2, 5)
    model.gradient_checkpointing_enable()
    models.assert_promise(models.recorded(model, old), model, old, models.tokens(4, 5))


def test_missing_gradients():
    scene = Scene().record()
    optimizer = scene.attached()
    for step in range(60):
        scene.backward()
        scene.model[(0, 4, 7)[step % 3]].weight.grad = None
        optimizer.step()
    scene.assert_protected_and_learning()


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, 2e-6), (torch.bfloat16, 1e-2)])
def test_drift_does_not_grow_through_5000_steps(dtype, limit):
    old, new = torch.randn(18, 24).to(dtype).split([6, 12])
    scene = Scene(nn.Linear(24, 40).to(dtype), old, new).record()
    optimizer, start = scene.attached(lambda p: optim.AdamW(p, 2e-3)), scene.model.weight.clone()
    for step in range(5000):
        scene.model.weight.grad = torch.randn_like(start)
        optimizer.step()
        assert step % 500 != 499 or scene.drift() < limit
    assert relative(scene.model.weight - start, start) > 0.5


def engine_calls(monkeypatch):
    calls = []
    for name in ("project", "anchor", "restore"):
        method, job = getattr(Engine, name), name.partition("_")[0]
        monkeypatch.setattr(
            Engine, name, lambda *a, n=job, m=method, **k: calls.append(n) or m(*a, **k)
        )
    return calls


def test_a_step_makes_one_call_for_the_gradients_and_one_for_the_weights(monkeypatch):
    scene = Scene().record()
    optimizer = scene.attached(optim.Adam)
    scene.train(optimizer, steps=1)
    calls = engine_calls(monkeypatch)
    scene.train(optimizer, steps=2)
    assert calls == ["project", "restore"] * 2


@pytest.mark.filterwarnings("ignore:.*its own rounding loses")
@pytest.mark.parametrize("twist", ["none", "momentum", "weight_decay", "hook", "bf16"])
def test_only_plain_sgd_restores_rarely(twist, monkeypatch):
    dtype = torch.bfloat16 if twist == "bf16" else torch.float32
    scene = Scene(
        nn.Linear(24, 8).to(dtype), *torch.randn(18, 24).to(dtype).split([6, 12])
    ).record()
    optimizer = scene.attached(lambda p: optim.SGD(p, 0.1))
    scene.train(optimizer, steps=1)
    if twist in ("momentum", "weight_decay"):
        optimizer.param_groups[0][twist] = 0.1
    if twist == "hook":
        weight = scene.model.weight
        optimizer.register_step_pre_hook(lambda *_: setattr(weight, "grad", weight.grad + 0.01))
    calls = engine_calls(monkeypatch)
    scene.train(optimizer, steps=150)
    assert calls.count("restore") == (2 if twist == "none" else 150)
    assert "anchor" not in calls
    scene.assert_protected_and_learning(1e-2 if twist == "bf16" else 2e-6)


def test_a_rare_restore_does_not_undo_a_change_made_by_hand():
    scene = Scene(nn.Linear(24, 8)).record()
    optimizer = scene.attached(lambda p: optim.SGD(p, 0.1))
    scene.train(optimizer, steps=5)
    scene.model.weight.data.add_(0.1)
    scene.mark().train(optimizer, steps=70)
    scene.assert_protected_and_learning(2e-6)


@pytest.mark.parametrize("how", ["step", "projected twice", "closure"])
def test_the_share_of_the_gradient_that_survives(how):
    scene = Scene(nn.Linear(24, 8)).record()
    optimizer, basis = scene.attached(lambda p: optim.SGD(p, 0)), scene.gpm.bases[""]
    scene.train(optimizer, steps=1)
    assert "gradient kept" not in str(scene.gpm.report())
    scene.gpm.track_gradients()
    scene.backward()
    g = scene.model.weight.grad.clone()
    if how != "step":
        scene.gpm.project_gradients()
    optimizer.step(scene.backward if how == "closure" else None)
    expected = 1 - (g @ basis).square().sum() / g.square().sum()
    assert scene.gpm.report().layers[0].gradient_kept == pytest.approx(expected.item(), abs=1e-5)
    assert "gradient kept" in str(scene.gpm.report())


def test_held_parameters_ignore_momentum_and_decay():
    scene = Scene()
    optimizer = scene.attached(lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.1))
    scene.train(optimizer, steps=3)
    bias = scene.record().model[0].bias.detach().clone()
    scene.train(optimizer, steps=3)
    assert same_bits(scene.model[0].bias.detach(), bias)


def test_a_compiled_model_with_batch_norm_that_trained_before_its_recording():
    scene = Scene(torch.compile(mlp(), backend="aot_eager"))
    optimizer = scene.attached()
    scene.train(optimizer, steps=2)
    scene.record().train(optimizer)
    scene.assert_protected_and_learning()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_model_with_its_gpm_is_protected_too(duplicate):
    scene = Scene().record()
    scene.train(scene.attached(), steps=1)
    scene = duplicate(scene)
    scene.train(scene.attached())
    scene.assert_protected_and_learning()


@pytest.mark.filterwarnings("ignore:.*cannot be projected")
@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_spectral_norm_is_held_still_with_its_power_iteration(norm):
    scene = Scene(nn.Sequential(norm(nn.Linear(24, 32)), nn.Linear(32, 3))).record()
    scene.train(scene.attached())
    assert scene.drift() < 1e-4


def test_parameters_outside_the_model_and_a_layer_that_lost_its_basis_are_said_aloud():
    scene = Scene().record()
    optimizer = scene.attached(lambda p: optim.SGD([*p, nn.Parameter(torch.ones(2))]))
    with pytest.warns(CoverageWarning, match="1 parameters that are not in GPM's model"):
        scene.train(optimizer, steps=1)
    scene.model[0] = nn.Sequential(nn.Linear(24, 32))
    with pytest.warns(CoverageWarning) as caught:
        scene.attached()
    assert "nothing protected in 0.0" in str(caught[0].message)
