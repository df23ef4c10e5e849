"""The incremental method: a truncated SVD, merged with each block of samples.

A summary B of fixed width stands beside the new samples in Z = [B | Xᵀ], and becomes Z Q, where Q
spans ZᵀZ's leading eigenvectors. For any orthonormal Q, B Bᵀ stays below XᵀX, so the energy that it
claims is truly there. Q comes from subspace iteration, as an eigensolver would wait for a GPU.
"""

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._bases.pieces import Piece
from gpm_fast._bases.rank_rule import Spectrum
from gpm_fast._bases.residual import Residual, largest_bound
from gpm_fast._bases.statistics import Statistics, descending_eigenpairs, gaussian, mirrored

_POWER_STEPS = 2
_ROWS_AT_ONCE = 2048  # of Z, which is then updated in place


class Summary(Statistics):
    written = ("_columns", "_units", "_totals")

    def __init__(self, backend: Backend, old: Tensor, kept: int, columns: int) -> None:
        self._backend = backend
        self._residual = Residual(backend, old)
        self._kept = self._filled = kept
        # Each column of Z has its own unit, so that no scale of the data leaves fp32's range.
        self._columns = old.new_zeros(len(old), columns, dtype=backend.moment_dtype)
        self._units = old.new_zeros(columns, dtype=torch.float64)
        self._totals = old.new_zeros(2, dtype=torch.float64)  # of the samples, and of what was cut
        # The summary itself is a good start, and the noise reaches what it lacks.
        self._start = gaussian(columns, kept, old.device, torch.float32).mul_(0.01 * kept**-0.5)
        self._start.diagonal().add_(1)

    def add(self, piece: Piece) -> Tensor:
        all_energies = []
        for rows, energies in self._residual.of(piece):
            all_energies.append(energies)
            self._totals[0] += energies.sum()
            self._append(rows, piece.gain.sqrt())
        return torch.cat(all_energies)

    def export(self) -> list[Tensor]:
        if self._filled > self._kept:
            self._merge()
        summary = self._columns[:, : self._kept] * self._units[: self._kept]
        return [summary.contiguous(), self._totals]

    def absorb(self, exported: list[Tensor]) -> None:
        summary, totals = exported
        size = totals[0].sqrt()
        self._totals += totals
        self._append((summary / size.where(size > 0, 1)).T, size)

    def spectrum(self, old: Tensor) -> Spectrum:
        energies, mixtures = descending_eigenpairs(self._inner_products())
        total, cut = self._totals.clamp(min=0).tolist()

        def directions(count: int) -> Tensor:
            weights = self._units[:, None] * mixtures[:, :count]
            return torch.cat([part.double() @ weights for part in self._columns.split(1024)])

        outside = cut + energies.sum().item()
        return Spectrum(
            energies, directions, total, lambda: largest_bound(total, outside, energies), cut
        )

    def _append(self, rows: Tensor, unit: Tensor) -> None:
        while len(rows):
            if self._filled == len(self._units):
                self._merge()
            count = min(len(rows), len(self._units) - self._filled)
            places = slice(self._filled, self._filled + count)
            self._columns[:, places], self._units[places] = rows[:count].T, unit
            rows, self._filled = rows[count:], places.stop

    def _inner_products(self) -> Tensor:
        lower = self._units.new_zeros(len(self._units), len(self._units))
        Piece.plain(self._columns).add_to(self._backend, lower)
        return mirrored(lower).mul_(self._units).mul_(self._units[:, None])

    def _merge(self) -> None:
        size = self._totals[0].sqrt()
        unit = size.where(size > 0, 1)
        products, axes = self._inner_products().div_(unit**2), self._start.double()
        for _ in range(_POWER_STEPS):
            axes = torch.linalg.qr(products @ axes).Q
        lost = products.trace() - (axes * (products @ axes)).sum()
        self._totals[1] += lost * unit**2
        weights = axes * (self._units / unit)[:, None]
        for part in self._columns.split(_ROWS_AT_ONCE):
            if self._backend.name == "cpu":
                summary = Piece.plain(part).times(self._backend, weights.float().contiguous())
            else:  # tensor cores truncate, so thousands of merges would fade the early samples
                summary = part.double() @ weights
            part[:, : self._kept] = summary
        self._units[: self._kept], self._units[self._kept :] = size, 0
        self._filled = self._kept
