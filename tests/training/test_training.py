"""`GPM` in a training loop: what was recorded stays, and the rest is learned."""

import copy
import io
import pickle

import pytest
import torch
from support import relative, same_bits
from support.scene import Scene, mlp
from torch import nn, optim

from gpm_fast import CoverageWarning

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")


@pytest.mark.parametrize(
    "make",
    [
        lambda p: optim.SGD(p, 0.05, momentum=0.9, weight_decay=0.01),
        lambda p: optim.AdamW(p, 1e-2, weight_decay=0.1),
        lambda p: optim.AdamW(p, 1e-2, fused=True),
    ],
    ids=["sgd", "adamw", "fused"],
)
def test_one_optimiser_through_two_tasks(make):
    scene = Scene()
    optimizer = scene.attached(make)
    scene.train(optimizer, steps=1)  # its momentum now points into what will be protected
    scene.record().train(optimizer)
    scene.assert_protected_and_learning()


def test_every_backend_trains(target):
    old, new = torch.randn(18, 24, device=target.device).split([6, 12])
    scene = Scene(mlp().to(target.device), old, new, backend=target.backend).record()
    scene.train(scene.attached(), steps=10)
    scene.assert_protected_and_learning()
    assert f"float32: {target.backend}" in scene.gpm.describe()


def test_later_recordings_keep_the_earlier_ones():
    scene = Scene().record()
    optimizer, first = scene.attached(), dict(scene.gpm.bases)
    scene.train(optimizer)
    with scene.gpm.record():
        scene.model(scene.new[:4])
    second = scene.output(scene.new[:4])
    scene.labels = -scene.labels
    scene.train(optimizer)
    assert scene.drift() < 1e-4
    assert relative(scene.output(scene.new[:4]) - second, second) < 1e-4
    for name, basis in scene.gpm.bases.items():
        assert basis.shape[1] == 10
        assert same_bits(basis[:, :6], first[name])


class Logits(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens).logits


def test_gpt2_with_square_conv1d_and_a_tied_head():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=30, n_positions=8, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    scene = Scene(Logits(GPT2LMHeadModel(config)), *torch.randint(30, (6, 4)).split([2, 4]))
    scene.labels = scene.output(scene.new.flip(1)) * 2
    scene.record().train(scene.attached(lambda p: optim.AdamW(p, 1e-3)), steps=60)
    scene.assert_protected_and_learning()
    assert len(scene.gpm.bases) == 9
    assert scene.gpm.bases["inner.transformer.h.0.mlp.c_proj"].shape[0] == 128
    assert "tied" in scene.gpm.report().held_still["inner.transformer.wte.weight"]


def test_a_weight_shared_by_two_modules_protects_the_inputs_of_both():
    model = nn.Sequential(nn.Linear(24, 24), nn.Tanh(), nn.Linear(24, 24))
    model[2].weight = model[0].weight
    scene = Scene(model).record()
    scene.train(scene.attached())
    scene.assert_protected_and_learning()
    assert scene.gpm.bases["0"].shape == scene.gpm.bases["2"].shape == (24, 12)


def test_attach_changes_nothing_before_the_first_recording():
    results = []
    for attach in (False, True):
        torch.manual_seed(0)
        scene = Scene()
        scene.train(scene.attached() if attach else optim.AdamW(scene.model.parameters(), 1e-2))
        results.append(scene.output(scene.new))
    assert same_bits(*results)


def test_the_handle():
    scene = Scene().record()
    optimizer = scene.attached()
    handle = scene.gpm.attach(optimizer)
    assert scene.gpm.attach(optimizer) is handle
    statistics = scene.model[1].running_mean.clone()
    handle.remove()
    handle.remove()
    scene.train(optimizer)
    assert scene.drift() > 0.1
    assert not torch.equal(scene.model[1].running_mean, statistics)
    assert scene.gpm.attach(optimizer) is not handle
    first_layer = scene.model[0](scene.old)
    scene.train(optimizer)
    assert relative(scene.model[0](scene.old) - first_layer, first_layer) < 1e-5


def test_held_parameters_keep_their_bits_and_excluded_ones_train():
    scene = Scene(exclude=["7"]).record()
    before = copy.deepcopy(scene.model.state_dict())
    scene.train(scene.attached())
    changed = {k for k, v in scene.model.state_dict().items() if not torch.equal(v, before[k])}
    assert changed == {"0.weight", "4.weight", "7.weight", "7.bias"}
    assert all(parameter.requires_grad for parameter in scene.model.parameters())
    assert all(module.training for module in scene.model.modules())
    assert set(scene.gpm.bases) == {"0", "4"}


@pytest.mark.parametrize("by_keyword", [False, True])
def test_closures(by_keyword):
    scene = Scene(nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 3)))
    optimizer = scene.attached(lambda p: optim.LBFGS(p, 0.1, max_iter=3))
    optimizer.step(scene.backward)
    scene.record()
    for _ in range(5):
        optimizer.step(closure=scene.backward) if by_keyword else optimizer.step(scene.backward)
    scene.assert_protected_and_learning()


