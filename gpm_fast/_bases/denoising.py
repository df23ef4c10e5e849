"""Grows a basis from a Gram matrix with noise. Nothing here sees the data, so all is private."""

import math

import torch
from torch import Tensor

from gpm_fast._backends.precision import full_precision
from gpm_fast._bases.accumulator import FP32_NOISE, Accumulator, LayerRequest, Outcome
from gpm_fast._bases.methods import gaussian
from gpm_fast._bases.spectrum import (
    Spectrum,
    descending_eigenpairs,
    remove_span_,
    spectrum_of_factor,
)

_LITTLE = 0.75  # The noise has left too little below this part of what the threshold asks for.
_CLEAR = 1.5  # A direction this many times as strong as the noise's edge is surely found.
_BLOCK, _FEWEST_BLOCKS, _SPACE_PER_PAIR = 32, 16, 6


def noise_edge(sigma: float, width: int) -> float:
    """Return where the eigenvalues of σ (N + Nᵀ) / 2 end, by Wigner's semicircle."""
    return sigma * math.sqrt(2 * width)


def _cut(sigma: float, width: int) -> float:
    """Return what noise alone exceeds about once in a thousand times, by Tracy and Widom's law."""
    return noise_edge(sigma, width) + 2.3 * sigma * math.pow(width, -1 / 6)


def _leading_eigenpairs(matrix: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return at least `count` eigenpairs. For a few of many, block Lanczos is much quicker."""
    size = _BLOCK * max(_FEWEST_BLOCKS, math.ceil(_SPACE_PER_PAIR * count / _BLOCK))
    if 2 * size > len(matrix):
        return descending_eigenpairs(matrix)
    space, images = matrix.new_empty(2, size, len(matrix))
    block = gaussian(_BLOCK, len(matrix), matrix.device, matrix.dtype)
    for first in range(0, size, _BLOCK):
        for _ in range(2):  # A second pass removes what rounding has left of the earlier blocks.
            block = torch.linalg.qr((block - block @ space[:first].T @ space[:first]).T).Q.T
        space[first : first + _BLOCK] = block
        images[first : first + _BLOCK] = block = block @ matrix
    values, mixtures = descending_eigenpairs(images @ space.T)
    return values[:count], space.T @ mixtures[:, :count]


class NoisySolver(Accumulator):
    """Appends or rebalances as usual, with the directions that stand out of the noise.

    `examples` is a noisy count, and each example's energy was divided among `members` matrices.
    """

    def __init__(
        self, request: LayerRequest, noisy: Tensor, sigma: float, examples: float, members: int
    ) -> None:
        label, basis, settings, energies = request
        exact = settings._replace(method="exact")
        super().__init__(label, len(basis), basis.to(noisy.device), exact, energies)
        self.dtype = torch.float64
        self._noisy, self._sigma, self._members = noisy, sigma, members
        self._examples = max(1, round(examples))
        self._resolved = (0, 0.0)  # So many directions stand out, with this share of the energy.

    def count(self) -> int:
        return self._examples

    def finish(self) -> Outcome:
        outcome, (directions, share) = super().finish(), self._resolved
        is_little = share < _LITTLE * self._settings.threshold and directions < self._max_rank
        return outcome._replace(
            method="private",
            captured=outcome.captured if directions else 0.0,
            stopped_by=outcome.stopped_by if outcome.stopped_by == "max_rank" else None,
            examples_needed=self._examples_needed() if is_little else 0,
        )

    def _examples_needed(self) -> int:
        """Return how many would lift all directions clear, were the energy spread evenly."""
        edge, examples = noise_edge(self._sigma, self._width), self._examples
        # A Gram matrix's trace is at least its norm. That serves until the noisy figures are clear.
        each = (float(self._noisy.trace()) - 2 * edge) / (examples + 20 * self._sigma)
        return max(
            2 * examples, math.ceil(_CLEAR * edge * self._width / max(each, 1 / self._members))
        )

    def _spectrum(self, old: Tensor, prior: Tensor | None) -> tuple[Spectrum, float] | None:
        rows = self._factor(old)
        if not len(rows):
            return None
        inner, edge = rows @ rows.T, noise_edge(self._sigma, self._width)
        # The trace has noise too, which must not make a chance direction look like all the energy.
        total = max(float(self._noisy.trace()), float(inner.trace()) + edge)
        self._resolved = len(rows), float(inner.trace()) / total
        prior = None if prior is None else prior * total
        found = spectrum_of_factor(inner, (rows @ old).T, rows.T.matmul, total, old, prior)
        return found, self._examples

    def _factor(self, old: Tensor) -> Tensor:
        """Return B, where BᵀB is the Gram matrix within the old basis and the new directions.

        These are sought outside the old basis, or else its directions would come back askew.
        """
        noisy, sigma, width = self._noisy, self._sigma, self._width
        rounding = FP32_NOISE * float(noisy.trace())
        cut = max(_cut(sigma, width), rounding)
        # fp32 takes half the time, and will do where the noise is far above its rounding.
        is_coarse = cut > 10 * rounding
        outside = noisy.to(torch.float32 if is_coarse else torch.float64, copy=True)
        with full_precision(noisy.device):
            remove_span_(outside, old.to(outside))
            values, vectors = _leading_eigenpairs(outside, self._max_rank if is_coarse else width)
        values, count = values.double(), int((values.double() > cut).sum())
        axes = torch.cat([old, vectors[:, :count].double()], dim=1)
        if not axes.shape[1]:
            return axes.T
        small = axes.T @ (noisy @ axes)
        # Noise lifts an eigenvalue to λ, and its eigenvector truly holds √(λ² − edge²).
        held = (values[:count].square() - noise_edge(sigma, width) ** 2).sqrt()
        small.diagonal()[old.shape[1] :] = held
        values, vectors = descending_eigenpairs(small)
        count = int((values > max(_cut(sigma, len(small)), rounding)).sum())
        return (axes @ (vectors[:, :count] * values[:count].sqrt())).T
