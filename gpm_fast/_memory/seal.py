"""The seal: a few numbers for each protected tensor, which show later whether it has drifted.

A layer's are Lᵀ W M ω, for fixed random L and ω. A held parameter's or a buffer's are Lᵀ W R. They
are linear in W, so shards and adapters add theirs up. The random numbers are part of the format.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from hashlib import shake_128
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._distributed.dtensor import (
    axis_indices,
    is_dtensor,
    local_part,
    sum_terms_,
    whole_split,
)
from gpm_fast._linalg import padded, to_fp64
from gpm_fast._model import fsdp
from gpm_fast._model.layers.lora import active_deltas, adapted_slot
from gpm_fast._model.layers.parts import Region, is_plain
from gpm_fast._model.names import joined, named_modules
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import OPAQUE, Site, stacked
from gpm_fast._warnings import CoverageWarning, DriftWarning, some, warn

SHAPE = (16, 4)  # These are the columns of L, and of ω or R.
_TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3}
_FULL_TOLERANCE = 1e-4
_ADAPTERS = ":adapters"  # This ends the name of a reading that leaves out the tensor's own values.
_ELEMENTS_AT_ONCE = 1 << 20  # This bounds the copy in fp64.
_NO_SUMS = torch.zeros(math.prod(SHAPE) + 1, dtype=torch.float64, device="cpu")


class Reading(NamedTuple):
    values: Tensor  # It has SHAPE, in fp64 on the CPU.
    rows: int  # Rows that are added later are left out.
    columns: int
    tolerance: float  # A relative drift up to this is rounding.
    skipped: tuple[int, ...] = ()  # These rows are left out, as they are new tokens that learn.


Seal = Mapping[str, Reading]


class _Subject(NamedTuple):
    """A tensor as a matrix, with what is added to it by adapters."""

    name: str
    tensor: Tensor
    region: Region
    bases: Sequence[Tensor] = ()  # A layer has one, and a stack has one for each member.
    adapted: Sequence[Any] = ()
    is_opaque: bool = False  # Only the tensor's shape counts, as its values cannot be read.

    @property
    def columns(self) -> int:
        return self.region.width(self.tensor) if self.tensor.ndim > 1 or self.bases else 1

    @property
    def rows(self) -> int:
        return math.prod(self.region.shape(self.tensor)) // max(1, self.columns)


def tolerance(dtype: torch.dtype) -> float:
    """Return the relative drift that rounding to a dtype can explain."""
    return _TOLERANCES.get(dtype, _FULL_TOLERANCE)


def product_tolerance() -> float:
    """Return the relative drift that torch's present precision for fp32 products can explain."""
    like = {"high": torch.float16, "medium": torch.bfloat16}
    return tolerance(like.get(matmul_precision(), torch.float32))


def take_seal(scan: ModelScan, bases: Mapping[Site, Tensor]) -> Seal:
    subjects = list(_subjects(scan, bases))
    skipped = (() if s.bases else scan.tokens.free.get(s.tensor, ()) for s in subjects)
    found = _read(scan, subjects, [(s.rows, own) for s, own in zip(subjects, skipped, strict=True)])
    return {s.name: reading for s, (reading, _) in zip(subjects, found, strict=True)}


def unchecked(seal: Seal, scan: ModelScan) -> list[str]:
    """Return the tensors that are quantised or offloaded either now or in the seal, but not both.

    One reading is of the whole tensor and the other of its adapters, so they cannot be compared.
    """
    forms = _forms(scan).items()
    return [
        own.removesuffix(_ADAPTERS) for own, other in forms if own not in seal and other in seal
    ]


def needs_completing(seal: Seal, scan: ModelScan) -> bool:
    """Return whether `completed` would change the seal."""
    return bool(seal and (unchecked(seal, scan) or _outdated(seal, scan)))


def completed(seal: Seal, scan: ModelScan, bases: Mapping[Site, Tensor]) -> Seal:
    """Return the seal with readings for what is `unchecked`, less those that steps outdate."""
    names, outdated = reading_names(unchecked(seal, scan)), _outdated(seal, scan)
    new = {n: r for n, r in take_seal(scan, bases).items() if n in names} if names else {}
    return new | {name: reading for name, reading in seal.items() if name not in outdated}


def _outdated(seal: Seal, scan: ModelScan) -> set[str]:
    """Return the readings of adapters alone whose tensors are now plain, and so may change."""
    return {other for other in _forms(scan).values() if other.endswith(_ADAPTERS) and other in seal}


