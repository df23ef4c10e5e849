"""The Gram matrices of a stack of narrow layers, which one batched product adds to."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gpm_fast._backends.select import requested_backend
from gpm_fast._bases.accumulator import Accumulator, Outcome
from gpm_fast._bases.distinct import DistinctSamples
from gpm_fast._bases.samples import check_peak
from gpm_fast._distributed.group import Processes
from gpm_fast._linalg import precise_device, to_fp64
from gpm_fast._model.sites import Site
from gpm_fast._recording.wanted import Wanted

_WIDEST = 64  # Past this, a member's own kernel repays its call.


def can_sum(sites: Sequence[Site], wanted: Mapping[Site, Wanted]) -> bool:
    """Return whether `StackSums` serves these members. A backend that is named runs its kernel."""
    first, is_named = sites[0], requested_backend(wanted[sites[0]].settings.backend)
    return len(sites) > 1 and not first.part.deal and first.width <= _WIDEST and not is_named


class StackSums:
    """At the end each member is solved as any layer is, from d rows with its Gram matrix."""

    def __init__(self, sites: Sequence[Site], wanted: Mapping[Site, Wanted]) -> None:
        self.sites = sites
        self._label, self._normalize = sites[0].stack_name, wanted[sites[0]].settings.normalize
        self._accumulators = [
            Accumulator(site.label, site.width, basis.cpu(), s._replace(normalize=False), energies)
            for site in sites
            for basis, s, energies in [wanted[site]]
        ]
        self._dtypes = [wanted[site].basis.dtype for site in sites]
        width, device = sites[0].width, precise_device(sites[0].input_device)
        # These are replaced and never written, since a batch may come in inference mode.
        self._gram = torch.zeros(len(sites), width, width, dtype=torch.float64, device=device)
        self._squares = self._gram.new_zeros(len(sites))
        self._count = self._peak = self._gram.new_zeros(())
        self._dtype = torch.float32
        self._distinct = DistinctSamples.empty(width)  # It counts all members' samples as one.

    def add(self, rows: Tensor, mask: Tensor | None) -> None:
        """Take samples whose last axis holds all members' entries, one member after the other."""
        if not rows.numel():
            return
        self._dtype = torch.promote_types(self._dtype, rows.dtype)
        x = to_fp64(rows).reshape(-1, *self._gram.shape[:2])
        keep = x.new_ones(len(x), dtype=torch.bool) if mask is None else mask.reshape(-1) != 0
        x = x.masked_fill(~keep.to(x.device)[:, None, None], 0)
        peaks = x.abs().amax(dim=(1, 2))
        self._peak = self._peak.maximum(peaks.max().nan_to_num(torch.inf, torch.inf))
        self._distinct = self._distinct.with_rows(x.flatten(1), peaks)
        x = x.transpose(0, 1)
        if self._normalize:
            x = x / x.norm(dim=2, keepdim=True).clamp(min=1e-300)
        self._gram = self._gram.baddbmm(x.mT, x)
        self._squares = self._squares + x.square().sum(dim=2).square().sum(dim=1)
        self._count = self._count + keep.sum().to(x.device)

    def finish(self, processes: Processes, *, counts_here: bool) -> dict[Site, Outcome]:
        """Return the outcomes of all processes' samples, with the same bits on each.

        A tensor-parallel group sees the same samples, so only one of it passes `counts_here`.
        """
        processes.each(lambda: check_peak(self._label, self._peak, is_final=True))
        own = (self._gram, self._squares, self._count, self._distinct.slots.int())
        sums = [tensor * counts_here for tensor in own]
        for tensor in sums if processes.are_several else ():
            processes.sum_(tensor)
        solved = processes.each(
            lambda: [] if processes.index else self._solve(*(t.cpu() for t in sums))
        )
        pairs = zip(self.sites, solved[0], strict=True)
        return {site: o._replace(basis=o.basis.to(site.basis_device)) for site, o in pairs}

    def _solve(self, gram: Tensor, squares: Tensor, count: Tensor, slots: Tensor) -> list[Outcome]:
        energies, vectors = torch.linalg.eigh(gram)
        total = energies.clamp_(min=0).sum(dim=1)
        factors = (vectors * (energies / total[:, None]).nan_to_num(0).sqrt()[:, None]).mT
        outcomes, effective = [], (total**2 / squares).nan_to_num(count.item()).tolist()
        for at, accumulator in enumerate(self._accumulators):
            if count:
                accumulator.add(factors[at])
            outcome = accumulator.finish()
            basis = outcome.basis.to(torch.promote_types(self._dtype, self._dtypes[at]))
            own = {"samples": int(count), "effective_samples": effective[at]}
            own["distinct_samples"] = DistinctSamples(slots).count()
            outcomes.append(outcome._replace(basis=basis, **own))
        return outcomes
