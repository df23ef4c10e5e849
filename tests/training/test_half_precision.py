"""bf16 and fp16 weights learn under protection, and their rounding does not pile up."""

import copy
import pickle

import peft
import pytest
import torch
from support import BOUNDS, models, random_basis, relative, same_bits
from support.scene import ThreeSteps
from torch import nn, optim

from gpm_fast import GPM, AdamW, GPMWarning, reference
from gpm_fast._backends import pytorch
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._projection.rounding import Noise

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]
loses_updates = pytest.mark.filterwarnings("ignore:.*its own rounding loses")


class Learner:
    """A layer at k = 0.39 d, with a goal that lies about one bf16 step from each weight."""

    def __init__(self, dtype=torch.bfloat16, kind=optim.AdamW, lr=1e-5, backend=None, **options):
        torch.manual_seed(0)
        self.layer = nn.Linear(128, 64, bias=False).bfloat16().to(dtype)
        self.x, self.start = torch.randn(256, 128), self.layer.weight.detach().float().clone()
        self.labels = self.x @ (self.start + 3e-3 * torch.randn(64, 128)).T
        self.gpm = GPM(self.layer, backend=backend)
        self.gpm.import_bases([random_basis(128, 50)])
        self.optimizer = kind(self.layer.parameters(), lr, **options)
        self.attachment = self.gpm.attach(self.optimizer)
        self.parts = self.layer, self.gpm, self.optimizer

    def loss(self):
        return (self.x @ self.layer.weight.float().T - self.labels).square().mean()

    def train(self, steps):
        """Returns the share of the loss that went."""
        first = self.loss().item()
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        return 1 - self.loss().item() / first

    def drift(self):
        basis = self.gpm.bases[""]
        return relative((self.layer.weight.float() - self.start) @ basis, self.start @ basis)


@pytest.mark.parametrize(
    "options",
    [{}, {"kind": AdamW}, {"fused": True}, {"amsgrad": True}, {"backend": "torch"}],
    ids=str,
)
def test_bf16_learns_by_default_whether_or_not_the_step_is_fused(options):
    in_fp32, in_bf16 = Learner(torch.float32, **options).train(200), Learner(**options)
    assert in_bf16.train(200) > 0.8 * in_fp32 > 0.1
    assert max(in_bf16.gpm.verify().values()) < 4e-3


def test_false_rounds_to_nearest():
    nearest = Learner(kind=AdamW, stochastic_rounding=False)
    assert nearest.train(200) < 0.3 * Learner(torch.float32).train(200)
    nearest.gpm.verify()


def test_copies_keep_the_choice_and_a_wrong_one_is_refused():
    optimizer = Learner(kind=AdamW, stochastic_rounding=False).optimizer
    for other in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert other.stochastic_rounding is False
    with pytest.raises(TypeError, match="stochastic_rounding is 'yes'"):
        AdamW(nn.Linear(2, 2).parameters(), stochastic_rounding="yes")


def with_lora(dtype):
    model = models.llama()
    gpm = models.recorded(model, models.tokens(1, 4))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).to(dtype)
    [weight, _] = (p for name, p in adapted.named_parameters() if "lora_B" in name)
    gpm.attach(optim.SGD([weight]))  # While B is zero, A is made orthogonal to the basis.
    nn.init.normal_(weight, std=0.02)
    return adapted, gpm, weight


def with_an_excluded_head(dtype):
    model = models.llama()
    gpm = models.recorded(model, models.tokens(1, 4), exclude="lm_head")
    return model, gpm, model.lm_head.weight


def with_experts(dtype):
    model = models.mixtral()
    gpm = models.recorded(model, models.tokens(1, 8))
    return model, gpm, model.model.layers[0].mlp.experts.down_proj


def with_new_rows(dtype):
    model = models.llama(tie_word_embeddings=True)
    gpm = models.recorded(model, torch.tensor([[3, 4, 5]]), new_tokens=range(10, 40))
    return model, gpm, model.lm_head.weight


