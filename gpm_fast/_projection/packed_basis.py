"""A basis, checked once, and the forms of it that the kernels read."""

import pickle
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from gpm_fast._backends.interface import Backend, Mode, Problem
from gpm_fast._backends.precision import refuse_during_capture
from gpm_fast._linalg import complement, orthonormalize, precise_device
from gpm_fast._projection.checks import check_orthonormal


class PackedBasis:
    """Packs a basis on first use, since the form depends on the tensors' dtype and orientation.

    Only the packed forms take room on `device`. A `one_off` basis serves a single call, which
    would not repay a check, a copy or a complement.
    """

    def __init__(
        self,
        label: str,
        basis: Tensor,
        device: torch.device,
        *,
        one_off: bool = False,
        may_complement: bool = True,
    ) -> None:
        self.device = device
        self.basis = basis.detach()
        if not one_off:
            check_orthonormal(label, self.basis.to(device))
            self.basis = self.basis.to("cpu", copy=True)  # The caller may change theirs.
        self.width, self.rank = basis.shape
        self.one_off = one_off
        self.needs_kernel = 0 < self.rank < self.width
        self.prefers_complement = may_complement and not one_off and 2 * self.rank > self.width
        self._factorised: Tensor | None = None
        self._packed: dict[tuple[str, bool, Hashable], Tensor] = {}

    def __getstate__(self) -> dict[str, object]:
        """Hand out bytes: torch moves a storage that is sent to a process, even under a kernel.

        A clone would not do, as it is freed before a spawned process can open it.
        """
        return vars(self) | {"_packed": pickle.dumps(self._packed)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _packed=pickle.loads(state["_packed"]))

    def columns(self, problem: Problem, dtype: torch.dtype = torch.float32) -> Tensor:
        """Return what a kernel multiplies by: the basis, or its complement."""
        if self.one_off:
            return self.basis
        if not self.rank:  # A column of zeros protects nothing, and suits a fused step's kernel.
            return torch.zeros(self.width, 1, dtype=dtype, device=self.device)
        return self._columns(problem.mode is Mode.KEEP).to(dtype).to(self.device)

    def factorise(self, *, empty: bool = False) -> Tensor:
        """Return the orthonormal basis and any complement, or `empty` room for them."""
        dtype = torch.promote_types(self.basis.dtype, torch.float32)
        if empty:
            count = self.width if self.prefers_complement else self.rank
            return self.basis.new_empty(self.width, count, dtype=dtype)
        sides = (False, True) if self.prefers_complement else (False,)
        return torch.cat([self._columns(side).to("cpu", dtype) for side in sides], dim=1)

    def adopt(self, factorised: Tensor) -> None:
        """Pack from what `factorise` gave on some process."""
        self._factorised, self.basis = factorised, factorised[:, : self.rank]
        self._packed = {}

    def rows(self, indices: Tensor) -> "PackedBasis":
        """Return the part that meets these entries of a vector. It may be wider than it is tall."""
        part = object.__new__(PackedBasis)  # `copy.copy` would pickle every packed form.
        vars(part).update(vars(self), width=len(indices), prefers_complement=False, _packed={})
        if self.needs_kernel:
            dtype = torch.promote_types(self.basis.dtype, torch.float32)
            part.adopt(self._columns(False).to("cpu", dtype)[indices])
        return part

    def packed(self, label: str, backend: Backend, problem: Problem) -> Tensor:
        key = (backend.name, problem.mode is Mode.KEEP, backend.pack_key(problem))
        if key not in self._packed:
            if not self.one_off:
                refuse_during_capture(label, self.device)
            columns = self.columns(problem, backend.sum_dtype(problem.dtype))
            self._packed[key] = backend.pack(columns, problem)
        return self._packed[key]

    def in_fp32(self) -> Tensor:
        """Return the plain basis on the device, for products outside the backends."""
        if (key := ("plain", False, None)) not in self._packed:
            self._packed[key] = self._columns(False).to(torch.float32).to(self.device)
        return self._packed[key]

    def keep_only(self, backend: Backend) -> None:
        """Free the forms that other backends read. They are packed again if they are needed."""
        self._packed = {key: m for key, m in self._packed.items() if key[0] == backend.name}

    def kept_tensors(self) -> list[Tensor]:
        """Return the basis and its packed forms, to which a backend may have attached others."""
        packed = self._packed.values()
        return [self.basis, *packed, *(other for own in packed for other in vars(own).values())]

    def _columns(self, of_complement: bool) -> Tensor:
        if self._factorised is not None:
            return self._factorised[:, self.rank :] if of_complement else self.basis
        exact = complement if of_complement else orthonormalize
        return exact(self.basis.to(precise_device(self.device)))
