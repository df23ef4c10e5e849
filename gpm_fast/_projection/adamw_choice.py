"""Whether a layer's step is fused. A CPU decides by rule, and a GPU by a check and a timing."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.autotune import Candidate, Choice, autotuner
from gpm_fast._backends.interface import NO_FUSED_STEP, Backend, Job, Mode, Problem, UpdateJob
from gpm_fast._backends.rule import Hyperparameters, Update, UpdateKind
from gpm_fast._backends.self_check import Scratch, anchored, checked_vectors, require_within
from gpm_fast._projection.layer import Layer, Route, choose_routes
from gpm_fast._projection.plan import Plan
from gpm_fast._timing import Step

Work = Mapping[int, tuple[Layer, Problem]]

_WORK, _SEPARATE = "the whole step", "three steps"
_BOUNDS = {"highest": 1e-5, "high": 3e-3, "medium": 1.2e-2}
_BOUNDS_OF_DTYPES = {torch.bfloat16: 1.2e-2, torch.float16: 3e-3}
# One step with these changes all three results by much, and is well conditioned.
_TRIAL_GROUP = Hyperparameters(0.5, 0.5, 0.75, 1e-8, 0.25, maximize=False)
_TRIAL_STEP = 3.0


def choose_fusions(work: Work, kind: UpdateKind, *, autotune: bool) -> dict[int, Route | str]:
    """Choose for each layer. Stochastic rounding needs the kernel, so speed is then no object."""
    fusions, groups = {}, defaultdict[Hashable, dict[int, tuple[Layer, Problem]]](dict)
    for at, (layer, problem) in work.items():
        device, (backend, reason) = layer.basis.device, layer.chooser.untuned(problem)
        is_tuned = device.type == "cuda" and not layer.chooser.is_named
        if is_tuned:
            backend = next(iter(_gpu_backends(device)), backend)
            reason = "the first step checks this kernel, and keeps it if it is faster"
        fusions[at] = _by_rule(backend, reason, problem, kind)
        if is_tuned and autotune and not isinstance(fusions[at], str):
            bucket = (problem.rank - 1).bit_length()
            groups[device, problem.dtype, bucket][at] = (layer, problem)
    for group in groups.values():
        fused = fusions[next(iter(group))]
        assert isinstance(fused, Choice)
        fusions |= dict.fromkeys(group, _by_autotuner(fused.backend, [*group.values()], kind))
    return {
        at: c if isinstance(c, str) else Route(work[at][1], c, False) for at, c in fusions.items()
    }


@cache
def _gpu_backends(device: torch.device) -> list[Backend]:
    return autotuner(device, _WORK).load(["triton"])


def _by_rule(backend: Backend, reason: str, problem: Problem, kind: UpdateKind) -> Choice | str:
    limit = (
        backend.update_refusal(problem, kind) if problem.dtype in backend.dtypes else NO_FUSED_STEP
    )
    if limit:
        return f"backend {backend.name!r} {limit}"
    if advice := backend.update_advice(problem, kind):
        is_needed = kind.stochastic_rounding and problem.dtype.itemsize == 2
        return Choice(backend, "for stochastic rounding") if is_needed else advice
    return Choice(backend, reason)


def _by_autotuner(
    backend: Backend, group: Sequence[tuple[Layer, Problem]], kind: UpdateKind
) -> Choice | str:
    first, problem = group[0]
    is_needed = kind.stochastic_rounding and problem.dtype.itemsize == 2
    trial = cache(lambda: _Trial(group, kind))
    kernel = backend.describe_update(problem, kind)
    candidates = {backend.name: Candidate(kernel, lambda: trial().fused(backend, is_needed))}
    if not is_needed:
        candidates[_SEPARATE] = Candidate(_SEPARATE, lambda: trial().separate())
    shapes = sorted({(*problem.layout, problem.aligned) for _, problem in group})
    rank, vectors = 1 << (problem.rank - 1).bit_length(), sum(p.layout.count for _, p in group)
    key = f"k≤{rank} {problem.dtype} {kind.precision} {is_needed} {vectors} vectors in {shapes}"
    name, reason = autotuner(first.basis.device, _WORK).fastest(key, candidates, _SEPARATE)
    return reason if name == _SEPARATE else Choice(backend, reason)


class _Trial:
    """A group's own launch, with every layer's vectors, on a `Scratch` for each kind of matrix.

    Each width takes the basis of its largest rank.
    """

    def __init__(self, group: Sequence[tuple[Layer, Problem]], kind: UpdateKind) -> None:
        self._kind = kind
        largest = {p.layout.width: (x, p) for x, p in sorted(group, key=lambda one: one[1].rank)}
        self._layers = {d: Layer(x.label, x.basis, -1, x.chooser) for d, (x, _) in largest.items()}
        self._bases = {d: x.basis.columns(problem) for d, (x, problem) in largest.items()}
        self._scratches = [Scratch([p for _, p in group], self._bases) for _ in range(4)]
        self._problems, device = self._scratches[0].problems, group[0][0].basis.device
        self._generator = torch.Generator(device).manual_seed(0)

    def fused(self, backend: Backend, is_stochastic: bool) -> Step:
        """Return the kernel's step, once it has agreed with the reference."""

        def launch(restores: Sequence[Job], step: Update) -> Step:
            jobs = [UpdateJob(j, 0, at if is_stochastic else None) for at, j in enumerate(restores)]
            run = backend.prepare_update(jobs, self._kind)
            return lambda keeps_the_jobs_alive=jobs: run(step)  # type: ignore[misc]

        shared = self._scratches[0].jobs(backend)
        for watched in self._scratches[0].passes():
            step = self._new_step(watched)
            restores = anchored(backend, shared, step.weights, watched)
            operands, precision = (step.weights, step.gradients, *step.state), self._kind.precision
            checks = [self._expectation([m[at] for m in operands], precision) for at in watched]
            launch(restores, step)()
            for check in checks:
                check()
        return launch(shared, self._new_step())

    def separate(self) -> Step:
        """Return the three steps, with torch's fastest AdamW between two kernels."""
        update = self._new_step()
        weights, gradients = update.weights, update.gradients
        projection = self._plan(gradients, lambda layer: layer.projecting_mode)
        restoration = self._plan(weights, lambda _: Mode.RESTORE)
        options = {"fused": True, "capturable": False, **self._kind.rule.options}

        def step() -> None:
            projection.run(gradients)
            self._kind.rule.unfused_step(update, options)
            restoration.run(weights)

        return step

    def _plan(self, matrices: Sequence[Tensor], mode: Callable[[Layer], Mode]) -> Plan:
        """Plan without `Plan.admit`, which would refuse matrices that take turns in a buffer."""
        plan, layers = Plan(), [self._layers[matrix.shape[1]] for matrix in matrices]
        work = {at: (layer, matrices[at], mode(layer)) for at, layer in enumerate(layers)}
        for at, route in choose_routes(work).items():
            plan.add(at, layers[at], route, self._scratches[0].shared_anchors(route.problem))
        return plan

    def _new_step(self, watched: Sequence[int] = ()) -> Update:
        """Return a step on fresh values, whose matrices in `watched` overlap no other."""
        matrices = []
        for scratch in self._scratches:
            scratch.buffer.uniform_(0.5, 1.5, generator=self._generator)
            pairs = zip(self._problems, scratch.tensors(watched), strict=True)
            matrices.append([problem.layout.view(tensor) for problem, tensor in pairs])
        steps = torch.full((len(self._problems),), _TRIAL_STEP, device=self._generator.device)
        return Update(matrices[0], matrices[1], matrices[2:], list(steps), [_TRIAL_GROUP])

    def _expectation(self, matrices: Sequence[Tensor], precision: str) -> Callable[[], None]:
        """Return a check of some vectors against the reference.

        They first get a large part in the span, so that a kernel which skips a product fails.
        """
        basis, picked = self._bases[matrices[0].shape[1]].double(), checked_vectors(matrices[0])
        width, rank = basis.shape
        anchor = reference.anchor(matrices[0][picked].double(), basis)
        for matrix in matrices[:2]:
            inside = basis.new_empty(len(picked), rank)
            inside.normal_(std=(width / rank) ** 0.5, generator=self._generator)
            matrix[picked] += (inside @ basis.T).to(matrix.dtype)
        w, g, m, v = (matrix[picked].double() for matrix in matrices)
        numbers = _TRIAL_GROUP._asdict()
        expected = reference.adamw_step(w, g, m, v, basis, anchor, step=_TRIAL_STEP, **numbers)

        def check() -> None:
            for matrix, wanted in zip((matrices[0], *matrices[2:]), expected, strict=True):
                error = (matrix[picked].double() - wanted).norm() / wanted.norm()
                # The squared gradient has twice the gradient's relative error.
                bound = 2 * _BOUNDS_OF_DTYPES.get(matrix.dtype, _BOUNDS[precision])
                require_within(error.item(), bound)

        return check
