"""The fused step, of torch's AdamW and of ours, ends where three separate steps end."""

import copy
import pickle
from functools import partial

import pytest
import torch
from support import same_bits
from support.scene import Scene, ThreeSteps
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from torch.profiler import profile

from gpm_fast import AdamW
from gpm_fast._backends.cpu.launcher import CpuBackend

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]

# The default eps would turn the rounding of a zero gradient into a full step.
SETTINGS = {"lr": 1e-2, "eps": 1e-3, "weight_decay": 0.1}
FUSED = "fused with AdamW"


def plain_loop(scene, optimizer):
    scene.train(optimizer, steps=6)


def trained(kind, loop=plain_loop, make=Scene, groups=nn.Module.parameters, **options):
    torch.manual_seed(0)
    scene = make().record()
    optimizer = kind(groups(scene.model), **SETTINGS | options)
    scene.gpm.attach(optimizer)
    loop(scene, optimizer)
    return scene, optimizer


def assert_as_torch(*arguments, layers=3, **options):
    theirs, other = trained(ThreeSteps, *arguments, **options)
    close = partial(torch.testing.assert_close, atol=2e-5, rtol=1e-3)
    for kind in (torch.optim.AdamW, AdamW):
        ours, optimizer = trained(kind, *arguments, **options)
        assert type(optimizer) is kind
        assert optimizer.state_dict().keys() == other.state_dict().keys()
        close(ours.model.state_dict(), theirs.model.state_dict())
        close(optimizer.state_dict()["state"], other.state_dict()["state"])
        assert optimizer.state_dict()["param_groups"] == other.state_dict()["param_groups"]
        assert ours.drift() < 1e-4
        assert ours.loss() != ours.first_loss
        assert max(ours.gpm.verify().values()) < 1e-5
        assert ours.gpm.describe().count(FUSED) == layers, ours.gpm.describe()
    return ours.gpm.describe()


@pytest.mark.parametrize(
    "options",
    [
        *({}, {"fused": True}, {"foreach": True}, {"maximize": True}),
        *({"betas": (0.0, 0.9)}, {"lr": torch.tensor(1e-2)}),
    ],
    ids=str,
)
def test_it_ends_where_torchs_ends(options):
    assert_as_torch(**options)


@pytest.mark.parametrize("backend", ["cpu", "reference", "triton", "torch"])
def test_a_named_backend_fuses_or_says_that_it_cannot(backend):
    fused = 0 if backend == "torch" else 3
    loop = lambda scene, optimizer: scene.train(optimizer, steps=2)  # noqa: E731
    described = assert_as_torch(loop, make=partial(Scene, backend=backend), layers=fused)
    assert described.count(f": {backend} (") == 3
    assert fused or "three steps: backend 'torch' has no kernel for the whole step" in described


def test_all_groups_share_one_launch_and_nothing_else_is_launched(monkeypatch):
    launches = []

    def counting(name):
        real = getattr(CpuBackend, name)

        def prepare(*arguments):
            launch = real(*arguments)
            return lambda given: (launches.append(name), launch(given))

        monkeypatch.setattr(CpuBackend, name, prepare)

    counting("prepare"), counting("prepare_update")
    scene, optimizer = trained(AdamW, groups=lambda m: [{"params": [p]} for p in m.parameters()])
    launches.clear()
    scene.train(optimizer, steps=2)
    assert launches == ["prepare_update"] * 2


def test_it_allocates_nothing_of_a_weights_size():
    def make():
        return Scene(nn.Linear(512, 512, bias=False), torch.randn(4, 512), torch.randn(4, 512))

    _, optimizer = trained(AdamW, make=make)
    with profile(profile_memory=True) as seen:
        optimizer.step()
    assert 0 < max(event.cpu_memory_usage for event in seen.events()) < 512 * 512 // 8


def scheduled(scene, optimizer):
    scheduler = OneCycleLR(optimizer, 3e-2, total_steps=8)  # It changes beta1 too.
    for _ in range(6):
        scene.train(optimizer, steps=1)
        scheduler.step()


def clipped(scene, optimizer, project=False):
    for _ in range(6):
        scene.backward()
        scene.model(scene.new[:4]).sum().backward()
        if project:
            scene.gpm.project_gradients()
        nn.utils.clip_grad_norm_(scene.model.parameters(), 0.5)
        optimizer.step()


def with_closure(scene, optimizer):
    for _ in range(6):
        assert optimizer.step(scene.backward) > 0


