"""Which backend serves a layer, and why."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch

from gpm_fast._backends.autotune import Candidate, autotuner
from gpm_fast._backends.autotune import Choice as Choice
from gpm_fast._backends.capture import refuse_during_capture
from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import (
    Backend,
    BackendUnavailableError,
    Mode,
    Problem,
    packed_rows,
)
from gpm_fast._backends.pytorch import TorchBackend, allows_tf32, matrix_unit_dtypes
from gpm_fast._backends.registry import check_backend_name, find_backend
from gpm_fast._backends.self_check import Scratch
from gpm_fast._machine import hardware
from gpm_fast._timing import Step

_TYPICAL = Problem(packed_rows(1024, 1024), torch.float32, True, 16, Mode.REMOVE)
_LARGEST_FUSED_RANK = 128  # past it arithmetic limits a GPU, and the vendor's GEMM is at its peak
_VECTORS_THAT_FILL_A_GPU = 1 << 16

# On a CPU the work is counted in multiply-adds of one product.
_SMALLEST_RANK_FOR_BLAS = 32  # below it memory limits, and BLAS makes one more pass
_LEAST_TUNED_WORK = 1 << 26  # a few milliseconds; less would not repay the timing
_SAMPLE_WORK = 1 << 30
_SAMPLE_VECTORS = 1024  # BLAS is slower on fewer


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


class Request(NamedTuple):
    """A layer that needs a backend."""

    label: str
    problem: Problem
    columns: Callable[[], torch.Tensor]  # returns what a kernel would pack, in fp32


class Chooser:
    """Chooses the backends for the layers on one device."""

    def __init__(self, name: str | None, device: torch.device) -> None:
        self._named: Choice | None = None
        self._torch = TorchBackend(device)
        self._device = device
        self._chosen: dict[tuple[str, bool], Choice] = {}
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
        choices = [self.untuned(request.problem) for request in requests]
        tuned = [at for at, r in enumerate(requests) if autotune and self._is_tuned(r.problem)]
        backends = self._backends_to_tune() if tuned else []
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for at in tuned:
            problem = requests[at].problem
            takers = [b.name for b in backends if _takes(b, problem)]
            groups[_kind(problem), *takers].append(at)
        for positions in groups.values():
            choice = self._for_group([requests[at] for at in positions], backends)
            for at in positions:
                choices[at] = choice
        return choices

    def forecast(self, problem: Problem) -> tuple[str, str]:
        """Return the kernel and the reason, as far as they are known before any tensor has come."""
        backend, reason = self.untuned(problem)
        if self._is_tuned(problem) and gpu_backends(self._device):
            return "not chosen yet", "the first call checks each kernel and keeps the fastest"
        if self._is_tuned(problem):
            reason += ", unless the first call finds BLAS faster"
        return backend.describe(problem), reason

    def summary(self) -> str:
        """Return the forecast for a typical layer, in one line."""
        return "; ".join(self.forecast(_TYPICAL))

    def usual_backend(self) -> Backend:
        """Return the backend that serves fp32 without autotuning."""
        return self.untuned(_TYPICAL).backend

    def untuned(self, problem: Problem) -> Choice:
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

    @property
    def is_named(self) -> bool:
        return self._named is not None

    def _backend(self, name: str) -> Backend:
        found = self._cpu if name == "cpu" else find_backend(name, self._device)
        if isinstance(found, str):
            raise BackendUnavailableError(f"backend {name!r} cannot run on {self._device}: {found}")
        return found

    def _is_tuned(self, problem: Problem) -> bool:
        if self._named or problem.dtype == torch.float64:
            return False
        if gpu_backends(self._device):
            return True
        return (
            self.untuned(problem).backend is self._cpu
            and self._blas_agrees
            and not torch.are_deterministic_algorithms_enabled()
            and (
                problem.rank >= _SMALLEST_RANK_FOR_BLAS
                or problem.dtype in matrix_unit_dtypes(self._device)
            )
        )

    def _backends_to_tune(self) -> list[Backend]:
        if names := gpu_backends(self._device):
            return autotuner(self._device, "the projection").load([*names, "torch"])
        return [self.usual_backend(), self._torch]

    def _for_group(self, requests: Sequence[Request], backends: Sequence[Backend]) -> Choice:
        problems = [request.problem for request in requests]
        costliest = max(problems, key=lambda problem: problem.rank)
        backends = [backend for backend in backends if _takes(backend, costliest)]
        if len(backends) == 1:
            return Choice(self._torch, "no fused kernel takes this layer")
        on_gpu = bool(gpu_backends(self._device))
        if not on_gpu and sum(map(_work, problems)) < _LEAST_TUNED_WORK:
            return self.untuned(costliest)
        if on_gpu and costliest.rank > _LARGEST_FUSED_RANK:
            backends.insert(0, backends.pop())
        key = f"{_kind(costliest)} tf32={allows_tf32(self._device)}, {_size(problems, on_gpu)}"
        by_rule = torch.are_deterministic_algorithms_enabled()
        if (key, by_rule) not in self._chosen:
            refuse_during_capture(requests[0].label, self._device)
            scratch = cache(partial(_scratch, requests, on_gpu))

            def check(backend: Backend) -> Step:
                return scratch().checked_step(backend)

            name, reason = autotuner(self._device, "the projection").fastest(
                key, {b.name: Candidate(b.describe(costliest), partial(check, b)) for b in backends}
            )
            winner = self._torch if name == "torch" else self._backend(name)
            self._chosen[key, by_rule] = Choice(winner, reason)
        return self._chosen[key, by_rule]


def _takes(backend: Backend, problem: Problem) -> bool:
    return problem.dtype in backend.dtypes and not backend.refusal(problem)


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _work(problem: Problem) -> int:
    return problem.layout.count * problem.layout.width * max(problem.rank, _SMALLEST_RANK_FOR_BLAS)


def _kind(problem: Problem) -> str:
    """Return what the layers of a group have in common. Their shapes may differ."""
    (_, _, _, transposed), dtype, aligned, rank, mode = problem
    job = "restore" if mode in (Mode.RESTORE, Mode.ANCHOR) else "project"
    return f"{job} k≤{max(16, _power_of_two(rank))} {dtype} {transposed=} {aligned=}"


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


def _scratch(requests: Sequence[Request], on_gpu: bool) -> Scratch:
    """Return scratch data for a group. Each width takes the basis of its largest rank."""
    problems = [request.problem for request in requests]
    problems = problems if on_gpu else _sample(problems)
    largest = {r.problem.layout.width: r for r in sorted(requests, key=lambda r: r.problem.rank)}
    widths = {problem.layout.width for problem in problems}
    return Scratch(problems, {width: largest[width].columns() for width in widths})


def _sample(problems: Sequence[Problem]) -> list[Problem]:
    """Return a part of a CPU's work that is quick to time. Its kernels have only one form."""
    share, sample = min(1, _SAMPLE_WORK / sum(map(_work, problems))), []
    by_shape = Counter(problem.layout[:2] for problem in problems)
    for (count, width), problem in {problem.layout[:2]: problem for problem in problems}.items():
        vectors = max(_SAMPLE_VECTORS, round(share * count * by_shape[count, width]))
        layout = problem.layout._replace(count=min(count, vectors + -vectors % 8))
        layers = min(by_shape[count, width], max(1, vectors // count))
        sample += [problem._replace(layout=layout)] * layers
    return sample
