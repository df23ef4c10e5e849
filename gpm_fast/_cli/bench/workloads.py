"""The sets of matrices that the benchmark times."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

import torch

Shapes = tuple[tuple[int, int], ...]  # each matrix's number of vectors, and d

_GPT2_BLOCK = ((2304, 768), (768, 768), (3072, 768), (768, 3072))
LLAMA_BLOCK = (*((m, 4096) for m in (4096, 1024, 1024, 4096, 14_336, 14_336)), (4096, 14_336))
_DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


@dataclass(frozen=True)
class Workload:
    """A set of matrices, and what is timed on them: a projection, a restore or a whole step."""

    model: str
    shapes: Shapes
    rank: float  # k itself, or below 1 its share of d
    dtype: torch.dtype = torch.float32
    transposed: bool = False  # as GPT-2's Conv1D stores its weights
    restore: bool = False
    optimizer: str | None = None  # a key of `whole_steps.OPTIMIZERS`, to time the whole step
    precision: str = "highest"  # of a whole step, for torch.set_float32_matmul_precision

    @property
    def name(self) -> str:
        rank = f"k{self.rank}" + "d" * (self.rank < 1)
        extras = ["conv1d"] * self.transposed + ["restore"] * self.restore
        name = "-".join([self.model, _DTYPE_NAMES[self.dtype], rank, *extras])
        if self.optimizer is None:
            return name
        unusual = [x for x in (self.precision, self.optimizer) if x not in ("highest", "adamw")]
        return "-".join(["step", name, *unusual])

    def rank_at(self, width: int) -> int:
        return max(1, round(self.rank * width)) if self.rank < 1 else min(int(self.rank), width - 1)

    @property
    def nbytes(self) -> int:
        return sum(count * width for count, width in self.shapes) * self.dtype.itemsize

    @property
    def operations(self) -> int:
        """The fewest floating-point operations that the job needs, whatever a peer spends."""
        ranks = ((count, d, self.rank_at(d)) for count, d in self.shapes)
        return sum(4 * count * d * (k if self.restore else min(k, d - k)) for count, d, k in ranks)

    def shrunk(self) -> "Workload":
        """Return the same job at a size that only shows whether the benchmark works."""
        shapes = tuple(
            dict.fromkeys((8 + m // 512 * 8, 64 + d // 4096 * 8) for m, d in self.shapes)
        )
        return replace(self, model=f"tiny-{self.model}", shapes=shapes[:2])


def _both_layouts(*workloads: Workload) -> list[Workload]:
    return [replace(w, transposed=t) for w in workloads for t in (False, True)]


def _llama(rank: float, dtype: torch.dtype = torch.bfloat16, restore: bool = False) -> Workload:
    if rank < 1:  # All 32 blocks' bases would not fit beside the peers' copies of them.
        return Workload("llama8b/8", LLAMA_BLOCK * 4, rank, dtype)
    return Workload("llama8b", LLAMA_BLOCK * 32, rank, dtype, restore=restore)


_gpt2 = partial(Workload, "gpt2", _GPT2_BLOCK * 12)
_SMALL_LAYERS = Workload("small", ((128, 128),) * 200, 16)
ON_CPU = [
    *_both_layouts(_gpt2(16), _gpt2(50), _gpt2(0.4), _gpt2(0.8), _gpt2(50, torch.bfloat16)),
    _SMALL_LAYERS,
    *_both_layouts(*(_gpt2(rank, restore=True) for rank in (16, 50, 0.4))),
]
ON_GPU = [
    *(_llama(rank) for rank in (16, 50, 128, 0.4, 0.8)),
    _llama(50, torch.float32),
    _llama(50, restore=True),
    *_both_layouts(_gpt2(50, torch.bfloat16)),
    _SMALL_LAYERS,
]
_SCALING = [
    Workload(f"scale{times}x", tuple((times * m, d) for m, d in _GPT2_BLOCK * 4), 50)
    for times in (1, 10)
]
# Where arithmetic limits the speed, one block gives the ratios of twelve, in a twelfth of the time.
_ONE_BLOCK = _both_layouts(
    *(Workload("block", _GPT2_BLOCK, rank) for rank in (128, 0.4, 0.8)),
    Workload("block", _GPT2_BLOCK, 0.4, restore=True),
    *(Workload("block", _GPT2_BLOCK, 50, torch.bfloat16, restore=r) for r in (False, True)),
)
_RULES = ("adamw", "rows")
STEPS_ON_CPU = [
    *(_gpt2(rank, optimizer=rule) for rank in (16, 32, 128) for rule in _RULES),
    *(_gpt2(128, optimizer=rule, precision="medium") for rule in _RULES),
    *(_gpt2(128, torch.bfloat16, optimizer=rule) for rule in _RULES),
    Workload("224x32x32", ((32, 32),) * 224, 4, optimizer="torch-adamw"),
]
_llama_block = partial(Workload, "llama8b/32", LLAMA_BLOCK)
STEPS_ON_GPU = [
    *(
        _llama_block(rank, dtype, optimizer="adamw")
        for dtype in (torch.bfloat16, torch.float32)
        for rank in (16, 128)
    ),
    _llama_block(128, torch.bfloat16, optimizer="rows"),
    _llama_block(128, optimizer="rows", precision="high"),
]
# One block is over in two milliseconds. Four are as many as fit an 80 GB card beside their peers.
LONGER_STEPS_ON_GPU = [replace(w, model="llama8b/8", shapes=LLAMA_BLOCK * 4) for w in STEPS_ON_GPU]
_STEPS = STEPS_ON_CPU + STEPS_ON_GPU + LONGER_STEPS_ON_GPU
ALL = list(dict.fromkeys(ON_CPU + ON_GPU + _SCALING + _ONE_BLOCK + _STEPS))


def select(patterns: Sequence[str], device: torch.device) -> list[Workload]:
    """Return the workloads that globs name; without any, those that suit the device."""
    if not patterns:
        return ON_CPU + STEPS_ON_CPU if device.type == "cpu" else ON_GPU + STEPS_ON_GPU
    for pattern in patterns:
        if not any(fnmatchcase(workload.name, pattern) for workload in ALL):
            raise ValueError(f"no workload matches {pattern!r}; `gpm-fast bench --list` names them")
    return [w for w in ALL if any(fnmatchcase(w.name, pattern) for pattern in patterns)]
