"""`RowAdamW` follows the reference's rule on every route, and in the loops that people write."""

import copy
import io
import pickle
from functools import partial

import pytest
import torch
from support import models, relative, same_bits
from support.scene import Scene
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from transformers.pytorch_utils import Conv1D

from gpm_fast import GPM, AdamW, DriftWarning, RowAdamW, reference
from gpm_fast._training.fused import hyperparameters

pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning"),
    pytest.mark.filterwarnings("ignore::gpm_fast.CapacityWarning"),
]
# A step's decay is a tenth of what may be put off.
SETTINGS = {"lr": 1e-2, "eps": 1e-6, "weight_decay": 0.011}
FUSED = "fused with RowAdamW"


class Oracle:
    """Takes the reference's steps in fp64 on the model's gradients, site by site."""

    def __init__(self, gpm, optimizer):
        self.gpm, self.optimizer, self.states = gpm, optimizer, {}
        self.sites = [site for site in gpm._protected.scan.sites if site.is_projected]
        self.weights = {site: self.vectors(site, site.weight) for site in self.sites}

    @staticmethod
    def vectors(site, tensor):
        region, part = site.region, site.region.select(tensor.detach()).double()
        part = part.flatten(region.dim) if region.flattens else part.movedim(region.dim, -1)
        return part.reshape(-1, site.width).clone()

    def step(self, scale=1.0):
        for site in (site for site in self.sites if site.weight.grad is not None):
            w, basis = self.weights[site], self.gpm.bases[site.name].double()
            m, v, step = self.states.get(site, (0 * w, 0 * w[:, :1], 0))
            groups = self.optimizer.param_groups
            [group] = (g for g in groups if any(p is site.weight for p in g["params"]))
            numbers = hyperparameters(group)._replace(lr=float(group["lr"]))._asdict()
            g, m = self.vectors(site, site.weight.grad) / scale, reference.project(m, basis)
            self.weights[site], *state = reference.row_adamw_step(
                w, g, m, v, basis, w @ basis, step=step + 1, **numbers
            )
            self.states[site] = (*state, step + 1)

    def assert_followed(self, bound=2e-5):
        assert max(self.gpm.verify().values()) < 1e-5
        assert self.states
        for site, expected in self.weights.items():
            assert relative(self.vectors(site, site.weight) - expected, expected) < bound, site.name


def follow(scene, optimizer, steps=14, before=lambda: None, after=lambda: None, oracle=None):
    oracle = oracle or Oracle(scene.gpm, optimizer)
    for _ in range(steps):
        scene.backward()
        before()
        oracle.step()
        optimizer.step()
        after()
    return oracle


def new_optimizer(scene, **options):
    return RowAdamW(scene.model.parameters(), scene.gpm, **SETTINGS | options)


@pytest.mark.parametrize("backend", [None, "reference", "torch"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.5},
        {"maximize": True, "betas": (0.5, 0.0)},
        {"lr": torch.tensor(0.01)},
    ],
    ids=str,
)
def test_it_follows_the_rule(backend, options, fused_steps):
    scene = Scene(backend=backend).record()
    follow(scene, new_optimizer(scene, **options)).assert_followed()
    assert scene.drift() < 1e-4
    assert fused_steps == ([] if backend == "torch" else [3] * 14)
    assert scene.gpm.describe().count(FUSED) == (0 if backend == "torch" else 3)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2)

    def forward(self, x):
        return self.attention(x, x, x)[0]


