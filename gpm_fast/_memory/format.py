"""The memory as plain data and tensors: what `state_dict()` gives, and what a file holds."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from hashlib import sha256
from math import prod
from typing import Any, NamedTuple, TypeVar, get_args, get_origin

import torch
from torch import Tensor

from gpm_fast._bases.privacy import Privacy
from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._distributed.group import checksum
from gpm_fast._linalg import orthonormalize
from gpm_fast._memory import seal
from gpm_fast._memory.balance import Balance, Task
from gpm_fast._memory.memory import Entry, Memory, MemorySettings
from gpm_fast._memory.migrate import to_present_format
from gpm_fast._memory.readings import SHAPE, Reading, unknown_scales
from gpm_fast._memory.tolerances import tolerance
from gpm_fast._model.layers.found import Layout
from gpm_fast._model.scan import ModelScan
from gpm_fast._projection.checks import ORTHONORMAL_ENOUGH, check_orthonormal

FORMAT = "gpm_fast.memory"
VERSION = 3
_MAX_WIDTH = 2**40  # An empty basis takes no room in a file, so it could claim any width.

T = TypeVar("T")
ParameterCounts = dict[str, dict[str, int]]
"""How many of "all" and of the "trainable" parameters are projected, held still and excluded."""


class State(NamedTuple):
    """What is saved: a memory, and what a report needs to know of its model."""

    memory: Memory
    in_use: list[str]  # The other entries belong to layers that had left the model.
    held_still: dict[str, str]
    running_statistics: list[str]
    excluded: list[str]
    parameters: ParameterCounts  # It is empty if a file did not state them.


_FOR_THE_REPORT = State._fields[2:]


def capture(memory: Memory, scan: ModelScan, settings: MemorySettings) -> State:
    """Return the state to save, which has an entry for each layer that the model has now."""
    present = {n: memory.entry(site) for site in scan.sites for n in site.names}
    absent = {name: entry for name, entry in memory.entries.items() if name not in present}
    held = {own.name: str(own.reason) for own in scan.tensors if own.reason}
    whole = replace(memory, entries=present | absent, settings=settings)
    counts = _count_parameters(scan)
    return State(
        whole,
        list(present),
        held,
        list(scan.structure.norms),
        list(scan.structure.excluded),
        counts,
    )


def _count_parameters(scan: ModelScan) -> ParameterCounts:
    parameters = (own for own in scan.tensors if not own.slot)
    treatments = {own.tensor: "projected" if own.sites else "held still" for own in parameters}
    treatments |= dict.fromkeys(scan.structure.excluded.values(), "excluded")
    counts = {
        scope: dict.fromkeys(("projected", "held still", "excluded"), 0)
        for scope in ("all", "trainable")
    }
    for parameter, treatment in treatments.items():
        # A 4-bit weight's own shape is that of its packed bytes.
        shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
        size = prod(shape or shape_of(parameter))
        counts["all"][treatment] += size
        counts["trainable"][treatment] += size * parameter.requires_grad
    return counts


def as_dict(state: State, dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Return the state as plain data and CPU tensors, with the bases and anchors in `dtype`."""
    data = contents(state, dtype)
    data["bases"] = {
        key: basis.to("cpu", dtype or basis.dtype, copy=True, memory_format=torch.contiguous_format)
        for key, basis in data["bases"].items()
    }
    return data


