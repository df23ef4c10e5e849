"""A batch of samples, checked. On a GPU nothing here waits, so faults in values are found later."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._projection.checks import check_dense, check_storage, extent
from gpm_fast._projection.subspace import precise_device

# Only fp64 goes past these. Fourth powers are summed, and must stay finite.
_SMALLEST, _LARGEST = 1e-70, 1e50
_BAD_MASK = "mask has values other than 0 and 1; true or 1 means keep"


class Batch(NamedTuple):
    rows: Tensor  # count × d, as a kernel can read them
    keep: Tensor  # true for the rows that count
    peaks: Tensor  # each row's largest magnitude in fp64, or 0 if it does not count
    faults: Tensor  # the largest peak; and 1 if the mask was not one

    def own_copy(self) -> "Batch":
        if is_free_to_read(self.rows.device):
            return Batch(
                self.rows[self.keep], self.keep[self.keep], self.peaks[self.keep], self.faults
            )
        return self._replace(rows=self.rows.clone(), keep=self.keep.clone())


def is_free_to_read(device: torch.device) -> bool:
    """Whether a value can be looked at without waiting for the device."""
    return device.type == "cpu"


def check_form(label: str, samples: Tensor, width: int, mask: Tensor | None) -> None:
    check_dense(label, samples, "samples")
    check_storage(label, samples, extent(samples), "samples")
    if samples.ndim == 0 or samples.shape[-1] != width:
        raise ValueError(
            f"{label}: samples have shape {tuple(samples.shape)}; "
            f"expected (..., {width}), with one sample in each row"
        )
    if mask is not None:
        check_mask(mask, label)
        if mask.shape != samples.shape[:-1]:
            raise ValueError(
                f"{label}: mask has shape {tuple(mask.shape)}; "
                f"expected {tuple(samples.shape[:-1])}, one entry for each sample"
            )


def check_mask(mask: object, label: str) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"{label}: mask is a {type(mask).__name__}; expected a torch.Tensor")
    if is_free_to_read(mask.device) and _is_not_a_mask(mask):
        raise ValueError(f"{label}: {_BAD_MASK}")


def as_batch(label: str, samples: Tensor, mask: Tensor | None) -> Batch:
    """For samples that have passed `check_form` and are not empty."""
    device = precise_device(samples.device)
    rows = samples.detach().to(device).resolve_neg().reshape(-1, samples.shape[-1])
    if rows.stride(1) != 1 or rows.data_ptr() % rows.element_size():
        rows = rows.new_empty(rows.shape).copy_(rows)
    if mask is None:
        mask = torch.ones(len(rows), dtype=torch.bool, device=device)
    mask = mask.to(device, non_blocking=device.type != "cpu").reshape(-1)
    keep = mask != 0
    peaks = torch.maximum(rows.amax(dim=1), -rows.amin(dim=1)).double().where(keep, 0)
    faults = torch.stack([peaks.max(), _is_not_a_mask(mask).double()])
    if is_free_to_read(device):
        check_faults(label, faults, is_final=False)
    return Batch(rows, keep, peaks, faults)


def joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    rows, keep, peaks = (torch.cat([batch[part] for batch in batches]) for part in range(3))
    return Batch(rows, keep, peaks, torch.stack([batch.faults for batch in batches]).amax(dim=0))


def check_faults(label: str, faults: Tensor, *, is_final: bool) -> None:
    peak, is_bad_mask = faults.tolist()
    if is_bad_mask:
        raise ValueError(f"{label}: {_BAD_MASK}")
    if not peak < torch.inf:
        raise ValueError(f"{label}: samples have a NaN or an inf")
    if peak > _LARGEST or (is_final and 0 < peak < _SMALLEST):
        limit = _LARGEST if peak > _LARGEST else _SMALLEST
        raise ValueError(
            f"{label}: the samples' largest entry is {peak:.1g}, past the limit of {limit:g}"
        )


def _is_not_a_mask(mask: Tensor) -> Tensor:
    return ((mask != 0) & (mask != 1)).any()