def with_a_missing_gradient(scene, optimizer):
    for number in range(6):
        scene.backward()
        scene.model[4 * (number % 2)].weight.grad = None
        optimizer.step()


def resumed(scene, optimizer):
    for kind in (torch.optim.AdamW, type(optimizer)):
        scene.train(optimizer, steps=2)
        state, optimizer = optimizer.state_dict(), kind(scene.model.parameters())
        optimizer.load_state_dict(state)
        scene.gpm.attach(optimizer)
    scene.train(optimizer, steps=2)


def with_a_group_added(scene, optimizer):
    held_back = optimizer.param_groups[0]["params"].pop(0)
    scene.train(optimizer, steps=2)
    optimizer.add_param_group({"params": [held_back], "lr": 3e-2, "weight_decay": 0})
    scene.train(optimizer, steps=3)


def over_two_tasks(scene, optimizer):
    scene.train(optimizer, steps=3)
    scene.gpm.consolidate([scene.new[:3]], progress=False)
    scene.train(optimizer, steps=3)


@pytest.mark.parametrize(
    "loop",
    [
        *(scheduled, clipped, partial(clipped, project=True), with_closure, resumed),
        *(with_a_missing_gradient, with_a_group_added, over_two_tasks),
    ],
)
def test_ordinary_loops(loop):
    assert_as_torch(loop)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_and_its_skipped_steps(fused):
    def scaled(scene, optimizer):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024)
        for number in range(5):
            optimizer.zero_grad()
            scaler.scale((scene.model(scene.new) - scene.labels).square().mean()).backward()
            if overflows := number in (0, 3):
                scene.model[0].weight.grad[0, 0] = torch.inf
            before = scene.model[4].weight.clone()
            scaler.step(optimizer)
            scaler.update()
            assert torch.allclose(scene.model[4].weight, before, atol=1e-6) == overflows
        assert optimizer.state[scene.model[0].weight]["step"] == 3

    (ours, _), (theirs, _) = (
        trained(k, scaled, fused=fused) for k in (torch.optim.AdamW, ThreeSteps)
    )
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.gpm.describe().count(FUSED) == 3


def test_amsgrad_takes_three_steps():
    assert "three steps: amsgrad is set" in assert_as_torch(amsgrad=True, layers=0)


def test_whoever_watches_the_step_sees_what_they_would_see_under_torchs():
    def hooked(scene, optimizer):
        weight, basis = scene.model[0].weight, scene.gpm.bases["0"]

        def look(*_):
            assert (weight.grad @ basis).norm() < 1e-5 * weight.grad.norm()

        optimizer.register_step_pre_hook(look)
        scene.train(optimizer, steps=3)

    def tracked(scene, optimizer):
        scene.gpm.track_gradients()
        scene.train(optimizer, steps=3)
        assert 0 < scene.gpm.report().layers[0].gradient_kept < 1

    for loop in (hooked, tracked):
        assert "other step hooks" in assert_as_torch(loop, layers=0)


@pytest.mark.parametrize("form", [torch.contiguous_format, torch.channels_last])
def test_convolutions(form):
    def make():
        model = nn.Sequential(nn.Conv2d(6, 5, 3), nn.Flatten()).to(memory_format=form)
        return Scene(model, torch.randn(2, 6, 4, 4), torch.randn(5, 6, 4, 4))

    described = assert_as_torch(make=make, layers=form is torch.contiguous_format)
    assert ("channels-last" in described) == (form is torch.channels_last)


def test_attentions_three_parts_take_one_step_together():
    def make():
        layer = nn.TransformerEncoderLayer(24, 2, 32, dropout=0)
        return Scene(layer, torch.randn(3, 1, 24), torch.randn(4, 2, 24))

    assert_as_torch(make=make, layers=6)


@pytest.mark.filterwarnings("ignore::gpm_fast.CapacityWarning")
def test_full_and_excluded_layers():
    def make():
        model = nn.Sequential(nn.Linear(4, 24), nn.GELU(), nn.Linear(24, 24), nn.Linear(24, 3))
        return Scene(model, torch.randn(6, 4), torch.randn(12, 4), exclude="3.bias")

    (ours, _), (theirs, _) = (trained(kind, make=make) for kind in (AdamW, ThreeSteps))
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    assert "three steps: the weight cannot move" in ours.gpm.describe()


