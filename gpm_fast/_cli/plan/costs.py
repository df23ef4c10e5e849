"""What GPM would cost the busiest process of a mesh, calculated from the layers' shapes."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpm_fast._bases.budget import Budget, Plan
from gpm_fast._bases.settings import DEFAULT_MEMORY_BUDGET

_FP32 = 4


class Mesh(NamedTuple):
    ddp: int = 1
    fsdp: int = 1
    tp: int = 1

    def __str__(self) -> str:
        return ",".join(f"{axis}={n}" for axis, n in self._asdict().items() if n > 1) or "ddp=1"


class Shape(NamedTuple):
    """The sizes of a layer that has a basis."""

    outputs: int  # 0 for a tied head, which is only recorded
    width: int
    source: Hashable  # equal for layers that read the same tensor
    fsdp_cuts: str  # "outputs" or "width"
    tp_cuts: str | None


class Costs(NamedTuple):
    """Bytes, but for `operations` and `all_reduces`. The last four are for one step."""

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
    packed: dict[Hashable, int] = {}
    splitting: set[str] = set()
    anchors = operations = traffic = reduced = 0
    for shape, k in zip(shapes, ranks, strict=True):
        if not shape.outputs:
            continue
        sizes, cut_by = {"outputs": shape.outputs, "width": shape.width}, set()
        for axis, side in (("tp", shape.tp_cuts), ("fsdp", shape.fsdp_cuts)):
            if side and (parts := getattr(mesh, axis)) > 1:
                sizes[side] = math.ceil(sizes[side] / parts)
                cut_by |= {axis} if side == "width" else set()
        m, d = sizes.values()
        if k == shape.width:  # no kernel: the gradient is cleared and the weight copied back
            anchors, traffic = anchors + m * d * itemsize, traffic + 4 * m * d * itemsize
            continue
        projecting = k if cut_by else min(k, d - k)
        packed[shape.source, d] = d * (k if projecting == k else d) * itemsize
        passes = 3 if cut_by else 2  # a split layer is read once more, before the all-reduce
        anchors += m * k * _FP32
        operations += 2 * passes * m * d * (projecting + k)
        traffic += (2 * passes * m + projecting + k) * d * itemsize + m * k * _FP32
        reduced += 2 * len(cut_by) * m * k * _FP32
        splitting |= cut_by
    whole = {shape.source: shape.width * k * _FP32 for shape, k in zip(shapes, ranks, strict=True)}
    recording = _recording(shapes, ranks, math.prod(mesh), method)
    step = (operations, traffic, 2 * len(splitting), reduced)
    return Costs(sum(whole.values()), sum(packed.values()), anchors, recording, *step)


def _recording(shapes: Sequence[Shape], ranks: Sequence[int], world: int, method: str) -> int:
    """A first task: all statistics, one round's messages, and the largest eigenproblem."""
    wanted = {s.source: Plan(method, s.width, k) for s, k in zip(shapes, ranks, strict=True)}
    budget = Budget((wanted[shape.source] for shape in shapes), DEFAULT_MEMORY_BUDGET)
    plans = [  # only a single process counts sharing toward the budget
        budget.resolve(wanted[source]) if world > 1 else budget.take(wanted[source], readers)
        for source, readers in Counter(shape.source for shape in shapes).items()
    ]
    kept = sum(p.kept_bytes for p in plans) + sum(p.shared_bytes for p in set(plans))
    messages = sorted((8 * p.width * (p.width if p.uses_gram else p.columns), p) for p in plans)
    copied = [size for size, p in messages if p.method == "incremental" and not p.uses_gram]
    sent = messages[-1][0] + sum(copied[-world:]) if world > 1 else 0
    return kept + sent + max(plan.finishing_bytes for plan in plans)
