"""The anchors that a memory keeps for half-precision weights.

W M differs from its anchor by the weight's rounding. Anchors that were taken anew at each resume
and each recording would add those errors up, so the first ones are saved and carried on. They are
whole, on the host and in fp32, so they fit any sharding. With a sharded weight, all its processes
must call these functions.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from gpm_fast._distributed.dtensor import sum_terms_
from gpm_fast._linalg import to_fp64
from gpm_fast._memory.memory import Entry, Memory
from gpm_fast._memory.tolerances import HALF_TOLERANCES, is_beyond_rounding
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sites import ProtectedTensor, Site

_ELEMENTS_AT_ONCE = 1 << 20  # This bounds the copy in fp64.


def _keeps_anchor(site: Site, basis: Tensor, scan: ModelScan) -> bool:
    """Return whether a site's anchor is kept. Merging an adapter would outdate its base layer's."""
    is_half = site.weight.dtype in HALF_TOLERANCES and not site.placement.is_flat
    # Outside a stack, a layer at k = 0 has no anchor, and one at k = d is restored exactly.
    is_rounded = site.part.member is not None or 0 < basis.shape[1] < len(basis)
    is_adapted = scan.structure.adapted.get(site.weight)
    return site.is_projected and is_half and is_rounded and not is_adapted


def for_step(
    tensors: Iterable[ProtectedTensor], scan: ModelScan, memory: Memory
) -> dict[Site, Tensor]:
    """Return the anchors that half-precision weights had before their latest rounding."""
    recorded = set(scan.sites)  # An adapter has no entry of its own.
    entries = {
        site: memory.entry(site) for own in tensors for site in own.sites if site in recorded
    }
    return {
        s: _current(s, entry) for s, entry in entries.items() if _keeps_anchor(s, entry.basis, scan)
    }


def _current(site: Site, entry: Entry) -> Tensor:
    """Return the entry's anchor if only rounding lies between it and the weight, or else W M."""
    now, scale = _response(site, entry.basis)
    return (
        entry.anchor if entry.anchor is not None and _fits(site, entry.anchor, now, scale) else now
    )


def with_anchors(memory: Memory, anchors: Mapping[Site, Tensor | None]) -> Memory:
    entries = {site: memory.entry(site)._replace(anchor=own) for site, own in anchors.items()}
    return memory.with_entries(entries)


def carried(old: Memory, new: Memory, scan: ModelScan) -> Memory:
    """Return the new memory with its anchors: the old ones turned to the new bases, or else W M."""
    anchors: dict[Site, Tensor | None] = {}
    for site in scan.sites:
        entry, basis = old.entry(site), new.entry(site).basis
        is_wanted = site.weight.requires_grad or entry.anchor is not None
        if is_wanted and _keeps_anchor(site, basis, scan):
            anchors[site] = _response(site, basis)[0] - _rounding(site, entry, basis)
        elif entry.anchor is not None:
            anchors[site] = None
    return with_anchors(new, anchors)


def _rounding(site: Site, entry: Entry, basis: Tensor) -> Tensor | float:
    """Return the part of W · basis that the entry's anchor shows to be rounding."""
    if entry.anchor is None:
        return 0.0
    now, scale = _response(site, entry.basis)
    if not _fits(site, entry.anchor, now, scale):
        return 0.0
    overlaps = (to_fp64(entry.basis).T @ to_fp64(basis)).cpu()
    return ((now - entry.anchor).double() @ overlaps).float()


def dropped(memory: Memory, scan: ModelScan) -> Memory:
    sites = (site for site in scan.sites if memory.entry(site).anchor is not None)
    return with_anchors(memory, dict.fromkeys(sites))


def _fits(site: Site, anchor: Tensor, now: Tensor, scale: float) -> bool:
    if anchor.shape != now.shape or not (anchor - now).isfinite().all():
        return False
    change, size = float((now - anchor).norm()), max(float(anchor.norm()), scale)
    return not is_beyond_rounding(change, size, site.weight.dtype, now.numel())


def _response(site: Site, basis: Tensor) -> tuple[Tensor, float]:
    """Return W M, and the norm that random directions would have given it."""
    matrix, rows, columns = site.placement.vectors(site.region)
    (width, rank), step = basis.shape, max(1, _ELEMENTS_AT_ONCE // max(1, len(columns)))
    sums = to_fp64(matrix[:0]).new_zeros(site.region.count(site.weight), rank + 1)
    own = to_fp64(basis)[columns.to(basis.device)].to(sums.device)
    for places, part in zip(rows.to(sums.device).split(step), matrix.split(step), strict=True):
        part = to_fp64(part)
        sums[places] = torch.cat([part @ own, part.square().sum(dim=1, keepdim=True)], dim=1)
    if split := site.placement.holders():
        sum_terms_([(split, sums)])
    return sums[:, :-1].to("cpu", torch.float32), float(sums[:, -1].sum() * rank / width) ** 0.5
