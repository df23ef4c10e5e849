"""Finishes a recording: pools the processes' statistics, so that all get the same bases.

Layers are solved in rounds, one layer to a process. Each owner takes in the others' statistics,
solves, and broadcasts the basis. A single process is a group of one. Work that may fail runs in
`Processes.each`, so that nobody waits for a process that has left.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.accumulator import Accumulator, Outcome, StackAccumulator
from gpm_fast._bases.private_sums import PrivateSums
from gpm_fast._distributed.group import Processes
from gpm_fast._model.sites import Site

AnyAccumulator = Accumulator | StackAccumulator | PrivateSums


class _Layer(NamedTuple):
    """Sites that have one accumulator in every process: a stack, or readers of one input."""

    sites: list[Site]
    accumulator: AnyAccumulator
    dtype: torch.dtype  # The widest that any process saw.
    is_shared: bool  # In this process, the accumulator also serves another layer.


def pooled_outcomes(
    processes: Processes,
    accumulators: dict[Site, AnyAccumulator],
    without: Container[Site],
    tp_group: int,
) -> dict[Site, Outcome]:
    """Return each site's outcome over all processes' samples, and empty `accumulators`.

    The processes of a tensor-parallel group pass the same number as `tp_group`.
    """
    sites, size = [site for site in accumulators if site not in without], processes.size
    layers = _common_layers(processes, sites, accumulators)
    accumulators.clear()
    outcomes: dict[Site, Outcome] = {}
    # The narrowest go first and free their statistics, which leaves most room for the widest.
    for first in reversed(range(0, len(layers), size)):
        with torch.inference_mode(False):
            outcomes |= _solve_round(processes, layers[first:], tp_group)
        del layers[first:]
    return {site: outcomes[site] for site in sites}


def _common_layers(
    processes: Processes, sites: Sequence[Site], accumulators: Mapping[Site, AnyAccumulator]
) -> list[_Layer]:
    """Return the layers, widest first, so that the problems of a round take about as long."""
    views = processes.each(lambda: [(id(accumulators[s]), accumulators[s].dtype) for s in sites])
    alike: defaultdict[tuple[tuple[int, torch.dtype], ...], list[Site]] = defaultdict(list)
    for site, key in zip(sites, zip(*views, strict=True), strict=True):
        alike[key].append(site)
    layers, uses = [], Counter(accumulators[own[0]] for own in alike.values())
    for key, own in alike.items():
        widest = max((dtype for _, dtype in key), key=lambda dtype: dtype.itemsize)
        layers.append(_Layer(own, accumulators[own[0]], widest, uses[accumulators[own[0]]] > 1))
    return sorted(layers, key=lambda layer: -layer.sites[0].width)


def _solve_round(
    processes: Processes, layers: Sequence[_Layer], tp_group: int
) -> dict[Site, Outcome]:
    """Solve the layers, of which process i owns the i-th."""
    bases: list[Tensor] = []

    def solve() -> list[tuple[Outcome, int]]:
        """Return the outcomes and their ranks. The bases are left out, and travel as one tensor."""
        own = _gather(processes, layers, tp_group)
        found = [own.finish()] if isinstance(own, Accumulator) else own.finish() if own else []
        bases.extend(outcome.basis for outcome in found)
        return [
            (o._replace(basis=o.basis.new_empty(0, device="cpu")), o.basis.shape[1]) for o in found
        ]

    outcomes: dict[Site, Outcome] = {}
    for owner, solved in enumerate(processes.each(solve)[: len(layers)]):
        (found, ranks), site = zip(*solved, strict=True), layers[owner].sites[0]
        is_stack = len(found) > 1
        if owner == processes.index:
            joined = torch.cat(bases, dim=1) if is_stack else bases[0]
        else:
            joined = found[0].basis.new_empty(site.width, sum(ranks), device=site.input_device)
        processes.broadcast_(owner, joined)
        parts = (part.to(site.basis_device, copy=is_stack) for part in joined.split(ranks, dim=1))
        whole = [outcome._replace(basis=basis) for outcome, basis in zip(found, parts, strict=True)]
        outcomes.update(zip(layers[owner].sites, cycle(whole)))  # Readers of one input share one.
    return outcomes


def _gather(processes: Processes, layers: Sequence[_Layer], tp_group: int) -> AnyAccumulator | None:
    """Return the accumulator of the layer that this process owns, with all processes' samples."""
    index, size = processes.index, processes.size
    if size == 1:  # An export would build statistics, which a layer with few samples never needs.
        return layers[0].accumulator
    own: AnyAccumulator | None = None
    messages: dict[int, list[Tensor]] = {}
    inbox: list[Tensor] = []

    def export() -> dict[int, Hashable]:
        """Return a checksum for each layer that has samples here."""
        nonlocal own
        for owner, (_, accumulator, dtype, is_shared) in enumerate(layers):
            has_samples = accumulator.count() > 0
            if owner == index:
                if is_shared and isinstance(accumulator, Accumulator):
                    accumulator = accumulator.fork()
                own = accumulator
                inbox.extend(map(torch.empty_like, own.export(dtype)))
            if has_samples:
                messages[owner] = accumulator.export(dtype)
        return {at: (tp_group, *(float(x.sum()) for x in parts)) for at, parts in messages.items()}

    checksums, failure = processes.each(export), None
    senders = [
        _counted([theirs.get(owner) for theirs in checksums], owner) for owner in range(size)
    ]
    for shift in range(1, size):
        to, source = (index + shift) % size, (index - shift) % size
        into = inbox if source in senders[index] else []
        processes.swap(messages[to] if index in senders[to] else [], to, into, source)
        if into and own and not failure:
            try:
                own.absorb(into)
            except Exception as error:  # The others still need this process for their swaps.
                failure = error
    if failure:
        raise failure
    return own


def _counted(checksums: Sequence[Hashable], owner: int) -> set[int]:
    """Return the processes whose samples count: one for each checksum, and the owner if it can.

    A tensor-parallel group repeats a layer's samples, but under sequence parallelism it may divide
    them instead. Only the samples themselves tell which.
    """
    first = {checksums[process]: process for process in (*reversed(range(len(checksums))), owner)}
    return {process for checksum, process in first.items() if checksum is not None}
