"""Layers that read the same tensors (q, k and v; gate and up) share one builder and one basis.

All layers that could share begin as one group. An input waits until no other layer can still read
it. Then its readers take it together, and leave any group with a member that did not read it.
"""

import weakref
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping

import torch
from torch import Tensor

from gpm_fast._bases.growth import Growth, Outcome
from gpm_fast._bases.methods import resolve_auto, streamed_directions
from gpm_fast._bases.samples import check_form, is_free_to_read
from gpm_fast._bases.settings import Settings
from gpm_fast._training.fsdp import compute_device
from gpm_fast._training.inventory import Site


class _Snapshot:
    """A tensor as a layer saw it: the model may change it in place afterwards."""

    def __init__(self, tensor: Tensor) -> None:
        self.values = tensor.detach().clone()
        self._source = weakref.ref(tensor.untyped_storage())
        self._state = _state(tensor)

    def is_gone(self) -> bool:
        return self._source() is None

    def shows(self, tensor: Tensor) -> bool:
        """Versions miss some writes. On a GPU, `differs` must be looked at later."""
        if self.is_gone() or _state(tensor) != self._state:
            return False
        must_look = tensor.is_inference() or is_free_to_read(tensor.device)
        return not (must_look and self.differs(tensor))

    def differs(self, tensor: Tensor) -> Tensor:
        return ~torch.isclose(tensor, self.values, 0, 0, equal_nan=True).all()


def _state(tensor: Tensor) -> Hashable:
    version = None if tensor.is_inference() else tensor._version
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, version


class _Input:
    def __init__(self, rows: Tensor, mask: Tensor | None) -> None:
        self.rows = _Snapshot(rows)
        self.mask = None if mask is None else _Snapshot(mask)
        self.readers: list[Site] = []

    def is_same(self, rows: Tensor, mask: Tensor | None) -> bool:
        if self.mask is None or mask is None:
            return self.mask is None and mask is None and self.rows.shows(rows)
        return self.rows.shows(rows) and self.mask.shows(mask)


class SharedGrowths:
    """`wanted` gives each layer's old basis and settings."""

    def __init__(self, wanted: Mapping[Site, tuple[Tensor, Settings]]) -> None:
        self.sites = list(wanted)
        self._waiting: list[_Input] = []
        self._hidden_writes: dict[Site, Tensor] = {}
        self._growths: dict[Site, Growth] = {}
        self._members: defaultdict[Growth, list[Site]] = defaultdict(list)
        alike: dict[Hashable, Growth] = {}
        for (site, (basis, settings)), method in zip(wanted.items(), _methods(wanted), strict=True):
            settings = settings._replace(method=method)
            device = compute_device(site.weight)
            key = (id(basis) if basis.shape[1] else None, site.width, device, settings)
            if key not in alike:
                alike[key] = Growth(site.label, site.width, basis.to(device), settings)
            self._growths[site] = alike[key]
            self._members[alike[key]].append(site)

    def add(self, site: Site, rows: Tensor, mask: Tensor | None) -> None:
        check_form(site.label, rows, site.width, mask)
        for waiting in [w for w in self._waiting if site in w.readers or w.rows.is_gone()]:
            self._deliver(waiting)
        growth = self._growths[site]
        if len(self._members[growth]) == 1:
            return growth.add(rows, mask)
        found = next((waiting for waiting in self._waiting if waiting.is_same(rows, mask)), None)
        if found is None:
            self._waiting.append(found := _Input(rows, mask))
        elif not is_free_to_read(rows.device):
            self._hidden_writes[site] = self._hidden_writes.get(site, False) | found.rows.differs(
                rows
            )
        found.readers.append(site)
        if all(m in found.readers for r in found.readers for m in self._members[self._growths[r]]):
            self._deliver(found)

    def hand_over(self) -> dict[Site, Growth]:
        """Each layer's builder, with all its samples. None is kept here."""
        for site, was_written in self._hidden_writes.items():
            if was_written:
                raise RuntimeError(
                    f"{site.label}: its input was changed behind torch's back after another layer "
                    "had read it; record under torch.inference_mode(), which compares the values"
                )
        while self._waiting:
            self._deliver(self._waiting[0])
        growths, self._growths = self._growths, {}
        self._members.clear()
        return growths

    def finish(self, without: Container[Site]) -> dict[Site, Outcome]:
        members, growths = defaultdict[Growth, list[Site]](list), self.hand_over()
        while growths:
            site, growth = growths.popitem()
            members[growth] += [] if site in without else [site]
        outcomes: dict[Site, Outcome] = {}
        while members:  # each frees its statistics before the next is solved
            growth, sites = members.popitem()
            if sites:
                outcomes |= dict.fromkeys(sites, growth.finish())
        return {site: outcomes[site] for site in self.sites if site in outcomes}

    def _deliver(self, waiting: _Input) -> None:
        self._waiting.remove(waiting)
        for growth in dict.fromkeys(self._growths[site] for site in waiting.readers):
            readers = [site for site in self._members[growth] if site in waiting.readers]
            if others := [site for site in self._members[growth] if site not in readers]:
                self._members[growth], growth.label = others, others[0].label
                growth = growth.fork()
                self._members[growth], growth.label = readers, readers[0].label
                self._growths |= dict.fromkeys(readers, growth)
            growth.add(waiting.rows.values, waiting.mask.values if waiting.mask else None)


def _methods(wanted: Mapping[Site, tuple[Tensor, Settings]]) -> list[str]:
    """Sharing is not known yet, so the budget counts each layer."""
    if not wanted:
        return []
    layers = [
        (len(m), streamed_directions(len(m), m.shape[1], s.max_rank)) for m, s in wanted.values()
    ]
    _, first = next(iter(wanted.values()))
    if first.method != "auto":
        return [first.method] * len(layers)
    return resolve_auto(layers, first.memory_budget)
