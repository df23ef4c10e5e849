"""The spectrum of the samples, and the rule for how many of its directions a basis takes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 1024  # A sketch is read in parts, so that it needs no second copy.
_NOISE_FLOOR = 1e-12  # A direction with less than this share of the largest energy is rounding.
_UNRESOLVED_NOISE = 1e-9  # A difference of sums is exact only to this share of the total.


class Spectrum(NamedTuple):
    """The directions to choose from, in fp64: the residual's, or all if the basis is rebalanced."""

    energies: Tensor  # They descend. A streaming method's are lower bounds.
    directions: Callable[[int], Tensor]  # Returns the leading ones, plus parts in the old basis.
    total: float  # The energy of the samples themselves.
    largest: Callable[[], float]  # Returns their strongest direction's energy, and may be slow.
    unresolved: float = 0.0  # The energy that is neither in `energies` nor in the old basis.
    inside: Tensor | None = None  # When appending, the samples' energy in each old column.


def directions_needed(spectrum: Spectrum, threshold: float) -> int:
    """Return the fewest that reach `threshold` of the energy, or at 1 the numerical rank."""
    energies, count = spectrum.energies, len(spectrum.energies)
    if threshold < 1:
        left_out = energies.flip(0).cumsum(0).flip(0)  # Entry i is what i directions leave out.
        count = int((left_out + spectrum.unresolved > _allowed_loss(spectrum, threshold)).sum())
    if count and energies[count - 1] <= _NOISE_FLOOR * spectrum.total:
        count = min(count, int((energies > _NOISE_FLOOR * spectrum.largest()).sum()))
    return count


def is_within_reach(spectrum: Spectrum, threshold: float) -> bool:
    """Return whether all the directions together would reach the threshold."""
    noise = _UNRESOLVED_NOISE * spectrum.total
    return spectrum.unresolved <= max(noise, _allowed_loss(spectrum, threshold))


def captured_share(spectrum: Spectrum, count: int) -> float:
    left_out = spectrum.energies[count:].sum().item() + spectrum.unresolved
    return max(0.0, 1 - left_out / spectrum.total)


def _allowed_loss(spectrum: Spectrum, threshold: float) -> float:
    tie = min(1e-6, (1 - threshold) / 100)  # Rounding must not decide an exact tie.
    return (1 - threshold + tie) * spectrum.total


def spectrum_of_factor(
    inner: Tensor,
    cross: Tensor,
    times: Callable[[Tensor], Tensor],
    total: float,
    old: Tensor,
    prior: Tensor | None,
    inside: Tensor | None = None,
) -> Spectrum:
    """Return the spectrum from a factor B with B Bᵀ ⪯ XᵀX, by an eigenproblem of B's width.

    `inner` is BᵀB, `cross` is MᵀB, `times` multiplies B by a matrix, and `total` is ‖X‖².
    `inside` is the samples' energy in each column of M, where that is known exactly.
    """
    if prior is not None:
        rank, roots = len(prior), prior.sqrt()[:, None]
        joined = torch.block_diag(prior.diag(), inner)
        joined[rank:, :rank] = (roots * cross).T
        energies, mixtures = descending_eigenpairs(joined)

        def directions(count: int) -> Tensor:
            return times(mixtures[rank:, :count]).addmm_(old, roots * mixtures[:rank, :count])

        unresolved = max(0.0, total - float(inner.trace()))
        return Spectrum(energies, directions, total, lambda: float(energies[0]), unresolved)
    inside = cross.square().sum(dim=1) if inside is None else inside
    energies, mixtures = descending_eigenpairs(inner.addmm_(cross.T, cross, alpha=-1))
    return Spectrum(
        energies,
        lambda count: times(mixtures[:, :count]),
        total,
        lambda: min(total, float(inside.sum() + energies[0])),  # At most k + 1 times too high.
        max(0.0, total - float(inside.sum() + energies.sum())),
        inside,
    )


def descending_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenpairs of a symmetric matrix, of which only the lower triangle is read."""
    trace = matrix.diagonal().abs().sum()  # At a trace of 1, no solver overflows or underflows.
    if not trace > 0:
        return matrix.new_zeros(len(matrix)), torch.eye(len(matrix), out=torch.empty_like(matrix))
    values, vectors = torch.linalg.eigh(matrix / -trace)
    return values.mul_(-trace).clamp_(min=0), vectors


def remove_span_(gram: Tensor, old: Tensor) -> Tensor:
    """Turn G into (I − M Mᵀ) G (I − M Mᵀ), and return the diagonal of MᵀG M."""
    half = gram @ old
    inside = old.T @ half
    half.addmm_(old, inside, alpha=-0.5)
    gram.addmm_(old, half.T, alpha=-1).addmm_(half, old.T, alpha=-1)
    return inside.diagonal().clone()


def spectrum_of_rows(rows: Tensor, old: Tensor, prior: Tensor | None) -> Spectrum:
    """Return `Statistics.spectrum` for samples that are all at hand, in fp64."""
    inner, cross = rows @ rows.T, (rows @ old).T
    found = spectrum_of_factor(inner, cross, rows.T.matmul, float(inner.trace()), old, prior)
    if prior is None:
        found = found._replace(largest=lambda: largest_eigenvalue(rows @ rows.T))
    return found._replace(unresolved=0.0)


def largest_eigenvalue(lower: Tensor) -> float:
    return float(torch.linalg.eigvalsh(lower)[-1])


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


def nystrom(
    probe: Tensor,
    sums: Tensor,
    total: float,
    rounding: float,
    old: Tensor,
    prior: Tensor | None,
    inside: Tensor | None,
) -> Spectrum:
    """Return the spectrum from a sketch, whose `sums` are Y = XᵀX Ω for the probe Ω."""
    white = whitening(probe, sums, total, rounding)
    inner, cross = torch.zeros_like(white), old.new_zeros(old.shape[1], len(white))
    for part, rows in zip(sums.split(_ROWS_AT_ONCE), old.split(_ROWS_AT_ONCE), strict=True):
        factor = part @ white
        inner.addmm_(factor.T, factor)
        cross.addmm_(rows.T, factor)
    found = spectrum_of_factor(
        inner, cross, lambda m: sums @ (white @ m), total, old, prior, inside
    )
    # What is unresolved is a difference of rounded sums, so it gets a margin unless it is tiny.
    margin = min(max(0.0, found.unresolved - 2 * rounding * total), 8 * rounding * total)
    return found._replace(unresolved=found.unresolved + margin)
