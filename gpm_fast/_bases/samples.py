"""A batch of samples, checked, as the rows that count."""

import torch
from torch import Tensor

from gpm_fast._projection.checks import check_dense

_LARGEST = 1e50  # only fp64 goes past this; fourth powers are summed, and must stay finite


def kept_rows(label: str, samples: Tensor, width: int, mask: Tensor | None) -> Tensor:
    check_dense(label, samples, "samples")
    if samples.ndim == 0 or samples.shape[-1] != width:
        raise ValueError(
            f"{label}: samples have shape {tuple(samples.shape)}; "
            f"expected (..., {width}), with one sample in each row"
        )
    samples = samples.detach()
    if mask is not None:
        keep = as_keep_mask(label, mask)
        if keep.shape != samples.shape[:-1]:
            raise ValueError(
                f"{label}: mask has shape {tuple(keep.shape)}; "
                f"expected {tuple(samples.shape[:-1])}, one entry for each sample"
            )
        samples = samples[keep.to(samples.device)]
    rows = samples.reshape(-1, width)
    if len(rows):
        lowest, highest = rows.aminmax()
        peak = torch.maximum(-lowest, highest).item()
        if not peak <= _LARGEST:
            found = f"an entry of {peak:.1g}, past the limit of {_LARGEST:g}"
            raise ValueError(
                f"{label}: samples have {found if peak < torch.inf else 'a NaN or an inf'}"
            )
    return rows


def as_keep_mask(label: str, mask: object) -> Tensor:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{label}: mask is a {type(mask).__name__}; expected a torch.Tensor")
    if mask.dtype != torch.bool and not ((mask == 0) | (mask == 1)).all():
        raise ValueError(f"{label}: mask has values other than 0 and 1; true or 1 means keep")
    return mask.bool()


def unit_rows(rows: Tensor) -> Tensor:
    """Each row at length 1. A row of zeros has no direction, and stays."""
    lengths = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return rows / torch.where(lengths > 0, lengths, 1)
