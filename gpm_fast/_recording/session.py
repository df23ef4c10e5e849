"""`RecordingSession`: one recording, from its settings to the new memory and its warnings."""

from collections.abc import Callable, Collection, Container, Iterable, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from gpm_fast._backends.select import Chooser
from gpm_fast._bases.accumulator import LayerRequest, Outcome
from gpm_fast._bases.privacy import Privacy
from gpm_fast._bases.settings import check_weight
from gpm_fast._distributed.deepspeed import shape_of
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
from gpm_fast._model.names import setting_for
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import Reason, Site, stacked
from gpm_fast._recording.batches import Forward
from gpm_fast._recording.hooks import Observer
from gpm_fast._recording.pooling import AnyAccumulator, pooled_outcomes
from gpm_fast._recording.shared_inputs import SharedInputs
from gpm_fast._warnings import (
    CapacityWarning,
    CoverageWarning,
    GPMWarning,
    PrivacyWarning,
    some,
    warn,
)

# Each cause has a kind of warning, a test of a layer's outcome, and the advice.
_CAUSES: list[tuple[type[GPMWarning], Callable[[Outcome], bool], str]] = [
    (
        CapacityWarning,
        lambda outcome: outcome.basis.shape[1] > 0.95 * len(outcome.basis),
        "under 5% of the directions are left to learn in; use a lower threshold or max_rank",
    ),
    (
        CoverageWarning,
        lambda outcome: outcome.stopped_by == "max_rank",
        "max_rank stopped the basis short of the threshold; raise it, or lower the threshold",
    ),
    (
        CoverageWarning,
        lambda outcome: outcome.stopped_by not in (None, "max_rank"),
        "the streaming method's width stopped the basis short of the threshold; "
        "a higher max_rank widens it",
    ),
    (
        CoverageWarning,
        lambda outcome: outcome.samples == 0 and outcome.method != "private",
        "no input was seen, so nothing new is protected; record data that reaches the layer",
    ),
    (
        CoverageWarning,
        lambda outcome: outcome.effective_samples < 0.05 * outcome.samples,
        "a few samples hold most of the energy, and the rest are barely protected; "
        "normalize=True gives each the same weight",
    ),
    (
        PrivacyWarning,
        lambda outcome: 0 < 0.75 * outcome.distinct_samples <= outcome.added,
        "so few samples were seen, duplicates aside, that the basis spans nearly each of them. "
        "More would not make the memory anonymous either: guard it as you guard the data, or "
        "give consolidate an epsilon",
    ),
]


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
    bypassed: set[Site]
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

    def finish(self, memory: Memory) -> Memory:
        """Warn of what the recording found, and return the memory with its results."""
        (outcomes, bypassed, faults, heads), scan = self._conclude(), self._scan
        _warn_of_outcomes(outcomes, scan, memory.recorded())
        _warn_of_model(scan, bypassed, faults)
        new = memory.after_recording(outcomes, bypassed, float(self._request.weight), self._privacy)
        warn_of_losses(memory, new, scan, rebalances=bool(self._request.settings.rebalance))
        sizes = {name: size for name, size in scan.tokens.sizes().items() if name not in heads}
        return replace(new, embedding_sizes=sizes)

    def checked(self, batches: Iterable[Any]) -> Iterable[Any]:
        """Return the batches to record, before any is read. All processes must call this."""
        return batches

    def calls(self, batches: Iterable[Any], forward: Forward | None) -> Iterable[Any]:
        """Return what to call the model on. All processes must call this."""
        return batches

    def _observe(self, requests: Mapping[Site, LayerRequest]) -> Container[Site]:
        """Make the accumulators and the observer, and return the sites of batched stacks."""
        self._inputs = inputs = SharedInputs(requests)
        self.observer = Observer(self._scan, inputs.add, self._processes, inputs.stacks)
        return inputs.stacks

    def _conclude(self) -> Findings:
        observer, processes = self.observer, self._processes
        accumulators: dict[Site, AnyAccumulator] = {}

        def close() -> tuple[list[str], list[tuple[str, str]], set[str]]:
            observer.raise_failure()
            accumulators.update(self._inputs.take_accumulators())
            names = [site.name for site in observer.bypassed]
            return names, observer.faults(), observer.hidden_heads

        names, faults, heads = (
            dict.fromkeys(chain(*own)) for own in zip(*processes.each(close), strict=True)
        )
        bypassed = {site for site in accumulators if site.name in names}
        group = min(observer.tensor_parallel_group, default=processes.global_rank(processes.index))
        outcomes = pooled_outcomes(processes, accumulators, bypassed, group)
        return Findings(outcomes, bypassed, faults, heads)

    def _begin(self, scan: ModelScan, memory: Memory) -> dict[str, Description]:
        """Make the accumulators and the hooks, and return what all processes must agree on."""
        self._scan, requests = scan, _layer_requests(scan, memory, self._request)
        for backend, device in {(r.settings.backend, s.input_device) for s, r in requests.items()}:
            Chooser(backend, device)  # This raises now if the backend cannot run.
        batched = self._observe(requests)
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


