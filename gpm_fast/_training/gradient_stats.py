"""The share of each layer's gradient that is left after projection."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import ProtectedTensor


class GradientStats:
    def __init__(self, is_enabled: bool = False) -> None:
        self.is_enabled = is_enabled
        # A gradient that is projected twice would seem to survive whole, so it is measured once.
        self.measured: set[str] = set()
        self._norms: dict[str, tuple[Tensor, Tensor]] = {}

    def norms(self, gradients: Mapping[ProtectedTensor, Tensor]) -> dict[str, Tensor]:
        """Return the norms that are still to be measured: one for each site, or for a stack."""
        found = {}
        for own, gradient in gradients.items():
            # The members of a stack share one name, and so one figure.
            for name, site in {site.stack_name: site for site in own.sites}.items():
                if name not in self.measured:
                    rows = site.region.rows if site.part.member is None else None
                    values = own.placement.within(gradient, site.region._replace(rows=rows))
                    dtype = torch.promote_types(values.dtype, torch.float32)
                    found[name] = torch.linalg.vector_norm(values, dtype=dtype)
        return found

    def note(self, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
        self._norms |= {name: (before[name], after[name]) for name in before}
        self.measured.update(before)

    def shares(self, scan: ModelScan) -> dict[str, float]:
        """Return each layer's share of the energy in the last step, or its adapter's."""
        shares: dict[str, float] = {}
        for base, site in [*((s, s) for s in scan.sites), *(a[:2] for a in scan.adapters)]:
            norms = self._norms.get(site.stack_name)
            before, after = map(float, norms) if norms else (0.0, 0.0)
            if 0 < before < torch.inf:
                shares |= dict.fromkeys(base.names, (after / before) ** 2)
        return shares
