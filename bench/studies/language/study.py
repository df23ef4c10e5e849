"""A language model that has learnt two texts learns two more: what it gains and what it loses."""

from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from studies.inputs import InputError, option, share
from studies.language import data, plot
from studies.language.model import DEFAULT_MODEL, load_llama
from studies.language.run import Memory, Recipe, Settings, Setup, Start, run
from studies.store import Result, Store
from studies.tables import print_table


@dataclass(frozen=True)
class Options:
    model: str = option(DEFAULT_MODEL, "a Llama, by name or folder")
    seed: int = option(0, "chooses the sequences", int)
    blocks: int = option(10, "how many of the top blocks train")
    context: int = option(128, "tokens in a sequence")
    steps: int = option(40, "each on one sequence of both texts")
    recorded: int = option(32, "sequences of each old text")
    held_out: int = option(8, "sequences of each text, for validation and again for the test")
    rates: tuple[float, ...] = option((1e-4, 3e-4, 1e-3, 3e-3), "learning rates")
    lora_rates: tuple[float, ...] = option((3e-4, 1e-3, 3e-3, 1e-2), "as many, for LoRA")
    threshold: float = option(0.95, "for the ablations and the capped ranks", share)
    thresholds: tuple[float, ...] = option((0.8, 0.95, 0.99), "to try", share)
    max_ranks: tuple[int, ...] = option((32, 128), "to try")


def recipes(options: Options) -> dict[str, Recipe]:
    usual = options.threshold
    memories = {f"GPM {threshold}": Memory(threshold) for threshold in options.thresholds}
    memories |= {f"GPM {usual}, max_rank {rank}": Memory(usual, rank) for rank in options.max_ranks}
    memories[f"GPM {usual}, not normalised"] = Memory(usual, normalize=False)
    return {
        "AdamW": Recipe("AdamW"),
        "LoRA": Recipe("LoRA"),
        f"projection alone {usual}": Recipe("projection alone", Memory(usual)),
    } | {name: Recipe("GPM", memory) for name, memory in memories.items()}


def main(folder: Path, options: Options, store: Store) -> None:
    if len(options.rates) != len(options.lora_rates):
        raise InputError("give as many --lora-rates as --rates, so that the tuning is equal")
    if options.context < 2:
        raise InputError("--context must be 2 or more, to leave a token to predict")
    texts = data.load(folder)
    model, tokenizer = load_llama(options.model)
    if options.blocks > (depth := len(model.model.layers)):
        raise InputError(f"--blocks is {options.blocks}, but {options.model} has {depth}")
    sizes = options.blocks, options.context, options.steps, options.recorded, options.held_out
    setup = Setup(texts.digest, options.model, options.seed, *sizes)
    start = Start(texts, model, tokenizer, setup)

    runs = [
        (name, Settings(setup, recipe, rate))
        for name, recipe in recipes(options).items()
        for rate in sorted(options.lora_rates if recipe.method == "LoRA" else options.rates)
    ]
    results = store.results("runs", [settings for _, settings in runs], partial(run, start))
    curves: dict[str, list[Result]] = {}
    for (name, settings), result in zip(runs, results, strict=True):
        curves.setdefault(name, []).append({"rate": settings.rate} | result)
    best = {name: max(curve, key=_net_gain) for name, curve in curves.items()}
    print_table(
        ["method", "rate", "learning", "forgetting", "net", "directions used", "MB stored"],
        (_cells(name, result) for name, result in best.items()),
    )
    rows = {name: asdict(recipe) | best[name] for name, recipe in recipes(options).items()}
    store.publish(options, {"best": rows}, plot.draw(curves, best))


def _net_gain(result: Result, split: str = "validation") -> float:
    return float(result[split]["learning"] - result[split]["forgetting"])


def _cells(name: str, result: Result) -> list[object]:
    scores = result["test"]["learning"], result["test"]["forgetting"], _net_gain(result, "test")
    memory = ["-", "-"]
    if "used" in result:
        memory = [f"{result['used']:.0%}", f"{result['bytes_stored'] / 1e6:.1f}"]
    return [name, f"{result['rate']:g}", *(f"{score:.3f}" for score in scores), *memory]
