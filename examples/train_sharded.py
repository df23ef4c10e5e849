"""A tiny Llama learns three counting patterns in turn, on several processes.

    torchrun --standalone --nproc-per-node 2 examples/train_sharded.py

It uses NCCL where there are GPUs, and gloo on the CPU.
"""

import os
from argparse import ArgumentParser
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from transformers import LlamaConfig, LlamaForCausalLM

import gpm_fast

TASKS, WORDS_PER_TASK, STEPS = 3, 8, 25


def build(layout: str, device: torch.device) -> Any:
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=TASKS * WORDS_PER_TASK, num_hidden_layers=2, **sizes)
    model = LlamaForCausalLM(config).to(device)
    if layout == "ddp":
        return DistributedDataParallel(model)
    for module in [*model.model.layers, model]:
        fully_shard(module)
    return model


def sequences(task: int, device: torch.device) -> Tensor:
    """Each task counts round its own words."""
    counts = torch.randint(WORDS_PER_TASK, (16, 1)) + torch.arange(6)
    return (counts % WORDS_PER_TASK + task * WORDS_PER_TASK).to(device)


@torch.no_grad()
def mean_loss(model: Any, tokens: Tensor) -> float:
    loss = model(tokens, labels=tokens).loss
    dist.all_reduce(loss)
    return float(loss) / dist.get_world_size()


def main() -> None:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layout", choices=["fsdp", "ddp"], default="fsdp")
    parser.add_argument("--plain", action="store_true", help="without GPM, to see it forget")
    parser.add_argument("--save", metavar="FILE", help="write the memory here")
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun --standalone --nproc-per-node 2")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group(dist.get_default_backend_for_device(device))

    model = build(options.layout, device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    torch.manual_seed(dist.get_rank())  # each rank draws its own data
    # This toy is narrower than the recommended max_rank=128, so a threshold sets its ranks.
    gpm = gpm_fast.GPM(model, threshold=0.999)
    if not options.plain:
        gpm.attach(optimizer)
    for task in range(TASKS):
        for _ in range(STEPS):
            tokens = sequences(task, device)
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        if not options.plain:
            gpm.consolidate([sequences(task, device) for _ in range(4)], progress=False)
        losses = [mean_loss(model, sequences(old, device)) for old in range(task + 1)]
        if dist.get_rank() == 0:
            print(f"after task {task + 1}, loss on each:", *(f"{loss:.3f}" for loss in losses))
    if options.save:
        gpm.save(options.save)
    dist.barrier()  # gloo can deadlock if it is shut down while it still frees a message
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
