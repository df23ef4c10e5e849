"""One call's work on layers whose input axis is cut among ranks.

Each rank has G_r and M_r, and needs C = Σ G_r M_r. The anchor kernel gives its own term. After the
all-reduce, the restore kernel with G_r M_r − C for an anchor leaves G_r − C M_rᵀ. A weight's anchor
stays a sum of such terms, each on its own rank, so taking it needs no message.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpm_fast._backends.interface import Mode
from gpm_fast._peers import Group, Peers
from gpm_fast._projection.layer import Layer, Route
from gpm_fast._projection.schedule import Anchor, Schedule, check_anchor
from gpm_fast._projection.shards import Split

Votes = Mapping[int, tuple[Split, bool]]
"""Yes-or-no questions that travel with the coefficients. One yes within a split decides."""


@dataclass
class _Term:
    groups: tuple[Group, ...]
    size: int
    own: Tensor | None = None  # None on a rank whose shard is empty
    unit: float = 1.0  # the kernel's
    anchor: Tensor | None = None
    total: Tensor | None = None  # so far

    def write_to(self, place: Tensor) -> None:
        if self.total is not None:
            place.copy_(self.total)
        elif self.own is None:
            place.zero_()
        else:
            own = self.own if self.anchor is None else self.own - self.anchor
            place.copy_(own.flatten()).mul_(self.unit)
        self.total = place


def anchor_part(schedule: Schedule, position: int, layer: Layer, weight: Tensor) -> Anchor:
    """`layer` is this rank's part of one."""
    if not layer.subspace.needs_kernel or not layer.check(weight):
        return schedule.anchor(position, layer, weight)
    route = layer.route(weight, Mode.RESTORE)
    values = schedule.measure(position, layer, weight, route)
    return Anchor(weight.shape, weight.dtype, route, values)


class Exchange:
    """Layers are this rank's parts. All is checked before `run` sends or writes anything."""

    def __init__(self) -> None:
        self.updating = Schedule()
        self._measuring = Schedule()
        self._terms: list[_Term] = []
        self._form: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}

    def project(self, position: int, layer: Layer, tensor: Tensor, split: Split) -> None:
        if not layer.subspace.needs_kernel:
            return self.updating.project(position, layer, tensor)
        has_work = self.updating.admit(position, layer, tensor, may_require_grad=False)
        route = layer.route(tensor, Mode.RESTORE) if has_work else None
        return self._add(position, layer, tensor, split, route, None)

    def restore(
        self, position: int, layer: Layer, weight: Tensor, split: Split, anchor: Anchor
    ) -> None:
        if not layer.subspace.needs_kernel:
            return self.updating.restore(position, layer, weight, anchor)
        self.updating.admit(position, layer, weight, may_require_grad=True)
        check_anchor(layer.label, weight, anchor)
        route = anchor.route and layer.route(weight, Mode.RESTORE, anchor.route.choice)
        return self._add(position, layer, weight, split, route, anchor.values)

    def run(self, tensors: Sequence[Tensor | None], votes: Votes) -> set[int]:
        """Returns the questions that got a yes."""
        questions: defaultdict[tuple[Group, ...], list[int]] = defaultdict(list)
        for key, (split, _) in votes.items():
            questions[split.groups].append(key)
        ballots = [
            _Term(groups, len(keys), torch.tensor([float(votes[key][1]) for key in keys]))
            for groups, keys in questions.items()
        ]
        self._measuring.run(tensors)
        self._sum([*self._terms, *ballots])
        for term in self._terms:
            if term.own is not None and term.total is not None:
                term.own.view(-1).sub_(term.total, alpha=1 / term.unit)
        self.updating.run(tensors)
        return {
            key
            for keys, ballot in zip(questions.values(), ballots, strict=True)
            if ballot.total is not None
            for key, count in zip(keys, ballot.total.tolist(), strict=True)
            if count
        }

    def _add(
        self,
        position: int,
        layer: Layer,
        tensor: Tensor,
        split: Split,
        route: Route | None,
        anchor: Tensor | None,
    ) -> None:
        dtype = torch.promote_types(self._form["dtype"], tensor.dtype)
        self._form = {"dtype": dtype, "device": tensor.device}
        others = list(tensor.shape)
        del others[layer.dim]
        term = _Term(split.groups, torch.Size(others).numel() * layer.subspace.rank, anchor=anchor)
        if route:
            term.own = self._measuring.measure(position, layer, tensor, route)
            term.unit = route.choice.backend.anchor_unit(route.problem)
            self.updating.add(position, layer, route, term.own)
        self._terms.append(term)

    def _sum(self, terms: Sequence[_Term]) -> None:
        for group in dict.fromkeys(group for term in terms for group in term.groups):
            members = [term for term in terms if group in term.groups]
            sizes = [term.size for term in members]
            flat = torch.empty(sum(sizes), **self._form)
            for term, place in zip(members, flat.split(sizes), strict=True):
                term.write_to(place)
            if len(flat):
                Peers(group).sum_(flat)
