"""A fixed sample of a weight's values, which shows whether it was changed between steps."""

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

import torch
from torch import Tensor

from gpm_fast._projection.shards import local_part

Fingerprint = Tensor | bytes
"""As bytes, which autocast leaves alone and in which a NaN equals itself."""

_SAMPLE_SIZE = 64


def fingerprints(weights: Mapping[int, Tensor]) -> dict[int, Fingerprint]:
    taken: dict[int, Fingerprint] = {}  # the regions of one weight share theirs
    for weight in weights.values():
        if id(weight) not in taken:
            taken[id(weight)] = _fingerprint(local_part(weight).detach())
    return {index: taken[id(weight)] for index, weight in weights.items()}


def differing(pairs: Mapping[int, tuple[Fingerprint, Fingerprint]]) -> set[int]:
    """The keys whose two fingerprints differ, with one wait for each device."""
    groups: defaultdict[object, dict[int, tuple[Tensor, Tensor]]] = defaultdict(dict)
    found = set()
    for index, (now, then) in pairs.items():
        if isinstance(now, Tensor) and isinstance(then, Tensor):
            groups[now.device, len(now)][index] = now, then
        elif type(now) is not type(then) or now != then:
            found.add(index)
    for group in groups.values():
        nows, thens = map(torch.stack, zip(*group.values(), strict=True))
        flags = (nows != thens).any(dim=1).tolist()
        found |= {index for index, flag in zip(group, flags, strict=True) if flag}
    return found


def _fingerprint(weight: Tensor) -> Fingerprint:
    sample = weight.take(_positions(weight.numel(), weight.device)).view(torch.uint8)
    # Bytes compare without a call into torch, which a small model's step would feel.
    return sample.numpy().tobytes() if sample.is_cpu else sample


@lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> Tensor:
    """Steps of the golden ratio spread evenly over rows and columns, whatever the shape."""
    spread = [int(i * 0.6180339887498949 % 1 * size) for i in range(_SAMPLE_SIZE if size else 0)]
    return torch.tensor(spread, dtype=torch.int64, device=device)
