"""A run under DeepSpeed's ZeRO ends with the weights of the same run in one process."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from support import models, relative, zero
from support.ranks import on_ranks, run_on_ranks
from support.sharded import build
from support.zero import as_in_one_process, engine_of, old_tokens, train, uneven_llama
from torch import nn

from gpm_fast import GPM

pytestmark = pytest.mark.host
slow = partial(pytest.param, marks=pytest.mark.slow)

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
SETTINGS = {
    "1": (1, {}),
    "2": (2, {}),
    "3": (3, {}),
    "1 round robin": (1, {"round_robin_gradients": True}),
    "2 round robin offload": (2, {"round_robin_gradients": True} | OFFLOAD),
    "3 sub-groups": (3, {"sub_group_size": 300}),
    "3 persistent": (3, {"stage3_param_persistence_threshold": 2000}),
    "3 offload": (3, OFFLOAD | {"offload_param": {"device": "cpu"}, "sub_group_size": 2000}),
}


def under(setting):
    stage, options = SETTINGS[setting]
    return partial(engine_of, stage=stage, **options)


def equals_one_process(setting, name):
    as_in_one_process(uneven_llama() if name == "llama" else build(name), under(setting))


@pytest.mark.parametrize("world", [2, slow(4)])
@pytest.mark.parametrize("setting", [s if s in "23" else slow(s) for s in SETTINGS])
def test_weights_equal_those_of_one_process(setting, world):
    run_on_ranks(world, equals_one_process, setting=setting, name="llama")


@pytest.mark.slow
@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize("setting", ["2", "3"])
def test_weights_that_are_stored_transposed(setting, world):
    run_on_ranks(world, equals_one_process, setting=setting, name="gpt2")


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["2", "3"])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
@on_ranks(2)
def test_experts_and_their_routers(name, setting):
    model = getattr(models, name)(num_local_experts=3, experts_implementation="eager")
    _, gpm = as_in_one_process(model, under(setting))
    assert any(":" in layer for layer in gpm.bases)
    assert any(layer.endswith(("gate", "router")) for layer in gpm.bases)


@pytest.mark.slow
@on_ranks(2)
def test_weights_that_are_found_by_their_products():
    for name, setting in (("llama4", "3"), ("jetmoe", "2"), ("falcon", "3")):
        _, gpm = as_in_one_process(getattr(models, name)(), under(setting))
        assert not any(own.endswith(("proj", "linear.weight")) for own in gpm.report().held_still)


class Mixed(nn.Module):
    """It has stacks that a shard cuts and does not, attention, a scalar and a full layer."""

    def __init__(self):
        super().__init__()
        self.depthwise = nn.Conv1d(12, 12, 5, groups=12, padding=2)
        self.grouped = nn.Conv1d(12, 9, 3, groups=3)
        self.attention = nn.MultiheadAttention(9, 3, batch_first=True)
        self.scale = nn.Parameter(torch.tensor(2.0))
        self.narrow, self.full, self.free = nn.Linear(9, 1), nn.Linear(1, 7), nn.Linear(7, 3)

    def forward(self, x):
        x = self.grouped(self.depthwise(x)).mT
        return self.free(self.full(self.narrow(self.attention(x, x, x)[0] * self.scale + x)))


def signal(rank, seed=999):
    return torch.randn(2, 12, 8, generator=torch.Generator().manual_seed(100 * seed + rank))


@pytest.mark.parametrize("setting", ["1 round robin", "3"])
@on_ranks(4)
def test_convolutions_attention_and_what_is_excluded(setting):
    def loss(model, rank, seed):
        return (model(signal(rank, seed)) - 1).square().mean()

    as_in_one_process(Mixed(), under(setting), signal, loss, threshold=0.6, exclude="free")


@pytest.mark.parametrize("setting", ["2", "3"])
@pytest.mark.parametrize("is_tied", [False, True])
@on_ranks(4)
def test_new_tokens_learn_though_a_shard_cuts_their_rows(is_tied, setting):
    def old(rank):
        return old_tokens(rank) % 5 + 3

    model, new = uneven_llama(tie_word_embeddings=is_tied), list(range(8, 39))
    before = model.get_input_embeddings().weight.detach().clone()
    as_in_one_process(model, under(setting), old, new_tokens=new)
    moved = zero.weights(model)["model.embed_tokens.weight"] != before
    assert moved.all(dim=1).nonzero().flatten().tolist() == new
    assert moved.any(dim=1).sum() == len(new)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["2", "3", "3 persistent"])
@on_ranks(2)
def test_lora(setting):
    import peft

    config = peft.LoraConfig(r=3, lora_alpha=32, target_modules="all-linear")
    as_in_one_process(peft.get_peft_model(uneven_llama(), config), under(setting))


def masters_of(engine):
    """DeepSpeed's own getter is right without round_robin_gradients."""
    from deepspeed.utils import safe_get_full_fp32_param

    return {n: safe_get_full_fp32_param(p) for n, p in engine.module.named_parameters()}


