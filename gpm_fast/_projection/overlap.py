"""Finds memory that a call would write twice. Interleaved views that share no element are fine."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

_MAX_WORK = 100_000  # the exact question is NP-hard; real strides take a few steps


class Span(NamedTuple):
    position: int  # of its tensor in the call
    nbytes: int
    label: str


class _Region(NamedTuple):
    start: int
    end: int
    label: str
    tensor: Tensor


class _Footprint(NamedTuple):
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


def check_no_self_overlap(label: str, tensor: Tensor) -> None:
    if tensor.numel() == 0 or tensor.is_contiguous():
        return
    _, shape, strides, itemsize = _footprint(tensor, 0)
    # Two equal addresses can be shifted so that the first axis on which they differ has a 0.
    for axis, size in enumerate(shape):
        first = _Footprint(0, shape[axis + 1 :], strides[axis + 1 :], itemsize)
        rest = _Footprint(strides[axis], (size - 1, *first.shape), strides[axis:], itemsize)
        if size > 1 and _first_shared((first, rest)):
            raise ValueError(
                f"{label}: tensor is expanded or overlaps itself (shape {shape}, strides "
                f"{tensor.stride()}), so it cannot be changed in place; clone it first"
            )


def check_disjoint(spans: Sequence[Span], tensors: Sequence[Any]) -> None:
    ranges = sorted([(tensors[index].data_ptr(), nbytes) for index, nbytes, _ in spans])
    if all(start + nbytes <= later for (start, nbytes), (later, _) in pairwise(ranges)):
        return
    by_device: defaultdict[torch.device, list[_Region]] = defaultdict(list)
    for index, nbytes, label in spans:
        tensor = tensors[index]
        start = tensor.data_ptr()
        by_device[tensor.device].append(_Region(start, start + nbytes, label, tensor))
    for regions in by_device.values():
        _check_regions(regions)


def _check_regions(regions: list[_Region]) -> None:
    regions.sort(key=lambda region: region.start)
    cluster: list[_Region] = []
    end = 0
    for region in regions:
        if region.start >= end:
            _check_cluster(cluster)
            cluster = []
        cluster.append(region)
        end = max(end, region.end)
    _check_cluster(cluster)


def _check_cluster(cluster: Sequence[_Region]) -> None:
    if len(cluster) < 2:
        return
    origin = cluster[0].start
    if pair := _first_shared(tuple(_footprint(r.tensor, r.start - origin) for r in cluster)):
        first, second = (cluster[i].label for i in pair)
        raise ValueError(
            f"{first} and {second} are the same tensor or overlap in memory; "
            "each element may appear only once in a call"
        )


def _footprint(tensor: Tensor, offset: int) -> _Footprint:
    size = tensor.element_size()
    return _Footprint(offset, tuple(tensor.shape), tuple(s * size for s in tensor.stride()), size)


@lru_cache(maxsize=256)
def _first_shared(footprints: tuple[_Footprint, ...]) -> tuple[int, int] | None:
    arrays = [_phantom_array(footprint) for footprint in footprints]
    for j, later in enumerate(arrays):
        for i in range(j):
            try:
                if np.shares_memory(arrays[i], later, max_work=_MAX_WORK):  # type: ignore[arg-type]
                    return i, j
            except np.exceptions.TooHardError:
                return i, j
    return None


def _phantom_array(footprint: _Footprint) -> np.ndarray[Any, Any]:
    """An array with these addresses, for numpy's overlap solver. It is never read."""
    interface = {
        "version": 3,
        "data": (4096 + footprint.offset, True),
        "shape": footprint.shape,
        "strides": footprint.strides,
        "typestr": f"|V{footprint.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
