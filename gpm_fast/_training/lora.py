"""What keeps a LoRA adapter's B A from changing on its base layer's protected inputs M.

A is projected against M like any weight, so A M stays. B must then stay on the span of A M. For a
new adapter that span is made empty, which leaves B free. Sharded adapters are gathered once a task.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._distributed.group import Processes
from gpm_fast._linalg import to_fp64
from gpm_fast._model.sites import Adapter, ProtectedTensor, Site
from gpm_fast._warnings import CoverageWarning, warn


def prepare_adapters(
    adapters: Sequence[Adapter],
    bases: Mapping[Site, Tensor],
    processes: Processes,
    known: Container[Site],
) -> dict[Site, Tensor]:
    """Return a basis for each B that needs one, with a warning unless all those are `known`."""
    members: defaultdict[Site, list[Adapter]] = defaultdict(list)
    for adapter in adapters:
        members[adapter.up].append(adapter)
    found = {
        own[0]: _up_basis(own, [bases[adapter.base] for adapter in own], processes)
        for own in members.values()
        if any(bases[adapter.base].shape[1] for adapter in own)
    }
    anchored = {adapter: basis for adapter, basis in found.items() if basis.shape[1]}
    if any(adapter.up not in known for adapter in anchored):
        warn(
            CoverageWarning,
            f"{len(anchored)} LoRA adapters, first {next(iter(anchored)).base.label}, already act "
            "on the protected inputs, so they are anchored as they stand and B can barely learn; "
            "merge them (merge_and_unload) and add a new adapter",
        )
    return {adapter.up: basis for adapter, basis in anchored.items()}


def anchors_of_new(
    tensors: Iterable[ProtectedTensor],
    adapters: Sequence[Adapter],
    bases: Mapping[Site, Tensor],
    anchored: Container[Site],
) -> dict[Site, Tensor]:
    """Return zeros for each half-precision A of a new adapter, whose A M is 0 but for rounding."""
    halves = {site for own in tensors if own.tensor.itemsize == 2 for site in own.sites}
    return {
        down: torch.zeros(down.region.count(down.weight), bases[base].shape[1], device="cpu")
        for base, down, up in adapters
        if down in halves and up not in anchored
    }


def changed_adapters(
    moved: Iterable[ProtectedTensor], adapters: Sequence[Adapter]
) -> tuple[set[ProtectedTensor], set[ProtectedTensor]]:
    """Return each A that has moved, and the weights of adapters that merely start anew."""
    tensors = {site: own for own in moved for site in own.sites}
    changed = {adapter.up: adapter for adapter in adapters if adapter.down in tensors}.values()
    if any(adapter.down.placement.is_sharded for adapter in changed):
        # Only some processes may see a shard change, and preparing needs them all.
        raise RuntimeError(
            "a sharded LoRA adapter was changed between steps; call gpm.reanchor() on "
            "every process after such a change"
        )
    restarted = {tensors[s] for own in changed if _is_new(own) for s in own[1:] if s in tensors}
    return {tensors[adapter.down] for adapter in changed}, restarted


def _is_new(adapter: Adapter) -> bool:
    """Return whether B is zero, so that A can be changed without changing any output."""
    return not adapter.up.placement.whole().any()


def _up_basis(members: Sequence[Adapter], bases: Sequence[Tensor], processes: Processes) -> Tensor:
    """Return the span of A M, after making it empty if the adapter is new.

    The members of a stack take turns in B's columns, and each has its own span there.
    """
    _, first, up = members[0]
    weight, is_free = first.weight, _is_new(members[0])
    values, downs, spans = to_fp64(first.placement.whole()), [], []
    for at, (adapter, basis) in enumerate(zip(members, bases, strict=True)):
        down, basis = (
            adapter.down.region.select(values).flatten(1),
            to_fp64(basis.to(values.device)),
        )
        leaks, sizes, _ = torch.linalg.svd(down @ basis, full_matrices=False)
        rounding = max(1e-5, 2 * torch.finfo(weight.dtype).eps) * torch.linalg.matrix_norm(down, 2)
        leaks = leaks[:, sizes > rounding]
        spans.append(leaks.new_zeros(up.width, leaks.shape[1]))
        spans[-1][at :: len(members)] = leaks
        downs.append(reference.project(down, basis) if is_free and leaks.shape[1] else down)
    span, orthogonal = torch.cat(spans, dim=1).cpu(), None
    if is_free and span.shape[1]:
        orthogonal, span = torch.cat(downs).cpu(), span[:, :0].clone()
    orthogonal, span = processes.from_process(0, (orthogonal, span))  # Replicas need equal bits.
    if orthogonal is not None:
        first.placement.assign(orthogonal.reshape(first.placement.shape))
    return span.to(torch.promote_types(weight.dtype, torch.float32)).to(up.basis_device)
