"""Weights that no class describes. A recording finds their layout, and the memory keeps it."""

from typing import NamedTuple

import torch
from torch import nn

from gpm_fast._model.layers.parts import Part, Region

FOUND = "Product"  # This is the kind of all such layers.


class Layout(NamedTuple):
    """How a weight meets its inputs."""

    dim: int
    flattens: bool = False
    members: int = 1  # So many equal parts of the first axis have inputs of their own.
    is_sliced: bool = False  # The members are a convolution's groups.

    def fits(self, shape: torch.Size) -> bool:
        is_divisible = self.members == 1 or (self.dim > 0 and self.members > 1)
        return 0 <= self.dim < len(shape) and is_divisible and shape[0] % self.members == 0


def layer_name(path: str, weight: str) -> str:
    """Return the name of the layer that a module's parameter would be."""
    return path if weight == "weight" else f"{path}:{weight}"


def may_be_found(module: nn.Module, shape: torch.Size) -> bool:
    """Test a module's parameter. With expert parallelism, equal names would mean other experts."""
    is_table = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    is_local = getattr(module, "_is_expert_parallel", False)
    return len(shape) > 1 and shape.numel() > 0 and not (is_table or is_local)


def found_parts(weight: str, shape: torch.Size, layout: Layout) -> list[Part]:
    region, name = Region(layout.dim, None, layout.flattens), weight * (weight != "weight")
    whole = Part(FOUND, weight, region, name=name, is_held_until_recorded=True)
    return whole.cut(shape[0], layout.members, is_sliced=layout.is_sliced)
