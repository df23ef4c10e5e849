"""A `Projector`'s calls as PyTorch operators, which is how `torch.compile` sees them."""

from collections.abc import Sequence
from itertools import count
from typing import Any, Self
from weakref import WeakValueDictionary

import torch
from torch import Tensor

# A first call keeps what it packs, which Inductor's own CUDA graphs do not allow.
_TAGS = (torch.Tag.cudagraph_unsafe,)

_handles = count()
_alive: WeakValueDictionary[int, "HasHandle"] = WeakValueDictionary()


class HasHandle:
    """An object that compiled code knows by a number, since operators take no Python objects."""

    _handle: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._handle = next(_handles)
        _alive[self._handle] = self
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leave the number out, so that a copy keeps the one that it is made with."""
        return {name: value for name, value in vars(self).items() if name != "_handle"}


@torch.library.custom_op("gpm_fast::project_layers_", mutates_args=["tensors"], tags=_TAGS)
def project_layers_(tensors: list[Tensor], present: list[bool], projector: int) -> None:
    _find(projector).project_(_with_gaps(tensors, present))


@torch.library.custom_op("gpm_fast::restore_layers_", mutates_args=["weights"], tags=_TAGS)
def restore_layers_(weights: list[Tensor], present: list[bool], anchors: int) -> None:
    found = _find(anchors)
    found.engine.restore(_with_gaps(weights, present), found)


def without_gaps(tensors: Sequence[Tensor | None]) -> tuple[list[Tensor], list[bool]]:
    return [t for t in tensors if t is not None], [t is not None for t in tensors]


def _with_gaps(tensors: Sequence[Tensor], present: Sequence[bool]) -> list[Tensor | None]:
    rest = iter(tensors)
    return [next(rest) if is_present else None for is_present in present]


def _find(handle: int) -> Any:
    if (found := _alive.get(handle)) is None:
        raise RuntimeError("the Projector or the anchors that this compiled code uses are gone")
    return found
