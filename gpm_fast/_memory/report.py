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
    )
