"""`Protection`: one way to keep the protected part of some tensors as it is."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from operator import itemgetter
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from gpm_fast._backends.select import requested_backend
from gpm_fast._distributed.dtensor import Split, Term
from gpm_fast._distributed.flat import Copies
from gpm_fast._model.layers.parts import is_plain
from gpm_fast._model.placement import write_back
from gpm_fast._model.sites import ProtectedTensor, Site
from gpm_fast._projection.engine import Anchors, Engine, LayerSpec
from gpm_fast._projection.plan import Anchor
from gpm_fast._training.changes import AnchorsByTensor, sample_of

Tensors = Mapping[ProtectedTensor, Tensor]
"""For some protected tensors, the tensor itself or another that lies as it does."""

Bases = Mapping[Site, Tensor]

_NOTHING = torch.zeros(0, device="cpu")
_COPIED_BYTES = 32 << 20  # This holds all biases and norms, but no large embedding.


class Protection(ABC):
    """Protects its `tensors`, and passes over any others in a call. The step keeps the anchors."""

    tensors: Sequence[ProtectedTensor]
    splits: Mapping[ProtectedTensor, Split] = MappingProxyType({})  # These need messages.

    @abstractmethod
    def project(self, gradients: Tensors) -> None:
        """Take out of the gradients, in place, all that would change the protected part."""

    @abstractmethod
    def anchor(self, wanted: Container[ProtectedTensor], known: Bases) -> AnchorsByTensor:
        """Return the protected parts as they are now. `known` gives some sites' whole W M."""

    @abstractmethod
    def restore(self, targets: Tensors, anchors: AnchorsByTensor, *, nearest: bool) -> None:
        """Bring the protected parts back. Half precision rounds stochastically, or to `nearest`."""

    def describe(self) -> Iterator[tuple[ProtectedTensor, str, str]]:
        """Yield a heading and the kernel, for each layer."""
        return iter(())

    def kept_tensors(self) -> Iterator[Tensor]:
        """Yield what this keeps alive, for the report."""
        return iter(())


class Subspaces(Protection):
    """The weights that the engine projects. Each piece of each site is one of its layers."""

    def __init__(
        self, tensors: Sequence[ProtectedTensor], bases: Bases, backend: str | None
    ) -> None:
        self.tensors, self.bases, self._backend = tensors, bases, backend
        self._regions = {own: [site.region for site in own.sites] for own in tensors}
        self._pieces = [(t, p) for t in tensors for p in t.placement.pieces(self._regions[t])]
        self._bases = [bases[own.sites[piece.region]] for own, piece in self._pieces]
        self.owners = [own for own, _ in self._pieces]
        self.splits = {own: piece.split for own, piece in self._pieces if piece.split}
        # Only these need their placement in a step. Each of the others is its layer's matrix.
        self.in_pieces = {
            t for t in tensors if t.placement.is_sharded or not t.sites[0].region.is_whole
        }
        self._last: tuple[AnchorsByTensor, Anchors] | None = None

    @cached_property
    def engine(self) -> Engine:
        specs = []
        for (own, piece), basis in zip(self._pieces, self._bases, strict=True):
            label = own.sites[piece.region].label + piece.note
            place = (piece.dim, own.placement.master.device, piece.split)
            specs.append(LayerSpec(label, basis, *place, own.placement.seed(label)))
        return Engine(specs, self._backend, has_parameters=True)

    def project(self, gradients: Tensors, extra: Sequence[Term] = ()) -> None:
        """Project in place. The `extra` terms are summed in the split weights' message."""
        if extra or not gradients.keys().isdisjoint(self.tensors):
            self.engine.project(self.matrices(gradients, copies := Copies()), extra)
            if copies:
                write_back(copies)

    def anchor(self, wanted: Container[ProtectedTensor], known: Bases) -> AnchorsByTensor:
        weights = {own: own.placement.master for own in self.tensors if own in wanted}
        found: dict[ProtectedTensor, list[Anchor]] = {own: [] for own in weights}
        for at, anchor in self.engine.anchor(self.matrices(weights, [])).items():
            own, (region, rows, split, *_) = self._pieces[at]
            found[own].append(anchor)
            if anchor.route and (whole := known.get(own.sites[region])) is not None:
                # Of the terms of a split weight's anchor, the first takes it all.
                anchor.values.copy_(whole[rows] * (not split or 0 in split.indices) / anchor.unit)
        return found

    def restore(self, targets: Tensors, anchors: AnchorsByTensor, *, nearest: bool) -> None:
        if not targets.keys().isdisjoint(self.tensors):
            matrices = self.matrices(targets, copies := Copies())
            self.engine.restore(matrices, self.by_layer(anchors), stochastic=not nearest)
            if copies:
                write_back(copies)

    def describe(self) -> Iterator[tuple[ProtectedTensor, str, str]]:
        pairs = zip(self.owners, self.engine.layers, strict=True)
        for own, group in groupby(pairs, key=itemgetter(0)):
            layers = [layer for _, layer in group]
            if own.sites[0].part.member is None or requested_backend(self._backend):
                yield from ((own, layer.heading, layer.describe()) for layer in layers)
            else:  # The largest member with a kernel stands for its stack.
                heading = stack_heading(own, [self.bases[site].shape[1] for site in own.sites])
                largest = max(layers, key=lambda x: (x.basis.needs_kernel, x.basis.rank))
                yield own, heading, largest.describe().replace(largest.heading, heading, 1)

    def kept_tensors(self) -> Iterator[Tensor]:
        yield from self._bases
        if "engine" in vars(self):
            yield from self.engine.kept_tensors()

    def matrices(self, tensors: Tensors, copies: Copies) -> list[Any]:
        """Return a matrix, or None, for each of the engine's layers."""
        if not self.in_pieces:
            return list(map(tensors.get, self.owners))
        pieces = {
            own: iter(own.placement.matrices(tensors[own], self._regions[own], copies))
            for own in self.in_pieces & tensors.keys()
        }
        return [next(pieces[own]) if own in pieces else tensors.get(own) for own in self.owners]

    def by_layer(self, anchors: AnchorsByTensor) -> Anchors:
        """Return the anchors as the engine takes them. While they stay, so do their plans."""
        if self._last is None or self._last[0] is not anchors:
            parts = {own: iter(anchors[own]) for own in anchors}
            entries = {at: next(parts[own]) for at, own in enumerate(self.owners) if own in parts}
            self._last = anchors, Anchors(self.engine, entries)
        return self._last[1]


