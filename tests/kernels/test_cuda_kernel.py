"""What is particular to the CUDA kernels for any chip. These run on a GPU, or on the twin."""

import pytest
import torch
from gpu_check import sweep
from support import (
    ON_TWIN,
    Target,
    assert_projected,
    assert_restored,
    each_dtype,
    each_orientation,
    oriented,
    random_basis,
    relative,
    same_bits,
    twin,
)

from gpm_fast._backends import registry
from gpm_fast._backends.cuda import config, launcher
from gpm_fast._backends.cuda.config import Tiling, built_panels
from gpm_fast._backends.interface import GramJob

CUDA = Target("cuda", "cuda" if torch.cuda.is_available() and not ON_TWIN else "cpu")
each_block_count = pytest.mark.parametrize("blocks", [1, 2], ids=["one-block", "two-blocks"])


@pytest.fixture(autouse=True)
def _twin_without_a_gpu(monkeypatch):
    if CUDA.device == "cpu":
        monkeypatch.setitem(registry._FACTORIES, "cuda", twin.TwinBackend)
    monkeypatch.setattr(launcher, "fitting_clusters", lambda *_: ())  # They have their own tests.


def force_tiling(monkeypatch, panel, blocks, slots=None):
    monkeypatch.setattr(config, "tuned_setting", lambda *_: [panel, blocks])
    if slots:
        monkeypatch.setattr(launcher.Config, "slots", lambda *_: slots)


@each_dtype
@each_orientation
@pytest.mark.parametrize("rank", [16, 31, 50, 128])
def test_every_instance(monkeypatch, dtype, dim, rank):
    basis = random_basis(264, rank)
    for panel in built_panels(dtype, rank):
        force_tiling(monkeypatch, panel, blocks=2 if dim else 1, slots=1)
        g = oriented(torch.randn(panel + 8, 264), dim).to(dtype)
        assert_projected(CUDA.project(g, basis, dim), g, basis, dim)


@each_orientation
@pytest.mark.parametrize("ragged", [False, True], ids=["aligned", "ragged"])
@pytest.mark.parametrize(("slots", "blocks"), [(1, 1), (2, 1), (2, 2), (3, 2), (5, 2)])
def test_a_ring_that_wraps_around(monkeypatch, dim, ragged, slots, blocks):
    force_tiling(monkeypatch, 16, blocks, slots)
    width = (slots + 2) * 512 // blocks + (3 if ragged else 8)
    basis = random_basis(width, 9)
    start = oriented(torch.randn(24, width), dim).bfloat16()
    projector, weight = CUDA.projector([basis], dim), start.to(CUDA.device, copy=True)
    anchors = projector.anchors([weight])
    moved = weight.add_(oriented(20 * torch.randn(24, 9) @ basis.T, dim).to(weight)).clone()
    projector.restore_([weight], anchors)
    assert_restored(weight, start, moved, basis, dim)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_the_complement_of_a_layer_wider_than_the_ring(monkeypatch, dtype):
    force_tiling(monkeypatch, 32, blocks=2, slots=1)
    basis, g = random_basis(300, 290), torch.randn(9, 300).to(dtype)
    assert_projected(CUDA.project(g, basis), g, basis)


@each_block_count
def test_constant_rows_at_the_largest_width(monkeypatch, blocks):
    force_tiling(monkeypatch, 32, blocks)
    width = config.MAX_WIDTH // blocks
    basis, g = torch.full((width, 1), width**-0.5), torch.tensor([[0.1], [1.37]]).repeat(1, width)
    assert_projected(CUDA.project(g, basis), g, basis)


@pytest.mark.parametrize(
    ("width", "rank", "cause"), [(300, 129, "a rank of up to 128"), (65_537, 1, "a width of up to")]
)
def test_past_its_limits_it_refuses(width, rank, cause):
    with pytest.raises(ValueError, match=f"layer 0: backend 'cuda' takes {cause}"):
        CUDA.project(torch.randn(2, width), random_basis(width, rank))


def test_more_layers_than_a_table_holds():
    basis, g = random_basis(8, 2), torch.randn(515, 3, 8).bfloat16()
    out = g.to(CUDA.device, copy=True)
    CUDA.projector([basis] * len(g)).project_(list(out))
    for layer in (0, 511, 512, 514):
        assert_projected(out[layer], g[layer], basis)


