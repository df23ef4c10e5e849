"""The `reference` backend: `gpm_fast.reference` in fp64. For checking, not for speed."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import KERNEL_DTYPES, Backend, Job, Mode


class ReferenceBackend(Backend):
    name = "reference"
    dtypes = (*KERNEL_DTYPES, torch.float64)

    def sum_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float64

    def pack_key(self, dtype: torch.dtype, transposed: bool) -> Hashable:
        return None

    def pack(self, basis: Tensor, dtype: torch.dtype, transposed: bool) -> Tensor:
        return basis.double()

    def run(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            matrix = job.matrix()
            wide = matrix.double()
            if job.anchors is None:
                removed = reference.project(wide, job.packed)
                matrix.copy_(wide - removed if job.mode is Mode.KEEP else removed)
            elif job.mode is Mode.ANCHOR:
                job.anchors.copy_(reference.anchor(wide, job.packed))
            else:
                matrix.copy_(reference.restore(wide, job.packed, job.anchors))

    def describe(self, rank: int, dtype: torch.dtype) -> str:
        return "reference (fp64)"
