"""Which backend serves a layer, and why."""

import os
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import count
from typing import NamedTuple

import torch

from gpm_fast._backends.autotune import NO_MEMORY, Candidate, autotuner
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import (
    Backend,
    BackendUnavailableError,
    Mode,
    Problem,
    packed_rows,
)
from gpm_fast._backends.precision import is_capturing, refuse_during_capture
from gpm_fast._backends.pytorch import TorchBackend, matrix_unit_dtypes
from gpm_fast._backends.registry import check_backend_name, find_backend
from gpm_fast._backends.rule import UpdateKind
from gpm_fast._backends.trials import (
    SMALLEST_RANK_FOR_BLAS,
    GramTrial,
    ProjectionTrial,
    Request,
    Trial,
    UpdateTrial,
    cpu_work,
    group_of,
)
from gpm_fast._timing import hardware

_TYPICAL = Problem(packed_rows(1024, 1024), torch.float32, True, 16, Mode.REMOVE)
_LARGEST_FUSED_RANK = 128  # Past it arithmetic limits a GPU, and the vendor's GEMM is at its peak.
_LEAST_TUNED_WORK = 1 << 26  # This takes a CPU a few milliseconds; less would not repay the timing.
_NARROW_SKETCH = 256
_calls_for_bases = count()  # Each of these has a chooser of its own.


class Choice(NamedTuple):
    backend: Backend
    reason: str

    @property
    def is_provisional(self) -> bool:
        return self.reason == NO_MEMORY


def requested_backend(name: str | None) -> tuple[str, str] | None:
    """Return the backend that the caller or the environment names, and which of them does."""
    source = "backend"
    if name is None:
        name, source = os.environ.get("GPM_FAST_BACKEND") or None, "GPM_FAST_BACKEND"
    if name is None:
        return None
    check_backend_name(name, source)
    return name, source


def gpu_backends(device: torch.device) -> list[str]:
    """Return the fused backends that a GPU's default may choose, in order of preference."""
    return ["cuda", "triton"] if device.type == "cuda" else []


class Offer(NamedTuple):
    """What one process would run."""

    request: tuple[str, str] | None
    instruction_sets: list[str]
    processor: str  # with its number of threads


