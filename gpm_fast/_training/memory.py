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


class Task(NamedTuple):
    """What one recording did to a layer."""

    recording: int  # counted from 1
    k: int  # afterwards
    samples: int
    captured: float  # the share of their energy
    method: str


class Entry(NamedTuple):
    basis: Tensor
    kind: str
    history: tuple[Task, ...] = ()


class Memory:
    def __init__(self) -> None:
        self.recordings = 0
        self.bypassed: set[str] = set()
        # Names that have left the model stay here: a head may be swapped out and in again.
        self.entries: dict[str, Entry] = {}
        self._said_resized: set[tuple[str, int]] = set()
        self._copies = WeakIdKeyDictionary()

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_copies"}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _copies=WeakIdKeyDictionary())

    def entry(self, site: Site) -> Entry:
        """With the basis on the site's device for it. A layer that is new starts at k = 0."""
        for name in site.names:
            entry = self.entries.get(name)
            if entry and len(entry.basis) == site.width:
                if entry.basis.device != site.basis_device:
                    entry = entry._replace(basis=self._moved(entry.basis, site.basis_device))
                    self._store(site, entry)
                return entry._replace(kind=site.kind)
        empty = torch.empty(site.width, 0, dtype=torch.float32, device=site.basis_device)
        return Entry(empty, site.kind)

    def follow(self, before: Sequence[Site], after: Sequence[Site]) -> None:
        """Keep up with a changed model: a weight that was renamed takes its basis along."""
        earlier = {(id(site.weight), site.region): site for site in before}
        past = {site: earlier.get((id(site.weight), site.region)) for site in after}
        renamed = [
            (new, self.entry(old)) for new, old in past.items() if old and old.names != new.names
        ]
        for site, entry in renamed:
            self._store(site, entry)
        resized = [
            site.label
            for site in after
            if (kept := self.entries.get(site.name))
            and len(kept.basis) != site.width
            and kept.basis.shape[1]
            and (site.name, site.width) not in self._said_resized
        ]
        names = {name for site in after for name in site.names}
        gone = [
            s.name for s in before if names.isdisjoint(s.names) and self.entry(s).basis.shape[1]
        ]
        resized += [
            site.label
            for site in after
            if site.name.startswith(tuple(f"{name}." for name in gone))
            and site.name not in self.entries
        ]
        self._said_resized = {(site.name, site.width) for site in after}
        if resized:
            message = (
                f"a new layer or input width leaves nothing protected in {', '.join(resized)}; "
                "record the old tasks again, if you still can"
            )
            warnings.warn(message, CoverageWarning, stacklevel=4)

    def commit(self, outcomes: Mapping[Site, Outcome], bypassed: Iterable[Site]) -> None:
        self.recordings += 1
        for site, outcome in outcomes.items():
            old = self.entry(site)
            basis = outcome.basis if outcome.added else old.basis
            task = Task(
                self.recordings, basis.shape[1], outcome.samples, outcome.captured, outcome.method
            )
            self._store(site, Entry(basis, site.kind, (*old.history, task)))
        self.bypassed.update(name for site in bypassed for name in site.names)

    def _moved(self, basis: Tensor, device: torch.device) -> Tensor:
        """Layers that share a basis still do on the new device."""
        copies = self._copies.setdefault(basis, {})
        if device not in copies:
            copies[device] = basis.to(device)
        moved: Tensor = copies[device]
        return moved

    def _store(self, site: Site, entry: Entry) -> None:
        self.entries.update(dict.fromkeys(site.names, entry))
