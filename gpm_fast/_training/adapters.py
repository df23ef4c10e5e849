"""What keeps a LoRA adapter's B A from changing on its base layer's protected inputs M.

A is projected against M like any weight, so A M stays. B must then stay on the span of A M. For a
new adapter that span is made empty, which leaves B free.
"""

from typing import Any

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._peers import Peers
from gpm_fast._projection.shards import is_dtensor, local_indices, local_part
from gpm_fast._projection.subspace import to_fp64
from gpm_fast._training.inventory import Adapter


def settle(adapter: Adapter, basis: Tensor, peers: Peers) -> Tensor:
    """Returns the basis for B. While B is zero, A can be made orthogonal and no output changes."""
    weight, region = adapter.down.weight, adapter.down.region
    form = (torch.promote_types(weight.dtype, torch.float32), adapter.up.basis_device)
    if not basis.shape[1]:
        return torch.empty(len(weight), 0, dtype=form[0], device=form[1])
    down = to_fp64(region.matrix(_whole(weight)))
    basis, orthogonal = to_fp64(basis.to(down.device)), None
    leaks, sizes, _ = torch.linalg.svd(down @ basis, full_matrices=False)
    rounding = max(1e-5, 2 * torch.finfo(weight.dtype).eps) * torch.linalg.matrix_norm(down, 2)
    leaks = leaks[:, sizes > rounding]
    if not _whole(adapter.up.weight).any() and leaks.shape[1]:
        orthogonal, leaks = reference.project(down, basis).cpu(), leaks[:, :0]
    orthogonal, leaks = peers.from_rank(0, (orthogonal, leaks.cpu()))  # replicas need equal bits
    if orthogonal is not None:
        _assign(weight, orthogonal.reshape(weight.shape))
    result: Tensor = leaks.to(form[0]).to(form[1])
    return result


def _whole(weight: Any) -> Tensor:
    whole: Tensor = weight.detach().full_tensor() if is_dtensor(weight) else weight.detach()
    return whole


def _assign(weight: Tensor, values: Tensor) -> None:
    for axis in range(weight.ndim) if is_dtensor(weight) else ():
        values = values.index_select(axis, local_indices(weight, axis))
    local_part(weight).detach().copy_(values)
