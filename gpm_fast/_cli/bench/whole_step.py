"""One row of the whole step's benchmark: projection, AdamW and restore, beside PyTorch's way."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._cli.bench.contenders import OURS, Arena, for_each, mm_addmm, padded
from gpm_fast._cli.bench.measure import kernels_in
from gpm_fast._cli.bench.results import Row
from gpm_fast._cli.bench.workloads import Workload
from gpm_fast._timing import Step, race
from gpm_fast._training.adamw import AdamW
from gpm_fast._training.gpm import GPM

_MakeOptimizer = Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer]

_TORCH_ADAMW = partial(torch.optim.AdamW, fused=True)
# For each workload's `optimizer`: the one that is timed, and torch's own for the same rule.
OPTIMIZERS: dict[str | None, tuple[_MakeOptimizer, _MakeOptimizer]] = {
    "adamw": (partial(AdamW, fused=True), _TORCH_ADAMW),
    "torch-adamw": (_TORCH_ADAMW, _TORCH_ADAMW),
}


def measure_step(
    workload: Workload, device: torch.device, *, backend: str | None = None, rounds: int = 15
) -> Row:
    """Time our step, its peers and an unprotected step in turns, all at the same precision.

    It needs ten times the memory of the workload's matrices.
    """
    timed, torchs = OPTIMIZERS[workload.optimizer]
    with _precision(workload.precision):
        arena = Arena(workload, device)
        ours, gpm = attached_step(arena, new_model(arena), timed, backend)
        steps = {OURS: ours}
        if timed is not torchs:
            steps["attach"], _ = attached_step(arena, new_model(arena), torchs, backend)
        steps["mm+addmm_"], steps["unprotected"] = plain_steps(arena, new_model(arena), torchs)
        times = race(steps, device, rounds, budget=rounds)
        return Row(
            workload=workload.name,
            kernels=kernels_in(gpm.describe()),
            seconds=times.pop(OURS),
            unprotected_seconds=times.pop("unprotected"),
            peer_seconds=times,
        )


def new_model(arena: Arena) -> nn.ModuleList:
    """Return linear layers with weights of their own, whose gradients are the arena's tensors."""
    model = nn.ModuleList()
    for stored in arena.tensors[0]:
        gradient = stored.T if arena.workload.transposed else stored
        count, width = gradient.shape
        model.append(layer := nn.Linear(width, count, bias=False, device="meta"))
        layer.weight = nn.Parameter(gradient.flip(0).mul_(0.02))
        layer.weight.grad = gradient
    return model


def attached_step(
    arena: Arena, model: nn.Module, make: _MakeOptimizer, backend: str | None
) -> tuple[Step, GPM]:
    """Return an optimiser's step under `attach`, and the GPM that protects it."""
    optimizer = make(model.parameters())
    gpm = GPM(model, backend=backend)
    gpm.import_bases(arena.bases)
    gpm.attach(optimizer)
    return optimizer.step, gpm


def plain_steps(arena: Arena, model: nn.Module, make: _MakeOptimizer) -> tuple[Step, Step]:
    """Return the protected step as one would write it in plain PyTorch, and the unprotected one."""
    optimizer = make(model.parameters())
    projections, restores = [], []
    for weight, basis in zip(model.parameters(), arena.bases, strict=True):
        own = (padded(basis) if weight.is_cuda else basis).to(weight.dtype)
        projections.append((weight.grad, own, None))
        restores.append((weight.detach(), own, weight.detach() @ own))
    project, restore = for_each(mm_addmm, projections), for_each(mm_addmm, restores)
    return lambda: (project(), optimizer.step(), restore()), optimizer.step


@contextmanager
def _precision(precision: str) -> Iterator[None]:
    before = matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
