"""Loops that could lose protection in silence. Each holds, is refused, or warns early."""

import copy
import functools
import itertools
import sys

import peft
import pytest
import schedulefree
import torch
from support import models, same_bits
from support.scene import Scene
from torch import nn, optim

from gpm_fast import GPM, CoverageWarning, DriftWarning

pytestmark = pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")

HABITS = {
    "decay": lambda p: p.mul_(0.99),
    "clamp": lambda p: p.clamp_(-0.1, 0.1),
    "max-norm": lambda p: p.ndim > 1 and p.copy_(p.renorm(2, 0, 0.4)),
    "pruning": lambda p: p.view(-1)[::3].zero_(),
}


def train_with(habit, scene, optimizer, steps, *, restores):
    for _ in range(steps):
        scene.train(optimizer, steps=1)
        for parameter in scene.model.parameters():
            HABITS[habit](parameter.data)
        if restores:
            scene.gpm.restore_weights()


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("make", [optim.AdamW, optim.SGD])
def test_a_change_after_each_step_warns_once_and_restore_weights_cures_it(habit, make):
    scene = Scene().record()
    optimizer = scene.attached(lambda p: make(p, 2e-2))
    with pytest.warns(
        DriftWarning, match=r"^0, 4.*: changed again.* call gpm\.restore_weights\(\)"
    ) as caught:
        train_with(habit, scene, optimizer, 6, restores=False)
    assert len(caught) == 1
    assert scene.drift() > 0.01
    train_with(habit, scene, optimizer, 5, restores=True)
    assert scene.drift() < 1e-4
    assert max(scene.gpm.verify().values()) < 1e-5


@pytest.mark.parametrize("habit", HABITS)
def test_with_restore_weights_from_the_start_it_holds_and_is_silent(habit):
    scene = Scene().record()
    train_with(habit, scene, scene.attached(), 20, restores=True)
    assert scene.drift() < 1e-4


def test_a_held_tensor_that_is_too_large_to_copy_is_named(monkeypatch):
    monkeypatch.setattr("gpm_fast._training.protections._COPIED_BYTES", 100)
    scene = Scene().record()
    with pytest.warns(DriftWarning, match=r"keeps no copy of 0\.bias"):
        train_with("decay", scene, scene.attached(), 5, restores=True)


def test_a_decayed_adapter_is_no_drift_and_a_clamped_one_warns():
    model, old, new = models.llama(), models.tokens(1, 4), models.tokens(2, 4)
    gpm = models.recorded(model, old)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    trained = [p for p in adapted.parameters() if p.requires_grad]
    gpm.attach(optimizer := optim.AdamW(trained, 1e-2))

    def train(habit):
        for _ in range(5):
            adapted(new, labels=new).loss.backward()
            optimizer.step()
            for parameter in trained:
                habit(parameter.data)

    train(HABITS["decay"])
    assert max(gpm.verify().values()) < 1e-5
    with pytest.warns((DriftWarning, CoverageWarning)) as caught:
        train(HABITS["pruning"])
    assert any("restore_weights" in str(warning.message) for warning in caught)


