"""Times a recording beside the forward pass that it includes, on one block of a small model.

The weights are random, since the times do not depend on them. The later task follows one that
took half of `max_rank`, and is timed both appended and rebalanced.
"""

import copy
import json
import time
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path

import torch
import transformers as hf
from torch import Tensor, nn

from gpm_fast import GPM, GPMWarning
from gpm_fast._cli.bench.results import as_data
from gpm_fast._utils import format_table

WORDS, _BATCH, _CONTEXT, _MAX_RANK = 8192, 8, 128, 64
_METHODS = ("randomized", "incremental")
_TASKS = ("first", "appended", "rebalanced")
MODELS: dict[str, Callable[[], nn.Module]] = {
    "gpt2": lambda: hf.GPT2Model(
        hf.GPT2Config(vocab_size=WORDS, n_layer=1, bos_token_id=0, eos_token_id=0, use_cache=False)
    ),
    "smollm2": lambda: hf.LlamaModel(
        hf.LlamaConfig(
            vocab_size=WORDS,
            hidden_size=576,
            intermediate_size=1536,
            num_hidden_layers=1,
            num_attention_heads=9,
            num_key_value_heads=3,
            use_cache=False,
        )
    ),
}


def measure(model: nn.Module, batches: Tensor, method: str, task: str) -> dict[str, float]:
    """Return the seconds of a recording, and of an unrecorded copy's forward pass.

    They take turns batch by batch, so that a change in the machine's load affects both alike.
    """
    plain, forward = copy.deepcopy(model), 0.0
    gpm = GPM(
        model, max_rank=_MAX_RANK, method=method, normalize=False, rebalance=task == "rebalanced"
    )
    if task != "first":
        gpm.consolidate([batches[0, :1]], max_rank=_MAX_RANK // 2, progress=False)
    # One thread's CPU time leaves out what other programs take of the machine.
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    began = clock()
    with gpm.record():
        for batch in batches:
            forward -= clock()
            plain(batch)
            forward += clock()
            model(batch)
    return {"recording": clock() - began - forward, "forward": forward}


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tokens", type=int, default=16_384)
    parser.add_argument("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", GPMWarning)
    torch.manual_seed(0)
    model = MODELS[arguments.model]().eval()
    batches = torch.randint(WORDS, (arguments.tokens // (_BATCH * _CONTEXT), _BATCH, _CONTEXT))
    measure(model, batches[:2], "incremental", "rebalanced")  # This warms up.
    rows = {m: {task: measure(model, batches, m, task) for task in _TASKS} for m in _METHODS}
    cells = [
        [method, *(f"{own['recording'] / own['forward']:.2f}×" for own in tasks.values())]
        for method, tasks in rows.items()
    ]
    print(format_table(["method", *_TASKS], cells))
    if arguments.json:
        data = {"model": arguments.model, "tokens": arguments.tokens, "rows": rows}
        machine = as_data([], torch.device("cpu"))
        arguments.json.write_text(json.dumps(machine | data, indent=1) + "\n")


if __name__ == "__main__":
    main()
