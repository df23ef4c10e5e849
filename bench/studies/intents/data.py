"""Banking77's questions, in waves of intents."""

import csv
import random
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from studies.inputs import InputError, digest, reading

LONGEST = 64  # tokens; it cuts under 1% of the questions


class Question(NamedTuple):
    text: str
    tokens: tuple[int, ...]
    intent: int  # counted over all waves


class Intent(NamedTuple):
    train: list[str]
    validation: list[str]
    test: list[str]


class Corpus(NamedTuple):
    waves: list[list[Intent]]
    digest: str


def load(folder: Path, waves: int, intents: int, validation: int) -> Corpus:
    """The same waves and held-out questions for every seed."""
    paths = [folder / "train.csv", folder / "test.csv"]
    known, test = map(_texts_by_intent, paths)
    if len(names := sorted(known.keys() & test.keys())) < waves * intents:
        raise InputError(f"{folder} has {len(names)} intents, too few for {waves} × {intents}")
    shuffler, chosen = random.Random(0), []
    tested = {text for texts in test.values() for text in texts}
    for name in shuffler.sample(names, waves * intents):
        texts = [text for text in known[name] if text not in tested]
        if len(texts) <= validation:
            raise InputError(
                f"{paths[0]} has {len(texts)} questions on {name}, which leaves none to train "
                f"beside {validation} to validate"
            )
        shuffler.shuffle(texts)
        chosen.append(Intent(texts[validation:], texts[:validation], test[name]))
    return Corpus([chosen[wave * intents :][:intents] for wave in range(waves)], digest(paths))


def questions(tokenizer: Any, texts: Sequence[list[str]], first_intent: int) -> list[Question]:
    return [
        Question(text, tuple(tokenizer(text, truncation=True, max_length=LONGEST).input_ids), index)
        for index, of_intent in enumerate(texts, first_intent)
        for text in of_intent
    ]


def batches(asked: Sequence[Question], size: int) -> Iterator[list[Question]]:
    """In random order, each of similar lengths, so that little time goes to padding."""
    lengths = torch.tensor([len(question.tokens) for question in asked])
    groups = (lengths + 3 * torch.rand(len(asked))).argsort().split(size)
    for group in torch.randperm(len(groups)).tolist():
        yield [asked[index] for index in groups[group].tolist()]


def padded(batch: Sequence[Question]) -> dict[str, Tensor]:
    tokens = pad_sequence([torch.tensor(q.tokens) for q in batch], True, padding_value=-1)
    return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long()}


def intents_of(batch: Sequence[Question]) -> Tensor:
    return torch.tensor([question.intent for question in batch])


def _texts_by_intent(path: Path) -> dict[str, list[str]]:
    texts = defaultdict(list)
    with reading(path), path.open(encoding="utf-8-sig", newline="") as file:
        for number, row in enumerate(csv.DictReader(file), 1):
            if not (row.get("text") and row.get("category")):
                raise ValueError(f"row {number} lacks a value in the column text or category")
            texts[row["category"]].append(row["text"])
    return texts
