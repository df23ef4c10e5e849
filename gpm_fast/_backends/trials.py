"""The trials on which the autotuner checks each backend against the reference, and times it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import KERNEL_DTYPES, Backend, GramJob, Mode, Problem, UpdateJob
from gpm_fast._backends.pytorch import allows_tf32
from gpm_fast._backends.reference import ReferenceBackend
from gpm_fast._backends.rule import Hyperparameters, Update, UpdateKind
from gpm_fast._backends.self_check import (
    GRAM_BOUND,
    Scratch,
    anchored,
    checked_vectors,
    error_bound,
    prepared,
    require_close,
    scratch_size,
)
from gpm_fast._timing import Step

SMALLEST_RANK_FOR_BLAS = 32  # Below it memory limits a CPU, and BLAS makes one more pass.
_VECTORS_THAT_FILL_A_GPU = 1 << 16
_SAMPLE_WORK = 1 << 30
_SAMPLE_VECTORS = 1024  # BLAS is slower on fewer.
# One step with these numbers changes the weight and its state by much, and is well conditioned.
_TRIAL_GROUP, _TRIAL_STEP = Hyperparameters(0.5, 0.5, 0.75, 1e-8, 0.25, maximize=False), 3.0
_GRAM_SHAPE = (4099, 2056, 520)  # These are rows, d and columns.


class Request(NamedTuple):
    """A layer that needs a backend."""

    label: str
    problem: Problem
    columns: Callable[[], Tensor]  # This returns what a kernel would pack, in fp32.


class Trial(ABC):
    """Some work on scratch data, which is made only if no earlier answer serves."""

    work: str  # This names the kind of work in warnings.
    key: str  # Trials with equal keys share one answer.
    why_untimed = ""  # With a reason here, the first sound backend wins.

    def name(self, backend: Backend) -> str:
        return backend.name

    def kernel(self, backend: Backend) -> str:
        """Return the configuration in words, so that times on disk are not taken for another's."""
        return backend.name

    @abstractmethod
    def checked_step(self, backend: Backend) -> Step:
        """Return the step to time, or raise if the backend disagrees with the reference."""


class ProjectionTrial(Trial):
    """The projection or the restore of a group of layers: all of it on a GPU, or else a sample."""

    work = "the projection"
    _operands = 1

    def __init__(self, requests: Sequence[Request], device: torch.device, on_gpu: bool) -> None:
        problems = [request.problem for request in requests]
        self.costliest = max(problems, key=lambda problem: problem.rank)
        self.key = (
            f"{group_of(self.costliest)} tf32={allows_tf32(device)}, {_size(problems, on_gpu)}"
        )
        self._device = device
        self._requests, self._problems = requests, problems if on_gpu else _sample(problems)

    def kernel(self, backend: Backend) -> str:
        return backend.describe(self.costliest)

    def checked_step(self, backend: Backend) -> Step:
        return self._scratch.checked_step(backend)

    @cached_property
    def _scratch(self) -> Scratch:
        """Each width takes the basis of its largest rank."""
        by_rank = sorted(self._requests, key=lambda request: request.problem.rank)
        largest = {request.problem.layout.width: request for request in by_rank}
        bases = {width: own.columns() for width, own in largest.items()}
        nbytes = scratch_size(self._problems, self._device, self._operands)
        return Scratch(self._problems, bases, nbytes)