KINDS = {
    "columns": (partial(Conv1D, 9, 24), (24,)),
    "convolution": (partial(nn.Conv2d, 3, 5, 3), (3, 3, 3)),
    "channels-last": (lambda: nn.Conv2d(3, 5, 3).to(memory_format=torch.channels_last), (3, 3, 3)),
    "narrow stack": (partial(nn.Conv1d, 12, 6, 2, groups=3), (12, 2)),
    "wide stack": (partial(nn.Conv1d, 140, 6, 1, groups=2), (140, 1)),
    "attention": (Attending, (16,)),
    "a full layer": (lambda: nn.Sequential(nn.Linear(3, 24), nn.Tanh(), nn.Linear(24, 5)), (3,)),
    "fp64": (lambda: nn.Linear(24, 5).double(), (24,)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_layer_follows_the_rule(kind):
    make, shape = KINDS[kind]
    model = make()
    old, new = (torch.randn(n, *shape).to(next(model.parameters()).dtype) for n in (4, 9))
    scene = Scene(model, old, new).record()
    follow(scene, new_optimizer(scene)).assert_followed()
    assert scene.drift() < 1e-5


@pytest.mark.parametrize("make", [models.mixtral, models.gpt_oss])
def test_experts_follow_the_rule(make):
    model = make(hidden_size=72, intermediate_size=80, num_hidden_layers=1)
    scene = Scene.__new__(Scene)
    scene.gpm, new = models.recorded(model, models.tokens(3, 8)), models.tokens(2, 5)
    scene.backward = lambda: (model.zero_grad(), model(new, labels=new).loss.backward())
    follow(scene, RowAdamW(model.parameters(), scene.gpm, **SETTINGS), steps=5).assert_followed(
        1e-4
    )
    assert FUSED in next(x for x in scene.gpm.describe().splitlines() if "gate_up_proj" in x)


@pytest.mark.parametrize("route", ["kernel", "torch", "stack", "tracked", "clipped"])
def test_a_gradient_inside_the_memory_does_not_become_a_step(route):
    model = nn.Conv1d(24, 6, 1, groups=2 if route == "stack" else 1, bias=False)
    old = torch.randn(4, 24, 1)
    gpm = models.recorded(model, old, backend="torch" if route == "torch" else None)
    gpm.track_gradients(route == "tracked")
    optimizer, before = (
        RowAdamW(model.parameters(), gpm, 0.1, eps=0, weight_decay=0),
        model.weight + 0,
    )
    model(old).square().sum().backward()
    if route == "clipped":
        gpm.project_gradients()
        model.weight.grad *= 1e3
    optimizer.step()
    assert (model.weight - before).abs().max() < 1e-4


def test_groups_a_scheduler_clipping_and_a_weight_that_misses_steps():
    scene = Scene().record()
    first, *rest = scene.model.parameters()
    optimizer = RowAdamW([{"params": rest, "weight_decay": 0.03}], scene.gpm, **SETTINGS)
    optimizer.add_param_group({"params": [first], "betas": (0.8, 0.9)})
    schedule, misses = OneCycleLR(optimizer, [0.02, 0.005], total_steps=80), iter(range(80))

    def before():
        nn.utils.clip_grad_norm_(scene.model.parameters(), 0.1)
        scene.model[4].weight.grad = scene.model[4].weight.grad if next(misses) % 3 else None

    follow(scene, optimizer, 70, before, schedule.step).assert_followed(1e-4)


def test_it_follows_the_rule_while_the_route_changes():
    scene = Scene().record()
    optimizer, turns = new_optimizer(scene), iter(range(99))
    follow(
        scene, optimizer, 20, lambda: scene.gpm.track_gradients(next(turns) % 5 > 2)
    ).assert_followed()


def test_a_gradient_that_is_projected_by_hand_follows_the_rule():
    scene = Scene().record()
    oracle = Oracle(scene.gpm, optimizer := new_optimizer(scene))
    for _ in range(5):
        scene.backward(), oracle.step(scale=4), scene.gpm.project_gradients()
        for weight in (p for p in scene.model.parameters() if p.grad is not None):
            weight.grad /= 4
        optimizer.step()
    oracle.assert_followed()


@pytest.mark.parametrize(("first", "second"), [("bfloat16", "float32"), ("float32", "float64")])
def test_the_state_follows_a_model_that_is_cast(first, second):
    model = nn.Linear(24, 8, bias=False).to(getattr(torch, first))
    gpm = models.recorded(model, torch.randn(4, 24).to(model.weight.dtype))
    optimizer = RowAdamW(model.parameters(), gpm, betas=(0.0, 0.9))
    for dtype in (first, second, second):
        model.to(getattr(torch, dtype))
        model.weight.grad = torch.randn_like(model.weight)
        expected = reference.project(model.weight.grad.double(), gpm.bases[""])
        optimizer.step()
    assert relative(optimizer.state[model.weight]["exp_avg"] - expected, expected) < 1e-5


def test_weights_that_are_swapped_in_do_not_take_the_trained_ones_decay():
    scene = Scene().record()
    first = (weight := scene.model[7].weight).detach().clone()
    oracle = follow(scene, new_optimizer(scene), steps=8)
    trained = weight.detach().clone()
    weight.data.copy_(first)
    scene.gpm.verify()
    assert relative(weight - first, first) < 1e-6
    weight.data.copy_(trained)
    follow(scene, oracle.optimizer, steps=1, oracle=oracle).assert_followed(1e-4)


def test_a_closure_ends_as_the_same_loop_without_one():
    scene = Scene().record()
    oracle = Oracle(scene.gpm, optimizer := new_optimizer(scene))
    for _ in range(5):
        assert optimizer.step(lambda: (scene.backward(), oracle.step())[0]) > 0
    oracle.assert_followed()
    assert scene.model[0].weight.grad is not None


def test_a_loss_scaler_and_its_skipped_steps():
    scene, scaler = Scene().record(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    oracle = Oracle(scene.gpm, optimizer := new_optimizer(scene))
    for step in range(6):
        optimizer.zero_grad()
        scaler.scale((scene.model(scene.new) - scene.labels).square().mean()).backward()
        if step == 2:
            scene.model[0].weight.grad[0, 0] = torch.inf
        else:
            oracle.step(scaler.get_scale())
        scaler.step(optimizer)
        scaler.update()
    oracle.assert_followed()


@pytest.mark.parametrize("backend", [None, "torch"])
def test_one_optimiser_serves_several_tasks_and_its_state_keeps_its_shapes(backend):
    scene = Scene(old=torch.randn(3, 24), backend=backend)
    oracle = follow(scene, optimizer := new_optimizer(scene), steps=4)
    shapes = [state["exp_avg_sq_row"].shape for state in optimizer.state.values() if len(state) > 3]
    assert shapes == [(32, 1), (32, 1), (3, 1)]
    for _ in range(2):  # The first moment points along the new directions.
        scene.old = scene.new[:3].clone()
        scene.new = scene.new.roll(3, 0)
        follow(scene.record(), optimizer, oracle=oracle)
        assert scene.drift() < 1e-4
        oracle.assert_followed(1e-4)


def test_a_basis_that_differs_in_only_two_rows_has_the_first_moment_projected():
    model = nn.Linear(256, 4, bias=False)
    optimizer = RowAdamW(model.parameters(), gpm := GPM(model))
    for direction in (101, 102):
        (other := GPM(model)).import_bases([torch.eye(256)[:, [direction]]])
        gpm.load_state_dict(other.state_dict())
        before, model.weight.grad = model.weight[:, direction].clone(), torch.ones(4, 256)
        optimizer.step()
        assert torch.equal(model.weight[:, direction], before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_parameters_take_adamws_step(dtype):
    def trained(make):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(24, 8), nn.Linear(8, 3)).to(dtype)
        gpm = models.recorded(model, torch.randn(4, 24).to(dtype), exclude=["0.bias", "1"])
        gpm.attach(optimizer := make(model.parameters(), gpm))
        for _ in range(5):
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
        return list(model.parameters())[1:]

    assert all(map(same_bits, trained(RowAdamW), trained(lambda weights, _: AdamW(weights))))


def saved_and_loaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "order", ["model optimizer gpm", "optimizer gpm model", "model gpm optimizer"]
)
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, order):
    def new_run():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 3))
        scene = Scene(model)
        return scene, new_optimizer(scene, lr=3e-3)

    (scene, optimizer), states = new_run(), {}
    scene.record().train(optimizer, steps=8)
    for name in order.split():
        if name == "gpm":
            scene.gpm.save(tmp_path / "memory")
        else:
            owner = scene.model if name == "model" else optimizer
            states[name] = saved_and_loaded(owner.state_dict())
    resumed, other = new_run()
    resumed.model.load_state_dict(states["model"])
    resumed.gpm.load(tmp_path / "memory")
    other.load_state_dict(states["optimizer"])
    for own, its in (scene, optimizer), (resumed, other):
        own.train(its, steps=9)
        own.gpm.verify()
    for ours, theirs in zip(resumed.model.parameters(), scene.model.parameters(), strict=True):
        assert relative(ours - theirs, theirs) < 2e-6


