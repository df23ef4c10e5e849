"""Times an optimiser's protected step beside its peers and an unprotected one."""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from math import ceil, inf
from statistics import fmean, median

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._backends.rule import Hyperparameters, Update
from gpm_fast._cli.bench.results import Row
from gpm_fast._cli.bench.steps import (
    OURS,
    PEERS,
    WorkloadData,
    for_each,
    kernels_in,
    mm_addmm,
    openblas,
    padded,
    peer_names,
    via_fp32,
    with_pauses,
)
from gpm_fast._cli.bench.workloads import Workload
from gpm_fast._timing import Step, laps
from gpm_fast._training.adamw import AdamW
from gpm_fast._training.backlog import MOST_UNRESTORED_STEPS
from gpm_fast._training.gpm import GPM
from gpm_fast._training.row_adamw import ROW_ADAMW, RowAdamW

_MakeOptimizer = Callable[[Iterable[nn.Parameter], GPM], Optimizer]

OPTIMIZERS: dict[str | None, _MakeOptimizer] = {
    "adamw": lambda weights, _: AdamW(weights, fused=True),
    "torch-adamw": lambda weights, _: torch.optim.AdamW(weights, fused=True),
    "rows": RowAdamW,
}
# For a workload's `optimizer`, another one of ours that is timed beside it, and its name there.
_RIVALS = {"adamw": ("attach", "torch-adamw"), "rows": ("gpm_fast.AdamW", "adamw")}
_PRODUCTS = {"mm+addmm_": mm_addmm, "via fp32": via_fp32, "openblas": openblas}
_DEFAULTS = Hyperparameters(1e-3, 0.9, 0.999, 1e-8, 0.0, maximize=False)


def measure_step(
    workload: Workload,
    device: torch.device,
    *,
    backend: str | None = None,
    peers: Collection[str] = PEERS,
    rounds: int = 15,
) -> Row:
    """Time our step, its peers and an unprotected step in turns, all at the same precision.

    It needs ten times the memory of the workload's matrices.
    """
    with _precision(workload.precision):
        data = WorkloadData(workload, device)
        ours, gpm = attached(data, new_model(data), workload.optimizer, backend)
        # A mean over a whole cycle of steps takes in the rare restores.
        is_cyclic = workload.optimizer == "rows"
        repeats = ceil(MOST_UNRESTORED_STEPS / rounds) if is_cyclic and device.type == "cpu" else 1
        # Loading the restore's kernels would outweigh many steps. One round is only a rehearsal.
        if is_cyclic and device.type == "cuda" and rounds > 1:
            for_each(ours.step, [()] * MOST_UNRESTORED_STEPS)()
        steps: dict[str, Step] = {OURS: for_each(ours.step, [()] * repeats)}
        if rival := _RIVALS.get(workload.optimizer or ""):
            steps[rival[0]] = attached(data, new_model(data), rival[1], backend)[0].step
        names = [name for name in peer_names(workload, device) if name in peers]
        plain = PlainSteps(data, new_model(data))
        steps |= {name: plain.protected(name) for name in names if name in _PRODUCTS}
        steps["unprotected"] = plain.unprotected.step
        if "openblas" in steps:  # Taking turns, the two libraries' threads would slow each other.
            project, restore = plain.products("openblas")
            steps |= {"openblas": lambda: (project(), restore()), "update": plain.update}
        times = laps(with_pauses(steps), device, rounds, budget=inf if is_cyclic else rounds)
        seconds = {name: median(times[name]) for name in steps}
        seconds[OURS] = fmean(times[OURS]) / repeats if is_cyclic else seconds[OURS]
        if "openblas" in steps:
            seconds["openblas"] += seconds.pop("update")
        return Row(
            workload=workload.name,
            kernels=kernels_in(gpm.describe()),
            seconds=seconds.pop(OURS),
            unprotected_seconds=seconds.pop("unprotected"),
            peer_seconds=seconds,
            state_bytes=_state_bytes(ours),
        )


def new_model(data: WorkloadData) -> nn.ModuleList:
    """Return linear layers with new weights, whose gradients are the workload's tensors."""
    model = nn.ModuleList()
    for stored in data.tensors[0]:
        gradient = stored.T if data.workload.transposed else stored
        count, width = gradient.shape
        model.append(layer := nn.Linear(width, count, bias=False, device="meta"))
        layer.weight = nn.Parameter(gradient.flip(0).mul_(0.02))
        layer.weight.grad = gradient
    return model


def attached(
    data: WorkloadData, model: nn.Module, optimizer: str | None, backend: str | None
) -> tuple[Optimizer, GPM]:
    """Return one of `OPTIMIZERS` under `attach`, and the GPM that protects it."""
    gpm = GPM(model, backend=backend)
    gpm.import_bases(data.bases)
    gpm.attach(own := OPTIMIZERS[optimizer](model.parameters(), gpm))
    return own, gpm


class PlainSteps:
    """The workload's rule as one would write it without this package, on one set of weights."""

    def __init__(self, data: WorkloadData, model: nn.Module) -> None:
        self._data, self._weights = data, list(model.parameters())
        self.unprotected = torch.optim.AdamW(self._weights, fused=True)
        self.update: Step = self.unprotected.step
        if data.workload.optimizer == "rows":  # It neither decays nor restores, which helps it.
            weights = [weight.detach() for weight in self._weights]
            rows = [weight.new_zeros(len(weight), 1, dtype=torch.float32) for weight in weights]
            gradients = list[Tensor](w.grad for w in self._weights if w.grad is not None)
            state = [list(map(torch.zeros_like, weights)), rows]
            update = Update(weights, gradients, state, [], [_DEFAULTS])
            self.update = partial(ROW_ADAMW.unfused_step, update, {})

    def protected(self, peer: str) -> Step:
        project, restore = self.products(peer)
        return lambda: (project(), self.update(), restore())

    def products(self, peer: str) -> list[Step]:
        """Return this peer's projection and its restore."""
        projections, restores = [], []
        for weight, basis in zip(self._weights, self._data.bases, strict=True):
            own = padded(basis) if weight.is_cuda else basis
            own = own.to(weight.dtype) if peer == "mm+addmm_" else own
            projections.append((weight.grad, own, None))
            if self._data.workload.optimizer != "rows":
                restores.append((weight.detach(), own, weight.detach().to(own.dtype) @ own))
        return [for_each(_PRODUCTS[peer], layers) for layers in (projections, restores)]


def _state_bytes(optimizer: Optimizer) -> int:
    values = (value for state in optimizer.state.values() for value in state.values())
    return sum(value.nbytes for value in values if isinstance(value, Tensor))


@contextmanager
def _precision(precision: str) -> Iterator[None]:
    before = matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
