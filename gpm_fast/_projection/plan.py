"""The launches of one call. All is checked and packed before `run` writes anything.

A plan holds none of the call's tensors, only their positions, so later calls can reuse it.
"""

import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from gpm_fast._backends.interface import Backend, Job, Mode, UpdateJob, UpdateLaunch, packed_rows
from gpm_fast._backends.precision import is_capturing
from gpm_fast._backends.rule import Update, UpdateKind
from gpm_fast._backends.select import Choice
from gpm_fast._distributed.dtensor import Split
from gpm_fast._projection.checks import check_writable, extent
from gpm_fast._projection.layer import Layer, Route, choose_routes, pieces
from gpm_fast._projection.overlap import Span, check_disjoint
from gpm_fast._projection.rounding import slack_of
from gpm_fast._torch_compat import foreach_add_

Layers = Mapping[int, Layer]
"""The layers that a call brings tensors for, by the tensors' positions."""

_CACHED_PLANS = 8  # This many optimisers can take turns.
_FORM = attrgetter("shape", "dtype", "device", "requires_grad")
_SHAPE, _DTYPE, _DEVICE = map(attrgetter, ("shape", "dtype", "device"))
_POSITION, _NBYTES = map(attrgetter, ("position", "nbytes"))


@dataclass(eq=False)
class Anchor:
    """W M as it was when it was taken. At k = d it is the weight itself."""

    shape: torch.Size
    dtype: torch.dtype
    route: Route | None  # Only the same kernel on the same packed basis reproduces the values.
    values: Tensor
    split: Split | None = None
    is_term: bool = False  # The values of the split's processes add up to W M.

    @property
    def unit(self) -> float:
        """The factor that turns `values` into W M, since kernels may store it scaled."""
        return self.route.choice.backend.anchor_unit(self.route.problem) if self.route else 1.0

    def __getstate__(self) -> dict[str, object]:
        """Hand out the values as bytes, for the reason that a `PackedBasis` does."""
        return vars(self) | {"values": pickle.dumps(self.values)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, values=pickle.loads(state["values"]))


