"""What is protected, how much room is left, and what is held still or left free."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gpm_fast._memory.balance import Task
from gpm_fast._memory.format import ParameterCounts, State, contents
from gpm_fast._memory.report_text import report_text

_HEADER_BYTES = 76  # A tensor's entry in the header of a file takes about this.


@dataclass(frozen=True)
class LayerReport:
    name: str
    kind: str
    d: int
    k: int
    free: float  # the share of the directions that is left to learn in
    samples: int  # in the last recording
    captured: float  # the share of their energy that is protected
    method: str  # that the last recording took
    gradient_kept: float | None  # the share of the energy; only with `track_gradients`
    history: tuple[Task, ...]


@dataclass(frozen=True, repr=False)
class Report:
    recordings: int
    bytes_stored: int  # of the bases, a shared one counted once
    layers: tuple[LayerReport, ...]
    held_still: dict[str, str]  # a parameter's name, and the reason
    running_statistics: tuple[str, ...]  # norms that no longer update theirs
    excluded: tuple[str, ...]
    parameters: ParameterCounts
    bytes_on_disk: int
    bytes_in_memory: dict[str, int] | None  # by device; a file's report has None

    def to_dict(self) -> dict[str, Any]:
        """Only dicts, lists, strings, numbers and None."""
        layers = {
            layer.name: {field.name: getattr(layer, field.name) for field in fields(layer)[1:]}
            | {"history": [task._asdict() for task in layer.history]}
            for layer in self.layers
        }
        return {
            "recordings": self.recordings,
            "bytes_stored": self.bytes_stored,
            "layers": layers,
            "held_still": dict(self.held_still),
            "running_statistics": list(self.running_statistics),
            "excluded": list(self.excluded),
        }

    def table(self) -> str:
        """Return the report with a row for each layer, and every name that the summary counts."""
        return report_text(self, full=True)

    def __repr__(self) -> str:
        return report_text(self, full=False)


def make_report(
    state: State,
    gradient_kept: Mapping[str, float | None],
    bytes_in_memory: dict[str, int] | None = None,
    bytes_on_disk: int | None = None,
) -> Report:
    layers = []
    for name in state.in_use:
        basis, kind, history, *_ = state.memory.entries[name]
        (width, rank), last = basis.shape, history[-1][2:] if history else (0, 0.0, "")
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
    )
