"""Protections in a few batched PyTorch calls. They serve a process's shard."""

from bisect import bisect_left
from collections.abc import Container, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.precision import full_precision
from gpm_fast._distributed.dtensor import sum_terms_
from gpm_fast._distributed.flat import Copies
from gpm_fast._linalg import padded
from gpm_fast._model.flat_placement import FlatPlacement
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.placement import write_back
from gpm_fast._model.sites import WIDEST_BATCHED, ProtectedTensor
from gpm_fast._projection.plan import Anchor
from gpm_fast._projection.rounding import slack_of, subtract_rounded
from gpm_fast._training.changes import AnchorsByTensor
from gpm_fast._training.protections import Bases, Protection, Tensors, stack_heading


class _Batched(Protection):
    """One weight, seen as members × vectors × d. Each member's basis is padded with zeros."""

    def __init__(self, own: ProtectedTensor, bases: Tensor) -> None:
        self.tensors, self._own, self._bases = [own], own, bases.to(own.placement.master.device)

    def kept_tensors(self) -> Iterator[Tensor]:
        yield self._bases

    def _coefficients(self, matrices: Tensor) -> Tensor:
        dtype = torch.promote_types(matrices.dtype, torch.float32)
        with full_precision(matrices.device):
            return torch.bmm(matrices.to(dtype), self._bases.to(dtype))

    def _subtract(self, matrices: Tensor, excess: Tensor) -> Tensor:
        with full_precision(matrices.device):
            bases = self._bases.to(excess.dtype).mT
            return matrices.copy_(matrices.to(excess.dtype).baddbmm(excess, bases, alpha=-1))

    def _restore(self, matrices: Tensor, anchor: Tensor, nearest: bool) -> None:
        excess = self._coefficients(matrices) - anchor
        if nearest or matrices.itemsize > 2:
            self._subtract(matrices, excess)
        elif excess.numel():
            excess = reference.damp(excess, slack_of(anchor, matrices.dtype))
            seed = self._own.placement.seed(self._own.name)
            subtract_rounded(matrices, excess, self._bases.float(), seed)


