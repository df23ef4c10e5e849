"""Times a projection or a restore beside its peers in plain PyTorch and OpenBLAS."""

import re
import time
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from importlib.util import find_spec
from statistics import median

import torch
from torch import Tensor

from gpm_fast._backends.pytorch import matrix_unit_dtypes
from gpm_fast._cli.bench.results import Row
from gpm_fast._cli.bench.workloads import Workload
from gpm_fast._projection.projector import Projector
from gpm_fast._timing import Step, laps

_LayerStep = Callable[[Tensor, Tensor, Tensor | None], object]

OURS = "gpm_fast"
_RANK_MULTIPLE = 8  # cuBLAS has its fast kernels only for rows that are multiples of 16 bytes.
_HAS_SCIPY = find_spec("scipy") is not None
# Whether each peer applies to a projection on a type of device. `WorkloadData.peer` builds it.
PEERS: dict[str, Callable[[Workload, str], bool]] = {
    "mm+addmm_": lambda w, _: True,
    "padded": lambda w, _: any(w.rank_at(d) % _RANK_MULTIPLE for _, d in w.shapes),
    "swapped": lambda w, _: w.transposed,
    "via fp32": lambda w, device: device != "cuda" and w.dtype != torch.float32,
    "openblas": lambda w, device: (device, w.dtype) == ("cpu", torch.float32) and _HAS_SCIPY,
    "graph": lambda _, device: device == "cuda",
    "compile": lambda w, _: True,
    "dense": lambda w, _: not w.restore,  # The paper has no restore.
    "project_": lambda w, _: w.restore,
}
_LARGEST_SCALED = 1 << 30  # bytes; far past any cache
_HALF_PRODUCTS = 3  # Our Triton kernels take this many in fp16 for the accuracy of one in fp32.


