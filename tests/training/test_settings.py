"""`GPM`'s defaults, and the settings that a memory brings along."""

import json

import numpy as np
import pytest
import torch
from support import random_basis
from support.bases import share
from torch import nn

from gpm_fast import GPM, PrivacyWarning, reference


def task(width=64, decay=0.88):
    return (torch.randn(600, width) * decay ** torch.arange(width)) @ random_basis(width, width).T


def rank_after(gpm, x):
    gpm.consolidate([x], progress=False)
    return gpm.bases[""].shape[1]


def test_one_huge_sample_does_not_decide_the_basis():
    x = task()
    x[0] *= 1e4
    rank_after(gpm := GPM(nn.Linear(64, 4)), x)
    assert share(x[1:], gpm.bases[""]) > 0.9


@pytest.mark.filterwarnings("ignore:.*max_rank stopped")
@pytest.mark.parametrize(("options", "is_protected"), [({}, True), ({"rebalance": False}, False)])
def test_a_full_memory_goes_on_protecting_new_tasks(options, is_protected):
    gpm, later = GPM(nn.Linear(64, 4), max_rank=8, **options), task(decay=0.6)
    assert rank_after(gpm, task()) == rank_after(gpm, later) == 8
    assert (share(later, gpm.bases[""]) > 0.7) == is_protected


def test_without_a_cap_old_columns_stay():
    rank_after(gpm := GPM(nn.Linear(64, 4)), task())
    first = gpm.bases[""]
    assert rank_after(gpm, task()) > first.shape[1]
    assert gpm.bases[""][:, : first.shape[1]].equal(first)


SAVED = {
    "threshold": {"*": 0.9},
    "max_rank": 6,
    "method": "randomized",
    "normalize": False,
    "memory_budget": float("inf"),
    "rebalance": True,
}


@pytest.mark.parametrize(
    "given",
    [{}, {"threshold": 0.97}, {"max_rank": None}, {"normalize": True}, {"rebalance": False}],
    ids=str,
)
def test_settings_follow_the_memory_unless_they_are_given_even_at_their_default(tmp_path, given):
    layer = nn.Linear(64, 4)
    rank_after(source := GPM(layer, **SAVED | {"max_rank": np.int64(6), "rebalance": None}), task())
    source.save(tmp_path / "memory")
    (gpm := GPM(layer, **given)).load(tmp_path / "memory")
    assert gpm.state_dict()["settings"] == SAVED | given
    if not given:
        assert rank_after(gpm, task()) == 6
        assert gpm.report().layers[0].method == "randomized"


@pytest.mark.parametrize(("saved", "expected"), [(None, True), (False, False)])
def test_a_cap_that_comes_later_rebalances_unless_appending_was_chosen(saved, expected):
    (gpm := GPM(layer := nn.Linear(64, 4), 0.9, 8)).load_state_dict(
        GPM(layer, rebalance=saved).state_dict()
    )
    assert gpm.state_dict()["settings"]["rebalance"] is expected


@pytest.mark.parametrize("wrong", ['{"max_rank": -1}', '{"colour": 1}', '{"method": null}'])
def test_damaged_settings_are_named(wrong):
    state = (gpm := GPM(nn.Linear(4, 4))).state_dict()
    with pytest.raises(ValueError, match="damaged: its settings"):
        gpm.load_state_dict(state | {"settings": json.loads(wrong)})


@pytest.mark.filterwarnings("ignore:.*lost over half")
@pytest.mark.parametrize("method", ["exact", "incremental"])
@pytest.mark.parametrize("options", [{}, {"rebalance": True}, {"max_rank": 128}], ids=str)
def test_the_same_data_after_a_shrink_gives_the_same_rank(method, options):
    gpm, x = GPM(nn.Linear(64, 4), method=method, **options), task()
    first = rank_after(gpm, x)
    gpm.shrink(4)
    assert rank_after(gpm, x) == first < 20


def test_the_reference_does_not_make_up_for_what_was_cut():
    basis, energies = reference.rebalance(x := task(), torch.empty(64, 0), torch.empty(0))
    assert reference.rebalance(x, basis[:, :4], energies[:4])[0].shape == basis.shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("groups", [1, 2])
def test_duplicates_do_not_silence_the_privacy_warning(dtype, groups):
    def record(x):
        layer = nn.Conv1d(64, 4, 1, groups=groups).to(dtype)
        shuffled = x[torch.randperm(len(x))].to(dtype)[..., None]
        GPM(layer, max_rank=12).consolidate(shuffled.split(70), progress=False)

    with pytest.warns(PrivacyWarning, match="duplicates aside"):
        record(torch.randn(10, 64).repeat(60, 1))
    record(torch.randn(600, 4) @ torch.randn(4, 64))  # A low rank alone is no cause.
    record(torch.eye(64).repeat(9, 1) + 1)
