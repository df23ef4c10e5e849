"""What the recordings have left behind, by layer name."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from gpm_fast._bases.growth import Outcome
from gpm_fast._training.inventory import Site
from gpm_fast._warnings import CoverageWarning


class Entry(NamedTuple):
    basis: Tensor
    samples: int = 0  # in the last recording
    captured: float = 0.0  # of their energy
    method: str = ""


class Memory:
    def __init__(self) -> None:
        self.recordings = 0
        self.bypassed: set[str] = set()
        # Names that have left the model stay here: a head may be swapped out and in again.
        self._entries: dict[str, Entry] = {}
        self._copies = WeakIdKeyDictionary()

    def entry(self, site: Site) -> Entry:
        """With the basis on the weight's device. A layer that is new starts at k = 0."""
        for name in site.names:
            entry = self._entries.get(name)
            if entry and len(entry.basis) == site.width:
                if entry.basis.device != site.weight.device:
                    entry = entry._replace(basis=self._moved(entry.basis, site.weight.device))
                    self._store(site, entry)
                return entry
        return Entry(torch.empty(site.width, 0, dtype=torch.float32, device=site.weight.device))

    def follow(self, before: Sequence[Site], after: Sequence[Site]) -> None:
        """Keep up with a changed model: a weight that was renamed takes its basis along."""
        earlier = {site.weight: site for site in before}
        renamed = [
            (site, self.entry(earlier[site.weight]))
            for site in after
            if site.weight in earlier and earlier[site.weight].names != site.names
        ]
        for site, entry in renamed:
            self._store(site, entry)
        widths = {site.name: site.width for site in before if self.entry(site).basis.shape[1]}
        resized = [
            site.label
            for site in after
            if widths.get(site.name, site.width) != site.width and site.weight not in earlier
        ]
        if resized:
            message = f"a new input width leaves nothing protected in {', '.join(resized)}"
            warnings.warn(message, CoverageWarning, stacklevel=4)

    def commit(self, outcomes: Mapping[Site, Outcome], bypassed: Iterable[Site]) -> None:
        for site, outcome in outcomes.items():
            basis = outcome.basis if outcome.added else self.entry(site).basis
            self._store(site, Entry(basis, outcome.samples, outcome.captured, outcome.method))
        self.bypassed.update(name for site in bypassed for name in site.names)
        self.recordings += 1

    def _moved(self, basis: Tensor, device: torch.device) -> Tensor:
        """Layers that share a basis still do on the new device."""
        copies = self._copies.setdefault(basis, {})
        if device not in copies:
            copies[device] = basis.to(device)
        moved: Tensor = copies[device]
        return moved

    def _store(self, site: Site, entry: Entry) -> None:
        self._entries.update(dict.fromkeys(site.names, entry))
