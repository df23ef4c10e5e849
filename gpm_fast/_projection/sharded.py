"""A call that brings DTensors. Only layers whose input axis is split need a message.

There each process has G_r and M_r, and needs C = Σ G_r M_r. The anchor kernel gives its own term.
After the all-reduce, the restore kernel with G_r M_r − C for an anchor leaves G_r − C M_rᵀ. A
weight's anchor stays a sum of such terms, each on its own process, so taking it needs no message.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import Mode
from gpm_fast._distributed.dtensor import (
    Shard,
    Split,
    Term,
    as_shard,
    dtensor_types,
    is_partial,
    sum_terms_,
)
from gpm_fast._projection.checks import check_untracked
from gpm_fast._projection.layer import Layer, Route, choose_routes
from gpm_fast._projection.overlap import check_disjoint
from gpm_fast._projection.plan import Anchor, Plan, check_anchor
from gpm_fast._projection.rounding import Noise, slack_of, subtract_rounded


def has_shards(tensors: Sequence[object]) -> bool:
    return not set(map(type, tensors)).isdisjoint((Shard, *dtensor_types()))


class ShardedCall:
    """Sorts a call's tensors into local shards. All is checked before `run` sends anything."""

    def __init__(self, layers: Sequence[Layer], given: Sequence[Any], *, are_weights: bool) -> None:
        self.tensors: list[Any] = list(given)
        self.splits: dict[int, Split] = {}
        self._dtensors: list[Tensor] = []
        for at, (layer, item) in enumerate(zip(layers, given, strict=True)):
            if isinstance(item, dtensor_types()):
                item = _as_shard(layer, item)
            if not isinstance(item, Shard):
                continue
            if not are_weights:
                check_untracked(layer.label, item.whole)
            elif is_partial(item.whole):
                raise ValueError(f"{layer.label}: weight is a partial sum; redistribute it first")
            self.tensors[at] = item.local
            self._dtensors.append(item.whole)
            if item.split:
                self.splits[at] = item.split
        self.unsplit = [None if at in self.splits else t for at, t in enumerate(self.tensors)]
        self._parts = {at: layers[at].part(split) for at, split in self.splits.items()}

    def run(
        self, unsplit: Plan, anchors: Mapping[int, Anchor] | None, extra: Sequence[Term] = ()
    ) -> None:
        """Project the split layers, or restore them to `anchors`, and run the others' plan.

        The `extra` terms are summed in the same messages.
        """
        tensors, measuring, updating = self.tensors, Plan(), Plan()
        routes = self._routes(updating, anchors)
        check_disjoint([*unsplit.spans, *updating.spans], tensors)
        own = {
            at: measuring.measure(at, self._parts[at], tensors[at], r) for at, r in routes.items()
        }
        for at, route in routes.items():
            updating.add(at, self._parts[at], route, own[at])
        units = {at: r.choice.backend.anchor_unit(r.problem) for at, r in routes.items()}
        torch.autograd.graph.increment_version(self._dtensors)
        with torch.no_grad():
            measuring.run(tensors)
            totals = {
                at: self._zeros(at, x) for at, x in self._parts.items() if x.basis.needs_kernel
            }
            for at, values in own.items():
                anchor = anchors[at].values if anchors else None
                totals[at].add_(values if anchor is None else values - anchor, alpha=units[at])
            sum_terms_([*((self.splits[at], total) for at, total in totals.items()), *extra])
            for at, values in own.items():
                values.sub_(totals[at], alpha=1 / units[at])
            updating.run(tensors)
        unsplit.run(self.unsplit)

    def restore_stochastically(
        self, layers: Mapping[int, Layer], anchors: Mapping[int, Anchor]
    ) -> None:
        """Have the kernels sum W M, and subtract the damped excess in fp32 slices."""
        tensors, measuring = self.tensors, Plan()
        busy = measuring.admit(layers, tensors, may_require_grad=True)
        for at, layer in layers.items():
            check_anchor(layer.label, tensors[at], anchors[at])
        excesses = {
            at: measuring.measure(at, layer, tensors[at], route)
            for at, layer in busy.items()
            if (route := anchors[at].route)
        }
        torch.autograd.graph.increment_version(self._dtensors)
        with torch.no_grad():
            measuring.run(tensors)
            sums = {}
            for at, layer in layers.items():
                values, unit = anchors[at].values, anchors[at].unit
                if values is None:  # This process's shard is empty.
                    zeros = self._zeros(at, layer)
                    sums[at] = zeros, zeros.new_zeros(1, 1)
                else:
                    excess = excesses[at].sub_(values).mul_(unit).float()
                    sums[at] = excess, slack_of(values, tensors[at].dtype).float() * unit
            sum_terms_([(split, term) for at, split in self.splits.items() for term in sums[at]])
            for at, layer in busy.items():
                excess = reference.damp(*sums.pop(at))
                vectors = torch.atleast_2d(tensors[at].detach().movedim(layer.dim, -1))
                noise = Noise.of_restore(layer.seed, excess)
                subtract_rounded(vectors, excess, layer.basis.in_fp32(), noise)

    def _routes(self, updating: Plan, anchors: Mapping[int, Anchor] | None) -> dict[int, Route]:
        """Plan the layers that need no kernel, and route those whose shard is not empty."""
        tensors, parts = self.tensors, self._parts
        simple = {at: layer for at, layer in parts.items() if not layer.basis.needs_kernel}
        summed = {at: layer for at, layer in parts.items() if at not in simple}
        busy = updating.admit(summed, tensors, may_require_grad=anchors is not None)
        if anchors is None:
            updating.project(simple, tensors)
            return choose_routes({at: (x, tensors[at], Mode.RESTORE) for at, x in busy.items()})
        updating.restore(simple, tensors, anchors)
        for at, layer in summed.items():
            check_anchor(layer.label, tensors[at], anchors[at])
        return {
            at: layer.route(tensors[at], Mode.RESTORE, route.choice)
            for at, layer in busy.items()
            if (route := anchors[at].route)
        }

    def _zeros(self, at: int, layer: Layer) -> Tensor:
        tensor = self.tensors[at]
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        count = tensor.movedim(layer.dim, -1).shape[:-1].numel()
        zeros: Tensor = tensor.new_zeros(count, layer.basis.rank, dtype=dtype)
        return zeros


def _as_shard(layer: Layer, tensor: Any) -> Shard:
    fits = -tensor.ndim <= layer.dim < tensor.ndim  # Otherwise the layer's own check says so.
    return as_shard(layer.label, tensor, [layer.dim % tensor.ndim] if fits else [])
