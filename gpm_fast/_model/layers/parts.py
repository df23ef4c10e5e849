"""What a kind of module tells the rest: which weights it has, and what each one reads."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._distributed.dtensor import local_part
from gpm_fast._projection.checks import FLOAT_DTYPES

Inputs = Callable[[Any, tuple[Any, ...], dict[str, Any]], Tensor]
"""From the module and the arguments of a call to its samples, which lie along the last axes."""

Routed = tuple[Tensor, Tensor]
"""An expert's samples, and the places of their tokens among the call's, in ascending order."""

Routing = Callable[[Any, tuple[Any, ...], dict[str, Any], Tensor | None], Iterator[Routed]]
"""From the same, and a mask for the call's inputs, to the samples of each member of a stack."""


class Region(NamedTuple):
    """The part of a weight, or of its gradient, that one input meets."""

    dim: int
    rows: tuple[int, int] | None = None  # along the first axis
    flattens: bool = False  # all the axes from `dim` on form the one of length d

    @property
    def is_whole(self) -> bool:
        return self.rows is None and not self.flattens

    def axes(self, weight: Tensor) -> range:
        """Return the axes that together form the one of length d."""
        return range(self.dim, len(shape_of(weight)) if self.flattens else self.dim + 1)

    def shape(self, weight: Tensor) -> tuple[int, ...]:
        whole = shape_of(weight)
        return (self.rows[1] - self.rows[0], *whole[1:]) if self.rows else whole

    def shape_of_vectors(self, weight: Tensor) -> tuple[int, ...]:
        """Return the shape that has one number for each vector of the whole weight."""
        return tuple(1 if axis in self.axes(weight) else n for axis, n in enumerate(weight.shape))

    def width(self, weight: Tensor) -> int:
        whole = shape_of(weight)
        return math.prod(whole[self.dim :]) if self.flattens else whole[self.dim]

    def count(self, weight: Tensor) -> int:
        """Return the number of vectors."""
        return math.prod(
            n for axis, n in enumerate(self.shape(weight)) if axis not in self.axes(weight)
        )

    def select(self, tensor: Tensor) -> Tensor:
        return tensor if self.rows is None else tensor.detach()[slice(*self.rows)]


class Part(NamedTuple):
    """A matrix of a module. A stack has one for each member, which differ only in their rows."""

    kind: str
    weight: str  # This is the parameter's name within the module.
    region: Region
    inputs: Inputs | None = None  # With None, they are found at the products with the weight.
    name: str = ""  # It is given where one weight, or one module, has several.
    member: int | None = None
    is_sliced: bool = False  # Each member has a slice of each sample, as a convolution's groups do.
    route_to_experts: Routing | None = None
    is_held_until_recorded: bool = False  # A memory may lack this kind, which must then not train.

    def cut(self, length: int, members: int, *, is_sliced: bool = False) -> list["Part"]:
        """Return the stack of equal members along a first axis of this length, or only this."""
        size = length // members
        parts = [
            self._replace(
                region=self.region._replace(rows=(member * size, (member + 1) * size)),
                name=f"{self.name}:{member}".removeprefix(":"),
                member=member,
                is_sliced=is_sliced,
            )
            for member in range(members)
        ]
        return parts if members > 1 or self.route_to_experts else [self]


def is_a(module: nn.Module, class_name: str) -> bool:
    """Test a module's class by name, so that no optional package is imported."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor, or its shard, is an ordinary dense floating-point one."""
    is_ordinary = type(local_part(tensor)) in (nn.Parameter, Tensor)
    return is_ordinary and tensor.dtype in FLOAT_DTYPES and tensor.layout is torch.strided


def is_opaque(module: nn.Module, weight: Tensor) -> bool:
    """Return whether a weight is quantised, or offloaded by Accelerate's hooks."""
    return not is_plain(weight) or (weight.is_meta and hasattr(module, "_hf_hook"))


def first_input(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    rows: Tensor = args[0] if args else next(iter(kwargs.values()))
    return rows


def behaves_as(module: nn.Module, kind: type[nn.Module] | None) -> bool:
    """Return whether a module has that kind's forward; another may do anything to the weight."""
    return (
        kind is not None
        and isinstance(module, kind)
        and all(
            getattr(type(module), name, None) is getattr(kind, name, None)
            for name in ("forward", "_conv_forward")
        )
    )
