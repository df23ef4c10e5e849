"""The Triton backend sorts jobs by configuration, and launches each configuration's kernels."""

import os
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.interface import (
    Backend,
    BackendBrokenError,
    BackendUnavailableError,
    GramJob,
    Job,
    Launch,
    Mode,
    Problem,
    UpdateJob,
    UpdateLaunch,
    basis_divisor,
    grouped,
)
from gpm_fast._backends.precision import is_capturing, product_eps
from gpm_fast._backends.rule import Hyperparameters, Rule, Update, UpdateKind
from gpm_fast._backends.triton.config import (
    WIDTH_UNIT,
    Config,
    choose_config,
    is_aligned,
    rank_block,
)
from gpm_fast._backends.triton.grid import plan_fused, plan_tiled
from gpm_fast._backends.triton.table import (
    FP16_LIFT,
    WORD_COUNTS,
    Phase,
    StateWords,
    StepWords,
    as_word,
    build_table,
    fp32_bits,
    group_words,
)
from gpm_fast._backends.tuned import gpu_arch

_INTERPRETED_PROCESSORS = 2  # few, so that small tests reach every path
_NEEDS_GPU = "it needs a GPU; with TRITON_INTERPRET=1 set at start, it runs slowly on CPU tensors"

_Group = Callable[..., None]
"""Launches the kernels of one configuration, given what this call sent to the device."""


@cache
def _kernel(module: str = "kernel") -> ModuleType:
    if find_spec("triton") is None:
        raise BackendUnavailableError("it needs Triton 3.6 or newer")
    try:
        return import_module(f"gpm_fast._backends.triton.{module}")
    except (ImportError, AttributeError) as error:
        raise BackendBrokenError(f"it needs Triton 3.6 or newer ({error})") from error


def _rule_kernel(kind: UpdateKind) -> ModuleType:
    """Return the rule's module: `largest_rank`, `choose_config`, `plan` and `launches`."""
    return _kernel(kind.rule.kernel)


