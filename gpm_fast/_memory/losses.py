"""Warns of what a rebalancing or a `shrink` gives up."""

from gpm_fast._memory.balance import Balance, Task
from gpm_fast._memory.memory import Entry, Memory
from gpm_fast._model.scan import ModelScan
from gpm_fast._warnings import CoverageWarning, some, warn

_FALLEN = 0.5  # A task has fallen below this share of what its own recording protected.
_CROWDED_OUT = 0.1  # A task is crowded out below this share of what random directions protect.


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
    if last is None or last.recording < memory.recordings or not last.samples:
        return False
    return last.captured < _CROWDED_OUT * rank / width


def _has_fallen(balance: Balance, task: Task) -> bool:
    """Return whether, by estimate, the task has lost over half of its protection."""
    share = balance.estimated_share(task.recording)
    return share is not None and share < _FALLEN * task.captured
