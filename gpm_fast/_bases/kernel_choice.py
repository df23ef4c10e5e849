"""Which backend sums the samples. On a GPU the default is checked and timed once in a process."""

import warnings
from collections.abc import Callable
from functools import cache, partial

import torch

from gpm_fast._backends.cuda.config import MAX_WIDTH
from gpm_fast._backends.interface import (
    KERNEL_DTYPES,
    Backend,
    BackendBrokenError,
    BackendUnavailableError,
)
from gpm_fast._backends.registry import make_backend
from gpm_fast._backends.torch_ops import TorchBackend
from gpm_fast._bases.pieces import Piece
from gpm_fast._bases.residual import Residual
from gpm_fast._bases.statistics import gaussian
from gpm_fast._projection.choice import Chooser, requested_backend
from gpm_fast._projection.trial import DisagreementError
from gpm_fast._timing import race
from gpm_fast._warnings import GPMWarning

_BOUND = 2e-6
_GPU_SHAPE, _CPU_SHAPE = (4099, 2056, 520), (70, 72, 24)  # rows, d, columns; tests use the second


def moment_backend(name: str | None, device: torch.device, width: int, in_fp64: bool) -> Backend:
    plain = Chooser(name, device).usual_backend()  # a named backend that cannot run raises here
    if in_fp64 and torch.float64 not in plain.dtypes:
        return TorchBackend(device)
    if in_fp64 or requested_backend(name) or device.type != "cuda":
        return plain
    names = ("cuda", "triton") if width <= MAX_WIDTH else ("triton",)
    return checked_backend(device, names, torch.are_deterministic_algorithms_enabled())


@cache
def checked_backend(device: torch.device, names: tuple[str, ...], by_rule: bool) -> Backend:
    fallback = TorchBackend(device)
    steps: dict[Backend, Callable[[], object]] = {}
    for name in (name for name in names if _is_sound(name, device)):
        backend = make_backend(name, device)
        if by_rule:
            return backend
        steps[backend] = _sketch_step(backend, device)
    seconds = race(steps | {fallback: _sketch_step(fallback, device)}, device, 3, budget=0.05)
    return min(seconds, key=seconds.__getitem__)


@cache
def _is_sound(name: str, device: torch.device) -> bool:
    try:
        _check(make_backend(name, device), device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # compilers and drivers raise errors of every kind
        if isinstance(error, BackendBrokenError) or not isinstance(error, BackendUnavailableError):
            cause = f"{type(error).__name__}: {error}"
            message = f"backend {name!r} is not used for bases on {device}: {cause}"
            warnings.warn(message, GPMWarning, stacklevel=2)
        return False
    return True


def _check(backend: Backend, device: torch.device) -> None:
    count, width, columns = _CPU_SHAPE if device.type == "cpu" else _GPU_SHAPE
    rows, probe = (
        gaussian(n, m, device, torch.float32) for n, m in [(count, width), (width, columns)]
    )
    basis = torch.linalg.qr(probe[:, :9].double()).Q
    factors = (torch.arange(count, device=device) % 5 != 0) / 4

    def results(backend: Backend, piece: Piece) -> list[torch.Tensor]:
        gram, sketch = (basis.new_zeros(width, n) for n in (width, columns))
        piece.add_to(backend, gram)
        energies = piece.add_to(backend, sketch, probe.to(backend.moment_dtype))
        outside = torch.cat([part for part, _ in Residual(backend, basis).of(piece)])
        return [gram.tril(), sketch, energies, outside]

    for dtype in KERNEL_DTYPES:
        piece = Piece(rows.to(dtype), factors.float(), dtype == torch.bfloat16, basis.new_ones(()))
        expected = results(TorchBackend(device), piece)
        for found, wanted in zip(results(backend, piece), expected, strict=True):
            if not (error := ((found - wanted).norm() / wanted.norm()).item()) <= _BOUND:
                raise DisagreementError(f"its error is {error:.2g}, past the bound of {_BOUND:g}")


def _sketch_step(backend: Backend, device: torch.device) -> Callable[[], object]:
    count, width, columns = _CPU_SHAPE if device.type == "cpu" else _GPU_SHAPE
    piece = Piece.plain(gaussian(count, width, device, torch.bfloat16))
    probe = gaussian(width, columns, device, backend.moment_dtype)
    return partial(piece.add_to, backend, torch.zeros_like(probe, dtype=torch.float64), probe)
