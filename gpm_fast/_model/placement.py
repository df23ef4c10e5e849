"""`Placement`: where a tensor's values lie, and this process's pieces of them as matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from zlib import crc32

import torch
from torch import Tensor, nn

from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.dtensor import Split, as_shard, axis_indices, local_part
from gpm_fast._distributed.flat import Copies
from gpm_fast._model.layers.parts import Region

Slot = tuple[nn.Module, str]
"""A module, and the name of one of its own tensors."""


class Piece(NamedTuple):
    """A matrix that this process holds of a region."""

    region: int  # This is a position among the regions.
    rows: Tensor  # These are its vectors' places among the region's.
    split: Split | None  # It is None if the vectors are whole.
    dim: int
    note: str = ""  # It tells apart the pieces of one region.


class Placement:
    """A plain tensor, which this process holds whole. Subclasses are for kinds of sharding.

    A method that takes a `tensor` serves the master, its gradient, and the optimiser's state.
    """

    is_sharded = False
    is_flat = False  # The master is then flat, is in fp32 if it trains, and has other weights too.

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor
        self.master = tensor  # The optimiser updates this, from its `.grad`.

    @property
    def shape(self) -> torch.Size:
        return deepspeed.shape_of(self.tensor)

    def local(self, tensor: Tensor) -> Tensor:
        """Return this process's values."""
        return tensor

    def block(self, tensor: Tensor, copies: Copies) -> Tensor:
        """Return the entries at `indices`. If that takes a copy, `copies` gains what to write."""
        return self.local(tensor).detach()

    def within(self, tensor: Tensor, region: Region) -> Tensor:
        """Return the part of the `block` that lies in a region."""
        if not region.rows:
            return self.block(tensor, [])
        first, end = torch.searchsorted(self.indices()[0], torch.tensor(region.rows, device="cpu"))
        return self.block(tensor, [])[first:end]

    def whole(self) -> Tensor:
        """Return all the values. Every process that holds a part must call this."""
        return self.master.detach()

    def assign(self, values: Tensor) -> None:
        """Take this process's part of new values for the whole tensor."""
        for axis, indices in enumerate(self.indices()):
            values = values.index_select(axis, indices)
        self.local(self.master).detach().copy_(values)

    def indices(self) -> list[Tensor]:
        """Return, for each axis, where this process's entries lie along the whole, ascending."""
        return [torch.arange(size, device="cpu") for size in self.shape]

    def split(self, region: Region) -> Split | None:
        """Return how the processes share a region's input axis, if they do."""
        return None

    def may_cut(self, members: Sequence[Region]) -> bool:
        """Return whether some member of a stack may lie on several processes."""
        return False

    def holders(self) -> Split | None:
        """Return a split over all the processes that hold different parts, for sums over them."""
        return None

    def seed(self, name: str) -> int:
        """Return a seed that all replicas and a resumed run share, but no two shards."""
        return crc32(name.encode())

    def compute_device(self) -> torch.device:
        """Return the device of the layer's inputs."""
        return self.master.device

    def is_like_master(self, gradient: Tensor) -> bool:
        """Return whether a gradient is cut as the master is, and is no partial sum."""
        return True

    def like_master(self, gradient: Tensor) -> Tensor:
        """Return the gradient cut as the master is."""
        return gradient

    def zeros_for_vectors(self, region: Region, dtype: torch.dtype) -> Tensor:
        """Return a zero for each of the master's vectors, cut as those are."""
        values = self.local(self.master)
        return values.new_zeros(region.shape_of_vectors(values), dtype=dtype)

    def pieces(self, regions: Sequence[Region]) -> list[Piece]:
        """Describe what `matrices` returns. The regions share the first axis among them."""
        return [Piece(n, self._places(r)[0], self.split(r), r.dim) for n, r in enumerate(regions)]

    def matrices(self, tensor: Tensor, regions: Sequence[Region], copies: Copies) -> list[Any]:
        """Return a matrix for each piece. For channels-last, `copies` gains what to write back."""
        return self._cut(tensor, regions, [r.rows[0] for r in regions[1:] if r.rows], copies)

    def vectors(self, region: Region) -> tuple[Tensor, Tensor, Tensor]:
        """Return this process's part of a region as rows, their places, and its places along d."""
        values, (rows, columns) = self.within(self.master, region), self._places(region)
        across = [axis for axis in region.axes(values) if axis < values.ndim]
        order = [*(axis for axis in range(values.ndim) if axis not in across), *across]
        return values.permute(order).reshape(len(rows), len(columns)), rows, columns

    def _places(self, region: Region) -> tuple[Tensor, Tensor]:
        indices, shape = self.indices(), region.shape(self.tensor)
        if region.rows:
            first, end = region.rows
            indices[0] = indices[0][(first <= indices[0]) & (indices[0] < end)] - first
        places = [torch.zeros(1, dtype=torch.int64, device="cpu")] * 2
        for axis, own in enumerate(indices):
            side = axis in region.axes(self.tensor)
            places[side] = (places[side][:, None] * shape[axis] + own).flatten()
        return places[0], places[1]

    @staticmethod
    def _cut(
        values: Tensor, regions: Sequence[Region], starts: list[int], copies: Copies
    ) -> list[Any]:
        if regions[0].flattens:
            values, original = values.detach().flatten(regions[0].dim), values.detach()
            copies += [(original, values)] * (values.data_ptr() != original.data_ptr())
        return list(values.detach().tensor_split(starts)) if starts else [values]


