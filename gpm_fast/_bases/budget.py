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

STREAMED_DIRECTIONS = 512  # what a streaming method adds at most, without a max_rank
_HIGHEST_IN_FP32 = 0.999  # fp32 sums cannot resolve thresholds above this
_EIGH_COPIES = 5  # of its matrix: mirrored, scaled, the vectors, and LAPACK's workspace
_WORTH_ASKING = 64 << 20
# `auto` compares times as fp32 operations, over a recording of this many samples.
_USUAL_SAMPLES = 16_384
_EIGH_OPERATIONS = 11  # times d³: its time on a CPU, at the rate of the Gram kernel
_ALWAYS_QUICK = 1024  # up to this width, streaming would save too little time to matter


class Plan(NamedTuple):
    """How one layer is recorded."""

    method: str
    width: int
    directions: int  # that a streaming method must resolve
    rank: int = 0  # of the old basis
    is_capped: bool = True  # by max_rank, and not by the streaming method's own width
    rebalances: bool = False
    in_fp64: bool = False

    @classmethod
    def of(cls, width: int, rank: int, settings: Settings) -> "Plan":
        """Return the plan for these settings, whose method may still be "auto"."""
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
        """What is kept once for all layers with this plan: the Gaussian probe they start from."""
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

    def begin(self, backend: Backend, old: Tensor) -> Statistics:
        if self.uses_gram:
            if self.method == "randomized":
                return IteratedGram(backend, self.width, old.device, self.directions)
            return Gram(backend, self.width, old.device)
        kind = Sketch if self.method == "randomized" else AdaptiveSketch
        return kind(backend, old[:, :0] if self.rebalances else old, self.columns)

    def ensure_room(self, label: str, nbytes: int, device: torch.device) -> None:
        """Refuse what the device cannot hold, before the system kills the process for it."""
        if nbytes >= _WORTH_ASKING and nbytes > (free := free_bytes(device)):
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
    """Chooses the method of every plan that says "auto", for all layers together.

    A layer is exact unless that is too slow, or unless it is among the widest and the statistics
    of all do not fit in `nbytes`. Otherwise it is incremental, the streaming method that keeps
    less and loses less.
    """

    def __init__(self, plans: Iterable[Plan], nbytes: float) -> None:
        self._pending, self._left = Counter(plans), nbytes

    def resolve(self, plan: Plan) -> Plan:
        """Return the plan with its method, if each layer that is not taken yet keeps its own."""
        for limit in sorted({other.width for other in self._pending}, reverse=True):
            sizes = (n * _resolved(p, limit).statistics_bytes for p, n in self._pending.items())
            if sum(sizes) <= self._left:
                return _resolved(plan, limit)
        return _resolved(plan, 0)

    def take(self, plan: Plan, layers: int) -> Plan:
        """Resolve the plan of `layers` that were seen to share, and so count only once."""
        self._pending[plan] -= layers - 1
        resolved = self.resolve(plan)
        self._pending[plan] -= 1
        self._left -= resolved.statistics_bytes
        return resolved


def _resolved(plan: Plan, widest_exact: int) -> Plan:
    if plan.method != "auto":
        return plan
    streamed, width = plan._replace(method="incremental"), plan.width
    # Without a max_rank, streaming might stop short of the threshold, so time alone never asks it.
    exact = width**2 + _EIGH_OPERATIONS * width**3 / _USUAL_SAMPLES
    incremental = width * (8 * streamed.columns + 2 * plan.rank)  # with its merges
    is_slow = plan.is_capped and width > _ALWAYS_QUICK and exact > 2 * incremental
    streams = (is_slow or width > widest_exact) and not streamed.uses_gram
    return streamed if streams else plan._replace(method="exact")


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return torch.inf
    available = re.search(r"MemAvailable: +(\d+)", _text("/proc/meminfo"))
    free = (
        1024 * int(available[1])
        if available
        else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    )
    limit = _text("/sys/fs/cgroup/memory.max").strip()  # a container's
    used = re.search(r"^anon (\d+)", _text("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(free, int(limit) - int(used[1])) if limit.isdecimal() and used else free


def _text(path: str) -> str:
    return Path(path).read_text(encoding="ascii") if os.path.exists(path) else ""
