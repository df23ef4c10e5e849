"""The C++ kernels on their own: under the sanitizers, and for Arm under an emulator."""

import platform
import shutil

import pytest
import torch
from support import ROOT, run

from gpm_fast._backends.cpu.launcher import CpuBackend

pytestmark = [pytest.mark.compiles, pytest.mark.host]


def build(compiler, program, *flags):
    sources = [path for path in (ROOT / "csrc/cpu").glob("*.cpp") if path.stem != "bindings"]
    sources.append(ROOT / "tests/native/cpu_kernels.cpp")
    run(compiler, "-std=c++17", "-fopenmp", f"-I{ROOT}/csrc/cpu", *flags, *sources, "-o", program)
    return program


def test_every_instruction_set_is_clean_under_the_sanitizers(tmp_path):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    passed = run(build("g++", tmp_path / "kernels", *flags), 400).stdout.split()
    assert passed == CpuBackend(torch.device("cpu")).instruction_sets


def test_neon(tmp_path):
    on_arm = platform.machine() == "aarch64"
    compiler, *emulator = ["g++"] if on_arm else ["aarch64-linux-gnu-g++", "qemu-aarch64"]
    if not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    program = build(compiler, tmp_path / "kernels", "-O3", "-static")
    assert run(*emulator, program, 120).stdout.split() == ["neon", "plain"]