def _forms(scan: ModelScan) -> dict[str, str]:
    """Map the name of each reading that can be taken now to its name in the other form."""
    names = [site.name + _ADAPTERS if site.is_opaque else site.name for site in scan.sites]
    names += [subject.name for subject in _held_subjects(scan)]
    return {n: n.removesuffix(_ADAPTERS) if n.endswith(_ADAPTERS) else n + _ADAPTERS for n in names}


def without_new_rows(seal: Seal, scan: ModelScan) -> Seal:
    """Return the seal without the part of the rows that have been set free since it was taken."""
    for subject in _held_subjects(scan) if scan.tokens.free else ():
        then, free = seal.get(subject.name), scan.tokens.free.get(subject.tensor, ())
        if then and (new := {row for row in free if row < then.rows} - set(then.skipped)):
            skipped = tuple(sorted([*then.skipped, *new]))
            spans = [(then.rows, then.skipped), (then.rows, skipped)]
            (before, _), (after, _) = _read(scan, [subject] * 2, spans)
            values = then.values + after.values - before.values
            seal = {**seal, subject.name: then._replace(values=values, skipped=skipped)}
    return seal


def widened(seal: Seal, tolerances: Mapping[str, float]) -> Seal:
    """Return the seal with at least these tolerances, as rounding leaves a lasting mark."""
    return {
        name: reading._replace(tolerance=max(reading.tolerance, tolerances.get(name, 0.0)))
        for name, reading in seal.items()
    }


def reading_names(layers: Iterable[str]) -> set[str]:
    """Return the names that these layers' readings may have: their own, a stack's, or adapters'."""
    return {own for name in layers for own in (name, name + _ADAPTERS, re.sub(r":\d+$", "", name))}


def lost(seal: Seal, model: nn.Module, layers: Iterable[str]) -> list[str]:
    """Return the sealed tensors that the model has lost, or now computes, as pruning has it do.

    Whole `layers` may leave the model, as a head that is swapped out does, and so may adapters.
    """
    modules = dict(named_modules(model))
    present = {
        joined(path, name)
        for path, module in modules.items()
        for name, _ in chain(
            module.named_parameters(recurse=False, remove_duplicate=False),
            module.named_buffers(recurse=False, remove_duplicate=False),
        )
    }
    sealed_layers = reading_names(layers)
    gone = {name.partition(":")[0] for name in sealed_layers} - modules.keys()

    def is_lost(name: str) -> bool:
        if name in sealed_layers:
            weight = getattr(modules.get(name), "weight", None)
            return isinstance(weight, Tensor) and joined(name, "weight") not in present
        is_of_peft = any(part.startswith(("lora_", "trainable_tokens")) for part in name.split("."))
        name = name.removesuffix(_ADAPTERS)
        return not (name in present or is_of_peft or name.rpartition(".")[0] in gone)

    return list(filter(is_lost, seal))


def compare(
    seal: Seal, scan: ModelScan, bases: Mapping[Site, Tensor], layers: Iterable[str]
) -> tuple[dict[str, float], Seal]:
    """Return each sealed tensor's drift, and the seal widened for any casts.

    `layers` are all that the memory knows, whether or not the model has them now.
    """
    subjects = [_as_sealed(s, seal[s.name]) for s in _subjects(scan, bases) if s.name in seal]
    found = _read(scan, subjects, [(seal[s.name].rows, seal[s.name].skipped) for s in subjects])
    drifts, tolerances = {}, {}
    for subject, (now, scale) in zip(subjects, found, strict=True):
        then = seal[subject.name]
        drifts[subject.name] = drift = _drift(then, now, scale)
        tolerances[subject.name] = now.tolerance
        if drift > max(then.tolerance, now.tolerance) and not subject.is_opaque:
            tolerances[subject.name] = _tolerance_of_values(subject.tensor)
    missing = {name: reading for name, reading in seal.items() if name not in drifts}
    drifts |= dict.fromkeys(lost(missing, scan.model, layers) if missing else (), math.inf)
    return drifts, widened(seal, tolerances)


def _as_sealed(subject: _Subject, then: Reading) -> _Subject:
    """Leave out columns that a held tensor has gained, as a bias for new tokens does."""
    has_grown = subject.columns > then.columns and not (subject.bases or subject.adapted)
    if has_grown and not is_dtensor(subject.tensor):
        return subject._replace(tensor=subject.tensor.detach()[..., : then.columns])
    return subject


def _drift(then: Reading, now: Reading, scale: float) -> float:
    if now.columns != then.columns or now.rows < then.rows:
        return math.inf
    if not (then.values.isfinite().all() and now.values.isfinite().all()):
        return math.inf if then.values.isfinite().all() else 0.0
    # W M may be nearly 0, and its rounding follows the size of all of W.
    size = max(float(then.values.norm()), scale)
    return float((now.values - then.values).norm()) / size if size else 0.0


