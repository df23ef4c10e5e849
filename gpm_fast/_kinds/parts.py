"""What a kind of module tells the rest: which weights it has, and what each one reads."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

Inputs = Callable[[Any, tuple[Any, ...], dict[str, Any]], Tensor]
"""From the module and the arguments of a call to its samples, which lie along the last axes."""


class Region(NamedTuple):
    """The part of a weight, or of its gradient, that one input meets."""

    dim: int
    rows: tuple[int, int] | None = None  # along the first axis
    flattens: bool = False  # all the axes from `dim` on form the one of length d

    def width(self, weight: Tensor) -> int:
        return math.prod(weight.shape[self.dim :]) if self.flattens else weight.shape[self.dim]

    def select(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor.detach()[slice(*self.rows)]

    def matrix(self, tensor: Tensor) -> Tensor:
        """A view, or for a memory format such as channels-last a copy."""
        tensor = self.select(tensor)
        return tensor.detach().flatten(self.dim) if self.flattens else tensor

    def write_back(self, matrix: Tensor, tensor: Tensor) -> None:
        if self.flattens and matrix.data_ptr() != (part := self.select(tensor)).data_ptr():
            part.detach().copy_(matrix.view(part.shape))


class Part(NamedTuple):
    kind: str
    weight: str  # the parameter's name within the module
    region: Region
    inputs: Inputs
    name: str = ""  # where one weight, or one module, has several
    sample_axes: int = 1


def first_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    rows: Tensor = args[0] if args else next(iter(kwargs.values()))
    return rows


def behaves_as(module: nn.Module, kind: type[nn.Module] | None) -> bool:
    """A subclass with a forward of its own may do anything to the input or the weight."""
    return (
        kind is not None
        and isinstance(module, kind)
        and all(
            getattr(type(module), name, None) is getattr(kind, name, None)
            for name in ("forward", "_conv_forward")
        )
    )
