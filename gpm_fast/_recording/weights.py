"""`WeightWatch`: finds each weight's inputs at its products, and notices every other use of it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap

from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._model import peft
from gpm_fast._model.layers.found import FOUND, Layout
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sharding import StandIns
from gpm_fast._model.sites import Candidate, Site, adapters_of
from gpm_fast._recording.hidden import leaves_of, stored_tensors
from gpm_fast._recording.products import Arguments, Product, products_of
from gpm_fast._recording.samples import Samples
from gpm_fast._recording.views import (
    ByTensor,
    Reach,
    has_own_entries,
    is_same_data,
    memory_span,
    reach_of,
    shadows_after,
    tensors_in,
)

OnFound = Callable[[list[Site]], None]

_SUMS = ("add", "__add__", "baddbmm")  # PEFT adds an adapter to a parameter with these.


@dataclass(eq=False)
class _Weight:
    tensor: Tensor
    names: Sequence[str]  # These are its layers' names, or its own until a layout is agreed on.
    shadow: Tensor
    is_adapted: bool  # PEFT adds an adapter to it before each call, which takes other reads.
    sites: list[Site] = field(default_factory=list)
    candidate: Candidate | None = None  # It is set while no product has been seen.
    layout: Layout | None = None  # It is set if this recording has found the sites.
    vouching: Sequence[nn.Module] = ()  # Their calls show their inputs, and use it for no more.
    products: int = 0
    subclass_input: object = None  # A running subclass got this, and so would an adapter on it.

    def bare_owners(self) -> list[nn.Module]:
        """Return the modules that hold it, if no class says how it is used."""
        if self.candidate:
            return [module for module, _ in self.candidate.owners.values()]
        return self.sites[0].modules if self.sites[0].kind == FOUND else []


class _View(NamedTuple):
    weight: _Weight
    shadow: Tensor
    read: object = None  # All views that stem from one read of the weight share this.


class Delivery(NamedTuple):
    """Samples for one site, or for all members of a sliced stack."""

    sites: list[Site]
    samples: Samples
    factor: Tensor


class WeightWatch:
    """Looks at each torch function that reads a weight, or a view or a cast of one.

    While `on_found` is set, a candidate's first product gives it sites, which that is told of.
    """

    def __init__(self, scan: ModelScan, stand_ins: StandIns, running: Counter[nn.Module]) -> None:
        self.on_found: OnFound | None = None
        self._stand_ins, self._running = stand_ins, running
        self._bypassed: set[str] = set()
        self._views = ByTensor[_View]()
        self._unused: dict[object, _Weight] = {}  # These reads have led to no product yet.
        self._weights: dict[int, _Weight] = {}
        self._expected = defaultdict[nn.Module, dict[_Weight, int]](dict)

        def add(tensor: Tensor, shape: torch.Size, names: Sequence[str], **own: Any) -> None:
            layers = scan.structure.adapted.get(tensor, ())
            is_adapted = any(map(peft.reads_parameter_early, layers))
            shadow = torch.empty(shape, device="meta")
            self._weights[id(tensor)] = _Weight(tensor, names, shadow, is_adapted, **own)

        by_weight = defaultdict[int, list[Site]](list)
        for site in scan.sites:
            if site.is_projected or site.part.is_held_until_recorded:
                by_weight[id(site.weight)].append(site)
        for sites in by_weight.values():
            site, names = sites[0], [name for own in sites for name in own.names]
            vouching = [use.module for use in site.uses if use.part.inputs]
            add(site.weight, site.placement.shape, names, sites=sites, vouching=vouching)
        for own in scan.candidates:
            add(own.placement.tensor, own.placement.shape, list(own.owners), candidate=own)
        # A sharded weight's memory is freed between calls, and then serves other tensors.
        plain = () if scan.is_sharded else self._weights.values()
        self._spans = [(memory_span(weight.tensor), weight) for weight in plain]
        self._stale = ByTensor[list[_Weight]]()  # These were made of weights before the recording.
        self._find_stale(scan.model)

    def _find_stale(self, model: nn.Module) -> None:
        """Note the tensors that the modules may have cached of the weights.

        One made without autograd shows no source, so it counts for its module's bare weights.
        """
        bare = defaultdict[nn.Module, list[_Weight]](list)
        for weight in self._weights.values():
            for module in weight.bare_owners():
                bare[module].append(weight)
        for module in model.modules():
            buffers = set(map(id, module.buffers(recurse=False)))
            for tensor in stored_tensors(module):
                weights = self._weights_in([tensor, *leaves_of([tensor])])
                if tensor.is_floating_point() and id(tensor) not in buffers:
                    weights += bare[module]
                if weights:
                    self._stale.set(tensor, weights)

    def expect_product(self, module: nn.Module, site: Site, first_input: object) -> None:
        """Note a call of a module whose class says that it multiplies by this site's weight."""
        weight = self._weights[id(site.weight)]
        self._expected[module][weight] = weight.products
        if site.part.is_held_until_recorded and site.kind.startswith(("Linear", "Conv")):
            weight.subclass_input = first_input

    def end_call(self, module: nn.Module, *, has_failed: bool) -> None:
        """Hold a weight whose product did not show, since some kernel then hides it."""
        for weight, before in self._expected.pop(module, {}).items():
            weight.subclass_input = None
            if weight.products == before and not has_failed:
                self._bypassed.update(weight.names)

    def hold(self, site: Site) -> None:
        self._bypassed.update(self._weights[id(site.weight)].names)

    def see_hidden(self, operands: Iterable[Tensor]) -> None:
        """Hold the weights among tensors that are read where no product can be seen."""
        self._hold_unvouched(self._weights_in(operands))

    def _weights_in(self, tensors: Iterable[Tensor]) -> list[_Weight]:
        """Return the weights that the tensors stem from, or share memory with."""
        weights = []
        for tensor in map(debug_unwrap, tensors):
            if view := self._view(tensor):
                weights.append(view.weight)
            elif own := memory_span(tensor):
                near = (weight for span, weight in self._spans if _overlap(span, own))
                weights += (w for w in near if _overlap(memory_span(w.tensor), own))  # It may move.
            weights += self._stale.get(tensor) or ()
        return weights

    def _hold_unvouched(self, weights: Iterable[_Weight]) -> None:
        for weight in weights:
            if not any(map(self._running.get, weight.vouching)):
                self._bypassed.update(weight.names)

    def take_bypassed(self) -> set[str]:
        """Return the layers and candidates with another use since the last time.

        A view that led to no product may have gone to a kernel that torch does not show.
        """
        names = self._bypassed.union(*(weight.names for weight in self._unused.values()))
        self._bypassed, self._unused = set(), {}
        return names

    def found(self) -> dict[str, Layout]:
        return {w.names[0]: w.layout for w in self._weights.values() if w.layout}

    def agree(self, layouts: Mapping[str, Layout]) -> list[Site]:
        """Take the layouts that all processes keep, find no more, and return their sites."""
        sites = []
        for key, weight in list(self._weights.items()):
            if weight.candidate and weight.names[0] in layouts:
                self._adopt(weight, layouts[weight.names[0]])
            if weight.layout and weight.names[0] in layouts:
                sites += weight.sites
                weight.names = [name for site in weight.sites for name in site.names]
            elif weight.layout or weight.candidate:
                del self._weights[key]
        self._views.clear()
        self._spans = [own for own in self._spans if id(own[1].tensor) in self._weights]
        self.on_found = None
        return sites

    def see(
        self,
        name: str,
        func: Callable[..., Any],
        call: tuple[Sequence[Any], Arguments],
        operands: Sequence[Tensor],
        result: object,
    ) -> list[Delivery]:
        """Follow one function that has read these operands, and return the samples it shows."""
        for operand in operands if self._stale else ():
            self._hold_unvouched(self._stale.get(operand) or ())
        self.see_hidden(own for own in operands if debug_unwrap(own) is not own)
        views = {id(own): view for own in operands if (view := self._view(own))}
        if all(map(self._is_vouched_for, views.values())):
            return []
        (args, kwargs), reads = call, Counter(id(own) for own in operands if id(own) in views)
        if reads.total() == 1 and args and (view := views.get(id(args[0]))):
            results, shadows = tensors_in(result), [view.shadow]
            if not (view.weight.is_adapted and name in _SUMS):
                shadows = shadows_after(name, func, view.shadow, args[1:], kwargs, results) or []
            if shadows:
                self._follow(view, args[0], results, shadows)
                return []
        shows_samples = all(map(has_own_entries, operands))
        given, products = products_of(name, func, args, kwargs) if shows_samples else ({}, [])
        deliveries, used = [], set()
        for product in _weights_first(products, given, views):
            view = views[id(factor := product.factor(given))]
            if not self._is_vouched_for(view) and (own := self._deliveries(view, factor, product)):
                deliveries += own
                used.add((product.argument, product.place, id(factor)))
                self._unused.pop(view.read, None)
                self._note_product(view.weight, own[0].samples)
        for key in reads - Counter(key for *_, key in used):
            view = views[key]
            if not (self._is_vouched_for(view) or (view.weight.is_adapted and not view.read)):
                self._bypassed.update(view.weight.names)
        return deliveries

    def _view(self, operand: Tensor) -> _View | None:
        if weight := self._weights.get(id(self._stand_ins.original(operand))):
            return _View(weight, weight.shadow)
        return self._views.get(operand)

    def _is_vouched_for(self, view: _View) -> bool:
        return any(map(self._running.get, view.weight.vouching))

    def _follow(
        self, view: _View, operand: Tensor, results: list[Tensor], shadows: list[Tensor]
    ) -> None:
        read = view.read or object()
        for result, shadow in zip(results, shadows, strict=True):
            if result is not operand:
                self._views.set(result, _View(view.weight, shadow, read))
                if not (view.read or view.weight.is_adapted):
                    self._unused[read] = view.weight

    def _note_product(self, weight: _Weight, samples: Samples) -> None:
        weight.products += 1
        given: Any = weight.subclass_input
        if given is None:
            return
        if not (is_same_data(given, samples.rows) and given.stride(-1) == samples.rows.stride(-1)):
            self._bypassed.add(adapters_of(weight.sites[0].stack_name))

    def _adopt(self, weight: _Weight, layout: Layout) -> None:
        assert weight.candidate
        assert self.on_found
        sites = weight.candidate.sites(layout)
        self.on_found(sites)
        weight.sites, weight.layout, weight.candidate = sites, layout, None

    def _deliveries(self, view: _View, factor: Tensor, product: Product) -> list[Delivery]:
        """Return the samples of each site that the product meets, or nothing if it does not fit."""
        weight, shape = view.weight, view.weight.shadow.shape
        if factor.shape != view.shadow.shape or not factor.numel():
            return []
        shadow = view.shadow if product.rows is None else view.shadow[product.rows]
        reach = reach_of(shadow, product.across, shape)
        if weight.candidate and reach.regions and self.on_found:
            layout = _layout(reach, product, shape)
            if layout.fits(shape):
                self._adopt(weight, layout)
        if not (sites := weight.sites):
            return []
        region, is_sliced = sites[0].region, sites[0].part.is_sliced
        is_last_axis = region.flattens and region.dim == len(shape) - 1
        if Region(region.dim, None, region.flattens and not is_last_axis) not in reach.regions:
            return []
        if region.rows and is_dtensor(factor):
            return []  # Tensor parallelism hides which member has which samples.
        if is_sliced or product.groups > 1:
            is_whole = len(reach.rows) == shape[0] and reach.row_axis == 0
            fits = is_sliced and is_whole and product.groups == len(sites)
            return [Delivery(sites, product.samples(), factor)] if fits else []
        samples = product.samples()
        if region.rows is None:
            return [Delivery(sites, samples, factor)]
        return [Delivery([s], own, factor) for s, own in _dealt(sites, reach, product, samples)]


