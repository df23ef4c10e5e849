"""The CUDA backend without a GPU: its rule, the code that nvcc made, and its source on the host."""

import json
import re
import shutil
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import pytest
import torch
from support import EXTRA, ROOT, SHARED_MEMORY, each_dtype, run, run_python, sass, twin

from gpm_fast._backends.cuda import config as cuda_config
from gpm_fast._backends.cuda.config import MAX_WIDTH, Config, Tiling, built_panels, choose_config
from gpm_fast._backends.interface import KERNEL_DTYPES, Layout, Mode, Problem

pytestmark = pytest.mark.host
each_arch = pytest.mark.parametrize("arch", SHARED_MEMORY)

SHARED_SUITE = ["test_projection.py", "test_restore.py", "test_gram.py"]
SHARED_SUITE += ["test_cuda_kernel.py", "test_cuda_clusters.py"]
GRAM_KERNELS = 9
RANKS = (16, 32, 64, 128)
REGISTERS = 65_536  # of a processor, on each chip
RESERVED_BYTES = 1024  # of shared memory, for each block; a processor has that much over the limit


def chosen(dtype, width, rank, arch):
    problem = Problem(Layout(64, width, width, False), dtype, True, rank, Mode.REMOVE)
    return choose_config(problem, SHARED_MEMORY[arch], arch)


def blocks_in_shared_memory(config, width, arch):
    ring = 128 * config.warps * config.slots(width, SHARED_MEMORY[arch])
    needed = config.tiling.panel * (ring + 4 * (config.padded_rank + 8))
    return (SHARED_MEMORY[arch] + RESERVED_BYTES) // (needed + RESERVED_BYTES)


@pytest.fixture
def _untuned(monkeypatch):
    monkeypatch.setattr(cuda_config, "tuned_setting", lambda *_: None)


@each_dtype
@each_arch
@pytest.mark.parametrize("width", [768, 4096, MAX_WIDTH])
def test_the_rule_fits_each_chip_and_overlaps_its_copies(dtype, arch, width):
    for rank in range(1, 129):
        config = chosen(dtype, width, rank, arch)
        assert config.tiling.panel in built_panels(dtype, rank)
        assert rank <= config.padded_rank
        assert config.slots(MAX_WIDTH, SHARED_MEMORY[arch]) >= 2
        assert blocks_in_shared_memory(config, width, arch) >= config.tiling.blocks
        assert config.slots(1, SHARED_MEMORY[arch]) == 1
        assert width * config.tiling.blocks <= MAX_WIDTH


@pytest.mark.usefixtures("_untuned")
@pytest.mark.parametrize(
    ("rank", "panel", "widest"), [(16, 32, 3072), (32, 32, 3072), (50, 64, 1280), (128, 32, 3072)]
)
def test_two_blocks_share_an_h100s_processor_while_l2_holds_the_rest(rank, panel, widest):
    assert chosen(torch.bfloat16, widest, rank, 90).tiling == (panel, 2)
    assert chosen(torch.bfloat16, widest + 1, rank, 90).tiling == (panel, 1)


