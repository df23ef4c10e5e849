"""`gpm_fast.AdamW` on several processes."""

import warnings

import pytest
import torch
from support import models, relative
from support.ranks import assert_same_on_all_ranks, on_ranks, parallel, whole
from support.sharded import build, own_tokens, step
from torch.distributed.fsdp import fully_shard

from gpm_fast import GPM, AdamW, GPMWarning

pytestmark = pytest.mark.host


def trained(name, layout, kind, dtype=torch.float32, **options):
    wrapping = {"gradient_as_bucket_view": True} if layout == "ddp" else {}
    model, place = parallel(build(name).to(dtype), layout, **wrapping)
    gpm = models.recorded(model, own_tokens(place, 1, 10))
    optimizer = kind(model.parameters(), 1e-2, eps=1e-3, foreach=False, **options)
    gpm.attach(optimizer)
    sent = [step(model, optimizer, own_tokens(place, 4, 20)) for _ in range(3)]
    gpm.verify()
    return [whole(weight) for weight in model.parameters()], gpm.describe(), sent[-1]


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("llama", "ddp"),
        ("llama", "fsdp"),
        pytest.param("gpt2", "fsdp", marks=pytest.mark.slow),
        pytest.param("llama", "tp", marks=pytest.mark.slow),
    ],
)
@on_ranks(2)
def test_it_ends_where_torchs_ends_with_the_same_messages(name, layout):
    weights, described, sent = trained(name, layout, AdamW)
    expected, _, sent_by_torchs = trained(name, layout, torch.optim.AdamW)
    assert_same_on_all_ranks(weights)
    assert max(relative(a - b, b) for a, b in zip(weights, expected, strict=True)) < 1e-4
    assert sent == sent_by_torchs
    for line in described.splitlines():
        is_split = name == "gpt2" or (layout == "tp" and ("o_proj" in line or "down_proj" in line))
        assert ("cut along its inputs" if is_split else "fused with AdamW") in line


@on_ranks(2)
def test_stochastic_rounding_is_the_same_on_all_replicas():
    weights, described, _ = trained("llama", "ddp", AdamW, torch.bfloat16, stochastic_rounding=True)
    assert "three steps" not in described
    assert_same_on_all_ranks(weights)


@on_ranks(2)
def test_an_empty_shard_gives_no_warning_of_plain_rounding():
    model = fully_shard(torch.nn.Linear(8, 1, bias=False).bfloat16())
    gpm, before = GPM(model), whole(model.weight).clone()
    gpm.import_bases([torch.eye(8)[:, :2]])
    gpm.attach(optimizer := AdamW(model.parameters(), 0.1, stochastic_rounding=True))
    model(torch.ones(2, 8).bfloat16()).sum().backward()
    with warnings.catch_warnings(action="error", category=GPMWarning):
        optimizer.step()
    assert (whole(model.weight) != before).tolist() == [[False] * 2 + [True] * 6]
