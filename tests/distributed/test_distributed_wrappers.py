"""Wrappers that GPM is not shown, and other libraries' ways to spread a model."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
import transformers as hf
from support import models, relative
from support.ranks import assert_same_on_all_ranks, mesh_of, on_ranks, parallel
from support.sharded import alone, assert_promise, assert_same_spans, build, own_tokens
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from gpm_fast import GPM

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]


@pytest.mark.slow
@pytest.mark.parametrize("sharded", ["root", "root and blocks", "root of LoRA"])
@on_ranks(2)
def test_an_fsdp_root_around_the_model(sharded):
    import peft

    inner = build("llama")
    if "LoRA" in sharded:
        config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "down_proj"])
        outer = peft.get_peft_model(inner, config)
    else:
        outer, inner = inner, inner.model
        outer.lm_head.requires_grad_(False)
    for module in [*(inner.layers if "blocks" in sharded else ()), outer]:
        fully_shard(module, mesh=mesh_of(2))
    gpm, place = GPM(inner, threshold=1.0), (dist.get_rank(), 2)
    models.evaluate(outer, own_tokens(place, 1, 0))  # it leaves the root's whole weights in place
    gpm.consolidate([own_tokens(place, 1, 10)], forward=outer, progress=False)
    assert all(isinstance(parameter, DTensor) for parameter in outer.parameters())
    assert_promise(outer, place, gpm=gpm)


@on_ranks(2)
def test_ddp_around_a_model_with_buffers_while_one_rank_records_nothing():
    inner = build("llama")
    gpm, (model, _) = GPM(inner, threshold=1.0), parallel(inner, "ddp")
    with gpm.record():
        if dist.get_rank() == 0:
            model(own_tokens((0, 2), 1, 10))
    assert_promise(model, (0, 2), gpm=gpm)


@pytest.mark.slow
@on_ranks(2)
def test_hugging_faces_own_tensor_parallelism(tmp_path):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2")
    torch.manual_seed(0)
    single = models.llama(intermediate_size=68, num_attention_heads=4, vocab_size=40)
    single.save_pretrained(tmp_path)
    dist.barrier()
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, tp_plan="auto")
    assert isinstance(model.model.layers[0].mlp.down_proj.weight, DTensor)
    expected, gpm = GPM(single, 1.0, process_group=alone()), GPM(model, 1.0)
    for each in (expected, gpm):
        each.consolidate([own_tokens((0, 1), 1, 10)], progress=False)
    assert_same_spans(gpm.bases, expected.bases)
    assert {layer.history[0].samples for layer in gpm.report().layers} == {4}
    assert_promise(model, (0, 1), gpm=gpm)


@on_ranks(2)
def test_uneven_steps_under_join_after_a_load():
    inner, old = nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 3)), torch.randn(3, 12)
    model, _ = parallel(inner, "ddp")
    gpm, optimizer = GPM(model), torch.optim.SGD(model.parameters(), 0.01)
    gpm.attach(optimizer)
    gpm.load_state_dict(models.recorded(model, old).state_dict())
    kept = inner(old).detach()

    def train(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(4, 12)).square().mean().backward()
            optimizer.step()

    with Join([model]):
        train(5 * dist.get_rank())
    gpm.reanchor()
    train(130)  # Plain SGD restores twice in these.
    assert_same_on_all_ranks(model.parameters())
    assert relative(inner(old) - kept, kept) < 1e-4


@on_ranks(2)
def test_a_copy_keeps_its_process_group():
    model, gpm = copy.deepcopy((layer := nn.Linear(8, 8), GPM(layer, 1.0, process_group=alone())))
    with gpm.record():
        model(torch.randn(2 + dist.get_rank(), 8))
    assert gpm.bases[""].shape[1] == 2 + dist.get_rank()
