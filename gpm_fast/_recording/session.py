"""`RecordingSession`: one recording, from its settings to the new memory and its warnings."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from torch import Tensor

from gpm_fast._backends.select import Chooser
from gpm_fast._bases.accumulator import LayerRequest, Outcome
from gpm_fast._bases.privacy import Privacy
from gpm_fast._bases.settings import check_weight
from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._distributed.group import (
    Description,
    Processes,
    check_alike,
    describe_basis,
    is_distributed,
)
from gpm_fast._memory.memory import (
    MaxRank,
    Memory,
    MemorySettings,
    Threshold,
    check_for_layers,
    warn_of_losses,
)
from gpm_fast._model.layers.found import Layout
from gpm_fast._model.names import setting_for
from gpm_fast._model.scan import ModelScan, classify
from gpm_fast._model.sites import Site
from gpm_fast._recording import advice
from gpm_fast._recording.batches import Forward
from gpm_fast._recording.hooks import MET_NEW_TOKEN, Observer
from gpm_fast._recording.pooling import AnyAccumulator, pooled_outcomes
from gpm_fast._recording.shared_inputs import SharedInputs


class Request(NamedTuple):
    """The memory's settings, and what one call of `record` puts in their place."""

    settings: MemorySettings
    backend: str | None
    threshold: Threshold | None
    max_rank: MaxRank
    weight: float
    privacy: tuple[object, object] | None = None  # These are ε and δ as they were given.


class Findings(NamedTuple):
    """What all processes together have seen."""

    outcomes: dict[Site, Outcome]
    bypassed: frozenset[str]
    layouts: Mapping[str, Layout]  # These are of the weights that this recording has found.
    faults: Collection[tuple[str, str]]  # Each is a layer and a cause for a warning.
    hidden_heads: Container[str]