class TritonBackend(Backend):
    name = "triton"

    def __init__(self, device: torch.device) -> None:
        # The table holds raw addresses, so the kernel must run where the tensors are.
        if device.type == "cuda":
            if gpu_arch(device) < 80:
                raise BackendUnavailableError("it needs an NVIDIA GPU of sm_80 or newer")
            if _kernel().INTERPRETED:
                raise BackendUnavailableError("with TRITON_INTERPRET set it takes CPU tensors only")
        elif (
            device.type != "cpu"
            or "TRITON_INTERPRET" not in os.environ
            or not _kernel().INTERPRETED
        ):
            raise BackendUnavailableError(_NEEDS_GPU)
        self._arch = gpu_arch(device)

    def pack_key(self, problem: Problem) -> Hashable:
        return problem.dtype

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        (width, rank), dtype = basis.shape, problem.dtype
        shape = (width + -width % WIDTH_UNIT, rank + -rank % rank_block(rank, dtype))
        packed = basis.new_zeros(shape, dtype=dtype)
        packed[:width, :rank] = basis
        if dtype != torch.float32:
            return packed.div_(basis_divisor(width, dtype))
        parts = packed.mul_(FP16_LIFT).half().repeat(2, 1)
        parts[len(packed) :] = packed.sub_(parts[: len(packed)])
        return parts

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        with torch.cuda.device_of(jobs[0].packed):
            groups = [
                (_prepare_tiled if config.tiled else _prepare_fused)(config, jobs, positions)
                for config, positions in grouped(jobs, self.config).items()
            ]
        upload = _Upload()

        def launch(tensors: Sequence[Tensor]) -> None:
            with torch.cuda.device_of(tensors[0]):
                addresses = upload([tensor.data_ptr() for tensor in tensors], tensors[0].device)
                for group in groups:
                    group(addresses)

        return launch

    def fuses(self, rule: Rule) -> bool:
        return find_spec(f"{__package__}.{rule.kernel}") is not None

    def update_refusal(self, problem: Problem, kind: UpdateKind) -> str | None:
        limit = _rule_kernel(kind).largest_rank(problem.dtype, is_aligned(problem), self._arch)
        if problem.rank <= limit:
            return None
        layer = "this dtype on this GPU" if is_aligned(problem) else "rows not aligned to 16 bytes"
        return f"fuses the whole step up to rank {limit} for {layer}, and this is {problem.rank:,}"

    def update_eps(self, problem: Problem, kind: UpdateKind) -> float:
        is_rounded = self.update_config(problem, kind).rounded
        return product_eps(problem.dtype, kind.precision if is_rounded else "highest")

    def prepare_update(self, jobs: Sequence[UpdateJob], kind: UpdateKind) -> UpdateLaunch:
        restores, device = [job.restore for job in jobs], jobs[0].restore.packed.device
        for restore in restores:
            if refusal := self.update_refusal(restore.problem, kind):
                raise ValueError(f"backend 'triton' {refusal}")
        configs = grouped(restores, lambda problem: self.update_config(problem, kind))
        with torch.cuda.device_of(restores[0].packed):
            groups = [_prepare_update(kind, c, restores, own) for c, own in configs.items()]
        uploads = _Upload(), _Upload(), _Upload()

        def launch(update: Update) -> None:
            with torch.cuda.device_of(update.weights[0]):
                # A converted rate must live until the launch, so `update` holds it.
                update = update._replace(groups=[_with_fp32_rate(g, device) for g in update.groups])
                words = zip(uploads, _update_words(jobs, update, device), strict=True)
                tables = [upload(values, device) for upload, values in words]
                kernels = [own for group in groups for own in group(update.restores, tables)]
                update.wait()
                for kernel in kernels:
                    kernel()

        return launch

    def add_gram(self, job: GramJob) -> None:
        kernels = _kernel("gram")
        rows, factors, normalize, probe, energies, coefficients, sums, gain = job
        (count, width), is_gram = rows.shape, probe is None
        down, along, across = (-(-size // kernels.SIDE) for size in (count, width, job.columns))
        given, sizes = (rows, factors, energies), (rows.stride(0), count, width, job.columns)
        settings = {"GRAM": is_gram, **kernels.OPTIONS}
        with torch.cuda.device_of(rows):
            first = kernels.gram_coefficients_kernel[down, 1 if is_gram else across]
            transposed = None if probe is None else probe.T.contiguous()
            first(*given, transposed, coefficients, *sizes, **settings)
            if sums is not None:
                second = kernels.gram_sums_kernel[along, across]
                second(*given, coefficients, sums, gain, *sizes, int(normalize), **settings)

    def describe(self, problem: Problem) -> str:
        config = self.config(problem)
        kind = "two products" if config.tiled else "fused"
        where = ", interpreted" if _kernel().INTERPRETED else ""
        return f"triton ({kind}, {config.tiling.block_m} × {config.block_k} tiles{where})"

    def describe_update(self, problem: Problem, kind: UpdateKind) -> str:
        config = self.update_config(problem, kind)
        notes = ", 11-bit operands" * config.rounded + ", interpreted" * bool(_kernel().INTERPRETED)
        return f"triton (whole step, {config.tiling.block_m} × {config.block_k} tiles{notes})"

    def update_config(self, problem: Problem, kind: UpdateKind) -> Config:
        layer = (problem.rank, problem.dtype, problem.layout.transposed, is_aligned(problem))
        is_exact = kind.precision == "highest"
        config: Config = _rule_kernel(kind).choose_config(*layer, is_exact, self._arch)
        return config

    def config(self, problem: Problem) -> Config:
        layout, dtype, _, rank, _ = problem
        return choose_config(rank, dtype, layout.transposed, is_aligned(problem), self._arch)


def _prepare_fused(config: Config, jobs: Sequence[Job], positions: Sequence[int]) -> _Group:
    jobs, device = [jobs[position] for position in positions], jobs[0].packed.device
    tiles, length, floats = plan_fused(config, [job.problem for job in jobs], _processors(device))
    table = _to_device(build_table(jobs, positions, tiles, tiles), device)
    kernel, settings = _kernel().project_kernel[(sum(tiles),)], _kernel().settings(config)
    phases = (Phase.SUM, Phase.UPDATE) if floats else (Phase.WHOLE,)

    def launch(addresses: Tensor) -> None:
        parts = addresses.new_empty(floats or 1, dtype=torch.float32)
        for phase in phases:
            kernel(table, addresses, parts, len(positions), length, phase.value, **settings)

    return launch


def _prepare_tiled(config: Config, jobs: Sequence[Job], positions: Sequence[int]) -> _Group:
    jobs, device = [jobs[position] for position in positions], jobs[0].packed.device
    grid = plan_tiled(config, [job.problem for job in jobs])
    table = _to_device(build_table(jobs, positions, grid.tiles, grid.patches), device)
    kernels, settings = _kernel("products"), _kernel().settings(config)
    rows = max(len(tiles) for tiles, _ in grid.rounds) * config.tiling.block_m
    updates = any(job.problem.mode is not Mode.ANCHOR for job in jobs)

    def launch(addresses: Tensor) -> None:
        scratch = addresses.new_empty(rows * config.block_k, dtype=config.dtype)
        scratch = scratch.view(jobs[0].packed.dtype)  # In fp32, both have two parts.
        scales = addresses.new_empty(rows, dtype=torch.float32)
        given = (table, addresses, scratch, scales, len(positions))
        for tiles, patches in grid.rounds:
            kernels.coefficients_kernel[(len(tiles),)](*given, tiles.start, **settings)
            if updates:
                starts = (tiles.start, patches.start, grid.band)
                kernels.update_kernel[(len(patches),)](*given, *starts, **settings)

    return launch


def _prepare_update(
    kind: UpdateKind, config: Config, jobs: Sequence[Job], positions: Sequence[int]
) -> Callable[[bool, Sequence[Tensor]], list[Callable[[], object]]]:
    """Return a function that readies one step's launches, with their scratch, but runs none."""
    jobs, device = [jobs[position] for position in positions], jobs[0].packed.device
    module, settings = _rule_kernel(kind), _kernel().settings(config)
    grid = module.plan(config, [job.problem for job in jobs])
    table = _to_device(build_table(jobs, positions, grid.tiles, grid.patches), device)
    return lambda restores, sent: module.launches(grid, settings, restores, table, *sent)


def _with_fp32_rate(group: Hyperparameters, device: torch.device) -> Hyperparameters:
    on_device = isinstance(group.lr, Tensor) and group.lr.device == device
    return group._replace(lr=torch.as_tensor(group.lr).float() if on_device else float(group.lr))


def _update_words(
    jobs: Sequence[UpdateJob], step: Update, device: torch.device
) -> tuple[list[int], list[int], list[int]]:
    """Return the kernel's `gradients`, `states` and `numbers`. Nothing is read from the device."""
    counts = [
        None if t.device == device and t.dtype == torch.float32 else int(t) for t in step.steps
    ]
    latest = max(count or 0 for count in counts)
    states: list[int] = []
    per_job = zip(jobs, step.weights, step.state[0], step.state[-1], step.steps, strict=True)
    for (job, w, m, v, tensor), count in zip(per_job, counts, strict=True):
        where = (tensor.data_ptr(), 0) if count is None else (0, latest - count)
        rounding = (0 if job.seed is None else job.seed + 1, fp32_bits(job.slack))
        states += StateWords(w.data_ptr(), m.data_ptr(), v.data_ptr(), *where, job.group, *rounding)
    scaler = (0 if t is None else t.data_ptr() for t in (step.grad_scale, step.found_inf))
    numbers = list(StepWords(latest, *scaler))
    for group in step.groups:
        lr = (0.0, group.lr.data_ptr()) if isinstance(group.lr, Tensor) else (group.lr, 0)
        numbers += group_words(group, *lr)
    return [g.data_ptr() for g in step.gradients], states, numbers


class _Upload:
    """Sends values to the device, unless the last call sent the same ones on the same stream."""

    def __init__(self) -> None:
        self._last: tuple[object, Tensor] | None = None

    def __call__(self, values: list[int], device: torch.device) -> Tensor:
        if is_capturing():  # a graph must own what it reads, and writes nothing until its replay
            return _to_device(values, device)
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        last = self._last
        if last is None or last[0] != (values, stream):
            last = self._last = (values, stream), _to_device(values, device)
        return last[1]


@cache
def _processors(device: torch.device) -> int:
    if device.type == "cpu":
        return _INTERPRETED_PROCESSORS
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _to_device(values: Sequence[int], device: torch.device) -> Tensor:
    """Send values as a kernel's arguments, so that nothing waits and a CUDA graph keeps a copy."""
    size = next((size for size in WORD_COUNTS if size >= len(values)), WORD_COUNTS[-1])
    words = [as_word(value) for value in values] + [as_word(0)] * (-len(values) % size)
    out = torch.empty(len(words), dtype=torch.int64, device=device)
    for first in range(0, len(words), size):
        own = tuple(words[first : first + size])
        # Triton 3.9 warns unless the last option is given.
        _kernel().write_kernel[(1,)](out, first, own, num_warps=1, enable_fp_fusion=True)
    return out
