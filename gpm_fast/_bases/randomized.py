"""The randomized method: one pass that sums Y = Xᵀ(X Ω), for a Gaussian probe Ω.

Nyström's Y (ΩᵀY)⁻¹ Yᵀ never exceeds XᵀX, so the energy that it claims is truly there.
"""

import copy
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._bases.exact import Gram, outside_
from gpm_fast._bases.pieces import Piece
from gpm_fast._bases.rank_rule import Spectrum
from gpm_fast._bases.residual import Residual, largest_bound
from gpm_fast._bases.statistics import Statistics, descending_eigenpairs, gaussian, mirrored

# Added to ΩᵀY, as a share of its largest eigenvalue, so that its rounding is not inverted.
_SHIFTS = {torch.float32: 2e-7, torch.float64: 1e-14}
_ROWS_AT_ONCE = 1024  # of Y, so that the end needs no second copy of it
_POWER_STEPS = 3

_probes: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()


class Sketch(Statistics):
    written = ("_sums", "_totals")

    def __init__(self, backend: Backend, old: Tensor, columns: int) -> None:
        self._backend = backend
        self._residual = Residual(backend, old)
        key = (len(old), columns, old.device, backend.moment_dtype)
        if (probe := _probes.get(key)) is None:  # layers of one width share theirs
            probe = _probes[key] = gaussian(*key)
        self._probe = probe
        self._sums = old.new_zeros(probe.shape, dtype=torch.float64)
        self._totals = old.new_zeros(2, dtype=torch.float64)  # of the samples, and of the residual
        self._shift = _SHIFTS[probe.dtype]

    def export(self) -> list[Tensor]:
        return [*super().export(), self._totals.new_full((1,), self._shift)]

    def absorb(self, exported: list[Tensor]) -> None:
        super().absorb(exported[:-1])
        self._shift = max(self._shift, exported[-1].item())  # their kernel may round more

    def add(self, piece: Piece) -> Tensor:
        if self._residual:
            parts = [
                (
                    whole,
                    Piece.plain(rows, piece.gain).add_to(self._backend, self._sums, self._probe),
                )
                for rows, whole in self._residual.of(piece)
            ]
            energies, outside = (torch.cat(side) for side in zip(*parts, strict=True))
        else:
            energies = outside = piece.add_to(self._backend, self._sums, self._probe)
        self._totals += torch.stack([energies.sum(), outside.sum()])
        return energies

    def for_second_pass(self) -> "Sketch":
        """An empty sketch that probes along what this one found: one step of power iteration."""
        other = copy.copy(self)
        other._probe = torch.linalg.qr(self._sums).Q.to(self._probe.dtype).contiguous()
        other._sums, other._totals = torch.zeros_like(self._sums), torch.zeros_like(self._totals)
        return other

    def spectrum(self, old: Tensor) -> Spectrum:
        sums, (total, outside) = self._sums, self._totals.tolist()
        core, gram = sums.new_zeros(2, sums.shape[1], sums.shape[1])
        for probe, part in zip(*(m.split(_ROWS_AT_ONCE) for m in (self._probe, sums)), strict=True):
            core.addmm_(probe.double().T, part)
        strengths, axes = descending_eigenpairs((core + core.T) / 2)
        strengths += self._shift * strengths[0]
        whitening = axes * strengths.rsqrt().where(strengths > 0, 0)
        for part in sums.split(_ROWS_AT_ONCE):
            factor = part @ whitening
            gram.addmm_(factor.T, factor)
        energies, mixtures = descending_eigenpairs(gram)
        return Spectrum(
            energies,
            lambda count: sums @ (whitening @ mixtures[:, :count]),
            total,
            lambda: largest_bound(total, outside, energies),
            max(0.0, outside - energies.sum().item()),
        )


class IteratedGram(Gram):
    """For layers so narrow that XᵀX is cheaper than their sketch, and power steps come free."""

    def __init__(self, backend: Backend, width: int, device: torch.device, directions: int) -> None:
        super().__init__(backend, width, device)
        self._columns = directions + max(16, directions // 8)

    def spectrum(self, old: Tensor) -> Spectrum:
        width, rank = old.shape
        total = self._lower.trace().item()
        if 3 * self._columns > width - rank or total == 0:
            return super().spectrum(old)
        gram, dtype = outside_(mirrored(self._lower), old).div_(total), self._backend.moment_dtype
        narrow, axes = gram.to(dtype), gaussian(width, self._columns, gram.device, dtype)
        for _ in range(_POWER_STEPS - 1):
            axes = torch.linalg.qr(narrow @ axes).Q
        axes = torch.linalg.qr((narrow @ axes).double()).Q
        shares, mixtures = descending_eigenpairs(axes.T @ (gram @ axes))
        unresolved = max(0.0, (gram.trace() - shares.sum()).item()) * total
        return Spectrum(
            shares * total, lambda n: axes @ mixtures[:, :n], total, self._largest, unresolved
        )
