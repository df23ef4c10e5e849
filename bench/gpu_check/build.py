"""Installs the package offline. Kernels that do not build fail this part, but not the install."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from gpu_check.workspace import ROOT

# The C++ and the CUDA module build side by side, and leave nothing in the tree.
_SETTINGS = """
[build]
build_base = {scratch}/build
[build_ext]
parallel = 2
[egg_info]
egg_base = {scratch}
"""


def build(target: Path, scratch: Path, kernels: list[str]) -> None:
    shutil.rmtree(target, ignore_errors=True)  # an older build must not stand in
    settings = scratch / "setup.cfg"
    settings.write_text(_SETTINGS.format(scratch=str(scratch).replace("%", "%%")), encoding="utf-8")
    # The binary is the one that users get, but each file's architectures assemble in parallel.
    threads = f"{os.environ.get('NVCC_APPEND_FLAGS', '')} --threads 4"
    environment = os.environ | {"DIST_EXTRA_CONFIG": str(settings), "NVCC_APPEND_FLAGS": threads}
    environment.pop("GPM_FAST_REQUIRE_NATIVE", None)  # one module's failure must not lose the other
    options = ["--verbose", "--no-build-isolation", "--no-deps", "--no-index", "--no-compile"]
    command = [sys.executable, "-m", "pip", "install", *options, "--target", str(target), str(ROOT)]
    subprocess.run(command, env=environment, check=True)
    folders = [target / "gpm_fast/_backends" / name for name in kernels]
    if missing := [folder.name for folder in folders if not any(folder.glob("_native*"))]:
        sys.exit(f"not built: {', '.join(missing)}")


if __name__ == "__main__":
    build(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
