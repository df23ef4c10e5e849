"""Lets a recording be tried before training, with no effect on the run."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from gpm_fast._distributed.dtensor import local_part
from gpm_fast._recording.batches import input_device

_TABLES = (nn.Embedding, nn.EmbeddingBag)


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """Put back the global random generators, and the tensors that calls of the model can change."""
    device = input_device(model)
    # A lookup shortens the rows of an embedding with a max_norm.
    tables = [m.weight for m in model.modules() if isinstance(m, _TABLES) and m.max_norm]
    # A matrix of integers is a quantised weight, which is large and never changes.
    buffers = [b for b in model.buffers() if b.is_floating_point() or b.ndim < 2]
    with torch.no_grad():
        own = (t for t in (*buffers, *tables) if t.layout == torch.strided and not t.is_meta)
        tensors = list(map(local_part, own))
        copies = [tensor.to("cpu", copy=True) for tensor in tensors]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        with torch.no_grad():
            for tensor, before in zip(tensors, copies, strict=True):
                if tensor.shape == before.shape and not tensor.cpu().equal(before):
                    tensor.copy_(before)
