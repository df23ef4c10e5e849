"""Calls in two passes, which first sum the coefficients and then subtract them.

A half-precision weight's restore is rounded stochastically, in fp32 slices. Rounding to nearest
would leave the correction to the smallest entries, and so take back much of what they learn.

Of sharded layers, only those whose input axis is split need a message. There each process has G_r
and M_r, and needs C = Σ G_r M_r. The anchor kernel gives its own term. After the all-reduce, the
restore kernel with G_r M_r − C for an anchor leaves G_r − C M_rᵀ. A weight's anchor stays a sum of
such terms, each on its own process, so taking it needs no message.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import Mode
from gpm_fast._distributed.dtensor import Shard, Split, Term, is_partial, sum_terms_
from gpm_fast._projection.checks import check_untracked
from gpm_fast._projection.layer import Layer, choose_routes
from gpm_fast._projection.overlap import check_disjoint
from gpm_fast._projection.plan import Anchor, Plan, check_anchor
from gpm_fast._projection.rounding import slack_of, subtract_rounded


class TwoPassCall:
    """Serves the layers that are split or `rounded`, and leaves the others in `rest`.

    All is checked before `run` sends anything.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        given: Sequence[Any],
        *,
        are_weights: bool,
        rounded: Collection[int] = (),
    ) -> None:
        self._rounded = rounded
        self.tensors: list[Any] = list(given)
        self.splits: dict[int, Split] = {}
        self._dtensors: list[Tensor] = []
        for at, (layer, item) in enumerate(zip(layers, given, strict=True)):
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
        self._layers = {
            at: layers[at].part(self.splits.get(at)) for at in sorted({*self.splits, *rounded})
        }
        self.rest = [None if at in self._layers else t for at, t in enumerate(self.tensors)]

    @torch.no_grad()
    def run(
        self, rest: Plan, anchors: Mapping[int, Anchor] | None, extra: Sequence[Term] = ()
    ) -> None:
        """Project, or restore to `anchors`, and run the plan of the rest.

        The `extra` terms are summed in the same messages.
        """
        tensors, measuring, updating = self.tensors, Plan(), Plan()
        simple = {at: layer for at, layer in self._layers.items() if not layer.basis.needs_kernel}
        layers = {at: layer for at, layer in self._layers.items() if at not in simple}
        busy = updating.admit(layers, tensors, may_require_grad=True)
        if anchors is None:
            updating.project(simple, tensors)
            routes = choose_routes({at: (x, tensors[at], Mode.RESTORE) for at, x in busy.items()})
        else:
            updating.restore(simple, tensors, anchors)
            for at, layer in layers.items():
                check_anchor(layer.label, tensors[at], anchors[at])
            choices = {at: route.choice for at in busy if (route := anchors[at].route)}
            routes = {at: busy[at].route(tensors[at], Mode.RESTORE, c) for at, c in choices.items()}
        check_disjoint([*rest.spans, *updating.spans], tensors)
        own = {at: measuring.measure(at, busy[at], tensors[at], r) for at, r in routes.items()}
        units = {
            at: route.choice.backend.anchor_unit(route.problem) for at, route in routes.items()
        }
        for at in routes.keys() - self._rounded:
            updating.add(at, busy[at], routes[at], own[at])
        torch.autograd.graph.increment_version(self._dtensors)
        measuring.run(tensors)
        # An empty shard adds zeros.
        totals = {at: [layer.zero_coefficients(tensors[at])] for at, layer in layers.items()}
        for at, values in own.items():
            totals[at][0].add_(values - anchors[at].values if anchors else values, alpha=units[at])
        for at in self._rounded:
            assert anchors
            totals[at].append(
                slack_of(anchors[at].values, tensors[at].dtype).float() * anchors[at].unit
            )
        terms = (
            (self.splits[at], term) for at in totals if at in self.splits for term in totals[at]
        )
        sum_terms_([*terms, *extra])
        for at, values in own.items():
            if at in self._rounded:
                vectors = torch.atleast_2d(tensors[at].detach().movedim(busy[at].dim, -1))
                subtract_rounded(
                    vectors,
                    reference.damp(*totals.pop(at)),
                    busy[at].basis.in_fp32(),
                    busy[at].seed,
                )
            else:
                values.sub_(totals[at][0], alpha=1 / units[at])
        updating.run(tensors)
        rest.run(self.rest)
