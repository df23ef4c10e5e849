"""The ways not to forget."""

from collections.abc import Sequence
from itertools import groupby, islice

import peft
import torch
from torch import Tensor, nn

import gpm_fast
from studies.intents.data import Question, batches, intents_of, padded
from studies.intents.learner import Plain, cosine_logits

FISHER_SAMPLES = 64


class Frozen(Plain):
    """Only the heads learn."""

    def prepare(self) -> None:
        self.encoder.requires_grad_(False)
        self._embeddings: dict[Question, Tensor] = {}

    def encoder_optimizers(self) -> list[torch.optim.Optimizer]:
        return []

    def embed(self, batch: Sequence[Question]) -> Tensor:
        if new := [question for question in batch if question not in self._embeddings]:
            self._embeddings.update(zip(new, super().embed(new), strict=True))
        return torch.stack([self._embeddings[question] for question in batch])

    def remember(self, wave: list[Question]) -> None:
        self._embeddings.clear()


class EWC(Plain):
    """Online EWC: a sum of diagonal Fisher matrices, and a pull toward the last weights."""

    def prepare(self) -> None:
        self._fisher = [torch.zeros_like(parameter) for parameter in self.trainable()]
        self._anchors: list[Tensor] = []

    def encoder_optimizers(self) -> list[torch.optim.Optimizer]:
        (optimizer,) = super().encoder_optimizers()
        if self._anchors:
            optimizer.register_step_pre_hook(self._add_penalty_gradient)
        return [optimizer]

    @torch.no_grad()
    def _add_penalty_gradient(self, *_: object) -> None:
        for weight, fisher, anchor in zip(
            self.trainable(), self._fisher, self._anchors, strict=True
        ):
            assert weight.grad is not None
            weight.grad.addcmul_(fisher, weight - anchor, value=self.recipe.knob)

    def remember(self, wave: list[Question]) -> None:
        weights, drawn = self.trainable(), list(islice(batches(wave, 1), FISHER_SAMPLES))
        for batch in drawn:
            chances = cosine_logits(self.embed(batch), self.heads[-1:])[0].log_softmax(0)
            # Its square has the expectation of one sampled label's, and is not zero for the many
            # questions of which the model is nearly sure.
            signs = torch.randint_like(chances, 2) * 2 - 1
            mixed = (signs * (chances.detach() / 2).exp()) @ chances
            for fisher, grad in zip(self._fisher, torch.autograd.grad(mixed, weights), strict=True):
                fisher.addcmul_(grad, grad, value=1 / len(drawn))
        self._anchors = [weight.detach().clone() for weight in weights]

    def bytes_stored(self) -> int:
        return sum(tensor.nbytes for tensor in self._fisher + self._anchors)


class LoRA(Plain):
    """An adapter for each wave. Without the wave, each adapter scores its own intents."""

    def learn(self, wave: list[Question]) -> None:
        name, rank = f"wave{len(self.heads)}", int(self.recipe.knob)
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        if self.heads:
            self.encoder.add_adapter(name, config)
        else:
            self.encoder = peft.get_peft_model(self.encoder, config, name)
        self.encoder.set_adapter(name)
        super().learn(wave)

    def logits(self, batch: Sequence[Question]) -> Tensor:
        parts = []
        for index, head in enumerate(self.heads):
            self.encoder.set_adapter(f"wave{index}")
            parts.append(cosine_logits(self.embed(batch), [head]))
        return torch.cat(parts, 1)

    def bytes_stored(self) -> int:
        return sum(p.nbytes for name, p in self.encoder.named_parameters() if "lora_" in name)


class Replay(Plain):
    """A few questions of each old intent join every epoch."""

    keeps_text = True

    def prepare(self) -> None:
        self._buffer: list[Question] = []

    def curriculum(self, wave: list[Question]) -> tuple[list[Question], list[nn.Parameter]]:
        return self._buffer + wave, self.heads

    def logit_offsets(self, asked: list[Question]) -> Tensor:
        """Old intents are rare in training only, so the model is not left to learn that."""
        return intents_of(asked).bincount().log()

    def remember(self, wave: list[Question]) -> None:
        for _, of_intent in groupby(wave, key=lambda question: question.intent):
            self._buffer += islice(of_intent, int(self.recipe.knob))

    def bytes_stored(self) -> int:
        return sum(len(question.text.encode()) + 1 for question in self._buffer)


class GPM(Plain):
    def prepare(self) -> None:
        self._gpm = gpm_fast.GPM(self.encoder, threshold=self.recipe.knob, normalize=True)

    def encoder_optimizers(self) -> list[torch.optim.Optimizer]:
        (optimizer,) = super().encoder_optimizers()
        self._gpm.attach(optimizer)
        return [optimizer]

    def remember(self, wave: list[Question]) -> None:
        self._gpm.consolidate(map(padded, batches(wave, self.batch)), progress=False)

    def bytes_stored(self) -> int:
        return self._gpm.report().bytes_stored


METHODS = {method.__name__: method for method in (Plain, EWC, LoRA, Replay, Frozen, GPM)}