class UpdateTrial(ProjectionTrial):
    """The fused step of a group of layers on a GPU. A backend that cannot fuse takes three steps.

    `separate` returns the backend that the group's projection or restore would get.
    """

    work = "the whole step"

    def __init__(
        self,
        requests: Sequence[Request],
        device: torch.device,
        kind: UpdateKind,
        separate: Callable[[Mode], Backend],
    ) -> None:
        super().__init__(requests, device, on_gpu=True)
        self._kind, self._separate = kind, separate
        self._operands = 2 + len(kind.rule.state) - len(kind.rule.row_state)
        self._is_stochastic = kind.rounds_stochastically(self.costliest.dtype)
        self.why_untimed = "for stochastic rounding" * self._is_stochastic
        self.key += f", {kind.rule.name} {kind.precision} stochastic={self._is_stochastic}"

    def name(self, backend: Backend) -> str:
        return backend.name if backend.fuses(self._kind.rule) else "three steps"

    def kernel(self, backend: Backend) -> str:
        return backend.describe_update(self.costliest, self._kind)

    def checked_step(self, backend: Backend) -> Step:
        if not backend.fuses(self._kind.rule):
            return self._three_steps()
        scratch, shared = self._scratch, self._scratch.jobs(backend)
        seed = 0 if self._is_stochastic else None
        variants = (True,) if self._kind.rule.always_restores else (False, True)
        for watched, restores in product(scratch.passes(), variants):
            update = self._new_update(restores, watched)
            first = {at: scratch.randomize(update.weights[at]) for at in watched}
            jobs = [
                UpdateJob(j, 0, seed) for j in anchored(backend, shared, update.weights, watched)
            ]
            checks = [self._expectation(update, at, weight) for at, weight in first.items()]
            backend.prepare_update(jobs, self._kind)(update)
            for check in checks:
                check()
        jobs, update = [UpdateJob(job, 0, seed) for job in shared], self._new_update(variants[0])
        launch = backend.prepare_update(jobs, self._kind)
        return lambda keeps_the_jobs_alive=jobs: launch(update)  # type: ignore[misc]

    def _three_steps(self) -> Step:
        rule = self._kind.rule
        update = self._new_update(rule.always_restores)
        backends = {mode: self._separate(mode) for mode in (Mode.REMOVE, Mode.RESTORE)}
        project, restore = (prepared(b, self._scratch.jobs(b, m)) for m, b in backends.items())
        options = {"fused": True, "capturable": False, **rule.options}

        def step() -> None:
            project(update.gradients)
            rule.unfused_step(update, options)
            if rule.always_restores:
                restore(update.weights)

        return step

    @cached_property
    def _buffers(self) -> list[Tensor]:
        others = range(self._operands - 1)
        return [self._scratch.buffer, *(torch.empty_like(self._scratch.buffer) for _ in others)]

    def _new_update(self, restores: bool, watched: Sequence[int] = ()) -> Update:
        """Return a step on fresh values, whose matrices in `watched` overlap no other."""
        scratch, layouts = self._scratch, [problem.layout for problem in self._scratch.problems]
        operands = []
        for buffer in self._buffers:
            tensors = scratch.tensors(
                watched, buffer.uniform_(0.5, 1.5, generator=scratch.generator)
            )
            operands.append([x.view(t) for x, t in zip(layouts, tensors, strict=True)])
        ones = partial(scratch.buffer.new_ones, dtype=torch.float32)
        # These are as large as the gradient's mean square. So the cancellation in ‖g‖² − ‖Mᵀg‖²,
        # whose error is a share of ‖g‖², stays as small beside the new moment, at any rank.
        operands += [[ones(x.count, 1) for x in layouts] for _ in self._kind.rule.row_state]
        steps = list(ones(len(layouts)) * _TRIAL_STEP)
        group = _TRIAL_GROUP if restores else _TRIAL_GROUP._replace(weight_decay=0.0)
        return Update(operands[0], operands[1], operands[2:], steps, [group], restores=restores)

    def _expectation(self, update: Update, at: int, anchored_weight: Tensor) -> Callable[[], None]:
        """Move a weight off its anchor, and return a check of the step that follows."""
        weight, picked = update.weights[at], checked_vectors(update.weights[at])
        basis, state = self._scratch.bases[weight.shape[1]].double(), [s[at] for s in update.state]
        # No restore clears what leaks into the span, so no large weight may hide it.
        start = anchored_weight if update.restores else anchored_weight / 8
        expected = self._kind.rule.reference(
            self._scratch.randomize(weight, start),
            self._scratch.randomize(update.gradients[at]),
            *(tensor[picked].double() for tensor in state),
            basis,
            reference.anchor(anchored_weight, basis),
            step=_TRIAL_STEP,
            **update.groups[0]._asdict(),
            **({} if update.restores else {"restores": False}),
        )
        # The squared gradient has twice the gradient's relative error.
        bound = 2 * error_bound(weight.dtype, self._kind.precision)
        return lambda: require_close([t[picked] for t in (weight, *state)], expected, bound)


