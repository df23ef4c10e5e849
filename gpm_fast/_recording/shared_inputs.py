"""Layers that read the same tensors (q, k and v; gate and up) share one accumulator and basis.

All layers that could share begin as one group. An input waits until no other layer can still read
it. Then its readers take it together, and leave any group with a member that did not read it.
"""

import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping

import torch
from torch import Tensor

from gpm_fast._backends.select import requested_backend
from gpm_fast._bases.accumulator import Accumulator, LayerRequest, StackAccumulator
from gpm_fast._bases.budget import Budget, MethodChoice
from gpm_fast._bases.samples import check_form, is_free_to_read
from gpm_fast._distributed.group import is_distributed
from gpm_fast._model.sites import WIDEST_BATCHED, Site, stacked
from gpm_fast._torch_compat import version_of

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class WaitingInput:
    """A copy of rows and their mask as a layer saw them, since the model may change them later."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.values = [tensor.detach().clone() for tensor in tensors]
        self.readers: list[Site] = []
        self._sources = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        self._identities = list(map(_identity, tensors))

    def is_gone(self) -> bool:
        """Return whether the model has freed the tensors, so that no other layer can read them."""
        return any(source() is None for source in self._sources)

    def matches(self, tensors: list[Tensor]) -> bool:
        """Return whether these are the same, unchanged. On a GPU, `_differ` confirms it later."""
        return list(map(_identity, tensors)) == self._identities and not any(
            (tensor.is_inference() or is_free_to_read(tensor.device)) and _differ(tensor, values)
            for tensor, values in zip(tensors, self.values, strict=True)
        )


def _identity(tensor: Tensor) -> Hashable:
    version = version_of(tensor)
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.device, version


def _differ(tensor: Tensor, values: Tensor) -> Tensor:
    """Return whether any bits differ, since torch's version counter misses some writes."""
    bits = _INTEGERS[tensor.element_size()]
    return (tensor.detach().resolve_neg().view(bits) ^ values.view(bits)).count_nonzero() > 0


def _can_batch(members: list[Site], backend: str | None) -> bool:
    """Return whether one product serves all members. A backend that is named runs its kernel."""
    is_narrow = members[0].width <= WIDEST_BATCHED and members[0].part.is_sliced
    return len(members) > 1 and is_narrow and not requested_backend(backend)


class SharedInputs:
    """Gives each layer's inputs to its accumulator, which a stack's members may have in common."""

    def __init__(self, requests: Mapping[Site, LayerRequest], nbytes: float) -> None:
        self._sites = list(requests)
        self.stacks: dict[Site, StackAccumulator] = {}  # Each member has its stack's.
        for sites in stacked(requests):
            first, members = sites[0], [requests[site] for site in sites]
            if _can_batch(sites, members[0].settings.backend):
                stack = StackAccumulator(first.stack_label, members, first.input_device)
                self.stacks |= dict.fromkeys(sites, stack)
        single = {site: request for site, request in requests.items() if site not in self.stacks}
        self._waiting: list[WaitingInput] = []
        self._hidden_writes: dict[Site, Tensor] = {}
        self._accumulators: dict[Site, Accumulator] = {}
        self._members: defaultdict[Accumulator, list[Site]] = defaultdict(list)
        choices = {
            site: MethodChoice.of(site.width, w.basis.shape[1], w.settings)
            for site, w in single.items()
        }
        self._budget = Budget(choices.values(), nbytes)
        needed = sum(
            self._budget.resolve(c).statistics_bytes * n
            for c, n in Counter(choices.values()).items()
        )
        self.spare_bytes = max(0.0, nbytes - needed)  # This is left even if no layers share.
        # Processes may see different sharing, and must still agree on each method.
        self._unchosen = {} if is_distributed() else dict(choices)
        alike: dict[Hashable, Accumulator] = {}
        for site, (label, basis, settings, energies) in single.items():
            device = site.input_device
            past = (id(basis), tuple(energies.tolist()))
            alone = site.part.member is not None and site  # A stack's members share no input.
            key = (past if basis.shape[1] else None, site.width, device, settings, alone)
            if key not in alike:
                alike[key] = Accumulator(
                    label, site.width, basis.to(device), settings, energies, counts_distinct=True
                )
                alike[key].choice = self._budget.resolve(choices[site])
            self._accumulators[site] = alike[key]
            self._members[alike[key]].append(site)

    def add(self, site: Site, rows: Tensor, mask: Tensor | None) -> None:
        if site in self.stacks:
            return self.stacks[site].add(rows, mask)
        check_form(site.label, rows, site.width, mask)
        for waiting in [w for w in self._waiting if site in w.readers or w.is_gone()]:
            self._deliver(waiting)
        if len(self._group(site)) == 1:
            return self._feed(self._accumulators[site], rows, mask)
        tensors = [rows] if mask is None else [rows, mask]
        found = next((waiting for waiting in self._waiting if waiting.matches(tensors)), None)
        if found is None:
            self._waiting.append(found := WaitingInput(tensors))
        elif not is_free_to_read(rows.device):
            was_written = _differ(rows, found.values[0])
            self._hidden_writes[site] = self._hidden_writes.get(site, False) | was_written
        found.readers.append(site)
        if all(member in found.readers for r in found.readers for member in self._group(r)):
            self._deliver(found)

    def take_accumulators(self) -> dict[Site, Accumulator | StackAccumulator]:
        """Return each layer's accumulator, with all its samples, and keep none here."""
        for site, was_written in self._hidden_writes.items():
            if was_written:
                raise RuntimeError(
                    f"{site.label}: its input was changed behind torch's back after another layer "
                    "had read it; record under torch.inference_mode(), which compares the values"
                )
        while self._waiting:
            self._deliver(self._waiting[0])
        accumulators = {s: self.stacks.get(s) or self._accumulators[s] for s in self._sites}
        for held in (self.stacks, self._accumulators, self._members):
            held.clear()
        return accumulators

    def _group(self, site: Site) -> list[Site]:
        return self._members[self._accumulators[site]]

    def _deliver(self, waiting: WaitingInput) -> None:
        """Add an input for its readers, who first split from the layers that did not read it."""
        self._waiting.remove(waiting)
        for accumulator in dict.fromkeys(self._accumulators[site] for site in waiting.readers):
            readers = [site for site in self._members[accumulator] if site in waiting.readers]
            if others := [site for site in self._members[accumulator] if site not in readers]:
                self._members[accumulator], accumulator.label = others, others[0].label
                accumulator = accumulator.fork()
                self._members[accumulator], accumulator.label = readers, readers[0].label
                self._accumulators |= dict.fromkeys(readers, accumulator)
            self._feed(accumulator, *waiting.values)

    def _feed(self, accumulator: Accumulator, rows: Tensor, mask: Tensor | None = None) -> None:
        """Add a batch. The first one shows how many layers share, which may free some budget."""
        members = self._members[accumulator]
        if choices := [self._unchosen.pop(site) for site in members if site in self._unchosen]:
            accumulator.choice = self._budget.take(choices[0], len(choices))
        accumulator.add(rows, mask)
