"""Experts, grouped convolutions and new tokens on several processes."""

import copy

import pytest
import torch
from support import models, relative
from support.ranks import assert_same_on_all_ranks, on_ranks, parallel, whole
from support.sharded import adamw, alone, assert_promise, assert_same_spans, own_tokens, step
from torch import nn
from torch.distributed.fsdp import fully_shard

from gpm_fast import GPM

pytestmark = pytest.mark.host


@pytest.mark.parametrize("has_adapters", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_ranks(2)
def test_experts_under_fsdp(has_adapters):
    model = models.mixtral(num_local_experts=3, experts_implementation="grouped_mm")
    if has_adapters:
        import peft

        config = peft.LoraConfig(r=2, lora_alpha=32, target_modules="all-linear")
        model = peft.get_peft_model(model, config)
    before = copy.deepcopy(model.state_dict())
    model, place = parallel(model, "fsdp")
    gpm, optimizer = assert_promise(model, place)
    assert max(gpm.verify().values()) < 1e-5
    assert not step(model, optimizer, own_tokens(place, 4, 20))
    trained = {n: whole(p) for n, p in model.named_parameters() if "mlp" in n and p.requires_grad}
    assert len(trained) >= 6
    assert not any(torch.equal(weight, before[name]) for name, weight in trained.items())


@on_ranks(2)
def test_wide_experts_are_fused_under_fsdp():
    sizes = {"hidden_size": 96, "intermediate_size": 80, "num_local_experts": 3}
    model, place = parallel(models.mixtral(experts_implementation="grouped_mm", **sizes), "fsdp")
    gpm, optimizer = assert_promise(model, place)
    assert max(gpm.verify().values()) < 1e-5
    assert not step(model, optimizer, own_tokens(place, 4, 20))
    assert gpm.describe().startswith("The whole step is fused for all"), gpm.describe()


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_ranks(2)
def test_a_grouped_convolution_ends_as_in_one_process_though_a_shard_cuts_a_group(layout):
    def trained(model, place, **options):
        gpm, optimizer = GPM(model, threshold=0.6, **options), adamw(model)
        gpm.consolidate([old[place[0] :: place[1]]], progress=False)
        gpm.attach(optimizer)
        for _ in range(3):
            optimizer.zero_grad()
            model(new[place[0] :: place[1]]).square().mean().backward()
            optimizer.step()
        assert max(gpm.verify().values()) < 1e-5
        return whole(next(model.parameters())), dict(gpm.bases)

    model, (old, new) = nn.Sequential(nn.Conv1d(6, 9, 3, groups=3)), torch.randn(2, 4, 6, 8)
    expected, expected_bases = trained(copy.deepcopy(model), (0, 1), process_group=alone())
    weight, bases = trained(*parallel(model, layout))
    assert_same_on_all_ranks([weight, *bases.values()])
    assert_same_spans(bases, expected_bases)
    assert relative(weight - expected, expected) < 1e-4


@on_ranks(2)
def test_new_tokens_of_a_tied_head_under_fsdp():
    model = models.llama(tie_word_embeddings=True)
    before = model.get_input_embeddings().weight.detach().clone()
    model, place = parallel(model, "fsdp")
    gpm = models.recorded(model, own_tokens(place, 1, 10), new_tokens=[1, 2])
    assert_promise(model, place, gpm=gpm)
    assert max(gpm.verify().values()) < 1e-5
    rows = (whole(model.get_input_embeddings().weight) != before).any(dim=1)
    assert rows.nonzero().flatten().tolist() == [1, 2]


class Branches(nn.Module):
    """A negative input takes another way, so that each process sees other uses of the weights."""

    def __init__(self):
        super().__init__()
        self.experts, self.rare, self.turned, self.added = (
            nn.Parameter(torch.randn(*lead, 12, 12) / 4) for lead in ((3,), (), (), ())
        )
        self.gru = nn.GRU(12, 12, batch_first=True)

    def forward(self, x):
        y = self.gru((x[:, None] @ self.experts).sum(1))[0]
        if x.min() < 0:
            return (y @ self.rare @ self.turned.T) + self.added[0]
        return y @ self.turned @ self.added


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*of the trainable weights")
@on_ranks(2)
def test_processes_agree_on_the_weights_that_each_has_found():
    for is_sharded in (False, True):
        torch.manual_seed(0)
        model, old = Branches(), torch.rand(2, 1, 2, 12) * torch.tensor([1, -1]).view(2, 1, 1, 1)
        kept = [model(x).detach() for x in old]
        if is_sharded:
            fully_shard(model)
        gpm = GPM(model, threshold=1.0)
        gpm.consolidate([old[torch.distributed.get_rank()]], progress=False)
        ranks = {name: basis.shape[1] for name, basis in gpm.bases.items()}
        assert ranks == {":experts": 4, ":rare": 2, "gru:weight_ih_l0": 4, "gru:weight_hh_l0": 2}
        assert_same_on_all_ranks(gpm.bases.values())
        gpm.attach(optimizer := adamw(model))
        before = whole(model.rare).clone()
        model(torch.randn(4, 2, 12)).square().sum().backward()
        optimizer.step()
        assert not torch.equal(whole(model.rare), before)
        assert max(relative(model(x) - y, y) for x, y in zip(old, kept, strict=True)) < 1e-5