def contents(state: State, dtype: torch.dtype | None = None) -> dict[str, Any]:
    """Return what `as_dict` does, but with the memory's own bases and not copies of them."""
    memory, in_use = state.memory, set(state.in_use)
    layers, bases, balances, tensors = dict[str, dict[str, Any]](), {}, {}, {}
    keys = defaultdict[str, dict[int, str]](dict)

    def key_of(prefix: str, value: object) -> str:
        """Return one key for each object, so that what layers share is stored once."""
        return keys[prefix].setdefault(id(value), f"{prefix}.{len(keys[prefix])}")

    for name, (basis, kind, history, balance, anchor) in memory.entries.items():
        layer = layers[name] = {
            "basis": key_of("basis", basis),
            "energies": (key := key_of("energies", balance)),
            "kind": kind,
            "width": len(basis),
            "in_use": name in in_use,
            "history": [task._asdict() for task in history],
        }
        bases[layer["basis"]] = basis
        if key not in balances:
            balances[key], tensors[key], tensors[f"{key}.tasks"] = balance.as_data()
        if anchor is not None:
            layer["anchor"] = key = key_of("anchor", anchor)
            tensors[key] = anchor.to(dtype or anchor.dtype)
    readings = dict(memory.seal)
    if dtype == torch.bfloat16:  # Rounding M changes W M, which the seal must allow for.
        for name in seal.reading_names(layers) & readings.keys():
            own = readings[name]
            scales = own.scales + unknown_scales(len(own.scales))
            allowed = max(own.tolerance, tolerance(dtype))
            readings[name] = own._replace(scales=scales, tolerance=allowed)
    seal_rows = [[n, r.rows, r.columns, r.tolerance, *r.skipped] for n, r in readings.items()]
    if readings:
        tensors["seal"] = torch.cat([reading.values for reading in readings.values()])
        tensors["seal.scales"] = torch.cat([reading.scales for reading in readings.values()])
    return {
        "format": FORMAT,
        "version": VERSION,
        "recordings": memory.recordings,
        "settings": memory.settings._asdict(),
        "privacy": privacy_as_data(memory.privacy),
        "layers": layers,
        "energies": balances,
        "bypassed": sorted(memory.bypassed),
        "layouts": {name: layout._asdict() for name, layout in memory.layouts.items()},
        "embedding_sizes": dict(memory.embedding_sizes),
        "seal": seal_rows or None,
        "seal_members": [len(reading.values) for reading in readings.values()],
        **{name: getattr(state, name) for name in _FOR_THE_REPORT},
        "bases": bases,
        "tensors": tensors,
    }


def privacy_as_data(privacy: Mapping[int, Privacy]) -> list[dict[str, float]]:
    return [{"recording": number, **own._asdict()} for number, own in privacy.items()]


def identity(state: State, dtype: torch.dtype | None) -> str:
    """Return a hash that is equal for states that give the same file."""
    memory = state.memory
    entries = [
        (n, f"{checksum(basis):.4g}", kind, history, balance.weight, anchor is None)
        for n, (basis, kind, history, balance, anchor) in memory.entries.items()
    ]
    readings = [(n, f"{r.values.norm():.6g}", r[2:]) for n, r in memory.seal.items()]
    own = (memory.recordings, memory.settings, memory.privacy, sorted(memory.bypassed))
    everything = (entries, readings, own, sorted(memory.layouts.items()), state[1:], dtype)
    return sha256(repr(everything).encode()).hexdigest()


def check_header(source: str, format_name: object, version: object) -> None:
    """Refuse data that is no memory, or that a newer release wrote."""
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
    """Undo `as_dict` for any version, or raise a ValueError that says what is damaged."""
    data = data if isinstance(data, Mapping) else {}
    check_header(source, data.get("format"), data.get("version"))
    where, shared = "its description", dict[Hashable, Any]()
    try:
        data = to_present_format(data)
        recordings = _typed(data["recordings"], int)
        bypassed = frozenset(_typed(data["bypassed"], list[str]))
        sizes = _typed(data["embedding_sizes"], dict[str, int])
        notes = [_typed(data[name], State.__annotations__[name]) for name in _FOR_THE_REPORT]
        entries, in_use = {}, []
        for name, layer in _typed(data["layers"], dict[str, object]).items():
            where = f"layer {name!r}"
            entries[name] = _read_entry(where, layer, data, shared)
            in_use += [name] * _typed(layer["in_use"], bool)
        where = "its layouts"
        layouts = {n: _read(Layout, own) for n, own in _typed(data["layouts"], dict).items()}
        where = "its settings"
        settings = MemorySettings(**_typed(data["settings"], dict)).checked()
        where = "its privacy"
        privacy = {
            _typed(own["recording"], int): Privacy.checked(own["epsilon"], own["delta"])
            for own in _typed(data["privacy"], list[dict[str, object]])
        }
        where = "its seal"
        readings = seal.Seal(_read_seal(data) if data["seal"] else {})
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{source} is damaged: {where}: {cause.removeprefix(f'{where}: ')}"
        ) from error
    memory = Memory(recordings, entries, bypassed, readings, sizes, settings, privacy, layouts)
    return State(memory, in_use, *notes)


