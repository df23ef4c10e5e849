"""`nn.Linear`, and the `Conv1D` of Hugging Face's GPT-2, which stores the transpose."""

import sys
from typing import Any

from torch import Tensor, nn


def input_axis(module: nn.Module) -> int | None:
    """The axis of `module.weight` that meets the input, or None for another kind of module."""
    # A model can only hold a Conv1D if transformers is loaded already.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    for kind, axis in ((nn.Linear, 1), (conv1d, 0)):
        # A subclass with a forward of its own may do anything to the input or the weight.
        if kind and isinstance(module, kind) and type(module).forward is kind.forward:
            return axis
    return None


def input_rows(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The (..., d) input of a call. Both kinds take one argument."""
    rows: Tensor = args[0] if args else next(iter(kwargs.values()))
    return rows
