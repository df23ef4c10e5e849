"""The same `GPM` lines on several ranks give what they give on one."""

import contextlib
import functools
import os

import pytest
import torch
import torch.distributed as dist
from support import BOUNDS, models, relative
from support.ranks import (
    assert_same_on_all_ranks,
    on_ranks,
    parallel,
    run_on_ranks,
    whole,
)
from support.sharded import (
    adamw,
    alone,
    assert_promise,
    assert_same_spans,
    build,
    loss,
    own_tokens,
    step,
)
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from gpm_fast import GPM, DriftWarning

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]


def three_tasks(model, place=(0, 1)):
    gpm, optimizer = GPM(model, threshold=0.8), adamw(model)
    gpm.attach(optimizer)
    for task in range(3):
        generator = torch.Generator().manual_seed(task)
        batches = torch.randint(12 * task, 12 * task + 12, (3, 8, 6), generator=generator)
        batches = batches[:, place[0] :: place[1]].contiguous()
        sent = [step(model, optimizer, tokens) for tokens in batches]
        with gpm.record():
            for tokens in batches:
                model(tokens)
    return [whole(weight) for weight in model.parameters()], dict(gpm.bases), sent


@functools.cache
def on_one_process(name):
    return three_tasks(build(name))[:2]


def compare_with_one_process(name, layout, expected):
    weights, bases, sent = three_tasks(*parallel(build(name), layout))
    assert_same_on_all_ranks([*weights, *bases.values()])
    for weight, theirs in zip(weights, expected[0], strict=True):
        assert relative(weight - theirs, theirs) < 1e-4
    assert_same_spans(bases, expected[1])
    assert all(0 < basis.shape[1] < len(basis) for basis in bases.values())
    is_split = "tp" in layout or (name == "gpt2" and layout != "ddp")
    for counts in sent:
        counts.pop("numbers", None)
        assert counts == ({"allreduce_": 2} if is_split else {}), counts


@pytest.mark.parametrize(
    ("name", "layout", "world"),
    [
        *(("llama", "ddp", 2), ("llama", "fsdp", 2), ("gpt2", "fsdp", 2), ("llama", "tp", 2)),
        *(
            pytest.param(*case, 4, marks=pytest.mark.slow)
            for case in (
                *((name, layout) for name in ("llama", "gpt2") for layout in ("fsdp", "hsdp")),
                *(("gpt2", "ddp"), ("llama", "fsdp+tp")),
            )
        ),
    ],
)
def test_three_tasks_end_as_in_one_process(name, layout, world):
    expected = on_one_process(name)
    run_on_ranks(world, compare_with_one_process, name=name, layout=layout, expected=expected)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_ranks(2)
def test_accumulation_without_synchronisation_and_clipping(layout):
    def accumulating(model, optimizer, tokens):
        optimizer.zero_grad()
        for is_last, half in enumerate(tokens.chunk(2)):
            if layout == "fsdp":
                model.set_requires_gradient_sync(bool(is_last))
            with model.no_sync() if layout == "ddp" and not is_last else contextlib.nullcontext():
                model.train()(half, labels=half).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    options = {"gradient_as_bucket_view": True} if layout == "ddp" else {}
    assert_promise(*parallel(build("gpt2"), layout, **options), accumulating)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@on_ranks(2)
def test_a_mixed_precision_policy(weights):
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    model, place = parallel(build("gpt2").to(weights), "fsdp", mp_policy=policy)
    new = own_tokens(place, 4, 20)
    gpm, optimizer = models.recorded(model, own_tokens(place, 1, 10)), adamw(model)
    sharded = {name: model.get_submodule(name).weight for name in gpm.bases if name != "lm_head"}

    def protected():  # the model's output would also show its own rounding to bf16
        return torch.cat([gpm.bases[n].T @ whole(w).float() for n, w in sharded.items()], dim=1)

    kept, first_loss = protected(), loss(model, new)
    gpm.attach(optimizer)
    for _ in range(8):
        step(model, optimizer, new)
    assert relative(protected() - kept, kept) < BOUNDS[weights]
    assert loss(model, new) < first_loss - 0.1


