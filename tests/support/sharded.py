"""Models, steps and checks for the tests on several processes."""

import torch
import torch.distributed as dist
import transformers as hf

from support import models, relative
from support.ranks import collectives


def build(name):
    """The sizes make FSDP's shards uneven on four ranks."""
    torch.manual_seed(0)
    if name == "llama":
        return models.llama(intermediate_size=68, num_attention_heads=4, vocab_size=41)
    drops = {f"{place}_pdrop": 0 for place in ("embd", "attn", "resid")}
    tokens = {"vocab_size": 41, "bos_token_id": 1, "eos_token_id": 2}
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(n_positions=16, n_embd=42, n_layer=2, n_head=2, **drops, **tokens)
    )


def adamw(model, rate=1e-2):
    """The default eps would turn the rounding of a zero gradient into a full step."""
    return torch.optim.AdamW(model.parameters(), rate, eps=1e-3, weight_decay=0.1, foreach=False)


def step(model, optimizer, tokens):
    optimizer.zero_grad()
    model.train()(tokens, labels=tokens).loss.backward()
    with collectives() as sent:
        optimizer.step()
    return sent


def own_tokens(place, count, seed):
    return torch.randint(
        3, 40, (count, 4), generator=torch.Generator().manual_seed(seed + place[0])
    )


@torch.no_grad()
def loss(model, tokens):
    return model(tokens, labels=tokens).loss.item()


def assert_promise(model, place, one_step=step, gpm=None):
    old, new = own_tokens(place, 1, 10), own_tokens(place, 4, 20)
    gpm = gpm or models.recorded(model, old)
    optimizer, kept, first_loss = adamw(model), models.evaluate(model, old), loss(model, new)
    gpm.attach(optimizer)
    for _ in range(8):
        one_step(model, optimizer, new)
    assert relative(models.evaluate(model, old) - kept, kept) < 1e-4
    assert loss(model, new) < first_loss - 0.1
    return gpm, optimizer


def alone():
    return dist.new_subgroups(1)[0]


def assert_same_spans(bases, expected):
    assert bases.keys() == expected.keys()
    for one, other in zip(bases.values(), expected.values(), strict=True):
        assert one.shape == other.shape
        assert (one @ one.T - other @ other.T).abs().max() < 1e-3
