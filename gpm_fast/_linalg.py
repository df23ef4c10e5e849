"""Linear algebra on bases, in fp64."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence


def precise_device(device: torch.device) -> torch.device:
    """Return where fp64 work for `device` is done: Apple's GPUs have none."""
    return torch.device("cpu") if device.type == "mps" else device


def to_fp64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(precise_device(tensor.device)).double()


def orthonormalize(basis: Tensor) -> Tensor:
    """Make nearly orthonormal columns exactly so, in fp64. Each barely moves."""
    wide = to_fp64(basis)
    triangle = torch.linalg.cholesky(wide.T @ wide, upper=True)
    result: Tensor = torch.linalg.solve_triangular(triangle, wide, upper=True, left=False)
    return result


def complement(basis: Tensor) -> Tensor:
    reflectors, scales = torch.geqrf(to_fp64(basis))
    width, rank = basis.shape
    last_axes = reflectors.new_zeros(width, width - rank)
    last_axes[rank:].fill_diagonal_(1)
    return torch.ormqr(reflectors, scales, last_axes)


def padded(bases: Sequence[Tensor]) -> Tensor:
    """Return bases of one width as a stack, with columns of zeros after the narrower ones."""
    return pad_sequence([basis.T for basis in bases], batch_first=True).mT
