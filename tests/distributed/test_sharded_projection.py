"""`Projector` on DTensors."""

import itertools
import os

import pytest
import torch
import torch.distributed as dist
from support import BOUNDS, assert_projected, oriented, random_basis, relative, same_bits
from support.ranks import assert_same_on_all_ranks, collectives, mesh_of, on_ranks, whole
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from gpm_fast import Projector

pytestmark = pytest.mark.host


def sharded(tensor, mesh, *placements):
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def check_project_and_restore(mesh, cases, backend):
    """Each case is (m, d, k, dim, dtype, placements)."""
    bases = [random_basis(d, k) for _, d, k, *_ in cases]
    given = [oriented(torch.randn(m, d), dim).to(dtype) for m, d, _, dim, dtype, _ in cases]
    projector = Projector(bases, dims=[case[3] for case in cases], backend=backend)
    grads = [sharded(g, mesh, *case[-1]) for g, case in zip(given, cases, strict=True)]
    weights = [sharded(g, mesh, *case[-1]) for g, case in zip(given, cases, strict=True)]
    with collectives() as sent:
        anchors = projector.anchors(weights)
    assert not sent
    for weight in weights:
        weight.mul_(0.5)
    projector.project_(grads)
    projector.restore_(weights, anchors)
    for g, out, weight, basis, case in zip(given, grads, weights, bases, cases, strict=True):
        out = whole(out)
        assert_projected(out, g, basis, case[3])
        expected = g.double() - 0.5 * out.double()
        assert relative(whole(weight) - expected, g) <= BOUNDS[g.dtype], case
        assert case[2] < case[1] or not out.any()
        assert case[2] or same_bits(out, g)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@on_ranks(4)
def test_uneven_and_empty_shards_along_either_axis(backend):
    shapes = [(2, 50, 40), (9, 5, 3), (8, 16, 0), (8, 10, 10), (70, 301, 130)]
    axes = itertools.product(shapes, (-1, 0), BOUNDS, ([Shard(0)], [Shard(1)]))
    check_project_and_restore(mesh_of(4), [(*shape, *rest) for shape, *rest in axes], backend)


@on_ranks(2)
def test_the_triton_kernel_on_shards():
    cases = [(9, 21, 14, -1, torch.float32, [Shard(1)]), (9, 21, 5, 0, torch.bfloat16, [Shard(0)])]
    check_project_and_restore(mesh_of(2), cases, "triton")


@on_ranks(4)
def test_every_placement_on_two_mesh_axes():
    pairs = itertools.product([Shard(0), Shard(1), Replicate()], repeat=2)
    cases = [(11, 27, 16, -1, torch.float32, pair) for pair in pairs]
    check_project_and_restore(mesh_of(2, 2), cases, None)


@on_ranks(2)
def test_all_coefficients_travel_in_one_message_and_whole_vectors_need_none():
    mesh, bases = mesh_of(2), [random_basis(40, k) for k in (3, 30, 9)]
    for axis, expected in ((0, {}), (1, {"allreduce_": 1, "numbers": 12 * (3 + 30 + 9)})):
        projector = Projector(bases)
        tensors = [sharded(torch.randn(12, 40), mesh, Shard(axis)) for _ in bases]
        with collectives() as sent:
            projector.project_(tensors)
        assert sent == expected
        anchors = projector.anchors(tensors)
        with collectives() as sent:
            projector.restore_(tensors, anchors)
        assert sent == expected
        assert projector.describe().count("cpu (fused C++") == 3
    assert projector.describe().count("20 of the basis's rows") == 3


@on_ranks(2)
def test_misaligned_views_of_a_flat_buffer():
    mesh, basis, g = mesh_of(2), random_basis(26, 5), torch.randn(6, 26)
    flat = torch.full((2 * 78 + 3,), 7.0)
    views = [flat[1:79].view(3, 26), flat[80:158].view(6, 13)]
    for axis, view in enumerate(views):
        view.copy_(g.chunk(2, axis)[dist.get_rank()])
    tensors = [DTensor.from_local(view, mesh, [Shard(axis)]) for axis, view in enumerate(views)]
    Projector([basis, basis]).project_(tensors)
    for tensor in tensors:
        assert_projected(whole(tensor), g, basis)
    assert flat[[0, 79, 158]].tolist() == [7, 7, 7]


@on_ranks(2)
def test_a_partial_gradient_and_a_nan_in_one_shard():
    mesh, basis, terms = mesh_of(2), random_basis(20, 4), torch.randn(2, 6, 20)
    partial = DTensor.from_local(terms[dist.get_rank()].clone(), mesh, [Partial()])
    terms[0, 2, 0] = torch.nan
    poisoned = sharded(terms[0], mesh, Shard(1))
    expected = whole(partial)
    Projector([basis, basis]).project_([partial, poisoned])
    assert_projected(whole(partial), expected, basis)
    assert poisoned.to_local().isfinite().all(dim=1).tolist() == [row != 2 for row in range(6)]


@on_ranks(2)
def test_ranks_that_would_choose_differently_get_the_same_bits():
    if dist.get_rank():
        os.environ["GPM_FAST_BACKEND"] = "torch"
        torch.set_num_threads(2)
    bases = [random_basis(300, k) for k in (20, 250)]
    bases[1] += dist.get_rank() * 1e-8  # as another machine's eigensolver would give
    tensors = [torch.randn(70, 300) for _ in bases]
    Projector(bases, process_group=dist.group.WORLD).project_(tensors)
    assert_same_on_all_ranks(tensors)


@on_ranks(2)
def test_bad_input_is_refused_before_any_message():
    mesh, projector = mesh_of(2), Projector([random_basis(20, 4)])
    tensor = sharded(torch.randn(20, 20), mesh, Shard(1))
    with collectives() as sent:
        with pytest.raises(ValueError, match="24 entries along dim -1 but its basis has 20 rows"):
            projector.project_([sharded(torch.randn(20, 24), mesh, Shard(1))])
        with pytest.raises(ValueError, match="sharded anew"):
            projector.restore_([tensor], projector.anchors([torch.randn(20, 20)]))
        with pytest.raises(ValueError, match="not linear"):
            projector.project_([DTensor.from_local(torch.ones(2, 20), mesh, [Partial("max")])])
    assert not sent
    with pytest.raises(ValueError, match="ranks 0 and 1 have different bases for layer 0"):
        Projector([torch.eye(9)[:, dist.get_rank(), None]], process_group=dist.group.WORLD)
    with pytest.raises(TypeError, match="expected a ProcessGroup"):
        Projector([], process_group=mesh)
