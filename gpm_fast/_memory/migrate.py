"""Turns a memory that an earlier release stored into the present format.

Format 2 has no settings, and its seal has no scales. Format 1 also has no seal, energies or
checksum. Two gaps stay open, since format 3 allows them too: the reader guesses a layer's missing
energies, and the first step takes a missing seal.
"""

from collections.abc import Mapping
from typing import Any

from gpm_fast._memory.readings import unknown_scales
from gpm_fast._memory.tolerances import tolerance
from gpm_fast._model.layers.found import FOUND, Layout
from gpm_fast._model.names import joined
from gpm_fast._projection.plan import Anchor

FORMER_FILE = "gpm_memory.safetensors"  # Formats 1 and 2 had this name in a checkpoint's folder.
_ROW_WITH_BOUNDS = 7


def needs_checksum(version: object) -> bool:
    """Return whether a file of this version is damaged if it has no checksum."""
    return version != 1


def to_present_format(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return a state dict of any known version in the present form, and leave `data` as it is."""
    if data["version"] < 2:
        data = {"seal": None, "tensors": {}, **data}
    if data["version"] < 3:
        # A whole stack has one reading, which the seal compares with the sum over its members.
        count = len(data["seal"] or ())
        tensors = {"seal.scales": unknown_scales(count), **data["tensors"]}
        empty: dict[str, Any] = {"settings": {}, "energies": {}}
        empty |= {"embedding_sizes": {}, "parameters": {}}
        data = {**empty, "seal_members": [1] * count, **data, "tensors": tensors}
    if "layouts" not in data:
        data = _with_routers_as_found(data)
    return _without_bounds({"privacy": [], **data})


def take_optimizer_anchors(optimizer: object, anchors: Mapping[str, Anchor]) -> None:
    """Take the anchors that `gpm_fast.AdamW` stored beside a memory of format 2, where they fit."""
    for label, stored in vars(optimizer).pop("_loaded_anchors", {}).items():
        if (now := anchors.get(label)) and now.route and stored.shape == now.values.shape:
            change = stored.to(now.values) - now.values
            if change.norm() <= tolerance(now.dtype) * now.values.norm():
                now.values.copy_(stored)


def _with_routers_as_found(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """Give a layout to each router, which was a kind of its own."""
    routers = {n: {**own, "kind": FOUND} for n, own in data["layers"].items() if _is_router(own)}
    layouts = {joined(name, "weight"): Layout(1)._asdict() for name in routers}
    return {**data, "layers": {**data["layers"], **routers}, "layouts": layouts}


def _is_router(layer: object) -> bool:
    return isinstance(layer, Mapping) and layer.get("kind") == "Router"


def _without_bounds(data: Mapping[str, Any]) -> Mapping[str, Any]:
    """Drop the worst-case bounds that format 2, and early files of format 3, hold for each task.

    A task's row was its recording, three values of the bounds, and the lengths j, n and m. The
    energies were followed by a number for each of j, ⌈j/2⌉, …, 1, and n more. m counts estimates.
    """
    balances, tensors = dict(data["energies"]), dict(data["tensors"])
    for key, balance in balances.items():
        rows = balance["tasks"]
        if rows and len(rows[0]) == _ROW_WITH_BOUNDS:
            bounds = sum((j and 1 + int.bit_length(j - 1)) + n for *_, j, n, _ in rows)
            tensors[key] = tensors[key][: len(tensors[key]) - bounds]
            balances[key] = {**balance, "tasks": [[recording, m] for recording, *_, m in rows]}
    return {**data, "energies": balances, "tensors": tensors}
