"""Operators take only tensors and numbers, so compiled code knows a Python object by a number."""

from itertools import count
from typing import Any, Self
from weakref import WeakValueDictionary

_numbers = count()
_alive: WeakValueDictionary[int, "Handled"] = WeakValueDictionary()


class Handled:
    _handle: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self.__dict__["_handle"] = next(_numbers)
        _alive[self._handle] = self
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A copy has a number of its own."""
        return {name: value for name, value in self.__dict__.items() if name != "_handle"}


def find(handle: int) -> Any:
    if (found := _alive.get(handle)) is None:
        raise RuntimeError("the Projector or the anchors that this compiled code uses are gone")
    return found
