"""The CUDA backend without a GPU: its rule, the code that nvcc made, and its source on the host."""

import re
import shutil
from importlib.util import find_spec

import pytest
import twin
from support import EXTRA, ROOT, SHARED_MEMORY, each_dtype, run, run_python

from gpm_fast._backends.cuda.config import MAX_WIDTH, built_panels, choose_config
from gpm_fast._backends.interface import KERNEL_DTYPES, Layout, Mode, Problem

pytestmark = pytest.mark.host

SHARED_SUITE = ["test_projection.py", "test_restore.py", "test_moments.py", "test_cuda_kernel.py"]
MOMENT_KERNELS = 9
RANKS = (16, 32, 64, 128)


@each_dtype
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_the_rule_fits_each_chip_and_overlaps_its_copies(dtype, arch):
    for rank in range(1, 129):
        problem = Problem(Layout(64, 4096, 4096, False), dtype, True, rank, Mode.REMOVE)
        config = choose_config(problem, SHARED_MEMORY[arch], arch)
        panel, slots = config.tiling.panel, config.slots(MAX_WIDTH, SHARED_MEMORY[arch])
        assert panel in built_panels(dtype, rank)
        assert rank <= config.padded_rank
        assert slots >= 2
        assert panel * (1024 * slots + 4 * (config.padded_rank + 8)) <= SHARED_MEMORY[arch]
        assert config.slots(1, SHARED_MEMORY[arch]) == 1


def dump(*options):
    """What cuobjdump, from Triton's wheel, says of the installed module."""
    knobs = pytest.importorskip("triton").knobs.nvidia
    if not (built := find_spec("gpm_fast._backends.cuda._native")):
        pytest.skip("the CUDA kernels were not built")
    command = (knobs.cuobjdump.path, *options, built.origin)
    return run(*command, NVDISASM_PATH=knobs.nvdisasm.path.rpartition("/")[0]).stdout


@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_each_chips_code_has_no_spills_and_the_intended_instructions(arch):
    instances = 2 * sum(len(built_panels(dtype, rank)) for dtype in KERNEL_DTYPES for rank in RANKS)
    usage = re.findall(r"STACK:(\d+) \S+ LOCAL:(\d+)", dump("-res-usage", f"-arch=sm_{arch}"))
    assert usage == [("0", "0")] * (instances + MOMENT_KERNELS)
    functions = dump("-sass", f"-arch=sm_{arch}").split("Function : ")[1:]
    kernels = [code for code in functions if "project_kernel" in code]
    assert len(kernels) == instances
    assert all("HMMA.1688.F32.TF32" in code for code in functions if code not in kernels)
    for code in kernels:
        dtype, transposed = re.match(r"\S+Tiling\w*?(Bf16|F16|If)E?Lb(\d)", code).groups()
        mma = {"If": "HMMA.1688.F32.TF32", "Bf16": "HMMA.16816.F32.BF16", "F16": "HMMA.16816.F32"}
        assert set(re.findall(r"HMMA\S+", code)) == {mma[dtype]}
        assert re.search(r"LDGSTS\S*\.128", code)
        assert re.search(r"STG\S*\.128", code)
        assert "LDSM" in code or (dtype, transposed) == ("If", "1")


def test_ptx_is_kept_for_later_chips():
    assert ".sm_80.ptx" in dump("-lptx")


@pytest.mark.compiles
def test_the_twins_fragments_are_cutes(tmp_path):
    include = EXTRA / "cutlass_library/source/include"
    if not include.exists() or not shutil.which("nvcc"):
        pytest.skip("needs nvcc, and the CUTLASS headers that `make test` fetches")
    source = ROOT / "tests/native/twin/check_fragments.cpp"
    run("nvcc", "-std=c++17", f"-I{include}", source, "-o", tmp_path / "check")
    assert int(run(tmp_path / "check").stdout) == 32 * (16 + 16 + 10 + 8 + 8)


# Each is a file of csrc/cuda, some of its text, and what takes that text's place.
FAULTS = {
    "barrier between rounds": ("coefficients.cuh", "sync_block();", ""),
    "barrier after the anchors": ("kernel.cuh", "sync_block();", ""),
    "warp barrier after a wait": ("kernel.cuh", "sync_warp();  // each lane", "//"),
    "dropped wait": ("kernel.cuh", "case 2: wait_copies<1>();", "case 2:"),
    "short wait": ("kernel.cuh", "wait_copies<2>()", "wait_copies<3>()"),
    "fragment index": ("products.cuh", "row = i % 2, half = i / 2", "row = i / 2, half = i % 2"),
    "edge": ("chunk.cuh", "row < rows)", "row <= rows)"),
}


def run_suite(environment, *words):
    options = ["-q", "-x", "-s", "--tb=short", "-p", "no:cacheprovider"]
    return run_python(
        "-m", "pytest", *options, *words, cwd=ROOT / "tests", check=False, **environment
    )


@pytest.mark.compiles
def test_the_kernels_source_passes_the_shared_suite_and_each_planted_fault_fails_it(tmp_path):
    sound = twin.compile_objects(tmp_path / "sound", twin.all_stems(), sanitized=True)
    done = run_suite(twin.link(tmp_path / "sound", sound), *SHARED_SUITE, "-k", "cuda")
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 250

    for name, mutation in FAULTS.items():
        folder = tmp_path / name.replace(" ", "_")
        faulty = twin.compile_objects(
            folder, ["instances_bf16"], sanitized=False, mutation=mutation
        )
        done = run_suite(twin.link(folder, sound | faulty), "test_cuda_kernel.py", "-k", "wraps")
        assert done.returncode, name
        assert re.search(r"assert_restored|twin: |AddressSanitizer", done.stdout + done.stderr), (
            name
        )
