"""The CUDA kernels' own source, built for the host against the twin of their PTX wrappers.

`TwinBackend` is the real CUDA launcher on CPU tensors. It runs `plain_build()`, or the build that
GPM_FAST_TEST_TWIN names; with that variable set, it is also the `cuda` backend of all tests.
"""

import ctypes
import fcntl
import hashlib
import importlib.util
import os
import re
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from gpm_fast._backends.cuda.launcher import CudaBackend
from support import ROOT, run

_SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_CACHE = ROOT / "build/twin"
_COMMON_FLAGS = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
# These files are not the kernels' source, so every build shares their objects.
_OWN_FLAGS = {
    "fibers.cpp": ["-O2", "-fcf-protection=none"],
    "hardware.cpp": ["-O3"],
    "bindings.cpp": ["-O1"],  # pybind11 compiles faster with this than with -O0
}


@cache
def plain_build():
    """Returns the path of a module without sanitizers, which any Python process can load."""
    return _link(_objects(["-Og"]))


def sanitized_build():
    """Returns the path of a module that needs `sanitizer_environment()`."""
    return _link(_objects(["-Og", *_SANITIZERS]), *_SANITIZERS)


def faulty_build(unit, file, text, replacement):
    """Returns the path of a plain module in whose `unit` some text of `file` was replaced."""
    sources = _sources()
    assert sources[file].count(text) == 1
    faulty = _object(unit, sources | {file: sources[file].replace(text, replacement)}, ["-O0"])
    # Of the copies of an inline function, the linker takes the first.
    return _link([faulty, *_objects(["-Og"], without=unit)])


def sanitizer_environment():
    """Returns the variables with which Python runs under AddressSanitizer."""
    names = ("libasan.so", "libstdc++.so")  # the second, so that the first can follow exceptions
    preloaded = [run("g++", f"-print-file-name={name}").stdout.strip() for name in names]
    # The twin's stacks are its own, and Python frees little when it exits.
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    return {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": options}


def _sources():
    # The twin's ptx.cuh comes second, and so replaces the real one.
    files = [*(ROOT / "csrc/cuda").iterdir(), *(ROOT / "tests/native/twin").iterdir()]
    return {path.name: path.read_text() for path in files}


def _objects(flags, without=None):
    sources = _sources()
    units = {name for name in sources if name.endswith(".cu") or name in _OWN_FLAGS} - {without}
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda unit: _object(unit, sources, flags), sorted(units)))


def _link(objects, *flags):
    return _made("_native.so", {}, ["-shared", *flags, *map(str, objects)])


def _object(unit, sources, flags):
    import pybind11

    needed, names = {}, [unit]
    for name in names:
        needed[name] = sources[name]
        names += sorted(set(re.findall(r'#include "(.+)"', sources[name])) - set(names))
    includes = [f"-I{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    options = [*_COMMON_FLAGS, *includes, *_OWN_FLAGS.get(unit, flags), "-x", "c++", "-c", unit]
    return _made(f"{unit}.o", needed, options)


def _made(name, sources, options):
    """Returns g++'s output, cached by a hash of its inputs. One process makes it; others wait."""
    _CACHE.mkdir(parents=True, exist_ok=True)
    key = hashlib.sha256(repr((_compiler(), sources, options)).encode()).hexdigest()[:16]
    target = _CACHE / f"{key}-{name}"
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
                for source, text in sources.items():
                    Path(folder, source).write_text(text)
                run("g++", *options, "-o", "made", cwd=folder)
                Path(folder, "made").rename(target)
    return target


@cache
def _compiler():
    return run("g++", "--version").stdout


def _path():
    return os.environ.get("GPM_FAST_TEST_TWIN") or str(plain_build())


@cache
def _module():
    spec = importlib.util.spec_from_file_location("_native", _path())
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def variable(name, kind=ctypes.c_long):
    """Returns one of the twin's settings and counters."""
    return kind.in_dll(ctypes.CDLL(_path()), f"twin_{name}")


@contextmanager
def setting(name, value):
    """Gives one of the twin's settings another value for a while."""
    own = variable(name, ctypes.c_int)
    before, own.value = own.value, value
    try:
        yield
    finally:
        own.value = before


class TwinBackend(CudaBackend):
    """The CUDA backend, with the twin in place of the GPU and of its runtime."""

    STREAM = 0x5EA0

    def _check_device(self):
        return 0

    def _native(self):
        return _module()

    def _index(self):
        return 0

    def _stream(self):
        return self.STREAM
