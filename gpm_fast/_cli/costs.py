"""What GPM costs the busiest process of a mesh, from the layers' sizes alone."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import torch

from gpm_fast._bases.budget import Budget, MethodChoice
from gpm_fast._bases.settings import DEFAULT_MEMORY_BUDGET
from gpm_fast._distributed.flat import FlatShard, Partition, touched_blocks
from gpm_fast._distributed.group import SharedGroup
from gpm_fast._model.flat_placement import FlatPlacement
from gpm_fast._model.placement import Piece
from gpm_fast._model.sites import Site

_FP32 = 4


class Mesh(NamedTuple):
    """The number of processes along each axis of parallelism."""

    ddp: int = 1
    fsdp: int = 1
    tp: int = 1
    zero1: int = 0
    zero2: int = 0
    zero3: int = 0

    @property
    def zero(self) -> int:
        """The number of processes among which ZeRO partitions the master weights, if it does."""
        return self.zero1 + self.zero2 + self.zero3

    def __str__(self) -> str:
        given = ((a, n) for a, n in self._asdict().items() if n != self._field_defaults[a])
        return ",".join(f"{axis}={n}" for axis, n in given) or "ddp=1"


class Shape(NamedTuple):
    """A layer that has a basis, in a model on the meta device."""

    site: Site
    source: Hashable  # equal for layers that read the same tensor
    tp_splits: str | None  # "outputs" or "width"
    offset: int  # The weight begins here among all the model's parameters.
    parameters: int

    @property
    def width(self) -> int:
        return self.site.width

    @property
    def outputs(self) -> int:
        """The number of vectors. It is 0 for a tied head, which is only recorded."""
        return self.site.region.count(self.site.weight) * self.site.is_projected


class Matrix(NamedTuple):
    """What a process has of a layer: m vectors, and d of their entries."""

    m: int
    d: int
    split_by: set[str]  # These axes of the mesh cut the vectors.
    absent: int = 0  # A message also has room for so many vectors of other processes.


class Costs(NamedTuple):
    """Costs in bytes, except `operations` and `all_reduces`. The last four are for one step."""

    whole_bases: int
    packed_bases: int
    anchors: int
    recording: int
    operations: int
    memory_traffic: int
    all_reduces: int
    all_reduced: int


def costs(
    shapes: Sequence[Shape], ranks: Sequence[int], mesh: Mesh, itemsize: int, method: str
) -> Costs:
    """Return what GPM costs the busiest process of the mesh."""
    itemsize, splitting = _FP32 if mesh.zero else itemsize, set[str]()
    packed = defaultdict[int, dict[Hashable, int]](dict)
    by_process, reduced = defaultdict[int, Counter[str]](Counter), 0
    for shape, k in zip(shapes, ranks, strict=True):
        for at, (process, matrices) in enumerate(_holders(shape, mesh) if shape.outputs else ()):
            own = by_process[process]
            for m, d, split_by, absent in matrices:
                if k == shape.width:  # The gradient is cleared and the weight copied back.
                    own.update(anchors=m * d * itemsize, traffic=4 * m * d * itemsize)
                    continue
                own["anchors"] += m * k * _FP32
                reduced += 0 if at else 2 * len(split_by) * (m + absent) * k * _FP32
                splitting |= split_by
                if m and d:
                    projecting = k if split_by else min(k, d - k)
                    columns = k if projecting == k else d
                    packed[process][shape.source, d, columns] = d * columns * itemsize
                    passes = 3 if split_by else 2  # It is read once more, before the all-reduce.
                    own["operations"] += 2 * passes * m * d * (projecting + k)
                    own["traffic"] += (2 * passes * m + projecting + k) * d * itemsize
                    own["traffic"] += m * k * _FP32
    most = reduce(or_, by_process.values(), Counter[str]())
    whole = {shape.source: shape.width * k * _FP32 for shape, k in zip(shapes, ranks, strict=True)}
    return Costs(
        sum(whole.values()),
        max((sum(own.values()) for own in packed.values()), default=0),
        most["anchors"],
        _recording_bytes(shapes, ranks, math.prod(filter(None, mesh)), method),
        most["operations"],
        most["traffic"],
        2 * len(splitting),
        reduced,
    )


def _holders(shape: Shape, mesh: Mesh) -> Iterator[tuple[int, list[Matrix]]]:
    """Yield what processes have of a layer. Of alike parts, one or two stand for all."""
    site, numel = shape.site, shape.site.weight.numel()
    if not mesh.zero:
        sizes, split_by = {"outputs": shape.outputs, "width": shape.width}, set()
        fsdp_splits = "width" if site.region.dim == 0 else "outputs"
        for axis, side in (("tp", shape.tp_splits), ("fsdp", fsdp_splits)):
            if side and (parts := getattr(mesh, axis)) > 1:
                sizes[side] = math.ceil(sizes[side] / parts)
                split_by |= {axis} if side == "width" else set()
        yield 0, [Matrix(sizes["outputs"], sizes["width"], split_by)]
        return
    if mesh.zero3:
        partition, processes = Partition(numel, 0, math.ceil(numel / mesh.zero)), range(2)
    else:  # These stages cut one buffer of all the parameters, into parts of an even size.
        partition = Partition(numel, shape.offset, 2 * math.ceil(shape.parameters / mesh.zero / 2))
        processes = touched_blocks(range(numel), -shape.offset, partition.size)
    for process in processes:
        shard = FlatShard(torch.empty(0), 0, partition, process, SharedGroup(None))
        pieces = FlatPlacement(site.weight, shard).pieces([site.region])
        yield process, [_matrix(piece, shape.width) for piece in pieces]


def _matrix(piece: Piece, width: int) -> Matrix:
    if split := piece.split:
        return Matrix(len(piece.rows), len(split.indices), {"zero"}, sum(split.absent))
    return Matrix(len(piece.rows), width, set())


def _recording_bytes(shapes: Sequence[Shape], ranks: Sequence[int], world: int, method: str) -> int:
    """Return a first task's peak: its statistics, one round's messages and one eigenproblem."""
    wanted = {
        s.source: MethodChoice(method, s.width, k) for s, k in zip(shapes, ranks, strict=True)
    }
    budget = Budget((wanted[shape.source] for shape in shapes), DEFAULT_MEMORY_BUDGET)
    plans = [  # Only a single process counts sharing toward the budget.
        budget.resolve(wanted[source]) if world > 1 else budget.take(wanted[source], readers)
        for source, readers in Counter(shape.source for shape in shapes).items()
    ]
    kept = sum(p.kept_bytes for p in plans) + sum(p.shared_bytes for p in set(plans))
    messages = sorted((8 * p.width * (p.width if p.uses_gram else p.columns), p) for p in plans)
    copied = [size for size, p in messages if p.method == "incremental" and not p.uses_gram]
    sent = messages[-1][0] + sum(copied[-world:]) if world > 1 else 0
    return kept + sent + max(plan.finishing_bytes for plan in plans)
