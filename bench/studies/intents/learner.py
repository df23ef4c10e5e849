"""Plain fine-tuning of an encoder under a cosine head. The other methods change parts of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from studies.intents.data import Question, batches, intents_of, padded

COSINE_SCALE = 20.0


@dataclass(frozen=True)
class Recipe:
    method: str
    rate: float  # the encoder's
    head_rate: float = 1e-3
    knob: float = 0  # EWC's strength, LoRA's rank, questions replayed an intent, GPM's threshold


class Plain:
    keeps_text = False

    def __init__(self, encoder: Any, recipe: Recipe, epochs: int, batch: int) -> None:
        self.encoder, self.recipe, self.epochs, self.batch = encoder, recipe, epochs, batch
        self.heads: list[nn.Parameter] = []  # for each wave, one row an intent
        self.prepare()

    def prepare(self) -> None:
        """Set up what the method keeps."""

    def learn(self, wave: list[Question]) -> None:
        self.heads.append(nn.Parameter(self._intent_means(wave)))
        asked, heads = self.curriculum(wave)
        first_intent, offsets = int(intents_of(asked).min()), self.logit_offsets(asked)
        optimizers = [torch.optim.Adam(heads, self.recipe.head_rate), *self.encoder_optimizers()]
        for _ in range(self.epochs):
            for batch in batches(asked, self.batch):
                logits = cosine_logits(self.embed(batch), heads) + offsets
                cross_entropy(logits, intents_of(batch) - first_intent).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        self.remember(wave)

    def curriculum(self, wave: list[Question]) -> tuple[list[Question], list[nn.Parameter]]:
        """What to train on. The softmax leaves out intents without questions: it would only teach
        the model never to choose them."""
        return wave, self.heads[-1:]

    def logit_offsets(self, asked: list[Question]) -> Tensor:
        """Added in training only."""
        return torch.zeros(())

    def encoder_optimizers(self) -> list[torch.optim.Optimizer]:
        return [torch.optim.Adam(self.trainable(), self.recipe.rate, fused=True)]

    def remember(self, wave: list[Question]) -> None:
        """The last sight of a wave's questions."""

    def bytes_stored(self) -> int:
        """Beyond one encoder and the heads."""
        return 0

    def trainable(self) -> list[Tensor]:
        return [parameter for parameter in self.encoder.parameters() if parameter.requires_grad]

    def embed(self, batch: Sequence[Question]) -> Tensor:
        inputs = padded(batch)
        states = self.encoder(**inputs).last_hidden_state
        return normalize((states * inputs["attention_mask"][..., None]).sum(1))

    def logits(self, batch: Sequence[Question]) -> Tensor:
        """Over all intents seen so far."""
        return cosine_logits(self.embed(batch), self.heads)

    @torch.no_grad()
    def _intent_means(self, wave: list[Question]) -> Tensor:
        """A head that starts there does not wreck the encoder with its first gradients."""
        groups = list(batches(wave, self.batch))
        embeddings = torch.cat([self.embed(batch) for batch in groups])
        intents = torch.cat([intents_of(batch) for batch in groups])
        return normalize(torch.stack([embeddings[intents == i].mean(0) for i in intents.unique()]))


def cosine_logits(embeddings: Tensor, heads: Sequence[Tensor]) -> Tensor:
    return COSINE_SCALE * embeddings @ normalize(torch.cat(list(heads))).T