@dataclass(eq=False, kw_only=True)
class HeldAnchor(Anchor):
    """The anchor of a tensor that is held still: a sample, and a `copy` unless it is large."""

    copy: Tensor | None


class HeldTensors(Protection):
    """Buffers, and parameters that get no gradient. Only `restore_weights` restores them.

    An optimiser cannot pass over a part of a flat master, so that is put back after each update.
    """

    def __init__(self, tensors: Sequence[ProtectedTensor]) -> None:
        self._parameters = [own for own in tensors if not own.slot]
        self.tensors = [t for t in tensors if is_plain(t.tensor) and not t.tensor.is_meta]
        self._before_update: dict[ProtectedTensor, Tensor] = {}
        self._copied, room = set(), _COPIED_BYTES
        for size, at in sorted((local_values(t).nbytes, at) for at, t in enumerate(self.tensors)):
            if (room := room - size) >= 0:
                self._copied.add(self.tensors[at])

    def has_copy(self, tensor: ProtectedTensor) -> bool:
        return tensor in self._copied or tensor not in self.tensors

    def project(self, gradients: Tensors) -> None:
        for own in gradients.keys() & self._parameters:
            if own.placement.is_flat:
                own.placement.local(gradients[own]).zero_()
                self._before_update[own] = local_values(own).clone()
            else:
                own.placement.master.grad = None

    def put_back(self) -> None:
        """Undo what decay and old momentum have done to parts of flat masters."""
        while self._before_update:
            own, values = self._before_update.popitem()
            local_values(own).copy_(values)

    def anchor(self, wanted: Container[ProtectedTensor], known: Bases) -> AnchorsByTensor:
        found = {}
        for own in filter(wanted.__contains__, self.tensors):
            values = local_values(own).detach()
            copy = values.clone() if own in self._copied else None
            found[own] = [
                HeldAnchor(values.shape, values.dtype, None, sample_of(values), copy=copy)
            ]
        return found

    def restore(self, targets: Tensors, anchors: AnchorsByTensor, *, nearest: bool) -> None:
        for own in targets.keys() & self.tensors:
            values, (anchor,) = own.placement.local(targets[own]).detach(), anchors[own]
            assert isinstance(anchor, HeldAnchor)
            if values.shape == anchor.shape:  # Without a copy, only a second copy can be mended.
                source = local_values(own).detach() if anchor.copy is None else anchor.copy
                if source.data_ptr() != values.data_ptr():
                    values.copy_(source)


def stack_heading(own: ProtectedTensor, ranks: Sequence[int]) -> str:
    span = "..".join(map(str, sorted({min(ranks), max(ranks)})))
    return f"{own.name}: d={own.sites[0].width} k={span}, a stack of {len(ranks)}"


def local_values(own: ProtectedTensor) -> Tensor:
    """Return this process's values as they are now. A buffer may have been replaced or removed."""
    tensor = getattr(*own.slot, None) if own.slot else own.placement.master
    if tensor is None or tensor.is_meta:
        return _NOTHING
    return own.placement.local(tensor) if own.placement.is_sharded else tensor