HALVES = {
    "bf16": {"bf16": {"enabled": True}},
    "bf16 summed in fp32": {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    "fp16": {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}},
}


@pytest.mark.parametrize(
    ("precision", "setting"),
    [
        ("bf16", "3"),
        *(slow("bf16", setting) for setting in ("1", "2", "3 offload")),
        slow("bf16 summed in fp32", "1"),
        *(slow("fp16", setting) for setting in ("1", "2", "3")),
    ],
)
@on_ranks(2)
def test_half_precision_keeps_the_masters_exact(precision, setting):
    engine = under(setting)(uneven_llama(), top=HALVES[precision])
    (gpm := GPM(engine, threshold=1.0)).attach(engine.optimizer)
    gpm.consolidate([old_tokens(dist.get_rank())], progress=False)
    start = masters_of(engine)
    train(engine, 10)
    assert (0 < engine.skipped_steps < 7) == (precision == "fp16")
    assert max(gpm.verify().values()) < 6e-3
    for name, master in masters_of(engine).items():
        if (basis := gpm.bases.get(name.removesuffix(".weight"))) is None:
            assert torch.equal(master, start[name]), name
        else:
            assert relative((master - start[name]) @ basis, start[name] @ basis) < 1e-5, name
            assert relative(master - start[name], start[name]) > 0.01, name
    assert all(layer.get("anchor") is None for layer in gpm.state_dict()["layers"].values())


@pytest.mark.slow
@on_ranks(2)
def test_a_model_that_is_made_under_zero_init():
    deepspeed, source = zero.started(), uneven_llama(pad_token_id=None)

    def made_in_pieces(_):
        with deepspeed.zero.Init(config_dict_or_path=zero.config(3), dtype=torch.float32):
            model = uneven_llama(pad_token_id=None)
        for own, given in zip(model.parameters(), source.parameters(), strict=True):
            with deepspeed.zero.GatheredParameters(own, modifier_rank=0):
                own.detach().copy_(given)
        early = GPM(model)
        assert str(early.report()) == str(GPM(source).report())
        with pytest.raises(RuntimeError, match=r"zero\.Init.*GPMCallback\(gpm, protect="):
            early.consolidate([old_tokens(0)])
        return engine_of(model, 3)

    as_in_one_process(source, made_in_pieces)


@pytest.mark.parametrize("setting", ["2", slow("3"), slow("3 sub-groups")])
@on_ranks(2)
def test_a_call_of_the_optimiser_sends_two_small_messages_at_most(setting):
    engine = under(setting)(uneven_llama())
    (gpm := models.recorded(engine, old_tokens(dist.get_rank()))).attach(engine.optimizer)
    train(engine, 2)
    calls = zero.messages_of_a_step(engine)
    layers, rank = len(gpm.bases), max(basis.shape[1] for basis in gpm.bases.values())
    assert len(calls) >= 2
    assert all(sent.keys() <= {"allreduce_", "numbers"} for sent in calls)
    assert max(sent["allreduce_"] for sent in calls) == 2
    assert max(sent["numbers"] for sent in calls) <= layers * (2 * rank + 1)


@pytest.mark.slow
@on_ranks(2)
def test_rows_that_divide_need_no_message_and_all_run_on_the_kernel():
    engine = engine_of(models.llama(vocab_size=40), 3)
    gpm = models.recorded(engine, old_tokens(dist.get_rank()), backend="cpu")
    gpm.attach(engine.optimizer)
    train(engine, 2)
    assert zero.messages_of_a_step(engine) == [{}, {}]
    verdict, *lines = gpm.describe().splitlines()
    assert verdict.startswith("The whole step is fused for none")
    assert len(lines) == len(gpm.bases)
    assert all("float32: cpu" in line and "flat master" in line for line in lines), lines
