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
from gpm_fast._training import protected_model, step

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


def test_the_host_plans_a_step_before_it_waits_for_the_device():
    scene, events = Scene().record(), []
    scene.train(optimizer := scene.attached(), steps=2)
    scene.backward()

    def watch(frame, event, call):
        if event == "call" and PACKAGE in Path(frame.f_code.co_filename).parents:
            events.append("host")
        elif event == "c_call" and call.__name__ in ("tolist", "run_update"):
            events.append(call.__name__)

    sys.setprofile(watch)
    try:
        optimizer.step()
    finally:
        sys.setprofile(None)
    assert events.count("tolist") == 1
    assert events[events.index("tolist") + 1] == "run_update"


@pytest.mark.parametrize("kind", [torch.optim.AdamW, gpm_fast.RowAdamW])
def test_a_change_that_the_late_wait_finds_is_kept_and_the_step_is_taken_once(kind):
    scene = Scene().record()
    optimizer = scene.attached(lambda p: kind(p, *[scene.gpm] * (kind is gpm_fast.RowAdamW)))
    scene.train(optimizer, steps=2)
    scene.model[7].weight.data.mul_(1.5)
    scene.mark().train(optimizer, steps=1)
    assert scene.drift() < 1e-4
    assert optimizer.state[scene.model[0].weight]["step"] == 3


def test_a_step_refuses_to_be_captured(monkeypatch):
    scene = Scene().record()
    scene.backward()
    optimizer, before = scene.attached(), scene.model[0].weight.clone()
    monkeypatch.setattr(step, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="a CUDA graph cannot capture a protected step"):
        optimizer.step()
    assert torch.equal(scene.model[0].weight, before)
