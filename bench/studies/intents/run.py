"""One method's pass through the waves, scored with both kinds of head."""

import copy
import random
import time
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from studies.intents.data import Corpus, Question, batches, intents_of, questions
from studies.intents.learner import Plain, Recipe
from studies.intents.methods import METHODS
from studies.store import Result
from studies.tables import forgetting_scores

MODES = ("head for each wave", "growing head")


@dataclass(frozen=True)
class Settings:
    data: str
    model: str
    waves: int
    intents: int
    examples: int
    validation: int
    epochs: int
    batch: int
    recipe: Recipe
    seed: int
    split: str


def run(corpus: Corpus, encoder: Any, tokenizer: Any, settings: Settings) -> Result:
    torch.manual_seed(settings.seed)
    sampler, recipe = random.Random(settings.seed), settings.recipe
    learner = METHODS[recipe.method](
        copy.deepcopy(encoder), recipe, settings.epochs, settings.batch
    )
    held_out, learnt, seconds = [], [], 0.0
    for index, wave in enumerate(tqdm(corpus.waves, recipe.method, unit="wave", leave=False)):
        first = index * settings.intents
        drawn = [sampler.sample(i.train, min(settings.examples, len(i.train))) for i in wave]
        asked, start = questions(tokenizer, drawn, first), time.process_time()
        learner.learn(asked)
        seconds += time.process_time() - start
        held_out.append(questions(tokenizer, [getattr(i, settings.split) for i in wave], first))
        learnt.append(accuracies(learner, held_out[-1]))
    final = [accuracies(learner, asked) for asked in held_out[:-1]] + learnt[-1:]
    result: Result = {"bytes_stored": learner.bytes_stored(), "cpu_seconds": seconds}
    for mode in MODES:
        then, now = ([scores[mode] for scores in waves] for waves in (learnt, final))
        result[mode] = forgetting_scores(then, now) | {"learnt": then, "final": now}
    return result


@torch.no_grad()
@torch.random.fork_rng(devices=[])  # so that the split does not change the training
def accuracies(learner: Plain, wave: list[Question]) -> dict[str, float]:
    groups = list(batches(wave, 32))
    logits = torch.cat([learner.logits(batch) for batch in groups])
    intents = torch.cat([intents_of(batch) for batch in groups])
    own = intents.unique()
    answers = own[logits[:, own].argmax(1)], logits.argmax(1)
    right = [100 * int((answer == intents).sum()) / len(wave) for answer in answers]
    return dict(zip(MODES, right, strict=True))
