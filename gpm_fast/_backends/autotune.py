"""The autotuner: it checks each candidate against the reference, and keeps the fastest sound one.

It knows nothing of the work itself, so the projection, the bases and the whole step all use it.
"""

import hashlib
import json
import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from gpm_fast._backends.interface import Backend, BackendBrokenError, BackendUnavailableError
from gpm_fast._backends.registry import make_backend
from gpm_fast._distributed.group import first_come, is_distributed
from gpm_fast._timing import Step, hardware, laps, versions
from gpm_fast._utils import replacing
from gpm_fast._warnings import GPMWarning

_MARGIN = 1.03  # a smaller lead may be noise, and leaves the choice with the preferred candidate
_MEMORY_ERRORS = (torch.OutOfMemoryError, MemoryError)
NO_MEMORY = "there was no memory to check the kernels, so a later call tries again"
Seconds = dict[str, float]  # by candidate


class Candidate(NamedTuple):
    """One way to do some work."""

    kernel: str  # describes its configuration, so that times on disk are not taken for another's
    check: Callable[[], Step]  # raises if it disagrees with the reference; returns the step to time


class Autotuner:
    """The choices for one kind of work on one device. `work` names the kind in warnings."""

    def __init__(self, device: torch.device, work: str) -> None:
        self._device, self._work = device, work
        self._failed: list[str] = []
        self._answers: dict[tuple[str, int], tuple[str, str]] = {}

    def load(self, names: Iterable[str]) -> list[Backend]:
        """Return those backends that the device can run. A broken one warns; an absent one not."""
        found = []
        for name in names:
            try:
                found.append(make_backend(name, self._device))
            except BackendBrokenError as error:
                self._reject(name, error)
            except BackendUnavailableError:
                pass
        return found

    def fastest(
        self,
        key: str,
        candidates: Mapping[str, Candidate],
        fallback: str = "torch",
        why_untimed: str = "",
        attempt: int = 0,
    ) -> tuple[str, str]:
        """Return the name of the candidate to use, and the reason.

        Work with equal keys gets one answer, in all of a job's processes. Candidates come in order
        of preference: with deterministic algorithms on, or another reason in `why_untimed`, the
        first sound one wins. `fallback` serves where there is no memory for the checks, and the
        reason is then `NO_MEMORY`. Among processes that holds until a later `attempt`.
        """
        is_deterministic = torch.are_deterministic_algorithms_enabled()
        by_rule = "as deterministic algorithms are on" if is_deterministic else why_untimed
        question = f"autotune/{self._device.type} {self._work} {by_rule} {key}"
        asked = (question, attempt * is_distributed())
        if asked not in self._answers:
            answer, tune = None, partial(self._tune, key, candidates, by_rule)
            with suppress(*_MEMORY_ERRORS):
                answer = _once_for_all(question, attempt, tune) if is_distributed() else tune()
            if not answer:
                return fallback, NO_MEMORY
            self._answers[asked] = answer
        name, reason = self._answers[asked]
        return name, "; ".join([reason, *(f"{failed} failed" for failed in self._failed)])

    def _tune(self, key: str, candidates: Mapping[str, Candidate], by_rule: str) -> tuple[str, str]:
        def usable() -> list[str]:
            if names := [name for name in candidates if name not in self._failed]:
                return names
            raise RuntimeError(f"no kernel for {self._work} passes its check on {self._device}")

        def disk_key() -> str:
            return f"{self._work}, {key}: " + ", ".join(candidates[n].kernel for n in usable())

        with torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            while by_rule:
                if self._check(name := usable()[0], candidates[name]):
                    return name, f"checked, and chosen by rule {by_rule}"
            disk = TimingCache(self._device)
            if list(seconds := disk.get(disk_key())) == usable():
                name, listed = _ranked(seconds)
                if self._check(name, candidates[name]):
                    return name, f"checked, and fastest in an earlier run {listed}"
            steps = {n: step for n in usable() if (step := self._check(n, candidates[n]))}
            times = laps(steps, self._device, rounds=7, budget=0.1, cutoff=2)
        # A busy machine only ever adds time, so the best lap is the truest.
        seconds = {name: min(times[name]) for name in usable()}
        # Runs that started together take the first one's times, so that later runs repeat them all.
        if list(earlier := disk.get(disk_key())) == usable():
            seconds = earlier
        disk.put(disk_key(), seconds)
        name, listed = _ranked(seconds)
        return name, f"checked, and fastest {listed}"

    def _check(self, name: str, candidate: Candidate) -> Step | None:
        try:
            return candidate.check()
        except _MEMORY_ERRORS:
            raise
        except Exception as error:  # compilers and drivers raise errors of every kind
            self._reject(name, error)
            return None

    def _reject(self, name: str, error: Exception) -> None:
        if name not in self._failed:
            self._failed.append(name)
            self._answers = {q: answer for q, answer in self._answers.items() if answer[0] != name}
            message = f"backend {name!r} is not used for {self._work} on {self._device}"
            warnings.warn(f"{message}: {type(error).__name__}: {error}", GPMWarning, stacklevel=2)


@cache
def autotuner(device: torch.device, work: str) -> Autotuner:
    """Return the process's one autotuner for this work."""
    return Autotuner(device, work)


def _once_for_all(
    question: str, attempt: int, tune: Callable[[], tuple[str, str]]
) -> tuple[str, str] | None:
    """Let one process tune for all, since replicas that took different kernels would drift.

    The earliest attempt that succeeded holds, so it does not matter which ones a process has made.
    """

    @cache
    def answer() -> str:
        with suppress(*_MEMORY_ERRORS):
            name, reason = tune()
            return f"{name}\n{reason}, in process {torch.distributed.get_rank()}"
        return ""

    answers = (first_come(f"{question}/{number}", answer) for number in range(attempt + 1))
    name, _, reason = next(filter(None, answers), "").partition("\n")
    return (name, reason) if name else None


def _ranked(seconds: Mapping[str, float]) -> tuple[str, str]:
    """Return the winner, and all the times in words."""
    winner = next(name for name in seconds if seconds[name] <= _MARGIN * min(seconds.values()))
    order = sorted(seconds, key=seconds.__getitem__)
    return winner, "[" + ", ".join(f"{name} {seconds[name] * 1e3:.3g} ms" for name in order) + "]"


class TimingCache:
    """The times on disk. They are only hints, so a file that fails to open does no harm."""

    def __init__(self, device: torch.device) -> None:
        self._owner = {"hardware": hardware(device), "versions": versions()}
        digest = hashlib.sha256(json.dumps(self._owner).encode()).hexdigest()[:16]
        base = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "gpm_fast")
        self._path = Path(os.environ.get("GPM_FAST_CACHE_DIR") or base, f"choices-{digest}.json")

    def get(self, key: str) -> Seconds:
        entry = self._read().get(key)
        if isinstance(entry, dict) and all(type(t) is float and t > 0 for t in entry.values()):
            return entry
        return {}

    def put(self, key: str, seconds: Seconds) -> None:
        text = json.dumps(self._owner | {"seconds": self._read() | {key: seconds}}, indent=1)
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(self._path) as draft:
                draft.write_text(text, encoding="utf-8")

    def _read(self) -> dict[str, object]:
        try:
            return dict(json.loads(self._path.read_bytes())["seconds"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return {}
