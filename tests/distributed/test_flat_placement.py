"""However a flat shard cuts a weight, its pieces hold each entry once, under the right vector."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpm_fast._distributed.flat import FlatShard, Partition
from gpm_fast._distributed.group import SharedGroup
from gpm_fast._model.flat_placement import FlatPlacement
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.placement import Placement, write_back

pytestmark = pytest.mark.host


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.integers(1, 5), min_size=2, max_size=4))
    dim = draw(st.integers(0, len(shape) - 1))
    regions = [Region(dim, None, draw(st.booleans()))]
    if dim and draw(st.booleans()):
        regions = [regions[0]._replace(rows=(row, row + 1)) for row in range(shape[0])]
    numel = math.prod(shape)
    size = draw(st.integers(max(1, numel // 7), numel + 9))
    return shape, regions, Partition(numel, draw(st.integers(0, 20)), size)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(layouts())
def test_the_pieces_add_up_to_the_weight(layout):
    shape, regions, partition = layout
    weight = torch.arange(1.0, partition.numel + 1).view(shape)
    world = math.ceil((partition.offset + partition.numel) / partition.size) + 1
    buffer = torch.full((world * partition.size,), -1.0)
    buffer[partition.offset :][: partition.numel] = weight.flatten()
    expected = [Placement(weight).vectors(region)[0] for region in regions]
    summed, read, messages = [*map(torch.zeros_like, expected)], torch.zeros_like(expected[0]), []
    for index, part in enumerate(buffer.split(partition.size)):
        flat = torch.cat([torch.full((3,), -1.0), part])
        placement = FlatPlacement(weight, FlatShard(flat, 3, partition, index, SharedGroup(None)))
        values, rows, columns = placement.vectors(regions[0])
        read[rows[:, None], columns] += values
        matrices, sent = placement.matrices(flat, regions, copies := []), []
        for piece, matrix in zip(placement.pieces(regions), matrices, strict=True):
            matrix, total = getattr(matrix, "local", matrix), summed[piece.region]
            columns = piece.split.indices if piece.split else torch.arange(total.shape[1])
            total[piece.rows[:, None], columns] += matrix.movedim(piece.dim, -1).flatten(0, -2)
            if piece.split:
                sent.append((piece.split.absent[0], piece.rows.tolist(), piece.split.absent[1]))
            else:
                assert matrix.untyped_storage().data_ptr() == flat.data_ptr()
            matrix.mul_(2)
        write_back(copies)
        assert torch.equal(flat[3:], part.where(part < 0, 2 * part))
        messages.append(sent)
    assert all(map(torch.equal, [*summed, read], [*expected, expected[0]]))
    for terms in zip(*messages, strict=True):  # All processes give a vector the same place.
        assert len({before + len(rows) + after for before, rows, after in terms}) == 1
        places = {(before + at, row) for before, rows, _ in terms for at, row in enumerate(rows)}
        assert len(places) == len(dict(places)) == len({row for _, row in places})
