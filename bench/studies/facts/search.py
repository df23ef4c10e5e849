"""A search that widens its grid until the best recipe has worse ones on every side."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from studies.facts.run import Recipe
from studies.inputs import InputError
from studies.store import Result

# A smaller adapter or a stronger replay slows learning, and so goes with a higher rate.
SLOWER = {"lora_rank": 1 / 4, "osf_rank": 1 / 4, "replay": 4}


def check_unseen(seeds: Sequence[int], search_seed: int) -> None:
    """Refuses a test on the facts that chose its recipe."""
    if search_seed in seeds:
        raise InputError(f"--seeds holds {search_seed}, whose facts the search has seen")


def climb(
    first: Recipe,
    results: Callable[[Sequence[Recipe]], list[Result]],
    merit: Callable[[Result], tuple[float, ...]],
    width: int,
) -> tuple[Recipe, dict[Recipe, Result]]:
    """Returns the best recipe, and the result of each that was tried."""
    best, tried = _within(first, width), dict[Recipe, Result]()
    while new := [recipe for recipe in (best, *neighbours(best, width)) if recipe not in tried]:
        tried |= zip(new, results(new), strict=True)
        # The earliest wins a tie, so that a plateau ends the search.
        best = max(tried, key=lambda recipe: merit(tried[recipe]))
    return best, tried


def low_kl_at(goal: float, result: Result) -> tuple[float, float]:
    """Returns what orders the runs: accuracy up to the goal, and at the goal a low KL."""
    return (goal, -result["kl"]) if result["asked"] >= goal else (result["asked"], 0.0)


def neighbours(recipe: Recipe, width: int) -> list[Recipe]:
    """Returns the recipes one move away: in the rate, in the method's own setting, or in both."""
    found = []
    for sign in (1, -1):
        moved = replace(recipe, rate=recipe.rate * 2**sign)
        found.append(moved)
        for name, factor in SLOWER.items():
            if value := getattr(recipe, name):
                change: Any = {name: value * factor**sign}
                found += [_within(replace(one, **change), width) for one in (recipe, moved)]
    return [other for other in dict.fromkeys(found) if other != recipe]


def _within(recipe: Recipe, width: int) -> Recipe:
    """Returns the recipe with ranks that a layer of this width can have."""
    ranks = recipe.lora_rank, recipe.osf_rank
    lora, osf = (rank and min(max(1, int(rank)), width - 1) for rank in ranks)
    return replace(recipe, lora_rank=lora, osf_rank=osf)
