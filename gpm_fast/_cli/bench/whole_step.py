"""One row of the whole step's benchmark: projection, AdamW and restore, beside PyTorch's way."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._cli.bench.contenders import OURS, Arena, for_each, mm_addmm, padded
from gpm_fast._cli.bench.measure import kernels_in
from gpm_fast._cli.bench.workloads import StepWorkload
from gpm_fast._timing import Step, race
from gpm_fast._training.adamw import AdamW
from gpm_fast._training.gpm import GPM

PLAIN, ATTACHED, UNPROTECTED = "mm+addmm_", "attach", "unprotected"


@dataclass
class StepRow:
    """One workload's median times, in seconds for a step."""

    HEADER: ClassVar = ("whole step", "ms", f"vs {PLAIN}", f"vs {ATTACHED}", "cost")

    workload: str
    kernels: list[str]
    seconds: float
    unprotected_seconds: float
    peer_seconds: dict[str, float]

    @property
    def speed_up(self) -> float:
        """The time of PyTorch's own three steps, divided by ours."""
        return self.peer_seconds[PLAIN] / self.seconds

    @property
    def cost(self) -> float:
        """Our time, divided by that of torch's fused AdamW with no protection."""
        return self.seconds / self.unprotected_seconds

    def cells(self) -> list[str]:
        attached = self.peer_seconds.get(ATTACHED)
        return [
            self.workload,
            f"{self.seconds * 1e3:.2f}",
            f"{self.speed_up:.2f}×",
            "-" if attached is None else f"{attached / self.seconds:.2f}×",
            f"{self.cost:.2f}×",
        ]


def measure_step(
    workload: StepWorkload, device: torch.device, *, backend: str | None = None, rounds: int = 15
) -> StepRow:
    """Time our step, its peers and an unprotected step in turns, all at the same precision.

    It needs ten times the memory of the workload's matrices.
    """
    with _precision(workload.precision):
        arena = Arena(workload.matrices, device)
        ours, gpm = attached_step(arena, new_model(arena), backend, is_ours=workload.has_our_adamw)
        steps = {OURS: ours}
        if workload.has_our_adamw:
            steps[ATTACHED], _ = attached_step(arena, new_model(arena), backend, is_ours=False)
        steps[PLAIN], steps[UNPROTECTED] = plain_steps(arena, new_model(arena))
        times = race(steps, device, rounds, budget=rounds)
        kernels = kernels_in(gpm.describe())
    return StepRow(workload.name, kernels, times.pop(OURS), times.pop(UNPROTECTED), times)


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
    arena: Arena, model: nn.Module, backend: str | None, *, is_ours: bool
) -> tuple[Step, GPM]:
    """Return the step of our AdamW, or of torch's, under `attach`, and the GPM that protects it."""
    optimizer = (AdamW if is_ours else torch.optim.AdamW)(model.parameters(), fused=True)
    gpm = GPM(model, backend=backend)
    gpm.import_bases(arena.bases)
    gpm.attach(optimizer)
    return optimizer.step, gpm


def plain_steps(arena: Arena, model: nn.Module) -> tuple[Step, Step]:
    """Return the protected step as one would write it in plain PyTorch, and the unprotected one."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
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
