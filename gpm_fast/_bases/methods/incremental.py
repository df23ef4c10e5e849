"""The incremental method: a sketch whose probe follows the samples' leading directions.

A batch costs one launch of the sketch's kernel. From time to time the sketch is truncated to its
Nyström factor B, a power step on B Bᵀ and the present batch gives a better probe, and both are
sketched again with that. B Bᵀ stays below XᵀX whatever the probes were.

These merges grow rarer as the stream grows longer, so neither their time nor their rounding piles
up. They take only products and Cholesky factors in the kernel's dtype, and never wait for a GPU.
"""

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._backends.precision import full_precision
from gpm_fast._backends.registry import make_backend
from gpm_fast._bases.methods.randomized import Sketch, shift_for, whitening
from gpm_fast._bases.samples import Piece

_GROWTH = 8  # a merge comes once an eighth of all rows are new since the last one
_CHOLESKY_PASSES = 2  # each takes a factor of 1 / √rounding off the condition number


class AdaptiveSketch(Sketch):
    def __init__(self, backend: Backend, fixed: Tensor, columns: int) -> None:
        super().__init__(backend, fixed, columns)
        self._rows = self._merged_at = 0
        # A merge's products are small, but sum over all of d. A GPU kernel leaves each such sum
        # to one block, while `torch` splits it into chains that fill the chip.
        is_on_one_block = backend.name in ("cuda", "triton")
        self._merging = make_backend("torch", fixed.device) if is_on_one_block else backend

    def export(self) -> list[Tensor]:
        """Return Bᵀ, since each process has its own probe."""
        total = float(self._totals[0]) or 1.0
        white = whitening(self._probe, self._sums, total, self._rounding)
        return [white.T @ self._sums.T, self._totals]

    def absorb(self, exported: list[Tensor]) -> None:
        factor, totals = exported
        rows = (factor / _unit(totals[0]).sqrt()).to(self._probe.dtype)
        self._merge(Piece.plain(rows, totals[0]))
        self._totals += totals

    def _add_to_sums(self, piece: Piece) -> Tensor:
        self._rows += len(piece.rows)
        if self._rows - self._merged_at < max(self._sums.shape[1], self._rows // _GROWTH):
            return super()._add_to_sums(piece)
        self._merged_at = self._rows
        return self._merge(piece)

    def _merge(self, piece: Piece) -> Tensor:
        total, add = self._totals[0].clone(), super()._add_to_sums
        with full_precision(total.device):
            summary = Piece.plain(self._factor(_unit(total)), total)
            self._probe = self._power_step(_unit(total + add(piece).sum()))
        self._sums.zero_()
        summary.add_to(self._merging, self._sums, self._probe)
        return add(piece)

    def _factor(self, total: Tensor) -> Tensor:
        """Return Bᵀ / ‖X‖, as `whitening` would give it."""
        rows = self._probe.new_empty(self._sums.T.shape).copy_(self._scaled_sums(total).T)
        core = Piece.plain(rows).times(self._merging, self._probe)
        core = (core + core.T) / 2
        shift = shift_for(core, self._rounding)
        inverse = _inverse_root(core, shift)
        return inverse.addmm((inverse * (shift / 2)) @ inverse.T, inverse) @ rows

    def _power_step(self, total: Tensor) -> Tensor:
        """Return a nearly orthonormal probe that spans Y, and the old probe where Y has no rank."""
        probe = self._outside(self._scaled_sums(total))
        probe /= probe.norm() + self._rounding**2
        probe.add_(self._probe, alpha=16 * self._rounding)
        for _ in range(_CHOLESKY_PASSES):
            lower = self._sums.new_zeros(probe.shape[1], probe.shape[1])
            Piece.plain(probe).add_to(self._merging, lower)
            lower = lower.tril_().to(probe.dtype)
            probe = probe @ _inverse_root(lower, 2 * self._rounding * lower.norm()).T
        return self._outside(probe)

    def _scaled_sums(self, total: Tensor) -> Tensor:
        return torch.div(self._sums, total, out=torch.empty_like(self._probe))


def _unit(total: Tensor) -> Tensor:
    return total.where(total > 0, 1)


def _inverse_root(lower: Tensor, shift: Tensor) -> Tensor:
    """Return L⁻¹, where L Lᵀ is the symmetric matrix with `shift` added to its diagonal.

    Asking whether that failed would wait for a GPU, so a far larger shift is always at hand.
    """
    identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
    root, failure = torch.linalg.cholesky_ex(lower.addcmul(identity, shift))
    spare, _ = torch.linalg.cholesky_ex(lower.addcmul(identity, shift, value=1000))
    inverse: Tensor = torch.linalg.solve_triangular(
        root.where(failure == 0, spare), identity, upper=False
    )
    return inverse