def _tolerance_of_values(tensor: Tensor) -> float:
    """Return the tolerance of the coarsest dtype that holds the values, as after a round trip."""
    values = local_part(tensor).detach()
    held_by = (dtype for dtype in _TOLERANCES if bool((values.to(dtype) == values).all()))
    return tolerance(next(held_by, values.dtype))


def _subjects(scan: ModelScan, bases: Mapping[Site, Tensor]) -> Iterator[_Subject]:
    around: defaultdict[object, list[Any]] = defaultdict(list)
    for layer in chain.from_iterable(scan.adapted.values()):
        around[adapted_slot(layer)[0]].append(layer)
    for members in stacked(scan.sites):
        site, own = members[0], [bases[member] for member in members]
        adapted = scan.adapted.get(site.weight, ())
        if site.is_opaque:
            module: Any = site.modules[0]
            shape = (
                getattr(module, "out_features", None) or site.weight.numel() // site.width,
                site.width,
            )
            blank = torch.zeros((), device="meta").expand(shape[:: 1 if site.region.dim else -1])
            yield _Subject(site.name + _ADAPTERS, blank, site.region, own, around[module], True)
        elif members[1:]:
            yield _Subject(
                site.stack_name, site.weight, site.region._replace(rows=None), own, adapted
            )
        else:  # The adapter of an embedding that is tied to this layer adds nothing here.
            adapted = [layer for layer in adapted if not _is_of_embedding(layer)]
            yield _Subject(site.name, site.weight, site.region, own, adapted)
    yield from _held_subjects(scan)


def _held_subjects(scan: ModelScan) -> Iterator[_Subject]:
    held: dict[str, Tensor] = {h.name: h.parameter for h in scan.held if h.reason != OPAQUE}
    held |= {r.name: r.weight for r in scan.tokens.learning if len(r.free) < len(r.weight)}
    held |= {name: getattr(*slot) for name, slot in scan.buffers.items()}
    has_site = {site.weight for site in scan.sites}
    for name, tensor in held.items():
        region = Region(max(1, tensor.ndim - 1))
        if tensor.is_meta:  # An empty reading shows later that the seal has yet to cover it.
            yield _Subject(name + _ADAPTERS, tensor, region, is_opaque=True)
        elif is_plain(tensor):
            adapted = scan.adapted.get(tensor, ())
            if tensor in has_site:  # The site answers for the adapters of its own layer.
                adapted = list(filter(_is_of_embedding, adapted))
            yield _Subject(name, tensor, region, (), adapted)


def _is_of_embedding(layer: Any) -> bool:
    return isinstance(adapted_slot(layer)[0], nn.Embedding)


@torch.no_grad()
def _read(
    scan: ModelScan, subjects: list[_Subject], spans: list[tuple[int, tuple[int, ...]]]
) -> list[tuple[Reading, float]]:
    """Return each subject's reading, and the norm that random directions would have given it.

    A span is a number of rows, and those among them that are left out.
    """
    if scan.is_sharded:
        fsdp.reshard(scan.model)
    terms, partial_sums = [], []
    for subject, (count, skipped) in zip(subjects, spans, strict=True):
        left = _random(b"left", count)
        if skipped:
            left = (
                left
                * ~torch.isin(
                    torch.arange(count, device="cpu"), torch.tensor(skipped, device="cpu")
                )[:, None]
            )
        right = _right(subject)
        tensors = [] if subject.is_opaque else [subject.tensor]
        deltas = (delta for layer in subject.adapted for delta in active_deltas(layer))
        own = []
        for tensor in chain(tensors, (delta for delta in deltas if not delta.is_meta)):
            own.append((sums := _local_sums(tensor, subject.region, left, right), tensor.dtype))
            if split := whole_split(tensor):
                partial_sums.append((split, sums))
        terms.append((own, right.square().sum() / len(right)))
    sum_terms_(partial_sums)
    found = []
    for subject, (_, skipped), (own, right_energy) in zip(subjects, spans, terms, strict=True):
        total = sum((sums.cpu() for sums, _ in own), _NO_SUMS)
        energy = SHAPE[0] * float(total[-1]) * float(right_energy) / max(1, subject.columns)
        allowed = max((tolerance(dtype) for _, dtype in own), default=_FULL_TOLERANCE)
        reading = Reading(total[:-1].view(SHAPE), subject.rows, subject.columns, allowed, skipped)
        found.append((reading, energy**0.5))
    return found


