"""A sample of many tensors' values, which shows whether they were changed between steps."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gpm_fast._projection.checks import extent, fits_storage
from gpm_fast._torch_compat import memory_view

SAMPLE_SIZE = 64
_TURNS = 16
_FORM = attrgetter("shape", "dtype")


class Sampler:
    """Gathers from all the tensors of one dtype and device in a single launch, by address.

    The first `varied` tensors show other values at each turn, so that a change which is made at
    every step, but only to a few entries, is seen in time.
    """

    def __init__(self, varied: int) -> None:
        self._varied, self._turn = varied, 0
        self._places: object = None
        self._gathers: list[tuple[Tensor, Tensor]] = []
        self._order: Tensor | None = None

    def follow(self, tensors: Sequence[Tensor]) -> bool:
        """Find the tensors where they now lie, and return whether any has moved or been cast."""
        places = list(map(Tensor.data_ptr, tensors)), list(map(_FORM, tensors))
        if places == self._places:
            return False
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for at, tensor in enumerate(tensors):
            shared = (tensor.device, tensor.dtype, tensor.data_ptr() % tensor.itemsize)
            groups[shared if _has_addresses(tensor) else at].append(at)
        self._gathers = [
            _gather([tensors[at] for at in group], np.array(group) < self._varied)
            for group in groups.values()
        ]
        order = np.argsort([at for group in groups.values() for at in group])
        self._order = _upload(order, self._gathers[0][1].device) if len(groups) > 1 else None
        self._places = places
        return True

    def take_next_turn(self) -> None:
        self._turn = (self._turn + 1) % _TURNS

    def gather(self) -> Tensor:
        """Return a row of values for each tensor. Call it right after `follow`."""
        parts = [memory.take(offsets[self._turn]) for memory, offsets in self._gathers]
        if self._order is None:
            return parts[0]
        device = self._order.device
        parts = [p.to(device, torch.float32, non_blocking=device.type == "cuda") for p in parts]
        return torch.cat(parts).index_select(0, self._order)


def _has_values(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and fits_storage(tensor, extent(tensor))


def _has_addresses(tensor: Tensor) -> bool:
    return tensor.device.type in ("cpu", "cuda") and _has_values(tensor)


def _gather(tensors: Sequence[Tensor], is_varied: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return a tensor that spans all of these, and where their samples lie in it at each turn."""
    memory = tensors[0].detach()
    if _has_addresses(memory):
        start = min(tensor.data_ptr() for tensor in tensors)
        found = [
            (t.data_ptr() - start) // t.itemsize + _offsets(t.shape, t.stride()) for t in tensors
        ]
        size = int(np.max(found)) + 1
        memory = memory_view(start, size, memory.dtype, memory.device)
    else:
        memory = memory if _has_values(memory) else torch.zeros(1, device="cpu")
        found = [_offsets((memory.numel(),), (1,))]
    offsets = np.stack(found, axis=1)
    return memory, _upload(np.where(is_varied[:, None], offsets, offsets[0]), memory.device)


@lru_cache(maxsize=256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Return offsets in steps of the golden ratio, which spread over rows and columns alike."""
    size, steps = int(np.prod(shape)), np.arange(_TURNS * SAMPLE_SIZE)
    spread = steps % size if size <= SAMPLE_SIZE else steps * 0.6180339887498949 % 1 * size
    indices = np.unravel_index(spread.astype(np.int64), shape or (1,))
    return np.asarray(np.asarray(strides or (1,)) @ np.stack(indices)).reshape(_TURNS, -1)


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda", copy=True)
