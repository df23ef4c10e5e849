"""`Memory`: what the recordings have left behind. It is the only state that is saved."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases import settings
from gpm_fast._bases.accumulator import Outcome
from gpm_fast._bases.privacy import Privacy
from gpm_fast._memory.balance import EMPTY_BALANCE, Balance, Task
from gpm_fast._memory.seal import Comparison, Seal
from gpm_fast._model.layers.found import Layout
from gpm_fast._model.names import check_setting, setting_for
from gpm_fast._model.scan import Facts, ModelScan
from gpm_fast._model.sites import Site
from gpm_fast._warnings import CoverageWarning, some, warn

_FALLEN = 0.5  # A task has fallen below this share of what its own recording protected.
_CROWDED_OUT = 0.1  # A task is crowded out below this share of what random directions protect.

Threshold = float | Mapping[str, float]
MaxRank = int | Mapping[str, int | None] | None


class MemorySettings(NamedTuple):
    """The settings of a whole `GPM`. `threshold` and `max_rank` may differ by layer."""

    threshold: Threshold = settings.DEFAULT_THRESHOLD
    max_rank: MaxRank = None
    method: str = "auto"
    normalize: bool = True
    memory_budget: float = settings.DEFAULT_MEMORY_BUDGET
    rebalance: bool | None = None  # None means that it rebalances only under a `max_rank`.

    def checked(self) -> "MemorySettings":
        """Return the settings as plain data, or raise an error that names the wrong one."""
        rebalance = False if self.rebalance is None else self.rebalance
        own = settings.Settings(1.0, None, self.method, self.normalize, None, self.memory_budget)
        own = own._replace(rebalance=rebalance).checked()
        return MemorySettings(
            _plain("threshold", self.threshold, settings.check_threshold, float),
            _plain("max_rank", self.max_rank, settings.check_max_rank, int),
            own.method,
            own.normalize,
            float(own.memory_budget),
            None if self.rebalance is None else bool(rebalance),
        )

    def overridden(self, given: Mapping[str, Any]) -> "MemorySettings":
        """Return these settings with the given ones in their place, and a cap set to rebalance."""
        own = self._replace(**given)
        is_capped = own.rebalance is None and own.max_rank is not None
        return own._replace(rebalance=True) if is_capped else own

    def of_layer(self, names: Sequence[str], backend: str | None) -> settings.Settings:
        """Return the settings for the layer that has these names."""
        return settings.Settings(
            setting_for(names, self.threshold, settings.DEFAULT_THRESHOLD),
            setting_for(names, self.max_rank, None),
            self.method,
            self.normalize,
            backend,
            self.memory_budget,
            rebalance=bool(self.rebalance),
        )


def check_for_layers(scan: ModelScan, threshold: Threshold, max_rank: MaxRank) -> None:
    """Refuse a wrong value, and a pattern that names no layer."""
    check_setting("threshold", threshold, scan.layer_names(), settings.check_threshold)
    check_setting("max_rank", max_rank, scan.layer_names(), settings.check_max_rank)


def _plain(role: str, setting: Any, check: Callable[[object, str], None], kind: type) -> Any:
    """Return a checked number, or a mapping of them, in built-in types that JSON can hold."""
    if not isinstance(setting, Mapping):
        check(setting, role)
        return None if setting is None else kind(setting)
    for pattern, value in setting.items():
        check(value, f"{role}[{pattern!r}]")
    return {pattern: _plain(role, value, check, kind) for pattern, value in setting.items()}


class Entry(NamedTuple):
    """What the memory holds for one layer."""

    basis: Tensor
    kind: str
    history: tuple[Task, ...]
    balance: Balance
    anchor: Tensor | None = None  # This is W M of a half-precision weight; see anchors.py.


@dataclass(frozen=True)
class Memory:
    """Each layer's basis and history, the seal, and the settings.

    It never changes: a new one takes its place, so an interrupt leaves the old one whole.
    """

    recordings: int = 0
    # Names that have left the model stay here: a head may be swapped out and in again.
    entries: Mapping[str, Entry] = field(default_factory=dict)
    bypassed: frozenset[str] = frozenset()  # These weights do more than multiply their inputs.
    seal: Seal = field(default_factory=Seal)
    # Each embedding had this many rows at the last recording, so any further ones are new tokens.
    embedding_sizes: Mapping[str, int] = field(default_factory=dict)
    settings: MemorySettings = field(default_factory=MemorySettings)  # These come from a file.
    privacy: Mapping[int, Privacy] = field(default_factory=dict)  # The keys count recordings.
    layouts: Mapping[str, Layout] = field(default_factory=dict)  # Recordings have found these.

    def facts(self) -> Facts:
        return Facts(self.bypassed, self.recorded(), self.layouts, self.embedding_sizes)

    def recorded(self) -> set[str] | None:
        """Return the names of the layers that have been recorded, or None before any recording."""
        return {n for n, e in self.entries.items() if e.history} if self.recordings else None

    def entry(self, site: Site) -> Entry:
        """Return a layer's entry. A layer that is new starts at k = 0."""
        for name in site.names:
            entry = self.entries.get(name)
            if entry and len(entry.basis) == site.width:
                return entry._replace(kind=site.kind)
        empty = torch.empty(site.width, 0, dtype=torch.float32, device=site.basis_device)
        return Entry(empty, site.kind, (), EMPTY_BALANCE)

    def balance(self, site: Site) -> Balance:
        return self.entry(site).balance

    def bases(self, scan: ModelScan) -> dict[Site, Tensor]:
        return {site: self.entry(site).basis for site in scan.sites}

    def compared(self, scan: ModelScan) -> Comparison:
        return self.seal.check(scan, self.bases(scan), self.entries)

    def tensors(self) -> Iterator[Tensor]:
        """Yield every tensor that this holds. Some come twice, or share their storage."""
        for basis, _, _, balance, anchor in self.entries.values():
            yield from (basis, balance.energies, *balance.estimates.values())
            if anchor is not None:
                yield anchor
        for reading in self.seal.values():
            yield from (reading.values, reading.scales)

    def with_entries(self, entries: Mapping[Site, Entry]) -> "Memory":
        """Return the memory with these entries, each under all of its layer's names."""
        named = {name: entry for site, entry in entries.items() for name in site.names}
        return replace(self, entries={**self.entries, **named})

    def after_recording(
        self,
        outcomes: Mapping[Site, Outcome],
        weight: float,
        privacy: Privacy | None,
    ) -> "Memory":
        """Return the memory with one more recording's bases, energies and history."""
        number, entries = self.recordings + 1, {}
        balances: dict[Hashable, Balance] = {}  # A shared balance stays shared.
        for site, outcome in outcomes.items():
            old = self.entry(site)
            if (key := (id(outcome), old.balance)) not in balances:
                balances[key] = old.balance.after_recording(number, old.basis, outcome, weight)
            basis = outcome.basis if outcome.added else old.basis
            task = Task(number, basis.shape[1], outcome.samples, outcome.captured, outcome.method)
            entries[site] = Entry(basis, site.kind, (*old.history, task), balances[key])
        private = {**self.privacy, number: privacy} if privacy else self.privacy
        return replace(self.with_entries(entries), recordings=number, privacy=private)

    def shrunk(self, caps: Mapping[Site, int | None]) -> "Memory":
        """Return the memory with each layer's strongest directions, or itself if all fit."""
        entries, shared = {}, dict[Hashable, tuple[Tensor, Balance]]()
        for site, cap in caps.items():
            old = self.entry(site)
            if cap is not None and cap < old.basis.shape[1]:
                if (key := (id(old.basis), old.balance, cap)) not in shared:
                    kept, balance = old.balance.shrunk(cap)
                    shared[key] = old.basis.index_select(1, kept.to(old.basis.device)), balance
                entries[site] = old._replace(basis=shared[key][0], balance=shared[key][1])
        return self.with_entries(entries) if entries else self

    def following(self, before: Sequence[Site], after: Sequence[Site]) -> "Memory":
        """Return the memory for a changed model: a basis follows its weight's name and device."""
        earlier = {(id(site.weight), site.region): site for site in before}
        copies: dict[tuple[int, torch.device], Tensor] = {}  # A shared basis stays shared.
        entries = {}
        for site in after:
            old = earlier.get((id(site.weight), site.region), site)
            entry = self.entry(old if old.width == site.width else site)
            key = (id(entry.basis), site.basis_device)
            has_moved = old.names != site.names or entry.basis.device != site.basis_device
            if has_moved and (entry.history or entry.basis.shape[1]):
                if key not in copies:
                    copies[key] = entry.basis.to(key[1])
                entries[site] = entry._replace(basis=copies[key])
        memory = self.with_entries(entries)
        if self.seal:
            renamed = {s.name: earlier.get((id(s.weight), s.region), s).name for s in after}
            moved = {new: self.seal[old] for new, old in renamed.items() if old in self.seal}
            memory = replace(memory, seal=Seal(self.seal | moved))
        memory._warn_of_lost_bases(before, after)
        return memory

    def _warn_of_lost_bases(self, before: Sequence[Site], after: Sequence[Site]) -> None:
        """Warn of layers whose input width has changed, or that replace one with a basis."""
        known = {(site.name, site.width) for site in before}
        names = {name for site in after for name in site.names}
        gone = (s for s in before if names.isdisjoint(s.names) and self.entry(s).basis.shape[1])
        prefixes = tuple(f"{site.name}." for site in gone)

        def is_lost(site: Site) -> bool:
            if (kept := self.entries.get(site.name)) is None:
                return site.name.startswith(prefixes)
            return len(kept.basis) != site.width and kept.basis.shape[1] > 0

        if lost := [s.label for s in after if (s.name, s.width) not in known and is_lost(s)]:
            warn(
                CoverageWarning,
                f"a new layer or input width leaves nothing protected in {some(lost)}; "
                "record the old tasks again, if you still can",
            )


