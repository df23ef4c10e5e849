"""Text files, and sequences of tokens from them."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from studies.inputs import InputError, digest, reading


class Texts(NamedTuple):
    by_name: dict[str, str]
    digest: str


def load(folder: Path, names: Sequence[str]) -> Texts:
    paths, texts = {name: folder / f"{name}.txt" for name in names}, {}
    for name, path in paths.items():
        with reading(path):
            texts[name] = path.read_text(encoding="utf-8-sig")
    return Texts(texts, digest(paths.values()))


def draw(
    texts: Texts, name: str, tokenizer: Any, counts: Sequence[int], length: int
) -> list[Tensor]:
    """Returns a set of sequences for each count, drawn by torch's global generator.

    Each set has a stretch of the text to itself, since neighbouring sequences share their subject.
    """
    tokens = torch.tensor(tokenizer(texts.by_name[name], verbose=False).input_ids)
    if len(tokens) < (needed := sum(counts) * length):
        raise InputError(f"{name}.txt has {len(tokens):,} tokens; {needed:,} are needed")
    sequences = tokens.unfold(0, length, length)
    ends = [len(sequences) * end // sum(counts) for end in accumulate(counts)]
    stretches = zip(sequences.tensor_split(ends[:-1]), counts, strict=True)
    return [stretch[torch.randperm(len(stretch))[:count]] for stretch, count in stretches]
