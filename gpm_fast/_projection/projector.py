"""`Projector`: the `Engine`'s public face, which `torch.compile` sees as two operators."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any, Self, TypeVar
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from gpm_fast._backends.select import requested_backend
from gpm_fast._distributed.dtensor import as_shard, dtensor_types, is_dtensor
from gpm_fast._distributed.group import Group, Processes, check_group
from gpm_fast._projection.checks import check_basis_shape, check_untracked
from gpm_fast._projection.engine import Anchors, Engine, LayerSpec

# A first call keeps what it packs, which Inductor's own CUDA graphs do not allow.
_TAGS = (torch.Tag.cudagraph_unsafe,)

_handles = count()
_alive: WeakValueDictionary[int, "_HasHandle"] = WeakValueDictionary()
T = TypeVar("T")


class _HasHandle:
    """An object that compiled code knows by a number, since operators take no Python objects."""

    _handle: int

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        self._handle = next(_handles)
        _alive[self._handle] = self
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Leave the number out, so that a copy keeps the one that it is made with."""
        return {name: value for name, value in vars(self).items() if name != "_handle"}


@torch.library.custom_op("gpm_fast::project_layers_", mutates_args=["tensors"], tags=_TAGS)
def _project_layers_(tensors: list[Tensor], present: list[bool], projector: int) -> None:
    _find(projector).project_(_with_gaps(tensors, present))


@torch.library.custom_op("gpm_fast::restore_layers_", mutates_args=["weights"], tags=_TAGS)
def _restore_layers_(weights: list[Tensor], present: list[bool], anchors: int) -> None:
    found = _find(anchors)
    found.engine.restore(_with_gaps(weights, present), found)


def _without_gaps(tensors: Sequence[Tensor | None]) -> tuple[list[Tensor], list[bool]]:
    return [t for t in tensors if t is not None], [t is not None for t in tensors]


def _with_gaps(tensors: Sequence[Tensor], present: Sequence[bool]) -> list[Tensor | None]:
    rest = iter(tensors)
    return [next(rest) if is_present else None for is_present in present]


def _find(handle: int) -> Any:
    if (found := _alive.get(handle)) is None:
        raise RuntimeError("the Projector or the anchors that this compiled code uses are gone")
    return found


class _Anchors(Anchors, _HasHandle):
    """Give these back to the `Projector` that took them."""


class Projector(_HasHandle):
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
        specs = []
        for label, basis, dim in zip(labels, bases, dims, strict=True):
            check_basis_shape(label, basis)
            specs.append(LayerSpec(label, basis, dim, basis.device))
        self._engine = Engine(specs, backend)
        if process_group is not None:
            self._engine.synchronize(Processes(process_group))

    def project_(self, tensors: Iterable[Tensor | None]) -> None:
        """Replace each vector g by g − M(Mᵀg), in place. A None is skipped."""
        given = _as_list("tensors", tensors, len(self._engine.layers))
        if not torch.compiler.is_compiling():
            self._engine.project(self._local(given))
        elif any(is_dtensor(tensor) for tensor in given):
            torch.compiler.disable(self.project_)(given)
        else:
            for layer, tensor in zip(self._engine.layers, given, strict=True):
                if tensor is not None:
                    check_untracked(layer.label, tensor)
            _project_layers_(*_without_gaps(given), self._handle)

    def anchors(self, weights: Iterable[Tensor | None]) -> Anchors:
        """Remember W M for each weight, for `restore_`. A None is skipped."""
        if torch.compiler.is_compiling():  # Anchors are an object, which no graph can return.
            taken: Anchors = torch.compiler.disable(self.anchors)(weights)
            return taken
        given = _as_list("weights", weights, len(self._engine.layers))
        return _Anchors(self._engine, self._engine.anchor(self._local(given)))

    def restore_(self, weights: Iterable[Tensor | None], anchors: Anchors) -> None:
        """Bring W M back to what it was when `anchors` were taken, in place. A None is skipped.

        Like an optimiser's step, this may be given parameters, and is not differentiated.
        """
        if not isinstance(anchors, _Anchors):
            raise TypeError(f"anchors is a {type(anchors).__name__}; expected what anchors() gave")
        if anchors.engine is not self._engine:
            raise ValueError("these anchors were taken by another Projector")
        given = _as_list("weights", weights, len(self._engine.layers))
        if not torch.compiler.is_compiling():
            self._engine.restore(self._local(given), anchors)
        elif any(is_dtensor(weight) for weight in given):
            torch.compiler.disable(self.restore_)(given, anchors)
        else:
            with torch.no_grad():
                _restore_layers_(*_without_gaps(given), anchors._handle)

    def describe(self) -> str:
        """Return a line for each layer: the kernel that served its last tensor, and why."""
        return self._engine.describe()

    def _local(self, tensors: list[Any]) -> list[Any]:
        """Return the list with this process's shard in place of each DTensor."""
        if set(map(type, tensors)).isdisjoint(dtensor_types()):
            return tensors
        for at, (layer, tensor) in enumerate(zip(self._engine.layers, tensors, strict=True)):
            if is_dtensor(tensor):
                # The layer's own check explains a dim that is out of range.
                axes = [layer.dim % tensor.ndim] if -tensor.ndim <= layer.dim < tensor.ndim else []
                tensors[at] = as_shard(layer.label, tensor, axes)
        return tensors


def _as_list(role: str, items: Iterable[T], length: int | None = None) -> list[T]:
    if isinstance(items, Tensor | str) or not isinstance(items, Iterable):
        raise TypeError(f"{role} is a {type(items).__name__}; expected a list, one for each layer")
    result = list(items)
    if length is not None and len(result) != length:
        raise ValueError(f"got {len(result)} {role} for {length} layers")
    return result