def warn_of_losses(
    before: Memory, after: Memory, scan: ModelScan, *, rebalances: bool = False
) -> None:
    """Warn of tasks that are crowded out or have newly fallen, and of a first use of a guess."""
    guessed, fallen, crowded = [], [], []
    for site in scan.sites:
        old, new = before.entry(site), after.entry(site)
        then, now = old.balance, new.balance
        guessed += [site.label] * (then.is_guessed and not now.is_guessed)
        lost = (t for t in old.history if _has_fallen(now, t) and not _has_fallen(then, t))
        fallen += [(now.estimated_share(t.recording), site.label, t) for t in lost]
        crowded += [site.label] * (rebalances and _is_crowded_out(new, after))
    if crowded:
        warn(
            CoverageWarning,
            f"{some(crowded)}: earlier tasks outweigh this one, and almost none of it is "
            "protected; raise max_rank, or record it with a higher weight",
        )
    if guessed:
        warn(
            CoverageWarning,
            f"{some(guessed)}: the basis was imported or saved without energies, so they are "
            "guessed, with each recording's directions taken as strongest first; what those "
            "tasks keep is no longer known, and gpm.coverage() can measure it",
        )
    if fallen:
        fallen.sort()
        share, label, task = fallen[0]
        labels = [*dict.fromkeys(name for _, name, _ in fallen)]
        warn(
            CoverageWarning,
            f"{some(labels)}: an earlier task has probably lost over half of its protection; of "
            f"recording {task.recording} in {label}, {share:.0%} of the energy is protected by "
            f"estimate, where {task.captured:.0%} was; gpm.coverage() can measure it; raise "
            "max_rank or that task's weight",
        )


def _is_crowded_out(entry: Entry, memory: Memory) -> bool:
    """Return whether the newest task got far less than any k directions would give it by chance."""
    (width, rank), last = entry.basis.shape, entry.history[-1] if entry.history[1:] else None
    # A task that brought the layer no energy has no estimate.
    if (
        last is None
        or last.recording < memory.recordings
        or last.recording not in entry.balance.estimates
    ):
        return False
    return last.captured < _CROWDED_OUT * rank / width


def _has_fallen(balance: Balance, task: Task) -> bool:
    """Return whether, by estimate, the task has lost over half of its protection."""
    share = balance.estimated_share(task.recording)
    return share is not None and share < _FALLEN * task.captured
