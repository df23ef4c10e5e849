"""The CUDA kernel's own source, built for the host against the twin of its PTX wrappers.

With GPM_FAST_TEST_TWIN set to such a build, the tests' `cuda` backend is that build on CPU tensors.
"""

import ctypes
import importlib.util
import os
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import cache

from support import ROOT, run

from gpm_fast._backends.cuda.launcher import CudaBackend

SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_TWIN = ROOT / "tests/native/twin"
# The twin's stacks are its own, and Python frees little when it exits.
_ASAN_OPTIONS = "detect_leaks=0:detect_stack_use_after_return=0"


def compile_objects(folder, stems, *, sanitized, mutation=None):
    """`mutation` is (file, text, replacement). Returns each stem's object file."""
    import pybind11

    for source in (ROOT / "csrc/cuda", _TWIN):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    if mutation:
        name, old, new = mutation
        text = (folder / name).read_text()
        assert text.count(old) == 1
        (folder / name).write_text(text.replace(old, new))
    includes = [folder, pybind11.get_include(), sysconfig.get_path("include")]
    common = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", *(f"-I{path}" for path in includes)]

    def compile_one(stem):
        [source] = [*folder.glob(f"{stem}.cu"), *folder.glob(f"{stem}.cpp")]
        own = {"fibers": ["-O2", "-fcf-protection=none"], "hardware": ["-O3"], "bindings": ["-O0"]}
        flags = own.get(stem, ["-O1", *SANITIZERS] if sanitized else ["-O0"])
        run("g++", *common, *flags, "-x", "c++", "-c", source, "-o", folder / f"{stem}.o")
        return folder / f"{stem}.o"

    with ThreadPoolExecutor(2) as pool:
        return dict(zip(stems, pool.map(compile_one, stems), strict=True))


def all_stems():
    sources = [*(ROOT / "csrc/cuda").glob("*.cu"), *(ROOT / "csrc/cuda").glob("*.cpp")]
    return [*(path.stem for path in sources), "fibers", "hardware"]


def link(folder, objects):
    """Returns the environment in which Python runs this build under the sanitizers."""
    run("g++", "-shared", *SANITIZERS, *objects.values(), "-o", folder / "_native.so")
    names = ("libasan.so", "libstdc++.so")  # the second, so that the first can follow exceptions
    preloaded = [run("g++", f"-print-file-name={name}").stdout.strip() for name in names]
    return {
        "GPM_FAST_TEST_TWIN": str(folder / "_native.so"),
        "LD_PRELOAD": " ".join(preloaded),
        "ASAN_OPTIONS": _ASAN_OPTIONS,
    }


@cache
def _module():
    spec = importlib.util.spec_from_file_location("_native", os.environ["GPM_FAST_TEST_TWIN"])
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def variable(name, kind=ctypes.c_long):
    """One of the twin's settings and counters."""
    return kind.in_dll(ctypes.CDLL(os.environ["GPM_FAST_TEST_TWIN"]), f"twin_{name}")


class TwinBackend(CudaBackend):
    STREAM = 0x5EA0

    def _check_device(self):
        return 0

    def _native(self):
        return _module()

    def _index(self):
        return 0

    def _stream(self):
        return self.STREAM