def test_alone_before_a_recording_and_after_remove_it_is_torchs_bit_for_bit():
    results = []
    for kind in (torch.optim.AdamW, AdamW):
        torch.manual_seed(0)
        scene, calls = Scene(), []
        optimizer = kind(scene.model.parameters())
        optimizer.register_step_post_hook(lambda *_, calls=calls: calls.append(1))
        scene.train(optimizer, steps=2)
        handle = scene.gpm.attach(optimizer)
        scene.train(optimizer, steps=2)
        scene.record()
        handle.remove()
        scene.train(optimizer, steps=2)
        assert len(calls) == 6
        results.append(list(scene.model.parameters()))
    assert all(map(same_bits, *results))


def test_describe_says_before_the_first_step_what_it_will_do():
    scene, _ = trained(AdamW, lambda *_: None)
    assert scene.gpm.describe().count(FUSED) == 3


def test_a_failed_closure_leaves_the_optimiser_whole_and_the_next_step_protected():
    scene, optimizer = trained(AdamW)
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    scene.train(optimizer)
    scene.assert_protected_and_learning()


def test_a_change_between_steps_is_kept_and_a_stale_graph_is_refused():
    scene, optimizer = trained(AdamW)
    scene.model[7].weight.data.mul_(2)
    scene.mark().train(optimizer, steps=2)
    assert scene.drift() < 1e-4
    loss = scene.model(scene.new).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_copies_keep_the_rounding_and_a_wrong_value_is_refused():
    _, optimizer = trained(AdamW, stochastic_rounding=True)
    for other in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert other.stochastic_rounding
    with pytest.raises(TypeError, match="stochastic_rounding is 'yes'"):
        AdamW(nn.Linear(2, 2).parameters(), stochastic_rounding="yes")


def test_a_subclass_with_a_step_of_its_own_is_restored_after_it():
    class Decaying(AdamW):
        def step(self, closure=None):
            super().step(closure)
            self.param_groups[0]["params"][0].data.mul_(0.99)

    scene, _ = trained(Decaying)
    assert scene.drift() < 1e-4


def test_a_closure_that_accumulates_and_clips_ends_as_the_same_loop_without_one():
    def loop(scene, optimizer, has_closure):
        def finish():
            scene.model(scene.new[:4]).sum().backward()
            nn.utils.clip_grad_norm_(scene.model.parameters(), 0.01)

        for _ in range(3):
            scene.backward()
            optimizer.step(finish if has_closure else finish())

    expected = trained(ThreeSteps, partial(loop, has_closure=False))[0].model.state_dict()
    for kind in (ThreeSteps, torch.optim.AdamW, AdamW):
        scene, _ = trained(kind, partial(loop, has_closure=True))
        torch.testing.assert_close(scene.model.state_dict(), expected)


def test_coupled_weight_decay_takes_three_steps():
    def groups(model):
        return [{"params": model.parameters(), "decoupled_weight_decay": False}]

    assert "decoupled_weight_decay is off" in assert_as_torch(groups=groups, layers=0)


def test_a_compiled_step():
    def compiled(scene, optimizer):
        step = torch.compile(lambda: optimizer.step(), backend="eager")
        for _ in range(2):
            scene.backward()
            step()

    assert_as_torch(compiled)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW])
def test_gradients_are_there_after_a_step_and_for_an_earlier_hook(kind):
    scene, seen = Scene().record(), []
    optimizer, weight = kind(scene.model.parameters()), scene.model[0].weight
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.grad))
    scene.gpm.attach(optimizer)
    scene.train(optimizer, steps=1)
    assert seen[0] is weight.grad is not None
    scene, optimizer = trained(kind)
    assert scene.model[0].weight.grad is not None


def test_describe_opens_with_whether_the_whole_step_is_fused():
    def first_line(make, **options):
        scene = Scene(**options).record()
        scene.optimizer = scene.attached(make)
        return scene.gpm.describe().splitlines()[0]

    def partly(parameters):
        first, *others = parameters
        return torch.optim.AdamW([{"params": [first], "amsgrad": True}, {"params": others}])

    assert first_line(torch.optim.AdamW) == "The whole step is fused for all 3 protected weights."
    assert "fused for 2 of the 3" in first_line(partly)
    assert "fused for none of the 3" in first_line(torch.optim.SGD)
    images = dict.fromkeys(["old", "new"], torch.randn(1, 6, 4, 4))  # It has had no backward pass.
    assert "fused for all 1" in first_line(AdamW, model=nn.Conv2d(6, 5, 3), **images)
