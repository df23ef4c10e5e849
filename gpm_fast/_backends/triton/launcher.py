"""Sorts jobs by configuration and launches the Triton kernel once for each."""

import os
from collections.abc import Hashable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.interface import (
    Backend,
    BackendBrokenError,
    BackendUnavailableError,
    Job,
    Launch,
    Moments,
    Problem,
    basis_divisor,
    grouped,
)
from gpm_fast._backends.triton.config import (
    WIDTH_UNIT,
    Config,
    choose_config,
    plan_grid,
    rank_block,
)
from gpm_fast._backends.triton.table import WORD_COUNTS, Phase, as_word, build_table
from gpm_fast._backends.tuned import gpu_arch

_INTERPRETED_PROCESSORS = 2  # few, so that small tests reach every path
_NEEDS_GPU = "it needs a GPU; with TRITON_INTERPRET=1 set at start, it runs slowly on CPU tensors"


@cache
def _kernel() -> ModuleType:
    if find_spec("triton") is None:
        raise BackendUnavailableError("it needs Triton 3.6 or newer")
    try:
        return import_module("gpm_fast._backends.triton.kernel")
    except (ImportError, AttributeError) as error:
        raise BackendBrokenError(f"it needs Triton 3.6 or newer ({error})") from error


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        # The table holds raw addresses, so the kernel must run where the tensors are.
        if device.type == "cuda":
            if gpu_arch(device) < 80:
                raise BackendUnavailableError("it needs an NVIDIA GPU of sm_80 or newer")
            if _kernel().INTERPRETED:
                raise BackendUnavailableError("with TRITON_INTERPRET set it takes CPU tensors only")
        elif (
            device.type != "cpu"
            or "TRITON_INTERPRET" not in os.environ
            or not _kernel().INTERPRETED
        ):
            raise BackendUnavailableError(_NEEDS_GPU)
        self._arch = gpu_arch(device)

    def pack_key(self, problem: Problem) -> Hashable:
        return problem.dtype

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        (width, rank), dtype = basis.shape, problem.dtype
        shape = (width + -width % WIDTH_UNIT, rank + -rank % rank_block(rank, dtype))
        packed = basis.new_zeros(shape, dtype=dtype)
        packed[:width, :rank] = basis
        return packed.div_(basis_divisor(width, dtype))

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        positions = grouped(jobs, self.config)
        with torch.cuda.device_of(jobs[0].packed):
            groups = [_Group(config, jobs, own) for config, own in positions.items()]

        def launch(tensors: Sequence[Tensor]) -> None:
            with torch.cuda.device_of(tensors[0]):
                addresses = _to_device([t.data_ptr() for t in tensors], tensors[0].device)
                for group in groups:
                    group.launch(addresses)

        return launch

    def add_moments(self, job: Moments) -> None:
        kernels = import_module("gpm_fast._backends.triton.moments")
        rows, factors, normalize, probe, energies, coefficients, sums, gain = job
        (count, width), is_gram = rows.shape, probe is None
        down, along, across = (-(-size // kernels.SIDE) for size in (count, width, job.columns))
        given, sizes = (rows, factors, energies), (rows.stride(0), count, width, job.columns)
        settings = {"GRAM": is_gram, **kernels.OPTIONS}
        with torch.cuda.device_of(rows):
            first = kernels.moment_coefficients_kernel[down, 1 if is_gram else across]
            first(*given, probe, coefficients, *sizes, **settings)
            if sums is not None:
                second = kernels.moment_sums_kernel[along, across]
                second(*given, coefficients, sums, gain, *sizes, int(normalize), **settings)

    def describe(self, problem: Problem) -> str:
        config = self.config(problem)
        kind = "tiled over k" if config.tiled else "fused"
        where = ", interpreted" if _kernel().INTERPRETED else ""
        return f"triton ({kind}, {config.tiling.block_m} × {config.block_k} tiles{where})"

    def config(self, problem: Problem) -> Config:
        layout, dtype, aligned, rank, _ = problem
        return choose_config(rank, dtype, layout.transposed, aligned, self._arch)


class _Group:
    """The jobs of one configuration, and their table."""

    def __init__(self, config: Config, jobs: Sequence[Job], positions: Sequence[int]) -> None:
        jobs = [jobs[position] for position in positions]
        device, shapes = jobs[0].packed.device, [job.problem.layout[:2] for job in jobs]
        padded_rank = max(job.packed.shape[1] for job in jobs)
        tiles, self._programs, length, floats = plan_grid(
            config, shapes, padded_rank, _processors(device)
        )
        self._table = _to_device(build_table(jobs, positions, tiles), device)
        self._sizes = (len(jobs), sum(tiles), (length or 0) // WIDTH_UNIT)
        self._buffer_floats = (floats if config.tiled else 1, floats if length else 1)
        phases = (Phase.SUM, Phase.UPDATE) if length else (Phase.WHOLE,)
        self._settings = [
            _kernel().constants(config, p) | _kernel().options(config) for p in phases
        ]

    def launch(self, addresses: Tensor) -> None:
        buffers = [addresses.new_empty(n, dtype=torch.float32) for n in self._buffer_floats]
        kernel = _kernel().project_kernel[(self._programs,)]
        for settings in self._settings:
            kernel(self._table, addresses, *buffers, *self._sizes, **settings)


@cache
def _processors(device: torch.device) -> int:
    if device.type == "cpu":
        return _INTERPRETED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _to_device(values: Sequence[int], device: torch.device) -> Tensor:
    """The values travel as a kernel's arguments: no wait, and a CUDA graph keeps its own copy."""
    size = next((size for size in WORD_COUNTS if size >= len(values)), WORD_COUNTS[-1])
    words = [as_word(value) for value in values] + [as_word(0)] * (-len(values) % size)
    out = torch.empty(len(words), dtype=torch.int64, device=device)
    for first in range(0, len(words), size):
        _kernel().write_kernel[(1,)](out, first, tuple(words[first : first + size]), num_warps=1)
    return out
