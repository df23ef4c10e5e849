"""From each rank's statistics to one basis for all.

Layers are dealt out in rounds, one to a rank. Each owner takes in the others' statistics, solves,
and broadcasts. Work that may fail runs in `Peers.each`, so that no rank waits for one that left.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.growth import Growth, Outcome
from gpm_fast._peers import Peers
from gpm_fast._training.fsdp import compute_device
from gpm_fast._training.inventory import Site


class _Layer(NamedTuple):
    """Sites that share their builder on every rank."""

    sites: list[Site]
    growth: Growth
    dtype: torch.dtype


def pooled_outcomes(
    peers: Peers, growths: dict[Site, Growth], without: Container[Site], team: int
) -> dict[Site, Outcome]:
    """Empties `growths`. The ranks of a tensor-parallel group have the same `team`."""
    order = [site for site in growths if site not in without]
    layers = _common_layers(peers, order, growths)
    growths.clear()
    outcomes: dict[Site, Outcome] = {}
    while layers:  # each round frees its statistics before the next is solved
        uses = Counter(layer.growth for layer in layers)
        dealt, layers = layers[: peers.size], layers[peers.size :]
        with torch.inference_mode(False):
            found = _Round(peers, dealt, uses).run(team)
        for layer, outcome in zip(dealt, found, strict=True):
            outcomes |= dict.fromkeys(layer.sites, outcome)
    return {site: outcomes[site] for site in order}


def _common_layers(
    peers: Peers, sites: Sequence[Site], growths: Mapping[Site, Growth]
) -> list[_Layer]:
    """Widest first, so that the problems of a round take about as long."""
    numbers = {growth: number for number, growth in enumerate(growths.values())}
    views = peers.each(lambda: [(numbers[growths[s]], growths[s].tally()[1]) for s in sites])
    alike: defaultdict[tuple[tuple[int, torch.dtype], ...], list[Site]] = defaultdict(list)
    for site, key in zip(sites, zip(*views, strict=True), strict=True):
        alike[key].append(site)
    layers = [
        _Layer(own, growths[own[0]], reduce(torch.promote_types, (dtype for _, dtype in key)))
        for key, own in alike.items()
    ]
    return sorted(layers, key=lambda layer: -layer.sites[0].width)


class _Round:
    """Rank i owns `layers[i]`."""

    def __init__(self, peers: Peers, layers: Sequence[_Layer], uses: Mapping[Growth, int]) -> None:
        self._peers, self._layers, self._uses = peers, layers, uses
        self._messages: dict[int, list[Tensor]] = {}
        self._inbox: list[Tensor] = []
        self._own: Growth | None = None
        self._failure: Exception | None = None
        self._basis = torch.empty(0)

    def run(self, team: int) -> list[Outcome]:
        peers = self._peers
        marks = peers.each(partial(self._prepare, team))
        senders = [_distinct([m.get(owner) for m in marks], owner) for owner in range(peers.size)]
        for shift in range(1, peers.size):
            to, source = (peers.rank + shift) % peers.size, (peers.rank - shift) % peers.size
            into = self._inbox if source in senders[peers.rank] else []
            peers.swap(self._messages[to] if peers.rank in senders[to] else [], to, into, source)
            if into and self._own and not self._failure:
                try:
                    self._own.absorb(into)
                except Exception as error:  # the swaps go on, and `_solve` raises it
                    self._failure = error
        self._inbox = []
        solved = peers.each(self._solve)
        return [self._spread(owner, *found) for owner, found in enumerate(solved) if found]

    def _prepare(self, team: int) -> dict[int, Hashable]:
        """For each layer with samples here, a mark that is equal where they are the same ones."""
        for owner, (_, growth, dtype) in enumerate(self._layers):
            has_samples = growth.tally()[0] > 0
            if owner == self._peers.rank:
                growth = self._own = growth.fork() if self._uses[growth] > 1 else growth
                self._inbox = [torch.empty_like(part) for part in growth.export(dtype)]
            if has_samples:
                self._messages[owner] = growth.export(dtype)
        return {
            owner: (team, *(float(part.sum()) for part in message))
            for owner, message in self._messages.items()
        }

    def _solve(self) -> tuple[Outcome, int] | None:
        if self._failure:
            raise self._failure
        if self._own is None:
            return None
        outcome = self._own.finish()
        self._basis = outcome.basis
        return outcome._replace(basis=outcome.basis.new_empty(0, device="cpu")), self._basis.shape[
            1
        ]

    def _spread(self, owner: int, outcome: Outcome, rank: int) -> Outcome:
        site, basis = self._layers[owner].sites[0], self._basis
        if owner != self._peers.rank:
            basis = outcome.basis.new_empty(site.width, rank, device=compute_device(site.weight))
        self._peers.broadcast_(owner, basis)
        return outcome._replace(basis=basis.to(site.basis_device))


def _distinct(marks: Sequence[Hashable], owner: int) -> set[int]:
    """The ranks whose statistics count. Tensor parallelism shows several the same samples."""
    first = {marks[rank]: rank for rank in (*reversed(range(len(marks))), owner)}
    return {rank for mark, rank in first.items() if mark is not None}
