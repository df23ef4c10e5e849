"""Sums a layer's Gram matrices with a bound on each example, and solves them under noise."""

from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpm_fast._backends.precision import full_precision
from gpm_fast._backends.select import Chooser
from gpm_fast._bases.accumulator import PANEL_ROWS, LayerRequest, Outcome, plain_modes
from gpm_fast._bases.denoising import NoisySolver
from gpm_fast._bases.privacy import with_noise
from gpm_fast._bases.samples import Piece, check_peak, rows_and_peaks
from gpm_fast._linalg import precise_device

# Each layer has a sensitivity of 1. The squares of these two shares leave 0.2% of it for rounding.
GRAM_NORM = 0.994
COUNT_NORM = 0.1
_TINY = 1e-300

Examples = tuple[Tensor, Tensor | None]
"""Samples of shape (examples, samples, members, d), and a mask for the first two axes."""


class PrivateSums:
    """The sum of the examples' Gram matrices for one input, each of norm `GRAM_NORM` or 0.

    The requests are those of the layers that read the input, or of a stack's members. A stack
    counts as one block-diagonal matrix, so that its many members add no noise to other layers.
    """

    def __init__(
        self,
        requests: Sequence[LayerRequest],
        device: torch.device,
        dtype: torch.dtype,
        *,
        is_stack: bool,
    ) -> None:
        self._requests, self._label, self._is_stack = requests, requests[0].label, is_stack
        self.dtype = dtype  # The result has this dtype, whatever samples come.
        self.sigma = self.examples = 0.0  # The session sets these two before `finish`.
        width, device = len(requests[0].basis), precise_device(device)
        with plain_modes(device):
            shape = (len(requests) if is_stack else 1, width, width)
            self._lower = torch.zeros(shape, dtype=torch.float64, device=device)
        self._backend = Chooser(requests[0].settings.backend, device).for_bases(width, width)
        self._waiting: dict[int, list[Tensor]] = {}  # By member, these are too few for a launch.
        self._peak = self._lower.new_zeros(())

    def add(self, parts: Mapping[int, Sequence[Examples]]) -> None:
        """Add all that some examples gave this input, by the first member that each part is for."""
        device = self._lower.device
        with plain_modes(device), full_precision(device):
            if len(self._lower) == 1 and _are_long(parts[0]):
                self._add_one_by_one(parts[0])
            else:
                self._add_together(self._weighted(parts))

    def _add_one_by_one(self, own: Sequence[Examples]) -> None:
        """Have the kernel make each example's Gram matrix, which then only needs scaling."""
        normalize, dtypes = self._requests[0].settings.normalize, self._backend.dtypes
        lower = torch.empty_like(self._lower[0])
        for at in range(len(own[0][0])):
            lower.zero_()
            for samples, mask in own:
                rows, peaks = self._checked(samples[at], None if mask is None else mask[at])
                Piece.scaled(rows, peaks, normalize, dtypes).add_to(self._backend, lower)
            # No entry exceeds the trace, so over that none overflows when it is squared.
            lower.tril_().div_(lower.trace().clamp_(min=_TINY))
            norm = (2 * lower.norm().square() - lower.diagonal().square().sum()).sqrt()
            self._lower[0].addcmul_(lower, (GRAM_NORM / norm).where(norm > 0, 0))

    def _add_together(self, blocks: Mapping[int, Tensor]) -> None:
        # The smaller of X Xᵀ and XᵀX has the same norm as the other.
        grams = [x.mT @ x if _is_tall(x) else x @ x.mT for x in blocks.values()]
        norms = torch.stack([gram.square().sum(dim=(1, 2, 3)) for gram in grams]).sum(0).sqrt()
        weights = (GRAM_NORM / norms).where(norms > 0, 0).view(-1, 1, 1, 1)
        for (first, x), gram in zip(blocks.items(), grams, strict=True):
            sums = self._lower[first : first + x.shape[1]]
            if _is_tall(x):
                sums += gram.mul_(weights).sum(dim=0)
            elif len(sums) > 1:
                rows = x.mul_(weights.sqrt()).transpose(0, 1).flatten(1, 2)
                sums += rows.mT @ rows
            else:
                waiting = self._waiting.setdefault(first, [])
                waiting.append(x.mul_(weights.sqrt()).flatten(0, 2))
                if sum(map(len, waiting)) >= PANEL_ROWS:
                    self._flush(first)

    def close(self, share: float) -> list[float]:
        """Keep this share of the sums, and return a few numbers that tell one data from another."""
        check_peak(self._label, self._peak, is_final=False)
        with plain_modes(self._lower.device):
            for member in list(self._waiting):
                self._flush(member)
            by_row = self._lower.mul_(share).sum(dim=(0, 2))
            return torch.stack([part.sum() for part in by_row.tensor_split(8)]).tolist()

    def count(self) -> int:
        """Return 1 as if there were samples, since nothing may depend on whether there are."""
        return 1

    def export(self, dtype: torch.dtype) -> list[Tensor]:
        return [self._lower]

    def absorb(self, exported: Sequence[Tensor]) -> None:
        self._lower += exported[0]

    def finish(self) -> list[Outcome]:
        """Add the noise, and return each request's outcome, or one that serves them all."""
        with plain_modes(self._lower.device):
            if self._is_stack:
                pairs = zip(self._requests, self._lower, strict=True)
                return [self._solved(r, with_noise(lower, self.sigma)) for r, lower in pairs]
            noisy = with_noise(self._lower[0], self.sigma)
            alike = len(set(map(_problem, self._requests))) == 1
            return [self._solved(r, noisy) for r in self._requests[: 1 if alike else None]]

    def _solved(self, request: LayerRequest, noisy: Tensor) -> Outcome:
        solver = NoisySolver(request, noisy, self.sigma, self.examples, len(self._lower))
        outcome = solver.finish()
        return outcome._replace(basis=outcome.basis.to(self.dtype))

    def _weighted(self, parts: Mapping[int, Sequence[Examples]]) -> dict[int, Tensor]:
        """Return fp32 copies of shape (examples, members, samples, d), with no entry above 1."""
        blocks, sizes = {}, {}
        for first, own in parts.items():
            scaled = [self._with_peaks_of_one(*examples) for examples in own]
            blocks[first], sizes[first] = (
                torch.cat(pieces, dim=2) if pieces[1:] else pieces[0]
                for pieces in zip(*scaled, strict=True)
            )
        if self._requests[0].settings.normalize:
            return {
                at: x.div_(x.norm(dim=3, keepdim=True).clamp_(min=1)) for at, x in blocks.items()
            }
        peaks = torch.cat([size.flatten(1) for size in sizes.values()], dim=1)
        largest = pad(peaks, (0, 1), value=_TINY).amax(dim=1).view(-1, 1, 1, 1)
        return {at: x.mul_((sizes[at] / largest).float()) for at, x in blocks.items()}

    def _with_peaks_of_one(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the samples over their peaks, so that no square overflows, and those peaks."""
        rows, peaks = self._checked(samples, mask)
        peaks, wide = peaks[:, None], torch.promote_types(rows.dtype, torch.float32)
        x = (rows / peaks.where(peaks > 0, 1).to(wide)).float()
        if mask is not None:
            x.masked_fill_(peaks == 0, 0)
        x, peaks = x.view(samples.shape), peaks.view(*samples.shape[:3], 1)
        return x.transpose(1, 2), peaks.transpose(1, 2)

    def _checked(self, samples: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        each = None if mask is None else mask[..., None].expand(samples.shape[:-1])
        rows, peaks = rows_and_peaks(self._label, samples, each)
        self._peak = torch.maximum(self._peak, peaks.max())
        return rows, peaks

    def _flush(self, member: int) -> None:
        waiting = self._waiting.pop(member)
        rows = torch.cat(waiting) if waiting[1:] else waiting[0]
        Piece.plain(rows.to(self._backend.gram_dtype)).add_to(self._backend, self._lower[member])


def _are_long(own: Sequence[Examples]) -> bool:
    """Return whether an example's products outweigh a launch, and a few passes over its matrix."""
    count, width = sum(samples.shape[1] for samples, _ in own), own[0][0].shape[3]
    return count**2 > 100 * width and count * width**2 > 5e6


def _is_tall(x: Tensor) -> bool:
    return x.shape[2] > x.shape[3]


def _problem(request: LayerRequest) -> Hashable:
    _, basis, settings, energies = request
    return id(basis) if basis.shape[1] else None, tuple(energies.tolist()), settings
