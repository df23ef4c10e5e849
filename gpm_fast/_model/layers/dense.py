"""`nn.Linear`, quantised layers like it, and GPT-2's `Conv1D`, which stores the transpose."""

import sys
from itertools import chain

from torch import nn

from gpm_fast._model.layers.parts import Part, Region, behaves_as, first_input, is_plain


def parts(module: nn.Module) -> list[Part]:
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