def with_channels_last(dtype):
    model = nn.Conv2d(16, 32, 3).to(memory_format=torch.channels_last)
    return model, models.recorded(model, torch.randn(1, 16, 4, 4)), model.weight


@pytest.mark.filterwarnings("ignore::gpm_fast.CoverageWarning")  # Some experts see no token.
@pytest.mark.parametrize(
    "make", [with_lora, with_an_excluded_head, with_experts, with_new_rows, with_channels_last]
)
def test_every_kind_of_weight_adds_up_updates_below_its_precision(make):
    moves = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        model, gpm, weight = make(dtype)
        model.to(dtype)
        weight.data = weight.data.bfloat16().to(dtype)
        start, gradient = weight.detach().float().clone(), torch.randn(weight.shape)
        gpm.attach(optimizer := optim.AdamW([weight], 1e-5, weight_decay=0))
        for _ in range(40):
            weight.grad = torch.empty_like(weight).copy_(gradient)
            optimizer.step()
        moves.append((weight.detach().float() - start).flatten())
        gpm.verify()
    assert moves[1] @ moves[0] / moves[0].square().sum() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("options", [{}, {"backend": "torch"}], ids=str)
def test_rounding_does_not_feed_on_itself(options):
    """A whole restore at each step would have moved the weights by 1.9%."""
    learner = Learner(lr=1e-7, **options)
    learner.train(200)
    assert relative(learner.layer.weight.float() - learner.start, learner.start) < 6e-3


@pytest.mark.parametrize(
    ("backend", "isa"),
    [("torch", ""), *(("cpu", isa) for isa in CpuBackend(torch.device("cpu")).instruction_sets)],
)
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}], ids=str)
def test_the_rounding_of_the_basis_is_not_taken_for_drift(monkeypatch, backend, isa, options):
    """Measured by a basis in bf16, W M misses its anchor, and the weights move by 0.3%."""
    monkeypatch.setattr(pytorch, "matrix_unit_dtypes", lambda _: (torch.bfloat16,))
    monkeypatch.setenv("GPM_FAST_CPU_ISA", isa)
    learner = Learner(lr=0.0, backend=backend, **options)
    learner.train(50)
    assert torch.equal(learner.layer.weight.float(), learner.start)


def test_the_noise_of_slices_is_the_references():
    values, noise = torch.randn(5, 7), Noise(2**32 - 5, torch.tensor(9.0))
    bits = torch.cat([noise.draw(part) for part in values.split(2)])
    [expected, *_] = reference.round_step([values] * 3, torch.bfloat16, seed=2**32 - 5, step=9)
    assert same_bits(
        reference.round_stochastically(values, torch.bfloat16, bits & 0xFFFF), expected
    )


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}], ids=str)
def test_the_bits_repeat_and_leave_the_global_generator_alone(options):
    weights = []
    for seed in range(2):
        learner = Learner(**options)
        state = torch.manual_seed(seed).get_state()
        learner.train(5)
        assert torch.equal(torch.get_rng_state(), state)
        weights.append(learner.layer.weight)
    assert same_bits(*weights)


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_skips_the_step_of_a_weight_without_a_basis(fused):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).bfloat16()
    gpm = models.recorded(model, torch.randn(2, 8).bfloat16(), exclude="1")
    gpm.attach(optimizer := optim.AdamW(model.parameters(), 0.1, fused=fused))
    scaler, weight = torch.amp.GradScaler("cpu"), model[1].weight
    for gain in (1.0, torch.inf, 1.0):
        before = weight.detach().clone()
        optimizer.zero_grad()
        scaler.scale(model(torch.ones(8).bfloat16()).float().sum() * gain).backward()
        scaler.step(optimizer)
        scaler.update()
        assert weight.equal(before) == (gain != 1)
    assert optimizer.state[weight]["step"] == 2
    assert optimizer.state[weight]["exp_avg"].abs().max() < 10


