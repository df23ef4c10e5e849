"""The memory as plain data and tensors: what `state_dict()` gives, and what a file holds."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._distributed.replicas import checksum
from gpm_fast._linalg import orthonormalize
from gpm_fast._memory import seal
from gpm_fast._memory.balance import Balance, Task
from gpm_fast._memory.memory import Entry, Memory
from gpm_fast._memory.migrate import to_present_format
from gpm_fast._memory.readings import SHAPE, Reading, unknown_scales
from gpm_fast._memory.settings import MemorySettings
from gpm_fast._memory.tolerances import tolerance
from gpm_fast._model.scan import ModelScan
from gpm_fast._projection.checks import ORTHONORMAL_ENOUGH, check_orthonormal

FORMAT = "gpm_fast.memory"
VERSION = 3
_WIDEST = 2**40  # An empty basis takes no room in a file, however many rows it claims.

ParameterCounts = dict[str, dict[str, int]]
"""For "all" parameters and the "trainable" ones: how many are projected, held still, excluded."""


class State(NamedTuple):
    """A memory, and what a report needs to know of the model that it was saved from."""

    memory: Memory
    in_use: list[str]  # The other entries belong to layers that had left the model.
    held_still: dict[str, str]
    running_statistics: list[str]
    excluded: list[str]
    parameters: ParameterCounts  # It is empty if a file did not state them.


def capture(memory: Memory, scan: ModelScan, settings: MemorySettings) -> State:
    present = {n: memory.entry(site) for site in scan.sites for n in site.names}
    absent = {name: entry for name, entry in memory.entries.items() if name not in present}
    held = {held.name: held.reason for held in scan.held}
    held |= {r.name: f"all rows but {len(r.free)} new ones" for r in scan.tokens.learning}
    whole = replace(memory, entries=present | absent, settings=settings)
    counts = _count_parameters(scan)
    return State(whole, list(present), held, list(scan.norms), list(scan.excluded), counts)


def _count_parameters(scan: ModelScan) -> ParameterCounts:
    treatments: dict[Tensor, str] = {site.weight: "projected" for site in scan.projected()}
    treatments |= {held.parameter: "held still" for held in scan.held}
    treatments |= {rows.weight: "held still" for rows in scan.tokens.learning}
    treatments |= dict.fromkeys(scan.excluded.values(), "excluded")
    counts = {
        scope: dict.fromkeys(("projected", "held still", "excluded"), 0)
        for scope in ("all", "trainable")
    }
    for parameter, treatment in treatments.items():
        # A 4-bit weight's own shape is that of its packed bytes.
        shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
        size = prod(shape or parameter.shape)
        counts["all"][treatment] += size
        counts["trainable"][treatment] += size * parameter.requires_grad
    return counts


def as_dict(state: State, dtype: torch.dtype | None = None) -> dict[str, Any]:
    memory, keys = state.memory, dict[int, str]()
    bases, layers, in_use = {}, {}, set(state.in_use)
    balances, tensors, balance_keys = {}, {}, dict[Balance, str]()
    anchor_keys = dict[int, str]()
    for name, (basis, kind, history, balance, anchor) in memory.entries.items():
        key = keys.setdefault(id(basis), f"basis.{len(keys)}")
        if key not in bases:
            options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
            bases[key] = basis.to("cpu", dtype or basis.dtype, **options)
        layers[name] = {"basis": key, "kind": kind, "width": len(basis), "in_use": name in in_use}
        layers[name]["history"] = [task._asdict() for task in history]
        if anchor is not None:
            key = anchor_keys.setdefault(id(anchor), f"anchor.{len(anchor_keys)}")
            layers[name]["anchor"], tensors[key] = key, anchor.to(dtype or anchor.dtype)
        key = balance_keys.setdefault(balance, f"energies.{len(balance_keys)}")
        layers[name]["energies"] = key
        if key not in balances:
            balances[key], tensors[key], tensors[f"{key}.tasks"] = balance.as_data()
    readings = dict(memory.seal or {})
    if dtype == torch.bfloat16:  # Rounding a basis moves its layer's response.
        for name in seal.reading_names(layers) & readings.keys():
            own = readings[name]
            scales = own.scales + unknown_scales(len(own.scales))
            allowed = max(own.tolerance, tolerance(dtype))
            readings[name] = own._replace(scales=scales, tolerance=allowed)
    if readings:
        tensors["seal"] = torch.cat([reading.values for reading in readings.values()])
        tensors["seal.scales"] = torch.cat([reading.scales for reading in readings.values()])
    return {
        "format": FORMAT,
        "version": VERSION,
        "recordings": memory.recordings,
        "settings": memory.settings._asdict(),
        "layers": layers,
        "energies": balances,
        "bypassed": sorted(memory.bypassed),
        "embedding_sizes": dict(memory.embedding_sizes),
        "seal": [[n, *r[2:5], *r.skipped] for n, r in readings.items()] or None,
        "seal_members": [len(reading.values) for reading in readings.values()],
        **{name: getattr(state, name) for name in State._fields[2:]},
        "bases": bases,
        "tensors": tensors,
    }


def identity(state: State, dtype: torch.dtype | None) -> str:
    """Return a text that is equal for states that give the same file."""
    memory = state.memory
    entries = [
        (n, f"{checksum(basis):.4g}", kind, history, balance.weight, anchor is None)
        for n, (basis, kind, history, balance, anchor) in memory.entries.items()
    ]
    readings = [(n, f"{r.values.norm():.6g}", r[2:]) for n, r in (memory.seal or {}).items()]
    own = (memory.recordings, memory.settings, sorted(memory.bypassed))
    everything = (entries, readings, own, state[1:], dtype)
    return sha256(repr(everything).encode()).hexdigest()


def check_header(source: str, format_name: object, version: object) -> None:
    if format_name != FORMAT:
        raise ValueError(f"{source} is not a gpm_fast memory")
    if type(version) is not int or version < 1:
        raise ValueError(f"{source} is damaged: its format version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"{source} has format version {version}, and this gpm_fast reads up to {VERSION}; "
            "install a newer one"
        )


def from_dict(source: str, data: object) -> State:
    data = data if isinstance(data, Mapping) else {}
    check_header(source, data.get("format"), data.get("version"))
    where = "its description"
    try:
        data = to_present_format(data)
        guessed = cache(Balance.guessed)  # Layers that share a basis must share the guess too.
        recordings = _typed(data["recordings"], int)
        entries, in_use, bases, balances, anchors = {}, [], {}, {}, {}
        for name, layer in _typed(data["layers"], dict).items():
            where, key = f"layer {name!r}", layer["basis"]
            if key not in bases:
                bases[key] = sound_basis(where, data["bases"][key])
            if len(bases[key]) != layer["width"]:
                raise ValueError(f"its basis has {len(bases[key])} rows, not {layer['width']}")
            if not 0 < len(bases[key]) <= _WIDEST:
                raise ValueError(f"its width is {len(bases[key])}")
            if bases[key].shape[1] and recordings < 1:
                raise ValueError("it has a basis, but nothing was recorded")
            history = tuple(map(_task, layer["history"]))
            own = layer.get("energies")
            rank = bases[key].shape[1]
            if own is not None and (own, rank) not in balances:
                parts = data["energies"][own], *(data["tensors"][own + s] for s in ("", ".tasks"))
                balances[own, rank] = Balance.from_data(where, rank, *parts)
            kind = _typed(layer["kind"], str)
            balance = guessed(rank, history) if own is None else balances[own, rank]
            if (own := layer.get("anchor")) is not None and (own, rank) not in anchors:
                anchors[own, rank] = _anchor(data["tensors"][own], rank)
            anchor = anchors.get((own, rank))
            entries[_typed(name, str)] = Entry(bases[key], kind, history, balance, anchor)
            in_use += [name] * _typed(layer["in_use"], bool)
        where = "its description"
        held = {_typed(k, str): _typed(v, str) for k, v in _typed(data["held_still"], dict).items()}
        bypassed, norms, excluded = (
            [_typed(name, str) for name in _typed(data[key], list)]
            for key in ("bypassed", "running_statistics", "excluded")
        )
        counts = {
            _typed(scope, str): {
                _typed(k, str): _typed(n, int) for k, n in _typed(own, dict).items()
            }
            for scope, own in _typed(data["parameters"], dict).items()
        }
        sizes = _typed(data["embedding_sizes"], dict)
        sizes = {_typed(name, str): _typed(size, int) for name, size in sizes.items()}
        where = "its settings"
        settings = MemorySettings(**_typed(data["settings"], dict)).checked()
        where = "its seal"
        readings = _seal(data)
    except (LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{source} is damaged: {where}: {cause.removeprefix(f'{where}: ')}"
        ) from error
    memory = Memory(recordings, entries, frozenset(bypassed), readings, sizes, settings)
    return State(memory, in_use, held, norms, excluded, counts)


def sound_basis(label: str, basis: Tensor) -> Tensor:
    """Return a copy in fp32 or better, made orthonormal again if it was rounded."""
    error = check_orthonormal(label, basis)
    dtype = torch.promote_types(basis.dtype, torch.float32)
    exact = basis.detach() if error <= ORTHONORMAL_ENOUGH else orthonormalize(basis)
    return exact.to(dtype, copy=True)


def _anchor(values: object, rank: int) -> Tensor:
    anchor: Tensor = _typed(values, Tensor)
    if anchor.ndim != 2 or anchor.shape[1] != rank:
        raise ValueError(f"its anchor has shape {tuple(anchor.shape)}, but k is {rank}")
    return anchor.detach().to("cpu", torch.float32, copy=True)


def _seal(data: Mapping[str, Any]) -> seal.Seal | None:
    if not data["seal"]:
        return None
    members = [_typed(count, int) for count in data["seal_members"]]
    scales = _typed(data["tensors"]["seal.scales"], Tensor)
    values = _typed(data["tensors"]["seal"], Tensor)
    shapes = (sum(members), *SHAPE), (sum(members), 2)
    if min(members) < 1 or (values.shape, scales.shape) != shapes:
        raise ValueError(f"its numbers have shapes {tuple(values.shape)} and {tuple(scales.shape)}")
    parts = (x.to("cpu", torch.float64, copy=True).split(members) for x in (values, scales))
    return {
        _typed(name, str): Reading(
            own_values,
            own_scales,
            _typed(m, int),
            _typed(n, int),
            _typed(limit, float),
            tuple(_typed(row, int) for row in rows),
        )
        for own_values, own_scales, (name, m, n, limit, *rows) in zip(
            *parts, data["seal"], strict=True
        )
    }


def _task(data: Mapping[str, Any]) -> Task:
    return Task(*(_typed(data[name], kind) for name, kind in Task.__annotations__.items()))


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {value!r:.40} where a {kind.__name__} belongs")
    return value
