"""Which backend serves a layer, and why."""

import os
from functools import cache

import torch

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Backend, BackendUnavailableError, Mode, Problem
from gpm_fast._backends.registry import check_backend_name, find_backend
from gpm_fast._backends.torch_ops import TorchBackend, matrix_unit_dtypes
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


class Chooser:
    """For `layers` layers on one device."""

    def __init__(self, name: str | None, device: torch.device, layers: int = 1) -> None:
        self._named: Choice | None = None
        self._torch = TorchBackend(device)
        self._device = device
        self._layers = layers
        self._chosen: dict[tuple[Problem, bool], Choice] = {}
        if request := requested_backend(name):
            name, source = request
            found = find_backend(name, device)
            if isinstance(found, str):
                raise BackendUnavailableError(f"backend {name!r} cannot run on {device}: {found}")
            self._named = Choice(found, f"named by {source}")
        else:
            self._cpu = find_backend("cpu", device)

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
            self._chosen[key] = contest_on(self._device).decide(problem, subspace, self._layers)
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
