"""Follows a weight through views and casts, and says which of its entries a product meets.

Each view has a *shadow*: the same view of a contiguous tensor on the meta device. Its strides give
each entry's place in the weight, whatever the dtype, the sharding or the real strides.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from gpm_fast._model.layers.parts import Region, is_plain

T = TypeVar("T")

_COPIES = frozenset(
    {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
    | {"contiguous", "clone", "detach", "data"}
)
_SCALINGS = frozenset({"mul", "div", "__mul__", "__rmul__", "__truediv__"})
_VIEWS = frozenset(
    {"t", "T", "mT", "transpose", "swapaxes", "permute", "movedim", "squeeze", "unsqueeze"}
    | {"view", "reshape", "flatten", "unflatten", "expand", "__getitem__", "select", "narrow"}
    | {"unbind", "chunk", "split", "tensor_split"}
)


class ByTensor(Generic[T]):
    """A mapping from tensors that keeps none of them alive. It is quick for those it lacks."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[object, T]] = {}

    def __len__(self) -> int:
        return len(self._entries)

    def get(self, tensor: object) -> T | None:
        entry = self._entries.get(id(tensor))
        return None if entry is None else entry[1]

    def set(self, tensor: Tensor, value: T) -> None:
        entries, key = self._entries, id(tensor)
        entries[key] = weakref.ref(tensor, lambda _: entries.pop(key, None)), value

    def discard(self, tensor: object) -> None:
        self._entries.pop(id(tensor), None)

    def clear(self) -> None:
        self._entries.clear()


def tensors_in(value: object) -> list[Tensor]:
    """Return a tensor, or those in a tuple or a list."""
    items = value if isinstance(value, tuple | list) else (value,)
    return [item for item in items if isinstance(item, Tensor)]


def has_own_entries(tensor: Tensor) -> bool:
    """Return whether a tensor is dense, and no stand-in that `vmap` or its kin have made."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and debug_unwrap(tensor) is tensor


def memory_span(tensor: Tensor) -> range:
    """Return the addresses from a plain tensor's first entry to its last. Others have none."""
    if type(tensor) not in (Tensor, nn.Parameter) or not has_own_entries(tensor):
        return range(0)
    if not (tensor.numel() and (start := tensor.data_ptr())) or tensor.is_meta:
        return range(0)
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(start, start + (last + 1) * tensor.itemsize)


def is_same_data(a: object, b: object) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    if not (has_own_entries(a) and has_own_entries(b)):
        return a is b
    return (a.data_ptr(), a.numel()) == (b.data_ptr(), b.numel())


def shadows_after(
    name: str,
    func: Callable[..., Any],
    shadow: Tensor,
    rest: Sequence[Any],
    kwargs: dict[str, Any],
    results: Sequence[Tensor],
) -> list[Tensor] | None:
    """Return the results' shadows, or None if the function does more than view, cast or scale."""
    is_scaling = name in _SCALINGS and len(rest) == 1 and isinstance(rest[0], int | float)
    if not all(map(is_plain, results)):
        return None
    if name in _COPIES or (is_scaling and not kwargs):
        return [shadow]
    if name not in _VIEWS:
        return None
    try:
        shadows = tensors_in(func(shadow, *map(_with_numbers, rest), **kwargs))
    except (RuntimeError, TypeError):  # The real tensor has been copied into another order.
        return None
    storage = shadow.untyped_storage()
    are_views = all(s.untyped_storage() is storage and s.dtype == shadow.dtype for s in shadows)
    return shadows if are_views else None


def _with_numbers(index: Any) -> Any:
    """Replace tensors of one integer, with which a loop picks its expert, by that number."""
    if type(index) is tuple:
        return tuple(map(_with_numbers, index))
    is_number = isinstance(index, Tensor) and not index.ndim and index.dtype is not torch.bool
    return int(index) if is_number else index


class Reach(NamedTuple):
    """The entries of a weight that a product multiplies by one kind of sample."""

    regions: list[Region]  # A sample meets whole vectors of each of these, in their order.
    rows: range  # The entries lie in these rows of the weight's first axis.
    row_axis: int | None  # This axis of the view, and no other, runs through those rows.


def reach_of(shadow: Tensor, across: Sequence[int], shape: torch.Size) -> Reach:
    """Return what a product meets that sums over these axes of a view of a weight."""
    axes = {a: (n, shadow.stride(a)) for a, n in enumerate(shadow.shape) if n > 1}
    summed = [axes[axis] for axis in across if axis in axes]
    others = [own for axis, own in axes.items() if axis not in across and own[1]]
    start, row = int(shadow.storage_offset()), math.prod(shape[1:])
    last = start + sum((n - 1) * stride for n, stride in axes.values())
    rows = range(start // row, last // row + 1)
    row_axis = next((axis for axis, own in axes.items() if own == (len(rows), row)), None)
    regions = [Region(dim, flattens=True) for dim in range(1, len(shape) - 1)]
    regions += map(Region, reversed(range(len(shape))))
    # A convolution with a kernel of size 1 has last axes of length 1, so several regions may fit.
    return Reach([r for r in regions if _meets(r, shape, start, summed, others)], rows, row_axis)


def _meets(
    region: Region,
    shape: torch.Size,
    start: int,
    summed: list[tuple[int, int]],
    others: list[tuple[int, int]],
) -> bool:
    """Return whether the summed axes, each a length and a stride, run along one whole vector."""
    step = span = 1 if region.flattens else math.prod(shape[region.dim + 1 :])
    for length, stride in reversed(summed):
        if stride != span:
            return False
        span *= length
    if span != math.prod(shape[region.dim :]):
        return False
    # The other axes must move from one vector's start to another's.
    return start % span + sum((n - 1) * (stride % span) for n, stride in others) < step
