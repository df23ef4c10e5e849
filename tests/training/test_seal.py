"""`GPM.verify`, and where the seal is checked by itself."""

import copy

import peft
import pytest
import torch
from support import ROOT, models, random_basis, relative
from support.scene import Scene
from torch import nn, optim
from torch.nn.utils import prune

from gpm_fast import GPM, AdamW, CoverageWarning, DriftWarning, reference

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")


def trained():
    scene = Scene().record()
    scene.train(scene.attached(), steps=5)
    return scene


def test_there_is_a_drift_for_each_layer_held_parameter_and_buffer():
    with pytest.warns(CoverageWarning, match="empty, so nothing is protected"):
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
    scene.gpm.load(models.format_1("mlp"))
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


def sealed_layer(dtype=torch.float32):
    layer, basis = nn.Linear(96, 64, bias=False).to(dtype), random_basis(96, 24)
    (gpm := GPM(layer)).import_bases([basis])
    return layer, gpm, basis


def change_protected_part(weight, basis, size):
    response = weight.detach().float() @ basis
    weight.data += (size * response.std() * torch.randn_like(response) @ basis.T).to(weight.dtype)


@pytest.mark.parametrize(
    ("dtype", "precision", "size"),
    [
        (torch.bfloat16, "highest", 0.014),
        (torch.float16, "highest", 0.0025),
        (torch.float32, "medium", 0.006),
        (torch.float32, "high", 0.003),
    ],
)
def test_a_few_times_the_rounding_is_drift(dtype, precision, size):
    layer, gpm, basis = sealed_layer(dtype)
    gpm.attach(optimizer := optim.AdamW(layer.parameters(), 1e-3, eps=1e-4))
    torch.set_float32_matmul_precision(precision)
    try:
        for _ in range(20):
            layer.weight.grad = torch.randn_like(layer.weight)
            optimizer.step()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert gpm.verify()[""] < size / 3
    change_protected_part(layer.weight, basis, size)
    with pytest.warns(DriftWarning):
        gpm.verify()


def test_a_bf16_weight_that_is_just_as_it_was_explains_no_drift_of_its_adapter():
    model = models.llama().bfloat16()
    gpm = models.recorded(model, models.tokens(1, 6))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=3e-4)
    with pytest.warns(DriftWarning, match="q_proj"):
        assert max(gpm.verify().values()) < 4e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_growth_in_the_free_directions_hides_no_change_and_is_none(dtype):
    layer, gpm, basis = sealed_layer(dtype)
    growth = reference.project(10 * layer.weight.std() * torch.randn(64, 96), basis)
    layer.weight.data = (layer.weight.data + growth).to(dtype)
    gpm.verify()
    change_protected_part(layer.weight, basis, 0.15)
    with pytest.warns(DriftWarning):
        assert 0.1 < gpm.verify()[""] < 0.2


def test_sound_members_of_a_stack_do_not_hide_one(tmp_path):
    stack = nn.Conv1d(128 * 24, 128 * 16, 1, groups=128, bias=False).bfloat16()
    (gpm := GPM(stack)).import_bases([basis := random_basis(24, 6)] * 128)
    gpm.save(tmp_path / "memory")
    (gpm := GPM(stack)).load(tmp_path / "memory")
    change_protected_part(stack.weight[77 * 16 : 78 * 16, :, 0], basis, 0.05)
    with pytest.warns(DriftWarning):
        assert 0.03 < max(gpm.verify().values()) < 0.08


@pytest.mark.parametrize("rounding", [None, False])
@pytest.mark.parametrize("lr", [2e-5, 1e-3])
@pytest.mark.parametrize("shape", ["depthwise", "heads", "wide"])
def test_rounding_gives_no_false_alarm_in_small_or_uneven_layers(shape, lr, rounding):
    make, count = {
        "depthwise": (lambda: nn.Conv1d(200, 200, 9, groups=200), 1),
        "heads": (lambda: nn.Linear(16, 1), 40),
        "wide": (lambda: nn.Linear(2048, 16), 1),
    }[shape]
    model = nn.ModuleList(make() for _ in range(count))
    for layer in model if shape == "depthwise" else ():
        layer.weight.data *= torch.randn(200, 1, 1).mul(1.5).exp()
    gpm, pushes = GPM(model.bfloat16()), [torch.randn_like(layer.weight) for layer in model]
    gpm.import_bases([random_basis(len(basis), 1) for basis in gpm.bases.values()])
    gpm.attach(optimizer := AdamW(model.parameters(), lr, stochastic_rounding=rounding))
    for step in range(1, 121):
        for layer, push in zip(model, pushes, strict=True):
            layer.weight.grad = push + torch.randn_like(push)
        optimizer.step()
        if step % 40 == 0:
            assert max(gpm.verify().values()) > 0
            gpm.import_bases({})  # The new seal is of rounded weights.


def old_stack():
    """What tests/data/stack_v2.safetensors and stack_v3.safetensors were made from."""
    stack = nn.Conv1d(6, 12, 2, groups=3, bias=False)
    stack.weight.data = torch.arange(48.0).sin().view(12, 2, 2).bfloat16()
    return stack


@pytest.mark.parametrize("version", [2, 3])
def test_the_stored_seal_of_a_stack_still_checks(version):
    (gpm := GPM(stack := old_stack())).load(ROOT / f"tests/data/stack_v{version}.safetensors")
    assert [basis.shape[1] for basis in gpm.bases.values()] == [2, 2, 2]
    gpm.load_state_dict(gpm.state_dict())
    assert gpm.verify()[""] < 1e-12
    stack.weight.data[5] *= 2
    with pytest.warns(DriftWarning):
        gpm.verify()
