"""`RecordingSession`: one recording, from its settings to each layer's outcome."""

from collections.abc import Callable, Mapping
from itertools import chain
from typing import NamedTuple

from gpm_fast._backends.select import Chooser
from gpm_fast._bases.accumulator import Accumulator, Outcome
from gpm_fast._distributed.group import Processes
from gpm_fast._distributed.replicas import Description, check_alike, describe_basis
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import Site, stacked
from gpm_fast._recording.hooks import Observer
from gpm_fast._recording.lockstep import check_meshes
from gpm_fast._recording.pooling import pooled_outcomes
from gpm_fast._recording.shared_inputs import SharedInputs
from gpm_fast._recording.stack_sums import StackSums, can_sum
from gpm_fast._recording.wanted import Wanted


class Recorded(NamedTuple):
    outcomes: dict[Site, Outcome]
    bypassed: set[Site]
    faults: list[tuple[str, str]]  # Each is a layer and a cause.
    hidden_heads: set[str]  # These embeddings make logits outside any module.


class RecordingSession:
    """Owns the hooks and the accumulators. It returns results, and changes no memory.

    `start` gives the scan, the number of recordings so far, and what is wanted. It runs here, so
    that an error in one process's settings is raised in all.
    """

    def __init__(
        self,
        processes: Processes,
        start: Callable[[], tuple[ModelScan, int, Mapping[Site, Wanted]]],
    ) -> None:
        self._processes = processes
        check_alike(processes, processes.each(lambda: self._begin(*start())))

    def finish(self) -> Recorded:
        observer, processes = self.observer, self._processes
        hidden_heads = observer.embeddings.hidden_heads
        if not processes.are_several:
            outcomes = self._inputs.finish(without=observer.bypassed)
            outcomes |= self._finish_stacks(observer.bypassed, counts_here=True)
            return Recorded(outcomes, observer.bypassed, observer.faults(), hidden_heads)
        accumulators: dict[Site, Accumulator] = {}

        def close() -> tuple[list[str], list[tuple[str, str]], set[str]]:
            observer.raise_failure()
            accumulators.update(self._inputs.hand_over())
            return [site.name for site in observer.bypassed], observer.faults(), hidden_heads

        names, faults, heads = (
            dict.fromkeys(chain(*own)) for own in zip(*processes.each(close), strict=True)
        )
        bypassed = {site for site in self._sites if site.name in names}
        leader = min(observer.tensor_parallel_group, default=processes.global_rank(processes.index))
        outcomes = pooled_outcomes(processes, accumulators, bypassed, leader)
        is_leader = leader == processes.global_rank(processes.index)
        outcomes |= self._finish_stacks(bypassed, counts_here=is_leader)
        return Recorded(outcomes, bypassed, list(faults), set(heads))

    def _finish_stacks(self, without: set[Site], *, counts_here: bool) -> dict[Site, Outcome]:
        stacks = (stack for stack in self._stacks if stack.sites[0] not in without)
        solved = (stack.finish(self._processes, counts_here=counts_here) for stack in stacks)
        return {site: outcome for outcomes in solved for site, outcome in outcomes.items()}

    def _begin(
        self, scan: ModelScan, recordings: int, wanted: Mapping[Site, Wanted]
    ) -> dict[str, Description]:
        for backend, device in {(w.settings.backend, s.input_device) for s, w in wanted.items()}:
            Chooser(backend, device)  # One that cannot run says so before the work.
        self._sites = list(wanted)
        self._stacks = [StackSums(own, wanted) for own in stacked(wanted) if can_sum(own, wanted)]
        summed = {site for stack in self._stacks for site in stack.sites}
        self._inputs = SharedInputs({s: own for s, own in wanted.items() if s not in summed})
        sinks = {stack.sites[0]: stack.add for stack in self._stacks}
        self.observer = Observer(scan, self._inputs.add, self._processes, sinks)
        check_meshes(self._processes, scan)
        return {
            site.label: describe_basis(
                basis, recordings=recordings, **settings._replace(backend=None)._asdict()
            )
            for site, (basis, settings, *_) in (
                wanted.items() if self._processes.are_several else ()
            )
        }