def test_several_optimisers():
    scene = Scene().record()
    optimizers = [
        optim.AdamW(part.parameters(), 1e-2) for part in (scene.model[:4], scene.model[4:])
    ]
    for optimizer in optimizers:
        scene.gpm.attach(optimizer)
    scene.train(*optimizers)
    scene.assert_protected_and_learning()


@pytest.mark.parametrize("projects", [True, False])
def test_a_loop_without_an_optimiser(projects):
    scene = Scene().record()
    if not projects:
        with pytest.raises(RuntimeError, match="no anchor"):
            scene.gpm.restore_weights()
        scene.gpm.reanchor()
    for _ in range(30):
        scene.backward()
        if projects:
            scene.gpm.project_gradients()
            assert scene.model[0].bias.grad is None
        for index in (0, 4, 7):
            weight = scene.model[index].weight
            weight.data -= 0.1 * weight.grad + 0.01 * weight.data
        scene.gpm.restore_weights()
    scene.assert_protected_and_learning()


def edit_one_entry(scene):
    scene.model[0].weight.data[5, 1] += 3


def load_one_entry(scene):
    state = copy.deepcopy(scene.model.state_dict())
    state["0.weight"][5, 1] += 3
    scene.model.load_state_dict(state)


def convert(scene):
    scene.model.double()
    scene.old, scene.new = scene.old.double(), scene.new.double()


@pytest.mark.parametrize(
    "change",
    [
        lambda scene: scene.model[0].weight.data.add_(0.1 * torch.randn(32, 24)),
        lambda scene: (edit_one_entry(scene), scene.gpm.reanchor()),
        load_one_entry,
        convert,
    ],
    ids=["merge", "reanchor", "load", "dtype"],
)
def test_a_change_between_steps_is_not_undone(change):
    scene = Scene(nn.Sequential(nn.Linear(24, 32))).record()
    optimizer = scene.attached(lambda p: optim.SGD(p, 0.1, weight_decay=0.1))
    scene.train(optimizer, steps=2)
    change(scene)
    scene.mark().train(optimizer, steps=2)
    assert scene.drift() < 1e-5


def test_bf16_weights_do_not_drift():
    old, new = torch.randn(18, 24).bfloat16().split([6, 12])
    scene = Scene(nn.Linear(24, 40).bfloat16(), old, new).record()
    optimizer = scene.attached(lambda p: optim.AdamW(p, 5e-3))
    for _ in range(1000):
        scene.model.weight.grad = torch.randn_like(scene.model.weight) * 0.01
        optimizer.step()
    assert scene.drift() < 8e-3


def test_a_replaced_layer_keeps_its_basis_and_a_new_one_starts_empty():
    scene = Scene().record()
    optimizer = scene.attached()
    scene.model[7] = nn.Linear(32, 3)
    scene.model.append(nn.Linear(3, 3).requires_grad_(False))
    optimizer.add_param_group({"params": scene.model[7:].parameters()})
    with pytest.warns(CoverageWarning, match="not in GPM's model"):  # It has the old head too.
        scene.mark().train(optimizer)
    scene.assert_protected_and_learning()
    assert scene.gpm.bases["8"].shape == (3, 0)


def test_a_wrapped_layer_takes_its_basis_to_its_new_name():
    scene = Scene().record()
    scene.model[4] = nn.Sequential(scene.model[4])
    scene.train(scene.attached())
    scene.assert_protected_and_learning()
    assert scene.gpm.bases["4.0"].shape == (32, 6)


def test_copies_of_a_protected_model_are_free():
    scene = Scene().record()
    scene.attached()
    file = io.BytesIO()
    torch.save(scene.model, file)
    assert b"gpm_fast" not in file.getvalue()
    assert b"gpm_fast" not in pickle.dumps(copy.deepcopy(scene.model))
    file.seek(0)
    for twin in (copy.deepcopy(scene.model), torch.load(file, weights_only=False)):
        twin.train()(scene.new)
        assert twin[1].num_batches_tracked == 1
        twin.load_state_dict(scene.model.state_dict())
        assert twin[1].num_batches_tracked == 0
        protected = Scene(twin).record()
        protected.train(protected.attached())
        protected.assert_protected_and_learning()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_a_protected_model_and_its_copy_can_be_scripted():
    scene = Scene().record()
    scene.attached()
    for model in (scene.model, copy.deepcopy(scene.model)):
        assert torch.equal(torch.jit.script(model.eval())(scene.old), scene.kept)


def test_a_model_that_the_first_release_pickled_still_loads():
    hook = pickle.loads(b"cgpm_fast._training.module_hooks\n_Uncopied\n)R.")
    norm = nn.BatchNorm1d(2)
    norm.register_forward_pre_hook(hook)
    norm(torch.randn(3, 2))
    assert norm.num_batches_tracked == 1


def test_looking_at_the_memory_changes_nothing():
    scene = Scene().record()
    before = dict(vars(scene.gpm._protected))
    scene.model[4] = nn.Sequential(scene.model[4])
    assert "4.0" in scene.gpm.bases
    assert "4.0" in scene.gpm.state_dict()["layers"]
    assert "4.0" in str(scene.gpm.report())
    assert all(value is before[name] for name, value in vars(scene.gpm._protected).items())
