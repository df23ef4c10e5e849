"""The default where no rule can know: each candidate is checked, and the fastest one is kept."""

import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from gpm_fast._backends.interface import (
    Backend,
    BackendBrokenError,
    BackendUnavailableError,
    Problem,
)
from gpm_fast._backends.registry import make_backend
from gpm_fast._projection.choice_cache import ChoiceCache, Seconds
from gpm_fast._projection.subspace import Subspace
from gpm_fast._projection.trial import Trial, allows_tf32
from gpm_fast._timing import race
from gpm_fast._warnings import GPMWarning

# Past it arithmetic limits the speed, and the vendor's GEMM is at its peak.
_LARGEST_FUSED_RANK = 128
_ROUNDS = 5


class Choice(NamedTuple):
    backend: Backend
    reason: str


class Contest:
    """For one device. `names` are the fused candidates, likeliest first; `torch` always runs."""

    def __init__(self, device: torch.device, names: Sequence[str]) -> None:
        self._device = device
        self._names = [*names, "torch"]
        self._failures: dict[str, str] = {}
        self._choices: dict[tuple[str, bool], Choice] = {}

    def decide(self, problem: Problem, subspace: Subspace, layers: int) -> Choice:
        candidates = self._candidates(problem)
        if len(candidates) == 1:
            return Choice(candidates[0], self._with_failures("no fused kernel takes this layer"))
        by_rule = torch.are_deterministic_algorithms_enabled()
        known = self._choices.get((self._key(problem, candidates), by_rule))
        if known:
            return known
        try:
            with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
                trial = Trial(problem, subspace.columns(problem, torch.float32), layers)
                hold = self._follow_rule if by_rule else self._follow_clock
                backend, reason = hold(trial, problem, candidates)
        except torch.OutOfMemoryError:
            return Choice(candidates[-1], "there was no memory to check the fused kernels")
        choice = Choice(backend, self._with_failures(reason))
        self._choices[self._key(problem, self._candidates(problem)), by_rule] = choice
        return choice

    def _follow_rule(self, trial: Trial, problem: Problem, candidates: list[Backend]) -> Choice:
        order = candidates if problem.rank <= _LARGEST_FUSED_RANK else candidates[-1:]
        backend = next(backend for backend in order if self._check(trial, backend))
        return Choice(backend, "checked, and chosen by rule as deterministic algorithms are on")

    def _follow_clock(self, trial: Trial, problem: Problem, candidates: list[Backend]) -> Choice:
        cache, by_name = (
            ChoiceCache(self._device),
            {backend.name: backend for backend in candidates},
        )
        seconds = cache.get(self._key(problem, candidates))
        if seconds.keys() == by_name.keys():
            winner = by_name[min(seconds, key=seconds.__getitem__)]
            if self._check(trial, winner):
                return Choice(winner, f"checked, and fastest in an earlier run {_listed(seconds)}")
            del by_name[winner.name]
        steps = {name: step for name, one in by_name.items() if (step := self._check(trial, one))}
        seconds = race(steps, self._device, _ROUNDS, budget=0.05)
        cache.put(self._key(problem, [by_name[name] for name in steps]), seconds)
        winner = by_name[min(seconds, key=seconds.__getitem__)]
        return Choice(winner, f"checked, and fastest {_listed(seconds)}")

    def _check(self, trial: Trial, backend: Backend) -> Callable[[], None] | None:
        try:
            return trial.checked_step(backend)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # compilers and drivers raise errors of every kind
            if backend.name == "torch":
                raise RuntimeError(f"PyTorch's own mm fails on {self._device}: {error}") from error
            self._give_up(backend.name, error)
            return None

    def _candidates(self, problem: Problem) -> list[Backend]:
        found = []
        for name in (name for name in self._names if name not in self._failures):
            try:
                backend = make_backend(name, self._device)
            except BackendBrokenError as error:
                self._give_up(name, error)
            except BackendUnavailableError:
                continue
            else:
                if problem.dtype in backend.dtypes and not backend.refusal(problem):
                    found.append(backend)
        return found

    def _give_up(self, name: str, error: Exception) -> None:
        self._failures[name] = f"{type(error).__name__}: {error}"
        message = f"backend {name!r} is not used on {self._device}: {self._failures[name]}"
        warnings.warn(message, GPMWarning, stacklevel=2)

    def _with_failures(self, reason: str) -> str:
        return "; ".join([reason, *(f"{name} failed" for name in self._failures)])

    def _key(self, problem: Problem, candidates: Sequence[Backend]) -> str:
        """Ranks that fill the same tiles form one class, or each layer would hold a contest."""
        (count, width, _, transposed), dtype, aligned, rank, mode = problem
        top = max(16, 1 << (rank - 1).bit_length())
        kernels = ", ".join(backend.describe(problem) for backend in candidates)
        flags = f"{transposed=} {aligned=} tf32={allows_tf32(self._device)}"
        return f"{mode.name} {count}×{width} k≤{top} {dtype} {flags}: {kernels}"


def _listed(seconds: Seconds) -> str:
    ranked = sorted(seconds, key=seconds.__getitem__)
    return "[" + ", ".join(f"{name} {seconds[name] * 1e3:.3g} ms" for name in ranked) + "]"
