"""The two halves of a step for the projected weights, and when their anchors are taken anew."""

from collections.abc import Container, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._peers import Peers
from gpm_fast._projection.exchange import Votes
from gpm_fast._projection.projector import Placed, Projector
from gpm_fast._projection.shards import Split, are_alike, is_dtensor
from gpm_fast._training.fingerprints import Fingerprint, differing, fingerprints
from gpm_fast._training.inventory import Site
from gpm_fast._training.matrices import Matrix, matrix_of, values_of, write_back
from gpm_fast._training.survival import Survival


class _Seen(NamedTuple):
    """A weight as a step left it."""

    weight: Tensor
    form: tuple[torch.Size, torch.dtype]
    sample: Fingerprint


class Anchoring:
    """For one list of bases. Methods take the ids of the parameters that a step may move."""

    def __init__(self, sites: Sequence[Site], bases: Sequence[Tensor], backend: str | None) -> None:
        self.sites = sites
        self._bases = bases
        dims, names = [site.region.dim for site in sites], [site.label for site in sites]
        self._devices = [site.weight.device for site in sites]
        self._splits = [_split(site) for site in sites]
        placed: list[Any] = list(map(Placed, bases, self._devices, map(bool, self._splits)))
        self.projector = Projector(placed, dims=dims, names=names, backend=backend)
        self._anchors = self.projector.anchors([None] * len(sites))
        self._seen: dict[int, _Seen] = {}
        self._outdated: set[int] = set()
        self._votes: Votes = {}
        self.is_agreed = False

    def serves(self, sites: Sequence[Site], bases: Sequence[Tensor]) -> bool:
        def key(sites: Sequence[Site], bases: Sequence[Tensor]) -> list[object]:
            return [(s.name, s.region, id(basis)) for s, basis in zip(sites, bases, strict=True)]

        return (
            key(sites, bases) == key(self.sites, self._bases)
            and [site.weight.device for site in sites] == self._devices
            and all(map(are_alike, map(_split, sites), self._splits))
        )

    def has_moved(self) -> bool:
        return [site.weight.device for site in self.sites] != self._devices

    def agree(self, peers: Peers) -> None:
        """All ranks call it before the first step; it sends nothing after that."""
        if not self.is_agreed:
            self.projector._agree(peers)
            self.is_agreed = True

    def is_anchored(self, index: int) -> bool:
        return index not in self._outdated and self._knows(index, self.sites[index].weight)

    def outdate(self, modules: Container[torch.nn.Module] | None = None) -> None:
        """The next step takes these modules' anchors anew; by default, all."""
        for index, site in enumerate(self.sites):
            if modules is None or any(module in modules for module in site.modules):
                self._outdated.add(index)

    def changed(self, moving: Container[int] | None) -> dict[Site, int]:
        """The weights that are not as the last step left them, with their places in `sites`."""
        weights = self._weights(moving)
        known = {i: w for i, w in weights.items() if self.is_anchored(i)}
        pairs = {i: (sample, self._seen[i].sample) for i, sample in fingerprints(known).items()}
        return {self.sites[i]: i for i in weights.keys() - known.keys() | differing(pairs)}

    def accept(self, changed: dict[Site, int], moving: Container[int] | None) -> None:
        """Anchor these as they are, so that no restore undoes their change.

        Anchoring all the weights at every step would let rounding pile up in bf16.
        """
        self._anchor(set(changed.values()))
        # A split weight's anchor is a sum over ranks, so all must take theirs if one does.
        splits = {i: self._splits[i] for i in self._weights(moving)} if any(self._splits) else {}
        self._votes = {i: (split, self.sites[i] in changed) for i, split in splits.items() if split}

    def _anchor(self, indices: set[int]) -> None:
        fresh: dict[int, Tensor] = {index: self.sites[index].weight for index in indices}
        if fresh:
            self._anchors = self._anchors._updated(self.projector.anchors(self._matrices(fresh)))
            self._outdated -= fresh.keys()
            self._note(fresh)

    def project_gradients(self, moving: Container[int] | None, survival: Survival | None) -> None:
        grads = {i: w.grad for i, w in self._weights(moving).items() if w.grad is not None}
        votes, self._votes = self._votes, {}
        with torch.no_grad():  # after backward(create_graph=True), gradients require grad
            matrices = self._matrices(grads)
            with survival.measuring(self._by_name(matrices)) if survival else nullcontext():
                accepted = self.projector._project(matrices, votes)
            self._write_back(matrices, grads)
        self._anchor({index for index in accepted if not votes[index][1]})

    def restore_weights(self, moving: Container[int] | None) -> None:
        weights = self._weights(moving)
        for index, weight in weights.items():
            if not self._knows(index, weight):
                raise RuntimeError(
                    f"{self.sites[index].label} has no anchor to be restored to; call "
                    "project_gradients() or reanchor() before the weights are updated"
                )
        matrices = self._matrices(weights)
        self.projector.restore_(matrices, self._anchors)
        self._write_back(matrices, weights)
        self._note(weights)

    def note_weights(self, moving: Container[int] | None) -> None:
        """In place of a restore, so that the step is not taken for a change made by hand."""
        self._note(self._weights(moving))

    def _weights(self, moving: Container[int] | None) -> dict[int, Tensor]:
        return {
            index: weight
            for index, weight in enumerate(site.weight for site in self.sites)
            if (moving is None or id(weight) in moving)
            and (weight.requires_grad or weight.grad is not None)
        }

    def _matrices(self, tensors: dict[int, Tensor]) -> list[Any]:
        return [
            matrix_of(site, tensors[index]) if index in tensors else None
            for index, site in enumerate(self.sites)
        ]

    def _write_back(self, matrices: list[Matrix | None], tensors: dict[int, Tensor]) -> None:
        for index, matrix in enumerate(matrices):
            if matrix is not None:
                write_back(self.sites[index], matrix, tensors[index])

    def _by_name(self, matrices: list[Matrix | None]) -> dict[str, Tensor]:
        pairs = zip(self.sites, matrices, strict=True)
        return {site.name: values_of(matrix) for site, matrix in pairs if matrix is not None}

    def _knows(self, index: int, weight: Tensor) -> bool:
        seen = self._seen.get(index)
        return bool(seen and seen.weight is weight and seen.form == (weight.shape, weight.dtype))

    def _note(self, weights: dict[int, Tensor]) -> None:
        for index, sample in fingerprints(weights).items():
            weight = weights[index]
            self._seen[index] = _Seen(weight, (weight.shape, weight.dtype), sample)


def _split(site: Site) -> Split | None:
    return getattr(matrix_of(site, site.weight), "split", None) if is_dtensor(site.weight) else None
