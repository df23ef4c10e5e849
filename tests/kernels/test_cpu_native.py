"""The C++ kernels on their own: under the sanitizers, and for other processors under emulation."""

import platform
import shutil

import pytest
import torch
from support import ROOT, run

from gpm_fast._backends.cpu.launcher import CpuBackend

pytestmark = [pytest.mark.compiles, pytest.mark.host]

KERNELS, TESTS = ROOT / "csrc/cpu", ROOT / "tests/native"
EMULATED_AVX512 = TESTS / "avx512_emulation.cpp"
SANITIZED = [
    "-O1",
    "-fsanitize=address,undefined",
    "-fno-sanitize-recover=all",
    # The rest shortens the build. The address sanitizer still sees every access through a pointer.
    "-DGPM_UNROLL=",
    "-fno-sanitize=null,object-size,pointer-overflow,vptr",
    "-fno-sanitize-address-use-after-scope",
    "--param=asan-instrumentation-with-call-threshold=0",
]


def build(output, *arguments, compiler="g++"):
    flags = ["-std=c++17", "-fopenmp", "-Wno-psabi", f"-I{KERNELS}"]
    run(compiler, *flags, *arguments, "-o", output)
    return output


@pytest.fixture(scope="module")
def sanitized_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    # The driver's own loops need no watching, and its buffers get their red zones from malloc.
    driver = build(folder / "driver.o", "-c", "-O1", TESTS / "cpu_kernels.cpp")
    return driver, build(folder / "schedule.o", "-c", *SANITIZED, KERNELS / "schedule.cpp")


def test_every_instruction_set_is_clean_under_the_sanitizers(tmp_path, sanitized_driver):
    sets = CpuBackend(torch.device("cpu")).instruction_sets
    sources = [KERNELS / "dispatch.cpp", *(KERNELS / f"isa_{isa}.cpp" for isa in sets)]
    # The sets that this processor lacks are not built, and dispatch.cpp never reads their tables.
    absent = ["-no-pie", "-fno-pie", "-Wl,--unresolved-symbols=ignore-in-object-files"]
    program = build(tmp_path / "kernels", *SANITIZED, *absent, *sources, *sanitized_driver)
    assert run(program, 400).stdout.split() == sets


def test_emulated_avx512_is_clean_under_the_sanitizers(tmp_path, sanitized_driver):
    flags = [*SANITIZED, "-fno-sanitize=undefined"]
    kernels = build(tmp_path / "emulated.o", "-c", *flags, EMULATED_AVX512)
    program = build(tmp_path / "kernels", *SANITIZED, kernels, *sanitized_driver)
    assert run(program, 60).stdout.split() == ["avx512bf16", "avx512"]


def test_neon(tmp_path):
    on_arm = platform.machine() == "aarch64"
    compiler, *emulator = ["g++"] if on_arm else ["aarch64-linux-gnu-g++", "qemu-aarch64"]
    if not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    sources = [
        KERNELS / f"{name}.cpp" for name in ("isa_neon", "isa_plain", "dispatch", "schedule")
    ]
    arguments = ["-O3", "-static", *sources, TESTS / "cpu_kernels.cpp"]
    program = build(tmp_path / "kernels", *arguments, compiler=compiler)
    assert run(*emulator, program, 120).stdout.split() == ["neon", "plain"]
