"""torch's global modes: the precision of fp32 products, and the capture of a CUDA graph."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch


def matmul_precision() -> str:
    """Return "highest", "high" or "medium". torch's getter raises once its newer flags are set."""
    if torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
        return "medium"
    return "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"


def product_eps(dtype: torch.dtype, precision: str) -> float:
    """Return the machine epsilon of a GPU's operands. TF32 has as many bits as fp16."""
    in_tf32 = dtype == torch.float32 and precision != "highest"
    return torch.finfo(torch.float16 if in_tf32 else dtype).eps


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


@contextmanager
def fp32_precision(flags: Any, precision: str) -> Iterator[None]:
    """Set one library's flag for the block, and then leave it as it was."""
    before, flags.fp32_precision = flags.fp32_precision, precision
    try:
        yield
    finally:
        # An inherited value must be inherited again, so that torch's global switch still rules it.
        flags.fp32_precision = "none"
        if flags.fp32_precision != before:
            flags.fp32_precision = before


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keep fp32 products in fp32, whatever the switch and autocast say."""
    library: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    is_lowered = library.matmul.fp32_precision in ("bf16", "tf32")
    in_fp32 = fp32_precision(library.matmul, "ieee") if is_lowered else nullcontext()
    with without_autocast(device), in_fp32:
        yield


def is_capturing() -> bool:
    """Return whether work is only being recorded, so that nothing may wait for the device."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_during_capture(label: str, device: torch.device) -> None:
    if device.type == "cuda" and is_capturing():
        raise RuntimeError(
            f"{label}: the first call chooses kernels and packs the bases, which a CUDA graph "
            "cannot capture; make the same call once before the capture"
        )
