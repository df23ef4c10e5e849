"""Weights that a few batched PyTorch calls protect: a stack of matrices, or new rows.

Both kinds work on a process's own shard, and send no message.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from gpm_fast import reference
from gpm_fast._backends.precision import full_precision
from gpm_fast._distributed.dtensor import axis_indices, local_part
from gpm_fast._linalg import padded
from gpm_fast._model.sites import ProtectedTensor, Site
from gpm_fast._projection.rounding import Noise, seed_of, slack_of, subtract_rounded

_ELEMENTS_AT_ONCE = 1 << 24  # This bounds the copy in fp32.


class BatchedWeight(ABC):
    """Its methods take the weight, or any tensor of the weight's shape."""

    label: str
    weight: Tensor
    modules: Sequence[nn.Module]
    sites: Sequence[Site] = ()

    @abstractmethod
    def project(self, gradient: Tensor) -> None: ...

    @abstractmethod
    def anchor(self, weight: Tensor) -> Tensor: ...

    @abstractmethod
    def restore(self, weight: Tensor, anchor: Tensor, *, nearest: bool) -> None:
        """Restore in place. Half precision is rounded stochastically, unless `nearest` is set."""

    @abstractmethod
    def describe(self) -> str: ...

    def drift(self, anchor: Tensor) -> float:
        """Return how much a restore to this anchor would change the weight."""
        restored = self.weight.detach().clone()
        self.restore(restored, anchor, nearest=True)
        now, then = local_part(self.weight).detach().float(), local_part(restored).float()
        return float((now - then).norm() / then.norm().clamp(min=1e-30))


