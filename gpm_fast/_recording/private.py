"""`PrivateSession`: a recording with differential privacy for each row of a batch.

Whatever reaches the memory comes from noisy sums, or from a call on a blank row, or is the same in
every call. Each example adds at most 1 to the squared norm of each distinct input's sums.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, combinations, islice
from typing import Any, NamedTuple

import torch

from gpm_fast._bases.accumulator import Accumulator, LayerRequest, Outcome
from gpm_fast._bases.budget import MethodChoice, free_bytes
from gpm_fast._bases.privacy import Privacy, noise_multiplier, standard_normal
from gpm_fast._bases.private_sums import COUNT_NORM, PrivateSums
from gpm_fast._distributed.dtensor import local_part
from gpm_fast._distributed.group import Processes
from gpm_fast._memory.memory import Memory
from gpm_fast._model.layers.found import Layout
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import Site, stacked
from gpm_fast._recording import examples, rows
from gpm_fast._recording.batches import Attempt, Forward, call_on_each
from gpm_fast._recording.example_calls import ExampleCalls, Structure
from gpm_fast._recording.examples import Call, CallObserver, Input
from gpm_fast._recording.loaders import each_example_once
from gpm_fast._recording.padded_lengths import PaddedLengths, check_fixed
from gpm_fast._recording.pooling import AnyAccumulator, pooled_outcomes
from gpm_fast._recording.session import Findings, RecordingSession, Request, layer_requests
from gpm_fast._torch_compat import version_of, without_function_modes
from gpm_fast._utils import format_bytes
from gpm_fast._warnings import PrivacyWarning, some, warn


class _Closing(NamedTuple):
    """What a process tells the others at the end."""

    leader: int  # This is the first rank of its tensor-parallel group.
    examples: float
    sample: list[float]  # These few numbers depend on all of its sums.
    structures: set[Structure]
    lengths: PaddedLengths
    faults: list[tuple[str, str]]


def check_room(requests: Mapping[Site, LayerRequest]) -> None:
    """Refuse layers whose Gram matrices do not fit. Which of them share one is not known yet."""
    by_device = defaultdict[torch.device, list[Site]](list)
    for members in _summed(requests):
        by_device[members[0].input_device] += members
    for device, sites in by_device.items():
        widest, nbytes = max(sites, key=lambda s: s.width), sum(8 * s.width**2 for s in sites)
        label, basis, settings, _ = requests[widest]
        finishing = MethodChoice("exact", widest.width, 0, basis.shape[1]).finishing_bytes
        is_over_budget = settings.method != "exact" and nbytes > settings.memory_budget
        needed = nbytes + finishing + 16 * widest.width**2
        if is_over_budget or needed > free_bytes(device):
            limit = "is past memory_budget; raise that, or" if is_over_budget else "does not fit;"
            raise (ValueError if is_over_budget else MemoryError)(
                f"{label} has d = {widest.width:,}, and a private recording keeps a d × d Gram "
                f"matrix for each layer: {format_bytes(nbytes if is_over_budget else needed)} on "
                f"{device} {limit} freeze the widest layers and give them a max_rank of 0"
            )


def _summed(requests: Mapping[Site, LayerRequest]) -> list[list[Site]]:
    """Return the layers and stacks that need sums. One that may keep no direction adds no noise."""
    stacks = stacked(requests)
    return [own for own in stacks if any(requests[site].settings.max_rank != 0 for site in own)]


class PrivateSession(RecordingSession):
    """Sums each example's bounded Gram matrices, pools them, and adds the noise once."""

    observer: CallObserver

    def __init__(
        self, processes: Processes, start: Callable[[], tuple[ModelScan, Memory]], request: Request
    ) -> None:
        self._sums: dict[Site, PrivateSums] = {}
        self._examples = 0
        self._faults: dict[tuple[str, str], None] = {}
        self._layouts: Mapping[str, Layout] = {}
        self._other_uses: set[str] = set()  # The blank row has shown these of the candidates.
        super().__init__(processes, start, request)

    def _observe(self, requests: Mapping[Site, LayerRequest]) -> Container[Site]:
        assert self._request.privacy
        self._privacy = Privacy.checked(*self._request.privacy)
        check_room(requests)
        self._requests, self.observer = requests, CallObserver(self._scan, self._processes)
        self._calls = ExampleCalls(self._scan.model, self.observer, self._add)
        return ()

    def _add_sites(self, sites: list[Site]) -> None:
        """Do nothing, since the sums are made once the blank row has shown all that it can."""

    def checked(self, batches: Iterable[Any]) -> Iterable[Any]:
        own: list[Iterable[Any]] = []
        self._processes.each(lambda: own.append(each_example_once(batches)))
        return own[0]

    def calls(self, batches: Iterable[Any], forward: Forward | None) -> Iterator[Any]:
        rest, first = iter(batches), list[Any]()
        self._buffers = {t: local_part(t.tensor).clone() for t in self._scan.tensors if t.slot}
        self._versions = {t: version_of(t.tensor) for t in self._scan.tensors if not t.slot}

        def blank() -> list[Any]:
            first.extend(islice(rest, 1))
            return list(map(rows.blank_row, first))

        blanks = [*chain(*self._processes.each(blank))][:1]
        for row in blanks:
            # A model that refuses a blank row only shares fewer inputs.
            call_on_each(self._scan.model, [Attempt(row)], forward)
            self._keep_found(call := self.observer.take_call())
            self._share_inputs(call)
            self._calls.prepare(row, call)
        return chain.from_iterable(map(self._calls.for_batch, chain(first, rest)))

    def _keep_found(self, blank: Call) -> None:
        """Take the weights that the blank row has found. No example may add to them."""
        sites, self._layouts, bypassed = self._agree(blank.bypassed)
        self._other_uses = bypassed & {n for own in self._scan.candidates for n in own.owners}
        self._requests = {**self._requests, **layer_requests(sites, self._memory, self._request)}
        self._processes.each(lambda: check_room(self._requests))

    def _share_inputs(self, blank: Call) -> None:
        """Make one sum for the layers that read the same tensors.

        The memory shows which layers share, so real rows must not decide that by their routes.
        """
        reads = defaultdict[Site, list[int]](list)
        for at, own in enumerate(blank.inputs):
            for site in own.readers:
                reads[site].append(at)
        stacks = _summed(self._requests)
        views = self._processes.each(lambda: [tuple(reads[own[0]]) for own in stacks])
        groups = defaultdict[Hashable, list[Site]](list)
        for members, seen in zip(stacks, zip(*views, strict=True), strict=True):
            groups[seen if all(seen) else members[0]].extend(members)

        def make() -> None:
            for sites in groups.values():
                requests, first = [self._requests[site] for site in sites], sites[0]
                dtype = torch.float64 if first.weight.dtype == torch.float64 else torch.float32
                is_stack = first.part.member is not None
                sums = PrivateSums(requests, first.input_device, dtype, is_stack=is_stack)
                self._sums |= dict.fromkeys(sites, sums)

        self._processes.each(make)

    def _add(self, call: Call, axes: Sequence[int | None], count: int) -> None:
        inputs = defaultdict[PrivateSums, list[tuple[Input, int | None]]](list)
        for own, axis in zip(call.inputs, axes, strict=True):
            for sums in {self._sums[site] for site in own.readers if site in self._sums}:
                inputs[sums].append((own, axis))
        # The observer would look at each of these many operations.
        with without_function_modes(), self.observer.hidden_reads.paused():
            for sums, own_inputs in inputs.items():
                for parts in examples.by_example(own_inputs, count):
                    sums.add(parts)
        self._examples += count
        self._faults |= dict.fromkeys(call.faults)

    def checked_closings(self) -> tuple[list[_Closing], Structure]:
        """End the calls, and refuse what would break the guarantee. No noise is drawn yet."""
        processes, distinct = self._processes, dict.fromkeys(self._sums.values())
        own_rank = processes.global_rank(processes.index)
        # A tensor-parallel group repeats or divides each example. Its mean keeps the bound in both.
        group = self.observer.tensor_parallel_group or {own_rank}

        def close() -> _Closing:
            self.observer.raise_failure()
            self._check_unchanged()
            sample = [number for sums in distinct for number in sums.close(1 / len(group))]
            count, calls, faults = self._examples / len(group), self._calls, [*self._faults]
            return _Closing(min(group), count, sample, calls.structures, calls.lengths, faults)

        closings = processes.each(close)
        _check_own_data(closings)
        check_fixed([*{own.leader: own.lengths for own in closings}.values()])
        return closings, _common_structure(set().union(*(own.structures for own in closings)))

    def _conclude(self) -> Findings:
        processes, privacy = self._processes, self._privacy
        assert privacy
        closings, (names, heads) = self.checked_closings()
        distinct = [*dict.fromkeys(self._sums.values())]
        own_rank = processes.global_rank(processes.index)
        if privacy.is_weak:
            warn(
                PrivacyWarning,
                f"epsilon = {privacy.epsilon:g} with delta = {privacy.delta:g} promises next to "
                "nothing, so guard this memory as its data; usual are epsilon=3.0, delta=1e-6",
            )
        z, count = noise_multiplier(privacy), sum(own.examples for own in closings)
        # The count is one more entry of each input's sums, so its noise does not grow with theirs.
        count = processes.from_process(0, count + z / COUNT_NORM * float(standard_normal(1)))
        for sums in distinct:
            sums.sigma, sums.examples = z * math.sqrt(len(distinct)), count
        accumulators: dict[Site, AnyAccumulator] = {**self._sums}
        self._sums.clear()
        distinct.clear()
        found = pooled_outcomes(processes, accumulators, (), own_rank)
        outcomes = {
            site: found.get(site) or _without_samples(request)
            for site, request in self._requests.items()
            if site.name not in names
        }
        faults = dict.fromkeys(fault for own in closings for fault in own.faults)
        return Findings(outcomes, names | self._other_uses, self._layouts, faults, heads)

    def _check_unchanged(self) -> None:
        changed = [
            own for own, before in self._versions.items() if version_of(own.tensor) != before
        ]
        for own, before in self._buffers.items():
            now = local_part(own.tensor)
            if now.shape != before.shape or not now.isclose(before, 0, 0, equal_nan=True).all():
                changed.append(own)
        if changed:
            raise ValueError(
                f"{some([own.name for own in changed])}: the model's calls change this tensor, so "
                "the memory's seal would tell of the examples; stop that in eval mode (an "
                "embedding's max_norm does it), or exclude it"
            )


