"""Refuses an allocation that the device cannot hold, before the system kills the process for it."""

import os
import re
from pathlib import Path

import torch

_WORTH_ASKING = 64 << 20


def ensure_room(label: str, what: str, nbytes: int, device: torch.device, way_out: str) -> None:
    if nbytes >= _WORTH_ASKING and nbytes > (free := free_bytes(device)):
        raise MemoryError(
            f"{label}: {what} needs {nbytes / 1e9:,.2f} GB, and {device} has "
            f"{free / 1e9:,.2f} GB free; {way_out}"
        )


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type != "cpu" or not hasattr(os, "sysconf"):
        return torch.inf
    available = re.search(r"MemAvailable: +(\d+)", _text("/proc/meminfo"))
    free = (
        1024 * int(available[1])
        if available
        else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    )
    limit = _text("/sys/fs/cgroup/memory.max").strip()  # a container's
    used = re.search(r"^anon (\d+)", _text("/sys/fs/cgroup/memory.stat"), re.MULTILINE)
    return min(free, int(limit) - int(used[1])) if limit.isdecimal() and used else free


def _text(path: str) -> str:
    return Path(path).read_text(encoding="ascii") if os.path.exists(path) else ""
