"""The share of each layer's gradient that is left after projection."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from gpm_fast._model.scan import ModelScan
from gpm_fast._model.weights import Matrix, values_of


class GradientStats:
    def __init__(self) -> None:
        self.reset(enabled=False)

    def reset(self, *, enabled: bool) -> None:
        self.is_enabled = enabled
        self._norms: dict[str, tuple[Tensor, Tensor]] = {}
        self._measured: set[str] = set()

    def expect_new_gradients(self) -> None:
        """Measure each gradient again. One that is projected twice would seem to survive whole."""
        self._measured.clear()

    @contextmanager
    def measuring(self, labels: Sequence[str], matrices: Sequence[Matrix | None]) -> Iterator[None]:
        pairs = zip(labels, matrices, strict=True) if self.is_enabled else ()
        new = {name: m for name, m in pairs if m is not None and name not in self._measured}
        before = {name: _norm(matrix) for name, matrix in new.items()}
        yield
        self._norms |= {name: (before[name], _norm(matrix)) for name, matrix in new.items()}
        self._measured.update(new)

    def shares(self, scan: ModelScan) -> dict[str, float]:
        """Return each layer's share of the energy in the last step, or its adapter's."""
        shares: dict[str, float] = {}
        for base, site in [*((s, s) for s in scan.sites), *(a[:2] for a in scan.adapters)]:
            norms = self._norms.get(site.label) or self._norms.get(site.stack_name)
            before, after = map(float, norms) if norms else (0.0, 0.0)
            if 0 < before < torch.inf:
                shares |= dict.fromkeys(base.names, (after / before) ** 2)
        return shares


def _norm(matrix: Matrix) -> Tensor:
    gradient = values_of(matrix)
    dtype = torch.promote_types(gradient.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(gradient, dtype=dtype)
    return norm
