"""The `reference` backend: `gpm_fast.reference` in fp64. For checking, not for speed."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import KERNEL_DTYPES, Backend, Job, Launch, Mode, Moments, Problem
from gpm_fast._backends.torch_moments import add_moments_in_fp64


class ReferenceBackend(Backend):
    name = "reference"
    dtypes = (*KERNEL_DTYPES, torch.float64)
    moment_dtype = torch.float64

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64

    def anchor_unit(self, problem: Problem) -> float:
        return 1.0

    def pack_key(self, problem: Problem) -> Hashable:
        return None

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        return basis.double()

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        return partial(_run, jobs)

    def add_moments(self, job: Moments) -> None:
        add_moments_in_fp64(job)

    def describe(self, problem: Problem) -> str:
        return "reference (fp64)"


def _run(jobs: Sequence[Job], tensors: Sequence[Tensor]) -> None:
    for (problem, basis, anchors), tensor in zip(jobs, tensors, strict=True):
        matrix = problem.layout.view(tensor)
        wide = matrix.double()
        if anchors is None:
            removed = reference.project(wide, basis)
            matrix.copy_(wide - removed if problem.mode is Mode.KEEP else removed)
        elif problem.mode is Mode.ANCHOR:
            anchors.copy_(reference.anchor(wide, basis))
        else:
            matrix.copy_(reference.restore(wide, basis, anchors))
