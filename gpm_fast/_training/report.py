"""What is protected, how much room is left, and what is held still or left free."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from gpm_fast._table import format_table
from gpm_fast._training.memory import Task
from gpm_fast._training.state import State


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

    def __repr__(self) -> str:
        count = self.recordings
        lines = [
            f"GPM after {count} recording{'s' * (count != 1)}: {self.bytes_stored:,} bytes of bases"
            if count
            else "GPM before its first recording: nothing is protected or held still yet"
        ]
        header = ["layer", "d", "k", "free", "samples", "captured", "method"]
        header += ["gradient kept"] * any(layer.gradient_kept is not None for layer in self.layers)
        lines.append(format_table(header, (_cells(layer)[: len(header)] for layer in self.layers)))
        by_reason = defaultdict(list)
        for name, reason in self.held_still.items():
            by_reason[f"Held still ({reason})"].append(name)
        by_reason["On running statistics"] += self.running_statistics
        by_reason["Excluded, so all that follows them may change"] += self.excluded
        lines += [f"{title}: {', '.join(names)}" for title, names in by_reason.items() if names]
        return "\n".join(lines)


def _cells(layer: LayerReport) -> list[object]:
    captured = f"{layer.captured:.1%}" if layer.samples else "-"
    kept = "-" if layer.gradient_kept is None else f"{layer.gradient_kept:.1%}"
    sizes = [layer.d, layer.k, f"{layer.free:.0%}", layer.samples]
    return [layer.name or "(the model)", *sizes, captured, layer.method or "-", kept]


def make_report(state: State, gradient_kept: Mapping[str, float | None]) -> Report:
    layers = []
    for name in state.in_use:
        basis, kind, history = state.entries[name]
        (width, rank), last = basis.shape, history[-1][2:] if history else (0, 0.0, "")
        free, kept = 1 - rank / max(1, width), gradient_kept.get(name)
        layers.append(LayerReport(name, kind, width, rank, free, *last, kept, history))
    return Report(
        state.recordings,
        sum({id(entry.basis): entry.basis.nbytes for entry in state.entries.values()}.values()),
        tuple(layers),
        state.held_still,
        tuple(state.running_statistics),
        tuple(state.excluded),
    )
