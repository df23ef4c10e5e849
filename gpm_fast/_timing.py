"""Timings, and what they were made on.

Steps are timed in turns, so that a change in the machine's load affects them all alike.
"""

import math
import platform
import re
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch

import gpm_fast

K = TypeVar("K")
Step = Callable[[], object]

_FEWEST_ROUNDS = 3
_GPU_REPEATS = 3


def seconds(step: Step, device: torch.device) -> float:
    """Return the time of one run of `step`, the device's work included."""
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        with torch.cuda.device(device):
            step()  # the stream is busy when the clock starts, as it is in training
            start.record()
            for _ in range(_GPU_REPEATS):
                step()
            end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / _GPU_REPEATS
    began = time.perf_counter()
    step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter() - began


def race(
    steps: Mapping[K, Step], device: torch.device, rounds: int, budget: float
) -> dict[K, float]:
    """Return each step's median time."""
    return {name: median(times) for name, times in laps(steps, device, rounds, budget).items()}


def laps(
    steps: Mapping[K, Step],
    device: torch.device,
    rounds: int,
    budget: float,
    cutoff: float = math.inf,
) -> dict[K, list[float]]:
    """Return each step's times.

    A step sits out the later rounds once it has used `budget` seconds, or while it is `cutoff`
    times slower than the first step.
    """
    times: dict[K, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        seconds(step, device)  # packing, compiling and first touches
    for done in range(rounds):
        for name, step in steps.items():
            if done and min(times[name]) > cutoff * min(next(iter(times.values()))):
                continue
            if done < _FEWEST_ROUNDS or sum(times[name]) < budget:
                times[name].append(seconds(step, device))
    return times


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text(encoding="utf-8"))
    name = named[1] if named else platform.processor() or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {"gpm_fast": gpm_fast.__version__, "python": platform.python_version()}
    found["torch"] = str(torch.__version__)
    return found | {dist.name: dist.version for dist in metadata.distributions(name="triton")}
