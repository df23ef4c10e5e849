"""The parts of torch's own layers: linear, convolutional and attention."""

import copy
import sys
from functools import partial
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpm_fast._model.layers.parts import Part, Region, behaves_as, first_input, is_plain
from gpm_fast._torch_compat import conv_padding

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def dense_parts(module: nn.Module) -> list[Part]:
    """Serve `nn.Linear`, quantised layers, and GPT-2's `Conv1D`, which stores the transpose."""
    # A model can only hold a Conv1D if transformers is loaded already.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    for kind, name, dim in ((nn.Linear, "Linear", 1), (conv1d, "Conv1D", 0)):
        if behaves_as(module, kind):
            return [Part(name, "weight", Region(dim), first_input)]
    weight = quantized_weight(module)
    return [Part("Linear", weight, Region(1), first_input)] if weight else []


def quantized_weight(module: nn.Module) -> str | None:
    """Return the name of a linear layer's weight, if it is kept in a format of its own."""
    sizes = (vars(module).get(name) for name in ("in_features", "out_features"))
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    own = dict(chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False)))
    matrices = (
        {"weight": own["weight"]}
        if "weight" in own
        else {n: t for n, t in own.items() if t.ndim == 2}
    )
    return next((n for n, t in matrices.items() if not (is_plain(t) or t.is_complex())), None)


def convolution_parts(module: nn.Module) -> list[Part]:
    """Return a part for each group. A sample is one patch of that group's channels."""
    kind = next((k for k in (nn.Conv1d, nn.Conv2d, nn.Conv3d) if behaves_as(module, k)), None)
    if kind is None or not isinstance(module, Convolution):
        return []
    size, is_grouped = module.out_channels // module.groups, module.groups > 1
    return [
        Part(
            kind.__name__,
            "weight",
            Region(1, (group * size, (group + 1) * size) if is_grouped else None, flattens=True),
            _patches,
            str(group) if is_grouped else "",
            sample_axes=1 + len(module.kernel_size),
            member=group if is_grouped else None,
        )
        for group in range(module.groups)
    ]


def _patches(module: Convolution, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return a view of shape (batch, *positions, channels, *kernel); a copy could be huge."""
    x, axes = first_input(module, args, kwargs), len(module.kernel_size)
    x = x if x.ndim == axes + 2 else x[None]
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    x = functional.pad(x, conv_padding(module), mode)
    geometry = zip(module.kernel_size, module.stride, module.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + axes)


def attention_parts(module: nn.Module) -> list[Part]:
    """Return the four projections of `nn.MultiheadAttention`, which are no calls of a module."""
    if not (
        behaves_as(module, nn.MultiheadAttention) and isinstance(module, nn.MultiheadAttention)
    ):
        return []
    found, size = [], module.embed_dim
    for index, name in enumerate("qkv"):
        weight, region = f"{name}_proj_weight", Region(1)
        if module.in_proj_weight is not None:
            weight, region = "in_proj_weight", Region(1, (index * size, (index + 1) * size))
        found.append(Part("MultiheadAttention", weight, region, partial(_argument, index), name))
    return [*found, Part("MultiheadAttention", "out_proj.weight", Region(1), _attended)]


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
