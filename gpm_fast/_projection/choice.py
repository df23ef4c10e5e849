"""Which backend serves a layer, and why."""

import os
from typing import NamedTuple

import torch

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.interface import Backend, BackendUnavailableError, Mode, Problem
from gpm_fast._backends.registry import check_backend_name, find_backend
from gpm_fast._backends.torch_ops import TorchBackend
from gpm_fast._projection.layout import packed_rows
from gpm_fast._projection.subspace import Subspace


class Choice(NamedTuple):
    backend: Backend
    reason: str


def requested_backend(name: str | None) -> tuple[str, str] | None:
    """The backend that the caller or the environment names, and which of them does."""
    source = "backend"
    if name is None:
        name, source = os.environ.get("GPM_FAST_BACKEND") or None, "GPM_FAST_BACKEND"
    if name is None:
        return None
    check_backend_name(name, source)
    return name, source


class Chooser:
    """For the layers on one device."""

    def __init__(self, name: str | None, device: torch.device) -> None:
        self._named: Choice | None = None
        self._torch = TorchBackend(device)
        self._device = device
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
        return self.forecast(problem)

    def forecast(self, problem: Problem) -> Choice:
        if self._named:
            return self._named
        if problem.dtype == torch.float64:
            return Choice(self._torch, "the fused kernels have no fp64")
        if self._device.type != "cpu":
            return Choice(self._torch, "no fused kernel has been proven on this device")
        if not isinstance(self._cpu, CpuBackend):
            return Choice(self._torch, f"no cpu backend: {self._cpu}")
        if self._cpu.isa == "plain":
            return Choice(self._torch, "the C++ kernels have no SIMD for this processor")
        return Choice(self._cpu, "the default on a CPU")

    def summary(self) -> str:
        typical = Problem(packed_rows(1024, 1024), torch.float32, True, 16, Mode.REMOVE)
        backend, reason = self.forecast(typical)
        return f"{backend.describe(typical)}; {reason}"
