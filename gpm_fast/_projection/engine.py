"""`Engine`: the packed bases, chosen backends and launch plans of many layers."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.precision import is_capturing
from gpm_fast._backends.rule import Update, UpdateKind
from gpm_fast._backends.select import Choice, Chooser
from gpm_fast._distributed.dtensor import Shard, Split, Term, are_alike
from gpm_fast._distributed.group import Processes, check_alike, describe_basis
from gpm_fast._projection.layer import Layer, Route, choose_fused_routes
from gpm_fast._projection.packed_basis import PackedBasis
from gpm_fast._projection.plan import Anchor, Layers, Plan, PlanCache
from gpm_fast._projection.sharded import TwoPassCall

# The wait for a trial that found no memory doubles. It counts calls, so that replicas keep step.
_FIRST_WAIT, _LONGEST_WAIT = 8, 1024


class LayerSpec(NamedTuple):
    label: str
    basis: Tensor
    dim: int
    device: torch.device  # The layer's tensors are here; its basis may be anywhere.
    split: Split | None = None
    seed: int = 0


class Anchors:
    """Some layers' anchors, and the plans that hold their addresses."""

    def __init__(self, engine: "Engine", entries: Mapping[int, Anchor]) -> None:
        self.engine = engine
        self.entries = entries
        self.plans = PlanCache()
        self.update_plans = PlanCache()
        layers = enumerate(engine.layers)
        restored = (at for at, layer in layers if at in entries and layer.basis.needs_kernel)
        self.halves = [at for at in restored if entries[at].dtype.itemsize == 2]
        # The backends of these are provisional. Each has the engine's count of retries so far.
        self.provisional = {at: engine.retries for at in entries if _is_provisional(entries[at])}


