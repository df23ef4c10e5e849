"""`GPM.verify`, and where the seal is checked by itself."""

import copy

import peft
import pytest
import torch
from support import ROOT, models, relative
from support.scene import Scene
from torch import nn, optim
from torch.nn.utils import prune

from gpm_fast import GPM, DriftWarning

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")


def trained():
    scene = Scene().record()
    scene.train(scene.attached(), steps=5)
    return scene


def test_there_is_a_drift_for_each_layer_held_parameter_and_buffer():
    assert Scene().gpm.verify() == {}
    drifts = trained().gpm.verify()
    held = {"0.bias", "1.weight", "1.bias", "4.bias", "5.weight", "5.bias", "7.bias"}
    assert drifts.keys() == {"0", "4", "7", "1.running_mean", "1.running_var"} | held
    assert max(drifts.values()) < 2e-6


@pytest.mark.parametrize("size", [1e-3, 0.2])
def test_the_drift_is_about_the_relative_change_of_the_protected_part(size):
    scene = trained()
    weight, basis = scene.model[4].weight, scene.gpm.bases["4"]
    change = size * weight.std() * torch.randn_like(weight)
    expected = relative(change @ basis, weight @ basis)
    weight.data += change
    with pytest.warns(DriftWarning, match=r"^4 \(by .*\) drifted.*restore_weights.*reanchor"):
        drifts = scene.gpm.verify()
    assert 0.5 < drifts.pop("4") / expected < 2
    assert max(drifts.values()) < 2e-6


@pytest.mark.parametrize("name", ["4.bias", "5.bias", "1.running_var"])
def test_one_changed_entry_of_a_held_tensor_shows(name):
    scene = trained()
    scene.model.state_dict()[name][3] += 0.1
    with pytest.warns(DriftWarning, match=rf"^{name} \(.*{'buffer' if 'run' in name else 'step'}"):
        scene.gpm.verify()


@pytest.mark.parametrize("occasion", ["record", "import", "save", "load"])
def test_it_is_checked_by_itself(occasion, tmp_path):
    scene = trained()
    scene.gpm.save(tmp_path / "memory")
    scene.model[0].weight.data *= 0.9
    if occasion == "load":
        scene.gpm.load(tmp_path / "memory")
    check = {
        "record": scene.record,
        "import": lambda: scene.gpm.import_bases({}),
        "save": lambda: scene.gpm.save(tmp_path / "later"),
        "load": lambda: scene.train(scene.attached(), steps=3),
    }[occasion]
    with pytest.warns(DriftWarning, match="^0 ") as caught:
        check()
    [warning] = [warning for warning in caught if warning.category is DriftWarning]
    assert warning.filename.startswith(str(ROOT / "tests"))


def test_anchors_that_renew_themselves_leave_the_seal_and_reanchor_renews_it():
    scene = trained()
    scene.model[0].weight.data *= 0.9
    scene.train(scene.attached(), steps=2)
    with pytest.warns(DriftWarning):
        assert scene.gpm.verify()["0"] > 0.03
    scene.gpm.reanchor()
    assert max(scene.gpm.verify().values()) == 0


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_a_model_and_its_file_alone_show_that_protection_held(tmp_path, dtype):
    scene = trained()
    scene.gpm.save(tmp_path / "memory", dtype=dtype)
    auditor = GPM(model := copy.deepcopy(scene.model))
    auditor.load(tmp_path / "memory")
    assert max(auditor.verify().values()) < (1e-2 if dtype else 2e-6)
    model[7].reset_parameters()
    with pytest.warns(DriftWarning, match=r"7 \("):
        auditor.verify()


def test_a_memory_of_format_1_is_sealed_at_its_first_step():
    scene = trained()
    old = scene.gpm.state_dict() | {"version": 1}
    scene.gpm.load_state_dict({key: old[key] for key in old.keys() - {"seal", "tensors"}})
    assert scene.gpm.verify() == {}
    scene.train(scene.attached(), steps=3)
    assert 0 < max(scene.gpm.verify().values()) < 2e-6


