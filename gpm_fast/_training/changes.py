"""`ChangeTracker`: notices tensors that are changed between steps, and changes that repeat."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from gpm_fast._distributed.dtensor import sum_terms_
from gpm_fast._memory.seal import MAX_NORM_CAUSE
from gpm_fast._memory.tolerances import is_beyond_rounding
from gpm_fast._model.sites import ProtectedTensor, label_of
from gpm_fast._projection.checks import extent, fits_storage
from gpm_fast._projection.plan import Anchor
from gpm_fast._torch_compat import memory_view
from gpm_fast._warnings import DriftWarning, some, warn

AnchorsByTensor = Mapping[ProtectedTensor, Sequence[Anchor]]

_SAMPLE_SIZE = 64
_TURNS = 16
_REPEATS = 3  # So many changes to one tensor are a loop's doing, and no merge or load.
_FORM = attrgetter("shape", "dtype")


class ChangeTracker:
    """Samples all the tensors of one dtype and device in a single launch, by address.

    Each step checks 64 of a weight's 1,024 watched entries, so all are seen within 16 steps. The
    tensors after the first `weights` are held still, and always show the same 64.
    """

    def __init__(self) -> None:
        self.steps = 0
        self._changed_at: dict[ProtectedTensor, list[int]] = {}  # These are the first few steps.
        self.first_anchors: dict[ProtectedTensor, Sequence[Anchor]] = {}  # These held before that.
        self.watch(0)

    def watch(self, weights: int) -> None:
        """Begin anew, with another list of tensors."""
        self._weights, self.samples = weights, torch.zeros(0)
        self._places: object = None
        self._gathers: list[tuple[Tensor, Tensor]] = []
        self._order: Tensor | None = None

    def follow(self, tensors: Sequence[Tensor]) -> bool:
        """Find the tensors where they now lie, and return whether any has moved or been cast."""
        if (places := _places_of(tensors)) == self._places:
            return False
        groups: defaultdict[object, list[int]] = defaultdict(list)
        for at, tensor in enumerate(tensors):
            shared = (tensor.device, tensor.dtype, tensor.data_ptr() % tensor.itemsize)
            apart = at if tensor.numel() else tensor.device  # Under ZeRO, most may be empty.
            groups[shared if _has_addresses(tensor) else apart].append(at)
        self._gathers = [
            _addressed([tensors[at] for at in group], np.array(group) < self._weights)
            for group in groups.values()
        ]
        order = np.argsort([at for group in groups.values() for at in group])
        self._order = _upload(order, self._gathers[0][1].device) if len(groups) > 1 else None
        self._places = places
        return True

    def changes(self) -> Tensor:
        """Return, without waiting, 1 for each changed sample. Call `follow` first."""
        last, self.samples = self.samples, self._gather()
        last = last.to(self.samples.device) if len(last) else self.samples
        return (self.samples != last).any(dim=1).float()

    def after_step(self, tensors: Sequence[Tensor]) -> None:
        self.steps += 1
        self.resample(tensors)

    def is_untouched(self, tensors: Sequence[Tensor]) -> bool:
        """Return whether the weights lie where they did, with the same samples. This waits."""
        if _places_of(tensors) != self._places or not len(self.samples):
            return False
        return torch.equal(self._gather()[: self._weights], self.samples[: self._weights])

    def resample(self, tensors: Sequence[Tensor]) -> None:
        """Sample the weights anew. What is held keeps its sample, as no update may change it."""
        if self._weights and len(self.samples):
            self.follow(tensors)
            self.samples[: self._weights] = self._gather()[: self._weights]

    def note(self, moved: AnchorsByTensor, touched: Iterable[ProtectedTensor]) -> None:
        """Note the tensors that have left these anchors, and those that were changed otherwise.

        A pruning mask changes W M only once. So any change within 16 steps of that is a repeat.
        """
        self.first_anchors = {**moved, **self.first_anchors}
        last = {own: steps[-1] for own, steps in self._changed_at.items()}
        for own in [*moved, *(t for t in touched if t in last and self.steps - last[t] <= _TURNS)]:
            self._changed_at[own] = [*self._changed_at.get(own, ()), self.steps][:_REPEATS]

    def repeated_changes(self) -> list[ProtectedTensor]:
        """Return all that changed since the repeats began. A clamp changes a bias only once."""
        starts = (steps[0] for steps in self._changed_at.values() if len(steps) >= _REPEATS)
        start = min(starts, default=np.inf)
        return [own for own, steps in self._changed_at.items() if steps[0] >= start]

    def forget(self, tensors: Collection[ProtectedTensor]) -> None:
        self._changed_at = {t: steps for t, steps in self._changed_at.items() if t not in tensors}
        self.first_anchors = {t: a for t, a in self.first_anchors.items() if t not in tensors}

    def kept_tensors(self) -> list[Tensor]:
        return [self.samples, *(offsets for _, offsets in self._gathers)]

    def _gather(self) -> Tensor:
        parts = [memory.take(offsets[self.steps % _TURNS]) for memory, offsets in self._gathers]
        if self._order is None:
            return parts[0]
        device = self._order.device
        parts = [p.to(device, torch.float32, non_blocking=device.type == "cuda") for p in parts]
        return torch.cat(parts).index_select(0, self._order)


def sample_of(tensor: Tensor) -> Tensor:
    """Return the values that the tracker sees of a tensor that is held still."""
    memory, offsets = _addressed([tensor], np.array([False]))
    return memory.take(offsets[0])


def moved_parts(
    values: Tensor, old: Sequence[Anchor], new: Sequence[Anchor], leak: float
) -> list[bool]:
    """Return, for each part of a tensor, whether more than rounding lies between two anchors.

    W M may be nearly 0, so it counts as at least as large as random directions would make it.
    `leak` is the relative drift that steps without a restore may have left.
    """
    energy, verdicts = torch.linalg.vector_norm(values.detach()).float() ** 2, []
    for then, now in zip(old, new, strict=True):
        if then.shape != now.shape:
            return [True] * len(new)
        pair = torch.stack([now.values * now.unit, then.values * then.unit]).float()
        sum_terms_([(now.split, pair)] if now.split and now.is_term else [])
        sums = [(pair[0] - pair[1]).square().sum(), pair[1].square().sum(), energy]
        totals = torch.tensor([*map(float, sums), pair[0].numel(), values.numel()], device="cpu")
        sum_terms_([(now.split, totals)] if now.split else [])
        change, size, whole, numbers, entries = totals.tolist()
        size = max(size, whole * numbers / max(1, entries)) ** 0.5
        verdicts.append(
            is_beyond_rounding(change**0.5 - leak * size, size, now.dtype, int(numbers))
        )
    return verdicts


def warn_of_repeats(
    tensors: Sequence[ProtectedTensor], without_copy: Sequence[ProtectedTensor]
) -> None:
    message = (
        f"{some([label_of(own.name) for own in tensors])}: changed again and again outside the "
        "optimiser's step, and so are the protected outputs. If your code decays, clamps, prunes "
        "or updates weights, call gpm.restore_weights() after it"
    )
    if any(own.slot for own in tensors):
        message += (
            ". A buffer is likely updated by its module's forward call, as in a codebook or a "
            "quantisation observer: turn that off, or exclude it"
        )
    if any(own.max_norm for own in tensors):
        message += f". {MAX_NORM_CAUSE}"
    if large := [own.name for own in without_copy]:
        message += f". GPM keeps no copy of {some(large)}, so your code must leave it alone"
    warn(DriftWarning, message)


def _places_of(tensors: Sequence[Tensor]) -> object:
    return list(map(Tensor.data_ptr, tensors)), list(map(_FORM, tensors))


def _has_values(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and fits_storage(tensor, extent(tensor))


def _has_addresses(tensor: Tensor) -> bool:
    return tensor.device.type in ("cpu", "cuda") and _has_values(tensor)


def _addressed(tensors: Sequence[Tensor], is_varied: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return a tensor that spans all of these, and where their samples lie in it at each turn."""
    memory = tensors[0].detach()
    if _has_addresses(memory):
        start = min(tensor.data_ptr() for tensor in tensors)
        found = [
            (t.data_ptr() - start) // t.itemsize + _offsets(t.shape, t.stride()) for t in tensors
        ]
        size = int(np.max(found)) + 1
        memory = memory_view(start, size, memory.dtype, memory.device)
    else:
        memory = memory if _has_values(memory) else torch.zeros(1, device=memory.device)
        found = [_offsets((memory.numel(),), (1,))] * len(tensors)
    offsets = np.stack(found, axis=1)
    return memory, _upload(np.where(is_varied[:, None], offsets, offsets[0]), memory.device)


@lru_cache(maxsize=256)
def _offsets(shape: tuple[int, ...], strides: tuple[int, ...]) -> np.ndarray:
    """Return offsets in steps of the golden ratio, which spread over rows and columns alike."""
    size, steps = int(np.prod(shape)), np.arange(_TURNS * _SAMPLE_SIZE)
    spread = steps % size if size <= _SAMPLE_SIZE else steps * 0.6180339887498949 % 1 * size
    indices = np.unravel_index(spread.astype(np.int64), shape or (1,))
    return np.asarray(np.asarray(strides or (1,)) @ np.stack(indices)).reshape(_TURNS, -1)


def _upload(values: np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(values).to(device, non_blocking=device.type == "cuda", copy=True)