def test_a_tuned_second_block_gives_way_where_sums_would_grow_too_long(monkeypatch):
    monkeypatch.setattr(cuda_config, "tuned_setting", lambda *_: [32, 2])
    assert chosen(torch.float32, MAX_WIDTH // 2, 16, 90).tiling == (32, 2)
    assert chosen(torch.float32, MAX_WIDTH // 2 + 1, 16, 90).tiling == (32, 1)


def dump(*options):
    """What cuobjdump, from Triton's wheel, says of the installed module."""
    knobs = pytest.importorskip("triton").knobs.nvidia
    if not (built := find_spec("gpm_fast._backends.cuda._native")):
        pytest.skip("the CUDA kernels were not built")
    command = (knobs.cuobjdump.path, *options, built.origin)
    return run(*command, NVDISASM_PATH=knobs.nvdisasm.path.rpartition("/")[0]).stdout


class Kernel(NamedTuple):
    name: str
    registers: int
    spilled_bytes: int
    config: Config | None  # with two blocks; None for the kernels of the Gram matrix


@cache
def kernels(arch, *, clusters=False):
    usage = dump("-res-usage", f"-arch=sm_{arch}")
    rows = re.findall(r"Function (\S+):\s+REG:(\d+) STACK:(\d+) \S+ LOCAL:(\d+)", usage)
    return [
        Kernel(name, int(registers), int(stack) + int(local), config_in(name))
        for name, registers, stack, local in rows
        if ("cluster_kernel" in name) == clusters
    ]


def config_in(name):
    if found := re.search(r"Tiling\w*?(Bf16|F16|If)E?Lb(\d)ELi(\d+)ELi(\d+)", name):
        dtype = {"If": torch.float32, "Bf16": torch.bfloat16, "F16": torch.float16}[found[1]]
        return Config(dtype, found[2] == "1", int(found[3]), Tiling(int(found[4]), 2))
    return None


def listings(arch, *options):
    """Returns each kernel's machine code as text, by its name."""
    functions = dump("-sass", f"-arch=sm_{arch}", *options).split("Function : ")[1:]
    return {text.split(maxsplit=1)[0]: text for text in functions}


def bf16_kernel(rank, panel):
    wanted = Config(torch.bfloat16, False, rank, Tiling(panel, 2))
    return next(kernel for kernel in kernels(90) if kernel.config == wanted)


def sm_90_code(kernel):
    return sass.instructions(listings(90, "-fun", kernel.name)[kernel.name])


@each_arch
def test_each_chip_has_every_kernel_and_none_spills(arch):
    instances = 2 * sum(len(built_panels(dtype, rank)) for dtype in KERNEL_DTYPES for rank in RANKS)
    assert len(kernels(arch)) == instances + GRAM_KERNELS
    assert [kernel.name for kernel in kernels(arch) if kernel.spilled_bytes] == []


def test_only_sm_90_has_the_kernels_for_clusters_and_none_spills():
    assert [len(kernels(arch, clusters=True)) for arch in (80, 89, 90)] == [0, 0, 2 * len(RANKS)]
    assert [kernel.name for kernel in kernels(90, clusters=True) if kernel.spilled_bytes] == []


@each_arch
def test_the_registers_let_blocks_share_a_processor(arch):
    for _, registers, _, config in kernels(arch):
        if config:
            blocks = REGISTERS // (32 * config.warps * -(-registers // 8) * 8)
            is_small = config.padded_rank * config.dtype.itemsize <= 64
            assert blocks >= (4 if is_small else 2), config
            if is_small and arch == 90:  # so that shared memory does not undo it
                assert blocks_in_shared_memory(config, 1536 // config.dtype.itemsize, arch) >= 4


def assert_prefetches_the_basis(code, most_instructions=None):
    """`most_instructions` is for 32 HMMAs, in each of the two sweeps."""
    loops = sass.product_loops(code)
    assert len(loops) == 2
    for loop, most in zip(loops, most_instructions or (None, None), strict=True):
        assert sass.moves_that_await_loads(loop) == []
        if most:
            block, leads = sass.product_block(loop), sorted(sass.load_leads(loop))
            assert 32 * len(block) / sass.count(block, "HMMA") <= most
            assert leads[0] >= 16
            assert leads[len(leads) // 2] >= 32


@pytest.mark.parametrize(("rank", "panel", "most"), [(64, 64, (55, 165)), (128, 32, (60, 120))])
def test_the_large_bf16_tiles_keep_the_basis_ahead_in_lean_loops(rank, panel, most):
    assert_prefetches_the_basis(sm_90_code(bf16_kernel(rank, panel)), most)


def test_the_smallest_bf16_tile_loads_the_basis_a_whole_chunk_ahead():
    loops = sass.product_loops(sm_90_code(bf16_kernel(16, 32)))
    assert [len(sass.load_leads(loop)) for loop in loops] == [4, 4]
    assert [sass.loads_awaited_in_their_own_turn(loop) for loop in loops] == [[], []]


def assert_double_buffered(code):
    """In each turn 16-byte loads start, the product runs, and only then are they waited for."""
    [product] = sass.product_loops(code)
    turn = min((loop for loop in sass.loops(code) if product[0] in loop[1:]), key=len)
    before, after = turn[: turn.index(product[0])], turn[turn.index(product[-1]) + 1 :]
    wide = [n for n, instruction in enumerate(before) if instruction.is_wide_load]
    assert len(wide) >= 4
    scoreboards = {before[n].scoreboard for n in wide}
    assert not any(i.awaits(scoreboards) for i in before[wide[-1] + 1 :] + product)
    assert {i.opcode for i in after if i.is_a("STS")} == {"STS.128"}
    assert sass.count(turn, "BAR") == 1


def test_the_gram_matrixs_tiles_are_loaded_during_the_product():
    [kernel] = [k for k in kernels(90) if re.search(r"sums_kernel\w+Bf16ELb1", k.name)]
    assert_double_buffered(sm_90_code(kernel))


@pytest.mark.slow
@each_arch
def test_all_of_each_chips_code_has_the_intended_instructions(arch):
    texts = listings(arch)
    mma = {
        torch.float32: "HMMA.1688.F32.TF32",
        torch.bfloat16: "HMMA.16816.F32.BF16",
        torch.float16: "HMMA.16816.F32",
    }
    for name, _, _, config in kernels(arch):
        text = texts[name]
        assert set(re.findall(r"HMMA\S+", text)) == {mma[config.dtype if config else torch.float32]}
        if config:
            assert re.search(r"LDGSTS\S*\.128", text)
            assert re.search(r"STG\S*\.128", text)
            assert "LDSM" in text or (config.dtype == torch.float32 and config.transposed)
        if arch == 90:
            check = assert_prefetches_the_basis if config else assert_double_buffered
            check(sass.instructions(text))


def test_ptx_is_kept_for_later_chips():
    assert ".sm_80.ptx" in dump("-lptx")


@pytest.mark.compiles
def test_the_twins_fragments_are_cutes(tmp_path):
    include = EXTRA / "cutlass_library/source/include"
    if not include.exists() or not shutil.which("nvcc"):
        pytest.skip("needs nvcc, and the CUTLASS headers that `make test-slow` fetches")
    source = ROOT / "tests/native/twin/check_fragments.cpp"
    run("nvcc", "-std=c++17", f"-I{include}", source, "-o", tmp_path / "check")
    assert int(run(tmp_path / "check").stdout) == 32 * (16 + 16 + 10 + 8 + 8)


@pytest.mark.compiles
def test_the_kernels_source_passes_the_shared_suite_under_the_sanitizers():
    done = run_python(
        *("-m", "pytest", "-q", "-x", "-s", "--tb=short", "-p", "no:cacheprovider"),
        *(*SHARED_SUITE, "-k", "cuda"),
        cwd=ROOT / "tests/kernels",
        GPM_FAST_TEST_TWIN=str(twin.sanitized_build()),
        **twin.sanitizer_environment(),
    )
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 250


# Each is a file of csrc/cuda, some of its text, what takes that text's place, and the tests of
# the CUDA kernels that must then fail.
FAULTS = {
    "barrier between rounds": ("coefficients.cuh", "sync_block();", "", "wraps"),
    "barrier after the anchors": ("kernel.cuh", "sync_block();", "", "wraps"),
    "warp barrier after a wait": ("kernel.cuh", "sync_warp();  // each lane", "//", "wraps"),
    "warp barrier after zeros": ("chunk.cuh", "sync_warp();", "", "complement"),
    "dropped wait": ("kernel.cuh", "case 2: wait_copies<1>();", "case 2:", "wraps"),
    "short wait": ("kernel.cuh", "wait_copies<2>()", "wait_copies<3>()", "wraps"),
    "fragment index": ("products.cuh", "i % 2, half = i / 2", "i / 2, half = i % 2", "wraps"),
    "edge": ("chunk.cuh", "row < rows)", "row <= rows)", "aligned_edge"),
    "whole chunk at an edge": ("chunk.cuh", "< whole_chunks_", "<= whole_chunks_", "aligned_edge"),
    "wait for terms": (
        "exchange.cuh",
        "await_barrier(&own_->terms.full, phase_);",
        "",
        "many_panels",
    ),
    "phase": ("exchange.cuh", "phase_ ^= 1;", "", "many_panels"),
    "barriers ready": ("cluster_kernel.cuh", "sync_cluster();  // no message", "//", "many_panels"),
    "basis in use": ("cluster_kernel.cuh", "sync_block();  // the last", "//", "many_panels"),
    "barrier between Gram tiles": ("gram.cuh", "sync_block();", "", "gram_tiles"),
    "wide load past an edge": ("gram.cuh", "cols >= kPerUnit", "cols > 0", "gram_tiles"),
    "misaligned wide load": ("gram.cuh", "aligned_ && ", "", "gram_tiles"),
}


@pytest.mark.compiles
def test_each_planted_fault_fails_a_test():
    runs = {}
    for name, (file, text, replacement, tests) in FAULTS.items():
        units = {
            "gram.cuh": "gram.cu",
            "exchange.cuh": "cluster.cu",
            "cluster_kernel.cuh": "cluster.cu",
        }
        unit = units.get(file, "instances_bf16.cu")
        runs[name] = (str(twin.faulty_build(unit, file, text, replacement)), f"{tests} and not fp")
    done = run_python(ROOT / "tests/kernels/run_twin_builds.py", json.dumps(runs))
    outputs = json.loads(done.stdout)
    assert list(outputs) == list(FAULTS)
    for name, output in outputs.items():
        assert re.search(r"(?m)^E +(assert|AssertionError)|\btwin: ", output), f"{name}: {output}"