class Engine:
    """Projects and restores many layers. A call brings a tensor, a `Shard` or None for each."""

    def __init__(
        self, specs: Sequence[LayerSpec], backend: str | None, *, has_parameters: bool = False
    ) -> None:
        self._find = PlanCache.find_for_parameters if has_parameters else PlanCache.find
        self.layers: list[Layer] = []
        self._choosers: dict[torch.device, Chooser] = {}
        self._bases: dict[str, PackedBasis] = {}  # A shared one stands under its first layer.
        self._plans = PlanCache()
        self._calls, self._next_attempt = 0, _FIRST_WAIT
        self.retries = 0  # These are of trials that found no memory. Each makes new plans.
        known: dict[Hashable, PackedBasis] = {}
        for label, basis, dim, device, split, seed in specs:
            if device not in self._choosers:
                self._choosers[device] = Chooser(backend, device)
            is_apart = bool(split) and 2 * basis.shape[1] > len(basis)  # It has no complement.
            key = (device, is_apart, basis.data_ptr(), basis.dtype, basis.shape, basis.stride())
            if key not in known:
                known[key] = PackedBasis(label, basis, device, may_complement=not split)
                self._bases[label] = known[key]
            self.layers.append(Layer(label, known[key], dim, self._choosers[device], seed))

    def project(self, tensors: Sequence[Any], extra: Sequence[Term] = ()) -> None:
        """Project in place. The `extra` terms are summed in the split layers' all-reduce."""
        self._count_call()
        if extra or Shard in map(type, tensors):
            call = TwoPassCall(self.layers, tensors, are_weights=False)
            call.run(self._projection(call.rest), None, extra)
        else:
            self._projection(tensors).run(tensors)

    def anchor(
        self, weights: Sequence[Any], choices: Mapping[int, Choice] | None = None
    ) -> dict[int, Anchor]:
        call, plan = TwoPassCall(self.layers, weights, are_weights=True), Plan()
        layers = {at: x.part(call.splits.get(at)) for at, x in self._present(weights).items()}
        anchors = plan.anchor(layers, call.tensors, choices)
        plan.run(call.tensors)
        for at, split in call.splits.items():
            anchors[at].split, anchors[at].is_term = split, layers[at].basis.needs_kernel
        return anchors

    def restore(
        self, weights: Sequence[Any], anchors: Anchors, *, stochastic: bool = False
    ) -> None:
        """Restore in place. With `stochastic`, half-precision weights are rounded without bias."""
        rounded = {at for at in anchors.halves if weights[at] is not None} if stochastic else ()
        if rounded or Shard in map(type, weights):
            call = TwoPassCall(self.layers, weights, are_weights=True, rounded=rounded)
            for at in sorted({*call.splits, *rounded}):
                self._check_anchored(anchors, at, call.splits.get(at))
            call.run(self._restoration(call.rest, anchors), anchors.entries)
        else:
            self._restoration(weights, anchors).run(weights)
        if anchors.provisional:
            self._retry_anchors(anchors, weights)

    def plan_update(
        self, kind: UpdateKind, update: Update, groups: Sequence[int], anchors: Anchors
    ) -> tuple[Plan, Callable[[], None]]:
        """Return the plan of a fused step, which says what it serves, and a call that runs it.

        `groups` has each layer's place in the update's. Unless the rule puts its restores off, the
        weights must just have been restored.
        """

        def make() -> Plan:
            plan = Plan(kind)
            plan.fused = choose_fused_routes(
                self._present(update.weights), kind, update, autotune=True
            )
            routes = {at: route for at, route in plan.fused.items() if isinstance(route, Route)}
            self._move_anchors(anchors, update.weights, routes, kind.rule.always_restores)
            for at, route in routes.items():
                plan.update(at, self.layers[at], route, update, anchors.entries[at], groups[at])
            return plan

        operands = list(chain(update.weights, update.gradients, *update.state))
        self._count_call()
        plan = self._find(anchors.update_plans, operands, make, (kind, groups, self.retries))
        return plan, partial(plan.run, operands, update)

    def forecast_update(self, kind: UpdateKind, update: Update) -> dict[int, Route | str]:
        """Return what the plan would say it serves, as far as that is known without a trial."""
        return choose_fused_routes(self._present(update.weights), kind, update, autotune=False)

    def synchronize(self, processes: Processes) -> None:
        """Make replicas equal bit for bit: the same kernels, on the same packed numbers.

        All processes call it before the first call. Threads and processors change the last bits
        of a factorisation, so one process does each.
        """
        if not processes.are_several:
            return
        bases = self._bases.items()
        check_alike(
            processes, processes.each(lambda: {n: describe_basis(b.basis) for n, b in bases})
        )
        if choosers := list(self._choosers.values()):
            # Under offload there are two devices, and only the host's knows its instructions.
            offers = processes.each(self._choosers.get(torch.device("cpu"), choosers[0]).offer)
            processes.each(lambda: [chooser.accept(offers) for chooser in choosers])  # type: ignore[func-returns-value]
        work = sorted((b for b in self._bases.values() if b.needs_kernel), key=lambda b: -b.width)
        for first in range(0, len(work), processes.size):
            batch, columns = work[first : first + processes.size], list[Tensor]()
            processes.each(partial(_factorise, batch, processes.index, columns))
            for owner, basis in enumerate(batch):
                processes.broadcast_(owner, columns[owner])
                basis.adopt(columns[owner])

    def describe(self) -> str:
        return "\n".join(layer.describe() for layer in self.layers)

    def kept_tensors(self) -> Iterator[Tensor]:
        return (tensor for layer in self.layers for tensor in layer.kept_tensors())

    def _move_anchors(
        self, anchors: Anchors, weights: Sequence[Any], routes: Mapping[int, Route], restored: bool
    ) -> None:
        """Take anchors again on the backends of these routes, where another backend took them."""
        choices = {
            at: route.choice
            for at, route in routes.items()
            if (old := anchors.entries[at].route)
            and old.choice.backend.name != route.choice.backend.name
        }
        for at, choice in choices.items():
            self.layers[at].basis.keep_only(choice.backend)
        moving = [weight if at in choices else None for at, weight in enumerate(weights)]
        self._replace_anchors(anchors, self.anchor(moving, choices), restored)

    def _retry_anchors(self, anchors: Anchors, weights: Sequence[Any]) -> None:
        """Take restored weights' anchors again, if the trial that they waited for is due."""
        if is_capturing():  # The graph holds their addresses for good.
            anchors.provisional.clear()
        due = {at for at, retries in anchors.provisional.items() if retries < self.retries}
        if due:
            moving = [weight if at in due else None for at, weight in enumerate(weights)]
            self._replace_anchors(anchors, self.anchor(moving), restored=True)

    def _replace_anchors(
        self, anchors: Anchors, entries: Mapping[int, Anchor], restored: bool
    ) -> None:
        for at, new in entries.items():
            anchor = anchors.entries[at]
            # A half weight is restored only to within its rounding, and of terms only their sum.
            if new.dtype.itemsize == 2 or anchor.is_term or not restored:
                new.values.copy_(anchor.values * (anchor.unit / new.unit))
            anchor.route, anchor.values, anchors.plans = new.route, new.values, PlanCache()
            anchors.provisional.pop(at, None)
            anchors.provisional |= {at: self.retries} if _is_provisional(new) else {}

    def _count_call(self) -> None:
        """Count a projection or a fused step. Replicas make the same ones, so retry together."""
        self._calls += not is_capturing()
        if self._calls == self._next_attempt:
            self._next_attempt += min(self._calls, _LONGEST_WAIT)
            self.retries += sum(chooser.start_attempt() for chooser in self._choosers.values())

    def _present(self, tensors: Sequence[Any]) -> Layers:
        return {at: self.layers[at] for at, tensor in enumerate(tensors) if tensor is not None}

    def _projection(self, tensors: Sequence[Any]) -> Plan:
        def make() -> Plan:
            return Plan().project(self._present(tensors), tensors)

        return self._find(self._plans, tensors, make, self.retries)

    def _restoration(self, weights: Sequence[Any], anchors: Anchors) -> Plan:
        def make() -> Plan:
            for at in (layers := self._present(weights)):
                self._check_anchored(anchors, at, None)
            return Plan().restore(layers, weights, anchors.entries)

        return self._find(anchors.plans, weights, make)

    def _check_anchored(self, anchors: Anchors, at: int, split: Split | None) -> None:
        label = self.layers[at].label
        if at not in anchors.entries:
            raise ValueError(f"{label}: no anchor was taken, as its weight was None")
        if not are_alike(split, anchors.entries[at].split):
            raise ValueError(f"{label}: weight is sharded anew; take the anchors again")


def _is_provisional(anchor: Anchor) -> bool:
    return anchor.route is not None and anchor.route.choice.is_provisional


def _factorise(batch: Sequence[PackedBasis], own: int, columns: list[Tensor]) -> None:
    columns += [basis.factorise(empty=owner != own) for owner, basis in enumerate(batch)]