def _layer_requests(scan: ModelScan, memory: Memory, request: Request) -> dict[Site, LayerRequest]:
    """Return each layer's old basis, and its settings with the call's overrides applied."""
    usual, backend, threshold, max_rank, weight, _ = request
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


def _warn_of_outcomes(
    outcomes: dict[Site, Outcome], scan: ModelScan, known: Container[str] | None
) -> None:
    """Give one warning for each cause. `known` names the layers of earlier recordings, if any."""
    # A tied head with nothing that learns on it is recorded only for later, and needs no warning.
    idle = {
        s
        for s in scan.sites
        if not (s.is_projected or s.is_opaque or s.part.is_held_until_recorded)
    }
    idle -= {*(adapter.base for adapter in scan.adapters), *(own.head for own in scan.tensors)}
    outcomes = {
        s: outcome for s, outcome in outcomes.items() if s not in idle or not outcome.samples
    }
    for category, applies, cause in _CAUSES:
        if sites := [site.label for site, outcome in outcomes.items() if applies(outcome)]:
            warn(category, f"{some(sites)}: {cause}")
    if needs := {site.label: n for site, own in outcomes.items() if (n := own.examples_needed)}:
        warn(
            CoverageWarning,
            f"{some([*needs])}: the noise leaves little or nothing to protect there; about "
            f"{float(f'{max(needs.values()):.1e}'):,.0f} examples that reach the layer would do at "
            "this epsilon, and fewer if they are much alike",
        )
    first = (site for site in outcomes if known is not None and site.name not in known)
    if freed := [*dict.fromkeys(site.stack_name for site in first if site.needs_recording)]:
        warn(
            CoverageWarning,
            f"{some(freed)}: this is the layer's first recording, and it frees what was held still "
            "there; earlier tasks are protected in it only if their data was recorded again now",
        )


def _warn_of_model(
    scan: ModelScan, bypassed: set[Site], faults: Collection[tuple[str, str]]
) -> None:
    """Warn of what is held still, and of the observer's `faults`: pairs of a layer and a cause."""
    if bypassed:
        sites = [
            own[0].stack_name or own[0].label for own in stacked(scan.sites) if own[0] in bypassed
        ]
        cause = "the weight is used without calling its module, so it is held still"
        warn(CoverageWarning, f"{some(sites)}: {cause}; exclude it to let it train")
    for cause in dict.fromkeys(cause for _, cause in faults):
        labels = [label for label, own in faults if own == cause]
        warn(CoverageWarning, f"{some(labels)}: {cause}")
    stuck, held, learning = {site.weight for site in bypassed}, 0, 0
    for own in (own for own in scan.tensors if not own.slot):
        size = own.placement.shape.numel() * own.tensor.requires_grad
        if own.free_rows or (own.sites and own.tensor not in stuck):
            learning += size
        elif own.reason is not Reason.UNRECORDED or own.tensor in stuck:
            held += size
    excluded = scan.structure.excluded.values()
    learning += sum(shape_of(p).numel() for p in excluded if p.requires_grad)
    awaits_adapters = not scan.adapters and any(site.is_opaque for site in scan.sites)
    if held > learning and not awaits_adapters:
        warn(
            CoverageWarning,
            f"{held / (held + learning):.0%} of the trainable weights cannot be projected and are "
            "held still; gpm.report() lists them, and exclude= or register_layer frees them",
        )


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
