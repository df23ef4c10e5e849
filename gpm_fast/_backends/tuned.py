"""The settings that a sweep measured on each GPU architecture. `make gpu-check` writes the file."""

import json
from functools import cache
from importlib import resources

import torch


def gpu_arch(device: torch.device) -> int:
    """90 for sm_90, and 0 for all that is not an NVIDIA GPU."""
    if device.type != "cuda" or torch.version.hip:
        return 0
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def tuned_setting(backend: str, arch: int, key: str) -> list[int] | None:
    return _settings().get(f"{backend} sm_{arch}", {}).get(key)


@cache
def _settings() -> dict[str, dict[str, list[int]]]:
    text = (resources.files("gpm_fast._backends") / "tuned.json").read_text(encoding="utf-8")
    settings: dict[str, dict[str, list[int]]] = json.loads(text)
    return settings
