"""The backends by name, and which of them a device can run."""

from collections.abc import Callable

import torch

from gpm_fast._backends.cpu.launcher import CpuBackend
from gpm_fast._backends.cuda.launcher import CudaBackend
from gpm_fast._backends.interface import Backend, BackendUnavailableError
from gpm_fast._backends.pytorch import TorchBackend
from gpm_fast._backends.reference import ReferenceBackend
from gpm_fast._backends.triton.launcher import TritonBackend

_FACTORIES: dict[str, Callable[[torch.device], Backend]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
    "triton": TritonBackend,
    "torch": TorchBackend,
    "reference": lambda device: ReferenceBackend(),
}
BACKEND_NAMES = tuple(_FACTORIES)


def check_backend_name(name: str, source: str = "backend") -> None:
    if name not in BACKEND_NAMES:
        raise ValueError(f"{source} is {name!r}; expected one of {', '.join(BACKEND_NAMES)}")


def make_backend(name: str, device: torch.device) -> Backend:
    return _FACTORIES[name](device)


def find_backend(name: str, device: torch.device) -> Backend | str:
    """Return the backend, or the reason why `device` cannot run it."""
    try:
        return make_backend(name, device)
    except BackendUnavailableError as error:
        return str(error)


def available_backends(device: torch.device | str | int = "cpu") -> list[str]:
    """Return the names that `backend=` accepts on `device`. `gpm-fast info` explains the rest."""
    device = torch.device(device)
    if device.type != "cpu":
        present = torch.accelerator.current_accelerator(check_available=True)
        if present is None or present.type != device.type:
            return []
        if (device.index or 0) >= torch.accelerator.device_count():
            return []
    return [name for name in BACKEND_NAMES if isinstance(find_backend(name, device), Backend)]