class RecordingSession:
    """Owns the hooks and the accumulators. It returns results, and changes no memory.

    `start` gives the scan and the memory. It runs here, so that an error in one process is raised
    in all.
    """

    _privacy: Privacy | None = None

    def __init__(
        self, processes: Processes, start: Callable[[], tuple[ModelScan, Memory]], request: Request
    ) -> None:
        self._processes, self._request = processes, request
        check_alike(processes, processes.each(lambda: self._begin(*start())))

    def finish(self, memory: Memory, *, ends_task: bool) -> tuple[Memory, list[str]]:
        """Warn of what was found. Return the new memory, and warnings for any further step.

        A recording that ends a task rightly meets the new tokens that the task has learnt.
        """
        seen, bypassed, layouts, faults, heads = self._conclude()
        scan, layouts = self._scan, {**memory.layouts, **layouts}
        if layouts != memory.layouts:
            scan = classify(scan.structure, scan.facts._replace(layouts=layouts))
        by_name = {site.name: outcome for site, outcome in seen.items()}
        outcomes = {site: by_name[site.name] for site in scan.sites if site.name in by_name}
        advice.warn_of_outcomes(outcomes, scan, memory.recorded())
        later = [fault for fault in faults if ends_task and fault[1] == MET_NEW_TOKEN]
        advice.warn_of_model(scan, bypassed, [fault for fault in faults if fault not in later])
        new = memory.after_recording(outcomes, float(self._request.weight), self._privacy)
        new = replace(new, bypassed=memory.bypassed | bypassed, layouts=layouts)
        warn_of_losses(memory, new, scan, rebalances=bool(self._request.settings.rebalance))
        sizes = {name: size for name, size in scan.tokens.sizes().items() if name not in heads}
        return replace(new, embedding_sizes=sizes), [*advice.messages(later)]

    def checked(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Return the batches to record, before any is read. All processes must call this."""
        return batches

    def calls(self, batches: Iterable[Any], forward: Forward | None) -> Iterable[Any]:
        """Return what to call the model on. All processes must call this."""
        return batches

    def _observe(self, requests: Mapping[Site, LayerRequest]) -> Container[Site]:
        """Make the accumulators and the observer, and return the sites of batched stacks."""
        self._inputs = inputs = SharedInputs(requests, self._request.settings.memory_budget)
        self._found_inputs: dict[Site, SharedInputs] = {}
        self._batched = set(inputs.stacks)
        self.observer = Observer(self._scan, self._add_samples, self._processes, self._batched)
        return self._batched

    def _add_samples(self, site: Site, rows: Tensor, mask: Tensor | None) -> None:
        self._found_inputs.get(site, self._inputs).add(site, rows, mask)

    def _add_sites(self, sites: list[Site]) -> None:
        """Make the accumulators of a weight that was just found.

        Its budget goes by its size, since processes may find their weights in any order.
        """
        total = sum(own.placement.shape.numel() for own in self._scan.candidates)
        nbytes = self._inputs.spare_bytes * sites[0].placement.shape.numel() / total
        inputs = SharedInputs(layer_requests(sites, self._memory, self._request), nbytes)
        self._found_inputs |= dict.fromkeys(sites, inputs)
        self._batched.update(inputs.stacks)

    def _agree(self, bypassed: Iterable[str]) -> tuple[list[Site], dict[str, Layout], set[str]]:
        """End the search. Return what all processes keep of it, and all their bypassed layers."""
        weights, processes = self.observer.weights, self._processes
        found, names = zip(*processes.each(lambda: (weights.found(), [*bypassed])), strict=True)
        layouts = dict(sorted(chain(*(own.items() for own in found))))
        held = {n for own in found for n in own if own[n] != layouts[n]}.union(*names)
        layouts = {name: layout for name, layout in layouts.items() if name not in held}
        sites: list[Site] = []
        processes.each(lambda: sites.extend(weights.agree(layouts)))
        return sites, layouts, held

    def _conclude(self) -> Findings:
        observer, processes = self.observer, self._processes
        found, layouts, bypassed = self._agree(observer.weights.take_bypassed())
        accumulators: dict[Site, AnyAccumulator] = {}

        def close() -> tuple[list[tuple[str, str]], set[str]]:
            observer.raise_failure()
            for inputs in dict.fromkeys([self._inputs, *(self._found_inputs[s] for s in found)]):
                accumulators.update(inputs.take_accumulators())
            self._found_inputs.clear()
            return observer.faults(), observer.hidden_heads

        faults, heads = (
            dict.fromkeys(chain(*own)) for own in zip(*processes.each(close), strict=True)
        )
        held = {site for site in accumulators if site.name in bypassed}
        group = min(observer.tensor_parallel_group, default=processes.global_rank(processes.index))
        outcomes = pooled_outcomes(processes, accumulators, held, group)
        return Findings(outcomes, frozenset(bypassed), layouts, faults, heads)

    def _begin(self, scan: ModelScan, memory: Memory) -> dict[str, Description]:
        """Make the accumulators and the hooks, and return what all processes must agree on."""
        _, _, threshold, max_rank, weight, _ = self._request
        check_for_layers(scan, 1.0 if threshold is None else threshold, max_rank)
        check_weight(weight)
        self._scan, self._memory = scan, memory
        requests = layer_requests(scan.sites, memory, self._request)
        for backend, device in {(r.settings.backend, s.input_device) for s, r in requests.items()}:
            Chooser(backend, device)  # This raises now if the backend cannot run.
        batched = self._observe(requests)
        self.observer.weights.on_found = self._add_sites
        _check_meshes(self._processes, scan)
        if not self._processes.are_several:  # A description reads the whole basis.
            return {}
        return {
            label: describe_basis(
                basis,
                recordings=memory.recordings,
                privacy=self._privacy,
                batched=site in batched,
                **settings._replace(backend=None)._asdict(),
            )
            for site, (label, basis, settings, _) in requests.items()
        }


def layer_requests(
    sites: Iterable[Site], memory: Memory, request: Request
) -> dict[Site, LayerRequest]:
    """Return each layer's old basis, and its settings with the call's overrides applied."""
    usual, backend, threshold, max_rank, weight, _ = request
    requests = {}
    for site in sites:
        basis, balance = memory.entry(site).basis, memory.balance(site)
        own = usual.of_layer(site.names, backend)._replace(weight=balance.relative(float(weight)))
        if threshold is not None:
            own = own._replace(threshold=setting_for(site.names, threshold, own.threshold))
        if max_rank is not None:
            own = own._replace(max_rank=setting_for(site.names, max_rank, own.max_rank))
        requests[site] = LayerRequest(site.label, basis, own, balance.energies)
    return requests


def _check_meshes(processes: Processes, scan: ModelScan) -> None:
    if not is_distributed():
        return
    members = {processes.global_rank(rank) for rank in range(processes.size)}
    weights: dict[str, Any] = {site.label: site.weight for site in scan.sites}
    for mesh, label in {w.device_mesh: n for n, w in weights.items() if is_dtensor(w)}.items():
        if outside := set(mesh.mesh.flatten().tolist()) - members:
            raise ValueError(
                f"{label} is sharded over rank {min(outside)}, which is not in process_group; "
                "pass a group that covers the whole mesh"
            )
