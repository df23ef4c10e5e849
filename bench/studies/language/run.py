"""One method learns the new text at one rate, and is scored at the end."""

import copy
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import peft
import torch
from torch import Tensor
from tqdm import tqdm

import gpm_fast
from studies import texts
from studies.head import Reference
from studies.inputs import option
from studies.language.model import Batch, Llama, Top
from studies.store import Result

RECORDED, TESTED = "wikitext_record", "wikitext_test"


@dataclass(frozen=True)
class Sizes:
    model: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "a Llama, by name or folder")
    text: str = option("gsm8k_test", "the new text's file, without .txt")
    blocks: int = option(6, "how many of the top blocks train")
    context: int = option(128, "tokens in a sequence")
    batch: int = option(4, "sequences in a step")
    steps: int = option(60, "over which the rate falls linearly to zero")
    recorded: int = option(64, "sequences of general text")
    held_out: int = option(32, "sequences of each text for validation; the test has twice as many")
    max_rank: int = option(128, "the memory's size")
    lora_rank: int = option(16, "the adapters' size")


@dataclass(frozen=True)
class Setup(Sizes):
    data: str = ""


@dataclass(frozen=True)
class Recipe:
    rate: float
    lora: bool = False
    memory: bool = False
    rows: bool = False  # The optimiser is RowAdamW.


@dataclass(frozen=True)
class Settings:
    setup: Setup
    recipe: Recipe
    seed: int  # It chooses the sequences that are taught, their order, and the adapters' start.
    split: str  # The run is scored on "validation" or on "test".


class Start:
    """All runs share these parts. The costly ones are computed when a run first needs them."""

    def __init__(self, folder: Path, sizes: Sizes) -> None:
        self._texts = texts.load(folder, [sizes.text, RECORDED, TESTED])
        chosen = {name: getattr(sizes, name) for name in asdict(Sizes())}
        self.setup = Setup(**chosen, data=self._texts.digest)
        self.llama = Llama(sizes.model, sizes.blocks)
        new_validation, new_test, _ = self._draw_new(0)
        self._recorded, validation = self._draw(RECORDED, 0, sizes.recorded, sizes.held_out)
        (test,) = self._draw(TESTED, 0, 2 * sizes.held_out)
        self._held_out = {"validation": (new_validation, validation), "test": (new_test, test)}
        self.taught, self._references = cache(self._taught), cache(self._make_references)

    @cached_property
    def memory(self) -> dict[str, Any]:
        """Every run begins with the same weights, so one recording serves them all."""
        gpm = gpm_fast.GPM(top := copy.deepcopy(self.llama.top), max_rank=self.setup.max_rank)
        gpm.consolidate(self._batches(self._recorded), forward=lambda b: top(b[0]), progress=False)
        return gpm.state_dict()

    def scores(self, top: Top, split: str) -> Result:
        """Returns the fall in loss on the new text, and the drift on general text."""
        new, general = (ours.compare(top, following) for ours, following in self._references(split))
        return {"learnt": -new["loss_rise"]} | general

    def _taught(self, seed: int) -> list[Batch]:
        return self._batches(self._draw_new(seed)[-1])

    def _make_references(self, split: str) -> list[tuple[Reference, Tensor]]:
        made = []
        for sequences in self._held_out[split]:
            states = [batch[:1] for batch in self._batches(sequences)]
            reference = Reference(self.llama.top, self.llama.head, states)
            made.append((reference, sequences[:, 1:].flatten()))
        return made

    def _batches(self, sequences: Tensor) -> list[Batch]:
        return self.llama.batches(sequences, self.setup.batch)

    def _draw_new(self, seed: int) -> list[Tensor]:
        held_out, taught = self.setup.held_out, self.setup.steps * self.setup.batch
        return self._draw(self.setup.text, seed, held_out, 2 * held_out, taught)

    def _draw(self, name: str, seed: int, *counts: int) -> list[Tensor]:
        torch.manual_seed(seed)
        return texts.draw(self._texts, name, self.llama.tokenizer, counts, self.setup.context + 1)


def run(start: Start, settings: Settings) -> Result:
    top, recipe, rank = copy.deepcopy(start.llama.top), settings.recipe, settings.setup.lora_rank
    gpm = gpm_fast.GPM(top)
    if recipe.memory:
        gpm.load_state_dict(start.memory)
    if recipe.lora:
        torch.manual_seed(settings.seed)
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        peft.inject_adapter_in_model(config, top)
    trained = [parameter for parameter in top.parameters() if parameter.requires_grad]
    optimizer: torch.optim.Optimizer
    if recipe.rows:
        optimizer = gpm_fast.RowAdamW(trained, gpm, recipe.rate)
    else:
        optimizer = torch.optim.AdamW(trained, recipe.rate, fused=True)
        if recipe.memory:
            gpm.attach(optimizer)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, settings.setup.steps)
    for batch in tqdm(start.taught(settings.seed), unit="step", leave=False):
        start.llama.backward(top, batch)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    # Verifying also applies the weight decay and the restore that RowAdamW has gathered up.
    kept = {"drift": max(gpm.verify().values())} if recipe.memory else {}
    return start.scores(top, settings.split) | kept
