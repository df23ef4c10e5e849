"""Batches on their way into a method's statistics.

Small ones wait until they fill a kernel's panel. If the end comes first, they are all there is, and
the samples' side gives the exact answer at less cost.
"""

import copy

import torch
from torch import Tensor

from gpm_fast._bases.exact import spectrum_of_rows
from gpm_fast._bases.kernel_choice import moment_backend
from gpm_fast._bases.methods import Plan
from gpm_fast._bases.pieces import as_piece
from gpm_fast._bases.randomized import Sketch
from gpm_fast._bases.rank_rule import Spectrum
from gpm_fast._bases.room import ensure_room
from gpm_fast._bases.samples import Batch, check_faults, is_free_to_read, joined
from gpm_fast._bases.settings import Settings
from gpm_fast._bases.statistics import Statistics
from gpm_fast._projection.checks import FLOAT_DTYPES

_PANEL_ROWS = 256
_HIGHEST_IN_FP32 = 0.999  # an fp32 Gram matrix cannot resolve thresholds above this


class Stream:
    """`old` is on the device where the work is done, and `dtype` is that of the first samples."""

    def __init__(self, plan: Plan, settings: Settings, old: Tensor, dtype: torch.dtype) -> None:
        in_fp64 = settings.threshold > _HIGHEST_IN_FP32 or dtype == torch.float64
        self._backend = moment_backend(settings.backend, old.device, plan.width, in_fp64)
        self._plan = plan
        self._normalize = settings.normalize
        self._old = old
        self._statistics: Statistics | None = None
        self._waiting: list[Batch] = []
        self._waiting_rows = 0
        self._faults = self._moments = old.new_zeros(2, dtype=torch.float64)
        self._count = old.new_zeros((), dtype=torch.int64)

    def fork(self) -> "Stream":
        other = copy.copy(self)
        other._waiting = list(self._waiting)
        other._statistics = self._statistics and self._statistics.fork()
        return other

    def for_second_pass(self) -> "Stream | None":
        """An empty stream that would do better on the same samples, if there is such a one."""
        if not isinstance(self._statistics, Sketch):
            return None
        other = copy.copy(self)
        other._statistics, other._waiting = self._statistics.for_second_pass(), []
        other._moments, other._count = self._moments * 0, self._count * 0
        return other

    def add(self, label: str, batch: Batch) -> None:
        count, device = batch.keep.sum(), self._old.device
        rows = self._waiting_rows + (int(count) if is_free_to_read(device) else len(batch.rows))
        may_stay_few = self._plan.method == "exact" and not self._statistics
        if rows < (self._plan.width if may_stay_few else min(_PANEL_ROWS, self._plan.width)):
            self._ensure_room(label, 8 * rows * (3 * self._plan.width + 5 * rows))
            if rows > self._waiting_rows:
                self._waiting.append(batch.own_copy())
                self._waiting_rows = rows
        else:
            statistics = self._begun(label)
            if len(batch.rows) < _PANEL_ROWS:
                self._waiting.append(batch)
            else:
                self._feed(statistics, batch)
            self._flush(statistics)
        self._count = self._count + count
        self._faults = torch.maximum(self._faults, batch.faults)

    def count(self, label: str) -> int:
        """Of the samples. On a GPU, this is where their faults come out."""
        check_faults(label, self._faults, is_final=True)
        return int(self._count)

    def spectrum(self, label: str, old: Tensor) -> tuple[Spectrum, float]:
        """Also as many samples of equal energy as would spread the energy as evenly."""
        if self._statistics:
            self._flush(self._statistics)
            self._ensure_room(label, self._plan.finishing_bytes)
            spectrum, moments = self._statistics.spectrum(old), self._moments
        else:
            piece = as_piece(joined(self._waiting), self._normalize, FLOAT_DTYPES)
            rows = torch.cat([part for part, _ in piece.staged(torch.float64)])
            rows *= piece.gain.sqrt()
            spectrum, moments = spectrum_of_rows(rows, old), _moments(rows.square().sum(dim=1))
        energy, squares = moments.tolist()
        return spectrum, energy**2 / squares if squares else int(self._count)

    def export(self, label: str) -> list[Tensor]:
        """What another rank's `absorb` takes. Samples that were waiting become statistics first."""
        statistics = self._begun(label)
        self._flush(statistics)
        return [torch.cat([self._moments, self._count[None]]), *statistics.export()]

    def absorb(self, label: str, exported: list[Tensor]) -> None:
        head, *rest = exported
        self._moments, self._count = self._moments + head[:2], self._count + head[2].long()
        self._begun(label).absorb(rest)

    def _begun(self, label: str) -> Statistics:
        if not self._statistics:
            self._ensure_room(label, self._plan.kept_bytes + self._plan.finishing_bytes)
            self._statistics = self._plan.begin(self._backend, self._old)
        return self._statistics

    def _flush(self, statistics: Statistics) -> None:
        if self._waiting:
            self._feed(statistics, joined(self._waiting))
        self._waiting, self._waiting_rows = [], 0

    def _feed(self, statistics: Statistics, batch: Batch) -> None:
        piece = as_piece(batch, self._normalize, self._backend.dtypes)
        self._moments = self._moments + _moments(statistics.add(piece))

    def _ensure_room(self, label: str, nbytes: int) -> None:
        method, width, _ = self._plan
        way_out = "set a lower max_rank"
        if method == "exact":
            way_out = (
                "method='incremental' with a max_rank needs only about 16 · d · max_rank bytes"
            )
        ensure_room(label, f"method {method!r} at d = {width:,}", nbytes, self._old.device, way_out)


def _moments(energies: Tensor) -> Tensor:
    return torch.stack([energies.sum(), energies.square().sum()])
