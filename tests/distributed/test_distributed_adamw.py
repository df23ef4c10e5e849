"""The fused step, and stochastic rounding, on several processes."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import models, relative
from support.ranks import assert_same_on_all_ranks, on_ranks, parallel, whole
from support.scene import ThreeSteps
from support.sharded import adamw, build, own_tokens, step
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from transformers.pytorch_utils import Conv1D

from gpm_fast import GPM, AdamW, DriftWarning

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
    weights, described, sent = trained(name, layout, torch.optim.AdamW)
    expected, _, sent_by_torchs = trained(name, layout, ThreeSteps)
    assert_same_on_all_ranks(weights)
    assert max(relative(a - b, b) for a, b in zip(weights, expected, strict=True)) < 1e-4
    assert sent == sent_by_torchs
    for line in described.splitlines()[1:]:
        is_split = name == "gpt2" or (layout == "tp" and ("o_proj" in line or "down_proj" in line))
        assert ("cut along its inputs" if is_split else "fused with AdamW") in line


@on_ranks(2)
def test_stochastic_rounding_is_the_same_on_all_replicas():
    weights, described, _ = trained("llama", "ddp", AdamW, torch.bfloat16, stochastic_rounding=True)
    assert "three steps" not in described
    assert_same_on_all_ranks(weights)


@on_ranks(2)
def test_an_empty_shard_takes_its_step():
    model = fully_shard(torch.nn.Linear(8, 1, bias=False).bfloat16())
    gpm, before = GPM(model), whole(model.weight).clone()
    gpm.import_bases([torch.eye(8)[:, :2]])
    gpm.attach(optimizer := AdamW(model.parameters(), 0.1, stochastic_rounding=True))
    model(torch.ones(2, 8).bfloat16()).sum().backward()
    optimizer.step()
    assert (whole(model.weight) != before).tolist() == [[False] * 2 + [True] * 6]


@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"exclude": "weight"}], ids=str)
@on_ranks(2)
def test_equal_shards_do_not_share_their_random_bits(options):
    model = torch.nn.Linear(64, 8, bias=False).bfloat16()
    torch.nn.init.ones_(model.weight)
    gpm = GPM(fully_shard(model), exclude=options.get("exclude", ()))
    gpm.import_bases([torch.eye(64)[:, :2]] * len(gpm.bases))
    optimizer = torch.optim.AdamW(model.parameters(), 2**-9, amsgrad="amsgrad" in options)
    gpm.attach(optimizer)
    model(torch.ones(2, 64).bfloat16()).sum().backward()
    optimizer.step()
    first, second = (whole(model.weight)[:, 2:] < 1).chunk(2)
    assert 0.35 < first.float().mean() < 0.65
    assert 0.35 < (first == second).float().mean() < 0.65


@pytest.mark.parametrize("layout", ["ddp", "zero"])
@on_ranks(2)
def test_replicas_stay_equal_where_pytorch_does_the_rounding(layout):
    model, place = parallel(models.mixtral().bfloat16(), "ddp", find_unused_parameters=True)
    gpm = models.recorded(model, own_tokens(place, 4, 10), exclude="lm_head")
    make = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
    optimizer = (make if layout == "zero" else torch.optim.AdamW)(model.parameters(), lr=1e-5)
    gpm.attach(optimizer)
    before = (head := model.module.lm_head.weight).detach().clone()
    for _ in range(8):
        step(model, optimizer, own_tokens(place, 4, 20))
    assert_same_on_all_ranks(model.parameters())
    assert (head != before)[before.abs() > 0.02].any()  # Rounding to nearest would move none.


def cut_model(name):
    torch.manual_seed(0)
    if name == "stack":  # A shard cuts its second group.
        return torch.nn.Conv1d(96, 45, 1, groups=3, bias=False).bfloat16(), (4, 96, 1)
    return (Conv1D(45, 96) if name == "inputs" else torch.nn.Linear(96, 45)).bfloat16(), (4, 96)


@pytest.mark.parametrize("name", ["outputs", "inputs", "stack"])
@on_ranks(2)
def test_anchors_that_one_process_saves_carry_a_sharded_run_across_resumes(tmp_path, name):
    def drift(is_broken):
        model, shape = cut_model(name)
        single, old = copy.deepcopy(model).float(), torch.randn(shape).bfloat16()
        gpm, kept = models.recorded(fully_shard(model), old), single(old.float())
        for number in range(30):
            if is_broken and number % 2:
                gpm.consolidate([old], progress=False)
            elif is_broken:
                if dist.get_rank() == 0:
                    gpm.save(tmp_path / f"{number}")
                dist.barrier()
                (gpm := GPM(model)).load(tmp_path / f"{number}")
            gpm.attach(optimizer := torch.optim.AdamW(model.parameters(), 2e-3))
            model(torch.randn(shape).bfloat16()).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        gpm.verify()
        single.weight.data = whole(model.weight).float()
        return relative(single(old.float()) - kept, kept)

    assert drift(True) < 2 * drift(False) < 2e-2


@on_ranks(2)
def test_the_step_that_makes_a_checkpoints_state_needs_no_attachment():
    model, place = parallel(build("llama"), "fsdp")
    gpm, optimizer = models.recorded(model, own_tokens(place, 1, 10)), adamw(model)
    get_optimizer_state_dict(model, optimizer)  # A `DriftWarning` is an error here.
    with pytest.warns(DriftWarning, match="not attached"):
        step(model, optimizer, own_tokens(place, 4, 20))
    assert gpm.report().recordings == 1
