"""A `Projector`'s call that brings DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpm_fast._projection.checks import check_untracked
from gpm_fast._projection.exchange import Exchange, Votes
from gpm_fast._projection.layer import Layer
from gpm_fast._projection.recent import Make, RecentSchedules
from gpm_fast._projection.shards import Shard, Split, as_shard, dtensor_types, is_partial


def has_shards(tensors: Sequence[object]) -> bool:
    return not set(map(type, tensors)).isdisjoint((Shard, *dtensor_types()))


class ShardedCall:
    def __init__(self, layers: Sequence[Layer], given: Sequence[Any], *, are_weights: bool) -> None:
        self.tensors: list[Any] = list(given)  # this rank's parts
        self.splits: dict[int, Split] = {}
        self.exchange = Exchange()
        self._wholes: list[Tensor] = []
        for position, (layer, item) in enumerate(zip(layers, given, strict=True)):
            if isinstance(item, dtensor_types()):
                item = _as_shard(layer, item)
            if not isinstance(item, Shard):
                continue
            if not are_weights:
                check_untracked(layer.label, item.whole)
            elif is_partial(item.whole):
                raise ValueError(f"{layer.label}: weight is a partial sum; redistribute it first")
            self.tensors[position] = item.local
            self._wholes.append(item.whole)
            if item.split:
                self.splits[position] = item.split

    def run(self, recent: RecentSchedules, make: Make, votes: Votes) -> set[int]:
        """Layers with whole vectors take the usual way, and the split ones `exchange`."""
        whole = [None if at in self.splits else t for at, t in enumerate(self.tensors)]
        schedule = recent.find(whole, make)
        schedule.check_apart_from(self.exchange.updating, self.tensors)
        torch.autograd.graph.increment_version(self._wholes)
        with torch.no_grad():
            accepted = self.exchange.run(self.tensors, votes) if self.splits or votes else set()
        schedule.run(whole)
        return accepted


def _as_shard(layer: Layer, tensor: Any) -> Shard:
    fits = -tensor.ndim <= layer.dim < tensor.ndim  # or else the layer's own check says so
    return as_shard(layer.label, tensor, [layer.dim % tensor.ndim] if fits else [])