def test_two_memories_of_one_model_share_an_optimiser():
    model, x = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)).bfloat16(), torch.randn(9, 16)
    gpms = [models.recorded(model, x[:3].bfloat16(), exclude=name) for name in "01"]
    optimizer, kept = optim.AdamW(model.parameters(), 1e-2), model(x[:3].bfloat16())
    for gpm in gpms:
        gpm.attach(optimizer)
    for _ in range(10):
        optimizer.step(lambda: (model.zero_grad(), model(x.bfloat16()).square().sum().backward()))
    assert optimizer.state[model[0].weight]["step"] == 10
    assert relative(model(x[:3].bfloat16()) - kept, kept) < BOUNDS[torch.bfloat16]


def test_another_optimiser_loses_nothing_to_the_restore_and_is_told_once_of_its_own_rounding():
    def share_of_fp32(is_protected):
        learned = []
        for dtype in (torch.bfloat16, torch.float32):
            learner = Learner(dtype, optim.Adam, 2e-5)
            if not is_protected:
                learner.attachment.remove()
            learned.append(learner.train(100))
        return learned[0] / learned[1]

    with pytest.warns(GPMWarning, match="Adam trains.*bfloat16.*own rounding loses") as seen:
        protected = share_of_fp32(True)
    assert len(seen) == 1
    assert protected > 0.8 * share_of_fp32(False)


def test_an_optimiser_that_rounds_stochastically_itself_is_not_told():
    learner = Learner(kind=optim.Adam)
    learner.attachment.remove()
    learner.optimizer.bf16_stochastic_round = True
    learner.gpm.attach(learner.optimizer)
    learner.train(1)
    assert not learner.layer.weight.float().equal(learner.start)


@pytest.mark.parametrize("kind", [optim.AdamW, AdamW, optim.Adam, optim.RMSprop])
def test_fp16_with_a_tiny_eps_is_refused_before_anything_changes(kind):
    with pytest.raises(ValueError, match=r"fp16 weights and eps=1e-08.*bfloat16.*raise eps"):
        Learner(torch.float16, kind)
    learner = Learner(torch.float32, kind)
    before = learner.layer.half().weight.detach().clone()
    with pytest.raises(ValueError, match="fp16 weights"):
        learner.train(1)
    assert learner.layer.weight.equal(before)


def test_fp16_with_the_advised_eps_learns_and_keeps_the_old_outputs():
    model, old, new = models.llama().half(), models.tokens(1, 6), models.tokens(4, 6)
    gpm, kept = models.recorded(model, old), models.evaluate(model, old)
    gpm.attach(optimizer := optim.AdamW(model.parameters(), 1e-3, eps=1e-4))
    losses = []
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(model(new, labels=new).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] - 0.3
    assert relative(models.evaluate(model, old) - kept, kept) < 2e-2
    gpm.verify()


def resumed(learner, **options):
    saved, other = copy.deepcopy([part.state_dict() for part in learner.parts]), Learner(**options)
    for part, state in zip(other.parts, saved, strict=True):
        part.load_state_dict(state)
    return other


@loses_updates
@pytest.mark.parametrize(
    "options", [{}, {"kind": AdamW}, {"amsgrad": True}, {"kind": ThreeSteps}], ids=str
)
def test_a_resumed_run_goes_on_bit_for_bit(options):
    unbroken = Learner(lr=1e-3, **options)
    unbroken.train(10)
    assert unbroken.optimizer.state_dict().keys() == {"state", "param_groups"}
    other = resumed(unbroken, lr=1e-3, **options)
    unbroken.train(5), other.train(5)
    assert same_bits(other.layer.weight, unbroken.layer.weight)


def test_saved_anchors_never_undo_weights_that_are_others():
    (learner := Learner()).train(3)
    other = resumed(learner)
    other.start = other.layer.weight.data.neg_().float()
    with pytest.warns(GPMWarning, match="drifted"):
        other.train(3)
    assert other.drift() < 4e-3


