"""The warnings at the end of a recording."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping

from gpm_fast._bases.accumulator import Outcome
from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._model.scan import ModelScan, advice_on_embeddings
from gpm_fast._model.sites import Reason, Site, stacked
from gpm_fast._warnings import (
    CapacityWarning,
    CoverageWarning,
    GPMWarning,
    PrivacyWarning,
    some,
    warn,
)

_FULL = 0.95
# A layer with so few inputs fills up by nature, which costs little beside a much wider one.
_FEW_INPUTS, _MUCH_WIDER = 32, 8

# Each cause has a kind of warning, a test of a layer's outcome, and the advice.
_CAUSES: list[tuple[type[GPMWarning], Callable[[Outcome], bool], str]] = [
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


def warn_of_outcomes(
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
    if full := _full_layers(outcomes):
        cause = "under 5% of the directions are left to learn in; use a lower threshold or max_rank"
        warn(CapacityWarning, f"{some(full)}: {cause}")
    for category, applies, cause in _CAUSES:
        if sites := [site.label for site, outcome in outcomes.items() if applies(outcome)]:
            warn(category, f"{some(sites)}: {cause}")
    if needs := {site.label: n for site, own in outcomes.items() if (n := own.examples_needed)}:
        warn(
            CoverageWarning,
            f"{some([*needs])}: the noise leaves too little to protect there; about "
            f"{float(f'{max(needs.values()):.1e}'):,.0f} examples that reach the layer would do at "
            "this epsilon, and far fewer if a few directions hold most of their energy",
        )
    first = (site for site in outcomes if known is not None and site.name not in known)
    if freed := [*dict.fromkeys(site.stack_label for site in first if site.needs_recording)]:
        warn(
            CoverageWarning,
            f"{some(freed)}: this is the layer's first recording, and it frees what was held still "
            "there; earlier tasks are protected in it only if their data was recorded again now",
        )


def _full_layers(outcomes: Mapping[Site, Outcome]) -> list[str]:
    """Return the full layers that limit what the model can learn."""
    full = {site: None for site, own in outcomes.items() if own.basis.shape[1] > _FULL * site.width}
    widest_open = max((site.width for site in outcomes if site not in full), default=0)
    return [s.label for s in full if s.width > min(_FEW_INPUTS, widest_open / _MUCH_WIDER)]


def messages(faults: Collection[tuple[str, str]]) -> Iterator[str]:
    """Yield a message for each cause among an observer's pairs of a layer and a cause."""
    for cause in dict.fromkeys(cause for _, cause in faults):
        yield f"{some([label for label, own in faults if own == cause])}: {cause}"


def warn_of_model(
    scan: ModelScan, bypassed: Container[str], faults: Collection[tuple[str, str]]
) -> None:
    """Warn of what is held still, and of the observer's `faults`."""
    sites = [own[0] for own in stacked(scan.sites) if own[0].name in bypassed]
    if labels := [site.stack_label for site in sites]:
        cause = "the weight was not seen to only multiply its inputs, so it is held still"
        warn(CoverageWarning, f"{some(labels)}: {cause}; exclude it to let it train")
    for message in messages(faults):
        warn(CoverageWarning, message)
    stuck, held, learning = {site.weight for site in sites}, 0, 0
    named = {name for name, _ in scan.tokens.named.values()}  # A first recording frees their rows.
    for own in (own for own in scan.tensors if not own.slot):
        size = own.placement.shape.numel() * own.tensor.requires_grad
        if own.free_rows or own.name in named or (own.sites and own.tensor not in stuck):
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
            "held still; gpm.report() lists them, and exclude= frees them"
            + advice_on_embeddings(scan),
        )
