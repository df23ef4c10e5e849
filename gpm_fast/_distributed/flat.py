"""A flat shard: a run of a flattened weight's entries, which may begin and end within a row."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from gpm_fast._distributed.group import SharedGroup

Copies = list[tuple[Tensor, Tensor]]
"""Tensors that form no matrix where they lie, each with the copy that stands in for it."""


class Partition(NamedTuple):
    """A weight of `numel` entries lies at `offset` in a buffer. Each process has `size` of that."""

    numel: int
    offset: int
    size: int

    def entries(self, index: int) -> range:
        """Return the weight's entries that one process has."""
        first = index * self.size - self.offset
        return overlap(range(first, first + self.size), range(self.numel))

    def cuts(self, span: range) -> range:
        """Return the entries at which a span of the weight passes to the next process."""
        first = span.start + self.size - (self.offset + span.start) % self.size
        return range(first, span.stop, self.size)

    def cut_blocks(self, span: range, block: int) -> list[int]:
        """Return which of the span's blocks, of `block` entries each, lie on several processes."""
        inside = (divmod(cut - span.start, block) for cut in self.cuts(span))
        return sorted({number for number, rest in inside if rest})


class Window(NamedTuple):
    """Some of a weight's entries in one shape, with zeros for those of other processes."""

    shape: tuple[int, ...]
    runs: tuple[tuple[slice, slice], ...]  # Each has its place in the flat tensor, and in this.
    is_view: bool

    def of(self, flat: Tensor, copies: Copies) -> Tensor:
        if self.is_view:
            return flat.detach()[self.runs[0][0] if self.runs else slice(0)].view(self.shape)
        padded = flat.new_zeros(math.prod(self.shape))
        for source, target in self.runs:
            own = flat.detach()[source]
            copies.append((own, padded[target].copy_(own)))
        return padded.view(self.shape)


@dataclass(frozen=True, eq=False)
class FlatShard:
    """This process's part of a weight, within a flat tensor that may hold other weights too."""

    flat: Tensor
    at: int  # The process's part of the partitioned buffer begins here.
    partition: Partition
    index: int  # This is the process's number in the group.
    group: SharedGroup

    @property
    def entries(self) -> range:
        return self.partition.entries(self.index)

    def place(self, entries: range) -> slice:
        """Return where some of this process's entries lie in the flat tensor."""
        first = self.at + self.partition.offset - self.index * self.partition.size + entries.start
        return slice(first, first + len(entries)) if entries else slice(0)

    def values(self) -> Tensor:
        return self.flat.detach()[self.place(self.entries)]

    def part_of(self, whole: Tensor) -> Tensor:
        """Return this process's entries of a tensor of the weight's shape."""
        return whole.detach().flatten()[self.entries.start : self.entries.stop]

    def window(self, spans: Iterable[range], shape: tuple[int, ...]) -> Window:
        """Return the window on these spans of the weight's entries, one after another."""
        runs, filled, held = [], 0, 0
        for span in spans:
            if own := overlap(span, self.entries):
                first, held = filled + own.start - span.start, held + len(own)
                runs.append((self.place(own), slice(first, first + len(own))))
            filled += len(span)
        return Window(shape, tuple(runs), is_view=held == filled and len(runs) < 2)


def overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop)) or range(0)


def touched_blocks(entries: range, first: int, block: int) -> range:
    """Return the blocks, counted from the entry `first`, that have any of these entries."""
    start, stop, block = entries.start - first, entries.stop - first, max(1, block)
    return range(start // block, -(-stop // block)) if entries else range(0)


def whole_blocks(entries: range, first: int, block: int) -> range:
    """Return the blocks, counted from the entry `first`, that lie wholly among these entries."""
    return range(-((first - entries.start) // block), (entries.stop - first) // block) or range(0)
