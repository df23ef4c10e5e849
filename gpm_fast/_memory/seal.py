"""The seal: a `Reading` for each protected tensor, which shows later whether it has drifted."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpm_fast._distributed.dtensor import is_dtensor, local_part
from gpm_fast._memory.readings import Reading, Subject, drift, read
from gpm_fast._memory.tolerances import HALF_TOLERANCES, tolerance
from gpm_fast._model.layers.parts import Region, is_plain
from gpm_fast._model.names import joined, named_modules
from gpm_fast._model.peft import adapted_slot, is_adapter_name
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import Reason, Site, stacked
from gpm_fast._warnings import CoverageWarning, DriftWarning, some, warn

_ADAPTERS = ":adapters"  # This ends the name of a reading that leaves out the tensor's own values.

Seal = Mapping[str, Reading]


class Comparison(NamedTuple):
    drifts: dict[str, float]
    drifted: list[str]  # Rounding does not explain the drifts of these.
    seal: Seal  # It allows from now on for any cast that was found.


def take_seal(scan: ModelScan, bases: Mapping[Site, Tensor]) -> Seal:
    subjects = list(_subjects(scan, bases))
    skipped = (() if s.bases else scan.tokens.free.get(s.tensor, ()) for s in subjects)
    found = read(scan, subjects, [(s.rows, own) for s, own in zip(subjects, skipped, strict=True)])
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
            (before, _), (after, _) = read(scan, [subject] * 2, spans)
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
        name = name.removesuffix(_ADAPTERS)
        return not (name in present or is_adapter_name(name) or name.rpartition(".")[0] in gone)

    return list(filter(is_lost, seal))


def compare(
    seal: Seal, scan: ModelScan, bases: Mapping[Site, Tensor], layers: Iterable[str]
) -> Comparison:
    """Compare the model with its seal.

    `layers` are all that the memory knows, whether or not the model has them now.
    """
    subjects = [_as_sealed(s, seal[s.name]) for s in _subjects(scan, bases) if s.name in seal]
    found = read(scan, subjects, [(seal[s.name].rows, seal[s.name].skipped) for s in subjects])
    drifts, drifted, tolerances = {}, [], {}
    for subject, (now, adapters) in zip(subjects, found, strict=True):
        name, then = subject.name, seal[subject.name]
        drifts[name], has_drifted = drift(subject, then, now, adapters)
        if has_drifted and not subject.is_opaque:
            now = now._replace(tolerance=max(now.tolerance, _tolerance_of_values(subject.tensor)))
            _, has_drifted = drift(subject, then, now, adapters)
        tolerances[name] = now.tolerance
        drifted += [name] * has_drifted
    missing = {name: reading for name, reading in seal.items() if name not in drifts}
    gone = lost(missing, scan.model, layers) if missing else []
    drifts |= dict.fromkeys(gone, math.inf)
    return Comparison(drifts, drifted + gone, widened(seal, tolerances))


def _as_sealed(subject: Subject, then: Reading) -> Subject:
    """Leave out columns that a held tensor has gained, as a bias for new tokens does."""
    has_grown = subject.columns > then.columns and not (subject.bases or subject.adapted)
    if has_grown and not is_dtensor(subject.tensor):
        return subject._replace(tensor=subject.tensor.detach()[..., : then.columns])
    return subject


def _tolerance_of_values(tensor: Tensor) -> float:
    """Return the tolerance of the coarsest dtype that holds the values, as after a round trip."""
    values = local_part(tensor).detach()
    held_by = (dtype for dtype in HALF_TOLERANCES if bool((values.to(dtype) == values).all()))
    return tolerance(next(held_by, values.dtype))


def _subjects(scan: ModelScan, bases: Mapping[Site, Tensor]) -> Iterator[Subject]:
    around: defaultdict[object, list[Any]] = defaultdict(list)
    for layer in chain.from_iterable(scan.structure.adapted.values()):
        around[adapted_slot(layer)[0]].append(layer)
    for members in stacked(scan.sites):
        site, own = members[0], [bases[member] for member in members]
        adapted = scan.structure.adapted.get(site.weight, ())
        if site.is_opaque:
            module: Any = site.modules[0]
            shape = (
                getattr(module, "out_features", None) or site.weight.numel() // site.width,
                site.width,
            )
            blank = torch.zeros((), device="meta").expand(shape[:: 1 if site.region.dim else -1])
            yield Subject(site.name + _ADAPTERS, blank, site.region, own, around[module], True)
        elif members[1:]:
            yield Subject(
                site.stack_name, site.weight, site.region._replace(rows=None), own, adapted
            )
        else:  # The adapter of an embedding that is tied to this layer adds nothing here.
            adapted = [layer for layer in adapted if not _is_of_embedding(layer)]
            yield Subject(site.name, site.weight, site.region, own, adapted)
    yield from _held_subjects(scan)


def _held_subjects(scan: ModelScan) -> Iterator[Subject]:
    has_site = {site.weight for site in scan.sites}
    for own in scan.tensors:
        name, tensor = own.name, own.tensor
        is_all_free = own.free_rows and len(own.free_rows) == len(tensor)
        if own.sites or own.reason is Reason.OPAQUE or is_all_free:
            continue
        region = Region(max(1, tensor.ndim - 1))
        if tensor.is_meta:  # An empty reading shows later that the seal has yet to cover it.
            yield Subject(name + _ADAPTERS, tensor, region, is_opaque=True)
        elif is_plain(tensor):
            adapted = scan.structure.adapted.get(tensor, ())
            if tensor in has_site:  # The site answers for the adapters of its own layer.
                adapted = list(filter(_is_of_embedding, adapted))
            yield Subject(name, tensor, region, (), adapted)


def _is_of_embedding(layer: Any) -> bool:
    return isinstance(adapted_slot(layer)[0], nn.Embedding)


def warn_of_unchecked(seal: Seal, scan: ModelScan) -> None:
    if names := unchecked(seal, scan):
        warn(
            CoverageWarning,
            f"{some(names)} cannot be checked: the seal was taken with the weights in another "
            "form (quantised, offloaded or plain). Verify on the model as it was recorded; on this "
            "one, drift counts from the first step after an attach, or from gpm.reanchor()",
        )


def warn_of_drift(comparison: Comparison, scan: ModelScan) -> None:
    drifts = comparison.drifts
    if not (drifted := sorted(comparison.drifted, key=lambda name: -drifts[name])):
        return
    causes, buffers = [], scan.structure.buffers
    if any(math.isinf(drifts[name]) for name in drifted):
        causes.append(
            "A drift of inf means a NaN, a new shape, or a tensor that is gone or is now computed, "
            "as under torch.nn.utils.prune."
        )
    if any(name not in buffers for name in drifted):
        causes.append(
            "The likely cause is a change outside an attached optimiser's step (another optimiser, "
            "decay, clamping, pruning, quantising, a step that was cut short), or weights that do "
            "not belong to this memory. Attach every optimiser, and call gpm.restore_weights() "
            "after your own changes."
        )
    if any(name in buffers for name in drifted):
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
