"""`GPM.record`, its settings, its warnings and the report."""

import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

import gpm_fast
from gpm_fast import GPM, CapacityWarning, CoverageWarning, PrivacyWarning, update_basis


def model():
    body = nn.Sequential(
        OrderedDict(up=nn.Linear(12, 20), drop=nn.Dropout(), down=nn.Linear(20, 9))
    )
    return nn.Sequential(OrderedDict(body=body, norm=nn.LayerNorm(9), head=nn.Linear(9, 2)))


def low_rank(*shape):
    return torch.randn(*shape, 4) @ torch.randn(4, 12)


def ranks(gpm):
    return [basis.shape[1] for basis in gpm.bases.values()]


def test_a_basis_is_that_of_the_layers_inputs_in_eval_mode():
    net, x = model(), low_rank(5, 40)
    net.norm.eval()
    gpm = GPM(net, threshold=0.9)
    assert ranks(gpm) == [0, 0, 0]
    with gpm.record():
        assert not torch.is_grad_enabled()
        for batch in x:
            net(batch)
    assert torch.is_grad_enabled()
    assert (net.training, net.body.drop.training, net.norm.training) == (True, True, False)
    basis, expected = (
        gpm.bases["body.down"],
        update_basis(net.body.up(x), threshold=0.9, normalize=True),
    )
    assert torch.allclose(basis @ basis.T, expected @ expected.T, atol=1e-5)
    with pytest.raises(TypeError):
        gpm.bases["head"] = basis


@pytest.mark.parametrize("fault", ["exception", "nan", "nested"])
def test_a_failed_recording_leaves_everything_as_it_was(fault):
    net = model()
    gpm = GPM(net)

    def record():
        with gpm.record():
            net(low_rank(100))
            if fault == "nan":
                net(torch.full((1, 12), torch.nan))
            if fault == "nested":
                gpm.record().__enter__()
            raise KeyboardInterrupt

    error, cause = {
        "exception": (KeyboardInterrupt, None),
        "nan": (ValueError, "body.up: samples have a NaN"),
        "nested": (RuntimeError, "nested"),
    }[fault]
    with pytest.raises(error, match=cause):
        record()
    assert ranks(gpm) == [0, 0, 0]
    assert gpm.report().recordings == 0
    assert net.training
    assert net(torch.full((1, 12), torch.nan)).requires_grad


def test_an_input_by_keyword_and_a_compiled_model():
    layer = nn.Linear(12, 2)
    compiled = torch.compile(lambda x: layer(input=x), backend="eager")
    with torch.no_grad():
        compiled(low_rank(50))
    gpm = GPM(layer, threshold=1.0)
    with gpm.record():
        compiled(low_rank(50))
    assert ranks(gpm) == [4]


@pytest.mark.filterwarnings("ignore::gpm_fast.CoverageWarning")
def test_the_most_literal_pattern_decides_and_record_overrides():
    net, x = model(), torch.randn(200, 12)
    gpm = GPM(net, threshold=1.0, max_rank={"body.down": 3, "body": 5, "*": 2}, rebalance=False)
    with gpm.record(max_rank={"*.up": 4}):
        net(x)
    assert ranks(gpm) == [4, 3, 2]
    with gpm.record(threshold=0.01):
        net(x)
    assert ranks(gpm) == [4, 3, 2]
    with gpm.record():
        net(x)
    assert ranks(gpm) == [5, 3, 2]
    with pytest.raises(ValueError, match=r"body\.up: max_rank is 1, but the basis already has 5"):
        gpm.record(max_rank=1).__enter__()


@pytest.mark.parametrize("flatten", [False, True])
def test_masked_padding_stays_out(flatten):
    net, x, keep = model(), low_rank(6, 30), torch.rand(6, 30) < 0.6
    x[~keep] = torch.randn(int((~keep).sum()), 12)
    gpm = GPM(net, threshold={"body.up": 1.0, "*": 0.5})
    with gpm.record() as recording:
        recording.mask = keep.long()
        hidden = net.body(x.flatten(0, 1) if flatten else x)
        net.head(hidden.view(6, 30, 9).mean(dim=1))
    assert ranks(gpm)[0] == 4
    assert [layer.samples for layer in gpm.report().layers] == [keep.sum(), keep.sum(), 6]


def test_masks_by_pattern_and_bad_masks():
    net = model()
    gpm = GPM(net, threshold=0.5)
    with gpm.record() as recording:
        with pytest.raises(ValueError, match="'tail' matches no projected layer"):
            recording.mask = {"tail": torch.ones(3)}
        with pytest.raises(AttributeError):
            recording.masks = torch.ones(3)
        recording.mask = {"head": torch.tensor([True, False, True])}
        net(low_rank(3, 10))
        with pytest.raises(ValueError, match=r"head: recording.mask has shape \(3,\)"):
            net.head(torch.randn(4, 10, 9))
    assert [layer.samples for layer in gpm.report().layers] == [30, 30, 20]


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"exclude": ["haed"]}, ValueError, "'haed' matches no module.*near names: head"),
        ({"exclude": "down"}, ValueError, "near names: body.down"),
        ({"exclude": [nn.Tanh()]}, TypeError, "exclude has a Tanh"),
        ({"threshold": 0}, ValueError, "threshold is 0"),
        ({"threshold": {"head": 2}}, ValueError, r"threshold\['head'\] is 2"),
        ({"max_rank": {"norm": 2}}, ValueError, "'norm' matches no projected layer"),
        ({"backend": "gpu"}, ValueError, "backend is 'gpu'"),
        ({"method": "svd"}, ValueError, "method is 'svd'"),
    ],
)
def test_bad_settings(options, error, cause):
    with pytest.raises(error, match=cause):
        GPM(model(), **options)


