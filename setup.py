"""Builds the native kernels. Without a compiler the package installs, and records why."""

import os
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import BaseError, CCompilerError


class BuildOrExplain(build_ext):
    def run(self) -> None:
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
            super().build_extension(extension)
        except (BaseError, CCompilerError) as error:
            if os.environ.get("GPM_FAST_REQUIRE_NATIVE") == "1":
                raise
            failures[extension.name] = str(error)
            self.warn(f"{extension.name} was not built: {error}")


failures: dict[str, str] = {}

cpu = Pybind11Extension(
    "gpm_fast._backends.cpu._native",
    sorted(glob("csrc/cpu/*.cpp")),
    depends=sorted(glob("csrc/cpu/*.h")),
    cxx_std=17,
    extra_compile_args=["-O3", "-g0", "-fopenmp", *os.environ.get("GPM_FAST_CXXFLAGS", "").split()],
    extra_link_args=["-fopenmp"],
    optional=True,
)

with ParallelCompile():
    setup(ext_modules=[cpu], cmdclass={"build_ext": BuildOrExplain})
