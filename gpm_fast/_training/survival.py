"""The share of each layer's gradient that is left after projection."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class Survival:
    def __init__(self) -> None:
        self._norms: dict[str, tuple[Tensor, Tensor]] = {}
        self._measured: set[str] = set()

    def rearm(self) -> None:
        """Until then a gradient is not measured again: projected twice, all of it survives."""
        self._measured.clear()

    @contextmanager
    def measuring(self, gradients: Mapping[str, Tensor]) -> Iterator[None]:
        before = {name: _norm(g) for name, g in gradients.items() if name not in self._measured}
        yield
        self._norms |= {name: (norm, _norm(gradients[name])) for name, norm in before.items()}
        self._measured.update(before)

    def share(self, name: str) -> float | None:
        """Of the energy in the last step; None if that gradient was zero or not finite."""
        if name not in self._norms:
            return None
        before, after = (norm.item() for norm in self._norms[name])
        return (after / before) ** 2 if 0 < before < torch.inf else None


def _norm(gradient: Tensor) -> Tensor:
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(gradient, dtype=dtype)
    return norm