def mm_addmm(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    """Project the rows of `g`, or restore them to `anchor`, as one would in plain PyTorch."""
    if g.is_contiguous():
        coefficients = g @ basis
        g.addmm_(coefficients if anchor is None else coefficients.sub_(anchor), basis.T, alpha=-1)
    else:  # A user of Conv1D would write it for the weight as it is stored.
        coefficients = basis.T @ g.T
        g.T.addmm_(basis, coefficients if anchor is None else coefficients.sub_(anchor.T), alpha=-1)


def padded(basis: Tensor) -> Tensor:
    """Return the basis with columns of zeros appended, up to a multiple of 8."""
    return torch.nn.functional.pad(basis, (0, -basis.shape[1] % _RANK_MULTIPLE))


def _swapped(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    """Take a Conv1D's first product in the other order, which some BLAS libraries run faster."""
    coefficients = g @ basis
    g.addmm_(coefficients if anchor is None else coefficients.sub_(anchor), basis.T, alpha=-1)


def openblas(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    """Make two `sgemm` calls of SciPy's BLAS, which on AMD's cores is faster than PyTorch's."""
    from scipy.linalg.blas import sgemm

    # BLAS takes matrices by columns, so it sees a contiguous one transposed.
    rows, columns = g.numpy(), basis.numpy().T
    if g.is_contiguous():
        sums = sgemm(1.0, columns, rows.T)
        sums = sums if anchor is None else sums - anchor.numpy().T
        sgemm(-1.0, columns, sums, 1.0, rows.T, trans_a=True, overwrite_c=True)
    else:
        sums = sgemm(1.0, rows, columns, trans_b=True)
        sums = sums if anchor is None else sums - anchor.numpy()
        sgemm(-1.0, sums, columns, 1.0, rows, overwrite_c=True)


def via_fp32(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    mm_addmm(wide := g.float(), basis, anchor)
    g.copy_(wide)


def with_pauses(steps: dict[str, Step]) -> dict[str, Step]:
    """Give OpenBLAS the last turn, between pauses, since each library's idle threads spin."""
    own = {name: step for name, step in steps.items() if name != "openblas"}
    if len(own) < len(steps):
        own |= {"pause": partial(time.sleep, 0.02), "openblas": steps["openblas"]}
        own["long pause"] = partial(time.sleep, 0.15)
    return own


def _one_expression(g: Tensor, basis: Tensor, anchor: Tensor | None) -> None:
    g.sub_((g @ basis if anchor is None else g @ basis - anchor) @ basis.T)


def _dense(g: Tensor, projector: Tensor, anchor: Tensor | None) -> Tensor:
    return g - g @ projector if g.is_contiguous() else g.T - projector @ g.T


def peer_names(workload: Workload, device: torch.device) -> list[str]:
    """Return the peers that apply to the workload on this device."""
    return [name for name, applies in PEERS.items() if applies(workload, device.type)]


class WorkloadData:
    """Random tensors and bases. On a GPU a step runs over `copies` of them, to outgrow the L2."""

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
        """Return gpm_fast's projection or restore of all the tensors."""
        if restore:
            anchored = [(weights, projector.anchors(weights)) for weights in self.tensors]
            return for_each(projector.restore_, anchored)
        return for_each(projector.project_, [(grads,) for grads in self.tensors])

    def peer(self, name: str, projector: Projector) -> Step:
        """Return the same job as one of `PEERS` does it."""
        dtype = self.workload.dtype
        if name == "project_":
            return self.ours(projector, restore=False)
        if name == "graph":
            return _as_cuda_graph(self.peer("padded", projector))
        if name in ("via fp32", "openblas"):
            return self._loop(openblas if name == "openblas" else via_fp32, self.bases)
        if name == "dense":  # Layers of one width share a projector, which only helps this peer.
            dense = cache(lambda d: (self._first_bases[d] @ self._first_bases[d].T).to(dtype))
            return self._loop(_dense, [dense(width) for _, width in self.workload.shapes])
        bases = [basis.to(dtype) for basis in self.bases]
        if name in ("padded", "swapped"):
            step = mm_addmm if name == "padded" else _swapped
            return self._loop(step, [padded(basis) for basis in bases])
        if name == "compile":
            torch.compiler.reset()  # Earlier workloads would use up the limit on recompilations.
            return self._loop(torch.compile(_one_expression, dynamic=False, fullgraph=True), bases)
        return self._loop(mm_addmm, bases)

    def _loop(self, step: _LayerStep, operands: Sequence[Tensor]) -> Step:
        """Return a loop that applies `step` to each tensor, with its basis or dense projector."""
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


def _as_cuda_graph(step: Step) -> Step:
    step()  # cuBLAS must set itself up outside the capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return lambda keeps_the_operands_alive=step: graph.replay()  # type: ignore[misc]


class Ceilings:
    """Steps that measure the roofline: an in-place scale, and large matrix products."""

    def __init__(self, workload: Workload, device: torch.device, copies: int = 1) -> None:
        self._workload = workload
        nbytes = min(workload.nbytes * copies, _LARGEST_SCALED)
        self._scaled = torch.randn(nbytes // 4, device=device)
        self._side = min(2048 if device.type == "cpu" else 8192, 4 * int(workload.nbytes**0.5))
        self.steps: dict[str, Step] = {"scale": self._scaled.neg_}
        # A CPU without half-precision arithmetic is fastest in fp32, even for half-precision data.
        is_native = device.type != "cpu" or workload.dtype in matrix_unit_dtypes(device)
        dtypes = [workload.dtype] * is_native + [torch.float32] * (device.type == "cpu")
        self._in_halves = device.type == "cuda" and workload.dtype == torch.float32
        for dtype in dict.fromkeys(dtypes + [torch.float16] * self._in_halves):
            a, b, out = torch.randn(3, self._side, self._side, device=device).to(dtype)
            self.steps[f"product {dtype}"] = partial(torch.mm, a, b, out=out)
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            # The BLAS behind mm runs far below the peak on some processors.
            a, b = (torch.randn(self._side, self._side).to_mkldnn() for _ in range(2))
            self.steps["product oneDNN"] = partial(torch.nn.functional.linear, a, b)

    def floor(self, times: dict[str, float]) -> float:
        """Return the larger of the times that memory and arithmetic alone would take."""
        memory = times["scale"] * self._workload.nbytes / self._scaled.nbytes
        products = (name for name in self.steps if name != "scale")
        repeats = {f"product {torch.float16}": _HALF_PRODUCTS} if self._in_halves else {}
        product = min(times[name] * repeats.get(name, 1) for name in products)
        return max(memory, product * self._workload.operations / (2 * self._side**3))


def kernels_in(description: str) -> list[str]:
    """Return the distinct kernels in a `Projector.describe()`."""
    return sorted(set(re.findall(r": (\w+ \(.*?\))", description)))


def measure_projection(
    data: WorkloadData,
    *,
    backend: str | None = None,
    peers: Collection[str] = PEERS,
    rounds: int = 15,
) -> Row:
    """Time our step, each peer that applies and the two ceilings, in turns."""
    workload, device = data.workload, data.device
    projector = data.projector(backend)
    steps = {OURS: data.ours(projector, workload.restore)}
    failed = {}
    for name in (name for name in peer_names(workload, device) if name in peers):
        try:
            step = data.peer(name, projector)
            step()
        except RuntimeError as error:  # A peer may lack memory, or torch.compile a compiler.
            failed[name] = str(error).strip().splitlines()[0]
        else:
            steps[name] = step
    ceilings = Ceilings(workload, device, data.copies)
    times = laps(with_pauses(steps | ceilings.steps), device, rounds, budget=0.4 * rounds)
    per_copy = {name: median(times[name]) / data.copies for name in steps}
    return Row(
        workload=workload.name,
        kernels=kernels_in(projector.describe()),
        seconds=per_copy.pop(OURS),
        bytes_moved=2 * workload.nbytes,
        operations=workload.operations,
        floor_seconds=ceilings.floor({name: min(times[name]) for name in ceilings.steps}),
        peer_seconds=per_copy,
        failed_peers=failed,
    )
