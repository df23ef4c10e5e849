"""The share of an AdamW step, on all of a model's blocks, that projection and restore take."""

from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

import gpm_fast
from studies.clock import Clock
from studies.inputs import option, share
from studies.language import data
from studies.language.model import DEFAULT_MODEL, load_llama
from studies.language.run import adamw
from studies.store import Result, Store
from studies.tables import print_table


@dataclass(frozen=True)
class Options:
    model: str = option(DEFAULT_MODEL, "a Llama, by name or folder")
    seed: int = option(0, "chooses the sequences", int)
    context: int = option(128, "tokens in a sequence")
    batch: int = option(2, "sequences in a step")
    recorded: int = option(16, "sequences of each old text")
    threshold: float = option(0.95, "of the recording", share)
    max_ranks: tuple[int, ...] = option((128, 32), "caps to time, besides none")
    rounds: int = option(5, "steps timed at each cap")


def main(folder: Path, options: Options, store: Store) -> None:
    texts = data.load(folder)
    model, tokenizer = load_llama(options.model)
    store.create()
    torch.manual_seed(options.seed)
    old = [data.draw(texts, n, tokenizer, options.recorded, options.context) for n in data.OLD]
    new = data.draw(texts, data.NEW[0], tokenizer, options.batch, options.context)
    recorded = gpm_fast.GPM(model.model, options.threshold, normalize=True)
    recorded.consolidate(torch.cat(old).split(8))
    bases = dict(recorded.bases)
    del recorded  # It would warn of the steps below, which another GPM protects.
    optimizer, rows = adamw(model, 1e-4), []
    for cap in tqdm((None, *options.max_ranks), unit="cap"):
        gpm = gpm_fast.GPM(model.model)
        gpm.import_bases({name: basis[:, :cap] for name, basis in bases.items()})
        seconds = _part_times(model, optimizer, gpm, new, options.rounds)
        ours = (seconds["projection"] + seconds["restore"]) / sum(seconds.values())
        used = fmean(1 - layer.free for layer in gpm.report().layers)
        rows.append({"max_rank": cap, "used": used, "seconds": seconds, "share": ours})
    parts = (f"{name}, s" for name in seconds)
    print_table(["max_rank", "directions used", *parts, "GPM's share"], map(_cells, rows))
    store.publish(options, {"tokens": new.numel(), "steps": rows})


def _part_times(
    model: Any, optimizer: torch.optim.Optimizer, gpm: gpm_fast.GPM, tokens: Tensor, rounds: int
) -> dict[str, float]:
    clock = Clock()
    for _ in range(rounds + 1):
        with clock.timing("forward and backward"):
            model(tokens, labels=tokens).loss.backward()
        with clock.timing("projection"):
            gpm.project_gradients()
        with clock.timing("AdamW"):
            optimizer.step()
            optimizer.zero_grad()
        with clock.timing("restore"):
            gpm.restore_weights()
    return clock.medians()


def _cells(row: Result) -> list[object]:
    times = (f"{seconds:.2f}" for seconds in row["seconds"].values())
    return [row["max_rank"] or "-", f"{row['used']:.0%}", *times, f"{row['share']:.0%}"]
