"""The model's projected weights as the `Engine` takes them, and their anchors."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cached_property
from operator import attrgetter
from typing import Any, NamedTuple

from torch import Tensor

from gpm_fast._backends.select import requested_backend
from gpm_fast._distributed.dtensor import is_dtensor, local_part
from gpm_fast._distributed.group import Processes
from gpm_fast._model.sites import Site, stacked
from gpm_fast._model.weights import local_anchor, matrix_of, split_of, values_of, write_back
from gpm_fast._projection.engine import Anchors, Engine, LayerSpec
from gpm_fast._projection.layer import Layer
from gpm_fast._projection.plan import Anchor
from gpm_fast._projection.rounding import seed_of
from gpm_fast._training.batched import BatchedWeight, Rows, Stack
from gpm_fast._training.gradient_stats import GradientStats

Selection = Container[int] | None
"""The ids of the parameters that an update may move, or None for all."""

Tensors = Sequence[Tensor | None]
"""For each position a tensor of its weight's shape, or None to leave it out."""

_GRADIENT = attrgetter("grad")


class WholeStep(NamedTuple):
    """How an attached optimiser's step serves a weight."""

    kernel: str | None  # It names the dtype too, and is None for three separate steps.
    reason: str
    optimizer: str = "AdamW"


class ProjectedWeights:
    """Serves the weights whose basis is not empty. The engine is made when it is first needed.

    Its positions are the engine's sites, and after them the weights that are batched.
    """

    def __init__(
        self, bases: Mapping[Site, Tensor], new_rows: Sequence[Rows], backend: str | None
    ) -> None:
        self.sites: list[Site] = []
        batched: list[BatchedWeight] = list(new_rows)
        for members in stacked(bases):
            filled = [site for site in members if bases[site].shape[1]]
            if (
                filled
                and members[1:]
                and not requested_backend(backend)
                and not split_of(filled[0])
            ):
                batched.append(Stack(members, [bases[site] for site in members]))
            else:
                self.sites += filled
        self._batched = dict(enumerate(batched, len(self.sites)))
        entries: list[Site | BatchedWeight] = [*self.sites, *batched]
        self.weights: list[Tensor] = [entry.weight for entry in entries]
        self.labels = [entry.label for entry in entries]
        self.modules = [entry.modules for entry in entries]
        self.members = [*([site] for site in self.sites), *(own.sites for own in batched)]
        self._specs = [_spec(site, bases[site]) for site in self.sites]
        self._backend = backend
        self._ids = list(map(id, self.weights))
        self._devices = [weight.device for weight in self.weights]
        self._splits = {at: spec.split for at, spec in enumerate(self._specs) if spec.split}
        self._regions = [at for at, site in enumerate(self.sites) if not site.region.is_whole]
        self.is_plain = not self._regions and not any(map(is_dtensor, self.weights))
        self._partly_free = {id(site.weight) for site, basis in bases.items() if not basis.shape[1]}
        self._is_synchronized = False
        self._whole_steps: dict[int, WholeStep] = {}

    @cached_property
    def engine(self) -> Engine:
        return Engine(self._specs, self._backend, has_parameters=True)

    @cached_property
    def anchors(self) -> Anchors:
        return Anchors(self.engine, {})

    def synchronize(self, processes: Processes) -> None:
        if not self._is_synchronized and processes.are_several:
            self.engine.synchronize(processes)
            self._is_synchronized = True

    def has_moved(self) -> bool:
        return [weight.device for weight in self.weights] != self._devices

    def reshaped(self) -> set[int]:
        """Return the sites whose weight no longer has its anchor's shape and dtype."""
        anchors = self.anchors.entries
        matrices = self.matrices(self.only(anchors))
        now = {at: values_of(matrices[at]) for at in anchors}
        return {
            at
            for at, m in now.items()
            if (m.shape, m.dtype) != (anchors[at].shape, anchors[at].dtype)
        }

    def trainable(self, selection: Selection) -> list[Tensor | None]:
        weights = [w if w.requires_grad or w.grad is not None else None for w in self.weights]
        return self._selected(weights, selection)

    def positions(self, selection: Container[int]) -> list[int]:
        return [at for at, key in enumerate(self._ids) if key in selection]

    def only(self, positions: Container[int]) -> list[Tensor | None]:
        return [weight if at in positions else None for at, weight in enumerate(self.weights)]

    def like_weights(self, copies: Mapping[int, Tensor]) -> list[Tensor | None]:
        """Return the tensors that a mapping from parameters' ids has for the sites."""
        return list(map(copies.get, self._ids))

    def project(self, selection: Selection, changes: Tensor | None, stats: GradientStats) -> None:
        """Project the gradients, and sum the split weights' `changes` in the same message.

        A split weight's anchor is a sum over processes, so all must renew it if one does.
        """
        gradients = self._selected(list(map(_GRADIENT, self.weights)), selection)
        matrices = self.matrices(gradients)
        shared = [] if changes is None else [(s, changes[at]) for at, s in self._splits.items()]
        with stats.measuring(self.labels, matrices):
            if self.sites:
                self.engine.project(matrices[: len(self.sites)], shared)
            for at, batched in self._batched.items():
                if matrices[at] is not None:
                    batched.project(matrices[at])
        self._write_back(matrices, gradients)

    def project_only(self, selection: Selection) -> None:
        """Project some gradients that need no message."""
        self.project(selection, None, GradientStats())

    def obstacle_to_fusing(self, at: int) -> str:
        """Return why no optimiser's kernel can serve a weight, or nothing."""
        if at in self._batched:
            return "it is served by batched products"
        if at in self._splits:
            return "the weight is cut along its inputs"
        return "part of the weight has no basis" if self._ids[at] in self._partly_free else ""

    def is_viewed(self, at: int, tensors: Iterable[Any]) -> bool:
        """Return whether a site's matrices are views of these tensors, and no copies."""
        flattens = self.sites[at].region.flattens
        return not flattens or all(local_part(tensor).is_contiguous() for tensor in tensors)

    def whole_step(self, at: int) -> WholeStep | None:
        return self._whole_steps.get(at)

    def set_whole_step(self, at: int, whole_step: WholeStep) -> None:
        self._whole_steps[at] = whole_step

    def forget_whole_steps(self, selection: Container[int]) -> None:
        """Drop what `describe` says of an earlier optimiser, as another takes these weights."""
        for at in self.positions(selection):
            self._whole_steps.pop(at, None)
        self.anchors = Anchors(self.engine, self.anchors.entries)

    def take_anchors(self, positions: Container[int]) -> dict[int, Anchor]:
        anchors = self.engine.anchor(self._for_engine(positions))
        for at, batched in self._batched.items():
            if at in positions:
                weight = local_part(batched.weight)
                anchors[at] = Anchor(weight.shape, weight.dtype, None, batched.anchor(weight))
        return anchors

    def fill_anchor(self, at: int, anchor: Anchor, wholes: Sequence[Tensor]) -> None:
        """Overwrite an anchor's values, given the whole W M of each of the position's members."""
        own = list(map(local_anchor, self.members[at], wholes))
        if anchor.values is not None and anchor.values.numel():
            stack = self._batched.get(at)
            anchor.values.copy_(stack.joined(own) if isinstance(stack, Stack) else own[0])
            anchor.values.div_(anchor.unit)

    def set_anchors(self, anchors: Mapping[int, Anchor]) -> None:
        if anchors:
            self.anchors = Anchors(self.engine, {**self.anchors.entries, **anchors})

    def drifts(self, anchors: Mapping[int, Anchor]) -> dict[int, float]:
        """Return how far these new anchors lie from the ones in force."""
        old: Mapping[int, Any] = self.anchors.entries
        new = {at: anchor for at, anchor in anchors.items() if at not in self._batched}
        drifts = {at: self._batched[at].drift(old[at].values) for at in anchors.keys() - new}
        return self.engine.drifts(self._for_engine(new), old, new) | drifts

    def restore(
        self, tensors: Tensors, anchors: Anchors | None = None, *, nearest: bool = False
    ) -> None:
        """Restore in place. Half precision is rounded stochastically, unless `nearest` is set."""
        anchors = anchors or self.anchors
        if len(anchors.entries) < len(tensors):
            self._check_anchored(tensors, anchors)
        matrices = self.matrices(tensors)
        own = matrices[: len(self.sites)]
        if halves := () if nearest else {at for at in anchors.halves if own[at] is not None}:
            rounded = [m if at in halves else None for at, m in enumerate(own)]
            self.engine.restore_stochastically(rounded, anchors)
            own = [None if at in halves else m for at, m in enumerate(own)]
        if any(matrix is not None for matrix in own):
            self.engine.restore(own, anchors)
        for at, batched in self._batched.items():
            if matrices[at] is not None and (values := anchors.entries[at].values) is not None:
                batched.restore(matrices[at], values, nearest=nearest)
        self._write_back(matrices, tensors)

    def align(self, copies: Mapping[int, Tensor]) -> None:
        """Give second copies of the weights the W M that the weights have now."""
        tensors = self.like_weights(copies)
        present = {at for at, tensor in enumerate(tensors) if tensor is not None}
        self.restore(tensors, Anchors(self.engine, self.take_anchors(present)))

    def describe(self) -> str:
        """Return a line for each position, after a verdict if an attached optimiser trains any."""
        layers: list[Layer | BatchedWeight] = [*self.engine.layers, *self._batched.values()]
        lines = [_line(layer, self._whole_steps.get(at)) for at, layer in enumerate(layers)]
        trained = [own for at, own in self._whole_steps.items() if self.weights[at].requires_grad]
        if trained:
            fused, count = sum(own.kernel is not None for own in trained), len(trained)
            share = "all" if fused == count else f"{fused} of the" if fused else "none of the"
            lines.insert(0, f"The whole step is fused for {share} {count} protected weights.")
        return "\n".join(lines)

    def _for_engine(self, positions: Container[int]) -> list[Any]:
        return self.matrices(self.only(positions))[: len(self.sites)]

    def _check_anchored(self, tensors: Tensors, anchors: Anchors) -> None:
        for at, tensor in enumerate(tensors):
            if tensor is not None and at not in anchors.entries:
                raise RuntimeError(
                    f"{self.labels[at]} has no anchor to be restored to; call "
                    "project_gradients() or reanchor() before the weights are updated"
                )

    def _selected(self, tensors: list[Tensor | None], selection: Selection) -> list[Tensor | None]:
        if selection is None or all(map(selection.__contains__, self._ids)):
            return tensors
        return [t if key in selection else None for t, key in zip(tensors, self._ids, strict=True)]

    def matrices(self, tensors: Tensors) -> list[Any]:
        matrices: list[Any] = list(tensors)
        for at in self._regions:
            if matrices[at] is not None:
                matrices[at] = matrix_of(self.sites[at], matrices[at])
        return matrices

    def _write_back(self, matrices: Sequence[Any], tensors: Tensors) -> None:
        for at in self._regions:
            if (tensor := tensors[at]) is not None:
                write_back(self.sites[at], matrices[at], tensor)


def _spec(site: Site, basis: Tensor) -> LayerSpec:
    place = (site.region.dim, site.weight.device, split_of(site))
    return LayerSpec(site.label, basis, *place, seed_of(site.label, site.weight))


def _line(layer: Layer | BatchedWeight, whole_step: WholeStep | None) -> str:
    if whole_step is None:
        return layer.describe()
    kernel, reason, optimizer = whole_step
    if kernel and isinstance(layer, Layer):
        return f"{layer.heading} {kernel}, fused with {optimizer}; {reason}"
    return f"{layer.describe()}; not fused, so {optimizer} takes three steps: {reason}"
