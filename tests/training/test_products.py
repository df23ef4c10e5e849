"""A weight that only multiplies its inputs learns, and one with any other use is held still."""

import copy

import accelerate
import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, models, relative
from support.models import assert_promise, evaluate, moved, recorded, tokens
from torch import nn
from torch.nn import functional as f
from torch.nn.utils import prune
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from gpm_fast import GPM, CoverageWarning, DriftWarning, RowAdamW

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpm_fast.PrivacyWarning",
    "ignore::gpm_fast.CapacityWarning",
    "ignore:.*(no input was seen|of the trainable weights):gpm_fast.CoverageWarning",
)
D = 16


class Bare(nn.Module):
    """A layer and a bare parameter, with any code that uses it."""

    def __init__(self, shape, code):
        super().__init__()
        self.layer, self.w, self.code = nn.Linear(D, D), nn.Parameter(torch.randn(shape) / 4), code

    def forward(self, x):
        return self.code(self.layer(x), self.w)


def in_turn(x, w):
    return torch.stack([x[at] @ w[at] for at in torch.arange(2)])


SCRIPT = torch.jit.CompilationUnit("""
def norms(w):
    return (w * w).sum(0)
def step(x, w):
    return torch.tanh(x @ w)
""")
# Each takes inputs of shape (2, 2, D), and gives the names of its layers after ":w".
PRODUCTS = {
    "right": ((D, 5), lambda x, w: x @ w, [""]),
    "transposed": ((5, D), lambda x, w: x @ w.T, [""]),
    "left": ((5, D), lambda x, w: w @ x.mT, [""]),
    "square": ((D, D), lambda x, w: torch.matmul(x, other=w), [""]),
    "vector": ((5, D), lambda x, w: w @ x[0, 0], [""]),
    "linalg": ((D, 5), torch.linalg.matmul, [""]),
    "mv": ((5, D), lambda x, w: torch.mv(w, x[0, 0]), [""]),
    "addmv": ((5, D), lambda x, w: torch.addmv(x[0, 0, :5], w, x[0, 0]), [""]),
    "tensordot": ((D, 5), lambda x, w: torch.tensordot(x, w, 1), [""]),
    "tensordot by axes": ((5, 2, D), lambda x, w: torch.tensordot(w, x, ([1, 2], [0, -1])), [""]),
    "addmm": ((D, 5), lambda x, w: torch.addmm(x[0, 0, :5], x.flatten(0, 1), w), [""]),
    "cast and scaled": ((5, D), lambda x, w: f.linear(x.double(), 0.5 * w.double()).float(), [""]),
    "chunks": (
        (6, D),
        lambda x, w: sum(f.linear(x * n, c) for n, c in enumerate(w.chunk(2))),
        [""],
    ),
    "heads": ((D, 2, 3), lambda x, w: torch.einsum("...d,dnh->...nh", x, w), [""]),
    "joined": ((5, 2, 8), lambda x, w: torch.einsum("btnh,onh", [x.view(2, 2, 2, 8), w]), [""]),
    "one input for all": ((3, D, 5), lambda x, w: x[0] @ w, [""]),
    "batched experts": ((2, D, 5), torch.bmm, [":0", ":1"]),
    "experts in turn": ((2, D, 5), in_turn, [":0", ":1"]),
    "experts last": ((2, 5, D), lambda x, w: torch.einsum("ted,eod->teo", x, w), [":0", ":1"]),
    "blocks of a matrix": ((6, D), lambda x, w: torch.bmm(x, w.view(2, 3, D).mT), [""]),
    "convolution": ((5, D, 2), lambda x, w: f.conv1d(x.mT, w, padding=1), [""]),
    "groups": ((6, 8, 2), lambda x, w: f.conv1d(x.mT, w, groups=2), [":0", ":1"]),
    "spreading": ((D, 3, 2), lambda x, w: f.conv_transpose1d(x.mT, w, stride=2), [""]),
}
OTHER_USES = {
    "added": ((2, D), lambda x, w: x + w),
    "also added": ((D, D), lambda x, w: x @ w + w[0]),
    "added first": ((D, D), lambda x, w: (x + w[0]) @ w),
    "both ways": ((5, D), lambda x, w: x @ w.T @ w),
    "normalised": ((5, D), lambda x, w: f.linear(x, f.normalize(w))),
    "some columns": ((5, 2 * D), lambda x, w: f.linear(x, w[:, D:])),
    "shifted": ((5, D), lambda x, w: f.linear(x, w.flatten()[3 : 3 + 2 * D].view(2, D))),
    "reshaped": ((5, D), lambda x, w: x @ w.view(D, 5)),
    "reordered": ((5, D), lambda x, w: f.linear(x, w[:, torch.arange(D).flip(0)])),
    "as its own bias": ((D, D), lambda x, w: torch.addmm(w, x.flatten(0, 1).repeat(4, 1), w)[:4]),
    "with itself": ((D, D), lambda x, w: x @ (w @ w)),
    "as an input": ((5, D), lambda x, w: f.linear(w, x[0])),
    "written": ((D, D), lambda x, w: (y := x + 0).__setitem__((0, 0), w[0]) or y @ w),
    "rounded": ((D, 5), lambda x, w: x @ w + x @ w.to(torch.int32).float()),
    "an operator": ((5, D), lambda x, w: torch.ops.aten.linear(x, w)),
    "sparse": ((D, 5), lambda x, w: torch.mm(x.flatten(0, 1).to_sparse(), w)),
    "under vmap": ((D, 5), lambda x, w: torch.vmap(lambda row: row @ w)(x)),
    "mapped over": ((2, D, 5), lambda x, w: x @ w + torch.vmap(torch.sum)(w)[:, None, None]),
    "in a script": ((D, D), lambda x, w: x @ w + SCRIPT.norms(w)),
    "in a script's product": ((D, D), lambda x, w: SCRIPT.step(x @ w, w)),
    "other groups": ((6, 8, 2), lambda x, w: f.conv1d(x.mT, w[:2], groups=2)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_weight_that_only_multiplies_learns(name):
    shape, code, members = PRODUCTS[name]
    model, old = Bare(shape, code), torch.randn(2, 2, D)
    gpm, before = recorded(model, old), copy.deepcopy(model.state_dict())
    assert list(gpm.bases) == [*(f":w{member}" for member in members), "layer"]
    assert_promise(gpm, model, old, torch.randn(2, 2, D), steps=5, rate=1e-2)
    assert relative(model.w - before["w"], before["w"]) > 0.02
    assert max(gpm.verify().values()) < 1e-5


@pytest.mark.parametrize("name", OTHER_USES)
def test_a_weight_with_another_use_is_held_still(name):
    model, old = Bare(*OTHER_USES[name]), torch.randn(2, 2, D)
    gpm, before = recorded(model, old), copy.deepcopy(model.state_dict())
    assert_promise(gpm, model, old, torch.randn(2, 2, D), steps=5, rate=1e-2)
    assert moved(model, before) == {"layer.weight"}


@given(data=st.data())
def test_whatever_view_is_found_keeps_its_outputs(data):
    shape = data.draw(st.lists(st.sampled_from([1, 2, 4, 6]), min_size=2, max_size=4))
    steps, view = [], torch.empty(shape)
    for _ in range(data.draw(st.integers(0, 3))):
        axis = data.draw(st.integers(0, view.ndim - 1))
        start = data.draw(st.integers(0, view.shape[axis] - 1))
        options = [
            lambda w, a=axis: w.transpose(a, -1),
            lambda w, a=axis, s=start: w.narrow(a, s, w.shape[a] - s),
            lambda w, a=axis, s=start: w.select(a, s)[None],
            lambda w, a=axis: w.flatten(a)[None],
            lambda w, a=axis: w.reshape(-1, w.shape[a]),
        ]
        steps.append(data.draw(st.sampled_from(options)))
        view = steps[-1](view)

    def code(x, w):
        for step in steps:
            w = step(w)
        return x @ w

    model, old = Bare(shape, code), torch.randn(*view.shape[:-2], 1, view.shape[-2])
    model.layer = nn.Identity()
    gpm, kept = recorded(model, old), evaluate(model, old)
    model.w.grad = torch.randn(shape)
    gpm.project_gradients()
    model.w.data -= 0 if model.w.grad is None else model.w.grad
    torch.testing.assert_close(evaluate(model, old), kept, atol=1e-4, rtol=0)


def test_another_use_in_any_recording_holds_the_weight_for_good():
    model = Bare((D, D), lambda x, w: x @ w + w[0] if len(x) > 2 else x @ w)
    for first, second in ((3, 2), (2, 3)):
        gpm, x = recorded(model, torch.randn(first, D)), torch.randn(second, D)
        if second == 3:
            with pytest.warns(CoverageWarning, match="^w: the weight was not seen to only"):
                gpm.consolidate([x], progress=False)
        else:
            gpm.consolidate([x], progress=False)
        (fresh := GPM(model)).load_state_dict(gpm.state_dict())
        assert "w" in gpm.report().held_still.keys() & fresh.report().held_still.keys()


def test_a_weight_that_a_later_recording_first_reaches_is_held_until_then():
    model = Bare((D, D), lambda x, w: x @ w if len(x) > 2 else x)
    gpm = recorded(model, torch.randn(2, D))
    assert "w" in gpm.report().held_still
    with pytest.warns(CoverageWarning, match="^w: this is the layer's first recording"):
        gpm.consolidate([torch.randn(3, D)], progress=False)
    assert gpm.bases[":w"].shape == (D, 3)


def unseen(x, w):
    """Multiply as a compiled extension does, without a torch function that a recording sees."""
    with torch._C.DisableTorchFunction():
        return f.linear(x, w)


class Fused(nn.Linear):
    def forward(self, x):
        return unseen(x, self.weight)


@pytest.mark.parametrize("how", ["in its own call", "as a view"])
def test_a_weight_that_goes_to_an_unseen_kernel_is_held_still(how):
    model = Bare((D, D), lambda x, w: unseen(x, model.layer.weight.T))
    if how == "in its own call":
        model = Bare((D, D), lambda x, w: x @ w)
        model.layer = Fused(D, D)
    with pytest.warns(CoverageWarning, match="^layer: the weight was not seen to only multiply"):
        assert "layer.weight" in recorded(model, torch.randn(2, D)).report().held_still


@pytest.mark.parametrize("cache", ["with a graph", "as a view", "without a trace", "a constant"])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_weight_is_held_if_the_model_reads_what_it_may_have_cached_of_it(cache, is_read):
    model = Bare((D, D), lambda x, w: x @ w + (model.cache if is_read else 0))
    if cache == "without a trace":
        model.cache = model.w.norm(dim=0).detach()
    else:
        values = {"with a graph": model.w.norm(dim=0), "as a view": model.w.detach()[1]}
        model.register_buffer("cache", values.get(cache, torch.ones(D)), persistent=False)
    held = recorded(model, torch.randn(2, D)).report().held_still
    assert ("w" in held) == (is_read and cache != "a constant")


@pytest.mark.parametrize("how", ["grad", "backward", "frozen", "autocast", "functional"])
def test_weights_that_the_model_differentiates_through_are_held_still(how):
    def force(x, w):
        def energy(x):
            return (model.inner(x) @ w).tanh().sum()

        if how == "functional":
            return torch.func.grad(energy)(x)
        with torch.enable_grad(), torch.autocast("cpu", enabled=how == "autocast"):
            total = energy(x := x.clone().requires_grad_())
            return (
                total.backward() or x.grad if how == "backward" else torch.autograd.grad(total, x)
            )

    model = Bare((D, D), force)
    model.inner = nn.Linear(D, D)
    model.requires_grad_(how != "frozen")
    with pytest.warns(CoverageWarning, match="^inner: the weight was not seen to only multiply"):
        held = recorded(model, torch.randn(2, D)).report().held_still
    assert {name for name in held if "bias" not in name} == {"w", "inner.weight"}


def test_a_backward_pass_after_the_models_call_holds_nothing():
    model = Bare((D, D), torch.matmul)
    with (gpm := GPM(model, threshold=0.5)).record(), torch.enable_grad():
        model(torch.randn(2, D)).sum().backward()
    assert [*gpm.report().held_still] == ["layer.bias"]


def test_a_learnt_query_stays_still_and_its_layer_learns():
    model = Bare((2, D), lambda x, w: x @ (w @ model.layer.weight.T).T)
    gpm, before = recorded(model, old := torch.randn(2, D)), copy.deepcopy(model.state_dict())
    assert_promise(gpm, model, old, torch.randn(4, D), steps=5, rate=1e-2)
    assert moved(model, before) == {"layer.weight"}
    assert gpm.bases["layer"].shape == (D, 4)


def test_patterns_reach_a_weight_that_is_yet_to_be_found():
    model = nn.Sequential(Bare((2, D, 5), torch.bmm))
    gpm = recorded(model, torch.randn(2, 4, D), max_rank={"0:w": 2})
    assert [basis.shape[1] for basis in gpm.bases.values()] == [2, 2, 8]


def test_pruning_a_found_weight_is_drift():
    gpm = recorded(model := nn.Sequential(Bare((D, 5), torch.matmul)), torch.randn(2, D))
    prune.l1_unstructured(model[0], "w", 0.5)
    with pytest.warns(DriftWarning, match=r"0:w \(by inf"):
        gpm.verify()


def test_a_memory_loads_though_a_found_weight_is_excluded_or_has_no_values():
    model = nn.Sequential(Bare((2, D, 5), torch.bmm))
    state = recorded(model, torch.randn(2, 4, D)).state_dict()
    (gpm := GPM(model, exclude="0.w")).load_state_dict(state)
    assert list(gpm.bases) == ["0.layer"]
    accelerate.cpu_offload(model, torch.device("cpu"))
    (gpm := GPM(model)).load_state_dict(state)
    assert gpm.state_dict()["layouts"] == state["layouts"]


def test_a_damaged_or_unfit_layout_is_refused():
    state = recorded(Bare((2, D, 5), torch.bmm), torch.randn(2, 4, D)).state_dict()
    with pytest.raises(ValueError, match="':w:0' is not in the model as a Product"):
        GPM(Bare((3, D, 5), torch.bmm)).load_state_dict(state)
    state["layouts"]["w"]["dim"] = "last"
    with pytest.raises(ValueError, match="is damaged: its layouts"):
        GPM(Bare((2, D, 5), torch.bmm)).load_state_dict(state)


ARCHITECTURES = {
    "falcon": (models.falcon, lambda n: tokens(n, 5), ()),
    "jetmoe": (models.jetmoe, lambda n: tokens(n, 5), ()),
    "llama4": (models.llama4, lambda n: tokens(n, 5), ()),
    "wavlm": (models.wavlm, lambda n: torch.randn(n, 20), ("original1", "rel_attn_embed.weight")),
    "mamba": (models.mamba, lambda n: tokens(n, 2), ("A_log",)),
}


@pytest.mark.host
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_all_matrices_learn_under_a_memory_that_a_fresh_model_has_loaded(name, tmp_path):
    make, inputs, others = ARCHITECTURES[name]
    first, old = make(), inputs(1)
    model, original = copy.deepcopy(first), recorded(first, old)
    original.save(tmp_path / "memory")
    (gpm := GPM(model)).load(tmp_path / "memory")
    assert list(gpm.bases) == list(original.bases)
    assert_promise(gpm, model, old, inputs(6), steps=5, rate=3e-3)
    table = None if name == "wavlm" else model.get_input_embeddings().weight
    assert moved(model, first.state_dict()) == {
        own
        for own, p in model.named_parameters()
        if p.squeeze().ndim > 1 and p is not table and not own.endswith(others)
    }
    assert max(gpm.verify().values()) < 1e-5


@pytest.mark.host
@pytest.mark.parametrize("name", ["jetmoe", "llama4"])
def test_each_expert_has_only_its_own_tokens(name):
    model = ARCHITECTURES[name][0]()
    layers = recorded(model, tokens(2, 5)).report().layers
    weight = "mlp.input_linear:" if name == "jetmoe" else "experts:down_proj:"
    counts = [
        layer.samples for layer in layers if "layers.0" in layer.name and weight in layer.name
    ]
    assert len(counts) == 4
    assert sum(counts) == 10 * model.config.num_experts_per_tok


class Turned(nn.Module):
    """Its matrix has the usual name, but lies the other way."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(D, D) / 4)

    def forward(self, x):
        return x @ self.weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_found_weights_under_the_rule_by_rows(dtype):
    model = nn.Sequential(Turned(), Bare((2, D, 5), torch.bmm)).to(dtype)
    gpm = recorded(model, old := torch.randn(2, 2, D, dtype=dtype))
    kept, before = evaluate(model, old), copy.deepcopy(model.state_dict())
    assert ("anchor" in gpm.state_dict()["layers"]["1:w:0"]) == (dtype is torch.bfloat16)
    optimizer = RowAdamW(model.parameters(), gpm, 1e-2)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.randn_like(old)).square().sum().backward()
        optimizer.step()
    assert relative(evaluate(model, old) - kept, kept) < (1e-5 if dtype.itemsize > 2 else 2e-2)
    for name in ("0.weight", "1.w"):
        assert relative(model.get_parameter(name) - before[name], before[name]) > 0.04
    RowAdamW(model.parameters(), GPM(model)).load_state_dict(optimizer.state_dict())


class Flipping(nn.Linear):
    def forward(self, x):
        return super().forward(x.flip(-1))


@pytest.mark.host
@pytest.mark.parametrize("is_adapted_first", [False, True])
@pytest.mark.parametrize("case", ["falcon", "flipping", "experts", "turned experts"])
def test_an_adapter_learns_only_if_it_reads_its_weights_inputs(case, is_adapted_first):
    old, new, targets = torch.randn(2, 2, D), torch.randn(2, 2, D), {"target_modules": ["0", "1"]}
    if case == "falcon":
        model, old, new, targets = models.falcon(), tokens(1, 5), tokens(6, 5), {}
    elif case == "flipping":
        model = nn.Sequential(nn.Linear(D, D), Flipping(D, D))
    else:
        code = torch.bmm if case == "turned experts" else lambda x, w: x @ w.mT
        model = nn.Sequential(nn.Linear(D, D), Bare((2, D, D), code))
        targets = {"target_modules": ["0"], "target_parameters": ["1.w"]}
    gpm = None if is_adapted_first else recorded(model, old)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=16, **targets))
    gpm, before = gpm or recorded(adapted, old), copy.deepcopy(adapted.state_dict())
    assert_promise(gpm, adapted, old, new, steps=8, rate=1e-2)
    held = {n for n, p in adapted.named_parameters() if p.requires_grad} - moved(adapted, before)
    assert len(held) == (0 if case in ("falcon", "experts") else 2)
    assert max(gpm.verify().values()) < 1e-4


class Recurrent(nn.Module):
    def __init__(self, layer, lengths):
        super().__init__()
        self.rnn, self.lengths = layer, lengths

    def forward(self, x):
        rnn = self.rnn
        if isinstance(rnn, nn.RNNCellBase):
            state = rnn(x[:, 1], rnn(x[:, 0]))
            return state[0] if isinstance(state, tuple) else state
        count = rnn.num_layers * (1 + rnn.bidirectional)
        state = x[None, :, 0, :1].cos().expand(count, -1, rnn.proj_size or rnn.hidden_size)
        if isinstance(rnn, nn.LSTM):
            state = state, x[None, :, 0, 1:2].expand(count, -1, rnn.hidden_size)
        if not self.lengths:
            return rnn(x if rnn.batch_first else x.transpose(0, 1), state)[0]
        packed = pack_padded_sequence(x, self.lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(rnn(packed, state)[0])[0]


DEEP = {"num_layers": 2, "bidirectional": True}


@pytest.mark.filterwarnings("ignore:LSTM with projections is not supported with oneDNN")
@pytest.mark.parametrize("lengths", [None, [2, 3]], ids=["padded", "packed"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.LSTM, {"batch_first": True}),
        (nn.LSTM, DEEP | {"proj_size": 12}),
        (nn.LSTM, {"proj_size": 12, "bias": False}),
        (nn.GRU, DEEP | {"dropout": 0.1, "batch_first": True}),
        (nn.RNN, DEEP | {"nonlinearity": "relu", "bias": False}),
        (nn.LSTMCell, {}),
        (nn.GRUCell, {}),
    ],
)
def test_recurrent_layers(kind, options, lengths):
    model, old = Recurrent(kind(D, 20, **options), lengths), torch.randn(2, 3, D)
    gpm, before = recorded(model, old), copy.deepcopy(model.state_dict())
    steps = 4 if "Cell" in kind.__name__ else sum(lengths or [6])
    assert {layer.samples for layer in gpm.report().layers} == {steps}
    assert_promise(gpm, model, old, torch.randn(2, 3, D), steps=6, rate=1e-2)
    assert moved(model, before) == {name for name in before if "weight" in name}


@pytest.mark.host
def test_memories_of_format_2_keep_their_routers_and_what_they_held_still():
    old = models.STORED_TOKENS[:1]
    model = models.with_fixed_weights(models.two_kinds())
    gpm, before = GPM(model, threshold=1.0), copy.deepcopy(model.state_dict())
    gpm.load(ROOT / "tests/data/router_and_lstm_v2.safetensors")
    assert gpm.bases["mixtral.layers.0.mlp.gate"].shape[1] == 5
    assert_promise(gpm, model, old, tokens(6, 5), steps=5, rate=1e-2)
    assert "mixtral.layers.0.mlp.gate.weight" in moved(model, before)
    assert not any("lstm" in name for name in moved(model, before))
    assert {"lstm.weight_hh_l0", "mixtral.layers.0.mlp.gate"} <= gpm.verify().keys()
    with pytest.warns(CoverageWarning, match="^lstm:weight_ih_l0, .* first recording"):
        gpm.consolidate([old], progress=False)
    assert_promise(gpm, model, old, tokens(6, 5), steps=5, rate=1e-2)
    assert "lstm.weight_hh_l0" in moved(model, before)