def interrupt(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("then", ["step", "record", "by hand"])
def test_a_step_that_is_cut_short_is_restored_next(then):
    scene = Scene().record()
    optimizer = optim.AdamW(scene.model.parameters(), 1e-2)
    if then == "by hand":
        for _ in range(2):
            scene.backward()
            scene.gpm.project_gradients()
            optimizer.step()
        assert scene.drift() > 1e-3
        scene.gpm.restore_weights()
    else:
        with optimizer.register_step_post_hook(interrupt), pytest.raises(KeyboardInterrupt):
            scene.gpm.attach(optimizer) and scene.train(optimizer)
        assert scene.drift() > 1e-3
        scene.train(optimizer, steps=1) if then == "step" else scene.gpm.consolidate([scene.old])
    assert scene.drift() < 1e-5


def test_a_nested_step_under_a_decorator_without_wraps():
    def bare(step):
        return lambda *arguments: step(*arguments)

    class Decaying(optim.Adam):
        @bare
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                if parameter.grad is not None:
                    parameter.data *= 0.99
            return super().step()

    scene = Scene().record()
    optim.Adam(scene.model.parameters())  # From now on torch fires the hooks for both classes.
    scene.train(scene.attached(lambda p: Decaying(p, 1e-2)))
    scene.assert_protected_and_learning()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in generators
def test_an_interrupt_anywhere_in_a_recordings_end_leaves_all_of_it_or_none():
    outcomes, calls = set(), 0

    def tracer(limit, frame, event, _):
        nonlocal calls
        if frame.f_globals["__name__"].startswith("gpm_fast"):
            calls += 1
            if calls == limit:
                raise KeyboardInterrupt

    for limit in itertools.count(1, 7):
        scene, calls = (
            Scene(nn.Sequential(nn.Linear(24, 16), nn.BatchNorm1d(16), nn.Linear(16, 3))),
            0,
        )
        optimizer = scene.attached()
        try:
            with scene.gpm.record():
                scene.model(scene.old)
                sys.settrace(functools.partial(tracer, limit))
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        if calls < limit:
            break
        ranks = [basis.shape[1] for basis in scene.gpm.bases.values()]
        outcomes.add(is_whole := scene.gpm.report().recordings)
        assert ranks == [6 * is_whole] * 2
        scene.mark().train(optimizer, steps=1)
        assert (scene.drift() < 1e-5) == is_whole
        assert scene.model[1].num_batches_tracked != is_whole
    assert outcomes == {0, 1}


@pytest.mark.parametrize("history", ["new", "kept", "attached late"])
@pytest.mark.parametrize("make", [schedulefree.AdamWScheduleFree, schedulefree.SGDScheduleFree])
def test_schedule_free_optimisers_hold_after_eval(make, history):
    scene = Scene(nn.Sequential(nn.Linear(24, 32), nn.LayerNorm(32), nn.Linear(32, 3)))
    optimizer = make(scene.model.parameters(), 2e-2, weight_decay=0.1)
    if history == "kept":
        scene.gpm.attach(optimizer)
    if history != "new":
        optimizer.train()
        scene.train(optimizer, steps=5)
        optimizer.eval()
    scene.labels = -scene.labels
    scene.record()
    if history != "kept":
        scene.gpm.attach(optimizer)
    for _ in range(5):
        optimizer.train()
        scene.train(optimizer, steps=10)
        optimizer.eval()
    scene.assert_protected_and_learning()
    assert max(scene.gpm.verify().values()) < 1e-5


class SharpnessAware(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = optim.AdamW(self.param_groups, 1e-2)

    def first_step(self):
        for p in self.param_groups[0]["params"]:
            self.state[p]["start"] = p.data.clone()
            p.data += 0.05 * p.grad

    def second_step(self):
        for p in self.param_groups[0]["params"]:
            p.data = self.state[p]["start"]
        self.base_optimizer.step()


def test_sams_two_steps_hold():
    scene = Scene().record()
    optimizer = scene.attached(SharpnessAware)
    for _ in range(30):
        for half in (optimizer.first_step, optimizer.second_step):
            scene.backward()
            half()
    scene.assert_protected_and_learning()


@pytest.mark.parametrize("case", ["second task", "copy", "new adapter"])
def test_an_optimiser_that_was_never_attached_warns_at_its_first_step(case):
    scene = Scene().record()
    optimizer = scene.attached()
    scene.train(optimizer, steps=1)
    if case == "copy":
        scene, optimizer = copy.deepcopy((scene, optimizer))
    else:
        if case == "new adapter":
            peft.get_peft_model(scene.model, peft.LoraConfig(target_modules=["0"]))
        optimizer = optim.AdamW([p for p in scene.model.parameters() if p.requires_grad])
    with pytest.warns(DriftWarning, match="this AdamW .* is not attached"):
        scene.train(optimizer, steps=1)
    scene.train(optimizer, steps=1)


def test_optimisers_of_what_is_excluded_or_of_another_model_need_no_attach():
    scene, other = Scene(exclude="7").record(), Scene()
    before = scene.model[7].weight.clone()
    scene.train(optim.SGD(scene.model[7].parameters()), steps=2)
    other.train(optim.SGD(other.model.parameters()), steps=2)
    assert not same_bits(scene.model[7].weight.detach(), before.detach())


@pytest.mark.parametrize("projects", [True, False])
def test_a_loop_that_calls_the_halves_itself_needs_no_attach(projects):
    scene = Scene().record()
    optimizer = optim.AdamW(scene.model.parameters(), 1e-2)
    scene.gpm.reanchor()
    for _ in range(40):
        scene.backward()
        if projects:
            scene.gpm.project_gradients()
        optimizer.step()
        scene.gpm.restore_weights()
    scene.assert_protected_and_learning()


def test_two_gpms_on_one_optimiser_warn_unless_their_layers_differ():
    scene = Scene().record()
    with pytest.warns(DriftWarning, match="already attached to another GPM"):
        GPM(scene.model).attach(scene.attached())
    optimizer = optim.SGD(scene.model.parameters())
    handles = [GPM(scene.model[part]).attach(optimizer) for part in (0, 4)]
    assert handles[0] is not handles[1]


def test_update_bn_holds_on_the_model_and_warns_on_an_averaged_copy():
    scene = Scene().record()
    scene.train(scene.attached(), steps=3)
    optim.swa_utils.update_bn([scene.new], scene.model)
    assert scene.drift() < 1e-5
    average = optim.swa_utils.AveragedModel(scene.model)
    with pytest.warns(DriftWarning, match="update_bn"):
        optim.swa_utils.update_bn([scene.new], average)
    assert average.module[1].num_batches_tracked == 1


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(32))

    def forward(self, x):
        if self.training:
            self.codes = 0.9 * self.codes + 0.1 * x.detach().mean(dim=0)
        return x + self.codes


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("kind", ["codebook", "fake quantiser"])
def test_buffers_that_change_in_the_forward_call_warn_unless_excluded(kind):
    def train(**options):
        middle = Codebook() if kind == "codebook" else torch.ao.quantization.FakeQuantize()
        scene = Scene(nn.Sequential(nn.Linear(24, 32), middle, nn.Linear(32, 3)), **options)
        scene.record().train(scene.attached(), steps=5)

    with pytest.warns(DriftWarning, match=r"^1\..*updated by its module's forward call"):
        train()
    train(exclude="1")


def test_a_layer_that_trains_but_was_never_recorded_warns_at_attach():
    scene = Scene().record()
    scene.model.append(nn.Linear(3, 3))
    with pytest.warns(CoverageWarning, match="^8: the layer trains but was never recorded"):
        scene.attached()


@pytest.mark.filterwarnings("ignore::gpm_fast.CapacityWarning")
@pytest.mark.parametrize("cause", ["held", "full", "frozen"])
def test_an_optimiser_that_can_move_nothing_is_said_at_once(cause):
    scene = Scene(nn.Linear(24, 8), torch.randn(60 if cause == "full" else 6, 24)).record()
    scene.model.weight.requires_grad_(cause != "frozen")
    with pytest.warns(CoverageWarning, match="nothing in the optimiser can move"):
        scene.attached(lambda p: optim.SGD([scene.model.bias] if cause == "held" else p))


@pytest.mark.parametrize(
    "change",
    [lambda w: w[:13].zero_(), lambda w: w.clamp_(max=0.99 / 16)],
    ids=["whole rows", "a few entries"],
)
def test_a_habit_that_is_hard_to_see_warns_and_is_cured(change):
    scene = Scene(nn.Linear(256, 256), torch.randn(6, 256), torch.randn(12, 256)).record()
    optimizer = scene.attached(lambda p: optim.AdamW(p, 1e-4))

    def train():
        for _ in range(32):
            scene.train(optimizer, steps=1)
            change(scene.model.weight.data)

    with pytest.warns(DriftWarning, match="restore_weights"):
        train()
    scene.gpm.restore_weights()
    assert scene.drift() < 1e-4


def test_an_optimiser_that_is_attached_only_to_an_empty_gpm_warns():
    scene = Scene().record()
    optimizer = optim.AdamW(scene.model.parameters())
    GPM(scene.model).attach(optimizer)
    with pytest.warns(DriftWarning, match="is not attached"):
        scene.train(optimizer, steps=1)


def test_projecting_without_a_restore_warns_unless_the_optimiser_needs_none():
    def train(kind):
        scene = Scene().record()
        optimizer = kind(scene.model.parameters(), 1e-2)
        for _ in range(3):
            scene.backward()
            scene.gpm.project_gradients()
            optimizer.step()

    train(optim.SGD)
    with pytest.warns(DriftWarning, match="or gpm.restore_weights"):
        train(optim.AdamW)


def test_removing_the_last_optimiser_finishes_a_step_that_was_cut_short():
    scene = Scene().record()
    optimizer = optim.AdamW(scene.model.parameters(), 1e-2)
    optimizer.register_step_post_hook(lambda *_: 1 / 0)
    handle = scene.gpm.attach(optimizer)
    with pytest.raises(ZeroDivisionError):
        scene.train(optimizer, steps=1)
    assert scene.drift() > 1e-3
    handle.remove()
    assert scene.drift() < 1e-4


def test_an_unrecorded_layer_warns_when_it_is_unfrozen():
    scene = Scene().record()
    scene.model.append(nn.Linear(3, 3).requires_grad_(False))
    optimizer = scene.attached()
    scene.train(optimizer, steps=1)
    scene.model[-1].requires_grad_()
    with pytest.warns(CoverageWarning, match="^8: the layer trains but was never recorded") as seen:
        scene.train(optimizer, steps=2)
    assert len(seen) == 1


@pytest.mark.parametrize("where", ["closure", "hook"])
@pytest.mark.parametrize("change", ["record", "load", "wrap"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adam])
def test_a_step_stays_protected_if_the_memory_or_the_scan_changes_within_it(kind, change, where):
    scene = Scene().record()
    optimizer = scene.attached(lambda p: kind(p, 1e-2))
    scene.train(optimizer, steps=2)
    added = torch.randn(2, 24)
    kept = scene.output(added)

    def meddle(*_):
        if change == "record":
            scene.gpm.consolidate([added], progress=False)
        elif change == "load":
            scene.gpm.load_state_dict(scene.gpm.state_dict())
        else:
            scene.model[4] = nn.Sequential(scene.model[4])
            scene.gpm.reanchor()

    if where == "closure":
        optimizer.step(lambda: meddle() or scene.backward())
    else:
        with optimizer.register_step_pre_hook(meddle):
            scene.train(optimizer, steps=1)
    assert scene.drift() < 1e-5
    assert torch.allclose(scene.output(added), kept, atol=1e-5) == (change == "record")
    scene.train(optimizer)
    scene.assert_protected_and_learning()


@pytest.mark.parametrize("source", ["record", "load"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adam, optim.SGD])
def test_a_first_memory_that_comes_in_a_closure_protects_that_step(kind, source):
    scene = Scene().mark()
    stored = Scene(copy.deepcopy(scene.model), scene.old).record().gpm.state_dict()
    optimizer = scene.attached(lambda p: kind(p, 0.2 if kind is optim.SGD else 1e-2))

    def closure():
        scene.record() if source == "record" else scene.gpm.load_state_dict(stored)
        return scene.backward()

    optimizer.step(closure)
    assert scene.drift() < 1e-5
    assert scene.loss() < scene.first_loss
    scene.train(optimizer)
    scene.assert_protected_and_learning()


def test_a_first_recording_in_a_step_hook_warns_in_that_step():
    scene = Scene()
    optimizer = scene.attached()
    optimizer.register_step_pre_hook(lambda *_: scene.record() and None)
    with pytest.warns(DriftWarning, match="drifted since the last recording"):
        scene.train(optimizer, steps=1)
