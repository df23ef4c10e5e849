"""What a result was measured on."""

import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

import gpm_fast


def provenance() -> dict[str, Any]:
    loaded = [name for name in ("gpm_fast", "torch", "transformers", "peft") if name in sys.modules]
    versions = {name: str(sys.modules[name].__version__) for name in loaded}
    return {
        "hardware": f"{_processor()}, {torch.backends.cpu.get_cpu_capability()}",
        "threads": torch.get_num_threads(),
        "versions": {"python": platform.python_version(), **versions},
        "commit": _commit(),
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text(encoding="utf-8"))
    return named[1] if named else platform.processor() or platform.machine()


def _commit() -> str | None:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        found = subprocess.run(
            command, cwd=Path(gpm_fast.__file__).parent, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return found.stdout.strip()
