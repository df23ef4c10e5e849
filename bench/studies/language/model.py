"""A Llama whose lower blocks stay frozen, so that their outputs are computed only once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from studies.inputs import InputError
from studies.pretrained import load_pretrained

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Sequences(NamedTuple):
    tokens: Tensor
    states: Tensor  # as they enter the first trained block

    def part(self, index: slice) -> "Sequences":
        return Sequences(self.tokens[index], self.states[index])


def load_llama(name: str) -> tuple[Any, Any]:
    """Only the blocks' matrices train, under every method."""
    model, tokenizer = load_pretrained(AutoModelForCausalLM, name)
    if model.config.model_type != "llama":
        raise InputError(f"{name} is a {model.config.model_type}; this study needs a llama")
    model.config.use_cache = False
    model.requires_grad_(False)
    for parameter in model.model.layers.parameters():
        parameter.requires_grad_(parameter.ndim == 2)
    return model, tokenizer


@torch.no_grad()
def cut_off_lower_blocks(model: Any, kept: int, tokens: Sequence[Tensor]) -> list[Sequences]:
    """Run the tokens through all but the top `kept` blocks, and leave `model` with only those."""
    body = model.model
    blocks, norm = body.layers, body.norm
    body.layers, body.norm = blocks[:-kept], nn.Identity()
    states = [torch.cat([body(b).last_hidden_state for b in text.split(4)]) for text in tokens]
    body.layers, body.norm = blocks[-kept:], norm
    return list(map(Sequences, tokens, states))


def loss(model: Any, batch: Sequences) -> Tensor:
    mean: Tensor = model(inputs_embeds=batch.states, labels=batch.tokens).loss
    return mean


def mixed_batches(texts: Sequence[Sequences]) -> list[Sequences]:
    """Each has one sequence of every text."""
    tokens, states = (torch.stack(parts, 1) for parts in zip(*texts, strict=True))
    return list(map(Sequences, tokens, states))