def _overlap(one: range, other: range) -> bool:
    return one.start < other.stop and other.start < one.stop


def _weights_first(
    products: list[Product], given: Arguments, views: Mapping[int, _View]
) -> list[Product]:
    """Return the products whose factor is a weight.

    If both factors are, one must stay still: the first, or both while neither is a layer.
    """
    own = [product for product in products if id(product.factor(given)) in views]
    if len(own) < 2 or not own[0].is_symmetric:
        return own
    return [product for product in own if views[id(product.factor(given))].weight.sites][:1]


def _layout(reach: Reach, product: Product, shape: torch.Size) -> Layout:
    """Return a candidate's layout. It is a stack if parts of it meet inputs of their own."""
    dim, _, flattens = reach.regions[0]
    if product.groups > 1:
        return Layout(dim, flattens, product.groups, is_sliced=True)
    is_stack = len(reach.rows) == 1 or reach.row_axis in product.paired
    has_matrices = len(shape) > 2 and dim > flattens
    return Layout(dim, flattens, shape[0] if is_stack and has_matrices else 1)


def _dealt(
    sites: list[Site], reach: Reach, product: Product, samples: Samples
) -> Iterator[tuple[Site, Samples]]:
    """Yield each site among the rows that are met, with the samples that meet its own rows."""
    size = sites[0].region.shape(sites[0].weight)[0]
    axis = None if reach.row_axis is None else product.paired.get(reach.row_axis)
    for site in sites[reach.rows[0] // size : reach.rows[-1] // size + 1]:
        own, is_member = samples, site.part.member is not None
        if axis is not None and size == 1:
            rows = samples.rows.select(axis, (site.part.member or 0) - reach.rows[0])
            own = samples._replace(rows=rows)
        yield site, own._replace(is_routed=is_member and len(own.lead) == 1)
