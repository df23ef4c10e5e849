"""Sorts jobs by configuration and launches the Triton kernel once for each."""

import os
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend, BackendUnavailableError, Job
from gpm_fast._backends.triton.config import (
    WIDTH_UNIT,
    Config,
    choose_config,
    rank_block,
    slice_length,
)
from gpm_fast._backends.triton.table import Phase, basis_divisor, build_table

_INTERPRETED_PROCESSORS = 2  # few, so that small tests reach every path
_NEEDS_GPU = "it needs a GPU; with TRITON_INTERPRET=1 set at start, it runs slowly on CPU tensors"


@cache
def _kernel() -> ModuleType:
    try:
        return import_module("gpm_fast._backends.triton.kernel")
    except (ImportError, AttributeError) as error:
        raise BackendUnavailableError(f"it needs Triton 3.6 or newer ({error})") from error


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        # The table holds raw addresses, so the kernel must run where the tensors are.
        if device.type == "cuda":
            if _kernel().INTERPRETED:
                raise BackendUnavailableError("with TRITON_INTERPRET set it takes CPU tensors only")
            if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
                raise BackendUnavailableError("it needs an NVIDIA GPU of sm_80 or newer")
        elif (
            device.type != "cpu"
            or "TRITON_INTERPRET" not in os.environ
            or not _kernel().INTERPRETED
        ):
            raise BackendUnavailableError(_NEEDS_GPU)

    def pack_key(self, dtype: torch.dtype, transposed: bool) -> Hashable:
        return dtype

    def pack(self, basis: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
        width, rank = basis.shape
        shape = (width + -width % WIDTH_UNIT, rank + -rank % rank_block(rank, dtype))
        packed = basis.new_zeros(shape, dtype=dtype)
        packed[:width, :rank] = basis
        return packed.div_(basis_divisor(width, dtype))

    def run(self, jobs: Sequence[Job]) -> None:
        groups: defaultdict[Config, list[Job]] = defaultdict(list)
        for job in jobs:
            config = choose_config(
                job.rank, job.tensor.dtype, job.layout.transposed, is_aligned(job)
            )
            groups[config].append(job)
        with torch.cuda.device_of(jobs[0].tensor):
            for config, group in groups.items():
                _launch(config, group)

    def describe(self, rank: int, dtype: torch.dtype) -> str:
        config = choose_config(rank, dtype, transposed=False, aligned=True)
        kind = "tiled over k" if config.tiled else "fused"
        where = ", interpreted" if _kernel().INTERPRETED else ""
        return f"triton ({kind}, {config.tiling.block_m} × {config.block_k} tiles{where})"


def is_aligned(job: Job) -> bool:
    """Whether the kernel's alignment hints hold. Views into flat buffers often break them."""
    count, width, stride, transposed = job.layout
    size = job.tensor.element_size()
    row = count if transposed else width
    return (job.tensor.data_ptr() | stride * size | row * size) % 16 == 0


@cache
def _processors(device: torch.device) -> int:
    if device.type == "cpu":
        return _INTERPRETED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _launch(config: Config, jobs: Sequence[Job]) -> None:
    device, block_m = jobs[0].tensor.device, config.tiling.block_m
    # Costly tiles first, so that cheap ones fill the tail.
    jobs = sorted(jobs, key=lambda job: -job.packed.numel())
    tiles = [-(-job.layout.count // block_m) for job in jobs]
    widths = [job.layout.width for job in jobs]
    length = slice_length(tiles, widths, _processors(device))
    if length:
        tiles = [panels * -(-width // length) for panels, width in zip(tiles, widths, strict=True)]
    programs = sum(tiles)
    if config.tiled and not length:  # each program has scratch, so they are few and take turns
        programs = min(programs, 2 * _processors(device))

    table = _upload(build_table(jobs, tiles), device)
    floats = programs * block_m * max(job.packed.shape[1] for job in jobs)
    scratch, parts = (
        torch.empty(floats if needed else 1, dtype=torch.float32, device=device)
        for needed in (config.tiled, length)
    )
    kernel = _kernel()
    arguments = (table, scratch, parts, len(jobs), sum(tiles), (length or 0) // WIDTH_UNIT)
    for phase in (Phase.SUM, Phase.UPDATE) if length else (Phase.WHOLE,):
        settings = kernel.constants(config, phase) | kernel.options(config)
        kernel.project_kernel[(programs,)](*arguments, **settings)


def _upload(values: list[int], device: torch.device) -> Tensor:
    table = torch.tensor(values, dtype=torch.int64, device="cpu")
    if device.type == "cpu":
        return table
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the triton backend cannot be captured in a CUDA graph")
    return table.pin_memory().to(device, non_blocking=True)
