"""What is protected, how much room is left, and what is held still or left free."""

from collections import defaultdict
from dataclasses import dataclass

from gpm_fast._table import format_table
from gpm_fast._training.inventory import Inventory
from gpm_fast._training.memory import Memory


@dataclass(frozen=True)
class LayerReport:
    name: str
    d: int
    k: int
    samples: int  # in the last recording
    captured: float  # the share of their energy that is protected
    method: str  # that the last recording took


@dataclass(frozen=True, repr=False)
class Report:
    recordings: int
    layers: tuple[LayerReport, ...]
    held_still: dict[str, str]  # a parameter's name, and the reason
    running_statistics: tuple[str, ...]  # norms that no longer update theirs
    excluded: tuple[str, ...]

    def __repr__(self) -> str:
        count = self.recordings
        lines = [
            f"GPM after {count} recording{'s' * (count != 1)}"
            if count
            else "GPM before its first recording: nothing is protected or held still yet"
        ]
        rows = map(_cells, self.layers)
        lines.append(
            format_table(["layer", "d", "k", "used", "samples", "captured", "method"], rows)
        )
        by_reason = defaultdict(list)
        for name, reason in self.held_still.items():
            by_reason[f"Held still ({reason})"].append(name)
        by_reason["On running statistics"] += self.running_statistics
        by_reason["Excluded, so all that follows them may change"] += self.excluded
        lines += [f"{title}: {', '.join(names)}" for title, names in by_reason.items() if names]
        return "\n".join(lines)


def _cells(layer: LayerReport) -> list[object]:
    captured = f"{layer.captured:.1%}" if layer.samples else "-"
    used = f"{layer.k / layer.d:.0%}"
    return [layer.name, layer.d, layer.k, used, layer.samples, captured, layer.method or "-"]


def make_report(inventory: Inventory, memory: Memory) -> Report:
    layers = []
    for site in inventory.sites:
        basis, samples, captured, method = memory.entry(site)
        layers.append(LayerReport(site.name, site.width, basis.shape[1], samples, captured, method))
    return Report(
        memory.recordings,
        tuple(layers),
        {held.name: held.reason for held in inventory.held},
        tuple(inventory.norms),
        tuple(inventory.excluded),
    )