@on_ranks(2)
def test_a_gpm_made_before_sharding_with_checkpointing_and_offloading():
    model = build("llama")
    model.gradient_checkpointing_enable()
    gpm = GPM(model, threshold=1.0)
    offload = CPUOffloadPolicy(pin_memory=False)
    model, place = parallel(model, "fsdp", offload_policy=offload, reshard_after_forward=False)
    gpm.consolidate([own_tokens(place, 1, 10)], progress=False)
    assert_promise(model, place, gpm=gpm)


@pytest.mark.parametrize("layout", [pytest.param("ddp", marks=pytest.mark.slow), "fsdp"])
@on_ranks(2)
def test_lora(layout):
    import peft

    config = peft.LoraConfig(r=4, lora_alpha=32, target_modules=["q_proj", "down_proj"])
    assert_promise(*parallel(peft.get_peft_model(build("llama"), config), layout))


@on_ranks(2)
def test_replicas_stay_equal_although_the_ranks_would_choose_differently():
    if dist.get_rank():
        os.environ["GPM_FAST_CPU_ISA"] = "plain"
    model, place = parallel(build("llama"), "ddp")
    gpm, optimizer = GPM(model, threshold=0.97), adamw(model)
    gpm.consolidate([own_tokens(place, 40, 0)], progress=False)
    gpm.attach(optimizer)
    for seed in range(4):
        step(model, optimizer, own_tokens(place, 4, seed))
    assert "complement" in gpm.describe()
    assert_same_on_all_ranks(model.parameters())


@on_ranks(2)
def test_a_change_to_one_ranks_shard_is_not_undone():
    model, place = parallel(build("gpt2"), "fsdp")
    gpm, optimizer = assert_promise(model, place)
    model.reshard()
    weight, basis = model.transformer.h[0].mlp.c_fc.weight, gpm.bases["transformer.h.0.mlp.c_fc"]
    if dist.get_rank():
        weight.to_local().data.add_(0.5)
    changed = basis.T @ whole(weight)
    for seed in range(2):
        step(model, optimizer, own_tokens(place, 4, seed))
    assert relative(basis.T @ whole(weight) - changed, changed) < 1e-5


@on_ranks(4)
def test_convolutions_attention_and_empty_shards():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.grouped, self.norm = nn.Conv1d(12, 18, 3, groups=3), nn.BatchNorm1d(18)
            self.attention = nn.MultiheadAttention(18, 2, batch_first=True)
            self.head = nn.Linear(18, 2)

        def forward(self, x):
            x = self.norm(self.grouped(x)).mT
            return self.head(self.attention(x, x, x)[0])

    model, _ = parallel(Net(), "fsdp")
    torch.manual_seed(dist.get_rank())
    old, new = torch.randn(1, 12, 4), torch.randn(2, 12, 4)
    model(new).sum().backward()  # each rank now has running statistics of its own
    model.register_forward_hook(lambda *_: None if model.training else model.reshard())
    models.assert_promise(models.recorded(model, old), model, old, new, steps=20, rate=2e-2)


@pytest.mark.parametrize("name", ["llama", pytest.param("gpt2", marks=pytest.mark.slow)])
@on_ranks(2)
def test_a_sharded_models_seal_is_that_of_the_whole_and_shows_one_shards_change(name):
    model, place = parallel(build(name), "fsdp")
    gpm, optimizer = assert_promise(model, place)
    assert max(gpm.verify().values()) < 1e-5
    single = GPM(build(name), process_group=alone())
    single.load_state_dict(gpm.state_dict())
    assert max(single.verify().values()) < 1e-5
    layer = list(gpm.bases)[2]
    shard = model.get_submodule(layer).weight.to_local().data
    with (
        pytest.warns(DriftWarning, match="restore_weights")
        if name == "gpt2" or dist.get_rank()
        else contextlib.nullcontext()
    ):
        for seed in range(4):
            shard *= 0.9 if dist.get_rank() else 1
            step(model, optimizer, own_tokens(place, 4, seed))
    with pytest.warns(DriftWarning, match=f"^{layer} .* drifted"):
        gpm.verify()
    gpm.restore_weights()
    assert max(gpm.verify().values()) < 1e-5
