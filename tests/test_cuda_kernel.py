"""What is particular to the CUDA kernel. These run on a GPU, or by test_cuda.py on the twin."""

import ctypes

import pytest
import torch
import twin
from gpu_check import sweep
from support import (
    CUDA,
    ON_TWIN,
    assert_projected,
    each_dtype,
    each_orientation,
    oriented,
    random_basis,
)
from test_restore import assert_restored

from gpm_fast._backends.cuda import launcher
from gpm_fast._backends.cuda.config import Tiling, built_panels

pytestmark = [] if ON_TWIN else [pytest.mark.gpu]


def force_panel(monkeypatch, panel):
    choose = launcher.choose_config
    monkeypatch.setattr(
        launcher, "choose_config", lambda *a: choose(*a)._replace(tiling=Tiling(panel, 1))
    )


@each_dtype
@each_orientation
@pytest.mark.parametrize("rank", [16, 31, 50, 128])
def test_every_instance(monkeypatch, dtype, dim, rank):
    basis = random_basis(328, rank)
    for panel in built_panels(dtype, rank):
        force_panel(monkeypatch, panel)
        g = oriented(torch.randn(panel + 8, 328), dim).to(dtype)
        assert_projected(CUDA.project(g, basis, dim), g, basis, dim)


@each_orientation
@pytest.mark.parametrize("width", [4104, 4099], ids=["aligned", "ragged"])
@pytest.mark.parametrize("slots", [1, 2, 3, 5])
def test_a_ring_that_wraps_around(monkeypatch, dim, width, slots):
    monkeypatch.setattr(launcher.Config, "slots", lambda *_: slots)
    force_panel(monkeypatch, 16)
    basis = random_basis(width, 9)
    start = oriented(torch.randn(24, width), dim).bfloat16()
    projector, weight = CUDA.projector([basis], dim), start.to(CUDA.device, copy=True)
    anchors = projector.anchors([weight])
    moved = weight.add_(oriented(20 * torch.randn(24, 9) @ basis.T, dim).to(weight)).clone()
    projector.restore_([weight], anchors)
    assert_restored(weight, start, moved, basis, dim)


def test_the_complement_of_a_layer_wider_than_the_ring(monkeypatch):
    monkeypatch.setattr(launcher.Config, "slots", lambda *_: 1)
    basis, g = random_basis(600, 590), torch.randn(9, 600)
    assert_projected(CUDA.project(g, basis), g, basis)


def test_constant_rows_at_the_largest_width():
    basis, g = torch.full((65_536, 1), 1 / 256), torch.tensor([[0.1], [1.37]]).repeat(1, 65_536)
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


if ON_TWIN:

    def test_one_launch_on_the_callers_stream_serves_all_layers_of_a_configuration():
        launches, sizes = twin.variable("launches"), range(1, 10)
        before = launches.value
        projector = CUDA.projector([random_basis(32 + n, n) for n in sizes])
        projector.project_([torch.randn(7 * n, 32 + n) for n in sizes])
        assert launches.value == before + 1
        assert twin.variable("last_stream").value == twin.TwinBackend.STREAM

    @each_orientation
    @pytest.mark.parametrize(("width", "reads"), [(1024, 1), (2048, 1.25)])
    def test_what_stays_on_chip_is_read_once(dim, width, reads):
        copied, g = twin.variable("bytes_copied"), oriented(torch.randn(32, width), dim).half()
        before = copied.value
        CUDA.project(g, random_basis(width, 4), dim)  # sm_89's shared memory holds 1,536 columns
        assert copied.value - before == reads * g.nbytes

    def test_the_sweep_checks_and_times_each_tiling():
        rows = list(sweep.sweep(torch.device("cpu"), "cuda"))
        assert [row["tiling"] for row in rows if row["seconds"] > 0] == [[32, 1], [16, 1], [16, 2]]

    def test_a_failed_launch_raises():
        error = twin.variable("launch_error", ctypes.c_int)
        error.value = 1
        try:
            with pytest.raises(RuntimeError, match="cudaLaunchKernel: the twin's error"):
                CUDA.project(torch.randn(4, 8), random_basis(8, 2))
        finally:
            error.value = 0
