"""Times a private recording beside a plain one with the same settings, each a whole `consolidate`.

The weights and the data are random. The language models have one block of their originals' shapes.
"""

import json
import time
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers as hf
from recording_speed import MODELS, WORDS
from torch import nn

from gpm_fast import GPM, GPMWarning
from gpm_fast._cli.bench.results import as_data
from gpm_fast._utils import format_table

Workload = tuple[nn.Module, list[Any]]
_CAPS = (None, 128)


def _text(model: nn.Module, rows: int, length: int, batches: int) -> Workload:
    """Return batches whose rows are padded from at least half of `length`."""
    lengths = torch.randint(length // 2, length + 1, (batches, rows, 1))
    masks, tokens = (
        (torch.arange(length) < lengths).long(),
        torch.randint(WORDS, (batches, rows, length)),
    )
    return model, [
        {"input_ids": t, "attention_mask": m} for t, m in zip(tokens, masks, strict=True)
    ]


def _mlp() -> Workload:
    hidden = (nn.Linear(128, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU())
    return nn.Sequential(*hidden, nn.Linear(256, 1)), list(torch.randn(128, 256, 128))


def _encoder() -> Workload:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, 2), list(torch.randn(32, 128, 16, 64))


def _resnet() -> Workload:
    config = hf.ResNetConfig(
        embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic"
    )
    return hf.ResNetModel(config), list(torch.randn(32, 32, 3, 64, 64))


def _experts() -> Workload:
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    config = hf.MixtralConfig(vocab_size=WORDS, num_attention_heads=8, use_cache=False, **sizes)
    return _text(hf.MixtralModel(config), 16, 128, 32)


_WORKLOADS: dict[str, Callable[[], Workload]] = {
    "mlp": _mlp,
    "encoder": _encoder,
    "resnet": _resnet,
    "experts": _experts,
    "smollm2": lambda: _text(MODELS["smollm2"](), 16, 128, 32),
    "smollm2-long": lambda: _text(MODELS["smollm2"](), 2, 1024, 32),
    "gpt2": lambda: _text(MODELS["gpt2"](), 16, 128, 32),
}


def measure(workload: Workload, max_rank: int | None, rounds: int) -> dict[str, float]:
    """Return the median seconds of each kind of recording. They take turns."""
    model, batches = workload
    kinds: dict[str, dict[str, Any]] = {"plain": {}, "private": {"epsilon": 3.0, "delta": 1e-6}}
    # One thread's CPU time leaves out what other programs take of the machine.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    seconds: dict[str, list[float]] = {kind: [] for kind in kinds}
    for own in [batches[:1], *[batches] * rounds]:  # The first warms up.
        for kind, options in kinds.items():
            gpm, began = GPM(model, max_rank=max_rank), clock()
            gpm.consolidate(own, progress=False, **options)
            seconds[kind].append(clock() - began)
    return {kind: median(times[1:]) for kind, times in seconds.items()}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", GPMWarning)
    torch.manual_seed(0)
    rows = {
        name: {str(cap): measure(_WORKLOADS[name](), cap, arguments.rounds) for cap in _CAPS}
        for name in arguments.workloads
    }
    cells = [
        [name, *(f"{t['private'] / t['plain']:.2f}× of {t['plain']:.2f} s" for t in caps.values())]
        for name, caps in rows.items()
    ]
    print(format_table(["workload", *(f"max_rank={cap}" for cap in _CAPS)], cells))
    if arguments.json:
        data = as_data([], torch.device("cpu")) | {"rows": rows}
        arguments.json.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
