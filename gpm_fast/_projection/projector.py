"""`Projector`: all the layers of a model in one call."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from gpm_fast._peers import Group, Peers, check_group
from gpm_fast._projection.agreement import agree
from gpm_fast._projection.checks import check_basis_shape, check_untracked
from gpm_fast._projection.choice import Chooser, requested_backend
from gpm_fast._projection.exchange import Votes, anchor_part
from gpm_fast._projection.handles import Handled
from gpm_fast._projection.layer import Layer
from gpm_fast._projection.layer_ops import project_layers_, restore_layers_, without_gaps
from gpm_fast._projection.recent import RecentSchedules
from gpm_fast._projection.schedule import Anchor, Schedule
from gpm_fast._projection.sharded_call import ShardedCall, has_shards
from gpm_fast._projection.shards import Split, are_alike, is_dtensor
from gpm_fast._projection.subspace import Subspace

T = TypeVar("T")


class Placed(NamedTuple):
    """A basis that may lie elsewhere than its layer's tensors."""

    basis: Tensor
    device: torch.device
    is_split: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Anchors(Handled):
    """Opaque: give it back to the `Projector` that made it."""

    _owner: "Projector"
    _entries: tuple[Anchor | None, ...]
    _schedules: RecentSchedules = field(default_factory=RecentSchedules)

    def _updated(self, newer: "Anchors") -> "Anchors":
        pairs = zip(self._entries, newer._entries, strict=True)
        return Anchors(self._owner, tuple(new or old for old, new in pairs))