def test_going_back_to_a_checkpoint_drops_the_decay_that_was_put_off_since():
    scene = Scene().record()
    weight, optimizer = scene.model[7].weight, new_optimizer(scene)
    before, state = weight.detach().clone(), saved_and_loaded(optimizer.state_dict())
    scene.train(optimizer, steps=5)
    weight.data.copy_(before)
    optimizer.load_state_dict(state)
    scene.gpm.verify()
    assert torch.equal(weight, before)


def test_a_bf16_run_resumes_bit_for_bit(tmp_path):
    def new_run():
        torch.manual_seed(0)
        scene = Scene(nn.Linear(24, 32).bfloat16(), *torch.randn(2, 6, 24).bfloat16())
        return scene, new_optimizer(scene, lr=1e-3)

    (scene, optimizer), (resumed, other) = new_run(), new_run()
    scene.record().train(optimizer, steps=8)
    resumed.model.load_state_dict(scene.model.state_dict())
    other.load_state_dict(saved_and_loaded(optimizer.state_dict()))
    scene.gpm.save(tmp_path / "memory")
    resumed.gpm.load(tmp_path / "memory")
    scene.train(optimizer, steps=70), resumed.train(other, steps=70)
    assert same_bits(scene.model.weight, resumed.model.weight)


@pytest.mark.parametrize("backend", [None, "torch"])
@pytest.mark.parametrize("stochastic", [None, False])
def test_bf16_learns_at_a_small_rate_unless_it_rounds_to_nearest(backend, stochastic):
    model = nn.Linear(64, 64, bias=False).bfloat16()
    nn.init.uniform_(model.weight, 0.5, 1)
    gpm, before = (
        models.recorded(model, torch.eye(64)[:8].bfloat16(), backend=backend),
        model.weight + 0,
    )
    optimizer = RowAdamW(
        model.parameters(), gpm, 1e-4, weight_decay=0, stochastic_rounding=stochastic
    )
    model.weight.grad = torch.ones_like(model.weight)
    for _ in range(100):
        optimizer.step()
    moved = (before.float() - model.weight.float())[:, 8:].mean().item()
    assert moved == pytest.approx(0 if stochastic is False else 1e-2 * (64 / 56) ** 0.5, abs=1e-3)


