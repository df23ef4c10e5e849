"""Builds the native kernels. Without a compiler the package installs, and records why."""

import os
import shutil
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError


class BuildOrExplain(build_ext):
    def run(self) -> None:
        self.force = True  # an earlier build may have had other flags
        super().run()
        # Only now does an editable install's path lead into the source tree.
        for extension in self.extensions:
            binary = Path(self.get_ext_fullpath(extension.name))
            note = binary.with_name("native.build-error")
            note.unlink(missing_ok=True)
            if extension.name in failures:
                binary.unlink(missing_ok=True)  # an older build must not stand in
                note.parent.mkdir(parents=True, exist_ok=True)
                note.write_text(failures[extension.name], encoding="utf-8")

    def build_extension(self, extension: Extension) -> None:
        try:
            if extension is cuda:
                self.build_with_nvcc(extension)
            else:
                super().build_extension(extension)
        except (BaseError, CCompilerError) as error:
            is_expected = extension is not cuda or not why_no_cuda()
            if is_expected and os.environ.get("GPM_FAST_REQUIRE_NATIVE") == "1":
                # Not the error itself, which setuptools ignores for an optional extension.
                raise SystemExit(f"{extension.name} was not built: {error}") from error
            failures[extension.name] = str(error)
            self.warn(f"{extension.name} was not built: {error}")

    def build_with_nvcc(self, extension: Extension) -> None:
        """nvcc also links, since it knows where its static runtime is."""
        if cause := why_no_cuda():
            raise BaseError(cause)
        binary, folder = Path(self.get_ext_fullpath(extension.name)), Path(self.build_temp, "cuda")
        for path in (binary.parent, folder):
            path.mkdir(parents=True, exist_ok=True)
        includes = [*extension.include_dirs, sysconfig.get_path("include")]
        flags = [*NVCC_FLAGS, *(f"-I{path}" for path in includes)]
        objects = {source: f"{folder / Path(source).stem}.o" for source in extension.sources}
        # The bindings only convert arguments, and would take half as long again to build at -O3.
        commands = [
            [
                "nvcc",
                *flags,
                *(CLUSTER_CHIPS if Path(source).stem == "cluster" else ALL_CHIPS),
                "-O3" if Path(source).suffix == ".cu" else "-O1",
                "-c",
                source,
                "-o",
                made,
            ]
            for source, made in objects.items()
        ]
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.spawn, commands))
        self.spawn(
            ["nvcc", *NVCC_FLAGS, *ALL_CHIPS, "-shared", *objects.values(), "-o", str(binary)]
        )


def why_no_cuda() -> str | None:
    if os.environ.get("GPM_FAST_BUILD_CUDA") == "0":
        return "GPM_FAST_BUILD_CUDA was 0"
    return None if shutil.which("nvcc") else "nvcc was not on the PATH"


NVCC_FLAGS = ["-std=c++17", "-cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden"]
# One PTX serves the three chips, and is kept for later ones.
ALL_CHIPS = ["-arch=compute_80", "-code=sm_80,sm_89,sm_90,compute_80"]
CLUSTER_CHIPS = ["-arch=compute_90", "-code=sm_90"]

# With aligned loops, an unrelated edit cannot move a hot loop and change its speed.
CXX_FLAGS = ["-O3", "-g0", "-fopenmp", "-falign-loops=64"]

failures: dict[str, str] = {}

cpu = Pybind11Extension(
    "gpm_fast._backends.cpu._native",
    sorted(glob("csrc/cpu/*.cpp")),
    depends=sorted(glob("csrc/cpu/*.h")),
    cxx_std=17,
    extra_compile_args=[*CXX_FLAGS, *os.environ.get("GPM_FAST_CXXFLAGS", "").split()],
    extra_link_args=["-fopenmp"],
    optional=True,
)

cuda = Pybind11Extension(
    "gpm_fast._backends.cuda._native",
    sorted(glob("csrc/cuda/*.cu") + glob("csrc/cuda/*.cpp")),
    optional=True,
)

with ParallelCompile():
    setup(ext_modules=[cpu, cuda], cmdclass={"build_ext": BuildOrExplain})
