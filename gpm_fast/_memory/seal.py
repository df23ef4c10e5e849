"""The seal: a `Reading` for each protected tensor, which shows later whether it has drifted."""

import math
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._memory.readings import Reading, Subject, drift, read
from gpm_fast._memory.tolerances import tolerance_of_values
from gpm_fast._model.layers.parts import Region, is_plain
from gpm_fast._model.names import joined, named_modules
from gpm_fast._model.peft import adapted_slot, is_adapter_name
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sharding import placement_of
from gpm_fast._model.sites import Reason, Site, adapters_of, label_of, stacked
from gpm_fast._warnings import CoverageWarning, DriftWarning, some, warn

_ADAPTERS = adapters_of(
    ""
)  # This ends the name of a reading that leaves out the tensor's own values.
MAX_NORM_CAUSE = (
    "An embedding's max_norm rescales each row at its first lookup. That changes no lookup, but it "
    "does change a head that shares the rows: turn it off there"
)
_CAUSES = (
    "A drift of inf means a NaN, a new shape, or a tensor that is gone or is now computed, as "
    "under torch.nn.utils.prune.",
    "The likely cause is a change outside an attached optimiser's step (another optimiser, decay, "
    "clamping, pruning, quantising, a step that was cut short), or weights that do not belong to "
    "this memory. Attach every optimiser, and call gpm.restore_weights() after your own changes.",
    "A buffer is likely updated by its module's forward call, or by update_bn: turn that off, or "
    "exclude it.",
    f"{MAX_NORM_CAUSE}.",
)


class Seal(dict[str, Reading]):
    """The readings, by name. No method changes a seal; each returns a new one."""

    @classmethod
    def take(cls, scan: ModelScan, bases: Mapping[Site, Tensor]) -> "Seal":
        subjects = list(_subjects(scan, bases))
        spans = [(s.rows, () if s.bases else scan.tokens.free.get(s.tensor, ())) for s in subjects]
        found = zip(subjects, read(scan, subjects, spans), strict=True)
        return cls({subject.name: reading for subject, (reading, _) in found})

    def follow(self, scan: ModelScan) -> "Seal":
        """Leave out the rows of embeddings that have been set free since the seal was taken."""
        seal = Seal(self)
        for subject in _held_subjects(scan) if scan.tokens.free else ():
            then, free = self.get(subject.name), scan.tokens.free.get(subject.tensor, ())
            if then and (new := {row for row in free if row < then.rows} - set(then.skipped)):
                skipped = tuple(sorted([*then.skipped, *new]))
                spans = [(then.rows, then.skipped), (then.rows, skipped)]
                (before, _), (after, _) = read(scan, [subject] * 2, spans)
                values = then.values + after.values - before.values
                seal[subject.name] = then._replace(values=values, skipped=skipped)
        return seal

    def in_other_form(self, scan: ModelScan) -> dict[str, str]:
        """Return the readings of tensors that went from quantised or offloaded to plain, or back.

        One form is of the whole tensor and the other of its adapters alone, so the two cannot be
        compared. Each name maps to that of the reading which can be taken now.
        """
        names = [site.name + _ADAPTERS * site.is_opaque for site in scan.sites]
        names += [subject.name for subject in _held_subjects(scan)]
        forms = {
            n.removesuffix(_ADAPTERS) if n.endswith(_ADAPTERS) else n + _ADAPTERS: n for n in names
        }
        return {
            old: now
            for old, now in forms.items()
            if old in self and (now not in self or old.endswith(_ADAPTERS))
        }

    def completed(self, scan: ModelScan, bases: Mapping[Site, Tensor]) -> "Seal":
        """Seal again each tensor that is in its other form, and drop what steps will outdate."""
        forms = self.in_other_form(scan)
        names = reading_names(
            now.removesuffix(_ADAPTERS) for now in forms.values() if now not in self
        )
        new = {n: r for n, r in Seal.take(scan, bases).items() if n in names} if names else {}
        return Seal(new | self.without({old for old in forms if old.endswith(_ADAPTERS)}))

    def without(self, names: Container[str]) -> "Seal":
        return Seal({name: reading for name, reading in self.items() if name not in names})

    def widened(self, tolerances: Mapping[str, float]) -> "Seal":
        """Allow at least these tolerances, as rounding leaves a lasting mark."""
        widest = {name: max(r.tolerance, tolerances.get(name, 0.0)) for name, r in self.items()}
        return Seal({name: r._replace(tolerance=widest[name]) for name, r in self.items()})

    def check(
        self, scan: ModelScan, bases: Mapping[Site, Tensor], layers: Iterable[str]
    ) -> "Comparison":
        """Compare with the model. `layers` are all that the memory knows, present or not."""
        if not self:
            return Comparison({}, [], self, (), ())
        subjects = [_as_sealed(s, self[s.name]) for s in _subjects(scan, bases) if s.name in self]
        found = read(scan, subjects, [(self[s.name].rows, self[s.name].skipped) for s in subjects])
        drifts, drifted, tolerances = {}, [], {}
        for subject, (now, adapters) in zip(subjects, found, strict=True):
            name, then = subject.name, self[subject.name]
            drifts[name], has_drifted = drift(subject, then, now, adapters)
            if has_drifted and not subject.is_opaque:
                placement = placement_of(subject.tensor)
                of_values = tolerance_of_values(placement.local(placement.master))
                now = now._replace(tolerance=max(now.tolerance, of_values))
                _, has_drifted = drift(subject, then, now, adapters)
            tolerances[name] = now.tolerance
            drifted += [name] * has_drifted
        missing = [name for name in self if name not in drifts]
        gone = lost(missing, scan.model, layers) if missing else []
        drifts |= dict.fromkeys(gone, math.inf)
        seal, tables = self.widened(tolerances), {t.tensor for t in scan.tensors if t.max_norm}
        rescaled = {s.name for s in subjects if s.tensor in tables and not s.max_norm}
        return Comparison(drifts, drifted + gone, seal, scan.structure.buffers, rescaled)

    def warn_of_unchecked(self, scan: ModelScan) -> None:
        forms = self.in_other_form(scan).values()
        if names := [now.removesuffix(_ADAPTERS) for now in forms if now not in self]:
            warn(
                CoverageWarning,
                f"{some(names)} cannot be checked: the seal was taken with the weights in another "
                "form (quantised, offloaded or plain). Verify on the model as it was recorded; on "
                "this one, drift counts from the first step after an attach, or from a reanchor()",
            )


