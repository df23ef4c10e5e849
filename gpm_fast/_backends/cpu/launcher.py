"""Hands jobs to the C++ kernels, all in one call."""

import os
from collections.abc import Hashable, Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.interface import KERNEL_DTYPES, Backend, BackendUnavailableError, Job
from gpm_fast._backends.native import load_native

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(KERNEL_DTYPES)}


@cache
def _native() -> ModuleType:
    return load_native("gpm_fast._backends.cpu", "a C++17 compiler with OpenMP")


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise BackendUnavailableError("it runs on CPU tensors only")
        self.instruction_sets: list[str] = _native().instruction_sets()
        self.isa = os.environ.get("GPM_FAST_CPU_ISA") or self.instruction_sets[0]
        if self.isa not in self.instruction_sets:
            raise ValueError(
                f"GPM_FAST_CPU_ISA is {self.isa!r}, but this processor runs only "
                + ", ".join(self.instruction_sets)
            )

    def pack_key(self, dtype: torch.dtype, transposed: bool) -> Hashable:
        return transposed

    def pack(self, basis: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
        width, rank = basis.shape
        # Always a copy, which is aligned and has no lazy negation.
        source = basis.new_empty((width, rank), dtype=torch.float32).copy_(basis)
        packed = source.new_empty(_native().packed_floats(self.isa, width, rank, transposed))
        _native().pack(self.isa, width, rank, transposed, source.data_ptr(), packed.data_ptr())
        return packed

    def run(self, jobs: Sequence[Job]) -> None:
        table = [
            (
                width,
                rank,
                transposed,
                packed.data_ptr(),
                tensor.data_ptr(),
                count,
                stride,
                _DTYPE_CODES[tensor.dtype],
                mode,
                0 if anchors is None else anchors.data_ptr(),
            )
            for tensor, (count, width, stride, transposed), packed, rank, mode, anchors in jobs
        ]
        _native().run(self.isa, table, torch.get_num_threads())

    def describe(self, rank: int, dtype: torch.dtype) -> str:
        return f"cpu (fused C++, {self.isa})"
