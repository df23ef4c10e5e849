"""Hands jobs to the C++ kernels, all in one call."""

import os
from collections.abc import Hashable, Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    BackendUnavailableError,
    Job,
    Launch,
    Moments,
    Problem,
    headroom,
)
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

    def anchor_unit(self, problem: Problem) -> float:
        return headroom(problem.layout.width)

    def pack_key(self, problem: Problem) -> Hashable:
        return problem.layout.transposed, problem.dtype == torch.bfloat16

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        # Always a copy, which is aligned and has no lazy negation.
        source = basis.new_empty(basis.shape, dtype=torch.float32).copy_(basis)
        packed = source.new_empty(_native().packed_floats(self.isa, _basis_shape(problem)))
        _native().pack(self.isa, _basis_shape(problem), source.data_ptr(), packed.data_ptr())
        return packed

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        table = [
            (
                _basis_shape(problem),
                packed.data_ptr(),
                problem.layout.count,
                problem.layout.stride,
                int(problem.mode),
                0 if anchors is None else anchors.data_ptr(),
            )
            for problem, packed, anchors in jobs
        ]

        def launch(tensors: Sequence[Tensor]) -> None:
            addresses = [tensor.data_ptr() for tensor in tensors]
            _native().run(self.isa, table, addresses, torch.get_num_threads())

        return launch

    def add_moments(self, job: Moments) -> None:
        _native().add_moments(self.isa, *job.as_numbers(), torch.get_num_threads())

    def describe(self, problem: Problem) -> str:
        return f"cpu (fused C++, {_native().serving(self.isa, _DTYPE_CODES[problem.dtype])})"


def _basis_shape(problem: Problem) -> tuple[int, int, bool, int]:
    layout = problem.layout
    return layout.width, problem.rank, layout.transposed, _DTYPE_CODES[problem.dtype]
