"""One row of the benchmark: a workload, its peers and its floor, timed in one run."""

import re
from collections.abc import Collection
from functools import partial
from statistics import median

import torch

from gpm_fast._backends.precision import fp32_precision
from gpm_fast._backends.pytorch import matrix_unit_dtypes
from gpm_fast._cli.bench.contenders import OURS, PEERS, Arena, Step, peer_names
from gpm_fast._cli.bench.results import Row
from gpm_fast._cli.bench.workloads import Workload
from gpm_fast._timing import laps

_LARGEST_SCALED = 1 << 30  # bytes; far past any cache
_TF32 = "product TF32"
_TF32_PRODUCTS = 3  # this many give the accuracy of one in fp32, as in our GPU kernels


class Ceilings:
    """The device's best speed at an in-place scale and at a large matrix product."""

    def __init__(self, workload: Workload, device: torch.device, copies: int = 1) -> None:
        self._workload = workload
        nbytes = min(workload.nbytes * copies, _LARGEST_SCALED)
        self._scaled = torch.randn(nbytes // 4, device=device)
        self._side = min(2048 if device.type == "cpu" else 8192, 4 * int(workload.nbytes**0.5))
        self.steps: dict[str, Step] = {"scale": self._scaled.neg_}
        # A CPU without half-precision arithmetic is fastest in fp32, even for half-precision data.
        is_native = device.type != "cpu" or workload.dtype in matrix_unit_dtypes(device)
        dtypes = [workload.dtype] * is_native + [torch.float32] * (device.type == "cpu")
        for dtype in dict.fromkeys(dtypes):
            a, b, out = torch.randn(3, self._side, self._side, device=device).to(dtype)
            self.steps[f"product {dtype}"] = partial(torch.mm, a, b, out=out)
        if device.type == "cuda" and workload.dtype == torch.float32:
            self.steps[_TF32] = partial(_in_tf32, self.steps[f"product {torch.float32}"])
        if device.type == "cpu" and torch.backends.mkldnn.is_available():
            # The BLAS behind mm runs far below the peak on some processors.
            a, b = (torch.randn(self._side, self._side).to_mkldnn() for _ in range(2))
            self.steps["product oneDNN"] = partial(torch.nn.functional.linear, a, b)

    def floor(self, times: dict[str, float]) -> float:
        """Return the larger of the times that memory and arithmetic alone would take."""
        memory = times["scale"] * self._workload.nbytes / self._scaled.nbytes
        products = (name for name in self.steps if name != "scale")
        product = min(times[name] * (_TF32_PRODUCTS if name == _TF32 else 1) for name in products)
        return max(memory, product * self._workload.operations / (2 * self._side**3))


def _in_tf32(product: Step) -> None:
    with fp32_precision(torch.backends.cuda.matmul, "tf32"):
        product()


def kernels_in(description: str) -> list[str]:
    """Return the distinct kernels in a `Projector.describe()`."""
    return sorted(set(re.findall(r": (\w+ \(.*?\))", description)))


def measure(
    arena: Arena,
    *,
    backend: str | None = None,
    peers: Collection[str] = PEERS,
    rounds: int = 15,
) -> Row:
    """Time our step, each peer that applies and the two ceilings, in turns."""
    workload, device = arena.workload, arena.device
    projector = arena.projector(backend)
    steps = {OURS: arena.ours(projector, workload.restore)}
    failed = {}
    for name in (name for name in peer_names(workload, device) if name in peers):
        try:
            step = arena.peer(name, projector)
            step()
        except RuntimeError as error:  # torch.compile without a compiler; no memory for a peer
            failed[name] = str(error).strip().splitlines()[0]
        else:
            steps[name] = step
    ceilings = Ceilings(workload, device, arena.copies)
    times = laps(steps | ceilings.steps, device, rounds, budget=0.4 * rounds)
    per_copy = {name: median(times[name]) / arena.copies for name in steps}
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
