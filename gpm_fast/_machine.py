"""What a measurement was made on."""

import platform
import re
from importlib import metadata
from pathlib import Path

import torch

import gpm_fast


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return device.type
    info = Path("/proc/cpuinfo")
    named = info.exists() and re.search(r"model name\s*: (.*)", info.read_text(encoding="utf-8"))
    name = named[1] if named else platform.processor() or platform.machine()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def versions() -> dict[str, str]:
    found = {"gpm_fast": gpm_fast.__version__, "python": platform.python_version()}
    found["torch"] = str(torch.__version__)
    return found | {dist.name: dist.version for dist in metadata.distributions(name="triton")}
