"""The `reference` backend: `gpm_fast.reference` in fp64. For checking, not for speed."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.adamw import AdamWBackend, AdamWJob, AdamWLaunch, AdamWStep
from gpm_fast._backends.interface import KERNEL_DTYPES, GramJob, Job, Launch, Mode, Problem
from gpm_fast._backends.torch_gram import add_gram_in_torch


class ReferenceBackend(AdamWBackend):
    name = "reference"
    dtypes = (*KERNEL_DTYPES, torch.float64)
    gram_dtype = torch.float64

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

    def prepare_adamw(self, jobs: Sequence[AdamWJob], precision: str) -> AdamWLaunch:
        return partial(_run_adamw, jobs)

    def add_gram(self, job: GramJob) -> None:
        add_gram_in_torch(job)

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


def _run_adamw(jobs: Sequence[AdamWJob], step: AdamWStep) -> None:
    if step.found_inf is not None and step.found_inf.item():
        return
    for job, *tensors, number in zip(jobs, *step[:5], strict=True):
        (problem, basis, anchors), group = job.restore, step.groups[job.group]
        assert anchors is not None
        weight, g, exp_avg, exp_avg_sq = map(problem.layout.view, tensors)
        results: Sequence[Tensor] = reference.adamw_step(
            weight.double(),
            g.double() if step.grad_scale is None else g.double() / step.grad_scale,
            exp_avg.double(),
            exp_avg_sq.double(),
            basis,
            anchors,
            step=float(number),
            slack=job.slack,
            **group._replace(lr=float(group.lr))._asdict(),
        )
        if job.seed is not None and problem.dtype.itemsize == 2:
            results = reference.round_step(results, problem.dtype, seed=job.seed, step=int(number))
        for matrix, result in zip((weight, exp_avg, exp_avg_sq), results, strict=True):
            matrix.copy_(result)
