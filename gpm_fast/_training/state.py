"""The memory as plain data and tensors: what `state_dict()` gives, and what a file holds."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._projection.agreement import checksum
from gpm_fast._projection.subspace import check_orthonormal, orthonormalize
from gpm_fast._training.inventory import Inventory
from gpm_fast._training.memory import Entry, Memory, Task

FORMAT = "gpm_fast.memory"
VERSION = 1
_ORTHONORMAL_ENOUGH = 9e-6


class State(NamedTuple):
    recordings: int
    entries: dict[str, Entry]
    in_use: list[str]  # the rest belong to layers that had left the model
    bypassed: list[str]
    held_still: dict[str, str]  # these three only inform a report
    running_statistics: list[str]
    excluded: list[str]


def capture(memory: Memory, inventory: Inventory) -> State:
    present = {n: memory.entry(site) for site in inventory.sites for n in site.names}
    absent = {name: entry for name, entry in memory.entries.items() if name not in present}
    return State(
        memory.recordings,
        present | absent,
        list(present),
        sorted(memory.bypassed),
        {held.name: held.reason for held in inventory.held},
        list(inventory.norms),
        list(inventory.excluded),
    )


def as_dict(state: State, dtype: torch.dtype | None = None) -> dict[str, Any]:
    keys: dict[int, str] = {}
    bases, layers, in_use = {}, {}, set(state.in_use)
    for name, (basis, kind, history) in state.entries.items():
        key = keys.setdefault(id(basis), f"basis.{len(keys)}")
        if key not in bases:
            options: dict[str, Any] = {"copy": True, "memory_format": torch.contiguous_format}
            bases[key] = basis.to("cpu", dtype or basis.dtype, **options)
        layers[name] = {"basis": key, "kind": kind, "width": len(basis), "in_use": name in in_use}
        layers[name]["history"] = [task._asdict() for task in history]
    notes = {name: getattr(state, name) for name in State._fields[3:]}
    head = {"format": FORMAT, "version": VERSION, "recordings": state.recordings}
    return head | {"layers": layers, **notes, "bases": bases}


def identity(state: State, dtype: torch.dtype | None) -> str:
    """Equal for states that give the same file."""
    entries = {
        n: (e.basis.shape, f"{checksum(e.basis):.4g}", *e[1:]) for n, e in state.entries.items()
    }
    return sha256(repr((entries, state[:1], state[2:], dtype)).encode()).hexdigest()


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
        recordings = _typed(data["recordings"], int)
        entries, in_use, bases = {}, [], {}
        for name, layer in _typed(data["layers"], dict).items():
            where, key = f"layer {name!r}", layer["basis"]
            if key not in bases:
                bases[key] = sound_basis(where, data["bases"][key])
            if len(bases[key]) != layer["width"]:
                raise ValueError(f"its basis has {len(bases[key])} rows, not {layer['width']}")
            if bases[key].shape[1] and recordings < 1:
                raise ValueError("it has a basis, but nothing was recorded")
            history = tuple(map(_task, layer["history"]))
            entries[_typed(name, str)] = Entry(bases[key], _typed(layer["kind"], str), history)
            in_use += [name] * _typed(layer["in_use"], bool)
        where = "its description"
        held = {_typed(k, str): _typed(v, str) for k, v in _typed(data["held_still"], dict).items()}
        bypassed, norms, excluded = (
            [_typed(name, str) for name in _typed(data[key], list)]
            for key in ("bypassed", "running_statistics", "excluded")
        )
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ValueError(
            f"{source} is damaged: {where}: {cause.removeprefix(f'{where}: ')}"
        ) from error
    return State(recordings, entries, in_use, bypassed, held, norms, excluded)


def sound_basis(label: str, basis: Tensor) -> Tensor:
    """A copy in fp32 or better, made orthonormal again if it was rounded."""
    error = check_orthonormal(label, basis)
    dtype = torch.promote_types(basis.dtype, torch.float32)
    exact = basis.detach() if error <= _ORTHONORMAL_ENOUGH else orthonormalize(basis)
    return exact.to(dtype, copy=True)


def _task(data: Mapping[str, Any]) -> Task:
    return Task(*(_typed(data[name], kind) for name, kind in Task.__annotations__.items()))


def _typed(value: Any, kind: type) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"found {value!r:.40} where a {kind.__name__} belongs")
    return value
