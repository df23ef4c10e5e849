"""What it takes to run a model in eval mode, and to leave it as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from gpm_fast._model.layers.dense import quantized_weight


def input_device(model: nn.Module) -> torch.device:
    """Return where a model's inputs belong. An offloaded layer moves them itself."""
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        # In eval mode such a layer may repack its weight for inference, and never train again.
        for module in filter(quantized_weight, modes):
            module.training = True
        yield
    finally:
        # This goes through `train()`, parents first, since a module may merge weights there.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)
                module.training = training