class Chooser:
    """Chooses the backends for the layers on one device."""

    def __init__(self, name: str | None, device: torch.device) -> None:
        self._named: Choice | None = None
        self._torch = TorchBackend(device)
        self._device = device
        self._chosen: dict[Hashable, Choice] = {}
        self._attempt = 0
        self._attempts: dict[Hashable, int] = {}  # Each choice has the one that made it.
        self._loaded: list[Backend] | None = None
        self._blas_agrees = True  # whether it gives all processes the same bits
        self._request = request = requested_backend(name)
        uses_cpu = request is None or request[0] == "cpu"
        self._cpu = find_backend("cpu", device) if uses_cpu else "another backend is named"
        if request:
            self._named = Choice(self._backend(request[0]), f"named by {request[1]}")

    def offer(self) -> Offer:
        """Return what the other processes need to know for `accept`."""
        cpu = find_backend("cpu", self._device)
        sets = cpu.instruction_sets if isinstance(cpu, CpuBackend) else []
        usable = sets[sets.index(getattr(cpu, "isa", "")) :] if sets else []
        return Offer(self._request, usable, hardware(torch.device("cpu")))

    def accept(self, offers: Sequence[Offer]) -> None:
        """Take the first process's backend, with the best instructions that all processes have."""
        request, sets, _ = offers[0]
        common = [isa for isa in sets if all(isa in other.instruction_sets for other in offers)]
        self._cpu = find_backend("cpu", self._device) if common else "not every process has it"
        if isinstance(self._cpu, CpuBackend):
            self._cpu.isa = common[0]
        self._blas_agrees = len({offer.processor for offer in offers}) == 1
        self._chosen.clear()
        if request is None:
            self._named = None
        else:
            self._named = Choice(
                self._backend(request[0]), f"named by the first process's {request[1]}"
            )

    def start_attempt(self) -> bool:
        """Make the trials that found no memory due again, and return whether there are any."""
        self._attempt += 1
        return any(choice.is_provisional for choice in self._chosen.values())

    def check_dtype(self, label: str, dtype: torch.dtype) -> None:
        """Raise if the backend that was named has no kernel for `dtype`."""
        if self._named and dtype not in self._named.backend.dtypes:
            raise TypeError(
                f"{label}: backend {self._named.backend.name!r} has no kernel for dtype "
                f"{dtype}; backend 'torch' has"
            )

    def choose(self, requests: Sequence[Request], *, autotune: bool) -> list[Choice]:
        """Choose a backend for each of the layers that one call brings.

        The caller prepares one launch for each backend object. On a GPU each group of layers gets
        an object of its own, so those are the very launches that were checked and timed.
        """
        for label, problem, _ in requests:
            if self._named and (limit := self._named.backend.refusal(problem)):
                raise ValueError(f"{label}: backend {self._named.backend.name!r} {limit}")
        choices = [self._untuned(request.problem) for request in requests]
        tuned = [at for at, r in enumerate(requests) if autotune and self._is_tuned(r.problem)]
        for positions in self._groups(requests, tuned):
            choice = self._for_projection([requests[at] for at in positions])
            for at in positions:
                choices[at] = choice
        return choices

    def choose_fused(
        self, requests: Sequence[Request], kind: UpdateKind, *, autotune: bool
    ) -> list[Choice | str]:
        """Do as `choose` for the fused step. A layer that takes three steps gets the reason."""
        choices = [self._fused_by_rule(request.problem, kind) for request in requests]
        tuned = [at for at, choice in enumerate(choices) if isinstance(choice, Choice)]
        for positions in self._groups(requests, tuned if autotune and self._tunes_all else ()):
            group, fusing = [requests[at] for at in positions], self._fusing_backends(kind)[:1]
            trial = UpdateTrial(group, self._device, kind, partial(self._separate, group))
            choice = self._race(trial, [*fusing, self._torch])
            for at in positions:
                choices[at] = choice if choice.backend.fuses(kind.rule) else choice.reason
        return choices

    def for_bases(self, width: int, columns: int) -> Backend:
        """Return the backend that adds samples to a Gram matrix or a sketch, of width × columns."""
        if not self._tunes_all:
            return self._untuned(_TYPICAL).backend
        self._attempt = next(_calls_for_bases).bit_length()
        problem = _TYPICAL._replace(layout=packed_rows(1, width))
        trial = GramTrial(self._device, is_narrow=columns <= _NARROW_SKETCH)
        return self._race(trial, self._takers(problem)).backend

    def forecast(self, problem: Problem) -> tuple[str, str]:
        """Return the kernel and the reason, as far as they are known before any tensor has come."""
        backend, reason = self._untuned(problem)
        if self._is_tuned(problem) and self._tunes_all:
            return "not chosen yet", "the first call checks each kernel and keeps the fastest"
        if self._is_tuned(problem):
            reason += ", unless the first call finds BLAS faster"
        return backend.describe(problem), reason

    def summary(self) -> str:
        """Return the forecast for a typical layer, in one line."""
        return "; ".join(self.forecast(_TYPICAL))

    def _untuned(self, problem: Problem) -> Choice:
        """Return the backend that is named, or else the one that serves without autotuning."""
        if self._named:
            return self._named
        if problem.dtype == torch.float64:
            return Choice(self._torch, "the fused kernels have no fp64")
        if self._device.type != "cpu":
            return Choice(self._torch, "no fused kernel has been checked on this device")
        if not isinstance(self._cpu, CpuBackend):
            return Choice(self._torch, f"no cpu backend: {self._cpu}")
        if self._cpu.isa == "plain":
            return Choice(self._torch, "the C++ kernels have no SIMD for this processor")
        return Choice(self._cpu, "the default on a CPU")

    def _fused_by_rule(self, problem: Problem, kind: UpdateKind) -> Choice | str:
        backend, reason = self._untuned(problem)
        if self._tunes_all and problem.dtype != torch.float64:
            backend = next(iter(self._fusing_backends(kind)), backend)
            reason = "the first step checks this kernel, and keeps it if it is faster"
        if not backend.fuses(kind.rule):
            return f"backend {backend.name!r} has no kernel for the whole step"
        if limit := backend.update_refusal(problem, kind):
            return f"backend {backend.name!r} {limit}"
        if advice := backend.update_advice(problem, kind):
            is_needed = kind.rounds_stochastically(problem.dtype)
            return Choice(backend, "for stochastic rounding") if is_needed else advice
        return Choice(backend, reason)

    def _backend(self, name: str) -> Backend:
        found = self._cpu if name == "cpu" else find_backend(name, self._device)
        if isinstance(found, str):
            raise BackendUnavailableError(f"backend {name!r} cannot run on {self._device}: {found}")
        return found

    @property
    def _tunes_all(self) -> bool:
        """Whether this is a GPU's default, which trusts no kernel before it has checked it."""
        return not self._named and bool(gpu_backends(self._device))

    def _is_tuned(self, problem: Problem) -> bool:
        if self._named or problem.dtype == torch.float64:
            return False
        suits_blas = problem.rank >= SMALLEST_RANK_FOR_BLAS or problem.dtype in matrix_unit_dtypes(
            self._device
        )
        may_time = self._blas_agrees and not torch.are_deterministic_algorithms_enabled()
        return self._tunes_all or (
            suits_blas and may_time and self._untuned(problem).backend is self._cpu
        )

    def _candidates(self) -> list[Backend]:
        """Return the backends to tune among, in order of preference. The last is `torch`."""
        if not self._tunes_all:
            return [self._untuned(_TYPICAL).backend, self._torch]
        if self._loaded is None:
            tuner = autotuner(self._device, ProjectionTrial.work)
            self._loaded = [*tuner.load(gpu_backends(self._device)), self._torch]
        return self._loaded

    def _takers(self, problem: Problem) -> list[Backend]:
        return [
            b for b in self._candidates() if problem.dtype in b.dtypes and not b.refusal(problem)
        ]

    def _fusing_backends(self, kind: UpdateKind) -> list[Backend]:
        return [backend for backend in self._candidates() if backend.fuses(kind.rule)]

    def _groups(self, requests: Sequence[Request], positions: Iterable[int]) -> list[list[int]]:
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for at in positions:
            problem = requests[at].problem
            groups[group_of(problem), *self._takers(problem)].append(at)
        return list(groups.values())

    def _separate(self, group: Sequence[Request], mode: Mode) -> Backend:
        own = [request._replace(problem=request.problem._replace(mode=mode)) for request in group]
        return self._for_projection(own).backend

    def _for_projection(self, group: Sequence[Request]) -> Choice:
        trial = ProjectionTrial(group, self._device, self._tunes_all)
        if len(backends := self._takers(trial.costliest)) == 1:
            return Choice(self._torch, "no fused kernel takes this layer")
        if not self._tunes_all and cpu_work([r.problem for r in group]) < _LEAST_TUNED_WORK:
            return self._untuned(trial.costliest)
        if self._tunes_all and trial.costliest.rank > _LARGEST_FUSED_RANK:
            backends.insert(0, backends.pop())
        return self._race(trial, backends, group[0].label)

    def _race(self, trial: Trial, backends: Sequence[Backend], label: str = "") -> Choice:
        """Return the fastest of the backends that pass the trial, as an object of its own."""
        named = {trial.name(backend): backend for backend in backends}
        key = f"{trial.key}, among {sorted(named)}"
        question = (trial.work, key, torch.are_deterministic_algorithms_enabled())
        known, attempt = self._chosen.get(question), self._attempt
        is_due = known and known.is_provisional and self._attempts[question] < attempt
        if not known or (is_due and not is_capturing()):
            refuse_during_capture(label or trial.work, self._device)
            candidates = {
                n: Candidate(trial.kernel(b), partial(trial.checked_step, b))
                for n, b in named.items()
            }
            fallback = trial.name(self._torch)
            name, reason = autotuner(self._device, trial.work).fastest(
                key, candidates, fallback, trial.why_untimed, attempt
            )
            winner = self._torch if name == fallback else self._backend(name)
            self._chosen[question], self._attempts[question] = Choice(winner, reason), attempt
        return self._chosen[question]
