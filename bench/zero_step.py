"""Times a training step under each of ZeRO's stages, with and without protection.

    torchrun --standalone --nproc-per-node 2 bench/zero_step.py

The weights, the bases and the tokens are random, since the times do not depend on them.
"""

import json
import time
from argparse import ArgumentParser, Namespace
from pathlib import Path
from statistics import median
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from gpm_fast import GPM
from gpm_fast._cli.bench.results import as_data
from gpm_fast._utils import format_table

_CONTEXT = 256


def engine_of(stage: int, rank: int, arguments: Namespace) -> Any:
    """Return an engine, which is protected unless `rank` is 0."""
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 2 * 10**7},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    if rank:
        gpm = GPM(model)
        widths = {layer: len(basis) for layer, basis in gpm.bases.items()}
        gpm.import_bases({n: torch.linalg.qr(torch.randn(d, rank)).Q for n, d in widths.items()})
        gpm.attach(engine.optimizer)
    return engine


def now() -> float:
    """Return the time once every process has finished its work."""
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()
    dist.barrier()
    return time.perf_counter()


def timed_step(engine: Any, count: int) -> tuple[float, float]:
    """Return the seconds of a whole step, and of `engine.step()` within it."""
    shape = (max(1, count // _CONTEXT), min(count, _CONTEXT))
    tokens = torch.randint(engine.module.config.vocab_size, shape, device=engine.device)
    began = now()
    engine.backward(engine(tokens, labels=tokens, use_cache=False).loss)
    stepping = now()
    engine.step()
    return (ended := now()) - began, ended - stepping


def time_stage(stage: int, arguments: Namespace) -> dict[int, dict[str, float]]:
    """Let the engines take turns. Their first two steps take anchors, and prove the layout."""
    engines = {rank: engine_of(stage, rank, arguments) for rank in (0, *arguments.rank)}
    rounds = [
        {rank: timed_step(engine, arguments.tokens) for rank, engine in engines.items()}
        for _ in range(2 + arguments.rounds)
    ][2:]
    for engine in engines.values():
        engine.destroy()
    parts = list(enumerate(("whole step", "engine.step")))
    return {k: {name: median(own[k][at] for own in rounds) for at, name in parts} for k in engines}


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--stages", type=int, nargs="+", choices=[1, 2, 3], default=[1, 2, 3])
    add("--rank", type=int, nargs="+", default=[16, 128])
    add("--tokens", type=int, default=512, help="of each process in a step")
    add("--rounds", type=int, default=7)
    add("--json", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # CPUs then talk through gloo.
    deepspeed.init_distributed(None if torch.accelerator.is_available() else "gloo")
    rows = {stage: time_stage(stage, arguments) for stage in arguments.stages}
    if dist.get_rank():
        return
    cells = [
        [
            str(stage),
            name,
            *(f"{s[name]:.2f} s, {s[name] / own[0][name]:.2f}×" for s in own.values()),
        ]
        for stage, own in rows.items()
        for name in own[0]
    ]
    print(format_table(["stage", "", "plain", *(f"k = {k}" for k in arguments.rank)], cells))
    if arguments.json:
        data = as_data([], torch.accelerator.current_accelerator(True) or torch.device("cpu"))
        data |= {"deepspeed": deepspeed.__version__, "processes": dist.get_world_size()}
        data |= {"model": arguments.model, "tokens": arguments.tokens, "rows": rows}
        arguments.json.write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
