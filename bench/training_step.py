"""Times a whole training step, with its forward and backward pass, with and without protection.

The bases and the tokens are random, since the times do not depend on them.
"""

import copy
import json
from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

from gpm_fast import GPM, RowAdamW
from gpm_fast._cli.bench.results import as_data
from gpm_fast._timing import race
from gpm_fast._utils import format_table

_CONTEXT = 256


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: Tensor) -> None:
    model(tokens, labels=tokens, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--rank", type=int, default=128)
    add("--tokens", type=int, nargs="+", default=[256, 1024, 2048], help="in a step")
    add("--rounds", type=int, default=11)
    add("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype)
    models = {"plain": plain.to(device).train()}
    adamw = partial(torch.optim.AdamW, lr=2e-5, fused=True)
    optimizers = {"plain": adamw(plain.parameters())}
    for name in ("AdamW", "RowAdamW"):
        gpm = GPM(model := models.setdefault(name, copy.deepcopy(plain)))
        widths = {layer: len(basis) for layer, basis in gpm.bases.items()}
        gpm.import_bases(
            {n: torch.linalg.qr(torch.randn(d, arguments.rank)).Q for n, d in widths.items()}
        )
        make = adamw if name == "AdamW" else partial(RowAdamW, gpm=gpm, lr=2e-5)
        gpm.attach(optimizers.setdefault(name, make(model.parameters())))
        print(f"{name}: {gpm.describe().splitlines()[0]}")
    rows = {}
    for count in arguments.tokens:
        shape = (max(1, count // _CONTEXT), min(count, _CONTEXT))
        tokens = torch.randint(plain.config.vocab_size, shape, device=device)
        steps = {name: partial(step, models[name], optimizers[name], tokens) for name in models}
        rows[tokens.numel()] = race(steps, device, arguments.rounds, budget=torch.inf)
    cells = [
        [f"{count:,}", *(f"{s:.2f} s, {s / own['plain']:.2f}×" for s in own.values())]
        for count, own in rows.items()
    ]
    print(format_table(["tokens", *models], cells))
    if arguments.json:
        data = {name: getattr(arguments, name) for name in ("model", "dtype", "rank")}
        data = as_data([], device) | data | {"rows": rows}
        arguments.json.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
