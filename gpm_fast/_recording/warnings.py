"""A recording's warnings: one warning for each cause, however many layers share it."""

from collections.abc import Callable, Container
from typing import NamedTuple

from gpm_fast._bases.accumulator import Outcome
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import UNRECORDED, Site, stacked
from gpm_fast._warnings import (
    CapacityWarning,
    CoverageWarning,
    GPMWarning,
    PrivacyWarning,
    some,
    warn,
)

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
        lambda outcome: outcome.samples == 0,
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
        "More would not make the memory anonymous either: guard it as you guard the data",
    ),
]


class Recorded(NamedTuple):
    outcomes: dict[Site, Outcome]
    bypassed: set[Site]
    faults: list[tuple[str, str]]  # Each is a layer and a cause.
    hidden_heads: set[str]  # These embeddings make logits outside any module.


def warn_of_recording(recorded: Recorded, scan: ModelScan, known: Container[str] | None) -> None:
    """Warn of a recording. `known` names the layers of earlier ones, if there were any."""
    outcomes, bypassed, faults, _ = recorded
    # A tied head with nothing that learns on it is recorded only for later, and needs no warning.
    idle = {
        s
        for s in scan.sites
        if not (s.is_projected or s.is_opaque or s.part.is_held_until_recorded)
    }
    idle -= {*(adapter.base for adapter in scan.adapters), *(r.head for r in scan.tokens.learning)}
    outcomes = {
        s: outcome for s, outcome in outcomes.items() if s not in idle or not outcome.samples
    }
    for category, applies, cause in _CAUSES:
        if sites := [site.label for site, outcome in outcomes.items() if applies(outcome)]:
            warn(category, f"{some(sites)}: {cause}")
    first = (site for site in outcomes if known is not None and site.name not in known)
    if freed := [*dict.fromkeys(site.stack_name for site in first if site.needs_recording)]:
        warn(
            CoverageWarning,
            f"{some(freed)}: this is the layer's first recording, and it frees what was held still "
            "there; earlier tasks are protected in it only if their data was recorded again now",
        )
    if bypassed:
        sites = [
            own[0].stack_name or own[0].label for own in stacked(scan.sites) if own[0] in bypassed
        ]
        cause = "the weight is used without calling its module, so it is held still"
        warn(CoverageWarning, f"{some(sites)}: {cause}; exclude it to let it train")
    for cause in dict.fromkeys(cause for _, cause in faults):
        labels = [label for label, own in faults if own == cause]
        warn(CoverageWarning, f"{some(labels)}: {cause}")
    learners = [site.weight for site in scan.projected() if site not in bypassed]
    held, learning = (
        sum(parameter.numel() for parameter in set(parameters) if parameter.requires_grad)
        for parameters in (
            [*(p for _, p, why in scan.held if why != UNRECORDED), *(s.weight for s in bypassed)],
            [*learners, *(rows.weight for rows in scan.tokens.learning), *scan.excluded.values()],
        )
    )
    awaits_adapters = not scan.adapters and any(site.is_opaque for site in scan.sites)
    if held > learning and not awaits_adapters:
        warn(
            CoverageWarning,
            f"{held / (held + learning):.0%} of the trainable weights cannot be projected and are "
            "held still; gpm.report() lists them, and exclude= or register_layer frees them",
        )
