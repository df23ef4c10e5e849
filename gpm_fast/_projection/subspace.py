"""A basis, checked once, and its packed forms."""

from collections.abc import Hashable

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend, Mode, Problem
from gpm_fast._projection.capture import refuse_during_capture
from gpm_fast._projection.checks import check_basis_shape


def precise_device(device: torch.device) -> torch.device:
    """Where fp64 work for `device` is done: Apple's GPUs have none."""
    return torch.device("cpu") if device.type == "mps" else device


def to_fp64(tensor: Tensor) -> Tensor:
    return tensor.detach().to(precise_device(tensor.device)).double()


def check_orthonormal(label: str, basis: Tensor) -> float:
    """Returns the largest entry of |MᵀM − I|."""
    check_basis_shape(label, basis)
    if basis.shape[1] == 0:
        return 0.0
    wide = to_fp64(basis)
    if not wide.isfinite().all():
        raise ValueError(f"{label}: basis is not finite: it has a NaN or an inf")
    excess = wide.T @ wide
    excess.diagonal().sub_(1)
    error = excess.abs().max().item()
    limit = max(1e-4, 2 * torch.finfo(basis.dtype).eps)
    if not error <= limit:
        raise ValueError(
            f"{label}: basis is not orthonormal: an entry of MᵀM − I is {error:.2g}, and "
            f"{basis.dtype} allows {limit:.2g}; torch.linalg.qr(basis).Q has the same span"
        )
    # Many small errors can still add up to columns that nearly depend on each other.
    if error * len(excess) > 0.5:
        excess.diagonal().add_(0.5)
        if torch.linalg.cholesky_ex(excess).info:
            raise ValueError(f"{label}: basis is not orthonormal: its columns are nearly dependent")
    return error


def orthonormalize(basis: Tensor) -> Tensor:
    """The same span in fp64, for columns that are nearly orthonormal. Each barely moves."""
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


class Subspace:
    """Packs on first use, since the form depends on the dtype and orientation of the tensors."""

    def __init__(self, label: str, basis: Tensor, *, trusted: bool) -> None:
        if trusted:
            check_basis_shape(label, basis)
            self.basis = basis.detach()
        else:
            check_orthonormal(label, basis)
            self.basis = basis.detach().clone()  # the caller may change theirs
        self.width, self.rank = basis.shape
        self.trusted = trusted
        self._packed: dict[Hashable, Tensor] = {}

    @property
    def prefers_complement(self) -> bool:
        """A trusted basis serves one call, which would not repay the factorisation."""
        return not self.trusted and 2 * self.rank > self.width

    def columns(self, problem: Problem, dtype: torch.dtype) -> Tensor:
        """What a kernel multiplies by: the basis, or its complement."""
        if self.trusted:
            return self.basis
        exact = complement if problem.mode is Mode.KEEP else orthonormalize
        return exact(self.basis).to(dtype).to(self.basis.device)

    def packed(self, label: str, backend: Backend, problem: Problem) -> Tensor:
        key = (backend.name, problem.mode is Mode.KEEP, backend.pack_key(problem))
        if key not in self._packed:
            if not self.trusted:
                refuse_during_capture(label, self.basis.device)
            columns = self.columns(problem, backend.sum_dtype(problem.dtype))
            self._packed[key] = backend.pack(columns, problem)
        return self._packed[key]
