"""Every run starts from one model that has learnt the old texts, and learns the new ones."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import peft
import torch
from tqdm import tqdm

import gpm_fast
from studies.language.data import NEW, OLD, Texts, draw
from studies.language.model import Sequences, cut_off_lower_blocks, loss, mixed_batches
from studies.store import Result

FIRST_RATE, LORA_RANK = 3e-4, 16


@dataclass(frozen=True)
class Setup:
    data: str
    model: str
    seed: int
    blocks: int
    context: int
    steps: int
    recorded: int
    held_out: int


@dataclass(frozen=True)
class Memory:
    threshold: float
    max_rank: int | None = None
    normalize: bool = True


@dataclass(frozen=True)
class Recipe:
    method: str  # AdamW, LoRA, projection alone or GPM
    memory: Memory | None = None


@dataclass(frozen=True)
class Settings:
    setup: Setup
    recipe: Recipe
    rate: float


class Start:
    """What all runs share. It is computed when the first of them needs it."""

    def __init__(self, texts: Texts, model: Any, tokenizer: Any, setup: Setup) -> None:
        torch.manual_seed(setup.seed)
        self._model, self._setup = model, setup
        used = dict.fromkeys(OLD, max(setup.steps, setup.recorded)) | dict.fromkeys(
            NEW, setup.steps
        )
        self._tokens = {
            name: draw(texts, name, tokenizer, 2 * setup.held_out + count, setup.context)
            for name, count in used.items()
        }
        self._memories: dict[Memory, dict[str, Any]] = {}

    @cached_property
    def splits(self) -> dict[str, dict[str, Sequences]]:
        cut = cut_off_lower_blocks(self._model, self._setup.blocks, list(self._tokens.values()))
        size = self._setup.held_out
        parts = dict(
            test=slice(size), validation=slice(size, 2 * size), train=slice(2 * size, None)
        )
        return {
            split: {name: text.part(part) for name, text in zip(self._tokens, cut, strict=True)}
            for split, part in parts.items()
        }

    @cached_property
    def model(self) -> Any:
        batches = self.batches(OLD)
        train(self._model, adamw(self._model, FIRST_RATE), batches)
        return self._model

    @cached_property
    def losses_before(self) -> dict[str, dict[str, float]]:
        return self.losses(self.model)

    def batches(self, names: tuple[str, ...]) -> list[Sequences]:
        texts = [self.splits["train"][name].part(slice(self._setup.steps)) for name in names]
        return mixed_batches(texts)

    @torch.no_grad()
    def losses(self, model: Any) -> dict[str, dict[str, float]]:
        def mean(text: Sequences) -> float:
            return fmean(float(loss(model, batch)) for batch in mixed_batches([text]))

        return {
            split: {name: mean(text) for name, text in self.splits[split].items()}
            for split in ("validation", "test")
        }

    def protect(self, model: Any, memory: Memory) -> gpm_fast.GPM:
        """`model` is a fresh copy of `self.model`, so one recording serves every rate."""
        body = model.model
        gpm = gpm_fast.GPM(
            body, memory.threshold, memory.max_rank, normalize=memory.normalize, rebalance=False
        )
        if memory in self._memories:
            gpm.load_state_dict(self._memories[memory])
            return gpm
        states = torch.cat([self.splits["train"][n].states[: self._setup.recorded] for n in OLD])
        gpm.consolidate(({"inputs_embeds": batch} for batch in states.split(4)), progress=False)
        self._memories[memory] = gpm.state_dict()
        return gpm


def adamw(model: Any, rate: float) -> torch.optim.AdamW:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], rate, fused=True)


def train(
    model: Any,
    optimizer: torch.optim.Optimizer,
    batches: list[Sequences],
    before_step: Callable[[], None] = lambda: None,
) -> None:
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, len(batches))
    for batch in tqdm(batches, unit="step", leave=False):
        loss(model, batch).backward()
        before_step()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _project_alone(gpm: gpm_fast.GPM) -> None:
    gpm.reanchor()  # Otherwise the projection would first restore after the last step.
    gpm.project_gradients()


def run(start: Start, settings: Settings) -> Result:
    model, recipe, result = copy.deepcopy(start.model), settings.recipe, Result()
    torch.manual_seed(settings.setup.seed)
    if recipe.method == "LoRA":
        config = peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
        peft.inject_adapter_in_model(config, model.model)
    optimizer, batches = adamw(model, settings.rate), start.batches(NEW)
    if recipe.memory is None:
        train(model, optimizer, batches)
    else:
        gpm = start.protect(model, recipe.memory)
        if recipe.method == "GPM":
            gpm.attach(optimizer)
            train(model, optimizer, batches)
        else:
            train(model, optimizer, batches, partial(_project_alone, gpm))
        report = gpm.report()
        result["used"] = fmean(1 - layer.free for layer in report.layers)
        result["bytes_stored"] = report.bytes_stored
    for split, after in start.losses(model).items():
        before = start.losses_before[split]
        result[split] = {
            "learning": fmean(before[name] - after[name] for name in NEW),
            "forgetting": fmean(after[name] - before[name] for name in OLD),
            "before": before,
            "after": after,
        }
    return result
