"""A search with a fixed number of trials, each next to the best recipe that has untried ones."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from studies.attacks.methods import Recipe

Grid = Mapping[str, Sequence[float]]  # the values of some of a recipe's fields, in order


def search(
    first: Recipe, grid: Grid, score: Callable[[Recipe], float], trials: int
) -> dict[Recipe, float]:
    """Returns the score of each recipe that was tried, the best first."""
    tried = {first: score(first)}
    while True:
        # The earliest wins a tie, so that the search does not wander along a plateau.
        ranked = sorted(tried, key=lambda recipe: -tried[recipe])
        untried = [new for recipe in ranked for new in neighbours(recipe, grid) if new not in tried]
        if len(tried) == trials or not untried:
            return {recipe: tried[recipe] for recipe in ranked}
        tried[untried[0]] = score(untried[0])


def neighbours(recipe: Recipe, grid: Grid) -> Iterator[Recipe]:
    for name, values in grid.items():
        index = values.index(getattr(recipe, name))
        for other in (index + 1, index - 1):
            if 0 <= other < len(values):
                change: Any = {name: values[other]}
                yield replace(recipe, **change)


def is_surrounded(recipe: Recipe, grid: Grid, tried: Mapping[Recipe, float]) -> bool:
    """Returns whether the search tried a recipe on every side of this one."""
    return sum(other in tried for other in neighbours(recipe, grid)) == 2 * len(grid)
