"""A Llama in three parts: frozen lower blocks, top blocks that train, and a frozen head."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from studies.head import Head
from studies.inputs import InputError
from studies.pretrained import load_pretrained


class Batch(NamedTuple):
    states: Tensor  # sequences × tokens × width, as they enter the first trained block
    following: Tensor  # the token after each, in one row


class Top(nn.Module):
    """These are the blocks that train. Only their matrices do, under every method."""

    def __init__(self, body: Any, blocks: int) -> None:
        super().__init__()
        self.body = copy.deepcopy(body)
        self.body.embed_tokens, self.body.layers = None, self.body.layers[-blocks:]
        for parameter in self.parameters():
            parameter.requires_grad_(parameter.ndim == 2)

    def forward(self, states: Tensor) -> Tensor:
        outputs: Tensor = self.body(inputs_embeds=states, use_cache=False).last_hidden_state
        return outputs.flatten(0, 1)


class Llama:
    def __init__(self, name: str, blocks: int) -> None:
        model, self.tokenizer = load_pretrained(AutoModelForCausalLM, name)
        if model.config.model_type != "llama":
            raise InputError(f"{name} is a {model.config.model_type}; this study needs a llama")
        if blocks > (depth := len(model.model.layers)):
            raise InputError(f"--blocks is {blocks}, but {name} has {depth}")
        self._lower = lower = model.requires_grad_(False).model
        self.top, self.head = Top(lower, blocks), Head(model.lm_head.weight)
        lower.layers, lower.norm = lower.layers[:-blocks], nn.Identity()

    def batches(self, sequences: Tensor, size: int) -> list[Batch]:
        """Returns batches that have passed the lower blocks. A last token is only predicted."""
        return [
            Batch(self._lower(s[:, :-1], use_cache=False).last_hidden_state, s[:, 1:].flatten())
            for s in sequences.split(size)
        ]

    def backward(self, top: Top, batch: Batch) -> None:
        """Takes the gradient of the mean loss."""
        outputs = top(batch.states)
        errors = self.head.mean_embeddings(outputs) - self.head.embeddings[batch.following]
        torch.autograd.backward(outputs, errors / len(errors))
