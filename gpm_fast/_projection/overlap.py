"""Finds memory that a call would write twice. Interleaved views that share no element are fine."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

_MAX_WORK = 100_000  # the exact question is NP-hard; real strides take a few steps


class Span(NamedTuple):
    position: int  # of its tensor in the call
    nbytes: int
    label: str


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
        if size > 1 and _share_memory(first, rest):
            raise ValueError(
                f"{label}: tensor is expanded or overlaps itself (shape {shape}, strides "
                f"{tensor.stride()}), so it cannot be changed in place; clone it first"
            )


def check_disjoint(spans: Sequence[Span], tensors: Sequence[Any]) -> None:
    reaching: list[tuple[int, int, str, Tensor]] = []  # These end past the present start.
    for at, nbytes, label in sorted(spans, key=lambda span: tensors[span.position].data_ptr()):
        start = (tensor := tensors[at]).data_ptr()
        reaching = [other for other in reaching if other[1] > start]
        for origin, _, name, other in reaching:
            pair = _footprint(other, 0), _footprint(tensor, start - origin)
            if other.device == tensor.device and _share_memory(*pair):
                raise ValueError(
                    f"{name} and {label} are the same tensor or overlap in memory; "
                    "each element may appear only once in a call"
                )
        reaching.append((start, start + nbytes, label, tensor))


def _footprint(tensor: Tensor, offset: int) -> _Footprint:
    size = tensor.element_size()
    return _Footprint(offset, tuple(tensor.shape), tuple(s * size for s in tensor.stride()), size)


@lru_cache(maxsize=4096)
def _share_memory(one: _Footprint, other: _Footprint) -> bool:
    try:
        return np.shares_memory(_phantom_array(one), _phantom_array(other), max_work=_MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def _phantom_array(footprint: _Footprint) -> np.ndarray[Any, Any]:
    """Return an array with these addresses, for numpy's overlap solver. It is never read."""
    interface = {
        "version": 3,
        "data": (4096 + footprint.offset, True),
        "shape": footprint.shape,
        "strides": footprint.strides,
        "typestr": f"|V{footprint.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
