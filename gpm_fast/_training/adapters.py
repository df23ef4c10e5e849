"""What keeps a LoRA adapter's B A from changing on its base layer's protected inputs M.

A is projected against M like any weight, so A M stays. B must then stay on the span of A M. For a
new adapter that span is made empty, which leaves B free.
"""

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._projection.subspace import to_fp64
from gpm_fast._training.inventory import Adapter


def settle(adapter: Adapter, basis: Tensor) -> Tensor:
    """Returns the basis for B. While B is zero, A can be made orthogonal and no output changes."""
    weight, region = adapter.down.weight, adapter.down.region
    matrix = region.matrix(weight).detach()
    down, basis = to_fp64(matrix), to_fp64(basis)
    leaks, sizes, _ = torch.linalg.svd(down @ basis, full_matrices=False)
    rounding = max(1e-5, 2 * torch.finfo(weight.dtype).eps) * torch.linalg.matrix_norm(down, 2)
    leaks = leaks[:, sizes > rounding]
    if leaks.shape[1] and not adapter.up.weight.any():
        region.write_back(matrix.copy_(reference.project(down, basis)), weight)
        leaks = leaks[:, :0]
    result: Tensor = leaks.to(torch.promote_types(weight.dtype, torch.float32)).to(weight.device)
    return result
