"""Samples as the kernels take them: in bounded pieces, scaled so that no square leaves fp32."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend, Moments
from gpm_fast._bases.samples import Batch

_MOST_ROWS = 8192
_STAGED_BYTES = 16 << 20


class Piece(NamedTuple):
    """Its Gram matrix is gain · XᵀX, where X is the rows times their factors, normalised or not."""

    rows: Tensor
    factors: Tensor
    normalize: bool
    gain: Tensor

    @classmethod
    def plain(cls, rows: Tensor, gain: Tensor | None = None) -> "Piece":
        """For rows that are scaled already."""
        gain = rows.new_ones((), dtype=torch.float64) if gain is None else gain
        return cls(rows, rows.new_ones(len(rows), dtype=torch.float32), False, gain)

    def split(self, size: int) -> Iterator["Piece"]:
        for rows, factors in zip(self.rows.split(size), self.factors.split(size), strict=True):
            yield self._replace(rows=rows, factors=factors)

    def add_to(self, backend: Backend, sums: Tensor, probe: Tensor | None = None) -> Tensor:
        """Adds the Gram matrix, or its product with `probe`. Returns each row's energy."""
        jobs = (part._run(backend, sums, probe) for part in self.split(_MOST_ROWS))
        return self._weigh(torch.cat([job.energies for job in jobs]))

    def times(self, backend: Backend, matrix: Tensor) -> Tensor:
        product = self._run(backend, None, matrix).coefficients
        assert product is not None
        return product

    def staged(self, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        """Small copies of X, each with its rows' parts of the Gram matrix's trace."""
        size = max(128, _STAGED_BYTES // (dtype.itemsize * self.rows.shape[1]))
        for rows, factors, _, _ in self.split(size):
            column = factors[:, None]
            x = rows.to(dtype, copy=True).mul_(column).masked_fill_(column == 0, 0)
            energies = x.square().sum(dim=1)
            if self.normalize:
                x *= energies.where(energies > 0, 1).rsqrt()[:, None]
            yield x, self._weigh(energies)

    def _run(self, backend: Backend, sums: Tensor | None, probe: Tensor | None) -> Moments:
        energies = self.factors.new_zeros(len(self.rows), dtype=backend.moment_dtype)
        products = None if probe is None else probe.new_empty(len(self.rows), probe.shape[1])
        job = Moments(*self[:3], probe, energies, products, sums, self.gain)
        backend.add_moments(job)
        return job

    def _weigh(self, energies: Tensor) -> Tensor:
        return (energies > 0).double() if self.normalize else energies.double() * self.gain


def as_piece(batch: Batch, normalize: bool, dtypes: tuple[torch.dtype, ...]) -> Piece:
    """Factors are powers of two, so the data's scale changes no rounding."""
    peaks = batch.peaks if normalize else batch.peaks.max()
    is_foreign = batch.rows.dtype not in dtypes  # fp64, after a first batch that was not
    limit = 500 if is_foreign else 126
    exponents = torch.frexp(peaks).exponent.clamp(-limit, limit).long()
    scales = ((1023 - exponents) << 52).view(torch.float64)
    gain = peaks.new_ones(()) if normalize else (peaks > 0) / scales.square()
    rows, factors = batch.rows, scales * batch.keep
    if is_foreign:
        rows, factors = (rows * factors[:, None]).float(), batch.keep
    return Piece(rows, factors.float(), normalize, gain)
