"""An encoder learns Banking77 in waves of intents, by six methods with four trials each."""

from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import fmean

from transformers import AutoModel

from studies.inputs import option, positive
from studies.intents import data, plot
from studies.intents.learner import Recipe
from studies.intents.methods import METHODS
from studies.intents.run import MODES, Settings, run
from studies.pretrained import load_pretrained
from studies.store import Result, Store
from studies.tables import over_seeds, plus_minus, print_table

RATES = (1e-4, 3e-5, 1e-5, 3e-4)
EWC_RATES_AND_STRENGTHS = ((1e-4, 1e5), (1e-4, 1e6), (3e-5, 1e6), (3e-5, 1e7))
# A method with a knob of its own splits its trials between that and the rate.
TRIALS = {
    "Plain": [Recipe("Plain", rate) for rate in RATES],
    "EWC": [Recipe("EWC", rate, knob=knob) for rate, knob in EWC_RATES_AND_STRENGTHS],
    "LoRA": [Recipe("LoRA", rate, knob=8) for rate in (1e-3, 3e-3, 3e-4, 1e-4)],
    "Replay": [Recipe("Replay", rate, knob=knob) for rate, knob in product(RATES[1:3], (3, 10))],
    "Frozen": [Recipe("Frozen", 0, head_rate=rate) for rate in (1e-3, 3e-3, 3e-4, 1e-2)],
    "GPM": [Recipe("GPM", rate, knob=knob) for rate, knob in product(RATES[:2], (0.9, 0.97))],
}


@dataclass(frozen=True)
class Options:
    model: str = option("sentence-transformers/all-MiniLM-L6-v2", "a BERT, by name or folder")
    seeds: tuple[int, ...] = option((0, 1, 2), "the trials take the first", int)
    waves: int = option(4, "of intents")
    intents: int = option(11, "in a wave")
    examples: int = option(40, "training questions an intent, at most")
    validation: int = option(15, "validation questions an intent")
    epochs: int = option(2, "for each wave")
    batch: int = option(16, "questions")
    trials: int = option(4, "for each method", positive(int, most=4))


def main(folder: Path, options: Options, store: Store) -> None:
    corpus = data.load(folder, options.waves, options.intents, options.validation)
    encoder, tokenizer = load_pretrained(AutoModel, options.model)
    encoder.pooler = None
    # As GPM holds them still, no method trains the embeddings. Eval mode turns dropout off.
    encoder.eval().embeddings.requires_grad_(False)
    compute = partial(run, corpus, encoder, tokenizer)
    sizes = {key: value for key, value in asdict(options).items() if key not in ("seeds", "trials")}

    trials = [
        Settings(corpus.digest, **sizes, recipe=recipe, seed=options.seeds[0], split="validation")
        for recipes in TRIALS.values()
        for recipe in recipes[: options.trials]
    ]
    results = store.results("validation", trials, compute)
    scores = {
        t: fmean(r[m]["accuracy"] for m in MODES) for t, r in zip(trials, results, strict=True)
    }
    best = [
        max((trial for trial in trials if trial.recipe.method == name), key=scores.__getitem__)
        for name in TRIALS
    ]
    runs = [replace(trial, seed=seed, split="test") for seed in options.seeds for trial in best]
    results = store.results("test", runs, compute)
    by_method = {name: results[index :: len(best)] for index, name in enumerate(TRIALS)}
    rows = {
        name: _row(trial.recipe, by_method[name], by_method["Plain"])
        for name, trial in zip(TRIALS, best, strict=True)
    }
    header = [f"{mode}: {score}" for mode in MODES for score in ("accuracy, %", "transfer")]
    print_table(
        ["method", *header, "bytes stored", "keeps text", "time"],
        (_cells(name, row) for name, row in rows.items()),
    )
    tried = [asdict(trial.recipe) | {"accuracy": score} for trial, score in scores.items()]
    store.publish(options, {"test": rows, "validation": tried}, plot.draw(rows))


def _row(recipe: Recipe, results: list[Result], plain: list[Result]) -> Result:
    row: Result = {"recipe": asdict(recipe), "keeps_text": METHODS[recipe.method].keeps_text}
    for mode in MODES:
        scores = [result[mode] for result in results]
        row[mode] = {name: over_seeds(scores, name) for name in ("accuracy", "backward_transfer")}
    # Of the first seed, so that only its runs need a quiet machine.
    seconds, plain_seconds = (runs[0]["cpu_seconds"] for runs in (results, plain))
    stored = round(over_seeds(results, "bytes_stored")["mean"])
    return row | {"bytes_stored": stored, "time_over_plain": seconds / plain_seconds}


def _cells(name: str, row: Result) -> list[object]:
    scores = [plus_minus(spread, 1) for mode in MODES for spread in row[mode].values()]
    keeps, time = "yes" if row["keeps_text"] else "no", f"{row['time_over_plain']:.2f}×"
    return [name, *scores, f"{row['bytes_stored']:,}", keeps, time]
