"""The randomized method: one pass that sums Y = Xᵀ(X Ω), for a Gaussian probe Ω.

For any probe, Nyström's Y (ΩᵀY)⁻¹ Yᵀ never exceeds XᵀX, so the energy that it claims is truly
there. To append to a basis, the probe is made orthogonal to it, and no sample needs projecting.
"""

import copy
from math import gcd
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._backends.precision import full_precision
from gpm_fast._bases.methods.exact import Gram, remove_span_
from gpm_fast._bases.methods.statistics import (
    Statistics,
    descending_eigenpairs,
    gaussian,
    spectrum_of_factor,
)
from gpm_fast._bases.rank_rule import Spectrum
from gpm_fast._bases.samples import Piece

_ROUNDING = {torch.float32: 5e-7, torch.float64: 1e-14}  # bounds the sums' relative error
_ROWS_AT_ONCE = 1024  # of Y, so that the end needs no second copy of it
_POWER_STEPS = 3
_DRAWN_TOGETHER = 16  # torch draws in blocks, so whole blocks begin every longer draw


class _Noise:
    """Gaussian numbers, drawn once for all sketches of a width, and kept while any of them is."""

    def __init__(self, width: int, device: torch.device, dtype: torch.dtype) -> None:
        self._width, self._numbers = width, torch.empty(0, device=device, dtype=dtype)

    def probe(self, columns: int) -> Tensor:
        width, numbers = self._width, self._numbers
        if len(numbers) < width * columns:
            spare = -columns % (_DRAWN_TOGETHER // gcd(width, _DRAWN_TOGETHER))
            numbers = gaussian(width, columns + spare, numbers.device, numbers.dtype)
            self._numbers = numbers = numbers.mul_(width**-0.5).flatten()
        return numbers[: width * columns].view(width, columns)


_noises: WeakValueDictionary[tuple[object, ...], _Noise] = WeakValueDictionary()


class Sketch(Statistics):
    """Y, and the samples' energy in all and in each column of `fixed`, the basis to append to."""

    written = ("_sums", "_totals")

    def __init__(self, backend: Backend, fixed: Tensor, columns: int) -> None:
        self.backend, dtype = backend, backend.gram_dtype
        width, rank = fixed.shape
        key = (width, fixed.device, dtype)
        self._noise = _noises.setdefault(key, _Noise(*key))
        probe = self._noise.probe(columns)
        self._fixed = fixed.to(dtype).contiguous()
        self._probe = self._outside(probe)
        self._sums = fixed.new_zeros(probe.shape, dtype=torch.float64)
        self._totals = fixed.new_zeros(1 + rank, dtype=torch.float64)
        self._rounding = _ROUNDING[dtype]

    def add(self, piece: Piece) -> Tensor:
        energies = self._add_to_sums(piece)
        self._totals[0] += energies.sum()
        if self._fixed.shape[1]:
            self._totals[1:] += piece.energies_along(self.backend, self._fixed)
        return energies

    def export(self) -> list[Tensor]:
        return [*super().export(), self._totals.new_full((1,), self._rounding)]

    def absorb(self, exported: list[Tensor]) -> None:
        super().absorb(exported[:-1])
        self._rounding = max(self._rounding, exported[-1].item())  # their sums may be in fp32

    def for_second_pass(self) -> "Sketch":
        """Return an empty sketch that probes along what this one found: one power step."""
        other = copy.copy(self)
        found = self._outside(self._sums.to(self._probe.dtype))
        other._probe = self._outside(torch.linalg.qr(found).Q.contiguous())
        other._sums, other._totals = torch.zeros_like(self._sums), torch.zeros_like(self._totals)
        return other

    def spectrum(self, old: Tensor, prior: Tensor | None) -> Spectrum:
        total, inside = float(self._totals[0]), self._totals[1:]
        return _nystrom(self._probe, self._sums, total, self._rounding, old, prior, inside)

    def _add_to_sums(self, piece: Piece) -> Tensor:
        return piece.add_to(self.backend, self._sums, self._probe)

    def _outside(self, columns: Tensor) -> Tensor:
        """Return the columns' parts outside the fixed basis. Their accuracy affects no bound."""
        if not self._fixed.shape[1]:
            return columns
        with full_precision(columns.device):
            return columns.addmm(self._fixed, self._fixed.T @ columns, alpha=-1)


class IteratedGram(Gram):
    """XᵀX for layers so narrow that it costs less than their sketch. Power steps then come free."""

    def __init__(self, backend: Backend, width: int, device: torch.device, directions: int) -> None:
        super().__init__(backend, width, device)
        self._directions = directions

    def spectrum(self, old: Tensor, prior: Tensor | None) -> Spectrum:
        (width, rank), dtype = old.shape, self.backend.gram_dtype
        columns = self._directions + max(16, self._directions // 8)
        if 3 * columns > (width - rank if prior is None else width):
            return super().spectrum(old, prior)
        gram, inside = self._mirrored(), None
        total = gram.trace().item()
        if prior is None:
            inside = remove_span_(gram, old)
        target = gram if prior is None else gram.addmm(old * prior, old.T)
        target = (target / (total if prior is None else total + prior.sum())).to(dtype)
        probe = gaussian(width, columns, gram.device, dtype)
        for _ in range(_POWER_STEPS):
            probe = torch.linalg.qr(target @ probe).Q
        return _nystrom(probe, gram @ probe.double(), total, _ROUNDING[dtype], old, prior, inside)


def shift_for(core: Tensor, rounding: float) -> Tensor:
    """Return what to add to ΩᵀY, given in units of ‖X‖², so that its rounding is not inverted.

    That rounding grows with ‖X‖ ‖XΩ‖, also where the probe has missed the strongest direction.
    """
    size: Tensor = core.norm()
    return rounding * (size + rounding**2).sqrt()


def whitening(probe: Tensor, sums: Tensor, total: float, rounding: float) -> Tensor:
    """Return U in fp64, such that B = Y U is the factor of Nyström's approximation."""
    core = sums.new_zeros(sums.shape[1], sums.shape[1])
    for left, right in zip(probe.split(_ROWS_AT_ONCE), sums.split(_ROWS_AT_ONCE), strict=True):
        core.addmm_(left.double().T, right)
    core = (core + core.T).div_(2 * total)
    shift = shift_for(core, rounding)
    strengths, axes = descending_eigenpairs(core)
    strengths += shift
    # The first factor undoes the shift in all directions that stand well above it.
    return axes.mul_((1 + shift / strengths / 2) * (strengths * total).rsqrt())


def _nystrom(
    probe: Tensor,
    sums: Tensor,
    total: float,
    rounding: float,
    old: Tensor,
    prior: Tensor | None,
    inside: Tensor | None,
) -> Spectrum:
    white = whitening(probe, sums, total, rounding)
    inner, cross = torch.zeros_like(white), old.new_zeros(old.shape[1], len(white))
    for part, rows in zip(sums.split(_ROWS_AT_ONCE), old.split(_ROWS_AT_ONCE), strict=True):
        factor = part @ white
        inner.addmm_(factor.T, factor)
        cross.addmm_(rows.T, factor)
    found = spectrum_of_factor(
        inner, cross, lambda m: sums @ (white @ m), total, old, prior, inside
    )
    # What is unresolved is a difference of rounded sums. Unless it is mere rounding, it is raised.
    margin = min(max(0.0, found.unresolved - 2 * rounding * total), 8 * rounding * total)
    return found._replace(unresolved=found.unresolved + margin)
