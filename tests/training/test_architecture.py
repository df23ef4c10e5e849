"""The paths and the seams that docs/development.md describes."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.scene import Scene
from torch import nn

import gpm_fast
from gpm_fast import reference
from gpm_fast._backends.rule import Rule
from gpm_fast._training import adamw, protected_model

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]
PACKAGE = Path(gpm_fast.__file__).parent


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adam, torch.optim.SGD])
def test_a_steady_step_runs_through_the_files_that_the_manual_names(kind):
    scene, seen = Scene(backend="cpu").record(), set()
    scene.train(optimizer := scene.attached(lambda p: kind(p, 1e-2)), steps=3)
    scene.backward()
    sys.setprofile(lambda frame, event, _: event == "call" and seen.add(frame.f_code.co_filename))
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    page = (ROOT / "docs/development.md").read_text(encoding="utf-8")
    path = page.partition("### The path of a step")[2].partition("###")[0]
    named = {PACKAGE / file for file in re.findall(r"\(\.\./gpm_fast/(\S+\.py)\)", path)}
    unfused = set() if kind is torch.optim.AdamW else {PACKAGE / "_training/fused.py"}
    assert {file for file in map(Path, seen) if PACKAGE in file.parents} == named - unfused
    assert len(named) <= 10


def test_a_recording_scans_the_model_once(monkeypatch):
    scene, scans, scan = Scene().record(), [], protected_model.scan_model
    scene.train(scene.attached(), steps=2)
    monkeypatch.setattr(protected_model, "scan_model", lambda *a: scans.append(1) or scan(*a))
    scene.gpm.consolidate([scene.new[:2]], progress=False)
    assert len(scans) == 1


def test_a_layer_that_is_replaced_within_a_recording_is_sealed_as_it_then_is():
    scene = Scene().record()
    with scene.gpm.record():
        scene.model(scene.old)
        scene.model[7] = nn.Linear(32, 3)
    assert max(scene.gpm.verify().values()) < 1e-5


def test_buffers_that_come_or_go_within_a_recording_are_sealed_as_they_then_are():
    scene = Scene()
    scene.model.register_buffer("filled", None)
    scene.model.register_buffer("dropped", torch.ones(3))
    with scene.gpm.record():
        scene.model(scene.old)
        scene.model.filled, scene.model.dropped = torch.ones(3), None
    assert scene.gpm.verify().keys() & {"filled", "dropped"} == {"filled"}


def test_a_norm_that_is_converted_within_a_recording_is_held_still():
    scene = Scene()
    with scene.gpm.record():
        scene.model(scene.old)
        nn.SyncBatchNorm.convert_sync_batchnorm(scene.model)
    scene.mark().train(scene.attached())
    scene.assert_protected_and_learning()


def row_step(weight, g, m, v, basis, anchor, *, lr, beta1, beta2, eps, **_):
    """A rule with one second moment for each row, whose update needs no restore."""
    g = reference.project(g, basis)
    m = beta1 * m + (1 - beta1) * g
    v = beta2 * v + (1 - beta2) * g.square().mean(dim=1, keepdim=True)
    return weight - lr * m / (v.sqrt() + eps), m, v


def make_row_state(optimizer, group, weight):
    state = {"m": torch.zeros_like(weight), "v": torch.zeros(len(weight), 1)}
    optimizer.state[weight].update(state, step=torch.tensor(0.0))


class ByRows(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 3e-3, "betas": (0.9, 0.99), "eps": 1e-3})

    @torch.no_grad()
    def step(self, closure=None):
        closure()
        for weight in (p for p in self.param_groups[0]["params"] if p.grad is not None):
            if not (state := self.state[weight]):
                make_row_state(self, None, weight)
            tensors, nothing = (weight, state["m"], state["v"]), torch.zeros(weight.shape[1], 0)
            numbers = {"lr": 3e-3, "beta1": 0.9, "beta2": 0.99, "eps": 1e-3}
            results = row_step(weight, weight.grad, *tensors[1:], nothing, None, **numbers)
            for tensor, result in zip(tensors, results, strict=True):
                tensor.copy_(result)


def test_a_rule_by_rows_needs_only_its_rule_and_a_kernel(monkeypatch):
    def trained(backend):
        torch.manual_seed(0)
        scene = Scene(backend=backend).record()
        scene.train(scene.attached(ByRows))
        scene.assert_protected_and_learning()
        return scene.model.state_dict(), scene.gpm.describe()

    rule = Rule("ByRows", ByRows, ("m", "v"), {}, row_step, print, make_row_state, ("v",), False)
    monkeypatch.setattr(adamw, "RULES", [*adamw.RULES, rule])
    (fused, described), (unfused, without_kernel) = map(trained, ("reference", "cpu"))
    torch.testing.assert_close(fused, unfused, atol=2e-5, rtol=1e-3)
    assert described.count("fused with ByRows") == 3
    assert without_kernel.count("backend 'cpu' has no kernel for the whole step") == 3