class PrivateRehearsal(PrivateSession):
    """Makes a private recording's calls and checks. It keeps no sums, so it spends no privacy."""

    def _add(self, call: Call, axes: Sequence[int | None], count: int) -> None:
        pass


def _without_samples(request: LayerRequest) -> Outcome:
    label, basis, settings, energies = request
    return (
        Accumulator(label, len(basis), basis, settings, energies)
        .finish()
        ._replace(method="private")
    )


def _check_own_data(closings: Sequence[_Closing]) -> None:
    """Refuse processes that ran the same examples, each of which would count several times."""
    samples = {own.leader: torch.tensor(own.sample, device="cpu") for own in closings}
    for (rank, one), (other_rank, other) in combinations(samples.items(), 2):
        if (one - other).norm() < 1e-6 * one.norm():
            raise ValueError(
                f"ranks {rank} and {other_rank} recorded the same examples, and a private "
                "recording needs each once; give every process its own part of the data"
            )


def _common_structure(structures: set[Structure]) -> Structure:
    """Return what every call has shown. The memory stores it, so no example may decide it."""
    if len(structures) > 1:
        used = [bypassed | heads for bypassed, heads in structures]
        names = sorted(frozenset.union(*used) - frozenset.intersection(*used))
        raise ValueError(
            f"{some(names)}: only some examples make the model use this weight in another way, "
            "and the memory would tell of them; exclude it"
        )
    return structures.pop()
