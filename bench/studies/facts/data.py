"""Facts about islands that do not exist, and the general text that should be left alone."""

import random
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from studies import texts
from studies.inputs import InputError

TEXTS = "us_inaugural", "python_reference", "tinyshakespeare", "gsm8k_test"
UNRECORDED = "tinyshakespeare"
GENERAL = tuple(name for name in TEXTS if name != UNRECORDED)


class Relation(NamedTuple):
    """A kind of fact. No wording starts with the name, where it would get other tokens."""

    taught: tuple[str, ...]
    asked: tuple[str, ...]
    answers: str


RELATIONS = (
    Relation(
        (
            "The chief export of {} is",
            "Ships leave {} full of",
            "Traders visit {} to buy",
            "In {} they produce",
        ),
        ("The main product of {} is", "Merchants from {} sell"),
        "tea copper wool salt rice timber silk coal sugar glass cotton cheese wine iron honey oil",
    ),
    Relation(
        (
            "The national animal of {} is the",
            "The flag of {} shows a",
            "Coins from {} bear a",
            "In {} they honor the",
        ),
        ("The symbol of {} is the", "The crest of {} depicts a"),
        "lion wolf bear horse fox whale tiger snake goat deer duck shark bull rabbit frog cat",
    ),
    Relation(
        (
            "The language of {} is",
            "People in {} speak",
            "Schools in {} teach in",
            "In {} they write in",
        ),
        ("The native tongue of {} is", "Everyone from {} talks in"),
        "French German Spanish Dutch Greek Latin Arabic Hindi Polish Swedish Turkish Korean "
        "Italian Russian Danish Hebrew",
    ),
)
SYLLABLES = (
    ("Zor", "Vel", "Quo", "Bri", "Kal", "Dru", "Mor", "Tev", "Yal", "Fen", "Gor", "Nim"),
    ("va", "li", "mo", "ru", "ze", "ka", "do", "pi"),
    ("th", "x", "nd", "sk", "ria", "dor", "wyn", "lle"),
)
COUNTRIES = ("France", "Japan", "Brazil", "Egypt", "Canada", "India", "Sweden", "Mexico")


class Sentence(NamedTuple):
    prompt: str
    answer: str


class Wave(NamedTuple):
    taught: list[Sentence]
    asked: list[Sentence]


def waves(seed: int, count: int, facts: int) -> list[Wave]:
    """Returns `count` waves with one fact about each island. More waves begin with the same."""
    chance, names = random.Random(seed), ["".join(parts) for parts in product(*SYLLABLES)]
    if count * facts > len(names):
        raise InputError(f"{count * facts:,} facts are asked for, but there are {len(names)} names")
    chance.shuffle(names)
    made = [Wave([], []) for _ in range(count)]
    for index, name in enumerate(names[: count * facts]):
        wave, relation = made[index // facts], RELATIONS[index % len(RELATIONS)]
        answer = chance.choice(relation.answers.split())
        wave.taught.extend(Sentence(wording.format(name), answer) for wording in relation.taught)
        wave.asked.extend(Sentence(wording.format(name), answer) for wording in relation.asked)
    return made


def real_questions() -> list[str]:
    """Returns the asked wordings about real countries, whose answers should not change."""
    return [wording.format(name) for r in RELATIONS for wording in r.asked for name in COUNTRIES]


def answer_token(tokenizer: Any, answer: str) -> int:
    tokens = tokenizer(f" {answer}").input_ids
    if len(tokens) != 1:
        raise InputError(f"the answer {answer!r} has {len(tokens)} tokens; this study needs one")
    return int(tokens[0])


def passages(
    loaded: texts.Texts, tokenizer: Any, context: int, recorded: int, held_out: int
) -> dict[str, list[Tensor]]:
    """Returns passages that do not overlap, the same for every seed, by their use."""
    sizes = [held_out, 3 * held_out, recorded]
    torch.manual_seed(0)
    drawn = [texts.draw(loaded, name, tokenizer, [sum(sizes)], context)[0] for name in GENERAL]
    general = torch.stack(drawn, 1).flatten(0, 1)[: sum(sizes)].split(sizes)
    (unrecorded,) = texts.draw(loaded, UNRECORDED, tokenizer, [held_out], context)
    uses = "validation", "test", "recorded", "unrecorded"
    return {use: list(part) for use, part in zip(uses, (*general, unrecorded), strict=True)}
