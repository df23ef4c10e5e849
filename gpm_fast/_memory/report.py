"""What is protected, how much room is left, and what is held still or left free."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from heapq import nsmallest
from operator import attrgetter
from textwrap import TextWrapper
from typing import Any, TypeVar

from torch import Tensor

from gpm_fast._bases.privacy import Privacy
from gpm_fast._memory.balance import Task
from gpm_fast._memory.format import ParameterCounts, State, contents, privacy_as_data
from gpm_fast._utils import format_bytes, format_table, printable

T = TypeVar("T")
Layers = Sequence["LayerReport"]

_WRAPPER = TextWrapper(100, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False)
_FEW_ROWS = 12  # Up to this many layers are shown one by one.
_MOST_ROWS = 30  # A longer table is grouped more coarsely.
_FEW_NAMES = 4
_MOST_NAMES = 8
_WORST_LAYERS = 2  # The summary names this many of the fullest and of the least covered.
_MEMBER = re.compile(r":\d+$")
_INDEX = re.compile(r"(?<![^.])\d+(?![^.:])")
_HEADER_BYTES = 76  # A tensor's entry in the header of a file takes about this.


@dataclass(frozen=True)
class LayerReport:
    """One layer's capacity. `samples`, `captured` and `method` are of its last recording."""

    name: str
    kind: str
    d: int
    k: int
    free: float  # This share of the directions is left to learn in.
    samples: int
    captured: float  # This share of the samples' energy is protected.
    method: str
    gradient_kept: float | None  # Projection leaves this share of it; see `track_gradients`.
    history: tuple[Task, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """What a memory protects in a model. Printing it gives a summary."""

    recordings: int
    bytes_stored: int  # The bases take this, with a shared one counted once.
    layers: tuple[LayerReport, ...]
    held_still: dict[str, str]  # This gives the reason, by a parameter's name.
    running_statistics: tuple[str, ...]  # These norms no longer update their statistics.
    excluded: tuple[str, ...]
    parameters: ParameterCounts
    bytes_on_disk: int
    bytes_in_memory: dict[str, int] | None  # The keys are devices. A file's report has None.
    privacy: dict[int, Privacy]  # The keys are the private recordings, counted from 1.

    def to_dict(self) -> dict[str, Any]:
        """Return the report as dicts, lists, strings, numbers and None."""
        layers = {
            layer.name: {field.name: getattr(layer, field.name) for field in fields(layer)[1:]}
            | {"history": [task._asdict() for task in layer.history]}
            for layer in self.layers
        }
        return {
            "recordings": self.recordings,
            "bytes_stored": self.bytes_stored,
            "privacy": privacy_as_data(self.privacy),
            "layers": layers,
            "held_still": dict(self.held_still),
            "running_statistics": list(self.running_statistics),
            "excluded": list(self.excluded),
        }

    def table(self) -> str:
        """Return the report with a row for each layer, and every name that the summary counts."""
        return _text(self, full=True)

    def __repr__(self) -> str:
        return _text(self, full=False)


def bytes_by_device(tensors: Iterable[Tensor]) -> dict[str, int]:
    """Return the bytes of the tensors' storages, each counted once."""
    storages = {
        (str(t.device), t.untyped_storage().data_ptr()): t.untyped_storage() for t in tensors
    }
    totals = Counter[str]()
    for (device, _), storage in storages.items():
        totals[device] += storage.nbytes()
    return dict(+totals)


def make_report(
    state: State,
    gradient_kept: Mapping[str, float | None],
    bytes_in_memory: dict[str, int] | None = None,
    bytes_on_disk: int | None = None,
) -> Report:
    """Return a state's report. Without `bytes_on_disk`, the size of its file is estimated."""
    layers = []
    for name in state.in_use:
        basis, kind, history, *_ = state.memory.entries[name]
        width, rank = basis.shape
        last = history[-1][2:] if history else (0, 0.0, "")  # These are the fields after k.
        free, kept = 1 - rank / max(1, width), gradient_kept.get(name)
        layers.append(LayerReport(name, kind, width, rank, free, *last, kept, history))
    data = contents(state)
    bases, others = data.pop("bases").values(), data.pop("tensors").values()
    # The description is a JSON string inside the file's JSON header.
    description_bytes = len(json.dumps(json.dumps(data)))
    tensor_bytes = sum(tensor.nbytes + _HEADER_BYTES for tensor in (*bases, *others))
    return Report(
        state.memory.recordings,
        sum(basis.nbytes for basis in bases),
        tuple(layers),
        state.held_still,
        tuple(state.running_statistics),
        tuple(state.excluded),
        state.parameters,
        bytes_on_disk or description_bytes + tensor_bytes,
        bytes_in_memory,
        dict(state.memory.privacy),
    )


def _text(report: Report, *, full: bool) -> str:
    """Return the report as text. Unless it is `full`, similar layers and names are grouped."""
    folded = stacks(report.layers)
    rows = folded if full or len(folded) <= _FEW_ROWS else _kinds(report.layers)
    names = _names(report, full=full)
    parts = [_summary(report, folded), [_table(rows)], names]
    if rows.keys() != folded.keys() or names != _names(report, full=True):
        parts.append(["For each layer and name, see report.table() or gpm-fast inspect --full."])
    return "\n\n".join(filter(None, map("\n".join, parts)))


def stacks(layers: Layers) -> dict[str, list[LayerReport]]:
    """Group the layers by name, so that a stack's members, such as `conv:0`, are together."""
    return _grouped(layers, attrgetter("name"), _stack_name)


def _stack_name(name: str) -> str:
    return _MEMBER.sub(":*", name)


def _pattern(name: str) -> str:
    """Return `layers.*.mlp.up` for `layers.3.mlp.up`."""
    return _INDEX.sub("*", _stack_name(name))


def _ending(name: str) -> str:
    """Return `*.up` for `layers.3.mlp.up`."""
    return "*." * ("." in name) + _pattern(name).rpartition(".")[2]


def _grouped(
    items: Iterable[T], name_of: Callable[[T], str], key: Callable[[str], str]
) -> dict[str, list[T]]:
    """Group items by a key of their names. A group of one stack keeps that stack's own name."""
    groups = defaultdict[str, list[T]](list)
    for item in items:
        groups[key(name_of(item))].append(item)
    labelled = {}
    for label, members in groups.items():
        names = {_stack_name(name_of(member)) for member in members}
        labelled[names.pop() if len(names) == 1 else label] = members
    return labelled


def _kinds(layers: Layers) -> dict[str, list[LayerReport]]:
    """Group layers by their place in a block, or more coarsely if that gives too many rows."""
    for key in (_pattern, _ending):
        if len(groups := _grouped(layers, attrgetter("name"), key)) <= _MOST_ROWS:
            return groups
    return _grouped(layers, attrgetter("kind"), str)


def _summary(report: Report, folded: dict[str, list[LayerReport]]) -> Iterator[str]:
    count, layers = report.recordings, len(folded)
    yield (
        f"GPM after {_counted(count, 'recording')}, with {_counted(layers, 'layer')}"
        if count
        else "GPM before its first recording: nothing is protected or held still yet"
    )
    everything, trainable = (report.parameters.get(scope, {}) for scope in ("all", "trainable"))
    for title, counts in [("parameters", everything), ("of them trainable", trainable)]:
        if (total := sum(counts.values())) > 0 and (counts is everything or counts != everything):
            shares = [f"{_share(own, total)} {name}" for name, own in counts.items()]
            yield _listed(f"{total:,} {title}", shares)
    if count:
        yield from _worst_layers(folded)
        yield _sizes(report)
    if report.privacy:
        yield from _guarantees(report)


def _guarantees(report: Report) -> Iterator[str]:
    """Yield a line for each (ε, δ) with its recordings, and one for those that have none."""
    by_title = defaultdict[str, list[str]](list)
    for number in range(1, report.recordings + 1):
        own = report.privacy.get(number)
        title = f"Private at ε = {own.epsilon:g}, δ = {own.delta:g}" if own else "Not private"
        by_title[title].append(str(number))
    for title, (first, *others) in by_title.items():
        yield _listed(title, [f"recording{'s' * bool(others)} {first}", *others])


def _worst_layers(folded: dict[str, list[LayerReport]]) -> Iterator[str]:
    """Yield lines on the layers that need attention. A stack is represented by its worst member."""

    def worst(field: str, groups: Iterable[Layers]) -> Layers:
        key = attrgetter(field)
        distinct: dict[object, LayerReport] = {}
        for layer in (min(own, key=key) for own in groups if own):
            distinct.setdefault((layer.d, layer.history), layer)  # Layers may share one basis.
        return nsmallest(_WORST_LAYERS, distinct.values(), key=key)

    groups = folded.values()
    if fullest := worst("free", ([x for x in own if x.k] for own in groups)):
        yield _listed("Fullest", [f"{_label(x.name)} ({x.k} of {x.d})" for x in fullest])
    if least := worst("captured", ([x for x in own if x.samples] for own in groups)):
        yield _listed("Least covered", [f"{_label(x.name)} ({x.captured:.1%})" for x in least])
    if unprotected := [layer.name for own in groups for layer in own if not layer.k]:
        yield _listed("Unprotected (k = 0)", _folded_names(unprotected, full=False))


def _sizes(report: Report) -> str:
    held = report.bytes_in_memory or {}
    about = "" if report.bytes_in_memory is None else "about "  # Only a file's size is known.
    stored, on_disk = format_bytes(report.bytes_stored), about + format_bytes(report.bytes_on_disk)
    places = {device: "" if list(held) == ["cpu"] else f" on {device}" for device in held}
    in_memory = (f"{format_bytes(size)} in memory{places[device]}" for device, size in held.items())
    return _listed("Size", [f"{stored} of bases", f"{on_disk} on disk", *in_memory])


def _table(rows: dict[str, list[LayerReport]]) -> str:
    if not rows:
        return ""
    columns: dict[str, Callable[[Layers], object]] = {
        "count": len,
        "d": lambda own: _range([x.d for x in own], "d"),
        "k": lambda own: _range([x.k for x in own], "d"),
        "free": lambda own: _range([100 * x.free for x in own], ".0f", "%"),
        "samples": lambda own: _range([x.samples for x in own], "d"),
        "captured": lambda own: _range([100 * x.captured for x in own if x.samples], ".1f", "%"),
        "method": lambda own: "/".join(sorted({x.method for x in own} - {""})) or "-",
        "gradient kept": lambda own: _range(
            [100 * x.gradient_kept for x in own if x.gradient_kept is not None], ".1f", "%"
        ),
    }
    cells = {title: [cell(own) for own in rows.values()] for title, cell in columns.items()}
    for title, blank in [("count", 1), ("gradient kept", "-")]:
        if set(cells[title]) == {blank}:
            del cells[title]
    return format_table(["layer", *cells], zip(map(_label, rows), *cells.values(), strict=True))


def _names(report: Report, *, full: bool) -> list[str]:
    """Return a line for each reason why tensors are held still or left free."""
    by_reason = defaultdict[str, list[str]](list)
    for name, reason in report.held_still.items():
        hint = "; new_tokens= lets unused ids learn" * reason.endswith("Embedding")
        by_reason[f"Held still ({reason}{hint})"].append(name)
    by_reason["On running statistics"] += report.running_statistics
    by_reason["Excluded, so all that follows them may change"] += report.excluded
    return [
        _listed(title, _folded_names(names, full=full))
        for title, names in by_reason.items()
        if names
    ]


def _folded_names(names: Sequence[str], *, full: bool) -> list[str]:
    """Return the names, with similar ones as a pattern and a count if there are many."""
    groups = _grouped(names, str, _stack_name)
    for key, room in [(_pattern, _FEW_NAMES), (_ending, _MOST_NAMES)]:
        if not full and len(groups) > room:
            groups = _grouped(names, str, key)
    items = [
        _label(own[0]) if len(own) == 1 else f"{name} ({len(own):,})"
        for name, own in groups.items()
    ]
    if full or len(items) <= _MOST_NAMES:
        return items
    return [
        *items[:_MOST_NAMES],
        f"and {sum(map(len, list(groups.values())[_MOST_NAMES:])):,} more",
    ]


def _listed(title: str, items: Iterable[str]) -> str:
    """Return a titled list, which wraps only between its items."""
    # `printable` leaves no NUL in a name, so NUL can stand for a non-breaking space.
    words = ", ".join(printable(item).replace(" ", "\0") for item in items)
    return _WRAPPER.fill(f"{printable(title)}: {words}").replace("\0", " ")


def _label(name: str) -> str:
    return name or "(the model)"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _range(values: Sequence[float], form: str, unit: str = "") -> str:
    if not values:
        return "-"
    return "-".join(dict.fromkeys(format(end(values), form) for end in (min, max))) + unit


def _share(part: int, whole: int) -> str:
    """Return a percentage that is 0% or 100% only if that is exact."""
    if 0 < part < whole and not whole <= 1000 * part <= 999 * whole:
        return "under 0.1%" if 2 * part < whole else "over 99.9%"
    return f"{min(1000, max(0, (2000 * part + whole) // (2 * whole))) / 10:g}%"
