"""What keeps replicas equal bit for bit: the same kernels, on the same packed numbers."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._peers import Peers
from gpm_fast._projection.choice import Chooser, Offer
from gpm_fast._projection.subspace import Subspace

_SAME_CALLS = "every rank must use the same settings, and load the same memory"


class Likeness(NamedTuple):
    """Of a layer, for comparing between ranks."""

    form: Mapping[str, object]
    checksum: float


def checksum(basis: Tensor) -> float:
    """Of the span, so rounding barely moves it."""
    probe = torch.arange(len(basis), dtype=torch.float32, device=basis.device).square_().cos_()
    return float(torch.mv(basis.detach().float().T, probe).square().sum())


def check_alike(peers: Peers, layers: Sequence[Mapping[str, Likeness]]) -> None:
    """`layers` has each rank's, by name."""
    for rank, theirs in enumerate(layers):
        for name in layers[0] | dict(theirs):  # type: ignore[operator]
            one, other = layers[0].get(name), theirs.get(name)
            if one is None or other is None or list(layers[0]) != list(theirs):
                cause = "have different layers; for a pipeline, give each stage its process_group"
            elif odd := next((k for k in one.form if one.form[k] != other.form[k]), None):
                cause = (
                    f"have {odd} {one.form[odd]} and {other.form[odd]} for {name}; {_SAME_CALLS}"
                )
            elif not math.isclose(one.checksum, other.checksum, rel_tol=1e-4, abs_tol=1e-6):
                cause = f"have different bases for {name}; {_SAME_CALLS}"
            else:
                continue
            raise ValueError(f"ranks {peers.global_rank(0)} and {peers.global_rank(rank)} {cause}")


def agree(peers: Peers, choosers: Sequence[Chooser], subspaces: Mapping[str, Subspace]) -> None:
    """Threads and processors change a factorisation's last bits, so one rank does each."""
    check_alike(peers, peers.each(lambda: {n: _likeness(s) for n, s in subspaces.items()}))
    if choosers:
        offers = peers.each(choosers[0].offer)
        peers.each(partial(_accept, choosers, offers))
    work = sorted((s for s in subspaces.values() if s.needs_kernel), key=lambda s: -s.width)
    for first in range(0, len(work), peers.size):
        dealt, columns = work[first : first + peers.size], list[Tensor]()
        peers.each(partial(_factorise, dealt, peers.rank, columns))
        for owner, subspace in enumerate(dealt):
            peers.broadcast_(owner, columns[owner])
            subspace.settle(columns[owner])


def _accept(choosers: Sequence[Chooser], offers: Sequence[Offer]) -> None:
    for chooser in choosers:
        chooser.accept(offers)


def _likeness(subspace: Subspace) -> Likeness:
    form = {"d": subspace.width, "k": subspace.rank, "dtype": subspace.basis.dtype}
    return Likeness(form, checksum(subspace.basis))


def _factorise(dealt: Sequence[Subspace], rank: int, columns: list[Tensor]) -> None:
    columns += [s.all_columns(filled=owner == rank) for owner, s in enumerate(dealt)]