def test_a_change_by_hand_is_found_by_verify_and_kept_by_the_next_step():
    scene = Scene().record()
    scene.train(optimizer := new_optimizer(scene), steps=3)
    scene.model[7].weight.data.mul_(1.5)
    with pytest.warns(DriftWarning, match="drifted"):
        assert scene.gpm.verify()["7"] > 0.3
    scene.mark().train(optimizer, steps=70)
    assert scene.drift() < 1e-4


def test_copies_keep_the_rule_and_hold_no_memory():
    scene = Scene().record()
    scene.train(optimizer := new_optimizer(scene), steps=3)
    assert b"Memory" not in pickle.dumps(optimizer)
    model, gpm, twin = copy.deepcopy((scene.model, scene.gpm, optimizer))
    gpm.attach(twin)
    other = copy.copy(scene)
    other.model, other.gpm = model, gpm
    for own, its in (scene, optimizer), (other, twin):
        torch.manual_seed(1)
        own.train(its, steps=5)
        own.gpm.verify()
    torch.testing.assert_close(model.state_dict(), scene.model.state_dict(), atol=2e-5, rtol=1e-3)


def test_after_remove_it_has_settled_and_steps_freely():
    scene = Scene().record()
    oracle = follow(scene, optimizer := new_optimizer(scene), steps=5)
    scene.gpm.attach(optimizer).remove()
    for site, expected in oracle.weights.items():
        assert relative(site.weight - expected, expected) < 2e-5
    scene.train(optimizer, steps=5)
    assert scene.drift() > 1e-2


@pytest.mark.slow
def test_a_compiled_step():
    scene = Scene().record()
    optimizer = new_optimizer(scene)
    oracle, step = Oracle(scene.gpm, optimizer), torch.compile(optimizer.step, backend="eager")
    for _ in range(3):
        scene.backward(), oracle.step(), step()
    oracle.assert_followed()


def test_what_it_cannot_do_is_refused_before_anything_changes():
    scene = Scene().record()
    weights = list(scene.model.parameters())
    with pytest.raises(TypeError, match="gpm is a float; expected a gpm_fast"):
        RowAdamW(weights, 1e-3)
    with pytest.raises(ValueError, match="none of this model's parameters"):
        RowAdamW(nn.Linear(2, 2).parameters(), scene.gpm)
    with pytest.raises(ValueError, match="sets amsgrad, which RowAdamW does not have"):
        RowAdamW([{"params": weights, "amsgrad": True}], scene.gpm)
    with pytest.raises(ValueError, match="Invalid learning rate"):
        RowAdamW(weights, scene.gpm, -1.0)
    scene.train(elementwise := scene.attached(), steps=1)
    scene.train(optimizer := new_optimizer(scene), steps=1)
    with pytest.raises(
        ValueError, match=r"shape \(32, 24\), was saved with another kind of second"
    ):
        optimizer.load_state_dict(elementwise.state_dict())
    assert optimizer.state[weights[0]]["exp_avg_sq_row"].any()
    with pytest.raises(ValueError, match="fp16 weights and eps=1e-08"):
        RowAdamW((half := nn.Linear(2, 2).half()).parameters(), GPM(half))
