"""What a recording must say aloud: one warning for each cause, however many layers share it."""

from collections.abc import Callable, Collection, Iterator, Mapping

from gpm_fast._bases.growth import Outcome
from gpm_fast._training.inventory import Inventory, Site
from gpm_fast._warnings import CapacityWarning, CoverageWarning, GPMWarning, PrivacyWarning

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
        lambda outcome: 0 < 0.75 * outcome.samples <= outcome.added,
        "so few samples were seen that the basis spans nearly each of them; "
        "record more, or guard the memory as you would the data",
    ),
]


def findings(
    outcomes: Mapping[Site, Outcome],
    bypassed: Collection[Site],
    inventory: Inventory,
    unplaced: list[str],
) -> Iterator[GPMWarning]:
    for category, applies, cause in _CAUSES:
        if sites := [site.label for site, outcome in outcomes.items() if applies(outcome)]:
            yield category(f"{some(sites)}: {cause}")
    if bypassed:
        sites = [site.label for site in inventory.sites if site in bypassed]
        cause = "the weight is used without calling its module, so it is held still"
        yield CoverageWarning(f"{some(sites)}: {cause}; exclude it to let it train")
    if unplaced:
        cause = "no mask of the model's call fits the samples, so padding was recorded"
        yield CoverageWarning(f"{some(unplaced)}: {cause}; set recording.mask, or do not pad")
    learners = [site for site in inventory.with_adapters() if site not in bypassed]
    held, learning = (
        sum(parameter.numel() for parameter in set(parameters) if parameter.requires_grad)
        for parameters in (
            [*(entry.parameter for entry in inventory.held), *(site.weight for site in bypassed)],
            [*(site.weight for site in learners), *inventory.excluded.values()],
        )
    )
    if held > learning:
        yield CoverageWarning(
            f"{held / (held + learning):.0%} of the trainable weights cannot be projected and are "
            "held still; gpm.report() lists them, and exclude= or register_layer frees them"
        )


def some(labels: list[str]) -> str:
    return ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")
