"""The parts of torch's own layers: linear, convolutional, attention and recurrent.

A subclass with its own `forward` has the same parts, and a recording checks its products.
"""

import sys
from itertools import chain

from torch import nn

from gpm_fast._model.layers.parts import Part, Region, behaves_as, first_input, is_plain

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def dense_parts(module: nn.Module) -> list[Part]:
    """Serve `nn.Linear`, quantised layers, and GPT-2's `Conv1D`, which stores the transpose.

    Their calls show their inputs even if the weight is tied, offloaded or in a format of its own.
    """
    # A model can only hold a Conv1D if transformers is loaded already.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    for kind, name, dim in ((nn.Linear, "Linear", 1), (conv1d, "Conv1D", 0)):
        if behaves_as(module, kind):
            return [Part(name, "weight", Region(dim), first_input)]
    if weight := quantized_weight(module):
        return [Part("Linear", weight, Region(1), first_input)]
    subclass = Part("Linear", "weight", Region(1), is_held_until_recorded=True)
    return [subclass] * isinstance(module, nn.Linear)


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
    if not isinstance(module, _CONVOLUTIONS):
        return []
    kind = next(kind for kind in _CONVOLUTIONS if isinstance(module, kind))
    region, is_subclass = Region(1, flattens=True), not behaves_as(module, kind)
    whole = Part(kind.__name__, "weight", region, is_held_until_recorded=is_subclass)
    return whole.cut(module.out_channels, module.groups, is_sliced=True)


def attention_parts(module: nn.Module) -> list[Part]:
    """Return the four projections of `nn.MultiheadAttention`, which are no calls of a module."""
    if not isinstance(module, nn.MultiheadAttention):
        return []
    is_subclass, size = not behaves_as(module, nn.MultiheadAttention), module.embed_dim
    out = Part(
        "MultiheadAttention", "out_proj.weight", Region(1), is_held_until_recorded=is_subclass
    )
    found = []
    for index, name in enumerate("qkv"):
        weight, region = f"{name}_proj_weight", Region(1)
        if module.in_proj_weight is not None:
            weight, region = "in_proj_weight", Region(1, (index * size, (index + 1) * size))
        found.append(out._replace(weight=weight, region=region, name=name))
    return found if is_subclass else [*found, out]  # A subclass leaves `out_proj` a Linear.


def recurrent_parts(module: nn.Module) -> list[Part]:
    """Return a part for each matrix of an LSTM, a GRU or a plain RNN, or of one of their cells."""
    if not isinstance(module, nn.RNNBase | nn.RNNCellBase):
        return []
    return [
        Part("Recurrent", name, Region(1), name=name, is_held_until_recorded=True)
        for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)
        if name.startswith(("weight_ih", "weight_hh", "weight_hr"))
    ]
