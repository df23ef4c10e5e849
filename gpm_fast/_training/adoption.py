"""Checks a memory from elsewhere against the model. Only a memory that fits is returned."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from gpm_fast._training.findings import some
from gpm_fast._training.inventory import Inventory
from gpm_fast._training.memory import Entry, Memory, Task
from gpm_fast._training.patterns import near_names
from gpm_fast._training.state import State, sound_basis
from gpm_fast._warnings import CoverageWarning


def loaded(
    source: str, state: State, inventory: Inventory, present: Memory, strict: bool
) -> Memory:
    sites = {name: site for site in inventory.sites for name in site.names}
    unfit = {}
    for name in state.in_use:
        (basis, kind, _), site = state.entries[name], sites.get(name)
        if name not in inventory.layer_names and basis.shape[1]:
            unfit[name] = f"is not in the model as a {kind}{near_names(name, list(sites))}"
        elif site and basis.shape[1] and (kind, len(basis)) != (site.kind, site.width):
            unfit[name] = (
                f"is a {kind} with d = {len(basis)} there, "
                f"but a {site.kind} with d = {site.width} in the model"
            )
    if unfit and strict:
        name, cause = next(iter(unfit.items()))
        raise ValueError(
            f"{source} does not fit this model: layer {name!r} {cause}; strict=False leaves out "
            f"the {len(unfit)} that do not fit"
        )
    memory = Memory()
    memory.recordings, memory.bypassed = state.recordings, set(state.bypassed)
    memory.entries = {n: e for n, e in state.entries.items() if not (n in unfit and n in sites)}
    listed = {
        name
        for name, entry in memory.entries.items()
        if name in sites and len(entry.basis) == sites[name].width
    }
    bare = [
        s.label
        for s in inventory.sites
        if listed.isdisjoint(s.names) and s.name not in memory.bypassed
    ]
    if bare and state.recordings:
        message = f"{some(bare)}: {source} has no basis for it; record the old tasks to protect it"
        warnings.warn(message, CoverageWarning, stacklevel=4)
    if present.recordings > state.recordings:
        message = (
            f"{source} has {state.recordings} recordings and replaces a memory of "
            f"{present.recordings}, so the later ones are no longer protected; save after recording"
        )
        warnings.warn(message, CoverageWarning, stacklevel=4)
    return memory


def imported(bases: Any, inventory: Inventory, memory: Memory) -> dict[str, Entry]:
    sites = {name: site for site in inventory.sites for name in site.names}
    if not isinstance(bases, Mapping):
        if not isinstance(bases, list | tuple):
            raise TypeError(f"bases is a {type(bases).__name__}; expected a list or a mapping")
        if len(bases) != len(inventory.sites):
            raise ValueError(
                f"got {len(bases)} bases for {len(inventory.sites)} layers "
                f"({some([site.label for site in inventory.sites])}); exclude the others, or map "
                "names to bases"
            )
        bases = {site.name: basis for site, basis in zip(inventory.sites, bases, strict=True)}
    entries: dict[str, Entry] = {}
    for name, given in bases.items():
        if name not in sites:
            raise ValueError(f"{name!r} is no projected layer{near_names(str(name), list(sites))}")
        site = sites[name]
        basis = sound_basis(
            site.label, torch.tensor(given.copy()) if isinstance(given, np.ndarray) else given
        )
        if len(basis) != site.width:
            raise ValueError(f"{site.label}: basis has {len(basis)} rows; expected {site.width}")
        old = memory.entry(site)
        if old.basis.shape[1]:
            raise ValueError(f"{site.label} has a basis already, which an import would lose")
        task = Task(memory.recordings + 1, basis.shape[1], 0, 0.0, "imported")
        entries |= dict.fromkeys(site.names, Entry(basis, site.kind, (*old.history, task)))
    bare = [
        s for s in inventory.sites if s.name not in entries and not memory.entry(s).basis.shape[1]
    ]
    if bare:
        cause = "no basis was given, so nothing is protected there; import or record one"
        warnings.warn(f"{some([s.label for s in bare])}: {cause}", CoverageWarning, stacklevel=3)
    return entries