class Plan:
    """Projections, anchors and restores; or, if it has a `kind`, fused steps."""

    def __init__(self, kind: UpdateKind | None = None) -> None:
        self.spans: list[Span] = []
        self.fused: dict[int, Route | str] = {}  # For each layer: its fused step, or why none.
        self._kind = kind
        self._written: list[int] = []
        self._routes: list[tuple[Layer, Route]] = []
        self._jobs: defaultdict[tuple[Backend, torch.device], dict[int, Any]] = defaultdict(dict)
        self._other_steps: dict[int, Callable[[Tensor], object]] = {}
        self._operands: list[Tensor] = []  # Launches hold the addresses of these.
        self._addresses: list[int] = []
        self._launches: list[tuple[Callable[[Any], None], torch.device, list[int]]] = []
        self._disjoint: list[int] | None = None  # Tensors at these addresses do not overlap.

    def project(self, layers: Layers, tensors: Sequence[Any]) -> "Plan":
        work = {}
        for at, layer in self.admit(layers, tensors, may_require_grad=False).items():
            if layer.basis.needs_kernel:
                work[at] = (layer, tensors[at], layer.projecting_mode)
            else:
                self._other_steps[at] = _clear
        for at, route in choose_routes(work).items():
            self.add(at, layers[at], route, None)
        return self

    def anchor(
        self, layers: Layers, weights: Sequence[Any], choices: Mapping[int, Choice] | None = None
    ) -> dict[int, Anchor]:
        """Return anchors whose values `run` will fill in, by the backends in `choices` if given."""
        filled = {at: x for at, x in layers.items() if x.check(weights[at]) and x.basis.rank}
        work = {
            at: (x, weights[at], Mode.RESTORE) for at, x in filled.items() if x.basis.needs_kernel
        }
        if choices is None:
            routes = choose_routes(work)
        else:
            routes = {
                at: x.route(weight, mode, choices[at]) for at, (x, weight, mode) in work.items()
            }
        anchors = {}
        for at, layer in layers.items():
            weight = weights[at]
            if route := routes.get(at):
                values = self.measure(at, layer, weight, route)
            else:
                values = (
                    weight.detach().clone() if at in filled else layer.zero_coefficients(weight)
                )
            anchors[at] = Anchor(weight.shape, weight.dtype, route, values)
        return anchors

    def restore(
        self, layers: Layers, weights: Sequence[Any], anchors: Mapping[int, Anchor]
    ) -> "Plan":
        busy = self.admit(layers, weights, may_require_grad=True)
        for at, layer in layers.items():
            check_anchor(layer.label, weights[at], anchor := anchors[at])
            if anchor.route:
                # Never in the complement: all that was learned would be rounded again at each step.
                route = layer.route(weights[at], Mode.RESTORE, anchor.route.choice)
                self.add(at, layer, route, anchor.values)
            elif at in busy:
                self._other_steps[at] = partial(Tensor.copy_, other=anchor.values)
        return self

    def update(
        self, at: int, layer: Layer, route: Route, update: Update, anchor: Anchor, group: int
    ) -> None:
        """Add a layer's fused step. `run` takes the update's operands one list after another."""
        assert self._kind
        check_anchor(layer.label, weight := update.weights[at], anchor)
        for number, tensors in enumerate((update.weights, update.gradients, *update.state)):
            check_writable(layer.label, tensors[at], may_require_grad=True)
            self.keep_clear_of(number * len(tensors) + at, layer.label, tensors[at])
        backend, seed, slack = route.choice.backend, None, 0.0
        packed = layer.basis.packed(layer.label, backend, route.problem)
        values = (
            anchor.values if layer.basis.rank else anchor.values.new_zeros(len(anchor.values), 1)
        )
        if self._kind.rounds_stochastically(weight.dtype):
            seed, slack = layer.seed, float(slack_of(values, weight.dtype))
            # Rare restores add less noise of their own, and must leave room for several steps'.
            slack *= 1 if self._kind.rule.always_restores else 2 / 3
        job = Job(route.problem, packed, values)
        self._jobs[backend, weight.device][at] = UpdateJob(job, group, seed, slack)
        self._operands += [packed, values]
        self._written.append(at)

    def measure(self, at: int, layer: Layer, tensor: Tensor, restoring: Route) -> Tensor:
        """Return where `run` will put the tensor's coefficients, as anchors for that route."""
        shape = (tensor.numel() // layer.basis.width, layer.basis.rank)
        values = tensor.new_empty(shape, dtype=restoring.choice.backend.sum_dtype(tensor.dtype))
        self.add(at, layer, layer.route(tensor, Mode.ANCHOR, restoring.choice), values)
        return values

    def admit(self, layers: Layers, tensors: Sequence[Any], *, may_require_grad: bool) -> Layers:
        """Check tensors that are to be written, and return the layers that have work to do."""
        busy = {}
        for at, layer in layers.items():
            nbytes = layer.check(tensors[at])
            check_writable(layer.label, tensors[at], may_require_grad=may_require_grad)
            if nbytes:
                self.spans.append(Span(at, nbytes, layer.label))
                if layer.basis.rank:
                    busy[at] = layer
        self._written += busy
        return busy

    def keep_clear_of(self, at: int, label: str, tensor: Tensor) -> None:
        """Refuse the call if another of its tensors overlaps this one."""
        if nbytes := extent(tensor):
            self.spans.append(Span(at, nbytes, label))

    def add(self, at: int, layer: Layer, route: Route, anchors: Tensor | None) -> None:
        backend = route.choice.backend
        job = Job(route.problem, layer.basis.packed(layer.label, backend, route.problem), anchors)
        self._routes.append((layer, route))
        if route.through_copies:
            self._other_steps[at] = partial(_run_through_copies, backend, job, layer.dim)
        else:
            self._jobs[backend, job.packed.device][at] = job
            self._operands += [job.packed] if anchors is None else [job.packed, anchors]

    def run(self, tensors: Sequence[Any], update: Update | None = None) -> None:
        """Launch on tensors that differ from the planned ones only in addresses and values."""
        given = list(map(tensors.__getitem__, map(_POSITION, self.spans)))
        if (places := list(map(Tensor.data_ptr, given))) != self._disjoint:
            ranges = sorted(zip(places, map(_NBYTES, self.spans), strict=True))
            if any(start + nbytes > later for (start, nbytes), (later, _) in pairwise(ranges)):
                check_disjoint(self.spans, tensors)  # They may only be interleaved.
            self._disjoint = places
        if (addresses := list(map(Tensor.data_ptr, self._operands))) != self._addresses:
            self._launches = [
                (self._prepare(backend, [*jobs.values()]), device, [*jobs])
                for (backend, device), jobs in self._jobs.items()
            ]
            self._addresses = addresses
        while self._routes:
            layer, route = self._routes.pop()
            layer.last_route = route
        # Kernels write behind torch's back.
        torch.autograd.graph.increment_version(list(map(tensors.__getitem__, self._written)))
        with torch.no_grad():
            for launch, device, positions in self._launches:
                if update is None:
                    launch(list(map(tensors.__getitem__, positions)))
                else:
                    _launch_update(launch, update, positions, device)
            for at, step in self._other_steps.items():
                step(tensors[at])

    def _prepare(self, backend: Backend, jobs: Sequence[Any]) -> Callable[[Any], None]:
        return backend.prepare_update(jobs, self._kind) if self._kind else backend.prepare(jobs)


class PlanCache:
    """Training repeats its calls, so one that looks like a recent one skips the checks."""

    def __init__(self) -> None:
        self._recent: deque[tuple[object, Plan]] = deque(maxlen=_CACHED_PLANS)
        self._last: tuple[object, Plan] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """Start a copy empty, since launches cannot be copied."""
        return PlanCache, ()

    def find_for_parameters(
        self, tensors: Sequence[Tensor | None], make: Callable[[], Plan], key: object = None
    ) -> Plan:
        """Do as `find`, but sooner where parameters or gradients lie just as in the last call."""
        given = [tensor for tensor in tensors if tensor is not None]
        reads = (Tensor.data_ptr, _SHAPE, _DTYPE, Tensor.stride)
        try:
            places = (
                key,
                torch.are_deterministic_algorithms_enabled(),
                list(map(type, tensors)),
                [list(map(read, given)) for read in reads],
            )
        except RuntimeError:  # A sparse tensor has no address, which the checks will explain.
            return make()
        if is_capturing():
            return make()
        if not self._last or self._last[0] != places:
            self._last = places, self.find(tensors, make, key)
        return self._last[1]

    def find(
        self, tensors: Sequence[Tensor | None], make: Callable[[], Plan], key: object = None
    ) -> Plan:
        """Return the plan for tensors like these, and for an equal `key`."""
        # A CUDA graph outlives any plan here, so it gets tables of its own.
        signature = None if is_capturing() else _signature(tensors, key)
        for known, plan in tuple(self._recent):
            if known == signature:
                return plan
        plan = make()
        if signature:
            self._recent.appendleft((signature, plan))
        return plan


def _signature(tensors: Sequence[Any], key: object) -> object:
    """Return all that a plan's checks and choices read, or None if they must explain a fault."""
    given = [tensor for tensor in tensors if tensor is not None]
    reads = (_FORM, Tensor.stride, Tensor.is_inference, Tensor.is_neg, Tensor.storage_offset)
    try:
        return (
            key,
            (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
            torch.are_deterministic_algorithms_enabled(),
            list(map(type, tensors)),
            [list(map(read, given)) for read in reads],
            list(map(UntypedStorage.nbytes, map(Tensor.untyped_storage, given))),
            [address and 1 + address % 16 for address in map(Tensor.data_ptr, given)],
        )
    except (AttributeError, TypeError, RuntimeError):
        return None


def check_anchor(label: str, weight: Tensor, anchor: Anchor) -> None:
    if weight.shape != anchor.shape or weight.dtype != anchor.dtype:
        raise ValueError(
            f"{label}: weight has shape {tuple(weight.shape)} and dtype {weight.dtype} "
            f"but its anchor was taken from {tuple(anchor.shape)} and {anchor.dtype}; "
            "take the anchors again"
        )


def _launch_update(
    launch: UpdateLaunch, update: Update, positions: Sequence[int], device: torch.device
) -> None:
    """Count the step, as torch's fused optimisers do, and launch it on these layers."""
    weights, gradients, steps, *state = (
        list(map(tensors.__getitem__, positions))
        for tensors in (update.weights, update.gradients, update.steps, *update.state)
    )
    scaler = (update.grad_scale, update.found_inf)
    scale, found_inf = (t if t is None else t.to(device, non_blocking=True) for t in scaler)
    counts = list({id(count): count for count in steps}.values())  # A weight's parts share one.
    _add_to_each(counts, torch.ones((), device="cpu"))
    settings = (update.groups, scale, found_inf, update.restores, update.wait)
    try:
        launch(Update(weights, gradients, state, steps, *settings))
    except Exception:  # Nothing has been written, and the step may be taken again.
        _add_to_each(counts, -torch.ones((), device="cpu"))
        raise
    if found_inf is not None:
        _add_to_each(counts, -found_inf)


def _add_to_each(tensors: list[Tensor], number: Tensor) -> None:
    """Add a number to many small tensors, with one launch on each GPU."""
    for device in (devices := set(map(_DEVICE, tensors))):
        own = [t for t in tensors if t.device == device] if len(devices) > 1 else tensors
        foreach_add_(own, [number.to(device, non_blocking=True).view(())] * len(own))


def _clear(tensor: Tensor) -> None:
    tensor.sub_(tensor)  # Unlike zero_, this leaves a NaN or an inf for a loss scaler to see.


def _run_through_copies(backend: Backend, job: Job, dim: int, tensor: Tensor) -> None:
    (layout, dtype, _, _, mode), first = job.problem, 0
    for piece in pieces(tensor.detach().movedim(dim, -1)):
        copy = piece.new_empty(piece.shape).copy_(piece)
        rows = packed_rows(copy.numel() // layout.width, layout.width)
        problem = job.problem._replace(layout=rows, aligned=rows.is_aligned(copy.data_ptr(), dtype))
        anchors = None if job.anchors is None else job.anchors[first : first + rows.count]
        backend.prepare([Job(problem, job.packed, anchors)])([copy])
        if mode is not Mode.ANCHOR:
            piece.copy_(copy)
        first += rows.count
