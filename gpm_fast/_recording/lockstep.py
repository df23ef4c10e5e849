"""Runs of the model that all processes make together, each on its own data."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._distributed.group import Processes, is_distributed
from gpm_fast._model import fsdp
from gpm_fast._model.scan import ModelScan

_WHY_LATE = (
    "every process of the group must record, and under FSDP2 make equally many forward calls, "
    "which consolidate() sees to"
)


@contextmanager
def running_together(processes: Processes, scan: ModelScan) -> Iterator[None]:
    with ExitStack() as stack:
        # Each process has running statistics of its own, and DDP would later pick the first's.
        for buffer in (b for norm in scan.norms.values() for b in norm.buffers(recurse=False)):
            if not is_dtensor(buffer):
                processes.broadcast_(0, buffer)
        if processes.are_several:
            stack.enter_context(_without_buffer_broadcasts())
        stack.callback(fsdp.reshard, scan.model)
        stack.enter_context(processes.ending_together(_WHY_LATE))
        yield


@contextmanager
def _without_buffer_broadcasts() -> Iterator[None]:
    """Stop DDP's broadcasts, as a process may make no call. DDP may be around GPM's model."""
    flag = "require_forward_param_sync"
    before: dict[nn.Module, bool] = {}

    def silence(module: nn.Module, _: object) -> None:
        if isinstance(module, DistributedDataParallel):
            before.setdefault(module, getattr(module, flag))
            setattr(module, flag, False)

    try:
        with register_module_forward_pre_hook(silence), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            yield
    finally:
        for module, value in before.items():
            setattr(module, flag, value)


def check_meshes(processes: Processes, scan: ModelScan) -> None:
    if not is_distributed():
        return
    members = {processes.global_rank(rank) for rank in range(processes.size)}
    weights: dict[str, Any] = {site.label: site.weight for site in scan.sites}
    for mesh, label in {w.device_mesh: n for n, w in weights.items() if is_dtensor(w)}.items():
        if outside := set(mesh.mesh.flatten().tolist()) - members:
            raise ValueError(
                f"{label} is sharded over rank {min(outside)}, which is not in process_group; "
                "pass a group that covers the whole mesh"
            )


def in_lockstep(
    processes: Processes, batches: Iterable[Any], is_padding: Callable[[bool], None]
) -> Iterator[Any]:
    """Yield batches until all processes run out, since a sharded model's calls are collectives."""
    rest, last, is_first = iter(batches), list[Any](), True

    def advance() -> bool:
        for batch in rest:
            last[:] = [batch]
            return True
        return False

    while any(have := processes.each(advance)):
        if is_first and not all(have):
            lender = have.index(True)
            blank = processes.from_process(
                lender, _blank(last[0]) if processes.index == lender else None
            )
            last[:] = last or [blank]
        is_padding(not have[processes.index])
        is_first = False
        yield last[0]


def _blank(batch: Any) -> Any:
    """Return a batch of the same form without the data. A 1 is a valid token, label and mask."""
    if isinstance(batch, Mapping):
        return {key: _blank(value) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(_blank(value) for value in batch)
    if isinstance(batch, Tensor):
        return torch.ones_like(batch, device="cpu")
    return "1" if isinstance(batch, str) else batch
