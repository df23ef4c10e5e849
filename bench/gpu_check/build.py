"""Installs the package offline. Kernels that do not build fail this part, but not the install."""

import subprocess
import sys
from pathlib import Path

from gpu_check.parts import ROOT

if __name__ == "__main__":
    site, *kernels = sys.argv[1:]
    options = ["--verbose", "--no-build-isolation", "--no-deps", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, ROOT], check=True)
    folders = [Path(site, "gpm_fast/_backends", name) for name in kernels]
    if missing := [folder.name for folder in folders if not any(folder.glob("_native*"))]:
        sys.exit(f"not built: {', '.join(missing)}")
