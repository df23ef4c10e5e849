"""What is particular to the Triton backend: its launches, its rules and the code it compiles to."""

import json
import re
from importlib.util import find_spec

import pytest
import torch
from support import EXTRA, ROOT, SHARED_MEMORY, Target, assert_projected, random_basis, run_python

from gpm_fast._backends.triton import launcher
from gpm_fast._backends.triton.config import WIDTH_UNIT, choose_config, plan_grid, slice_length
from gpm_fast._backends.triton.table import WORD_COUNTS, Phase
from gpm_fast._bench.workloads import ON_GPU

TRITON = Target("triton", "cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture
def launches(monkeypatch):
    """The compile-time arguments of each launch of the real kernel."""
    TRITON.require()
    kernel = launcher._kernel().project_kernel
    seen, run = [], kernel.run

    def watched(*arguments, **settings):
        seen.append(settings)
        return run(*arguments, **settings)

    monkeypatch.setattr(kernel, "run", watched)
    return seen


def project_all(layers):
    bases = [random_basis(width, rank) for _, width, rank, _ in layers]
    grads = [torch.randn(count, width).to(dtype) for count, width, _, dtype in layers]
    outs = [g.to(TRITON.device, copy=True) for g in grads]
    TRITON.projector(bases).project_(outs)
    for out, g, basis in zip(outs, grads, bases, strict=True):
        assert_projected(out, g, basis)


def test_one_launch_serves_all_layers_of_a_configuration(launches):
    alike = [(8 * n, 32 + 8 * n, n, torch.float32) for n in range(1, 10)]
    project_all(alike)
    assert len(launches) == 1
    project_all([*alike, (40, 64, 20, torch.float32), (40, 64, 3, torch.float16)])
    assert len(launches) == 1 + 3


@pytest.mark.parametrize("rank", [9, 150])
def test_a_layer_with_few_rows_is_cut_along_d(launches, rank):
    project_all([(8, 2000, rank, torch.float32)])
    assert [settings["PHASE"] for settings in launches] == [Phase.SUM, Phase.UPDATE]


def test_slices_fill_the_chip_and_only_when_it_would_idle():
    assert slice_length([128, 128], [4096, 14_336], processors=132) is None
    assert slice_length([1], [256], processors=132) is None
    assert slice_length([1], [14_336], processors=132) == 512
    length = slice_length([32], [14_336], processors=132)
    assert length % WIDTH_UNIT == 0
    assert 132 <= 32 * -(-14_336 // length) <= 3 * 132


@pytest.mark.parametrize(
    ("rank", "dtype", "block_k", "tiled"),
    [
        (1, torch.bfloat16, 16, False),
        (17, torch.float16, 32, False),
        (128, torch.bfloat16, 128, False),
        (129, torch.bfloat16, 64, True),
        (64, torch.float32, 64, False),
        (65, torch.float32, 32, True),
    ],
)
def test_the_rule_keeps_coefficients_in_registers_while_they_fit(rank, dtype, block_k, tiled):
    config = choose_config(rank, dtype, transposed=False, aligned=True)
    assert (config.block_k, config.tiled) == (block_k, tiled)
    assert WIDTH_UNIT % config.tiling.block_d == 0


@pytest.mark.parametrize("rank", [16, 50, 128, 1638, 5734])
@pytest.mark.parametrize("workload", [w for w in ON_GPU if w.rank == 50], ids=lambda w: w.name)
def test_scratch_is_nothing_for_a_fused_model_and_never_rivals_the_tensors(workload, rank):
    config = choose_config(rank, workload.dtype, workload.transposed, aligned=True)
    for shapes in (workload.shapes, workload.shapes[:1]):
        grid = plan_grid(config, shapes, rank + -rank % config.block_k, processors=132)
        used = 4 * grid.scratch_floats * (config.tiled + bool(grid.slice_length))
        assert used <= max(8 << 20, workload.nbytes * len(shapes) / len(workload.shapes) / 4)
        assert used == 0 or config.tiled or len(shapes) == 1


def run_with(version, *arguments):
    """With the installed Triton, or the oldest that the package accepts."""
    if not (find_spec("triton") if version == "installed" else any(EXTRA.glob("triton-3.6*"))):
        pytest.skip(f"needs the {version} Triton, which `make test` fetches")
    path = {} if version == "installed" else {"PYTHONPATH": str(EXTRA)}
    return json.loads(run_python(*arguments, **path).stdout)


@pytest.mark.compiles
@pytest.mark.parametrize("version", ["installed", "oldest"])
def test_new_addresses_and_sizes_compile_nothing_anew(version):
    compiled = run_with(version, ROOT / "tests/launch_triton.py")
    assert compiled == {"write_kernel": len(WORD_COUNTS), "project_kernel": 1} | dict.fromkeys(
        ["moment_coefficients_kernel", "moment_sums_kernel"], 2
    )


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("version", "arch"), [*(("installed", arch) for arch in SHARED_MEMORY), ("oldest", 90)]
)
@pytest.mark.parametrize(
    ("dtype", "operand"), [("float32", "tf32"), ("bfloat16", "bf16"), ("float16", "f16")]
)
def test_every_configuration_compiles_to_the_intended_code(version, arch, dtype, operand):
    # A sliced launch runs one half of the same code. To save minutes, the halves are compiled only
    # for the chip with the least shared memory, and for the H100 with the oldest Triton.
    phases = Phase.__members__ if arch == 89 or version == "oldest" else ["WHOLE"]
    kernels = run_with(version, ROOT / "tests/compile_triton.py", arch, dtype, *phases)
    assert len(kernels) >= 16 * len(phases)
    for kernel in kernels:
        assert kernel["mma"], kernel
        assert all(f".f32.{operand}.{operand}" in name for name in kernel["mma"]), kernel
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_MEMORY[arch], kernel
        if kernel["aligned"]:
            # Narrower accesses remain for the table and the anchors, whose rows have any length.
            assert kernel["async_bytes"] == [16], kernel
            assert not any(name.endswith("b16") for name in kernel["accesses"]), kernel
            assert any(name.startswith("st.global.v4") for name in kernel["accesses"]), kernel


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("version", "arch"), [*(("installed", arch) for arch in SHARED_MEMORY), ("oldest", 90)]
)
def test_the_kernels_for_bases_compile_to_the_intended_code(version, arch):
    kernels = run_with(version, ROOT / "tests/compile_triton.py", arch, "moments")
    assert len(kernels) == 12
    for kernel in kernels:
        only_measures = re.fullmatch("moment_coefficients.*True", kernel["config"])
        assert only_measures or any(".f32.tf32.tf32" in name for name in kernel["mma"]), kernel
        assert kernel["spilled"] == 0, kernel
        assert kernel["shared"] <= SHARED_MEMORY[arch], kernel
