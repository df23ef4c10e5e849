"""Checks that a loaded memory, or imported bases, fit the model."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch

from gpm_fast._memory.balance import Balance, Task
from gpm_fast._memory.format import State, checked_basis
from gpm_fast._memory.memory import Entry, Memory
from gpm_fast._memory.seal import lost, reading_names
from gpm_fast._model.layers.found import layer_name
from gpm_fast._model.names import near_names
from gpm_fast._model.scan import ModelScan, classify
from gpm_fast._model.sites import Site
from gpm_fast._warnings import CoverageWarning, some, warn


def loaded(source: str, state: State, scan: ModelScan, present: Memory, strict: bool) -> Memory:
    """Return the state's memory, to replace `present`. Without `strict`, misfits are left out."""
    found = state.memory
    scan = classify(scan.structure, found.facts())
    sites = {name: site for site in scan.sites for name in site.names}
    layers = {*sites, *(use.name for uses in scan.structure.uses.values() for use in uses)}
    # A found weight that is now excluded, quantised or offloaded has no site, and still fits.
    idle = {*scan.structure.excluded, *chain(*scan.structure.parameters.values())}
    idle -= {name for own in scan.candidates for name in own.owners}
    idle_layers = {layer_name(*name.rpartition(".")[::2]) for name in idle & found.layouts.keys()}
    layers.update(n for n in found.entries if not idle_layers.isdisjoint((n, n.rpartition(":")[0])))

    def fits(name: str) -> bool:
        entry, site = found.entries[name], sites.get(name)
        is_alike = not site or (entry.kind, len(entry.basis)) == (site.kind, site.width)
        return not entry.basis.shape[1] or (name in layers and is_alike)

    unfit = [name for name in state.in_use if not fits(name)]
    if unfit and strict:
        name, entry = unfit[0], found.entries[unfit[0]]
        cause = f"is not in the model as a {entry.kind}"
        if site := sites.get(name):
            cause = f"is a {entry.kind} with d = {len(entry.basis)} there, but a {site.kind} with "
        raise ValueError(
            f"{source} does not fit this model: layer {name!r} {cause}"
            f"{f'd = {site.width} in the model' if site else near_names(name, list(sites))}; "
            f"strict=False leaves out the {len(unfit)} that do not fit"
        )
    left_out = sites.keys() & unfit
    entries = {name: entry for name, entry in found.entries.items() if name not in left_out}
    unsealed = reading_names(left_out).union(
        () if strict else lost(found.seal, scan.model, entries)
    )
    listed = {n for n, e in entries.items() if n in sites and len(e.basis) == sites[n].width}
    unprotected = [
        site.label
        for site in scan.sites
        if listed.isdisjoint(site.names) and not site.needs_recording
    ]
    if unprotected and found.recordings:
        cure = "record the old tasks to protect it"
        warn(CoverageWarning, f"{some(unprotected)}: {source} has no basis for it; {cure}")
    if present.recordings > found.recordings:
        warn(
            CoverageWarning,
            f"{source} has {found.recordings} recordings and replaces a memory of "
            f"{present.recordings}, so the later ones are no longer protected; save after "
            "recording",
        )
    return replace(found, entries=entries, seal=found.seal.without(unsealed))


def imported(bases: Any, scan: ModelScan, memory: Memory) -> Memory:
    """Return the memory with these bases, given by name or in order, as one more recording."""
    sites = {name: site for site in scan.sites for name in site.names}
    if not isinstance(bases, Mapping):
        if not isinstance(bases, list | tuple):
            raise TypeError(f"bases is a {type(bases).__name__}; expected a list or a mapping")
        if len(bases) != len(scan.sites):
            raise ValueError(
                f"got {len(bases)} bases for {len(scan.sites)} layers "
                f"({some([site.label for site in scan.sites])}); exclude the others, or map "
                "names to bases"
            )
        bases = {site.name: basis for site, basis in zip(scan.sites, bases, strict=True)}
    entries: dict[Site, Entry] = {}
    guessed = cache(Balance.guessed)
    for name, given in bases.items():
        if name not in sites:
            raise ValueError(f"{name!r} is no projected layer{near_names(str(name), list(sites))}")
        site = sites[name]
        basis = checked_basis(
            site.label, torch.tensor(given.copy()) if isinstance(given, np.ndarray) else given
        )
        if len(basis) != site.width:
            raise ValueError(f"{site.label}: basis has {len(basis)} rows; expected {site.width}")
        old = memory.entry(site)
        if old.basis.shape[1]:
            raise ValueError(f"{site.label} has a basis already, which an import would lose")
        task = Task(memory.recordings + 1, basis.shape[1], 0, 0.0, "imported")
        history = (*old.history, task)
        entries[site] = Entry(basis, site.kind, history, guessed(task.k, history))
    missing = (site for site in scan.sites if site not in entries and not site.needs_recording)
    if unprotected := [site.label for site in missing if not memory.entry(site).basis.shape[1]]:
        cause = "no basis was given, so nothing is protected there; import or record one"
        warn(CoverageWarning, f"{some(unprotected)}: {cause}")
    return replace(memory.with_entries(entries), recordings=memory.recordings + 1)
