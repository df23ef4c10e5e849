"""A workload's data, and each way to do its step."""

from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from gpm_fast._cli.bench.workloads import Workload
from gpm_fast._projection.projector import Projector
from gpm_fast._timing import Step as Step

_LayerStep = Callable[[Tensor, Tensor, Tensor | None], object]

OURS = "gpm_fast"
_RANK_MULTIPLE = 8  # cuBLAS has its fast kernels only for rows that are multiples of 16 bytes
# Each peer of a projection, and whether it applies to a workload on a type of device.
PEERS: dict[str, Callable[[Workload, str], bool]] = {
    "mm+addmm_": lambda w, _: True,
    "padded": lambda w, _: any(w.rank_at(d) % _RANK_MULTIPLE for _, d in w.shapes),
    "swapped": lambda w, _: w.transposed,
    "via fp32": lambda w, device: device != "cuda" and w.dtype != torch.float32,
    "graph": lambda _, device: device == "cuda",
    "compile": lambda w, _: True,
    "dense": lambda w, _: not w.restore,  # The paper has no restore.
    "project_": lambda w, _: w.restore,
}


def mm_addmm(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    """Project the rows of `g`, or restore them to `anchor`, as one would in plain PyTorch."""
    if g.is_contiguous():
        coefficients = g @ basis
        g.addmm_(coefficients if anchor is None else coefficients.sub_(anchor), basis.T, alpha=-1)
    else:  # written for the weight as it is stored, as a user of Conv1D would
        coefficients = basis.T @ g.T
        g.T.addmm_(basis, coefficients if anchor is None else coefficients.sub_(anchor.T), alpha=-1)


def padded(basis: Tensor) -> Tensor:
    """Return the basis with columns of zeros appended, up to a multiple of 8."""
    return torch.nn.functional.pad(basis, (0, -basis.shape[1] % _RANK_MULTIPLE))


def _swapped(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    """Take a Conv1D's first product in the other order, which some BLAS libraries run faster."""
    coefficients = g @ basis
    g.addmm_(coefficients if anchor is None else coefficients.sub_(anchor), basis.T, alpha=-1)


def _via_fp32(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    wide = g.float()
    mm_addmm(wide, basis, anchor)
    g.copy_(wide)


def _formula(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    g.sub_((g @ basis if anchor is None else g @ basis - anchor) @ basis.T)


def _dense(g: Tensor, projector: Tensor, anchor: Tensor | None) -> Tensor:
    return g - g @ projector if g.is_contiguous() else g.T - projector @ g.T


def peer_names(workload: Workload, device: torch.device) -> list[str]:
    """Return the peers that apply to the workload on this device."""
    return [name for name, applies in PEERS.items() if applies(workload, device.type)]


class Arena:
    """Random data for a workload. On a GPU a step runs over `copies` of it, to outgrow the L2."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = workload
        self.device = device
        self.copies = 1
        if device.type == "cuda":
            cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size
            self.copies = min(32, 1 + 3 * cache_bytes // workload.nbytes)
        random = partial(
            torch.randn, generator=torch.Generator(device).manual_seed(0), device=device
        )
        self._first_bases = {
            width: torch.linalg.qr(random(width, workload.rank_at(width))).Q.contiguous()
            for width in dict.fromkeys(width for _, width in workload.shapes)
        }
        # Each layer has a basis of its own, as in a real model.
        self.bases = [self._first_bases[d].roll(i, 0) for i, (_, d) in enumerate(workload.shapes)]
        stored = [shape[::-1] if workload.transposed else shape for shape in workload.shapes]
        self.tensors = [
            [random(shape, dtype=workload.dtype) for shape in stored] for _ in range(self.copies)
        ]

    def projector(self, backend: str | None) -> Projector:
        return Projector(self.bases, dims=0 if self.workload.transposed else 1, backend=backend)

    def ours(self, projector: Projector, restore: bool) -> Step:
        if restore:
            anchored = [(weights, projector.anchors(weights)) for weights in self.tensors]
            return for_each(projector.restore_, anchored)
        return for_each(projector.project_, [(grads,) for grads in self.tensors])

    def peer(self, name: str, projector: Projector) -> Step:
        dtype = self.workload.dtype
        if name == "project_":
            return self.ours(projector, restore=False)
        if name == "graph":
            return _replayed(self.peer("padded", projector))
        if name == "via fp32":
            return self._loop(_via_fp32, self.bases)
        if name == "dense":  # one projector for each width, which can only flatter it
            dense = cache(lambda d: (self._first_bases[d] @ self._first_bases[d].T).to(dtype))
            return self._loop(_dense, [dense(width) for _, width in self.workload.shapes])
        bases = [basis.to(dtype) for basis in self.bases]
        if name in ("padded", "swapped"):
            step = mm_addmm if name == "padded" else _swapped
            return self._loop(step, [padded(basis) for basis in bases])
        if name == "compile":
            torch.compiler.reset()  # or earlier workloads use up the limit on recompilations
            return self._loop(torch.compile(_formula, dynamic=False, fullgraph=True), bases)
        return self._loop(mm_addmm, bases)

    def _loop(self, step: _LayerStep, operands: Sequence[Tensor]) -> Step:
        layers = []
        for tensors in self.tensors:
            for tensor, operand in zip(tensors, operands, strict=True):
                rows, anchor = tensor.T if self.workload.transposed else tensor, None
                if self.workload.restore:
                    anchor = rows.to(operand.dtype) @ operand
                    if self.workload.transposed and step is not _swapped:
                        anchor = anchor.T.contiguous().T
                layers.append((rows, operand, anchor))
        return for_each(step, layers)


def for_each(function: Callable[..., object], calls: Sequence[tuple[object, ...]]) -> Step:
    def loop() -> None:
        for arguments in calls:
            function(*arguments)

    return loop


def _replayed(step: Step) -> Step:
    step()  # cuBLAS sets itself up outside the capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda keeps_the_operands_alive=step: graph.replay()  # type: ignore[misc]