def test_the_random_numbers_never_change():
    """A saved seal must mean the same in every later release."""
    layer = nn.Linear(3, 2)
    layer.load_state_dict({"weight": torch.arange(6.0).view(2, 3), "bias": torch.ones(2)})
    gpm = GPM(layer)
    gpm.load(ROOT / "tests/data/memory_v2.safetensors")
    drifts = gpm.verify()
    assert drifts.keys() == {"", "bias"}
    assert max(drifts.values()) < 1e-12


@pytest.mark.parametrize("back_to", [torch.bfloat16, torch.float32])
def test_a_cast_is_no_drift_and_neither_is_training_after_it(back_to):
    scene = trained()
    state = scene.gpm.state_dict()
    scene.model.bfloat16().to(back_to)
    scene.new, scene.labels = scene.new.to(back_to), scene.labels.to(back_to)
    scene.gpm.load_state_dict(state)
    scene.train(scene.attached())
    assert 1e-4 < max(scene.gpm.verify().values()) < 1e-2


def test_averaged_weights_are_no_drift_however_often_they_are_swapped_in():
    scene = Scene().record()
    optimizer, average = scene.attached(), optim.swa_utils.AveragedModel(scene.model)
    for _ in range(8):
        scene.train(optimizer, steps=2)
        average.update_parameters(scene.model)
        for own, averaged in zip(scene.model.parameters(), average.parameters(), strict=True):
            own.data.copy_(averaged)
    assert max(scene.gpm.verify().values()) < 1e-5
    assert scene.drift() < 1e-4


def test_a_weight_that_starts_at_zero_a_grown_head_and_infinite_masks_are_no_drift():
    model = nn.Sequential(nn.Linear(24, 32), nn.Linear(32, 3, bias=False))
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu())
    nn.init.zeros_(model[1].weight)
    scene = Scene(model).record()
    scene.train(scene.attached())
    model[1].weight = nn.Parameter(torch.cat([model[1].weight, torch.randn(2, 32)]))
    assert max(scene.gpm.verify().values()) < 1e-5
    model[1].weight = nn.Parameter(model[1].weight[:2])
    with pytest.warns(DriftWarning, match="new shape"):
        assert scene.gpm.verify()["1"] == torch.inf


@pytest.mark.filterwarnings("ignore:.*already act on the protected inputs")
@pytest.mark.parametrize("make", [models.llama, models.gpt2])
def test_adapters_count_so_that_merging_is_no_drift(make):
    model, old, new = make(), models.tokens(1, 4), models.tokens(2, 4)
    gpm = models.recorded(model, old)
    config = peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=make is models.gpt2)
    adapted = peft.get_peft_model(model, config)
    models.assert_promise(gpm, adapted, old, new, steps=10, rate=1e-2)
    gpm.consolidate([new], progress=False)
    with adapted.disable_adapter(), pytest.warns(DriftWarning):
        gpm.verify()
    adapted.merge_adapter()
    assert max(gpm.verify().values()) < 1e-5
    adapted.unmerge_adapter()
    adapted.merge_and_unload()
    assert max(gpm.verify().values()) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_round_trip_that_steps_have_covered_is_no_drift(dtype, steps_before):
    scene = Scene().record()
    optimizer = scene.attached()
    scene.train(optimizer, steps=steps_before)
    scene.model.load_state_dict({n: t.to(dtype) for n, t in scene.model.state_dict().items()})
    scene.train(optimizer, steps=3)
    assert max(scene.gpm.verify().values()) > 1e-4


def test_a_sealed_tensor_that_is_gone_or_is_now_computed_has_drifted():
    scene = Scene().record()
    prune.l1_unstructured(scene.model[4], "weight", 0.5)
    with pytest.warns(DriftWarning, match=r"^4 \(by inf\).*prune"):
        scene.gpm.verify()
    prune.remove(scene.model[4], "weight")
    scene.gpm.reanchor()
    state, scene.model[5] = scene.gpm.state_dict(), nn.Identity()
    with pytest.warns(DriftWarning, match=r"^5.weight \(by inf\)"):
        scene.gpm.verify()
    scene.gpm.load_state_dict(state, strict=False)
    del scene.model[7]
    assert max(scene.gpm.verify().values()) < 1e-6