class GramTrial(Trial):
    """The sums that bases are made from. A narrow sketch leaves most of a GPU idle."""

    work = "bases"

    def __init__(self, device: torch.device, is_narrow: bool) -> None:
        self._device, self._is_narrow = device, is_narrow
        self.key = "narrow" if is_narrow else "wide"

    def checked_step(self, backend: Backend) -> Step:
        (count, width, columns), device = _GRAM_SHAPE, self._device
        numbers = torch.randn(count + columns, width, generator=torch.Generator(), device="cpu")
        rows, probe = numbers[:count].to(device), numbers[count:].T.to(device)
        factors = (torch.arange(count, device=device) % 5 != 0).float() / 4

        def results(backend: Backend, dtype: torch.dtype) -> list[Tensor]:
            job: Any = partial(_gram_job, backend, rows.to(dtype), factors)
            gram, sketch = job(dtype == torch.bfloat16, None), job(dtype == torch.bfloat16, probe)
            alone = job(False, probe[:, :9])._replace(sums=None)
            for own in (gram, sketch, alone):
                backend.add_gram(own)
            kept = alone.coefficients.masked_fill(factors[:, None] == 0, 0)
            return [gram.sums.tril(), sketch.sums, sketch.energies, kept]

        for dtype in () if backend.name == "torch" else KERNEL_DTYPES:
            require_close(results(backend, dtype), results(ReferenceBackend(), dtype), GRAM_BOUND)
        if self._is_narrow:  # This is a usual batch at a low rank.
            rows, probe = rows[: count // 2], probe[:, : columns // 5]
        timed = _gram_job(backend, rows.bfloat16(), torch.ones_like(rows[:, 0]), False, probe)
        return partial(backend.add_gram, timed)


def _gram_job(
    backend: Backend, rows: Tensor, factors: Tensor, normalize: bool, probe: Tensor | None
) -> GramJob:
    zeros, (count, width) = partial(rows.new_zeros, dtype=backend.gram_dtype), rows.shape
    probe = None if probe is None else probe.to(backend.gram_dtype).contiguous()
    columns = width if probe is None else probe.shape[1]
    coefficients = None if probe is None else zeros(count, columns)
    sums, gain = zeros(width, columns).double(), zeros(()).double() + 1
    return GramJob(rows, factors, normalize, probe, zeros(count), coefficients, sums, gain)


def group_of(problem: Problem) -> str:
    """Return what the layers of one trial have in common. Their shapes may differ."""
    (_, _, _, transposed), dtype, aligned, rank, mode = problem
    job = "restore" if mode in (Mode.RESTORE, Mode.ANCHOR) else "project"
    return f"{job} k≤{max(16, _power_of_two(rank))} {dtype} {transposed=} {aligned=}"


def cpu_work(problems: Sequence[Problem]) -> int:
    """Return the multiply-adds of one product, with a floor for the memory traffic."""
    return sum(
        p.layout.count * p.layout.width * max(p.rank, SMALLEST_RANK_FOR_BLAS) for p in problems
    )


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _size(problems: Sequence[Problem], on_gpu: bool) -> str:
    """Return a group's size in words. It is exact only where it can change the launch's form.

    Otherwise a model that skips other layers at each step would be tuned at each step.
    """
    vectors = Counter[int]()
    for problem in problems:
        vectors[problem.layout.width] += problem.layout.count
    layers = f"up to {_power_of_two(len(problems))} layers"
    if on_gpu and vectors.total() < _VECTORS_THAT_FILL_A_GPU:
        return f"{layers}, vectors by width {sorted(vectors.items())}"
    return f"{layers}, up to {_power_of_two(vectors.total())} vectors of widths {sorted(vectors)}"


def _sample(problems: Sequence[Problem]) -> list[Problem]:
    """Return a part of a CPU's work that is quick to time. Its kernels have only one form."""
    share, sample = min(1, _SAMPLE_WORK / cpu_work(problems)), []
    by_shape = Counter(problem.layout[:2] for problem in problems)
    for (count, width), problem in {problem.layout[:2]: problem for problem in problems}.items():
        vectors = max(_SAMPLE_VECTORS, round(share * count * by_shape[count, width]))
        layout = problem.layout._replace(count=min(count, vectors + -vectors % 8))
        layers = min(by_shape[count, width], max(1, vectors // count))
        sample += [problem._replace(layout=layout)] * layers
    return sample
