"""`RecordingSession`: one recording, from its settings to each layer's outcome."""

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from gpm_fast._backends.select import Chooser
from gpm_fast._bases.accumulator import LayerRequest
from gpm_fast._bases.settings import check_weight
from gpm_fast._distributed.group import Processes
from gpm_fast._distributed.replicas import Description, check_alike, describe_basis
from gpm_fast._memory.losses import warn_of_losses
from gpm_fast._memory.memory import Memory
from gpm_fast._memory.settings import MaxRank, MemorySettings, Threshold, check_for_layers
from gpm_fast._model.patterns import setting_for
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import Site
from gpm_fast._recording.hooks import Observer
from gpm_fast._recording.lockstep import check_meshes
from gpm_fast._recording.pooling import AnyAccumulator, pooled_outcomes
from gpm_fast._recording.shared_inputs import SharedInputs
from gpm_fast._recording.warnings import Recorded, warn_of_recording


class Request(NamedTuple):
    """The memory's settings, and what one call of `record` puts in their place."""

    settings: MemorySettings
    backend: str | None
    threshold: Threshold | None
    max_rank: MaxRank
    weight: float


class RecordingSession:
    """Owns the hooks and the accumulators. It returns results, and changes no memory.

    `start` gives the scan and the memory. It runs here, so that an error in one process is raised
    in all.
    """

    def __init__(
        self, processes: Processes, start: Callable[[], tuple[ModelScan, Memory]], request: Request
    ) -> None:
        self._processes, self._request = processes, request
        check_alike(processes, processes.each(lambda: self._begin(*start())))

    def finish(self, memory: Memory) -> Memory:
        """Warn of what the recording found, and return the memory with its results."""
        recorded, scan, request = self._solve(), self._scan, self._request
        warn_of_recording(recorded, scan, memory.recorded())
        sizes = {
            n: size for n, size in scan.tokens.sizes().items() if n not in recorded.hidden_heads
        }
        new = memory.after_recording(*recorded[:2], float(request.weight))
        warn_of_losses(memory, new, scan, rebalances=bool(request.settings.rebalance))
        return replace(new, embedding_sizes=sizes)

    def _solve(self) -> Recorded:
        """Return what all processes have found together."""
        observer, processes = self.observer, self._processes
        accumulators: dict[Site, AnyAccumulator] = {}

        def close() -> tuple[list[str], list[tuple[str, str]], set[str]]:
            observer.raise_failure()
            accumulators.update(self._inputs.hand_over())
            names = [site.name for site in observer.bypassed]
            return names, observer.faults(), observer.embeddings.hidden_heads

        names, faults, heads = (
            dict.fromkeys(chain(*own)) for own in zip(*processes.each(close), strict=True)
        )
        bypassed = {site for site in accumulators if site.name in names}
        group = min(observer.tensor_parallel_group, default=processes.global_rank(processes.index))
        outcomes = pooled_outcomes(processes, accumulators, bypassed, group)
        return Recorded(outcomes, bypassed, list(faults), set(heads))

    def _begin(self, scan: ModelScan, memory: Memory) -> dict[str, Description]:
        """Make the accumulators and the hooks, and return what all processes must agree on."""
        self._scan, requests = scan, _layer_requests(scan, memory, self._request)
        for backend, device in {(r.settings.backend, s.input_device) for s, r in requests.items()}:
            Chooser(backend, device)  # One that cannot run says so before the work.
        self._inputs = inputs = SharedInputs(requests)
        self.observer = Observer(scan, inputs.add, self._processes, inputs.stacks)
        check_meshes(self._processes, scan)
        if not self._processes.are_several:  # A description reads the whole basis.
            return {}
        return {
            label: describe_basis(
                basis,
                recordings=memory.recordings,
                batched=site in inputs.stacks,
                **settings._replace(backend=None)._asdict(),
            )
            for site, (label, basis, settings, _) in requests.items()
        }


def _layer_requests(scan: ModelScan, memory: Memory, request: Request) -> dict[Site, LayerRequest]:
    usual, backend, threshold, max_rank, weight = request
    check_for_layers(scan, 1.0 if threshold is None else threshold, max_rank)
    check_weight(weight)
    requests = {}
    for site, basis in memory.bases(scan).items():
        balance = memory.balance(site)
        own = usual.of_layer(site.names, backend)._replace(weight=balance.relative(float(weight)))
        if threshold is not None:
            own = own._replace(threshold=setting_for(site.names, threshold, own.threshold))
        if max_rank is not None:
            own = own._replace(max_rank=setting_for(site.names, max_rank, own.max_rank))
        requests[site] = LayerRequest(site.label, basis, own, balance.energies)
    return requests