class Comparison(NamedTuple):
    drifts: dict[str, float]
    drifted: list[str]  # Rounding does not explain the drifts of these.
    seal: Seal  # It allows from now on for any cast that was found.
    buffers: Container[str]
    rescaled: Container[str]  # An embedding's `max_norm` changes the readings of these.

    def warn_of_drift(self) -> None:
        drifts, drifted = self.drifts, sorted(self.drifted, key=lambda name: -self.drifts[name])
        applies = (
            any(math.isinf(drifts[name]) for name in drifted),
            any(name not in self.buffers and name not in self.rescaled for name in drifted),
            any(name in self.buffers for name in drifted),
            any(name in self.rescaled for name in drifted),
        )
        if drifted:
            listed = some([f"{label_of(name)} (by {drifts[name]:.2g})" for name in drifted])
            warn(
                DriftWarning,
                f"{listed} drifted since the last recording, so protected outputs have changed. "
                f"{' '.join(compress(_CAUSES, applies))} Go back to a checkpoint, or accept the "
                "change with gpm.reanchor().",
            )


def reading_names(layers: Iterable[str]) -> set[str]:
    """Return the names that these layers' readings may have: their own, a stack's, or adapters'."""
    return {own for name in layers for own in (name, name + _ADAPTERS, re.sub(r":\d+$", "", name))}


def lost(seal: Iterable[str], model: nn.Module, layers: Iterable[str]) -> list[str]:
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
            path, key, *_ = *name.split(":"), "weight"
            weight = getattr(modules.get(path), key, None)
            return isinstance(weight, Tensor) and joined(path, key) not in present
        name = name.removesuffix(_ADAPTERS)
        return not (name in present or is_adapter_name(name) or name.rpartition(".")[0] in gone)

    return list(filter(is_lost, seal))


def _as_sealed(subject: Subject, then: Reading) -> Subject:
    """Leave out columns that a held tensor has gained, as a bias for new tokens does."""
    if subject.max_norm and then.scales.isnan().any():  # Format 2 has sealed the rows as they were.
        subject = subject._replace(max_norm=None)
    has_grown = subject.columns > then.columns and not (subject.bases or subject.adapted)
    if has_grown and not placement_of(subject.tensor).is_sharded:
        return subject._replace(tensor=subject.tensor.detach()[..., : then.columns])
    return subject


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
                getattr(module, "out_features", None) or site.placement.shape.numel() // site.width,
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
        name, tensor, shape = own.name, own.tensor, shape_of(own.tensor)
        is_all_free = own.free_rows and len(own.free_rows) == shape[0]
        if own.sites or own.reason is Reason.OPAQUE or is_all_free:
            continue
        region = Region(max(1, len(shape) - 1))
        if tensor.is_meta:  # An empty reading shows later that the seal has yet to cover it.
            yield Subject(name + _ADAPTERS, tensor, region, is_opaque=True)
        elif is_plain(tensor):
            adapted = scan.structure.adapted.get(tensor, ())
            if tensor in has_site:  # The site answers for the adapters of its own layer.
                adapted = list(filter(_is_of_embedding, adapted))
            max_norm = own.max_norm if own.is_rescaled_unseen else None
            yield Subject(name, tensor, region, (), adapted, max_norm=max_norm)


def _is_of_embedding(layer: Any) -> bool:
    return isinstance(adapted_slot(layer)[0], nn.Embedding)
