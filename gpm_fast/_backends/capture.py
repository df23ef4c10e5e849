"""While a CUDA graph is captured, work is only recorded, and nothing may wait for the device."""

import torch


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def refuse_during_capture(label: str, device: torch.device) -> None:
    if device.type == "cuda" and is_capturing():
        raise RuntimeError(
            f"{label}: the first call chooses kernels and packs the bases, which a CUDA graph "
            "cannot capture; make the same call once before the capture"
        )
