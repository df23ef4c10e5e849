"""Keeps what each layer read in one call of the model, and says whose samples are whose."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._bases.private_sums import Examples
from gpm_fast._bases.samples import check_form
from gpm_fast._distributed.group import Processes
from gpm_fast._model.layers.parts import Routed
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import Site
from gpm_fast._recording.hooks import Observer
from gpm_fast._recording.samples import Samples
from gpm_fast._recording.shared_inputs import WaitingInput

# A row's samples, alone and in a batch, may differ by this share in fp32, and in less than that.
_FP32_ROUNDING, _HALF_ROUNDING = 1e-4, 3e-2
_COPIED_ELEMENTS = 1 << 20


class Input(NamedTuple):
    """A copy of one tensor of samples. Each lies along its last `axes`."""

    readers: list[Site]  # A whole stack is named by its first member.
    samples: Tensor
    mask: Tensor | None
    routed: Sequence[Routed] = ()
    axes: int = 1

    @property
    def lead(self) -> torch.Size:
        """The shape that counts the samples."""
        return self.samples.shape[: -self.axes]


class Place(NamedTuple):
    """Where the rows of a batch lie in an input."""

    readers: list[Site]
    axis: int
    has_tokens: bool  # The axis joins the batch's first two, so each row has a run of entries.


class Call(NamedTuple):
    """All that one call of the model has shown."""

    inputs: list[Input]
    bypassed: frozenset[str]
    hidden_heads: frozenset[str]
    faults: list[tuple[str, str]]


class CallObserver(Observer):
    """Keeps the inputs until the call ends, since an example's bound covers all their uses."""

    _reads_values = False

    def __init__(self, scan: ModelScan, processes: Processes) -> None:
        super().__init__(scan, lambda *_: None, processes)
        self._inputs: list[Input] = []
        self._live: list[WaitingInput] = []

    def take_call(self) -> Call:
        """Return what was seen since the last time, and forget it."""
        bypassed = frozenset(self.weights.take_bypassed())
        call = Call(self._inputs, bypassed, frozenset(self.hidden_heads), self.faults())
        self._inputs, self._live, self._faults, self.hidden_heads = [], [], {}, set()
        return call

    def _see_lookup(self, *_: object) -> None:
        """Do nothing, since a warning of new tokens would tell that some example has one."""

    def _deliver(self, sites: list[Site], samples: Samples, mask: Tensor | None) -> None:
        if not (rows := samples.rows).numel():
            return
        mask = None if mask is None else mask.to(rows.device)
        if samples.route:
            self._inputs.append(Input(sites[:1], rows.clone(), mask, list(samples.route(mask))))
        elif samples.axes > 1:  # Patches are a view of a padded copy.
            self._inputs.append(Input(sites[:1], rows, mask, axes=samples.axes))
        elif sites[0].part.member is not None:  # One member's input is shared with no other layer.
            self._inputs.append(Input(sites[:1], rows.clone(), mask))
        else:
            check_form(sites[0].label, rows, sites[0].width, mask)
            tensors = [rows] if mask is None else [rows, mask]
            self._live = [own for own in self._live if not own.is_gone()]
            if not (found := next((own for own in self._live if own.matches(tensors)), None)):
                self._live.append(found := WaitingInput(tensors))
                self._inputs.append(Input(found.readers, found.values[0], mask))
            found.readers.append(sites[0])


