"""The CUDA kernel for clusters. These run on an H100, and without a GPU on the twin."""

import pytest
import torch
from support import (
    ON_TWIN,
    SHARED_MEMORY,
    Target,
    assert_projected,
    assert_restored,
    random_basis,
    same_bits,
    twin,
)

from gpm_fast._backends import registry
from gpm_fast._backends.cuda.cluster import fitting_clusters
from gpm_fast._backends.interface import Mode, Problem, packed_rows
from gpm_fast._backends.tuned import gpu_arch

CUDA = Target("cuda", "cuda" if torch.cuda.is_available() and not ON_TWIN else "cpu")
each_half = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])


@pytest.fixture(autouse=True)
def _hopper(monkeypatch):
    if CUDA.device == "cuda":
        if gpu_arch(torch.device("cuda")) != 90:
            pytest.skip("clusters need sm_90")
        yield
        return
    monkeypatch.setitem(registry._FACTORIES, "cuda", twin.TwinBackend)
    monkeypatch.setattr(twin.TwinBackend, "_check_device", lambda _: 90)
    with twin.setting("shared_limit", SHARED_MEMORY[90]), twin.setting("processors", 4):
        yield


def project_in_clusters(bases, tensors):
    projector = CUDA.projector(bases)
    projector.project_(tensors)
    assert projector.describe().count("clusters of") == len(bases)
    return projector


def assert_projects(shapes, dtype=torch.bfloat16):
    """Half of the energy is in the span, so a part of the sums that is lost shows."""
    bases = [random_basis(width, rank) for _, width, rank in shapes]
    grads = [
        (torch.randn(m, d) + torch.randn(m, k) @ basis.T * (d / k) ** 0.5).to(dtype)
        for (m, d, k), basis in zip(shapes, bases, strict=True)
    ]
    outs = [g.to(CUDA.device, copy=True) for g in grads]
    projector = project_in_clusters(bases, outs)
    for out, g, basis in zip(outs, grads, bases, strict=True):
        assert_projected(out, g, basis)
    return projector.describe()


@each_half
@pytest.mark.parametrize("rank", [9, 31, 50, 128])
def test_every_instance_projects_and_restores(dtype, rank):
    basis, start = random_basis(584, rank), torch.randn(21, 584).to(dtype)
    assert_projects([(21, 584, rank)], dtype)
    projector, weight = CUDA.projector([basis]), start.to(CUDA.device, copy=True)
    anchors = projector.anchors([weight])
    assert same_bits(weight.cpu(), start)
    moved = weight.add_((5 * torch.randn(21, rank) @ basis.T).to(weight)).clone()
    projector.restore_([weight], anchors)
    assert_restored(weight, start, moved, basis)


@pytest.mark.parametrize(
    ("width", "rank", "blocks"),
    [
        (1024, 3, 2),
        (2048, 16, 4),
        (4104, 64, 16),
        (4096, 128, 8),
        (14_336, 50, 16),
        (28_672, 9, 16),
    ],
)
def test_warps_and_blocks_of_any_number_share_a_panel(width, rank, blocks):
    with twin.setting("processors", 16) if CUDA.device == "cpu" else torch.no_grad():
        assert f"clusters of {blocks}" in assert_projects([(16, width, rank)])


def test_warps_take_many_panels_and_clusters_take_parts_of_layers():
    assert_projects([(count, 2056, 5) for count in (1, 100, 16, 7, 50)])


def test_layers_of_other_widths_and_ranks_share_a_launch():
    assert_projects([(9, 640, 17), (20, 520, 32), (9, 576, 24)])


def test_nothing_past_an_edge_is_touched_or_spreads():
    whole = torch.full((24, 1024), torch.nan, device=CUDA.device).bfloat16()
    basis, g = random_basis(520, 5), whole[:5, :520].normal_()
    before = whole.clone()
    project_in_clusters([basis], [g])
    assert_projected(g, before[:5, :520], basis)
    g.copy_(before[:5, :520])
    assert same_bits(whole, before)


@each_half
def test_each_vector_keeps_its_own_scale_and_its_own_nan(dtype):
    basis = random_basis(1024, 4)
    g = torch.randn(16, 1024) + 16 * torch.randn(16, 4).sign() @ basis.T
    g = (g * 2.0 ** torch.linspace(-8, 13, 16)[:, None]).to(dtype)
    g[3, 700] = torch.nan
    project_in_clusters([basis], [out := g.to(CUDA.device, copy=True)])
    assert out[3].isnan().all()
    for row in {*range(16)} - {3}:
        assert_projected(out[row], g[row], basis)


@pytest.mark.host
def test_each_cluster_holds_its_layer_and_fits_the_chip():
    for width in range(8, 65_537, 168):
        for rank in (16, 32, 64, 128):
            problem = Problem(packed_rows(1, width), torch.half, True, rank, Mode.REMOVE)
            found = list(fitting_clusters(problem, SHARED_MEMORY[90]))
            assert found or not 512 < width <= min(32_768, (1 << 20) // rank)
            for cluster in found:
                assert cluster.blocks * cluster.warps * cluster.chunks * 64 >= width
                assert cluster.chunks <= 8


if CUDA.device == "cpu":

    def test_a_panel_is_read_once_and_the_basis_once_for_each_cluster():
        loaded = twin.variable("bytes_loaded")
        before = loaded.value
        assert_projects([(512, 1024, 16)])
        assert loaded.value - before == 2 * (512 * 1024 + 2 * 1024 * 16)

    def test_a_chip_with_no_room_for_the_cluster_takes_the_other_kernel():
        basis, g = random_basis(4096, 65), torch.randn(2, 4096).bfloat16()
        (projector := CUDA.projector([basis])).project_([out := g.clone()])
        assert "clusters" not in projector.describe()
        assert_projected(out, g, basis)