class DTensorPlacement(Placement):
    """A DTensor, as FSDP2 and tensor parallelism make them."""

    is_sharded = True

    def local(self, tensor: Tensor) -> Tensor:
        return local_part(tensor)

    def whole(self) -> Tensor:
        values: Tensor = self.tensor.detach().full_tensor()
        return values

    def indices(self) -> list[Tensor]:
        return axis_indices(self.tensor)

    def split(self, region: Region) -> Split | None:
        return as_shard("a weight", self.tensor, region.axes(self.tensor)).split

    def may_cut(self, members: Sequence[Region]) -> bool:
        return len(self.tensor) > len(members) or bool(self.split(members[0]))

    def holders(self) -> Split | None:
        groups = tuple(map(self.tensor.device_mesh.get_group, self._cutting_axes()))
        return Split(self.tensor.numel(), torch.zeros(0), groups)

    def seed(self, name: str) -> int:
        place = self.tensor.device_mesh.get_coordinate()
        return super().seed(name + "".join(f" {place[axis]}" for axis in self._cutting_axes()))

    def compute_device(self) -> torch.device:
        """Return the mesh's device, since shards may be offloaded to the CPU."""
        if (kind := self.tensor.device_mesh.device_type) == self.tensor.device.type:
            return super().compute_device()
        return torch.device(kind, torch.accelerator.current_device_index())

    def is_like_master(self, gradient: Any) -> bool:
        return bool(gradient.placements == self.tensor.placements)

    def like_master(self, gradient: Any) -> Tensor:
        return gradient.redistribute(placements=self.tensor.placements)  # type: ignore[no-any-return]

    def zeros_for_vectors(self, region: Region, dtype: torch.dtype) -> Tensor:
        from torch.distributed.tensor import DTensor, Replicate

        axes, whole = region.axes(self.tensor), region.shape_of_vectors(self.tensor)
        cuts = [
            Replicate() if getattr(p, "dim", None) in axes else p for p in self.tensor.placements
        ]
        form, own = torch.empty(whole, device="meta"), super().zeros_for_vectors(region, dtype)
        mesh = self.tensor.device_mesh
        # `from_local` moves a shard to the mesh's device, but it may be offloaded.
        zeros = DTensor.from_local(own, mesh, cuts, shape=form.shape, stride=form.stride())
        return zeros.to(own.device)

    def matrices(self, tensor: Tensor, regions: Sequence[Region], copies: Copies) -> list[Any]:
        shard = as_shard("a weight", tensor, regions[0].axes(tensor))
        if starts := [region.rows[0] for region in regions[1:] if region.rows]:
            starts = torch.searchsorted(
                axis_indices(tensor)[0], torch.tensor(starts, device="cpu")
            ).tolist()
        return [
            shard._replace(local=own) for own in self._cut(shard.local, regions, starts, copies)
        ]

    def _cutting_axes(self) -> list[int]:
        return [axis for axis, cut in enumerate(self.tensor.placements) if not cut.is_replicate()]


def write_back(copies: Copies) -> None:
    for original, copy in copies:
        original.copy_(copy.reshape(original.shape))