class Stack(BatchedWeight):
    """Equal matrices along a weight's first axis, each with a basis: groups, or experts."""

    def __init__(self, sites: Sequence[Site], bases: Sequence[Tensor]) -> None:
        first, self.sites = sites[0], sites
        self.label, self.weight, self.modules = first.stack_name, first.weight, first.modules
        self._region, self._ranks = first.region, [basis.shape[1] for basis in bases]
        self._size = len(self.weight) // len(sites)
        rows = axis_indices(self.weight)[0]
        start, end = (
            (int(rows[0]) // self._size, int(rows[-1]) // self._size + 1) if len(rows) else (0, 0)
        )
        # A shard may begin or end within a member. Its rows then go to these places among zeros.
        is_ragged = len(rows) != (end - start) * self._size
        self._places = (rows - start * self._size).to(self.weight.device) if is_ragged else None
        self._bases = padded(bases[start:end] or bases[:1])[: end - start].to(self.weight.device)
        has_room = [rank < first.width for rank in self._ranks[start:end]]
        self._has_room = torch.tensor(has_room, device=self.weight.device).view(-1, 1, 1)

    def project(self, gradient: Tensor) -> None:
        for part, matrices, bases in self._rewritten(gradient):
            # A factor of 0 gives a full member exact zeros, and leaves a NaN for a loss scaler.
            matrices.baddbmm_(torch.bmm(matrices, bases), bases.mT, alpha=-1).mul_(
                self._has_room[part]
            )

    def anchor(self, weight: Tensor) -> Tensor:
        with full_precision(weight.device):
            parts = [torch.bmm(x, bases) for _, x, bases in self._parts(self._matrices(weight))]
        return torch.cat(parts) if parts else self._bases

    def joined(self, anchors: Sequence[Tensor]) -> Tensor:
        """Return what `anchor` does, given this process's rows of each member's W M."""
        count, _, rank = self._bases.shape
        rows = torch.cat([nn.functional.pad(own, (0, rank - own.shape[1])) for own in anchors])
        rows = rows.view(len(local_part(self.weight)), -1, rank).to(self._bases.device)
        return self._whole_members(rows).view(count, -1, rank)

    def restore(self, weight: Tensor, anchor: Tensor, *, nearest: bool) -> None:
        if nearest or weight.itemsize > 2:
            for part, matrices, bases in self._rewritten(weight):
                matrices.baddbmm_(torch.bmm(matrices, bases).sub_(anchor[part]), bases.mT, alpha=-1)
        elif local_part(weight).numel():
            excess = reference.damp(self.anchor(weight) - anchor, slack_of(anchor, weight.dtype))
            noise = Noise.of_restore(seed_of(self.label, self.weight), excess)
            subtract_rounded(matrices := self._matrices(weight), excess, self._bases.float(), noise)
            self._write_back(matrices, weight)

    def describe(self) -> str:
        ranks = "..".join(map(str, dict.fromkeys([min(self._ranks), max(self._ranks)])))
        return (
            f"{self.label}: d={self._bases.shape[1]} k={ranks}, a stack of {len(self._ranks)}: "
            "torch (bmm + baddbmm_); the default for a stack"
        )

    def _matrices(self, tensor: Tensor) -> Tensor:
        """Return the shard as members × vectors × d, which is a view where the strides allow."""
        count, width, _ = self._bases.shape
        values = self._whole_members(local_part(tensor).detach())
        values = values if self._region.flattens else values.movedim(self._region.dim, -1)
        return values.reshape(count, values.numel() // max(1, count * width), width)

    def _whole_members(self, rows: Tensor) -> Tensor:
        """Return a shard's rows, with zeros for the rest of the members that it cuts."""
        if self._places is None:
            return rows
        whole = rows.new_zeros(len(self._bases) * self._size, *rows.shape[1:])
        return whole.index_copy_(0, self._places, rows)

    def _parts(self, matrices: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        dtype = torch.promote_types(matrices.dtype, torch.float32)
        step = max(1, _ELEMENTS_AT_ONCE // max(1, matrices.shape[1:].numel()))
        for first in range(0, len(matrices), step):
            part = slice(first, first + step)
            yield part, matrices[part].to(dtype), self._bases[part].to(dtype)

    def _rewritten(self, tensor: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield parts in fp32 or better, and write back what the caller has made of them."""
        matrices = self._matrices(tensor)
        with full_precision(matrices.device):
            for part, wide, bases in self._parts(matrices):
                yield part, wide, bases
                if wide.dtype != matrices.dtype:
                    matrices[part] = wide
        self._write_back(matrices, tensor)

    def _write_back(self, matrices: Tensor, tensor: Tensor) -> None:
        values = local_part(tensor).detach()
        if matrices.data_ptr() != values.data_ptr() and values.numel():
            values = values if self._region.flattens else values.movedim(self._region.dim, -1)
            rows = matrices.view(-1, *values.shape[1:])
            values.copy_(rows if self._places is None else rows[self._places])


class Rows(BatchedWeight):
    """An embedding whose new rows learn. Under a tied head they keep their recorded logits."""

    def __init__(self, rows: ProtectedTensor, basis: Tensor | None) -> None:
        self.label, self.weight, self.modules = rows.name, rows.tensor, rows.modules
        self._count, device = len(rows.free_rows), rows.tensor.device
        is_free = torch.isin(
            axis_indices(rows.tensor)[0], torch.tensor(rows.free_rows, device="cpu")
        )
        self._is_free, self._free = is_free.to(device), is_free.nonzero()[:, 0].to(device)
        dtype = torch.promote_types(rows.tensor.dtype, torch.float32)
        self._basis = None if basis is None else basis.to(device, dtype)

    def project(self, gradient: Tensor) -> None:
        values = local_part(gradient).detach()
        if values.is_sparse:
            values = values.coalesce()
            values.values().mul_(self._is_free[values.indices()[0], None])
            gradient.copy_(values)
        else:
            free = self._projected(values[self._free])
            values.mul_(0).index_copy_(0, self._free, free.to(values.dtype))

    def anchor(self, weight: Tensor) -> Tensor:
        return local_part(weight).detach().clone()

    def restore(self, weight: Tensor, anchor: Tensor, *, nearest: bool) -> None:
        values, basis = local_part(weight).detach(), self._basis
        free = values[self._free]
        if basis is not None:
            start = anchor[self._free].to(basis.dtype)
            if nearest or weight.itemsize > 2 or basis.shape[1] == len(basis):
                free = (start + self._projected(free - start)).to(values.dtype)
            else:
                with full_precision(free.device):
                    excess, logits = (free - start) @ basis, start @ basis
                excess = reference.damp(excess, slack_of(logits, weight.dtype))
                noise = Noise.of_restore(seed_of(self.label, self.weight), excess)
                subtract_rounded(free, excess, basis, noise)
        values.copy_(anchor).index_copy_(0, self._free, free)

    def describe(self) -> str:
        head = "" if self._basis is None else f", outside the head's k={self._basis.shape[1]}"
        return f"{self.label}: {self._count} of {len(self.weight)} rows learn{head}: torch"

    def _projected(self, rows: Tensor) -> Tensor:
        if (basis := self._basis) is None:
            return rows
        rows = rows.to(basis.dtype)
        with full_precision(rows.device):
            return (rows - rows @ basis @ basis.T) * (basis.shape[1] < len(basis))
