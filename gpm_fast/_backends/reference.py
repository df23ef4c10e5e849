"""The `reference` backend: `gpm_fast.reference` in fp64. For checking, not for speed."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    GramJob,
    Job,
    Launch,
    Mode,
    Problem,
    UpdateJob,
    UpdateLaunch,
)
from gpm_fast._backends.pytorch import add_gram_in_torch
from gpm_fast._backends.rule import Rule, Update, UpdateKind


class ReferenceBackend(Backend):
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

    def fuses(self, rule: Rule) -> bool:
        return True

    def prepare_update(self, jobs: Sequence[UpdateJob], kind: UpdateKind) -> UpdateLaunch:
        return partial(_run_update, jobs, kind.rule)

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


def _run_update(jobs: Sequence[UpdateJob], rule: Rule, update: Update) -> None:
    update.wait()
    if update.found_inf is not None and update.found_inf.item():
        return
    options = {} if rule.always_restores else {"restores": update.restores}
    for at, ((problem, basis, anchors), group, seed, slack) in enumerate(jobs):
        weight, g = map(problem.layout.view, (update.weights[at], update.gradients[at]))
        state = [
            own[at].view(-1, 1) if name in rule.row_state else problem.layout.view(own[at])
            for name, own in zip(rule.state, update.state, strict=True)
        ]
        step, numbers = int(update.steps[at]), update.groups[group]
        results = rule.reference(
            weight.double(),
            g.double() if update.grad_scale is None else g.double() / update.grad_scale,
            *(tensor.double() for tensor in state),
            basis,
            anchors,
            step=step,
            slack=slack,
            **options,
            **numbers._replace(lr=float(numbers.lr))._asdict(),
        )
        if seed is not None and problem.dtype.itemsize == 2:
            halves = [x for x in results if x.shape == weight.shape]
            rounded = reference.round_step(halves, problem.dtype, seed=seed, step=step)
            results = [*rounded, *results[len(halves) :]]
        for target, result in zip((weight, *state), results, strict=True):
            target.copy_(result)
