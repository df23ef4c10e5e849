"""Which backend serves a layer, and why."""

import os
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Backend, BackendUnavailableError, Mode, Problem
from gpm_fast._backends.registry import check_backend_name, find_backend
from gpm_fast._backends.torch_ops import TorchBackend, matrix_unit_dtypes
from gpm_fast._peers import first_come, is_distributed
from gpm_fast._projection.capture import refuse_during_capture
from gpm_fast._projection.contest import Choice, Contest
from gpm_fast._projection.layout import packed_rows
from gpm_fast._projection.subspace import Subspace

_TYPICAL = Problem(packed_rows(1024, 1024), torch.float32, True, 16, Mode.REMOVE)
_FEWEST_FOR_MATRIX_UNITS = 1 << 18  # elements; below it, PyTorch's calls cost more than the work


def requested_backend(name: str | None) -> tuple[str, str] | None:
    """The backend that the caller or the environment names, and which of them does."""
    source = "backend"
    if name is None:
        name, source = os.environ.get("GPM_FAST_BACKEND") or None, "GPM_FAST_BACKEND"
    if name is None:
        return None
    check_backend_name(name, source)
    return name, source


def is_contested(device: torch.device, problem: Problem) -> bool:
    if device.type != "cpu":
        return device.type == "cuda"
    return (
        problem.dtype in matrix_unit_dtypes(device)
        and problem.mode is not Mode.RESTORE
        and problem.layout.count * problem.layout.width >= _FEWEST_FOR_MATRIX_UNITS
    )


@cache
def contest_on(device: torch.device) -> Contest:
    return Contest(device, ["cpu"] if device.type == "cpu" else ["cuda", "triton"])


class Offer(NamedTuple):
    """What one rank would run."""

    request: tuple[str, str] | None
    instruction_sets: list[str]


class Chooser:
    """For `layers` layers on one device."""

    def __init__(self, name: str | None, device: torch.device, layers: int = 1) -> None:
        self._named: Choice | None = None
        self._torch = TorchBackend(device)
        self._device = device
        self._layers = layers
        self._chosen: dict[tuple[Problem, bool], Choice] = {}
        self._request = request = requested_backend(name)
        uses_cpu = request is None or request[0] == "cpu"
        self._cpu = find_backend("cpu", device) if uses_cpu else "another backend is named"
        if request:
            self._named = Choice(self._backend(request[0]), f"named by {request[1]}")

    def offer(self) -> Offer:
        cpu = find_backend("cpu", self._device)
        sets = cpu.instruction_sets if isinstance(cpu, CpuBackend) else []
        return Offer(self._request, sets[sets.index(getattr(cpu, "isa", "")) :] if sets else [])

    def accept(self, offers: Sequence[Offer]) -> None:
        """The first rank's backend, with the best instructions that every rank has."""
        request, sets = offers[0]
        common = [isa for isa in sets if all(isa in other.instruction_sets for other in offers)]
        self._cpu = find_backend("cpu", self._device) if common else "not every rank has it"
        if isinstance(self._cpu, CpuBackend):
            self._cpu.isa = common[0]
        if request is None:
            self._named = None
        else:
            self._named = Choice(
                self._backend(request[0]), f"named by the first rank's {request[1]}"
            )

    def check_dtype(self, label: str, dtype: torch.dtype) -> None:
        if self._named and dtype not in self._named.backend.dtypes:
            raise TypeError(
                f"{label}: backend {self._named.backend.name!r} has no kernel for dtype "
                f"{dtype}; backend 'torch' has"
            )

    def choose(self, label: str, problem: Problem, subspace: Subspace) -> Choice:
        if self._named and (limit := self._named.backend.refusal(problem)):
            raise ValueError(f"{label}: backend {self._named.backend.name!r} {limit}")
        # A trusted basis serves one call, which would not repay a contest.
        if self._named or subspace.trusted or not is_contested(self._device, problem):
            return self._by_rule(problem)
        key = (problem, torch.are_deterministic_algorithms_enabled())
        if key not in self._chosen:
            refuse_during_capture(label, self._device)
            self._chosen[key] = self._by_contest(problem, subspace)
        return self._chosen[key]

    def forecast(self, problem: Problem) -> tuple[str, str]:
        """The kernel and the reason, as far as they are known before any tensor has come."""
        if not self._named and is_contested(self._device, problem):
            return "not chosen yet", "the first call checks each kernel and keeps the fastest"
        backend, reason = self._by_rule(problem)
        return backend.describe(problem), reason

    def summary(self) -> str:
        return "; ".join(self.forecast(_TYPICAL))

    def usual_backend(self) -> Backend:
        """For fp32, and without a contest."""
        return self._by_rule(_TYPICAL).backend

    def _backend(self, name: str) -> Backend:
        found = self._cpu if name == "cpu" else find_backend(name, self._device)
        if isinstance(found, str):
            raise BackendUnavailableError(f"backend {name!r} cannot run on {self._device}: {found}")
        return found

    def _by_contest(self, problem: Problem, subspace: Subspace) -> Choice:
        """Clocks disagree, and replicas that took different kernels would drift apart."""
        contest = contest_on(self._device)
        if not is_distributed():
            return contest.decide(problem, subspace, self._layers)

        def answer() -> str:
            backend, reason = contest.decide(problem, subspace, self._layers)
            return f"{backend.name} {reason}, on rank {torch.distributed.get_rank()}"

        by_rule = torch.are_deterministic_algorithms_enabled()
        found = first_come(f"kernel/{self._device.type} {by_rule} {problem}", answer)
        name, _, reason = (found or "torch the contest failed on another rank").partition(" ")
        if name == "cpu" and isinstance(self._cpu, str):
            return self._by_rule(problem)
        return Choice(self._backend(name), reason)

    def _by_rule(self, problem: Problem) -> Choice:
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
