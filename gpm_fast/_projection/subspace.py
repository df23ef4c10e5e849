"""A basis, checked once, and its packed forms."""

import copy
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
    """Packs on first use, since the form depends on the dtype and orientation of the tensors.

    Only the packed forms take room on `device`, unless the basis is trusted.
    """

    def __init__(
        self,
        label: str,
        basis: Tensor,
        *,
        trusted: bool,
        device: torch.device | None = None,
        may_complement: bool = True,
    ) -> None:
        check_basis_shape(label, basis)
        self.device = device or basis.device
        self.basis = basis.detach()
        if not trusted:
            check_orthonormal(label, self.basis.to(self.device))
            self.basis = self.basis.to("cpu", copy=True)  # the caller may change theirs
        self.width, self.rank = basis.shape
        self.trusted = trusted
        self.needs_kernel = 0 < self.rank < self.width
        # A trusted basis serves one call, which would not repay the factorisation.
        self.prefers_complement = may_complement and not trusted and 2 * self.rank > self.width
        self._settled: Tensor | None = None
        self._packed: dict[Hashable, Tensor] = {}

    def columns(self, problem: Problem, dtype: torch.dtype) -> Tensor:
        """What a kernel multiplies by: the basis, or its complement."""
        if self.trusted:
            return self.basis
        return self._columns(problem.mode is Mode.KEEP).to(dtype).to(self.device)

    def all_columns(self, *, filled: bool) -> Tensor:
        """The basis, and beside it the complement if that is used; or only room for them."""
        dtype = torch.promote_types(self.basis.dtype, torch.float32)
        sides = (False, True) if self.prefers_complement else (False,)
        if filled:
            return torch.cat([self._columns(side).to("cpu", dtype) for side in sides], dim=1)
        count = self.width if self.prefers_complement else self.rank
        return self.basis.new_empty(self.width, count, dtype=dtype)

    def settle(self, columns: Tensor) -> None:
        """Pack from what `all_columns` gave on some rank."""
        self._settled, self.basis = columns, columns[:, : self.rank]
        self._packed = {}

    def rows(self, indices: Tensor) -> "Subspace":
        """For a rank with only these entries of each vector. It may have more columns than rows."""
        part = copy.copy(self)
        part.width, part.prefers_complement, part._packed = len(indices), False, {}
        if self.needs_kernel:
            dtype = torch.promote_types(self.basis.dtype, torch.float32)
            part.settle(self._columns(False).to("cpu", dtype)[indices])
        elif self.rank:
            part.rank = part.width
        return part

    def packed(self, label: str, backend: Backend, problem: Problem) -> Tensor:
        key = (backend.name, problem.mode is Mode.KEEP, backend.pack_key(problem))
        if key not in self._packed:
            if not self.trusted:
                refuse_during_capture(label, self.device)
            columns = self.columns(problem, backend.sum_dtype(problem.dtype))
            self._packed[key] = backend.pack(columns, problem)
        return self._packed[key]

    def _columns(self, of_complement: bool) -> Tensor:
        if self._settled is not None:
            return self._settled[:, self.rank :] if of_complement else self.basis
        exact = complement if of_complement else orthonormalize
        return exact(self.basis.to(precise_device(self.device)))
