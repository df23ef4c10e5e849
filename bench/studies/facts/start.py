"""What all runs on facts share. Each part is computed when the first of them needs it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import gpm_fast
from gpm_fast.integrations.transformers import generated_batches
from studies.facts import data
from studies.facts.model import Batch, Top, load_gpt2, lower_states, pack
from studies.head import Head, Reference
from studies.inputs import InputError, option
from studies.store import Result
from studies.texts import load


@dataclass(frozen=True)
class Sizes:
    model: str = option("distilbert/distilgpt2", "a GPT-2, by name or folder")
    blocks: int = option(1, "how many of the top blocks train")
    facts: int = option(24, "facts that are learnt at a time")
    batch: int = option(16, "sentences in a step")
    context: int = option(64, "tokens in a passage of general text")
    recorded: int = option(128, "passages that are recorded, or replayed")
    held_out: int = option(8, "passages for validation; the test has three times as many")


@dataclass(frozen=True)
class Setup(Sizes):
    data: str = ""


@dataclass(frozen=True)
class Memory:
    max_rank: int | None = 128
    threshold: float = 0.97
    normalize: bool = True
    generated: bool = False  # The model's own text is recorded in place of the general text.
    rebalance: bool = False
    weight: float = 1.0  # The first recording counts as this many waves.


class Questions(NamedTuple):
    states: list[Tensor]
    answers: Tensor


class Start:
    def __init__(self, folder: Path, sizes: Sizes) -> None:
        texts = load(folder, data.TEXTS)
        chosen = {name: getattr(sizes, name) for name in asdict(Sizes())}
        self.setup = Setup(**chosen, data=texts.digest)
        self._model, self._tokenizer = load_gpt2(sizes.model, sizes.blocks)
        # The head is most of a step's work, so training runs it in bf16 where the processor has
        # instructions for that. Without them bf16 is many times slower. Scores are in fp32.
        self.head = self.training_head = Head(self._model.lm_head.weight)
        if torch.cpu.get_capabilities().get("avx512_bf16"):
            self.training_head = Head(self._model.lm_head.weight, torch.bfloat16)
        if sizes.context > (positions := self._model.config.n_positions):
            raise InputError(f"--context is {sizes.context}; the model reads at most {positions}")
        self.width = int(self._model.config.n_embd)
        # A passage has one token more than is read, so that every position has a loss.
        self._passages = data.passages(
            texts, self._tokenizer, sizes.context + 1, sizes.recorded, sizes.held_out
        )
        self._answers = {
            answer: data.answer_token(self._tokenizer, answer)
            for relation in data.RELATIONS
            for answer in relation.answers.split()
        }
        self._prompts: dict[str, Tensor] = {}
        self._references: dict[str, Reference] = {}
        self._memories: dict[Memory, dict[str, Any]] = {}

    def top(self) -> Top:
        """Returns a fresh copy of the pretrained top blocks."""
        return Top(self._model, self.setup.blocks)

    def questions(self, sentences: Sequence[data.Sentence]) -> Questions:
        answers = torch.tensor([self._answers[sentence.answer] for sentence in sentences])
        return Questions(self._prompt_states([sentence.prompt for sentence in sentences]), answers)

    @torch.no_grad()
    def accuracy(self, top: nn.Module, questions: Questions) -> float:
        """Returns the percentage of questions whose answer is the likeliest of all tokens."""
        right = self.head.answers(top(*pack(questions.states))) == questions.answers
        return 100 * int(right.sum()) / len(right)

    def drift(self, top: nn.Module, use: str = "validation") -> Result:
        """Returns how far `top` is from the original on the passages of this use."""
        if use not in self._references:
            batches = _in_batches(self._passage_states(use))
            self._references[use] = Reference(self.top(), self.head, batches)
        following = torch.cat([passage[1:] for passage in self._passages[use]])
        return self._references[use].compare(top, following)

    def test(self, top: nn.Module) -> Result:
        """Returns the drift on the test passages, and on two kinds of text that nobody records."""
        return self.drift(top, "test") | {
            "kl_unrecorded": self.drift(top, "unrecorded")["kl"],
            "kl_countries": self._countries.compare(top)["kl"],
        }

    @cached_property
    def recorded(self) -> list[Tensor]:
        return self._passage_states("recorded")

    @cached_property
    def teacher(self) -> list[Tensor]:
        """The original model's mean embeddings on each recorded passage."""
        top = self.top().requires_grad_(False)
        outputs = torch.cat([top(*batch) for batch in _in_batches(self.recorded)])
        return list(self.training_head.mean_embeddings(outputs).split(self.setup.context))

    def protect(self, top: Top, memory: Memory) -> gpm_fast.GPM:
        """Returns a memory of general text. `top` is fresh, so one recording serves all runs."""
        gpm = gpm_fast.GPM(
            top,
            memory.threshold,
            memory.max_rank,
            normalize=memory.normalize,
            rebalance=memory.rebalance,
        )
        if memory not in self._memories:
            texts = self._generated if memory.generated else self.recorded
            record(gpm, top, texts, weight=memory.weight)
            self._memories[memory] = gpm.state_dict()
        gpm.load_state_dict(self._memories[memory])
        return gpm

    @cached_property
    def _generated(self) -> list[Tensor]:
        context = self.setup.context
        batches = generated_batches(
            self._model,
            self._tokenizer,
            tokens=self.setup.recorded * context,
            max_new_tokens=context,
            progress=False,
        )
        return self._lower(
            [
                tokens[kept.bool()]
                for batch in batches
                for tokens, kept in zip(batch["input_ids"], batch["attention_mask"], strict=True)
            ]
        )

    @cached_property
    def _countries(self) -> Reference:
        return Reference(self.top(), self.head, [pack(self._prompt_states(data.real_questions()))])

    def _passage_states(self, use: str) -> list[Tensor]:
        return self._lower([passage[:-1] for passage in self._passages[use]])

    def _prompt_states(self, prompts: Sequence[str]) -> list[Tensor]:
        new = [prompt for prompt in prompts if prompt not in self._prompts]
        tokens = [torch.tensor(self._tokenizer(prompt).input_ids) for prompt in new]
        self._prompts |= zip(new, self._lower(tokens), strict=True)
        return [self._prompts[prompt] for prompt in prompts]

    def _lower(self, sequences: Sequence[Tensor]) -> list[Tensor]:
        return lower_states(self._model, self.setup.blocks, sequences)


def record(gpm: gpm_fast.GPM, top: nn.Module, texts: Sequence[Tensor], **options: Any) -> None:
    """Records every token of the texts."""
    batches = _in_batches(texts)
    with gpm.record(**options):
        for batch in batches:
            top(*batch)


def _in_batches(passages: Sequence[Tensor]) -> list[Batch]:
    return [pack([], passages[start : start + 4]) for start in range(0, len(passages), 4)]
