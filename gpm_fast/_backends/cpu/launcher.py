"""Hands jobs to the C++ kernels, all in one call."""

import os
from collections.abc import Hashable, Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    BackendUnavailableError,
    GramJob,
    Job,
    Launch,
    Mode,
    Problem,
    UpdateJob,
    UpdateLaunch,
    grouped,
    headroom,
    load_native,
)
from gpm_fast._backends.rule import Rule, Update, UpdateKind

_DTYPE_CODES = {dtype: code for code, dtype in enumerate(KERNEL_DTYPES)}
_COST_OF_SEPARATE_PASSES = 24  # their extra memory traffic, in multiply-adds for each element


@cache
def _native() -> ModuleType:
    return load_native("gpm_fast._backends.cpu", "a C++17 compiler with OpenMP")


class CpuBackend(Backend):
    name = "cpu"

    def __init__(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise BackendUnavailableError("it runs on CPU tensors only")
        self.instruction_sets: list[str] = _native().instruction_sets()
        self.isa = os.environ.get("GPM_FAST_CPU_ISA") or self.instruction_sets[0]
        if self.isa not in self.instruction_sets:
            raise ValueError(
                f"GPM_FAST_CPU_ISA is {self.isa!r}, but this processor runs only "
                + ", ".join(self.instruction_sets)
            )

    def anchor_unit(self, problem: Problem) -> float:
        return headroom(problem.layout.width)

    def pack_key(self, problem: Problem) -> Hashable:
        return problem.layout.transposed, self._build_for(problem)

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        # Always a copy, which is aligned and has no lazy negation.
        source = basis.new_empty(basis.shape, dtype=torch.float32).copy_(basis)
        build, shape = self._build_for(problem), _basis_shape(problem)
        packed = source.new_empty(_native().packed_floats(build, shape))
        _native().pack(build, shape, source.data_ptr(), packed.data_ptr())
        return packed

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        calls = [
            (isa, positions, [_job_row(jobs[at]) for at in positions])
            for isa, positions in grouped(jobs, self._isa_for).items()
        ]

        def launch(tensors: Sequence[Tensor]) -> None:
            for isa, positions, table in calls:
                addresses = [tensors[at].data_ptr() for at in positions]
                _native().run(isa, table, addresses, torch.get_num_threads())

        return launch

    def fuses(self, rule: Rule) -> bool:
        return bool(_native().has_rule(self.isa, rule.kernel))

    def update_advice(self, problem: Problem, kind: UpdateKind) -> str | None:
        # Both sides are counted in fp32 multiply-adds for each element. One in bf16 costs half.
        rank, projected = problem.rank, min(problem.rank, problem.layout.width - problem.rank)
        cost = 0.5 if self._uses_bf16_products(problem, kind.precision) else 1.0
        restored = rank if kind.rule.always_restores else 0
        fused = 2 * rank * cost + restored * (1 + cost)
        separate = 2 * projected * (cost if problem.dtype == torch.bfloat16 else 1.0) + 2 * restored
        if fused <= separate + _COST_OF_SEPARATE_PASSES:
            return None
        return f"a separate projection needs only the complement, of rank {projected}"

    def update_eps(self, problem: Problem, kind: UpdateKind) -> float:
        uses_bf16 = self._uses_bf16_products(problem, kind.precision)
        return torch.finfo(torch.bfloat16 if uses_bf16 else torch.float32).eps

    def prepare_update(self, jobs: Sequence[UpdateJob], kind: UpdateKind) -> UpdateLaunch:
        table = []
        for job, *numbers in jobs:
            uses_bf16 = self._uses_bf16_products(job.problem, kind.precision)
            rounded = self._in_bf16(job).data_ptr() if uses_bf16 else 0
            table.append((_job_row(job), rounded, *numbers))

        def launch(update: Update) -> None:
            operands = (update.weights, update.gradients, update.state[0], update.state[-1])
            addresses = [list(map(Tensor.data_ptr, tensors)) for tensors in operands]
            scale = 1.0 if update.grad_scale is None else update.grad_scale.item()
            numbers = (list(map(Tensor.item, update.steps)), update.groups, scale, update.restores)
            update.wait()
            if update.found_inf is None or not update.found_inf.item():
                name, threads = kind.rule.kernel, torch.get_num_threads()
                _native().run_update(self.isa, name, table, addresses, *numbers, threads)

        return launch

    def add_gram(self, job: GramJob) -> None:
        _native().add_gram(self.isa, *job.as_numbers(), torch.get_num_threads())

    def describe(self, problem: Problem) -> str:
        return f"cpu (fused C++, {self._build_for(problem)})"

    def describe_update(self, problem: Problem, kind: UpdateKind) -> str:
        uses_bf16 = self._uses_bf16_products(problem, kind.precision)
        return f"cpu (fused C++, {self._build(torch.bfloat16 if uses_bf16 else torch.float32)})"

    def _build(self, dtype: torch.dtype) -> str:
        """Return the instruction set whose kernels take matrices of `dtype`."""
        return str(_native().serving(self.isa, _DTYPE_CODES[dtype]))

    def _isa_for(self, problem: Problem) -> str:
        """Keep W M from a basis in bf16, whose rounding a restore would take for drift."""
        is_anchored = problem.mode in (Mode.ANCHOR, Mode.RESTORE)
        return self._build(torch.float32) if is_anchored else self.isa

    def _build_for(self, problem: Problem) -> str:
        return str(_native().serving(self._isa_for(problem), _DTYPE_CODES[problem.dtype]))

    def _uses_bf16_products(self, problem: Problem, precision: str) -> bool:
        is_allowed = problem.dtype == torch.bfloat16 or (
            problem.dtype == torch.float32 and precision != "highest"
        )
        return is_allowed and self._build(torch.bfloat16) != self._build(torch.float32)

    def _in_bf16(self, restore: Job) -> Tensor:
        """Return a restore's basis in the form that the bf16 products read."""
        problem, packed, _ = restore
        if "in_bf16" not in (others := vars(packed)):  # There it lives as long as the job.
            basis = packed.new_empty(problem.layout.width, problem.rank)
            shape = _basis_shape(problem)
            _native().unpack(self._isa_for(problem), shape, packed.data_ptr(), basis.data_ptr())
            projection = problem._replace(dtype=torch.bfloat16, mode=Mode.REMOVE)
            others["in_bf16"] = self.pack(basis, projection)
        return others["in_bf16"]  # type: ignore[no-any-return]


def _job_row(job: Job) -> tuple[object, ...]:
    (layout, *_, mode), packed, anchors = job
    place = (packed.data_ptr(), layout.count, layout.stride)
    return (
        _basis_shape(job.problem),
        *place,
        int(mode),
        0 if anchors is None else anchors.data_ptr(),
    )


def _basis_shape(problem: Problem) -> tuple[int, int, bool, int]:
    layout = problem.layout
    return layout.width, problem.rank, layout.transposed, _DTYPE_CODES[problem.dtype]
