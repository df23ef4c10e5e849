"""The four texts, as sequences of tokens."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from studies.inputs import InputError, digest, reading

OLD, NEW = ("us_inaugural", "python_reference"), ("tinyshakespeare", "gsm8k_test")


class Texts(NamedTuple):
    by_name: dict[str, str]
    digest: str


def load(folder: Path) -> Texts:
    paths, texts = [folder / f"{name}.txt" for name in OLD + NEW], {}
    for path in paths:
        with reading(path):
            texts[path.stem] = path.read_text(encoding="utf-8-sig")
    return Texts(texts, digest(paths))


def draw(texts: Texts, name: str, tokenizer: Any, count: int, context: int) -> Tensor:
    """Sequences that do not overlap, from all over the text, by torch's global generator."""
    tokens = torch.tensor(tokenizer(texts.by_name[name], verbose=False).input_ids)
    if len(tokens) < count * context:
        raise InputError(f"{name}.txt has {len(tokens):,} tokens; {count * context:,} are needed")
    sequences = tokens.unfold(0, context, context)
    return sequences[torch.randperm(len(sequences))[:count]]
