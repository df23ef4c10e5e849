"""Times contenders in turns, so that a machine's changing mood meets them all alike."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import TypeVar

import torch

K = TypeVar("K")

_FEWEST_ROUNDS = 3
_GPU_REPEATS = 3


def seconds(step: Callable[[], object], device: torch.device) -> float:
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
    steps: Mapping[K, Callable[[], object]], device: torch.device, rounds: int, budget: float
) -> dict[K, float]:
    """Each step's median time."""
    return {name: median(times) for name, times in laps(steps, device, rounds, budget).items()}


def laps(
    steps: Mapping[K, Callable[[], object]], device: torch.device, rounds: int, budget: float
) -> dict[K, list[float]]:
    """Each step's times. One that has used `budget` seconds sits out the later rounds."""
    times: dict[K, list[float]] = {name: [] for name in steps}
    for step in steps.values():
        seconds(step, device)  # packing, compiling and first touches
    for done in range(rounds):
        for name, step in steps.items():
            if done < _FEWEST_ROUNDS or sum(times[name]) < budget:
                times[name].append(seconds(step, device))
    return times