def test_excluding_one_owner_of_a_tied_weight_is_refused():
    net = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9))
    net[1].weight = net[0].weight
    with pytest.raises(ValueError, match=r"covers 1\.weight but not 0\.weight"):
        GPM(net, exclude=["1"])


def test_an_optimiser_of_another_model_is_refused():
    with pytest.raises(ValueError, match="none of this model's parameters"):
        GPM(model()).attach(torch.optim.SGD(model().parameters()))


def with_outlier():
    return torch.cat([low_rank(200), 1e3 * low_rank(1)])


@pytest.mark.parametrize(
    ("options", "run", "category", "cause"),
    [
        ({"threshold": 1.0}, lambda net: net(torch.randn(99, 12)), CapacityWarning, "under 5%"),
        (
            {"max_rank": 1, "rebalance": False},
            lambda net: net(low_rank(99)),
            CoverageWarning,
            "short of",
        ),
        ({}, lambda net: net.body.up(low_rank(99)), CoverageWarning, "body.down, head: no input"),
        ({"normalize": False}, lambda net: net(with_outlier()), CoverageWarning, "normalize=True"),
        ({"threshold": 1.0}, lambda net: net(low_rank(3)), PrivacyWarning, "so few samples"),
        ({"threshold": 1.0}, lambda net: net(low_rank(3).repeat(99, 1)), PrivacyWarning, "so few"),
        (
            {},
            lambda net: net(low_rank(99)) @ net.head.weight,
            CoverageWarning,
            "head: the weight was not seen to only multiply",
        ),
    ],
)
def test_one_warning_for_each_cause(options, run, category, cause):
    net = model()
    gpm = GPM(net, **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gpm_fast.GPMWarning)
        with gpm.record():
            run(net)
    assert [(w.category, cause in str(w.message), w.filename) for w in caught] == [
        (category, True, __file__)
    ]


def test_a_narrow_layer_that_is_full_warns_only_if_no_wide_one_can_learn():
    net, x = nn.Sequential(nn.Linear(4, 64), nn.Linear(64, 2)), torch.randn(500, 4)
    (gpm := GPM(net)).consolidate([x], progress=False)
    assert ranks(gpm)[0] == 4
    with pytest.warns(CapacityWarning, match="0: under 5%"):
        GPM(net[:1]).consolidate([x], progress=False)
    net.insert(1, nn.Tanh())
    with pytest.warns(CapacityWarning, match="0, 2: under 5%"):
        GPM(net, threshold=1.0).consolidate([9 * x], progress=False)


def test_looking_at_a_weights_dtype_or_device_is_no_use_of_it():
    net = model()
    gpm, weight = GPM(net), net.head.weight
    with gpm.record():
        x = low_rank(99).to(weight.device, weight.dtype).type_as(weight).to(weight)
        net(x + weight.new_zeros(weight.shape[0] - 1))
    assert "head" in gpm.bases


class Squashing(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight.tanh())


def test_what_cannot_be_projected_is_held_still_and_said_aloud():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(12, 12))
    net = nn.Sequential(nn.Linear(12, 12), Squashing(12, 12), normed)
    gpm = GPM(net)
    with pytest.warns(CoverageWarning) as caught, gpm.record():
        net(low_rank(99))
    assert [str(w.message)[:28] for w in caught] == [
        "1: the weight was not seen t",
        "70% of the trainable weights",
    ]
    assert list(gpm.bases) == ["0"]


def test_a_layer_replaced_by_one_of_another_width_is_said_aloud():
    net = model()
    gpm = GPM(net)
    with gpm.record():
        net(low_rank(99))
    net.head = nn.Linear(5, 2)
    with pytest.warns(CoverageWarning, match="nothing protected in head"):
        assert gpm.bases["head"].shape == (5, 0)


def test_the_report():
    net = model()
    gpm = GPM(net, threshold={"body.up": 1.0}, exclude="head")
    assert "before its first recording" in str(gpm.report())
    with gpm.record():
        net(low_rank(99))
    lines = str(gpm.report()).partition("\n\n")[2].splitlines()
    assert lines[1].split() == ["body.up", "12", "4", "67%", "99", "100.0%", "exact"]
    assert lines[4:] == [
        "Held still (bias): body.up.bias, body.down.bias, norm.bias",
        "Held still (parameter of LayerNorm): norm.weight",
        "Excluded, so all that follows them may change: head.weight, head.bias",
    ]


def test_modes_are_put_back_through_train():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.is_merged = not mode
            return super().train(mode)

    net = nn.Sequential(Merging(12, 20), Merging(20, 9)).train()
    net[1].eval()
    with GPM(net).record():
        net(low_rank(99))
    assert [layer.is_merged for layer in net] == [False, True]
    assert [module.training for module in net.modules()] == [True, True, False]
