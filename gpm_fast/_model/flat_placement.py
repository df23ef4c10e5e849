"""`FlatPlacement`: the pieces of a weight of which each process has one run of entries."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.dtensor import Shard, Split, sum_terms_
from gpm_fast._distributed.flat import (
    Copies,
    FlatShard,
    Window,
    overlap,
    touched_blocks,
    whole_blocks,
)
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.placement import Piece, Placement


class FlatPlacement(Placement):
    """A flat shard, as ZeRO makes them: the end of a row, whole rows, and the start of a row.

    The whole rows are a view. The rows that are cut form a second matrix, with zeros for what
    other processes have, so that the processes' coefficients add up to those of the rows.
    """

    is_sharded = is_flat = True

    def __init__(self, tensor: Tensor, shard: FlatShard) -> None:
        super().__init__(tensor)
        self.master, self._shard, self._place = shard.flat, shard, shard.place(shard.entries)
        self._row = math.prod(self.shape[1:])
        self._rows = touched_blocks(shard.entries, 0, self._row) if self.shape else range(1)
        self._windows: dict[tuple[Region, ...], list[tuple[Piece, Window]]] = {}

    def __reduce__(self) -> tuple[object, ...]:
        return Placement, (self.tensor,)  # ZeRO knows nothing of a copy.

    def local(self, tensor: Tensor) -> Tensor:
        return tensor.detach()[self._place]

    def block(self, tensor: Tensor, copies: Copies) -> Tensor:
        shape = (len(self._rows), *self.shape[1:]) if self.shape else ()
        return self._shard.window([_scaled(self._rows, self._row)], shape).of(tensor, copies)

    def whole(self) -> Tensor:
        window = self._shard.window([range(self.shape.numel())], self.shape)
        values = window.of(self.master, []).to(self.compute_device(), copy=True)
        sum_terms_([(self.holders(), values)])
        return values

    def assign(self, values: Tensor) -> None:
        self._shard.values().copy_(self._shard.part_of(values))
        deepspeed.overwrite(self.tensor, values.to(self.master.dtype))

    def indices(self) -> list[Tensor]:
        return [_indices(self._rows), *super().indices()[1:]] if self.shape else []

    def may_cut(self, members: Sequence[Region]) -> bool:
        return any(self._shard.partition.cuts(self._span(member)) for member in members)

    def holders(self) -> Split:
        return Split(self.shape.numel(), torch.zeros(0), (self._shard.group.group,))

    def compute_device(self) -> torch.device:
        """Return the parameter's device, since the master may be offloaded to the CPU."""
        device: torch.device = self.tensor.device
        return device

    def pieces(self, regions: Sequence[Region]) -> list[Piece]:
        return [piece for piece, _ in self._pieces(tuple(regions))]

    def matrices(self, tensor: Tensor, regions: Sequence[Region], copies: Copies) -> list[Any]:
        found = ((p.split, window.of(tensor, copies)) for p, window in self._pieces(tuple(regions)))
        return [Shard(matrix, matrix, split) if split else matrix for split, matrix in found]

    def _pieces(self, regions: tuple[Region, ...]) -> list[tuple[Piece, Window]]:
        if regions not in self._windows:
            self._windows[regions] = [p for own in enumerate(regions) for p in self._of(*own)]
        return self._windows[regions]

    def _of(self, number: int, region: Region) -> Iterator[tuple[Piece, Window]]:
        """Yield a region's pieces. A block is a row, or a d × m matrix of m vectors."""
        shard, span = self._shard, self._span(region)
        width, after = region.width(self.tensor), self.shape[region.axes(self.tensor).stop :]
        columns, own = math.prod(after), overlap(span, shard.entries)
        block, last_axis = width * columns, (columns,) * (columns > 1)

        def vectors(blocks: Sequence[int]) -> Tensor:
            return (_indices(blocks)[:, None] * columns + _indices(range(columns))).flatten()

        cut = shard.partition.cut_blocks(span, block)
        if len(cut) * block < len(span):
            whole = whole_blocks(own, span.start, block)
            spans, shape = [_scaled(whole, block, span.start)], (len(whole), width, *last_axis)
            yield Piece(number, vectors(whole), None, 1), shard.window(spans, shape)
        if cut:
            touched = touched_blocks(own, span.start, block)
            first, end = bisect_left(cut, touched.start), bisect_left(cut, touched.stop)
            starts = [span.start + at * block for at in cut[first:end]]
            inputs = range(width)  # At its full width the basis needs no copy.
            if columns > 1 and len(starts) == 1:
                inputs = overlap(inputs, touched_blocks(own, starts[0], columns))
            absent = (first * columns, (len(cut) - end) * columns)
            split = Split(width, _indices(inputs), self.holders().groups, absent)
            spans = [_scaled(inputs, columns, start) for start in starts]
            window = shard.window(spans, (len(starts), len(inputs), *last_axis))
            yield Piece(number, vectors(cut[first:end]), split, 1, " (cut)"), window

    def _span(self, region: Region) -> range:
        return _scaled(range(*region.rows or self.shape[:1]), self._row)


def _scaled(blocks: range, size: int, first: int = 0) -> range:
    """Return the entries of some blocks, which are counted from the entry `first`."""
    return range(first + blocks.start * size, first + blocks.stop * size)


def _indices(numbers: Sequence[int]) -> Tensor:
    return torch.from_numpy(np.asarray(numbers, dtype=np.int64))
