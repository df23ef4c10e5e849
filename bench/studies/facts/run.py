"""One method learns one set of facts, and is scored on the way."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import peft
import torch

import gpm_fast
from studies.facts import data
from studies.facts.model import LAYERS, pack
from studies.facts.start import Memory, Questions, Setup, Start
from studies.store import Result


@dataclass(frozen=True)
class Recipe:
    rate: float
    lora_rank: int | None = None
    osf_rank: int | None = None  # These many of each weight's weakest singular directions train.
    replay: float | None = None  # The distillation loss has this weight.
    memory: Memory | None = None
    rows: bool = False  # The optimiser is RowAdamW, which needs a memory.


@dataclass(frozen=True)
class Settings:
    setup: Setup
    recipe: Recipe
    seed: int
    goal: float  # A run ends when this percentage of the asked wordings is answered,
    least_steps: int  # but not before this step,
    most_steps: int  # and at the latest after this one.
    test: bool = False  # The run is scored at its end alone, on the test passages.


class Learner:
    def __init__(self, start: Start, recipe: Recipe, seed: int) -> None:
        self._start, self._recipe, self.top = start, recipe, start.top()
        self.gpm = start.protect(self.top, recipe.memory) if recipe.memory else None
        torch.manual_seed(seed)
        if adapter := _adapter(recipe, start.width):
            peft.inject_adapter_in_model(adapter, self.top)
        self._order = torch.Generator().manual_seed(seed)

    def steps(self, taught: Questions) -> Iterator[int]:
        """Trains with a new optimiser for as long as it is iterated, and yields the steps taken."""
        optimizer, taken = self._optimizer(), 0
        while True:
            shuffled = torch.randperm(len(taught.answers), generator=self._order)
            for rows in shuffled.split(self._start.setup.batch):
                self.backward(taught, rows.tolist(), taken)
                optimizer.step()
                optimizer.zero_grad()
                taken += 1
                yield taken

    def backward(self, taught: Questions, rows: list[int], step: int) -> None:
        """Takes the gradient of the answers' mean loss, plus replay's KL on one passage."""
        start, passages = self._start, []
        targets = start.training_head.embeddings[taught.answers[rows]].float()
        weights = [1 / len(rows)] * len(rows)
        if replay := self._recipe.replay:
            index = step % len(start.recorded)
            passages, targets = [start.recorded[index]], torch.cat([targets, start.teacher[index]])
            weights += [replay / start.setup.context] * start.setup.context
        outputs = self.top(*pack([taught.states[row] for row in rows], passages))
        errors = start.training_head.mean_embeddings(outputs) - targets
        outputs.backward(errors * torch.tensor(weights)[:, None])

    def _optimizer(self) -> torch.optim.Optimizer:
        """Returns one without weight decay, which would only add to the unprotected methods' KL."""
        trained = [parameter for parameter in self.top.parameters() if parameter.requires_grad]
        if self.gpm and self._recipe.rows:
            return gpm_fast.RowAdamW(trained, self.gpm, self._recipe.rate, weight_decay=0.0)
        optimizer = torch.optim.AdamW(trained, self._recipe.rate, weight_decay=0.0, fused=True)
        if self.gpm:
            self.gpm.attach(optimizer)
        return optimizer


def _adapter(recipe: Recipe, width: int) -> Any:
    if rank := recipe.lora_rank:
        return peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=LAYERS)
    if rank := recipe.osf_rank:
        return peft.OSFConfig(effective_rank=width - rank, target_modules=LAYERS)
    return None


def run(start: Start, settings: Settings) -> Result:
    """Returns the last point, and the curve of points that leads to it."""
    (wave,) = data.waves(settings.seed, 1, settings.setup.facts)
    taught, asked = start.questions(wave.taught), start.questions(wave.asked)
    learner, began = Learner(start, settings.recipe, settings.seed), time.process_time()
    curve: list[Result] = []
    # KL costs many steps' time, so the curve gets a point only when accuracy passes one of these.
    levels = [] if settings.test else [50.0, 80.0, settings.goal]
    check = min(8, settings.most_steps)
    for step in learner.steps(taught):
        if step < check:
            continue
        if learner.gpm:
            learner.gpm.verify()  # This applies the restore that RowAdamW has put off.
        accuracy = start.accuracy(learner.top, asked)
        reached = accuracy >= settings.goal
        done = step == settings.most_steps or (reached and step >= settings.least_steps)
        if done or (levels and accuracy >= min(levels)):
            levels = [level for level in levels if level > accuracy]
            drift = start.test(learner.top) if settings.test else start.drift(learner.top)
            curve.append({"steps": step, "asked": accuracy} | drift)
        if done:
            break
        later = math.ceil(step * (1.1 if accuracy >= 70 else 1.3))
        check = min(settings.least_steps if reached else later, settings.most_steps)
    result = curve[-1] | {"curve": curve, "cpu_seconds": time.process_time() - began}
    if learner.gpm:
        result["bytes_stored"] = learner.gpm.report().bytes_stored
    return result
