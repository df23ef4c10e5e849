"""One basis growing from a stream of samples. It reports and never warns: its callers do."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._bases import settings
from gpm_fast._bases.exact import ExactStatistics
from gpm_fast._bases.rank_rule import captured_share, directions_needed
from gpm_fast._bases.samples import kept_rows, unit_rows
from gpm_fast._projection.subspace import check_orthonormal, orthonormalize, precise_device

_ROWS_AT_ONCE = 2048  # bounds the fp64 copy of a batch
_ORTHONORMAL_ENOUGH = 9e-6  # results promise 1e-5, after they are rounded to fp32


class Outcome(NamedTuple):
    basis: Tensor
    added: int
    captured: float
    samples: int
    effective_samples: float  # as many of equal energy would spread the energy as evenly
    stopped_short: bool  # of the threshold, because of max_rank


class Growth:
    def __init__(
        self,
        label: str,
        width: int,
        basis: Tensor | None,
        *,
        threshold: float,
        max_rank: int | None,
        method: str,
        normalize: bool,
    ) -> None:
        settings.check_count(width, f"{label}: d", least=1)
        settings.check_threshold(threshold)
        settings.check_max_rank(max_rank)
        settings.check_method(method)
        self._label = label
        self._width = width
        self._threshold = float(threshold)
        self._max_rank = width if max_rank is None else min(int(max_rank), width)
        self._normalize = normalize
        self._old = torch.empty(width, 0, device="cpu") if basis is None else self._admit(basis)
        self._device = None if basis is None else basis.device
        self._dtype = torch.float32
        self._statistics = ExactStatistics(width)
        self._samples = 0
        self._energy_moments: Tensor | int = 0  # the sums of the samples' energies and of squares

    def add(self, samples: Tensor, mask: Tensor | None = None) -> None:
        rows = kept_rows(self._label, samples, self._width, mask)
        if self._device not in (None, rows.device):
            raise ValueError(
                f"{self._label}: samples are on device {rows.device}, "
                f"but the basis or earlier samples are on {self._device}"
            )
        self._device = rows.device
        self._dtype = torch.promote_types(self._dtype, rows.dtype)
        for first in range(0, len(rows), _ROWS_AT_ONCE):
            piece = rows[first : first + _ROWS_AT_ONCE].to(precise_device(rows.device))
            piece = piece.to(torch.float64, copy=True)
            if self._normalize:
                piece = unit_rows(piece)
            energies = piece.square().sum(dim=1)
            moments = torch.stack([energies.sum(), energies.square().sum()])
            self._energy_moments = self._energy_moments + moments
            with torch.inference_mode(False):  # a later batch may come outside that mode
                self._statistics.add(piece)
            self._samples += len(piece)

    def finish(self) -> Outcome:
        old = self._old.to(self._dtype, copy=True).to(self._device)
        if not isinstance(self._energy_moments, Tensor):
            return Outcome(old, 0, 0.0, 0, 0.0, stopped_short=False)
        precise = orthonormalize(old)
        spectrum = self._statistics.spectrum(precise)
        needed = min(directions_needed(spectrum, self._threshold), self._width - old.shape[1])
        count = min(needed, self._max_rank - old.shape[1])
        # Weak directions come out slightly askew to the old ones and to each other.
        new = torch.linalg.qr(reference.project(spectrum.directions(count), precise, dim=0)).Q
        energy, squares = self._energy_moments.tolist()
        return Outcome(
            torch.cat([old, new.to(old.dtype).to(old.device)], dim=1),
            count,
            captured_share(spectrum, count),
            self._samples,
            energy**2 / squares if squares else self._samples,
            stopped_short=count < needed,
        )

    def _admit(self, basis: Tensor) -> Tensor:
        error = check_orthonormal(self._label, basis)
        width, rank = basis.shape
        if width != self._width:
            raise ValueError(
                f"{self._label}: basis has {width} rows, but samples have d = {self._width}"
            )
        if rank > self._max_rank:
            raise ValueError(
                f"{self._label}: max_rank is {self._max_rank}, but the basis already has {rank} "
                "columns, and old columns are never dropped"
            )
        if error <= _ORTHONORMAL_ENOUGH:
            return basis.detach().clone()
        return orthonormalize(basis)
