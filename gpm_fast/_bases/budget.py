"""What each method costs, which one `auto` takes, and the refusal of what cannot fit."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend
from gpm_fast._bases.methods import AdaptiveSketch, Gram, IteratedGram, Sketch, Statistics
from gpm_fast._bases.settings import Settings

STREAMED_DIRECTIONS = 512  # Without a max_rank, a streaming method adds at most this many.
_HIGHEST_IN_FP32 = 0.999  # Sums in fp32 cannot resolve a higher threshold.
_EIGH_COPIES = 5  # They are the mirrored and scaled matrices, the vectors and LAPACK's workspace.
_FEWEST_CHECKED_BYTES = 64 << 20  # For fewer bytes, free memory is not looked up.
# `auto` compares times as fp32 operations, over a recording of this many samples.
_USUAL_SAMPLES = 16_384
_EIGH_OPERATIONS = 11  # On a CPU, eigh takes as long as this many times d³ in the Gram kernel.
_WIDEST_ALWAYS_QUICK = 1024  # Up to this width, streaming would save too little time to matter.


class MethodChoice(NamedTuple):
    """The method that records one layer, with the sizes that decide its cost."""

    method: str
    width: int
    directions: int  # A streaming method must resolve this many.
    rank: int = 0  # The old basis has this many columns.
    is_capped: bool = True  # The limit is max_rank, and not the streaming method's own width.
    rebalances: bool = False
    in_fp64: bool = False

    @classmethod
    def of(cls, width: int, rank: int, settings: Settings) -> "MethodChoice":
        """Return the choice for these settings, whose method may still be "auto"."""
        cap, rebalances = settings.max_rank, settings.rebalance and rank > 0
        most = min(width, rank + STREAMED_DIRECTIONS if cap is None else cap)
        directions = most if rebalances else max(0, most - rank)
        in_fp64 = settings.threshold > _HIGHEST_IN_FP32 or settings.backend == "reference"
        return cls(settings.method, width, directions, rank, cap is not None, rebalances, in_fp64)

    @property
    def columns(self) -> int:
        """The width of a streaming method's sketch."""
        return (4 if self.method == "randomized" else 2) * max(8, self.directions)

    @property
    def uses_gram(self) -> bool:
        """Whether XᵀX is kept. A streaming method does so where that is small and quicker."""
        if self.method == "incremental":
            return self.width <= self.columns + max(self.columns, 128)
        return self.method == "exact" or self.width <= 4 * self.columns

    @property
    def statistics_bytes(self) -> int:
        """What the method keeps for this layer alone, besides the old basis."""
        if self.uses_gram:
            return 8 * self.width**2
        is_gaussian = self.method == "randomized" and (self.rebalances or not self.rank)
        return 8 * self.width * self.columns + (0 if is_gaussian else self._probe_bytes)

    @property
    def shared_bytes(self) -> int:
        """What is kept once for all layers with this choice: the Gaussian probe they start from."""
        return 0 if self.uses_gram else self._probe_bytes

    @property
    def kept_bytes(self) -> int:
        """All that the layer holds between batches, with its copies of the old basis."""
        is_copied_wider = self.in_fp64 and not (self.uses_gram or self.rebalances)
        return self.statistics_bytes + (12 if is_copied_wider else 4) * self.width * self.rank

    @property
    def finishing_bytes(self) -> int:
        """What solving needs on top of that, and so at least what a merge needs."""
        if self.uses_gram:
            return 8 * self.width * (_EIGH_COPIES * self.width + 2 * self.rank)
        size = self.columns + self.rebalances * self.rank
        merging = 4 * self._probe_bytes if self.method == "incremental" else 0
        solving = 8 * self.width * (3 * self.directions + 3 * self.rank)
        return 8 * (_EIGH_COPIES + 3) * size**2 + max(merging, solving)

    def new_statistics(self, backend: Backend, old: Tensor) -> Statistics:
        if self.uses_gram:
            if self.method == "randomized":
                return IteratedGram(backend, self.width, old.device, self.directions)
            return Gram(backend, self.width, old.device)
        kind = Sketch if self.method == "randomized" else AdaptiveSketch
        return kind(backend, old[:, :0] if self.rebalances else old, self.columns)

    def check_room(self, label: str, nbytes: int, device: torch.device) -> None:
        """Refuse what the device cannot hold, before the system kills the process for it."""
        if nbytes >= _FEWEST_CHECKED_BYTES and nbytes > (free := free_bytes(device)):
            way_out = "method='incremental' with a max_rank keeps at most 32 · d · max_rank bytes"
            raise MemoryError(
                f"{label}: method {self.method!r} at d = {self.width:,} needs {nbytes / 1e9:,.2f} "
                f"GB, and {device} has {free / 1e9:,.2f} GB free; "
                + (way_out if self.method == "exact" else "set a lower max_rank")
            )

    @property
    def _probe_bytes(self) -> int:
        return (8 if self.in_fp64 else 4) * self.width * self.columns


class Budget:
    """Chooses the method of every layer that says "auto", for all layers together.

    A layer is exact unless that is too slow, or unless it is among the widest and the statistics
    of all do not fit in `nbytes`. Otherwise it is incremental, the streaming method that keeps
    less and loses less.
    """

    def __init__(self, choices: Iterable[MethodChoice], nbytes: float) -> None:
        self._pending, self._left = Counter(choices), nbytes

    def resolve(self, choice: MethodChoice) -> MethodChoice:
        """Return the choice with its method, supposing that no layers still pending share."""
        for limit in sorted({other.width for other in self._pending}, reverse=True):
            sizes = (n * _resolved(p, limit).statistics_bytes for p, n in self._pending.items())
            if sum(sizes) <= self._left:
                return _resolved(choice, limit)
        return _resolved(choice, 0)

    def take(self, choice: MethodChoice, layers: int) -> MethodChoice:
        """Resolve the choice of `layers` that share their statistics, and charge it only once."""
        self._pending[choice] -= layers - 1
        resolved = self.resolve(choice)
        self._pending[choice] -= 1
        self._left -= resolved.statistics_bytes
        return resolved


def _resolved(choice: MethodChoice, widest_exact: int) -> MethodChoice:
    if choice.method != "auto":
        return choice
    streamed, width = choice._replace(method="incremental"), choice.width
    # Without a max_rank, streaming might stop short of the threshold, so speed is no reason.
    exact = width**2 + _EIGH_OPERATIONS * width**3 / _USUAL_SAMPLES
    incremental = width * (8 * streamed.columns + 2 * choice.rank)  # This includes its merges.
    is_slow = choice.is_capped and width > _WIDEST_ALWAYS_QUICK and exact > 2 * incremental
    streams = (is_slow or width > widest_exact) and not streamed.uses_gram
    return streamed if streams else choice._replace(method="exact")


def free_bytes(device: torch.device) -> float:
    """Return how much more the device can hold, or infinity if that is unknown."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return torch.inf
    available = re.search(r"MemAvailable: +(\d+)", _read_if_exists("/proc/meminfo"))
    free = (
        1024 * int(available[1])
        if available
        else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    )
    limit = _read_if_exists("/sys/fs/cgroup/memory.max").strip()  # A container may have a limit.
    used = re.search(r"^anon (\d+)", _read_if_exists("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(free, int(limit) - int(used[1])) if limit.isdecimal() and used else free


def _read_if_exists(path: str) -> str:
    return Path(path).read_text(encoding="ascii") if os.path.exists(path) else ""
