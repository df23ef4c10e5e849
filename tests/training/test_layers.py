"""The promise on real architectures, and on each kind of layer."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import models, relative
from support.models import assert_promise, evaluate, recorded, tokens
from torch import nn

from gpm_fast import GPM, CoverageWarning, register_layer
from gpm_fast._recording import hooks as recording
from gpm_fast._recording.coverage import Coverage

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpm_fast.PrivacyWarning", "ignore::gpm_fast.CapacityWarning"
)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 48, batch_first=True), 2)


ARCHITECTURES = {
    "mlp": (
        lambda: nn.Sequential(nn.Linear(24, 32), nn.ReLU(), nn.Linear(32, 5)),
        lambda n: torch.randn(n, 24),
    ),
    "resnet": (models.resnet, lambda n: torch.randn(n, 3, 8, 8)),
    "gpt2": (models.gpt2, lambda n: tokens(n, 5)),
    "bert": (models.bert, lambda n: tokens(n, 5)),
    "llama": (models.llama, lambda n: tokens(n, 5)),
    "t5": (models.t5, lambda n: {"input_ids": tokens(n, 5), "decoder_input_ids": tokens(n, 4)}),
    "vit": (models.vit, lambda n: torch.randn(n, 3, 8, 8)),
    "encoder": (encoder, lambda n: torch.randn(n, 5, 32)),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_promise(name):
    make, inputs = ARCHITECTURES[name]
    model, old = make(), inputs(2)
    assert_promise(recorded(model, old), model, old, inputs(4))


@given(data=st.data())
def test_a_convolution_is_its_weights_times_its_patches(data):
    axes, groups = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([1, 2]))

    def sizes(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * axes))

    padding = data.draw(st.sampled_from([sizes(0, 2), "same", "valid"]))
    module = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        4,
        6,
        sizes(1, 3),
        stride=1 if padding == "same" else sizes(1, 3),
        padding=padding,
        dilation=sizes(1, 2),
        groups=groups,
        bias=False,
        padding_mode=data.draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    x = torch.randn(*data.draw(st.sampled_from([(), (2,)])), 4, *sizes(5, 7))
    seen = []
    with mock.patch.object(Coverage, "add", lambda _, site, rows, mask: seen.append((site, rows))):
        GPM(module).coverage([x], progress=False)
    outputs = [rows @ site.region.select(module.weight).flatten(1).T for site, rows in seen]
    expected = module(x)
    torch.testing.assert_close(torch.cat(outputs, -1).movedim(-1, 1).view_as(expected), expected)


@pytest.mark.parametrize("when", ["before", "after"])
def test_grouped_convolutions_in_channels_last(when):
    model = nn.Sequential(nn.Conv2d(8, 16, 3, groups=2), nn.BatchNorm2d(16), nn.Conv2d(16, 4, 2))
    old, new = torch.randn(1, 8, 5, 5), torch.randn(2, 8, 5, 5)
    if when == "before":
        model.to(memory_format=torch.channels_last)
    gpm = recorded(model, old)
    assert_promise(gpm, model.to(memory_format=torch.channels_last), old, new)
    assert {name: m.shape for name, m in gpm.bases.items()} == {
        "0:0": (36, 9),
        "0:1": (36, 9),
        "2": (64, 4),
    }


@pytest.mark.parametrize("limit", [50, 500, 3000])
def test_patches_are_unfolded_in_bounded_pieces(monkeypatch, limit):
    monkeypatch.setattr(recording, "_UNFOLDED_ELEMENTS", limit)
    patches, mask = torch.randn(4, 6, 6, 3, 3, 3), torch.rand(4, 6, 6) < 0.5
    pieces = list(recording._unfolded(patches, mask, 3))
    assert max(piece.numel() for piece, _ in pieces) <= limit
    assert torch.equal(torch.cat([piece[keep] for piece, keep in pieces]), patches[mask].flatten(1))


class Attending(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.attn = nn.MultiheadAttention(32, 2, **options)

    def forward(self, x):
        key, value = x[..., -self.attn.kdim :].flip(0), x[..., : self.attn.vdim].sin()
        return self.attn(x, value=value, key=key)[0]


@pytest.mark.parametrize(
    "options", [{}, {"kdim": 20, "vdim": 24, "add_bias_kv": True}, {"bias": False}]
)
def test_multihead_attention(options):
    model, old = Attending(**options), torch.randn(3, 2, 32)
    gpm = recorded(model, old, max_rank={"attn:k": 30})
    assert_promise(gpm, model, old, torch.randn(3, 2, 32))
    assert list(gpm.bases) == ["attn:q", "attn:k", "attn:v", "attn.out_proj"]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        """The first expert is called twice, the second sees one token, and the third none."""
        first, second, third = self.experts
        return torch.cat([first(first(x[1:])), second(x[0])[None], third(x[:0])])


def test_experts_that_are_modules():
    model, old = Experts(), torch.randn(3, 16)
    with pytest.warns(CoverageWarning, match=r"experts\.2: no input"):
        gpm = recorded(model, old)
    assert [basis.shape[1] for basis in gpm.bases.values()] == [4, 1, 0]
    assert_promise(gpm, model, old, torch.randn(3, 16))


def test_a_warning_says_if_most_weights_are_held_still():
    model = nn.Sequential(nn.Embedding(200, 24), nn.Linear(24, 24))
    with pytest.warns(CoverageWarning, match="89% of the trainable weights cannot be projected"):
        recorded(model, torch.arange(4))


def test_a_layer_unfrozen_later_and_a_head_grown_in_place():
    model, old = (
        nn.Sequential(nn.Linear(24, 32), nn.Tanh(), nn.Linear(32, 5, bias=False)),
        torch.randn(4, 24),
    )
    model[0].requires_grad_(False)
    gpm = recorded(model, old)
    assert_promise(gpm, model, old, torch.randn(6, 24))
    model.requires_grad_(True).zero_grad()
    model[2].weight = nn.Parameter(torch.cat([model[2].weight, torch.randn(2, 32) / 6]))
    assert_promise(gpm, model, old, torch.randn(6, 24))


def wrapped_in_layers(model):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model[0] = checkpoint_wrapper(model[0])
    model[2] = torch.compile(model[2], backend="eager")
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda m: torch.compile(m, backend="aot_eager"),
        lambda m: nn.DataParallel(m, None),
        wrapped_in_layers,
    ],
    ids=["compiled", "parallel", "inner"],
)
@pytest.mark.host
def test_wrappers_change_no_name_and_may_come_before_or_after(wrap):
    first, old = ARCHITECTURES["mlp"][0](), torch.randn(4, 24)
    second, gpm = wrap(copy.deepcopy(first)), recorded(first, old)
    assert_promise(gpm, wrap(first), old, torch.randn(6, 24))
    other = recorded(second, old, exclude="0.bias")
    assert list(gpm.bases) == list(other.bases) == ["0", "2"]


@pytest.mark.gpu
def test_a_model_moved_to_the_gpu_after_its_recording():
    model, old = models.llama(), tokens(2, 5)
    assert_promise(recorded(model, old), model.cuda(), old.cuda(), tokens(4, 5).cuda())


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.values, self.gates = (
            nn.Parameter(torch.randn(3, 16, 4) / 4),
            nn.Parameter(torch.randn(4, 16) / 4),
        )

    def forward(self, x):
        return x @ self.values * (x.cos() @ self.gates.T).sigmoid()


def test_a_kind_of_the_users_own():
    model, old = Gated(), torch.randn(3, 16)
    register_layer(Gated, weight="values", dim=-2, part="values")
    register_layer(
        Gated, weight="gates", part="gates", inputs=lambda m, args, kwargs: args[0].cos()
    )
    gpm, gates = recorded(nn.Sequential(model), old), model.gates.clone()
    assert list(gpm.bases) == ["0:values", "0:gates"]
    assert_promise(gpm, model, old, torch.randn(5, 16))
    assert relative(model.gates - gates, gates) > 0.01


def test_a_bad_registration():
    class Odd(nn.Linear):
        pass

    with pytest.raises(TypeError, match="expected a subclass"):
        register_layer(Odd(2, 2))
    register_layer(Odd, weight="weights")
    with pytest.raises(ValueError, match="already has a weight with part=''"):
        register_layer(Odd)
    with pytest.raises(ValueError, match="Odd is registered with weight='weights'"):
        GPM(Odd(2, 2))


def test_coverage_measures_and_changes_nothing():
    model, old, new = models.llama(), tokens(2, 5), tokens(8, 5)
    gpm = recorded(model, old)
    before = gpm.report().to_dict()
    assert gpm.coverage([old]) == pytest.approx(dict.fromkeys(gpm.bases, 1.0))
    hidden = model.eval().model(new).last_hidden_state
    expected = (hidden @ gpm.bases["lm_head"]).square().sum() / hidden.square().sum()
    assert gpm.coverage(new.split(3))["lm_head"] == pytest.approx(expected.item(), rel=1e-4)
    assert gpm.report().to_dict() == before
    assert evaluate(model, old).isfinite().all()