class Stack(_Batched):
    """Many narrow matrices along a weight's first axis, such as a depthwise convolution's."""

    def __init__(self, own: ProtectedTensor, bases: Bases) -> None:
        pieces = own.placement.pieces([site.region for site in own.sites])
        self._sites = [own.sites[piece.region] for piece in pieces if len(piece.rows)]
        super().__init__(
            own, padded([bases[s] for s in self._sites or own.sites[:1]])[: len(self._sites)]
        )
        self._rows = [piece.rows for piece in pieces if len(piece.rows)]
        self._ranks = [bases[site].shape[1] for site in own.sites]
        has_room = [bases[site].shape[1] < site.width for site in self._sites]
        self._has_room = torch.tensor(has_room, device=self._bases.device).view(-1, 1, 1)

    @staticmethod
    def suits(own: ProtectedTensor) -> bool:
        """Return whether a weight is a stack of narrow members, and no shard can cut one."""
        is_narrow = own.sites[0].part.member is not None and own.sites[0].width <= WIDEST_BATCHED
        return is_narrow and not own.placement.may_cut([site.region for site in own.sites])

    def project(self, gradients: Tensors) -> None:
        if self._own in gradients:
            matrices = self._matrices(gradients[self._own], copies := Copies())
            # A factor of 0 gives a full member exact zeros, and leaves a NaN for a loss scaler.
            self._subtract(matrices, self._coefficients(matrices)).mul_(self._has_room)
            write_back(copies)

    def anchor(self, wanted: Container[ProtectedTensor], known: Bases) -> AnchorsByTensor:
        if self._own not in wanted:
            return {}
        weight = self._own.placement.master
        values = self._coefficients(self._matrices(weight, []))
        for member, site, rows in zip(values, self._sites, self._rows, strict=True):
            if site in known:
                member[:, : known[site].shape[1]] = known[site][rows]
        return {self._own: [Anchor(weight.shape, weight.dtype, None, values)]}

    def restore(self, targets: Tensors, anchors: AnchorsByTensor, *, nearest: bool) -> None:
        if self._own in targets:
            matrices = self._matrices(targets[self._own], copies := Copies())
            self._restore(matrices, anchors[self._own][0].values, nearest)
            write_back(copies)

    def describe(self) -> Iterator[tuple[ProtectedTensor, str, str]]:
        heading = stack_heading(self._own, self._ranks)
        yield self._own, heading, f"{heading}: torch (bmm + baddbmm_); the default for a stack"

    def _matrices(self, tensor: Tensor, copies: Copies) -> Tensor:
        region, values = self._own.sites[0].region, self._own.placement.block(tensor, copies)
        count, width, _ = self._bases.shape
        vectors = values if region.flattens else values.movedim(region.dim, -1)
        matrices = vectors.reshape(count, values.numel() // max(1, count * width), width)
        copies += [(vectors, matrices)] * (matrices.data_ptr() != vectors.data_ptr())
        return matrices


class NewRows(_Batched):
    """An embedding whose new rows learn. Under a tied head they keep their recorded logits."""

    def __init__(self, own: ProtectedTensor, bases: Bases) -> None:
        basis = bases[own.head] if own.head else torch.zeros(own.placement.shape[1], 0)
        super().__init__(own, basis[None])
        free = own.free_rows if basis.shape[1] < len(basis) else ()  # A full head leaves no room.
        placement, rows = own.placement, own.placement.indices()[0]
        is_free = torch.isin(rows, torch.tensor(free, device="cpu"))
        self._is_free = is_free.to(self._bases.device)
        self._free = is_free.nonzero()[:, 0].to(self._bases.device)
        members = [Region(1, (row, row + 1)) for row in free]
        if isinstance(placement, FlatPlacement) and basis.shape[1] and placement.may_cut(members):
            before = bisect_left(free, int(rows[0])) if len(rows) else 0
            absent = (before, len(free) - before - len(self._free))
            self.splits = {own: replace(placement.holders(), absent=absent)}

    def project(self, gradients: Tensors) -> None:
        if (gradient := gradients.get(self._own)) is None:
            return
        values = self._own.placement.block(gradient, copies := Copies())
        if values.is_sparse:
            values = values.coalesce()
            values.values().mul_(self._is_free[values.indices()[0], None])
            gradient.copy_(values)
        else:
            free = values[self._free][None]
            values.mul_(0).index_copy_(
                0, self._free, self._subtract(free, self._coefficients(free))[0]
            )
            write_back(copies)

    def anchor(self, wanted: Container[ProtectedTensor], known: Bases) -> AnchorsByTensor:
        """Return two anchors: the rows that are held still, and the new rows' logits."""
        if self._own not in wanted:
            return {}
        weight = self._own.placement.master
        values = self._own.placement.block(weight, [])
        form, split = (weight.shape, weight.dtype, None), self.splits.get(self._own)
        held = Anchor(*form, values.index_fill(0, self._free, 0))
        logits = Anchor(*form, self._coefficients(values[self._free][None]), split, bool(split))
        return {self._own: [held, logits]}

    def restore(self, targets: Tensors, anchors: AnchorsByTensor, *, nearest: bool) -> None:
        if self._own in targets:
            values = self._own.placement.block(targets[self._own], copies := Copies())
            free, (held, logits) = values[self._free], anchors[self._own]
            self._restore(free[None], logits.values, nearest)
            values.copy_(held.values).index_copy_(0, self._free, free)
            write_back(copies)

    def describe(self) -> Iterator[tuple[ProtectedTensor, str, str]]:
        own = self._own
        head = f", outside the head's k={self._bases.shape[2]}" if own.head else ""
        heading = f"{own.name}: {len(own.free_rows)} of {own.placement.shape[0]} rows learn{head}"
        yield own, heading, f"{heading}: torch"

    def _subtract(self, matrices: Tensor, excess: Tensor) -> Tensor:
        # If a flat shard cuts a new row, each process has only a term of its logits.
        sum_terms_([(split, excess) for split in self.splits.values()])
        return super()._subtract(matrices, excess)
