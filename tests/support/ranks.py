"""Runs a function on several processes, with gloo over loopback and a time-out."""

import functools
import gc
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

from gpm_fast import CapacityWarning, CoverageWarning, DriftWarning, PrivacyWarning
from support import run, same_bits

os.environ["DS_ACCELERATOR"] = "cpu"
_SECONDS = 150
_FORKS = multiprocessing.get_context("forkserver")  # so that the imports are paid for once
_FORKS.set_forkserver_preload(
    [
        *("deepspeed", "gpm_fast", "peft", "pytest", "torch._dynamo", "torch.distributed.fsdp"),
        *("torch.distributed.checkpoint", "transformers.trainer"),
        *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "gpt2", "mixtral")),
    ]
)


def run_on_ranks(world, function, seconds=_SECONDS, /, **arguments):
    with tempfile.TemporaryDirectory() as name:
        folder, deadline = Path(name), time.monotonic() + seconds
        torch.save(arguments, folder / "arguments")
        job = (world, folder, function.__module__, function.__name__)
        processes = [_FORKS.Process(target=_rank, args=(rank, *job)) for rank in range(world)]
        for process in processes:
            process.start()
        while time.monotonic() < deadline and {p.exitcode for p in processes} - {0} == {None}:
            time.sleep(0.02)
        codes = [process.exitcode for process in processes]
        for process in processes:
            process.kill()
            process.join()
        if any(code != 0 for code in codes):
            failures = [path.read_text() for path in sorted(folder.glob("failure*"))]
            pytest.fail("\n".join([f"exit codes {codes}", *failures]), pytrace=False)


def on_ranks(world, seconds=_SECONDS):
    """The test's body runs on each of `world` ranks. More than two make it a slow test."""

    def decorate(test):
        run = functools.wraps(test)(
            lambda **arguments: run_on_ranks(world, test, seconds, **arguments)
        )
        return pytest.mark.slow(run) if world > 2 else run

    return decorate


def _rank(rank, world, folder, module, name):
    gc.freeze()  # A collection would copy every page that the fork shares.
    try:
        os.environ.update(GLOO_SOCKET_IFNAME="lo", GPM_FAST_CACHE_DIR=str(folder / f"cache{rank}"))
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.set_num_threads(1)
        function = getattr(importlib.import_module(module), name)
        dist.init_process_group("gloo", f"file://{folder}/store", world_size=world, rank=rank)
        for category in (CapacityWarning, CoverageWarning, PrivacyWarning):  # The data is tiny.
            warnings.simplefilter("ignore", category)
        warnings.simplefilter("error", DriftWarning)
        torch.manual_seed(0)
        arguments = torch.load(folder / "arguments", weights_only=False)
        getattr(function, "__wrapped__", function)(**arguments)
        dist.barrier()
    except BaseException:
        (folder / f"failure{rank}").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


def torchrun(*program):
    launch = ["timeout", 240, sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return run(*launch, *loopback, *program, GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")


def as_under_torchrun():
    """Sets what libraries read in place of the process group that a test already has."""
    rank, world = map(str, (dist.get_rank(), dist.get_world_size()))
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0", OMP_NUM_THREADS="1")


def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner")[-len(shape) :])


def parallel(model, layout, **options):
    """Returns the model, and this rank's place among those that see different data."""
    rank, world = dist.get_rank(), dist.get_world_size()
    if layout == "ddp":
        return DistributedDataParallel(model, **options), (rank, world)
    mesh = mesh_of(2, world // 2) if layout in ("hsdp", "fsdp+tp") else mesh_of(world)
    if "tp" in layout:
        styles = dict.fromkeys(["q", "k", "v", "gate", "up"], ColwiseParallel())
        styles |= dict.fromkeys(["o", "down"], RowwiseParallel())
        plan = {f"model.layers.*.*.{name}_proj": style for name, style in styles.items()}
        parallelize_module(model, mesh["inner"], plan)
        if layout == "tp":
            return model, (0, 1)
        mesh, rank, world = mesh["outer"], mesh.get_local_rank("outer"), 2
    kinds = ("GPT2Block", "DecoderLayer")
    blocks = [module for module in model.modules() if type(module).__name__.endswith(kinds)]
    for module in [*blocks, model]:
        fully_shard(module, mesh=mesh, **options)
    return model, (rank, world)


def whole(tensor):
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()


def assert_same_on_all_ranks(tensors):
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, [tensor.detach().contiguous() for tensor in tensors])
    for theirs in everyones:
        for index, (one, other) in enumerate(zip(everyones[0], theirs, strict=True)):
            assert same_bits(one, other), index


@contextmanager
def collectives():
    """Counts what the dispatcher sees, so DTensor's own messages too. "numbers" is their size."""
    counts = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if DTensor in types:
                return NotImplemented
            name = func.__name__.partition(".")[0]
            if "c10d" in func.namespace and name not in ("wait_tensor", "_wrap_tensor_autograd"):
                counts[name] += 1
                counts["numbers"] += sum(t.numel() for t in args[0] if torch.is_tensor(t))
            return func(*args, **(kwargs or {}))

    with Counting():
        yield counts
