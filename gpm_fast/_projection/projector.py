"""`Projector`: all the layers of a model in one call."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from gpm_fast._projection.checks import check_basis_shape, check_untracked
from gpm_fast._projection.choice import Chooser, requested_backend
from gpm_fast._projection.handles import Handled
from gpm_fast._projection.layer import Layer
from gpm_fast._projection.layer_ops import project_layers_, restore_layers_, without_gaps
from gpm_fast._projection.recent import RecentSchedules
from gpm_fast._projection.schedule import Anchor, Schedule
from gpm_fast._projection.subspace import Subspace

T = TypeVar("T")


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
    """

    def __init__(
        self,
        bases: Iterable[Tensor],
        *,
        dims: int | Iterable[int] | None = None,
        backend: str | None = None,
        names: Iterable[str] | None = None,
    ) -> None:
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
        self._layers: list[Layer] = []
        self._schedules = RecentSchedules()
        for label, basis, dim in zip(labels, bases, dims, strict=True):
            check_basis_shape(label, basis)
            if basis.device not in choosers:
                choosers[basis.device] = Chooser(backend, basis.device, len(bases))
            key = (basis.device, basis.data_ptr(), basis.dtype, basis.shape, basis.stride())
            if key not in subspaces:
                subspaces[key] = Subspace(label, basis, trusted=False)
            self._layers.append(Layer(label, subspaces[key], dim, choosers[basis.device]))

    def project_(self, tensors: Iterable[Tensor | None]) -> None:
        """Replace each vector g by g − M(Mᵀg), in place. A None is skipped."""
        given = _as_list("tensors", tensors, len(self._layers))
        if torch.compiler.is_compiling():
            for layer, tensor in zip(self._layers, given, strict=True):
                if tensor is not None:
                    check_untracked(layer.label, tensor)
            project_layers_(*without_gaps(given), self._handle)
        else:
            self._schedules.run(given, self._schedule_projection)

    def anchors(self, weights: Iterable[Tensor | None]) -> Anchors:
        """Remember W M for each weight, for `restore_`. A None is skipped."""
        if torch.compiler.is_compiling():  # anchors are an object, which no graph can return
            taken: Anchors = torch.compiler.disable(self.anchors)(weights)
            return taken
        given = _as_list("weights", weights, len(self._layers))
        schedule = Schedule()
        entries = tuple(
            None if weight is None else schedule.anchor(index, self._layers[index], weight)
            for index, weight in enumerate(given)
        )
        schedule.run(given)
        return Anchors(self, entries)

    def restore_(self, weights: Iterable[Tensor | None], anchors: Anchors) -> None:
        """Bring W M back to what it was when `anchors` were taken, in place. A None is skipped.

        Like an optimiser's step, this may be given parameters, and is not differentiated.
        """
        if not isinstance(anchors, Anchors):
            raise TypeError(f"anchors is a {type(anchors).__name__}; expected what anchors() gave")
        if anchors._owner is not self:
            raise ValueError("these anchors were taken by another Projector")
        given = _as_list("weights", weights, len(self._layers))
        if torch.compiler.is_compiling():
            with torch.no_grad():
                restore_layers_(*without_gaps(given), anchors._handle)
        else:
            anchors._schedules.run(given, partial(self._schedule_restore, anchors))

    def describe(self) -> str:
        """A line for each layer: the kernel that serves tensors like its last one, and why."""
        return "\n".join(layer.describe() for layer in self._layers)

    def _schedule_projection(self, tensors: Sequence[Tensor | None]) -> Schedule:
        schedule = Schedule()
        for index, tensor in enumerate(tensors):
            if tensor is not None:
                schedule.project(index, self._layers[index], tensor)
        return schedule

    def _schedule_restore(self, anchors: Anchors, weights: Sequence[Tensor | None]) -> Schedule:
        schedule = Schedule()
        for index, weight in enumerate(weights):
            layer, anchor = self._layers[index], anchors._entries[index]
            if weight is None:
                continue
            if anchor is None:
                raise ValueError(f"{layer.label}: no anchor was taken, as its weight was None")
            schedule.restore(index, layer, weight, anchor)
        return schedule


def _as_list(role: str, items: Iterable[T], length: int | None = None) -> list[T]:
    if isinstance(items, Tensor | str) or not isinstance(items, Iterable):
        raise TypeError(f"{role} is a {type(items).__name__}; expected a list, one for each layer")
    result = list(items)
    if length is not None and len(result) != length:
        raise ValueError(f"got {len(result)} {role} for {length} layers")
    return result
