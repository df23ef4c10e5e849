"""A `Projector`'s steps as PyTorch operators, which is how `torch.compile` sees them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpm_fast._projection.handles import find

# A first call keeps what it packs, which Inductor's own CUDA graphs do not allow.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("gpm_fast::project_layers_", mutates_args=["tensors"], tags=_TAGS)
def project_layers_(tensors: list[Tensor], present: list[bool], projector: int) -> None:
    find(projector).project_(_with_gaps(tensors, present))


@torch.library.custom_op("gpm_fast::restore_layers_", mutates_args=["weights"], tags=_TAGS)
def restore_layers_(weights: list[Tensor], present: list[bool], anchors: int) -> None:
    found = find(anchors)
    found._owner.restore_(_with_gaps(weights, present), found)


def without_gaps(tensors: Sequence[Tensor | None]) -> tuple[list[Tensor], list[bool]]:
    return [t for t in tensors if t is not None], [t is not None for t in tensors]


def _with_gaps(tensors: Sequence[Tensor], present: Sequence[bool]) -> list[Tensor | None]:
    rest = iter(tensors)
    return [next(rest) if is_present else None for is_present in present]