def _right(subject: _Subject) -> Tensor:
    """Return R, or M ω, for each member of the subject."""
    if not subject.bases:
        return _random(b"right", subject.columns)[None]
    bases = to_fp64(padded(subject.bases))
    return bases @ _random(b"right", bases.shape[2]).to(bases.device)


def _local_sums(tensor: Tensor, region: Region, left: Tensor, right: Tensor) -> Tensor:
    """Return this process's part of Lᵀ W R over the rows that L has, and then of ‖W‖²."""
    values = local_part(tensor).detach()
    indices, shape = axis_indices(tensor), list(region.shape(tensor))
    if region.rows:
        bounds = torch.tensor(region.rows, device="cpu")
        first, end = torch.searchsorted(indices[0], bounds).tolist()
        values, indices[0] = values[first:end], indices[0][first:end] - region.rows[0]
    across = [axis for axis in region.axes(tensor) if axis < tensor.ndim]
    down = [axis for axis in range(tensor.ndim) if axis not in across]
    at_row, at_column = (_flat(indices, shape, axes) for axes in (down, across))
    matrix = values.permute([*down, *across]).reshape(len(at_row), len(at_column))
    at_row = at_row[at_row < len(left)]
    sums = to_fp64(matrix[:0]).new_zeros(math.prod(SHAPE) + 1)
    right = right.to(sums.device)[:, at_column.to(sums.device)]
    members = at_row // max(1, math.prod(shape[axis] for axis in down) // len(right))
    step = max(1, _ELEMENTS_AT_ONCE // max(1, len(at_column)))
    for first in range(0, len(at_row), step):
        rows, own = at_row[first : first + step], members[first : first + step]
        # A mask may hold infinities.
        part = to_fp64(matrix[first : first + len(rows)]).nan_to_num(math.nan, 0, 0)
        if own[0] == own[-1]:
            responses = part @ right[int(own[0])]
        else:
            responses = torch.bmm(part[:, None], right[own.to(right.device)])[:, 0]
        sums[:-1] += (left[rows].to(sums.device).T @ responses).flatten()
        sums[-1] += torch.linalg.vector_norm(part) ** 2
    return sums


def _flat(indices: list[Tensor], shape: list[int], axes: list[int]) -> Tensor:
    flat = torch.zeros(1, dtype=torch.int64, device="cpu")
    for axis in axes:
        flat = (flat[:, None] * shape[axis] + indices[axis]).flatten()
    return flat


@lru_cache(maxsize=32)
def _random(side: bytes, count: int) -> Tensor:
    """Return numbers of variance 1 that never change. A longer table begins with a shorter one."""
    columns = SHAPE[side == b"right"]
    stream = bytearray(shake_128(b"gpm_fast seal " + side).digest(count * columns + 1))
    numbers = torch.frombuffer(stream, dtype=torch.uint8)[:-1].view(count, columns)
    return (numbers.double() - 127.5) / 73.9


def warn_of_unchecked(seal: Seal, scan: ModelScan) -> None:
    if names := unchecked(seal, scan):
        warn(
            CoverageWarning,
            f"{some(names)} cannot be checked: the seal was taken with the weights in another "
            "form (quantised, offloaded or plain). Verify on the model as it was recorded; on this "
            "one, drift counts from the first step after an attach, or from gpm.reanchor()",
        )


def warn_of_drift(drifts: Mapping[str, float], seal: Seal, scan: ModelScan) -> None:
    drifted = [name for name, drift in drifts.items() if drift > seal[name].tolerance]
    if not drifted:
        return
    drifted.sort(key=lambda name: -drifts[name])
    causes = []
    if any(math.isinf(drifts[name]) for name in drifted):
        causes.append(
            "A drift of inf means a NaN, a new shape, or a tensor that is gone or is now computed, "
            "as under torch.nn.utils.prune."
        )
    if any(name not in scan.buffers for name in drifted):
        causes.append(
            "The likely cause is a change outside an attached optimiser's step (another optimiser, "
            "decay, clamping, pruning, quantising, a step that was cut short), or weights that do "
            "not belong to this memory. Attach every optimiser, and call gpm.restore_weights() "
            "after your own changes."
        )
    if any(name in scan.buffers for name in drifted):
        causes.append(
            "A buffer is likely updated by its module's forward call, or by update_bn: turn that "
            "off, or exclude it."
        )
    listed = some([f"{name or '(the model)'} (by {drifts[name]:.2g})" for name in drifted])
    warn(
        DriftWarning,
        f"{listed} drifted since the last recording, so protected outputs have changed. "
        f"{' '.join(causes)} Go back to a checkpoint, or accept the change with gpm.reanchor().",
    )
