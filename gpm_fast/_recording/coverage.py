"""How much of some data's energy lies in each layer's basis."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpm_fast._bases.samples import check_form, check_peak, fp64_rows, rows_and_peaks
from gpm_fast._distributed.group import Processes
from gpm_fast._linalg import to_fp64
from gpm_fast._model.sites import Site

_FP64_ELEMENTS = 1 << 21  # This bounds each copy of the samples.


class Coverage:
    """Sums each layer's input energy, inside its basis and in all."""

    def __init__(self, bases: Mapping[Site, Tensor], normalize: bool) -> None:
        self._bases = bases
        self._normalize = normalize
        self._sums: dict[Site, Tensor] = {}  # Each has the energy inside, then all of it.
        self._peaks: dict[Site, Tensor] = {}

    def add(self, site: Site, rows: Tensor, mask: Tensor | None) -> None:
        check_form(site.label, rows, site.width, mask)
        if not rows.numel():
            return
        rows, peaks = rows_and_peaks(site.label, rows, mask)
        basis = to_fp64(self._bases[site].to(rows.device))
        self._peaks[site] = peaks.max().clamp(min=self._peaks.get(site, 0))
        size = max(128, _FP64_ELEMENTS // site.width)
        for own_rows, own_peaks in zip(rows.split(size), peaks.split(size), strict=True):
            x = fp64_rows(own_rows, own_peaks, self._normalize)
            part = torch.stack([(x @ basis).square().sum(), x.square().sum()])
            self._sums[site] = self._sums.get(site, 0) + part

    def shares(self, processes: Processes) -> dict[str, float]:
        ranks, found = processes.each(self._checked_sums), dict[str, float]()
        for site in self._bases:
            if parts := [sums[site.name] for sums in ranks if site.name in sums]:
                inside, total = map(sum, zip(*parts, strict=True))
                found |= dict.fromkeys(site.names, min(1.0, inside / total) if total else 1.0)
        return found

    def _checked_sums(self) -> dict[str, list[float]]:
        for site, peak in self._peaks.items():
            check_peak(site.label, peak, is_final=True)
        return {site.name: sums.tolist() for site, sums in self._sums.items()}
