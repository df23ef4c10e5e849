"""Sorts jobs by configuration and launches the CUDA kernel once for each."""

from collections.abc import Hashable, Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.cuda import packing
from gpm_fast._backends.cuda.config import MAX_COUNT, MAX_RANK, MAX_WIDTH, Config, choose_config
from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    BackendBrokenError,
    BackendUnavailableError,
    GramJob,
    Job,
    Launch,
    Problem,
    basis_divisor,
    grouped,
)
from gpm_fast._backends.native import load_native
from gpm_fast._backends.tuned import gpu_arch


@cache
def _built() -> ModuleType:
    return load_native("gpm_fast._backends.cuda", "nvcc 12.1 or newer")


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arch = self._check_device()
        native = self._native()
        try:
            self.shared_limit: int = native.shared_memory_limit(self._index())
        except RuntimeError as error:  # such as a driver that is older than the build's runtime
            raise BackendBrokenError(f"its CUDA runtime does not start ({error})") from error

    def refusal(self, problem: Problem) -> str | None:
        limits = {
            "a rank": (problem.rank, MAX_RANK),
            "a width": (problem.layout.width, MAX_WIDTH),
            "a number of vectors": (problem.layout.count, MAX_COUNT),
        }
        for what, (found, limit) in limits.items():
            if found > limit:
                return f"takes {what} of up to {limit:,}, and this is {found:,}; 'triton' takes any"
        return None

    def pack_key(self, problem: Problem) -> Hashable:
        return problem.dtype

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        return packing.pack(basis, problem.dtype)

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        groups = []
        for config, positions in grouped(jobs, self.config).items():
            widest = max(jobs[position].problem.layout.width for position in positions)
            shape = (KERNEL_DTYPES.index(config.dtype), config.transposed, config.padded_rank)
            slots = config.slots(widest, self.shared_limit)
            settings = (*shape, config.tiling.panel, config.warps, slots)
            groups.append((settings, [_row(position, jobs[position]) for position in positions]))

        def launch(tensors: Sequence[Tensor]) -> None:
            addresses = [tensor.data_ptr() for tensor in tensors]
            # The kernel's runtime switches the thread's device, and this switches it back.
            with torch.cuda.device_of(tensors[0]):
                for settings, rows in groups:
                    self._native().run(settings, rows, addresses, self._index(), self._stream())

        return launch

    def add_gram(self, job: GramJob) -> None:
        with torch.cuda.device_of(job.rows):
            self._native().add_gram(*job.as_numbers(), self._index(), self._stream())

    def describe(self, problem: Problem) -> str:
        config = self.config(problem)
        tiles = f"{config.tiling.panel} × {config.padded_rank} tiles"
        return f"cuda (fused CUDA C++, {tiles}, {config.warps} warps)"

    def config(self, problem: Problem) -> Config:
        return choose_config(problem, self.shared_limit, self._arch)

    def _check_device(self) -> int:
        if (arch := gpu_arch(self._device)) < 80:
            raise BackendUnavailableError("it needs an NVIDIA GPU of sm_80 or newer")
        return arch

    def _native(self) -> ModuleType:
        return _built()

    def _index(self) -> int:
        return torch.cuda.current_device() if self._device.index is None else self._device.index

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._device).cuda_stream)


def _row(position: int, job: Job) -> tuple[float, ...]:
    ((count, width, stride, _), dtype, aligned, rank, mode), packed, anchors = job
    addresses = (packed.data_ptr(), 0 if anchors is None else anchors.data_ptr())
    gain = basis_divisor(width, dtype)
    return position, *addresses, stride, count, width, gain, rank, int(mode), aligned
