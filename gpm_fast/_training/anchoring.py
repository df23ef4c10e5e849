"""The two halves of a step for the projected weights, and when their anchors are taken anew."""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._projection.projector import Projector
from gpm_fast._training.inventory import Site

_SAMPLE_SIZE = 64


class _Seen(NamedTuple):
    """A weight as a step left it."""

    weight: Tensor
    form: tuple[torch.Size, torch.dtype]
    sample: Tensor


class Anchoring:
    """For one list of bases. Methods take the ids of the parameters that a step may move."""

    def __init__(self, sites: Sequence[Site], bases: Sequence[Tensor], backend: str | None) -> None:
        self.sites = sites
        self._bases = bases
        dims, names = [site.axis for site in sites], [site.label for site in sites]
        self.projector = Projector(bases, dims=dims, names=names, backend=backend)
        self._anchors = self.projector.anchors([None] * len(sites))
        self._seen: dict[int, _Seen] = {}
        self._outdated: set[int] = set()

    def serves(self, sites: Sequence[Site], bases: Sequence[Tensor]) -> bool:
        def key(sites: Sequence[Site], bases: Sequence[Tensor]) -> list[tuple[str, int, int]]:
            return [(s.name, s.axis, id(basis)) for s, basis in zip(sites, bases, strict=True)]

        return key(sites, bases) == key(self.sites, self._bases)

    def has_moved(self) -> bool:
        pairs = zip(self.sites, self._bases, strict=True)
        return any(site.weight.device != basis.device for site, basis in pairs)

    def outdate(self, modules: Container[torch.nn.Module] | None = None) -> None:
        """The next step takes these modules' anchors anew; by default, all."""
        for index, site in enumerate(self.sites):
            if modules is None or any(module in modules for module in site.modules):
                self._outdated.add(index)

    def accept_changes(self, moving: Container[int] | None) -> None:
        """Anchor each weight that is not as the last step left it, so that no restore undoes that.

        Anchoring all of them at every step would let rounding pile up in bf16 weights.
        """
        weights = self._weights(moving)
        known = {i: w for i, w in weights.items() if i not in self._outdated and self._knows(i, w)}
        pairs = {index: (_sample(w), self._seen[index].sample) for index, w in known.items()}
        changed = weights.keys() - known.keys() | _differing(pairs)
        if changed:
            fresh = {index: weights[index] for index in changed}
            self._anchors = self._anchors._updated(self.projector.anchors(self._in_order(fresh)))
            self._outdated -= changed
            self._note(fresh)

    def project_gradients(self, moving: Container[int] | None) -> None:
        weights = self._in_order(self._weights(moving))
        with torch.no_grad():  # after backward(create_graph=True), gradients require grad
            self.projector.project_([None if w is None else w.grad for w in weights])

    def restore_weights(self, moving: Container[int] | None) -> None:
        weights = self._weights(moving)
        for index, weight in weights.items():
            if not self._knows(index, weight):
                raise RuntimeError(
                    f"{self.sites[index].label} has no anchor to be restored to; call "
                    "project_gradients() or reanchor() before the weights are updated"
                )
        self.projector.restore_(self._in_order(weights), self._anchors)
        self._note(weights)

    def _weights(self, moving: Container[int] | None) -> dict[int, Tensor]:
        return {
            index: weight
            for index, weight in enumerate(site.weight for site in self.sites)
            if (moving is None or id(weight) in moving)
            and (weight.requires_grad or weight.grad is not None)
        }

    def _in_order(self, weights: dict[int, Tensor]) -> list[Tensor | None]:
        return [weights.get(index) for index in range(len(self.sites))]

    def _knows(self, index: int, weight: Tensor) -> bool:
        seen = self._seen.get(index)
        return bool(seen and seen.weight is weight and seen.form == (weight.shape, weight.dtype))

    def _note(self, weights: dict[int, Tensor]) -> None:
        for index, weight in weights.items():
            self._seen[index] = _Seen(weight, (weight.shape, weight.dtype), _sample(weight))


@lru_cache(maxsize=256)
def _positions(size: int, device: torch.device) -> Tensor:
    """Steps of the golden ratio spread evenly over rows and columns, whatever the shape."""
    spread = [int(i * 0.6180339887498949 % 1 * size) for i in range(_SAMPLE_SIZE)]
    return torch.tensor(spread, device=device)


def _sample(weight: Tensor) -> Tensor:
    """As bytes, which autocast leaves alone and in which a NaN equals itself."""
    return weight.detach().take(_positions(weight.numel(), weight.device)).view(torch.uint8)


def _differing(pairs: dict[int, tuple[Tensor, Tensor]]) -> set[int]:
    """The keys whose two samples differ, with one wait for each device."""
    groups: defaultdict[tuple[torch.device, int], list[int]] = defaultdict(list)
    for index, (sample, _) in pairs.items():
        groups[sample.device, len(sample)].append(index)
    found = set()
    for indices in groups.values():
        now, then = (torch.stack([pairs[index][side] for index in indices]) for side in (0, 1))
        differs = (now != then).any(dim=1).tolist()
        found |= {index for index, flag in zip(indices, differs, strict=True) if flag}
    return found