def by_example(
    inputs: Sequence[tuple[Input, int | None]], rows: int
) -> Iterator[dict[int, list[Examples]]]:
    """Yield all that some rows gave one layer, by the first member that each part is for.

    Each input comes with the axis that has the rows, or None if there is only one row.
    """
    if (part := inputs[0][0].readers[0].part).member is not None and not part.is_sliced:
        yield _by_expert(inputs, rows)
        return
    # A convolution's patches are unfolded only now, a few rows at a time.
    step = max(1, rows * _COPIED_ELEMENTS // sum(own.samples.numel() for own, _ in inputs))
    for start in range(0, rows, step):
        yield {0: [_of_rows(own, axis, rows, slice(start, start + step)) for own, axis in inputs]}


def rows_first(x: Tensor, axis: int | None, rows: int) -> Tensor:
    return x[None] if axis is None else x.unflatten(axis, (rows, -1)).movedim(axis, 0)


def _of_rows(own: Input, axis: int | None, rows: int, part: slice) -> Examples:
    def take(x: Tensor) -> Tensor:
        return rows_first(x, axis, rows)[part]

    samples, width = take(own.samples), own.readers[0].width
    members = samples.shape[-own.axes :].numel() // width
    mask = None if own.mask is None else take(own.mask).reshape(len(samples), -1)
    return samples.reshape(len(samples), -1, members, width), mask


def _by_expert(inputs: Sequence[tuple[Input, int | None]], rows: int) -> dict[int, list[Examples]]:
    """Return each expert's samples by row, filled up with zeros."""
    parts = defaultdict[int, list[Examples]](list)
    for own, axis in inputs:
        if not own.routed:
            parts[own.readers[0].part.member or 0].append(_of_rows(own, axis, rows, slice(None)))
        for expert, (samples, places) in enumerate(own.routed):
            if len(samples):
                owners = places // (own.lead.numel() // rows)
                runs = list(samples.split(owners.bincount(minlength=rows).tolist()))
                parts[expert].append((pad_sequence(runs, batch_first=True)[:, :, None], None))
    return parts


def fits(places: Sequence[Place], call: Call, rows: int, tokens: int) -> bool:
    """Return whether a call went as the one that the places were found in."""
    return len(places) == len(call.inputs) and all(
        own.readers == readers
        and len(own.lead) > axis
        and own.lead[axis] == rows * (tokens if has_tokens else 1)
        for own, (readers, axis, has_tokens) in zip(call.inputs, places, strict=True)
    )


def find_places(whole: Call, alone: dict[int, Call], rows: int, tokens: int) -> list[Place] | None:
    """Return where the rows lie, if those that ran `alone` gave the very samples found there.

    Shapes would not do: tokens may come first or be sorted, and a model may mix its rows.
    """
    if any(len(call.inputs) != len(whole.inputs) for call in alone.values()):
        return None
    places, allowed = [], _rounding(whole)
    for own, *singles in zip(whole.inputs, *(call.inputs for call in alone.values()), strict=True):
        shape, single = own.lead, singles[0].lead
        axes = [at for at, (n, m) in enumerate(zip(shape, single, strict=False)) if n != m]
        if len(shape) != len(single) or len(axes) != 1 or (own.routed and axes != [0]):
            return None
        (axis,) = axes
        _check_batch_first(own.readers[0], axis, single)
        places.append(place := Place(own.readers, axis, single[axis] > 1))
        if not fits([place], whole._replace(inputs=[own]), rows, tokens):
            return None
        for row, theirs in zip(alone, singles, strict=True):
            span = (axis, row * single[axis], single[axis])
            mask = None if own.mask is None else own.mask.narrow(*span)
            part = own._replace(samples=own.samples.narrow(*span), mask=mask)
            if theirs.readers != own.readers or not _are_close(part, theirs, allowed):
                return None
    return places


def differ(one: Call, other: Call) -> bool:
    """Return whether two rows gave different samples. Equal ones would pass any test of places."""
    pairs, allowed = zip(one.inputs, other.inputs, strict=False), _rounding(one)
    return not all(_are_close(own, theirs, allowed) for own, theirs in pairs)


def are_same(one: Call, other: Call) -> bool:
    """Return whether two calls gave the same layers the same samples."""
    readers, others = ([own.readers for own in call.inputs] for call in (one, other))
    return readers == others and not differ(one, other)


def _are_close(one: Input, other: Input, allowed: float) -> bool:
    a, b = (own.samples if own.mask is None else own.samples[own.mask != 0] for own in (one, other))
    return a.shape == b.shape and bool(
        (a.float() - b).norm() <= allowed * b.float().norm() < torch.inf
    )


def _rounding(call: Call) -> float:
    """Return how much rounding may differ. A GPU's convolutions take TF32 by default."""
    is_fp32 = all(own.samples.itemsize >= 4 and own.samples.is_cpu for own in call.inputs)
    is_lowered = torch.is_autocast_enabled("cpu") or matmul_precision() != "highest"
    return _FP32_ROUNDING if is_fp32 and not is_lowered else _HALF_ROUNDING


def _check_batch_first(site: Site, axis: int, single: torch.Size) -> None:
    if axis == 0 and len(single) == 2 and not getattr(site.modules[0], "batch_first", True):
        raise ValueError(
            f"{site.label} takes a batch's first axis for the sequence, and a private recording "
            "needs the examples there; transpose the batches, and turn them back in forward="
        )