def test_reanchor_accepts_even_a_change_as_small_as_rounding():
    (learner := Learner()).train(3)
    learner.start = learner.layer.weight.data.mul_(1 + 2**-7).float()
    learner.gpm.reanchor()
    learner.train(30)
    assert learner.drift() < 3e-3


def test_anchors_in_an_optimisers_checkpoint_of_format_2s_time_are_taken():
    learner = Learner(kind=AdamW, lr=0.0, backend="reference")
    wanted = learner.start @ learner.gpm.bases[""] * 1.008
    state = learner.optimizer.state_dict() | {"anchors": {"(the model)": wanted.double()}}
    learner.optimizer.load_state_dict(state)
    learner.train(30)
    assert relative(learner.layer.weight.float() @ learner.gpm.bases[""] - wanted, wanted) < 4e-3


class Tasks:
    """A bf16 model that has recorded some inputs, and takes large random steps."""

    def __init__(self, kind, **options):
        torch.manual_seed(0)
        self.options, self.old = options, torch.randn(4, 96, 1).bfloat16()
        self.model = nn.Sequential(
            nn.Conv1d(96, 48, 1, bias=False, groups=1 + 2 * (kind == "stack"))
        )
        self.gpm = models.recorded(self.model.bfloat16(), self.old, **options)
        if kind == "lora":
            config = peft.LoraConfig(r=8, target_modules=["0"])
            peft.get_peft_model(self.model, config, autocast_adapter_dtype=False)
        self.kept = self.outputs()
        self.attach()

    def attach(self):
        trained = [p for p in self.model.parameters() if p.requires_grad]
        self.gpm.attach(optimizer := optim.AdamW(trained, 2e-3, betas=(0.0, 0.9), weight_decay=0))
        self.optimizer = optimizer

    def outputs(self):
        return copy.deepcopy(self.model).float()(self.old.float()).detach()

    def drift_over(self, rounds, between):
        for _ in range(rounds):
            for weight in self.optimizer.param_groups[0]["params"]:
                weight.grad = torch.randn_like(weight)
            self.optimizer.step()
            between(self)
        self.gpm.verify()
        return relative(self.outputs() - self.kept, self.kept)


@pytest.mark.parametrize("kind", ["layer", "stack", "lora", "saved once"])
def test_drift_does_not_pile_up_over_resumes(kind, tmp_path):
    def resume(tasks):
        if kind != "saved once":
            tasks.gpm.save(tmp_path / "memory")
        tasks.gpm = GPM(model := copy.deepcopy(tasks.model))
        tasks.gpm.load(tmp_path / "memory")
        tasks.model = model
        tasks.attach()

    (tasks := Tasks(kind)).gpm.save(tmp_path / "memory")
    assert tasks.drift_over(40, resume) < 2 * Tasks(kind).drift_over(40, lambda _: None)


@pytest.mark.filterwarnings("ignore::gpm_fast.CapacityWarning")
@pytest.mark.parametrize("kind", ["layer", "stack"])
@pytest.mark.parametrize("rebalance", [False, True])
def test_drift_does_not_pile_up_over_recordings(kind, rebalance):
    def record(tasks):
        tasks.gpm.consolidate([next(later)], progress=False)

    later = iter(torch.randn(10, 1, 96, 1).bfloat16().repeat(4, 1, 1, 1))
    broken = Tasks(kind, rebalance=rebalance).drift_over(40, record)
    assert broken < 2 * Tasks(kind).drift_over(40, lambda _: None)


def test_a_small_merge_after_a_recording_is_not_undone():
    tasks = Tasks("layer")
    tasks.drift_over(2, lambda _: None)
    adapted = peft.get_peft_model(tasks.model, peft.LoraConfig(target_modules=["0"]))
    assert "anchor" in tasks.gpm.state_dict()["layers"]["0"]
    tasks.gpm.consolidate([tasks.old.roll(1, 1)], progress=False)
    adapted.merge_and_unload()
    assert "anchor" not in tasks.gpm.state_dict()["layers"]["0"]
