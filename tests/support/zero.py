"""Real DeepSpeed on gloo processes, and the same training in one process."""

import copy

import torch
import torch.distributed as dist

from gpm_fast import GPM
from support import models, relative
from support.ranks import as_under_torchrun, collectives
from support.sharded import alone

ACCUMULATED, CLIP = 2, 0.5
# Nothing stays gathered under stage 3, as in a large model.
NOTHING_KEPT = {"stage3_param_persistence_threshold": 0}


def uneven_llama(**options):
    """No count of rows divides by 2 or 4, but for the heads'."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 33, "intermediate_size": 67, "head_dim": 10, "vocab_size": 41}
    return models.llama(num_attention_heads=3, num_key_value_heads=1, **sizes | options)


def started():
    """Returns DeepSpeed, set to use the group that the test has made."""
    as_under_torchrun()
    import deepspeed
    from deepspeed.accelerator import get_accelerator

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be built first.
    get_accelerator().is_fp16_supported = lambda: True  # torch computes in it on any CPU.
    deepspeed.init_distributed("gloo")
    return deepspeed


def config(stage, top=(), **options):
    small = {"reduce_bucket_size": 10**5, "allgather_bucket_size": 10**5}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_clipping": CLIP,
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage} | small | NOTHING_KEPT | options,
    } | dict(top)


def adamw(model, kind=torch.optim.AdamW):
    """It has two groups. The default eps would turn the rounding of a zero gradient into a step."""
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": trained[::3], "weight_decay": 0.3}]
    groups.append({"params": [p for at, p in enumerate(trained) if at % 3]})
    return kind(groups, lr=1e-2, eps=1e-3, weight_decay=0.1)


def engine_of(model, stage, top=(), optimizer=None, **options):
    settings, deepspeed = config(stage, top, **options), started()
    optimizer = optimizer or adamw(model)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]


def tokens(rank, seed, count=3):
    generator = torch.Generator().manual_seed(100 * seed + rank)
    return torch.randint(3, 39, (count, 4), generator=generator)


def loss_on_tokens(model, rank, seed):
    return model(batch := tokens(rank, seed), labels=batch).loss


def old_tokens(rank):
    return tokens(rank, 999, 1)


def train(engine, steps, loss=loss_on_tokens):
    """`steps` is a count, or a range that goes on from an earlier one."""
    engine.train()
    for step in range(steps) if isinstance(steps, int) else steps:
        for part in range(ACCUMULATED):
            engine.backward(loss(engine, dist.get_rank(), ACCUMULATED * step + part))
            engine.step()


def messages_of_a_step(engine):
    """Takes a step, and returns what each call of the optimiser has sent."""
    inner, calls = engine.optimizer.optimizer, []
    step = inner.step

    def counted():
        with collectives() as sent:
            step()
        calls.append(sent)

    inner.step = counted
    train(engine, range(50, 51))
    return calls


def train_alone(model, optimizer, steps, loss=loss_on_tokens):
    world = dist.get_world_size()
    for step in range(steps):
        optimizer.zero_grad()
        for part, rank in ((p, r) for p in range(ACCUMULATED) for r in range(world)):
            (loss(model.train(), rank, ACCUMULATED * step + part) / ACCUMULATED / world).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()


def weights(model):
    """Returns all of a model's weights by name, in fp32."""
    with started().zero.GatheredParameters(list(model.parameters())):
        return {name: p.detach().float().clone() for name, p in model.named_parameters()}


def assert_same_weights(found, expected, start, within=1e-4):
    """The distance counts in the distance moved. What did not move must not have at all."""
    assert found.keys() == expected.keys()
    errors, moves = (
        torch.cat([(side[name] - expected[name]).flatten() for name in expected])
        for side in (found, start)
    )
    assert moves.norm() > 0.1
    assert errors.norm() <= within * moves.norm(), float(errors.norm() / moves.norm())
    for name, values in expected.items():
        assert torch.equal(found[name], start[name]) == torch.equal(values, start[name]), name


def as_in_one_process(model, make_engine, old=old_tokens, loss=loss_on_tokens, steps=5, **settings):
    """Records and trains under ZeRO and in one process, and returns the engine and its GPM."""
    single, world = copy.deepcopy(model), dist.get_world_size()
    settings = {"threshold": 1.0} | settings
    reference = GPM(single, process_group=alone(), **settings)
    reference.consolidate([old(rank) for rank in range(world)], progress=False)
    reference.attach(optimizer := adamw(single))
    start = weights(single)
    train_alone(single, optimizer, steps, loss)

    engine = make_engine(model)
    gpm = GPM(engine.module, **settings)
    gpm.consolidate([old(dist.get_rank())], progress=False)
    gpm.attach(engine.optimizer)
    train(engine, steps, loss)
    assert gpm.verify().keys() == reference.verify().keys()
    assert max(gpm.verify().values()) < 1e-5
    assert_same_weights(weights(engine.module), weights(single), start)
    return engine, gpm


def assert_keeps_outputs(model, kept, within=1e-4):
    assert relative(models.evaluate(model, old_tokens(dist.get_rank())) - kept, kept) < within
