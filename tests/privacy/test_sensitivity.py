"""One example moves each layer's sums by at most 1, and moves no other example's part in them."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.privacy import NO_NOISE, assert_same_sums, calls_of, mlp, padded, sums
from torch import nn

from gpm_fast import GPM, CoverageWarning
from gpm_fast._bases.privacy import Privacy, noise_multiplier
from gpm_fast._bases.private_sums import GRAM_NORM
from gpm_fast._recording import example_calls, examples

WIDTH = 6


class Around(nn.Module):
    """One layer and a head, with any code around them."""

    def __init__(self, code):
        super().__init__()
        self.code, self.layer, self.head = code, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 2)

    def forward(self, x):
        return self.head(self.code(self.layer, x))


class Routed(nn.Module):
    """Experts that are modules, each with two layers that read the same tokens."""

    def __init__(self):
        super().__init__()
        self.gates, self.ups = (nn.ModuleList(nn.Linear(WIDTH, 2) for _ in "ab") for _ in "ab")

    def forward(self, x):
        for sign, gate, up in zip((1, -1), self.gates, self.ups, strict=True):
            if len(own := x[sign * x[..., 0] > 0]):
                gate(own), up(own)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(4, 4, 1)

    def forward(self, x):
        return (y := x + 0).add_(self.conv(y))


def tokens_first():
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 8)
    return nn.Sequential(
        Around(lambda layer, x: layer(x.transpose(0, 1))), nn.Linear(2, WIDTH), layer
    )


def convolutions():
    layers = [nn.Conv1d(4, 8, 3, padding=1), nn.ReLU(inplace=True), nn.Conv1d(8, 8, 2, groups=4)]
    return nn.Sequential(*layers, nn.BatchNorm1d(8), nn.Flatten(), nn.Linear(40, 2))


def sorted_tokens(layer, x):
    flat = x.flatten(0, 1)
    return layer(flat[flat[:, 0].argsort()])


# Each takes (rows, 4, WIDTH), and says whether a batch can run whole.
MODELS = {
    "batch first": (lambda: mlp(WIDTH), True),
    "tokens first": (tokens_first, True),
    "flattened": (lambda: Around(lambda layer, x: layer(x.flatten(0, 1))), True),
    "pooled": (lambda: Around(lambda layer, x: layer(x).mean(1)), True),
    "called thrice": (lambda: Around(lambda layer, x: layer(layer(layer(x).mean(1)))), True),
    "changed in place": (lambda: Around(lambda layer, x: (y := x + 0).add_(layer(y))), True),
    "convolutions": (convolutions, True),
    "flattened tokens first": (
        lambda: Around(lambda f, x: f(x.transpose(0, 1).flatten(0, 1))),
        False,
    ),
    "sorted tokens": (lambda: Around(sorted_tokens), False),
    "mixed rows": (lambda: Around(lambda layer, x: layer(x - 0.5 * x.mean(0))), False),
    "shared queries": (lambda: Around(lambda layer, x: x + layer(torch.eye(4, WIDTH))), False),
    "routed": (Routed, False),
}


def assert_bounded(absent, present):
    assert present.examples - absent.examples == pytest.approx(1, abs=0.01)
    assert present.grams.keys() == absent.grams.keys()
    for name, gram in present.grams.items():
        assert (gram - absent.grams[name]).norm() < GRAM_NORM + 5e-4, name
    z = noise_multiplier(Privacy(NO_NOISE["epsilon"], NO_NOISE["delta"]))
    assert present.sigma == absent.sigma == pytest.approx(z * len(present.grams) ** 0.5, abs=0)


@pytest.mark.parametrize("name", MODELS)
@settings(max_examples=5)
@given(
    seed=st.integers(0, 999),
    count=st.integers(3, 9),
    scale=st.sampled_from([1.0, 1e6, 1e-30]),
    normalize=st.booleans(),
)
def test_one_example_moves_each_layer_by_at_most_one(name, seed, count, scale, normalize):
    torch.manual_seed(seed)
    model, x, at = MODELS[name][0](), torch.randn(count + 1, 4, WIDTH), seed % (count + 1)
    x[at] = scale * x[at, :1]  # Equal tokens give a Gram matrix its largest norm.
    # With four rows in a batch, the shapes do not say which axis has the tokens.
    worlds = torch.cat([x[:at], x[at + 1 :]]), x
    assert_bounded(*(sums(model, data.split(4), {"normalize": normalize}) for data in worlds))


@pytest.mark.parametrize("name", MODELS)
def test_a_batch_runs_whole_only_where_that_gives_what_its_rows_give_alone(name):
    (make, runs_whole), x = MODELS[name], torch.randn(12, 4, WIDTH)
    alone, calls = sums(model := make(), x.split(1)), calls_of(model)
    assert_same_sums(sums(model, x.split(4)), alone)
    assert calls == [1, 4, 1, 1] + ([4, 4] if runs_whole else [1] * 12)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize(
    ("count", "tokens", "width"), [(300, 1, 6), (300, 3, 6), (300, 40, 6), (9, 300, 140)]
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_sums_are_those_of_the_definition(normalize, count, tokens, width, dtype):
    x = (torch.randn(count, tokens, width) * torch.randn(count, tokens, 1).mul(4).exp()).to(dtype)
    x[5], x[6], x[7] = 0, x[6].sign() * 1e30, x[7].sign() * 1e-30
    rows = nn.functional.normalize(x.double(), dim=2, eps=1e-300) if normalize else x.double()
    each = nn.functional.normalize((rows.mT @ rows).flatten(1), eps=1e-300)
    model = nn.Linear(width, 1, dtype=dtype)
    (found,) = sums(model, x.split(70), {"normalize": normalize}).grams.values()
    assert (found.flatten() - GRAM_NORM * each.sum(0)).norm() < 1e-4


def test_a_convolutions_input_is_taken_as_it_was_before_a_change_in_place():
    model, x = Residual(), torch.randn(5, 4, WIDTH)
    assert_same_sums(sums(model, [x]), sums(model, [x], forward=model.conv))


def test_equal_rows_do_not_vouch_for_a_model_that_mixes_rows():
    model, x = MODELS["mixed rows"][0](), torch.randn(8, 4, WIDTH)
    x[:4] = x[0]
    assert_same_sums(sums(model, x.split(4)), sums(model, x.split(1)))


def test_a_later_batch_that_takes_another_path_runs_row_by_row():
    model = Around(lambda layer, x: layer(x[x[..., 0] < 9]))
    x = torch.randn(12, 4, WIDTH)
    x[5, :2] = 10
    alone, calls = sums(model, x.split(1)), calls_of(model)
    assert_same_sums(sums(model, x.split(4)), alone)
    assert calls == [1, 4, 1, 1, 4, 1, 1, 1, 1, 4]


def test_a_large_batch_is_cut_so_that_its_copies_stay_small(monkeypatch):
    model, x = mlp(WIDTH), torch.randn(12, 4, WIDTH)
    whole, calls = sums(model, [x]), calls_of(model)
    monkeypatch.setattr(example_calls, "_HELD_BYTES", 5.5 * 4 * (WIDTH + 32) * 4)
    monkeypatch.setattr(examples, "_COPIED_ELEMENTS", 2 * 4 * 32)
    assert_same_sums(sums(model, [x]), whole)
    assert max(calls) == 5


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["gpt2", "llama", "opt", "bert", "mixtral", "gpt_oss", "deepseek"])
def test_a_long_example_moves_no_others_through_their_padding(name, side):
    model, rows = getattr(models, name)(), [models.tokens(n) for n in (3, 5, 2, 4, 12)]
    alone, calls = sums(model, [padded([row], side) for row in rows]), calls_of(model)
    present = sums(model, [padded(rows, side, extra=2)])
    assert calls == [1, 5, 1, 1, 1, 1]
    assert_same_sums(present, alone)
    assert_bounded(sums(model, [padded(rows[:-1], side)]), present)


def test_an_encoder_decoder_keeps_labels_as_long_as_its_padded_inputs():
    model, rows = models.t5(), [models.tokens(n) for n in (3, 5, 2)]
    labels = models.tokens(3, 7)
    labels[0, 4:] = -100
    pairs = zip(rows, labels, strict=True)
    alone = [{"input_ids": row[None], "labels": own[own > 0][None]} for row, own in pairs]
    together = padded(rows, "right", extra=2) | {"labels": labels}
    assert_same_sums(sums(model, [together]), sums(model, alone))


@pytest.mark.parametrize(("tokens", "width"), [(5, 6), (300, 140)])
def test_what_lies_in_padding_counts_for_nothing(tokens, width):
    class Masked(nn.Sequential):
        def forward(self, x, attention_mask):
            return super().forward(x)

    model, x = Masked(twice := nn.Linear(width, width), twice), torch.randn(4, tokens, width)
    mask = torch.arange(tokens) < torch.tensor([[tokens], [2], [0], [3]])
    alone = [
        {"x": own[keep][None], "attention_mask": None} for own, keep in zip(x, mask, strict=True)
    ]
    x[~mask] = torch.nan
    assert_same_sums(sums(model, [{"x": x, "attention_mask": mask}]), sums(model, alone))


def test_layers_that_read_one_input_share_its_noise_and_its_basis():
    model, ids = models.llama(), models.tokens(40, 6)
    assert len(sums(model, [ids]).grams) == 2 * 4 + 1
    (gpm := GPM(model, max_rank=8)).consolidate([ids], **NO_NOISE)
    assert len({id(gpm.bases[f"model.layers.0.self_attn.{n}_proj"]) for n in "qkv"}) == 1


def test_a_stack_counts_as_one_input():
    assert len(sums(models.mixtral(), [models.tokens(4, 6)]).grams) == 2 * 5 + 1


def test_an_examples_route_does_not_decide_which_layers_share():
    model, x = Routed(), torch.rand(5, 4, WIDTH)
    assert_bounded(sums(model, [x]), sums(model, [-x[:1], x]))


def test_layers_that_share_only_on_a_blank_row_are_both_protected():
    class Branching(Around):
        def forward(self, x):
            return self.layer(x), self.head(x if x.min() == 1 else x.flip(-1))

    x = torch.randn(50, 1) * torch.eye(WIDTH)[0]
    (gpm := GPM(Branching(None))).consolidate([x], **NO_NOISE)
    assert min(gpm.coverage([x], progress=False).values()) > 0.999


class Found(nn.Module):
    """Bare weights: a matrix, experts that each get all tokens, and experts that get their own."""

    def __init__(self, is_routed):
        super().__init__()
        self.matrix, self.dense, self.routed, self.rare = (
            nn.Parameter(torch.randn(*lead, WIDTH, WIDTH)) for lead in ((), (2,), (2,), ())
        )
        self.lstm, self.is_routed = nn.LSTM(WIDTH, 4, batch_first=True), is_routed

    def forward(self, x):
        self.lstm(x @ self.matrix), x.flatten(0, 1).expand(2, -1, -1) @ self.dense
        for at, sign in enumerate((1, -1) if self.is_routed else ()):
            x[sign * x[..., 0] > 0] @ self.routed[at]
        return x @ self.rare if x.max() > 50 else x


@pytest.mark.filterwarnings("ignore:.*held still")
@pytest.mark.parametrize("is_routed", [False, True])
def test_the_blank_row_alone_decides_which_weights_are_found(is_routed):
    model, x = Found(is_routed), torch.randn(8, 4, WIDTH)
    x[0] = 99
    alone, calls = sums(model, x.split(1)), calls_of(model)
    assert_same_sums(present := sums(model, x.split(4)), alone)
    assert calls == [1, 4, 1, 1] + ([1] * 8 if is_routed else [4])
    assert_bounded(sums(model, x[1:].split(4)), present)
    assert len(present.grams) == 4 + is_routed
    (gpm := GPM(model, threshold=0.9)).consolidate([x], **NO_NOISE)
    assert "rare" in gpm.report().held_still
    assert min(gpm.coverage([x], progress=False).values()) > 0.5


@pytest.mark.parametrize("name", ["falcon", "jetmoe", "llama4", "mamba"])
@pytest.mark.slow
def test_a_long_example_moves_no_others_in_weights_found_by_their_products(name):
    model, rows = getattr(models, name)(), [models.tokens(n) for n in (3, 2, 7)]
    present = sums(model, [padded(rows, "right", extra=2)])
    assert_same_sums(present, sums(model, [padded([row], "right") for row in rows]))
    assert_bounded(sums(model, [padded(rows[:-1], "right")]), present)


def test_no_examples_values_decide_what_a_mask_means():
    class Masked(nn.Linear):
        def forward(self, x, pad_mask, x_attention_mask=None):
            return super().forward(x)

    model, x = Masked(WIDTH, 2), torch.randn(3, 4, WIDTH)
    mask = torch.arange(4) < torch.tensor([[4], [2], [1]])
    assert_same_sums(*(sums(model, [{"x": x, "pad_mask": own}]) for own in (mask, None)))
    both = ({"x": x, "pad_mask": own, "x_attention_mask": mask} for own in (mask, mask | True))
    assert_same_sums(*(sums(model, [batch]) for batch in both))
    with pytest.warns(CoverageWarning, match="though 'pad_mask' may"):
        GPM(model, threshold=0.5).consolidate([{"x": x, "pad_mask": mask}], **NO_NOISE)
    additive = {"x": x, "pad_mask": None, "x_attention_mask": -1e4 * ~mask}
    assert_same_sums(sums(model, [additive]), sums(model, [additive | {"x_attention_mask": mask}]))
