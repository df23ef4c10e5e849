"""How the kernel for clusters shares out a layer. The sizes are those of csrc/cuda."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

from gpm_fast._backends.cuda.config import CHUNK_BYTES, WARPS, padded_rank
from gpm_fast._backends.interface import Mode, Problem

PANEL = 16
_HELD_CHUNKS = 8  # in one warp's registers
_CLUSTER_SIZES = (16, 8, 4, 2)
_EXCHANGED_RANK = 64  # A larger rank takes two exchanges.
_BARRIER_BYTES = 16


class Cluster(NamedTuple):
    """Layers with equal clusters share a launch."""

    dtype: torch.dtype
    padded_rank: int
    blocks: int  # that share a panel
    warps: int  # of each block that do
    chunks: int  # of each vector that one warp holds

    @property
    def shared_bytes(self) -> int:
        mailbox = _BARRIER_BYTES + 4 * PANEL * min(self.padded_rank, _EXCHANGED_RANK)
        return 2 * WARPS * mailbox + self.warps * self.chunks * CHUNK_BYTES * self.padded_rank


def fitting_clusters(problem: Problem, shared_limit: int) -> Iterator[Cluster]:
    """Yield the ways in which the fewest warps hold a panel, large clusters first.

    Those leave a few more processors idle, but each block loads less of the basis, and has more
    panels under way.
    """
    (_, width, _, transposed), dtype, aligned, rank, mode = problem
    if dtype.itemsize != 2 or transposed or not aligned or mode is Mode.KEEP:
        return
    chunks, rank = -(-width * dtype.itemsize // CHUNK_BYTES), padded_rank(rank)
    peers = 1 << ((chunks - 1) // _HELD_CHUNKS).bit_length()
    for blocks in _CLUSTER_SIZES:
        cluster = Cluster(dtype, rank, blocks, peers // blocks, -(-chunks // peers))
        # Each peer adds up at least four of a panel's sums.
        can_share = 1 <= cluster.warps <= WARPS and 4 * peers <= PANEL * rank
        if can_share and cluster.shared_bytes <= shared_limit:
            yield cluster
