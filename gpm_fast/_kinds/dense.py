"""`nn.Linear`, and the `Conv1D` of Hugging Face's GPT-2, which stores the transpose."""

import sys

from torch import nn

from gpm_fast._kinds.parts import Part, Region, behaves_as, first_input


def parts(module: nn.Module) -> list[Part]:
    # A model can only hold a Conv1D if transformers is loaded already.
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
    kinds = ((nn.Linear, "Linear", 1), (conv1d, "Conv1D", 0))
    return [
        Part(name, "weight", Region(dim), first_input)
        for kind, name, dim in kinds
        if behaves_as(module, kind)
    ]
