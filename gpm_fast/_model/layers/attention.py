"""`nn.MultiheadAttention`, whose four projections are no calls of a module."""

import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from gpm_fast._model.layers.parts import Part, Region, behaves_as

_KIND = "MultiheadAttention"


def parts(module: nn.Module) -> list[Part]:
    if not (
        behaves_as(module, nn.MultiheadAttention) and isinstance(module, nn.MultiheadAttention)
    ):
        return []
    found, size = [], module.embed_dim
    for index, name in enumerate("qkv"):
        weight, region = f"{name}_proj_weight", Region(1)
        if module.in_proj_weight is not None:
            weight, region = "in_proj_weight", Region(1, (index * size, (index + 1) * size))
        found.append(Part(_KIND, weight, region, partial(_argument, index), name))
    return [*found, Part(_KIND, "out_proj.weight", Region(1), _attended)]


def _argument(
    index: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    rows: Tensor = args[index] if index < len(args) else kwargs[("query", "key", "value")[index]]
    return rows


def _attended(
    module: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Tensor:
    """Return the last projection's input, by running the attention with the identity there."""
    weight, stand_in = module.out_proj.weight, copy.copy(module)
    identity = torch.eye(module.embed_dim, dtype=weight.dtype, device=weight.device)
    stand_in.__dict__["out_proj"] = SimpleNamespace(weight=identity, bias=None)
    return nn.MultiheadAttention.forward(stand_in, *args, **kwargs)[0]
