"""GPT-2 in three parts, so that a step computes only what can change and is scored.

The lower blocks are frozen and run once for each sentence. The top blocks train, on sentences laid
end to end without padding. The output head is frozen too, and sees only the scored positions.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from studies.inputs import InputError
from studies.pretrained import load_pretrained

LAYERS = ["qkv", "out", "up", "down"]


class Batch(NamedTuple):
    states: Tensor  # tokens × width, as they enter the first trained block
    visible: Tensor  # tokens × tokens: who may attend to whom
    scored: Tensor  # the positions whose outputs are wanted


def pack(sentences: Sequence[Tensor], passages: Sequence[Tensor] = ()) -> Batch:
    """Returns a batch that scores each sentence's last token, and then all of each passage's."""
    lengths = torch.tensor([len(states) for states in (*sentences, *passages)])
    owner = torch.repeat_interleave(lengths)
    scored = owner >= len(sentences)
    scored[lengths.cumsum(0) - 1] = True
    visible = (owner[:, None] == owner).tril()
    return Batch(torch.cat([*sentences, *passages]), visible, scored.nonzero()[:, 0])


class Block(nn.Module):
    """This is a GPT-2 block with `nn.Linear` layers, since PEFT's OSF takes no `Conv1D`."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.heads, self.activation = block.attn.num_heads, block.mlp.act
        self.norm_1, self.norm_2 = copy.deepcopy((block.ln_1, block.ln_2))
        self.qkv, self.out = _linear(block.attn.c_attn), _linear(block.attn.c_proj)
        self.up, self.down = _linear(block.mlp.c_fc), _linear(block.mlp.c_proj)

    def forward(self, states: Tensor, visible: Tensor, rows: Tensor | slice) -> Tensor:
        parts = self.qkv(self.norm_1(states)).unflatten(1, (3, self.heads, -1))
        query, key, value = parts.permute(1, 2, 0, 3)
        mixed = scaled_dot_product_attention(query[:, rows], key, value, visible[rows])
        states = states[rows] + self.out(mixed.transpose(0, 1).flatten(1))
        result: Tensor = states + self.down(self.activation(self.up(self.norm_2(states))))
        return result


def _linear(conv: Any) -> nn.Linear:
    inputs, outputs = conv.weight.shape
    layer = nn.Linear(inputs, outputs, device="meta")
    layer.weight = nn.Parameter(conv.weight.t().contiguous())
    layer.bias = nn.Parameter(conv.bias.clone(), requires_grad=False)
    return layer


class Top(nn.Module):
    """These are the blocks that train. Only their matrices do, under every method."""

    def __init__(self, model: Any, blocks: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, model.transformer.h[-blocks:]))
        self.norm = copy.deepcopy(model.transformer.ln_f)

    def forward(self, states: Tensor, visible: Tensor, scored: Tensor) -> Tensor:
        for block in self.blocks[:-1]:
            states = block(states, visible, slice(None))
        result: Tensor = self.norm(self.blocks[-1](states, visible, scored))
        return result


def load_gpt2(name: str, blocks: int) -> tuple[Any, Any]:
    model, tokenizer = load_pretrained(AutoModelForCausalLM, name)
    if model.config.model_type != "gpt2":
        raise InputError(f"{name} is a {model.config.model_type}; this study needs a gpt2")
    if blocks > model.config.n_layer:
        raise InputError(f"--blocks is {blocks}, but {name} has {model.config.n_layer}")
    return model.eval().requires_grad_(False), tokenizer


@torch.no_grad()
def lower_states(model: Any, blocks: int, sequences: Sequence[Tensor]) -> list[Tensor]:
    """Returns each sequence of tokens as it enters the top `blocks` blocks."""
    body, states = model.transformer, []
    whole = body.h, body.ln_f
    body.h, body.ln_f = body.h[:-blocks], nn.Identity()
    try:
        for start in range(0, len(sequences), 32):
            some = list(sequences[start : start + 32])
            # Attention is causal, so padding on the right reaches no real token.
            padded = body(pad_sequence(some, batch_first=True), use_cache=False).last_hidden_state
            states += [row[: len(tokens)] for row, tokens in zip(padded, some, strict=True)]
    finally:
        body.h, body.ln_f = whole
    return states