def _read_entry(
    label: str, layer: Mapping[str, Any], data: Mapping[str, Any], shared: dict[Hashable, Any]
) -> Entry:
    """Return a layer's entry. `shared` has what was read for other layers, which is reused."""

    def once(key: Hashable, read: Callable[..., Any], *arguments: object) -> Any:
        if (read, key) not in shared:
            shared[read, key] = read(*arguments)
        return shared[read, key]

    basis = once(layer["basis"], checked_basis, label, data["bases"][layer["basis"]])
    (width, rank), tensors = basis.shape, data["tensors"]
    if width != layer["width"]:
        raise ValueError(f"its basis has {width} rows, not {layer['width']}")
    if not 0 < width <= _MAX_WIDTH:
        raise ValueError(f"its width is {width}")
    if rank and data["recordings"] < 1:
        raise ValueError("it has a basis, but nothing was recorded")
    history = tuple(_read(Task, task) for task in layer["history"])
    if (key := layer.get("energies")) is None:
        balance = once((rank, history), Balance.guessed, rank, history)
    else:
        parts = data["energies"][key], tensors[key], tensors[f"{key}.tasks"]
        balance = once((rank, key), Balance.from_data, label, rank, *parts)
    key = layer.get("anchor")
    anchor = None if key is None else once((rank, key), _read_anchor, tensors[key], rank)
    return Entry(basis, _typed(layer["kind"], str), history, balance, anchor)


def checked_basis(label: str, basis: Tensor) -> Tensor:
    """Return a copy of the basis in fp32 or better, made orthonormal again if it was rounded."""
    error = check_orthonormal(label, basis)
    dtype = torch.promote_types(basis.dtype, torch.float32)
    exact = basis.detach() if error <= ORTHONORMAL_ENOUGH else orthonormalize(basis)
    return exact.to(dtype, copy=True)


def _read_anchor(values: object, rank: int) -> Tensor:
    anchor: Tensor = _typed(values, Tensor)
    if anchor.ndim != 2 or anchor.shape[1] != rank:
        raise ValueError(f"its anchor has shape {tuple(anchor.shape)}, but k is {rank}")
    return anchor.detach().to("cpu", torch.float32, copy=True)


def _read_seal(data: Mapping[str, Any]) -> dict[str, Reading]:
    members = _typed(data["seal_members"], list[int])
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
            _typed(rows, int),
            _typed(columns, int),
            _typed(allowed, float),
            tuple(_typed(skipped, list[int])),
        )
        for own_values, own_scales, (name, rows, columns, allowed, *skipped) in zip(
            *parts, data["seal"], strict=True
        )
    }


def _read(record: type[T], data: Mapping[str, Any]) -> T:
    return record(*(_typed(data[name], kind) for name, kind in record.__annotations__.items()))


def _typed(value: Any, kind: Any) -> Any:
    """Return the value if it has this type, such as `dict[str, int]`, or raise a TypeError."""
    outer, inner = get_origin(kind) or kind, get_args(kind)
    if not isinstance(value, outer):
        raise TypeError(f"found {value!r:.40} where a {outer.__name__} belongs")
    if inner and outer is dict:
        return {_typed(k, inner[0]): _typed(v, inner[1]) for k, v in value.items()}
    return [_typed(item, inner[0]) for item in value] if inner else value
