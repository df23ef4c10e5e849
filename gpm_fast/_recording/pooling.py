"""Pools the statistics of all processes, so that all get the same bases.

Layers are dealt out in rounds, one to a process. Each owner takes in the others' statistics,
solves, and broadcasts. Work that may fail runs in `Processes.each`, so that nobody waits for a
process that has left.
"""

from collections import Counter, defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.accumulator import Accumulator, Outcome
from gpm_fast._distributed.group import Processes
from gpm_fast._model.sites import Site


class _Layer(NamedTuple):
    """Sites that share their accumulator in every process."""

    sites: list[Site]
    accumulator: Accumulator
    dtype: torch.dtype


def pooled_outcomes(
    processes: Processes,
    accumulators: dict[Site, Accumulator],
    without: Container[Site],
    tp_group: int,
) -> dict[Site, Outcome]:
    """Return each layer's outcome over all processes' samples, and empty `accumulators`.

    The processes of a tensor-parallel group pass the same number as `tp_group`.
    """
    order = [site for site in accumulators if site not in without]
    layers = _common_layers(processes, order, accumulators)
    accumulators.clear()
    outcomes: dict[Site, Outcome] = {}
    while layers:  # each round frees its statistics before the next is solved
        with torch.inference_mode(False):
            outcomes |= _solve_round(processes, layers, tp_group)
        layers = layers[processes.size :]
    return {site: outcomes[site] for site in order}


def _common_layers(
    processes: Processes, sites: Sequence[Site], accumulators: Mapping[Site, Accumulator]
) -> list[_Layer]:
    """Return the layers, widest first, so that the problems of a round take about as long."""
    numbers = {accumulator: number for number, accumulator in enumerate(accumulators.values())}
    views = processes.each(
        lambda: [(numbers[accumulators[s]], accumulators[s].dtype) for s in sites]
    )
    alike: defaultdict[tuple[tuple[int, torch.dtype], ...], list[Site]] = defaultdict(list)
    for site, key in zip(sites, zip(*views, strict=True), strict=True):
        alike[key].append(site)
    layers = [
        _Layer(own, accumulators[own[0]], max((x for _, x in key), key=lambda x: x.itemsize))
        for key, own in alike.items()
    ]
    return sorted(layers, key=lambda layer: -layer.sites[0].width)


def _solve_round(
    processes: Processes, layers: Sequence[_Layer], tp_group: int
) -> dict[Site, Outcome]:
    """Solve the first layers, of which process i owns the i-th."""
    uses, dealt = Counter(layer.accumulator for layer in layers), layers[: processes.size]
    own: Accumulator | None = None
    messages: dict[int, list[Tensor]] = {}
    inbox: list[Tensor] = []
    failures: list[Exception] = []
    basis = torch.empty(0)

    def export() -> dict[int, Hashable]:
        """Return a mark for each layer with samples here. It is equal for equal samples."""
        nonlocal own
        for owner, (_, accumulator, dtype) in enumerate(dealt):
            has_samples = accumulator.count() > 0
            if owner == processes.index:
                accumulator = own = accumulator.fork() if uses[accumulator] > 1 else accumulator
                inbox.extend(map(torch.empty_like, accumulator.export(dtype)))
            if has_samples:
                messages[owner] = accumulator.export(dtype)
        return {at: (tp_group, *(float(x.sum()) for x in parts)) for at, parts in messages.items()}

    def solve() -> tuple[Outcome, int] | None:
        """Return the outcome and its rank. The basis travels as a tensor, and is left out."""
        nonlocal basis
        if failures:
            raise failures[0]
        if own is None:
            return None
        basis = (outcome := own.finish()).basis
        return outcome._replace(basis=basis.new_empty(0, device="cpu")), basis.shape[1]

    marks = processes.each(export)
    senders = [_distinct([m.get(owner) for m in marks], owner) for owner in range(processes.size)]
    for shift in range(1, processes.size):
        to, source = (
            (processes.index + shift) % processes.size,
            (processes.index - shift) % processes.size,
        )
        into = inbox if source in senders[processes.index] else []
        processes.swap(messages[to] if processes.index in senders[to] else [], to, into, source)
        if into and own and not failures:
            try:
                own.absorb(into)
            except Exception as error:  # the swaps go on, and `solve` raises it
                failures.append(error)
    inbox.clear()
    outcomes: dict[Site, Outcome] = {}
    for owner, (outcome, rank) in enumerate(filter(None, processes.each(solve))):
        site, found = dealt[owner].sites[0], basis
        if owner != processes.index:
            found = outcome.basis.new_empty(site.width, rank, device=site.input_device)
        processes.broadcast_(owner, found)
        outcome = outcome._replace(basis=found.to(site.basis_device))
        outcomes |= dict.fromkeys(dealt[owner].sites, outcome)
    return outcomes


def _distinct(marks: Sequence[Hashable], owner: int) -> set[int]:
    """Return the processes whose statistics count. Tensor parallelism repeats samples."""
    first = {marks[process]: process for process in (*reversed(range(len(marks))), owner)}
    return {process for mark, process in first.items() if mark is not None}
