"""Which backend sums the samples. On a GPU the autotuner chooses the default."""

from collections.abc import Sequence
from functools import partial

import torch

from gpm_fast._backends.autotune import Candidate, autotuner
from gpm_fast._backends.cuda.config import MAX_WIDTH
from gpm_fast._backends.interface import KERNEL_DTYPES, Backend
from gpm_fast._backends.reference import ReferenceBackend
from gpm_fast._backends.registry import make_backend
from gpm_fast._backends.select import Chooser, requested_backend
from gpm_fast._backends.self_check import require_within
from gpm_fast._bases.methods import gaussian
from gpm_fast._bases.samples import Piece
from gpm_fast._timing import Step

_BOUND = 2e-6
_GPU_SHAPE, _CPU_SHAPE = (4099, 2056, 520), (70, 72, 24)  # rows, d, columns; tests use the second
_NARROW = 256  # a sketch of up to this many columns leaves most of a GPU idle in our kernels


def gram_backend(
    name: str | None, device: torch.device, width: int, columns: int, in_fp64: bool
) -> Backend:
    """Return the backend that adds samples to a Gram matrix or a sketch, of width × columns."""
    plain = Chooser(name, device).usual_backend()  # a named backend that cannot run raises here
    if in_fp64:
        return ReferenceBackend()
    if requested_backend(name) or device.type != "cuda":
        return plain
    names = ("cuda", "triton") if width <= MAX_WIDTH else ("triton",)
    return fastest_backend(device, names, is_narrow=columns <= _NARROW)


def fastest_backend(
    device: torch.device, names: Sequence[str], *, is_narrow: bool = False
) -> Backend:
    """Return the fastest sound backend among `names` and `torch`."""
    tuner = autotuner(device, "bases")
    backends = tuner.load([*names, "torch"])
    check = partial(_checked_step, device=device, is_narrow=is_narrow)
    candidates = {b.name: Candidate(b.name, partial(check, b)) for b in backends}
    key = " ".join([*names, *["narrow"] * is_narrow])
    return make_backend(tuner.fastest(key, candidates)[0], device)


def _checked_step(backend: Backend, device: torch.device, is_narrow: bool) -> Step:
    """Compare the backend's sums with PyTorch's in fp64, and return a sketch's update to time."""
    count, width, columns = _CPU_SHAPE if device.type == "cpu" else _GPU_SHAPE
    rows, probe = (
        gaussian(n, m, device, torch.float32) for n, m in [(count, width), (width, columns)]
    )
    basis = torch.linalg.qr(probe[:, :9].double()).Q
    factors = (torch.arange(count, device=device) % 5 != 0) / 4

    def results(backend: Backend, piece: Piece) -> list[torch.Tensor]:
        gram, sketch = (basis.new_zeros(width, n) for n in (width, columns))
        piece.add_to(backend, gram)
        energies = piece.add_to(backend, sketch, probe.to(backend.gram_dtype))
        inside = piece.energies_along(backend, basis.to(backend.gram_dtype).contiguous())
        return [gram.tril(), sketch, energies, inside]

    for dtype in () if backend.name == "torch" else KERNEL_DTYPES:
        piece = Piece(rows.to(dtype), factors.float(), dtype == torch.bfloat16, basis.new_ones(()))
        expected = results(ReferenceBackend(), piece)
        for found, wanted in zip(results(backend, piece), expected, strict=True):
            require_within(((found - wanted).norm() / wanted.norm()).item(), _BOUND)
    if is_narrow:  # a usual batch at a low rank, which is 17 blocks where the whole is 165
        rows, probe = rows[: count // 2], probe[:, : columns // 5].contiguous()
    sums, probe = torch.zeros_like(probe, dtype=torch.float64), probe.to(backend.gram_dtype)
    return partial(Piece.plain(rows.bfloat16()).add_to, backend, sums, probe)
