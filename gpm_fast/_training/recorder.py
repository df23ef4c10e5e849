"""One recording, from its settings to each layer's outcome, on one rank or on many."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch import Tensor

from gpm_fast._bases.growth import Growth, Outcome
from gpm_fast._bases.settings import Settings
from gpm_fast._peers import Peers
from gpm_fast._projection.agreement import Likeness, check_alike, checksum
from gpm_fast._projection.choice import Chooser
from gpm_fast._training import fsdp
from gpm_fast._training.guard import Guard
from gpm_fast._training.inventory import Site
from gpm_fast._training.pooling import pooled_outcomes
from gpm_fast._training.ranks import check_meshes
from gpm_fast._training.recording import Observer
from gpm_fast._training.sharing import SharedGrowths

Wanted = Mapping[Site, tuple[Tensor, Settings]]


class Recorded(NamedTuple):
    outcomes: dict[Site, Outcome]
    bypassed: set[Site]
    unplaced: list[str]  # the layers whose padding was recorded


class Recorder:
    """`wanted` gives each layer's old basis and settings."""

    def __init__(self, guard: Guard, peers: Peers, wanted: Callable[[], Wanted]) -> None:
        self._peers = peers
        check_alike(peers, peers.each(lambda: self._begin(guard, wanted())))

    def finish(self) -> Recorded:
        observer, sites = self.observer, self._growths.sites
        if not self._peers.are_several:
            outcomes = self._growths.finish(without=observer.bypassed)
            return Recorded(outcomes, observer.bypassed, observer.padding.unplaced())
        growths: dict[Site, Growth] = {}

        def close() -> tuple[list[str], list[str]]:
            observer.raise_failure()
            growths.update(self._growths.hand_over())
            return [site.name for site in observer.bypassed], observer.padding.unplaced()

        seen = self._peers.each(close)
        names = {name for bypassed, _ in seen for name in bypassed}
        bypassed = {site for site in sites if site.name in names}
        team = min(observer.team, default=self._peers.global_rank(self._peers.rank))
        return Recorded(
            pooled_outcomes(self._peers, growths, bypassed, team),
            bypassed,
            list(dict.fromkeys(label for _, unplaced in seen for label in unplaced)),
        )

    def _begin(self, guard: Guard, wanted: Wanted) -> dict[str, Likeness]:
        for backend, device in {
            (s.backend, fsdp.compute_device(x.weight)) for x, (_, s) in wanted.items()
        }:
            Chooser(backend, device)  # one that cannot run says so before the work
        self._growths = SharedGrowths(wanted)
        slots, are_several = fsdp.sharded_parameters(guard.model), self._peers.are_several
        self.observer = Observer(list(wanted), self._growths.add, slots, defers=are_several)
        check_meshes(self._peers, guard.inventory)
        if not are_several:
            return {}
        return {
            site.label: Likeness(
                {"recordings": guard.memory.recordings, "d and k": tuple(basis.shape)}
                | settings._replace(backend=None)._asdict(),
                checksum(basis),
            )
            for site, (basis, settings) in wanted.items()
        }
