"""What a recording must say aloud: one warning for each cause, however many layers share it."""

from collections.abc import Callable, Collection, Iterator, Mapping

from gpm_fast._bases.growth import Outcome
from gpm_fast._training.inventory import Inventory, Site
from gpm_fast._warnings import CapacityWarning, CoverageWarning, GPMWarning, PrivacyWarning

_CAUSES: list[tuple[type[GPMWarning], Callable[[Outcome], bool], str]] = [
    (
        CapacityWarning,
        lambda outcome: outcome.basis.shape[1] > 0.95 * len(outcome.basis),
        "under 5% of the directions are left to learn in; a lower threshold or max_rank keeps more",
    ),
    (
        CoverageWarning,
        lambda outcome: outcome.stopped_by == "max_rank",
        "max_rank stopped the basis short of the threshold",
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
        "no input was seen, so nothing new is protected",
    ),
    (
        CoverageWarning,
        lambda outcome: outcome.effective_samples < 0.05 * outcome.samples,
        "a few samples hold most of the energy, and the rest are barely protected; "
        "normalize=True gives each the same weight",
    ),
    (
        PrivacyWarning,
        lambda outcome: 0 < 0.75 * outcome.samples <= outcome.added,
        "so few samples were seen that the basis spans nearly each of them",
    ),
]


def findings(
    outcomes: Mapping[Site, Outcome], bypassed: Collection[Site], inventory: Inventory
) -> Iterator[GPMWarning]:
    for category, applies, cause in _CAUSES:
        if sites := [site for site, outcome in outcomes.items() if applies(outcome)]:
            yield category(f"{_some(sites)}: {cause}")
    if bypassed:
        sites = [site for site in inventory.sites if site in bypassed]
        cause = "the weight is used without calling its module, so it is held still"
        yield CoverageWarning(f"{_some(sites)}: {cause}")
    held, learning = (
        sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        for parameters in (
            [*(entry.parameter for entry in inventory.held), *(site.weight for site in bypassed)],
            [*(site.weight for site in outcomes), *inventory.excluded.values()],
        )
    )
    if held > learning:
        yield CoverageWarning(
            f"{held / (held + learning):.0%} of the trainable weights cannot be projected and are "
            "held still; gpm.report() lists them"
        )


def _some(sites: list[Site]) -> str:
    more = f" and {len(sites) - 3} more" if len(sites) > 3 else ""
    return ", ".join(site.label for site in sites[:3]) + more