class Projector(Handled):
    """Projects the tensors of many layers, each against its own basis.

    `bases` are d × k with orthonormal columns; they are checked and copied here. `dims` names the
    axis of length d in each layer's tensors (-1 by default), and `names` appear in messages.
    Tensors may be DTensors. The ranks of a `process_group` make their projectors together, and
    then get the same bits from the same tensors.
    """

    def __init__(
        self,
        bases: Iterable[Tensor],
        *,
        dims: int | Iterable[int] | None = None,
        backend: str | None = None,
        names: Iterable[str] | None = None,
        process_group: "Group | None" = None,
    ) -> None:
        check_group(process_group)
        requested_backend(backend)
        bases = _as_list("bases", bases)
        if dims is None or isinstance(dims, int):
            dims = [-1 if dims is None else dims] * len(bases)
        dims = _as_list("dims", dims, len(bases))
        labels = [f"layer {index}" for index in range(len(bases))]
        if names is not None:
            named = zip(labels, _as_list("names", names, len(bases)), strict=True)
            labels = [f"{label} ({name})" for label, name in named]

        subspaces: dict[Hashable, Subspace] = {}
        choosers: dict[torch.device, Chooser] = {}
        self._subspaces: dict[str, Subspace] = {}  # by the first layer of each
        self._layers: list[Layer] = []
        self._schedules = RecentSchedules()
        for label, given, dim in zip(labels, bases, dims, strict=True):
            basis, device, is_split = _placed(label, given)
            if device not in choosers:
                choosers[device] = Chooser(backend, device, len(bases))
            key = (device, is_split, basis.data_ptr(), basis.dtype, basis.shape, basis.stride())
            if key not in subspaces:
                subspaces[key] = self._subspaces[label] = Subspace(
                    label, basis, trusted=False, device=device, may_complement=not is_split
                )
            self._layers.append(Layer(label, subspaces[key], dim, choosers[device]))
        self._choosers = list(choosers.values())
        if process_group is not None:
            self._agree(Peers(process_group))

    def project_(self, tensors: Iterable[Tensor | None]) -> None:
        """Replace each vector g by g − M(Mᵀg), in place. A None is skipped."""
        given = _as_list("tensors", tensors, len(self._layers))
        if not torch.compiler.is_compiling():
            self._project(given, {})
        elif any(is_dtensor(tensor) for tensor in given):
            torch.compiler.disable(self._project)(given, {})
        else:
            for layer, tensor in zip(self._layers, given, strict=True):
                if tensor is not None:
                    check_untracked(layer.label, tensor)
            project_layers_(*without_gaps(given), self._handle)

    def anchors(self, weights: Iterable[Tensor | None]) -> Anchors:
        """Remember W M for each weight, for `restore_`. A None is skipped."""
        if torch.compiler.is_compiling():  # anchors are an object, which no graph can return
            taken: Anchors = torch.compiler.disable(self.anchors)(weights)
            return taken
        given = _as_list("weights", weights, len(self._layers))
        call, schedule = ShardedCall(self._layers, given, are_weights=True), Schedule()
        entries: list[Anchor | None] = []
        for index, (layer, weight) in enumerate(zip(self._layers, call.tensors, strict=True)):
            if split := call.splits.get(index):
                anchor = anchor_part(schedule, index, layer.part(split), weight)
                entries.append(anchor._replace(split=split))
            else:
                entries.append(None if weight is None else schedule.anchor(index, layer, weight))
        schedule.run(call.tensors)
        return Anchors(self, tuple(entries))

    def restore_(self, weights: Iterable[Tensor | None], anchors: Anchors) -> None:
        """Bring W M back to what it was when `anchors` were taken, in place. A None is skipped.

        Like an optimiser's step, this may be given parameters, and is not differentiated.
        """
        if not isinstance(anchors, Anchors):
            raise TypeError(f"anchors is a {type(anchors).__name__}; expected what anchors() gave")
        if anchors._owner is not self:
            raise ValueError("these anchors were taken by another Projector")
        given = _as_list("weights", weights, len(self._layers))
        if not torch.compiler.is_compiling():
            self._restore(given, anchors)
        elif any(is_dtensor(weight) for weight in given):
            torch.compiler.disable(self._restore)(given, anchors)
        else:
            with torch.no_grad():
                restore_layers_(*without_gaps(given), anchors._handle)

    def describe(self) -> str:
        """A line for each layer: the kernel that serves tensors like its last one, and why."""
        return "\n".join(layer.describe() for layer in self._layers)

    def _agree(self, peers: Peers) -> None:
        """Before the first call."""
        if peers.are_several:
            agree(peers, self._choosers, self._subspaces)

    def _project(self, given: Sequence[Any], votes: Votes) -> set[int]:
        if not votes and not has_shards(given):
            self._schedules.find(given, self._schedule_projection).run(given)
            return set()
        call = ShardedCall(self._layers, given, are_weights=False)
        for at, split in call.splits.items():
            call.exchange.project(at, self._layers[at].part(split), call.tensors[at], split)
        return call.run(self._schedules, self._schedule_projection, votes)

    def _restore(self, given: Sequence[Any], anchors: Anchors) -> None:
        make = partial(self._schedule_restore, anchors)
        if not has_shards(given):
            anchors._schedules.find(given, make).run(given)
            return
        call = ShardedCall(self._layers, given, are_weights=True)
        for at, split in call.splits.items():
            anchor = self._anchor(anchors, at, split)
            call.exchange.restore(at, self._layers[at].part(split), call.tensors[at], split, anchor)
        call.run(anchors._schedules, make, {})

    def _anchor(self, anchors: Anchors, index: int, split: Split | None) -> Anchor:
        label, anchor = self._layers[index].label, anchors._entries[index]
        if anchor is None:
            raise ValueError(f"{label}: no anchor was taken, as its weight was None")
        if not are_alike(split, anchor.split):
            raise ValueError(f"{label}: weight is sharded anew; take the anchors again")
        return anchor

    def _schedule_projection(self, tensors: Sequence[Tensor | None]) -> Schedule:
        schedule = Schedule()
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                schedule.project(index, self._layers[index], tensor)
        return schedule

    def _schedule_restore(self, anchors: Anchors, weights: Sequence[Tensor | None]) -> Schedule:
        schedule = Schedule()
        for index, weight in enumerate(weights):
            if weight is not None:
                anchor = self._anchor(anchors, index, None)
                schedule.restore(index, self._layers[index], weight, anchor)
        return schedule


def _placed(label: str, given: Tensor | Placed) -> Placed:
    if isinstance(given, Placed):
        return given
    check_basis_shape(label, given)
    return Placed(given, given.device)


def _as_list(role: str, items: Iterable[T], length: int | None = None) -> list[T]:
    if isinstance(items, Tensor | str) or not isinstance(items, Iterable):
        raise TypeError(f"{role} is a {type(items).__name__}; expected a list, one for each layer")
    result = list(items)
    if length is not None and len(result) != length:
        raise ValueError(f"got {len(result)} {role} for {length} layers")
    return result