def assert_gram_sums(rows, probe):
    """Every third row has the factor 0, and holds NaN."""
    factors = (torch.arange(len(rows), device=CUDA.device) % 3) / 4
    x = rows.double() * factors[:, None]
    rows[::3] = torch.nan
    expected = x.T @ (x if probe is None else x @ probe.double())
    products = None if probe is None else probe.new_empty(len(rows), probe.shape[1])
    energies, sums = torch.zeros_like(factors), torch.ones_like(expected)
    job = GramJob(rows, factors, False, probe, energies, products, sums, sums.new_tensor(2))
    registry.make_backend("cuda", rows.device).add_gram(job)
    error = (sums - 1) / 2 - expected
    assert relative(error.tril() if probe is None else error, expected) <= 1e-6
    assert relative(energies - x.square().sum(dim=1), energies) <= 1e-6


@each_dtype
@pytest.mark.parametrize("columns", [None, 12, 7])
@pytest.mark.parametrize(
    ("stride", "first"), [(80, 0), (80, 1), (79, 0)], ids=["aligned", "offset", "odd-stride"]
)
def test_gram_tiles_of_any_alignment_stop_at_the_edge(dtype, columns, stride, first):
    whole = torch.full((67, stride), torch.nan, dtype=dtype, device=CUDA.device)
    rows = whole[:, first : first + 69].normal_()
    assert_gram_sums(rows, columns and torch.randn(69, columns, device=CUDA.device))


def test_nothing_past_an_aligned_edge_is_touched():
    # The margin holds a whole chunk, so that a fault shows here and not as a broken heap.
    whole = torch.randn(128, 512, device=CUDA.device).bfloat16()
    basis, before = random_basis(72, 5), whole.clone()
    CUDA.projector([basis]).project_([whole[:8, :72]])
    assert_projected(whole[:8, :72], before[:8, :72], basis)
    whole[:8, :72] = before[:8, :72]
    assert same_bits(whole, before)


if CUDA.device == "cpu":

    @each_dtype
    def test_aligned_samples_are_loaded_16_bytes_at_a_time(dtype):
        loaded, rows = twin.variable("bytes_loaded"), torch.randn(40, 24).to(dtype)
        before = loaded.value
        assert_gram_sums(rows, None)
        assert loaded.value - before == 3 * rows.nbytes  # for the energies, and as each operand

    @pytest.mark.parametrize(("width", "threads"), [(768, 128), (4096, 256)])
    def test_a_block_that_shares_its_processor_has_half_the_warps(width, threads):
        CUDA.project(torch.randn(1, width).half(), random_basis(width, 4))
        assert twin.variable("last_threads").value == threads

    def test_one_launch_on_the_callers_stream_serves_all_layers_of_a_configuration():
        launches, sizes = twin.variable("launches"), range(1, 10)
        before = launches.value
        projector = CUDA.projector([random_basis(32 + n, n) for n in sizes])
        projector.project_([torch.randn(7 * n, 32 + n) for n in sizes])
        assert launches.value == before + 1
        assert twin.variable("last_stream").value == twin.TwinBackend.STREAM

    @each_orientation
    @pytest.mark.parametrize(
        ("blocks", "width", "reads"), [(1, 1024, 1), (1, 2048, 1.25), (2, 512, 1), (2, 1024, 1.5)]
    )
    def test_what_stays_on_chip_is_read_once(monkeypatch, dim, blocks, width, reads):
        force_tiling(monkeypatch, 32, blocks)
        copied, g = twin.variable("bytes_copied"), oriented(torch.randn(32, width), dim).half()
        before = copied.value
        CUDA.project(g, random_basis(width, 4), dim)  # sm_89 keeps 1,536 columns, or twice 512
        assert copied.value - before == reads * g.nbytes

    def test_the_sweep_checks_and_times_each_tiling():
        rows = list(sweep.sweep(torch.device("cpu"), "cuda", tiny=True))
        timed = {Tiling(*row["tiling"]) for row in rows if row["seconds"] > 0}
        assert timed == {(32, 1), (32, 2), (16, 1), (16, 2)}

    def test_a_failed_launch_raises():
        raises = pytest.raises(RuntimeError, match="cudaLaunchKernel: the twin's error")
        with twin.setting("launch_error", 1), raises:
            CUDA.project(torch.randn(4, 8), random_basis(8, 2))
