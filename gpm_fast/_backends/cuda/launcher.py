"""Sorts jobs by configuration and launches the CUDA kernel once for each."""

from collections.abc import Hashable, Sequence
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from gpm_fast._backends.cuda.cluster import PANEL, Cluster, fitting_clusters
from gpm_fast._backends.cuda.config import (
    CHUNK_BYTES,
    MAX_COUNT,
    MAX_RANK,
    MAX_WIDTH,
    WARPS,
    Config,
    choose_config,
    padded_rank,
)
from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    BackendBrokenError,
    BackendUnavailableError,
    GramJob,
    Job,
    Launch,
    Layout,
    Problem,
    basis_divisor,
    grouped,
    load_native,
)
from gpm_fast._backends.tuned import gpu_arch

_CLUSTER_ARCH = 90  # The kernel for clusters is built for this chip alone.


@cache
def _built() -> ModuleType:
    return load_native("gpm_fast._backends.cuda", "nvcc 12.1 or newer")


class CudaBackend(Backend):
    name = "cuda"

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._arch = self._check_device()
        self._clusters_at_once: dict[Cluster, int] = {}
        native = self._native()
        try:
            self.shared_limit: int = native.shared_memory_limit(self._index())
        except RuntimeError as error:  # such as a driver that is older than the build's runtime
            raise BackendBrokenError(f"its CUDA runtime does not start ({error})") from error

    def refusal(self, problem: Problem) -> str | None:
        limits = {
            "a rank": (problem.rank, MAX_RANK),
            "a width": (problem.layout.width, MAX_WIDTH),
            "a number of vectors": (problem.layout.count, MAX_COUNT),
        }
        for what, (found, limit) in limits.items():
            if found > limit:
                return f"takes {what} of up to {limit:,}, and this is {found:,}; 'triton' takes any"
        return None

    def pack_key(self, problem: Problem) -> Hashable:
        return problem.dtype

    def pack(self, basis: Tensor, problem: Problem) -> Tensor:
        return _packed(basis, problem.dtype)

    def prepare(self, jobs: Sequence[Job]) -> Launch:
        groups = []
        for config, positions in grouped(jobs, self.config).items():
            settings = self._settings(config, [jobs[at].problem.layout for at in positions])
            groups.append((settings, [_row(position, jobs[position]) for position in positions]))

        def launch(tensors: Sequence[Tensor]) -> None:
            addresses = [tensor.data_ptr() for tensor in tensors]
            # The kernel's runtime switches the thread's device, and this switches it back.
            with torch.cuda.device_of(tensors[0]):
                for settings, rows in groups:
                    self._native().run(settings, rows, addresses, self._index(), self._stream())

        return launch

    def add_gram(self, job: GramJob) -> None:
        with torch.cuda.device_of(job.rows):
            self._native().add_gram(*job.as_numbers(), self._index(), self._stream())

    def describe(self, problem: Problem) -> str:
        config = self.config(problem)
        if isinstance(config, Cluster):
            tiles = f"{PANEL} × {config.padded_rank} tiles"
            return f"cuda (fused CUDA C++, {tiles}, clusters of {config.blocks})"
        tiles = f"{config.tiling.panel} × {config.padded_rank} tiles"
        return f"cuda (fused CUDA C++, {tiles}, {config.warps} warps)"

    def config(self, problem: Problem) -> Config | Cluster:
        if self._arch == _CLUSTER_ARCH:
            # A share of a GPU may have no room for a large cluster.
            for cluster in filter(self._resident, fitting_clusters(problem, self.shared_limit)):
                return cluster
        return choose_config(problem, self.shared_limit, self._arch)

    def _settings(self, config: Config | Cluster, layouts: Sequence[Layout]) -> tuple[int, ...]:
        """Return the numbers of `Config` in csrc."""
        if isinstance(config, Cluster):
            panels = sum(-(-layout.count // PANEL) for layout in layouts)
            busy = -(-panels * config.warps // WARPS)
            return _cluster_settings(config, min(busy, self._resident(config)))
        shape = (KERNEL_DTYPES.index(config.dtype), config.transposed, config.padded_rank)
        slots = config.slots(max(layout.width for layout in layouts), self.shared_limit)
        return *shape, config.tiling.panel, config.warps, slots, 0, 0

    def _resident(self, cluster: Cluster) -> int:
        if cluster not in self._clusters_at_once:
            with torch.cuda.device(self._index() if self._device.type == "cuda" else -1):
                count = self._native().resident_clusters(_cluster_settings(cluster), self._index())
            self._clusters_at_once[cluster] = count
        return self._clusters_at_once[cluster]

    def _check_device(self) -> int:
        if (arch := gpu_arch(self._device)) < 80:
            raise BackendUnavailableError("it needs an NVIDIA GPU of sm_80 or newer")
        return arch

    def _native(self) -> ModuleType:
        return _built()

    def _index(self) -> int:
        return torch.cuda.current_device() if self._device.index is None else self._device.index

    def _stream(self) -> int:
        return int(torch.cuda.current_stream(self._device).cuda_stream)


def _cluster_settings(cluster: Cluster, count: int = 1) -> tuple[int, ...]:
    dtype, rank, blocks, warps, chunks = cluster
    return KERNEL_DTYPES.index(dtype), False, rank, PANEL, warps, chunks, blocks, count


def _row(position: int, job: Job) -> tuple[float, ...]:
    ((count, width, stride, _), dtype, aligned, rank, mode), packed, anchors = job
    addresses = (packed.data_ptr(), 0 if anchors is None else anchors.data_ptr())
    gain = basis_divisor(width, dtype)
    return position, *addresses, stride, count, width, gain, rank, int(mode), aligned


def _packed(basis: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the basis as mma's second operands, so that a lane's 16-byte load is two of them.

    There is one copy for each product, of shape (step along d, 16 directions, lane, 16 bytes). A
    lane is (group of 8, word of 4), and its bytes are (operand of 2, register of 2, a word).
    """
    (width, rank), per_word = basis.shape, 4 // dtype.itemsize
    shape = (width + -width % (CHUNK_BYTES // dtype.itemsize), padded_rank(rank))
    padded = basis.new_zeros(shape, dtype=dtype)
    padded[:width, :rank] = basis
    loads = padded_rank(rank) // 16

    # G M sums along d: registers and words run along d, operands and groups along k.
    first = padded.view(-1, 2, 4, per_word, loads, 2, 8).permute(0, 4, 6, 2, 5, 1, 3)
    if dtype == torch.float32:
        # Both operands run along k. Groups 2t and 2t + 1 take rows t and t + 4 of the step, which
        # is where the lane that gets their sums holds its values of G.
        second = padded.view(-1, 2, 4, loads, 2, 2, 4).permute(0, 3, 2, 1, 6, 4, 5)
    else:  # the first copy's roles of d and k, exchanged
        second = padded.view(-1, 2, 8, loads, 2, 4, 2).permute(0, 3, 2, 5, 1, 4, 6)
    return torch.cat([first.flatten() / basis_divisor(width, dtype), second.flatten()])
