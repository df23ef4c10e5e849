"""Layers that read the same tensors share a builder and a basis, and no others do."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.bases import assert_same_span
from torch import nn

from gpm_fast import GPM, CoverageWarning, update_basis
from gpm_fast._bases.accumulator import Accumulator


def layers(count, width=12):
    return nn.ModuleList(nn.Linear(width, 4, bias=False) for _ in range(count))


def sharers(gpm):
    groups = {}
    for name, basis in gpm.bases.items():
        groups.setdefault(id(basis), []).append(name.rpartition(".")[2])
    return sorted(groups.values())


@pytest.mark.parametrize("inference", [False, True])
def test_llamas_attention_and_mlp_share_over_several_tasks(monkeypatch, inference):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    model = LlamaModel(LlamaConfig(vocab_size=99, num_hidden_layers=1, **sizes))
    gpm, added, add = GPM(model, threshold=0.7), [], Accumulator.add
    monkeypatch.setattr(Accumulator, "add", lambda *a: added.append(1) or add(*a))
    for _ in range(2):
        with gpm.record() as recording, torch.inference_mode(inference):
            for _ in range(3):
                recording.mask = torch.rand(4, 9) < 0.8
                model(torch.randint(99, (4, 9)))
        expected = [
            ["down_proj"],
            ["gate_proj", "up_proj"],
            ["o_proj"],
            ["q_proj", "k_proj", "v_proj"],
        ]
        assert sharers(gpm) == expected
    assert len(added) == 2 * 3 * len(expected)


# A script may give a layer few samples, or none.
@pytest.mark.filterwarnings("ignore:.*no input was seen:gpm_fast.CoverageWarning")
@pytest.mark.filterwarnings("ignore:no samples were given:gpm_fast.CoverageWarning")
@pytest.mark.filterwarnings("ignore:.*so few samples were seen:gpm_fast.PrivacyWarning")
@given(
    script=st.lists(
        st.sampled_from([0, 1, 2, 0, 1, 2, "new", "write", "hidden write"]), max_size=14
    ),
    count=st.sampled_from([3, 20]),
)
def test_each_layer_gets_the_basis_of_exactly_its_own_inputs(script, count):
    torch.manual_seed(0)
    model, x, seen = layers(3), torch.randn(count, 12), [[torch.empty(0, 12)] for _ in range(3)]
    gpm = GPM(model, threshold=0.8)
    with gpm.record():
        for step in script:
            if step == "new":
                x = torch.randn(count, 12)
            elif isinstance(step, str):
                (x if step == "write" else x.data).normal_()
            else:
                model[step](x.view(1, count, 12))
                seen[step].append(x.clone())
    for basis, report, inputs in zip(gpm.bases.values(), gpm.report().layers, seen, strict=True):
        assert report.samples == len(torch.cat(inputs))
        assert_same_span(basis, update_basis(torch.cat(inputs), threshold=0.8, normalize=True))


def test_on_a_gpu_a_write_that_no_version_shows_is_refused_at_the_end(monkeypatch):
    monkeypatch.setattr("gpm_fast._recording.shared_inputs.is_free_to_read", lambda device: False)
    model = layers(2)
    gpm = GPM(model)

    def forward(x):
        model[0](x)
        x.data.normal_()
        model[1](x)

    with pytest.raises(RuntimeError, match="1: its input was changed"):
        gpm.consolidate([torch.randn(40, 12)], forward=forward)
    with torch.inference_mode():
        gpm.consolidate([torch.randn(40, 12)], forward=forward)
    assert sharers(gpm) == [["0"], ["1"]]


def test_other_settings_masks_or_pasts_keep_layers_apart():
    model, x = layers(5), torch.randn(40, 12)
    gpm = GPM(model, threshold={"*": 0.5, "2": 0.9})
    with pytest.warns(CoverageWarning, match="0, 1, 2 and 1 more: no input"), gpm.record():
        model[4](torch.randn(40, 12))
    with gpm.record() as recording:
        recording.mask = {"3": torch.arange(40) < 20}
        for layer in model:
            layer(x)
    assert sharers(gpm) == [["0", "1"], ["2"], ["3"], ["4"]]


@pytest.mark.parametrize("method", ["exact", "randomized", "incremental"])
def test_a_nan_in_a_shared_input_names_a_layer_and_changes_no_basis(method):
    model = nn.ModuleDict({"q": nn.Linear(12, 4), "k": nn.Linear(12, 4), "o": nn.Linear(12, 4)})
    gpm = GPM(model, method=method)

    def record():
        with gpm.record():
            model["o"](torch.randn(40, 12))
            x = torch.full((40, 12), torch.nan)
            model["q"](x), model["k"](x)

    with pytest.raises(ValueError, match="q: samples have a NaN"):
        record()
    assert all(basis.shape[1] == 0 for basis in gpm.bases.values())


def test_auto_streams_the_widest_layers_to_fit_the_budget_and_reports_it():
    model = nn.Sequential(nn.Linear(40, 300), nn.Linear(300, 4))
    gpm = GPM(model, max_rank=8, memory_budget=100_000)
    with gpm.record():
        model(torch.randn(400, 40))
    assert [layer.method for layer in gpm.report().layers] == ["exact", "incremental"]
    assert "incremental" in str(gpm.report())
