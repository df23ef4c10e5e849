"""What the suites for the whole step share: layers between guard zones, and their launches."""

from typing import NamedTuple

import pytest
import torch

from gpm_fast import reference
from gpm_fast._backends.interface import Job, Layout, Mode, Problem, UpdateJob
from gpm_fast._backends.registry import find_backend, make_backend
from gpm_fast._backends.rule import Hyperparameters, Rule, Update, UpdateKind
from gpm_fast._training.adamw import ADAMW
from gpm_fast._training.row_adamw import ROW_ADAMW
from support import BOUNDS, Target, random_basis, relative, targets

USUAL = Hyperparameters(0.05, 0.9, 0.999, 1e-8, 0.3, maximize=False)
OTHER = Hyperparameters(0.2, 0.4, 0.8, 0.5, 0.0, maximize=True)
GUARD = 7.0


def fuses(target):
    """A backend that is missing stays in the list, so that its fixture reports it."""
    found = find_backend(target.backend, torch.device(target.device))
    return isinstance(found, str) or found.fuses(ADAMW)


FUSING = list(filter(fuses, targets()))
each_target = pytest.mark.parametrize("target", FUSING, ids=str, indirect=True)
each_fast_target = pytest.mark.parametrize(  # the other two are too slow for thousands of steps
    "target",
    [t for t in FUSING if t not in (Target("triton"), Target("reference"))],
    ids=str,
    indirect=True,
)
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half], ids=["bf16", "fp16"])


class Form(NamedTuple):
    """A rule, and whether its step restores."""

    rule: Rule = ADAMW
    restores: bool = True

    def __str__(self):
        return self.rule.name + "-unrestored" * (not self.restores)

    def layer(self, *arguments, **options):
        return Layer(*arguments, form=self, **options)

    def numbers(self, group):
        return group if self.restores else group._replace(weight_decay=0.0)


ROWS, UNRESTORED = Form(ROW_ADAMW), Form(ROW_ADAMW, restores=False)
each_form = pytest.mark.parametrize("form", [Form(), ROWS, UNRESTORED], ids=str)
each_restoring_form = pytest.mark.parametrize("form", [Form(), ROWS], ids=str)


class Layer:
    """A weight, its gradient and its two averages, as count × width views between guard zones."""

    def __init__(self, target, shape, dtype, dim=-1, *, gap=0, group=0, seed=None, form=None):
        self.form = form = form or Form()
        count, width, rank = *shape[:2], target.fitting_step(shape[2])
        self.backend = make_backend(target.backend, torch.device(target.device))
        rows, columns = (width, count) if dim == 0 else (count, width)
        layout, first = Layout(count, width, columns + gap, transposed=dim == 0), 64 + gap
        size = (2 * first + rows * layout.stride,)
        self.buffers = [torch.full(size, GUARD, dtype=dtype, device=target.device) for _ in "wgmv"]
        self.matrices = [layout.view(buffer[first:]) for buffer in self.buffers]
        if form.rule.row_state:
            self.buffers[3] = torch.full((2 * first + count,), GUARD, device=target.device)
            self.matrices[3] = self.buffers[3][first:-first].view(count, 1)
        self.weight, self.g, self.exp_avg, self.exp_avg_sq = self.matrices
        for matrix in self.matrices[:3]:
            matrix.copy_(torch.randn(count, width))
        self.exp_avg_sq.copy_(torch.rand(self.exp_avg_sq.shape) + 0.5)
        self.step = torch.tensor(0.0)
        self.basis = random_basis(width, rank, torch.float64)

        aligned = all(layout.is_aligned(matrix.data_ptr(), dtype) for matrix in self.matrices[:3])
        problem = Problem(layout, dtype, aligned, rank, Mode.RESTORE)
        sums = {"dtype": self.backend.sum_dtype(dtype), "device": target.device}
        packed = self.backend.pack(self.basis.to(**sums), problem)
        restore = Job(problem, packed, torch.empty(count, rank, **sums))
        self.job = UpdateJob(restore, group, seed)
        assert self.backend.update_refusal(problem, UpdateKind(form.rule)) is None
        self.take_anchors()

    def take_anchors(self):
        job = self.job.restore
        job = job._replace(problem=job.problem._replace(mode=Mode.ANCHOR))
        self.backend.prepare([job])([self.weight])
        self.anchor = reference.anchor(self.weight.cpu().double(), self.basis)

    def results(self):
        return [m.to("cpu", copy=True) for m in (self.weight, self.exp_avg, self.exp_avg_sq)]

    def expected(self, group=USUAL, grad_scale=1.0, slack=0.0):
        """The next step's results in fp64."""
        w, g, m, v = (matrix.cpu().double() for matrix in self.matrices)
        numbers = {
            "step": self.step.item() + 1,
            "slack": slack,
            **self.form.numbers(group)._asdict(),
        }
        numbers |= {} if self.form.restores else {"restores": False}
        return self.form.rule.reference(w, g / grad_scale, m, v, self.basis, self.anchor, **numbers)

    def drift(self):
        return relative(self.weight.cpu().double() @ self.basis - self.anchor, self.anchor)

    def assert_near(self, expected):
        for result, wanted in zip(self.results(), expected, strict=True):
            assert relative(result - wanted, wanted) <= BOUNDS[self.weight.dtype]


def stepper(layers, precision="highest"):
    form, jobs = layers[0].form, [layer.job for layer in layers]
    launch = layers[0].backend.prepare_update(jobs, UpdateKind(form.rule, precision))

    def step(groups=(USUAL,), **scaler):
        steps = [layer.step.add_(1) for layer in layers]
        weights, gradients, *state = zip(*(layer.matrices for layer in layers), strict=True)
        numbers = list(map(form.numbers, groups))
        launch(Update(weights, gradients, state, steps, numbers, restores=form.restores, **scaler))

    return step
