"""One basis growing from a stream of samples. It reports and never warns: its callers do."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._bases.methods import Plan, resolve_auto, streamed_directions
from gpm_fast._bases.rank_rule import captured_share, directions_needed, is_within_reach
from gpm_fast._bases.samples import as_batch, check_form
from gpm_fast._bases.settings import Settings, check_count
from gpm_fast._bases.stream import Stream
from gpm_fast._projection.subspace import check_orthonormal, orthonormalize, precise_device

_ORTHONORMAL_ENOUGH = 9e-6  # results promise 1e-5, after they are rounded to fp32


class Outcome(NamedTuple):
    basis: Tensor
    method: str
    added: int = 0
    captured: float = 0.0
    samples: int = 0
    effective_samples: float = 0.0  # as many of equal energy would spread the energy as evenly
    stopped_by: str | None = None  # what kept the basis short of the threshold, in words


class Growth:
    """`directions` overrides how many new ones a streaming method resolves."""

    def __init__(
        self,
        label: str,
        width: int,
        basis: Tensor | None,
        settings: Settings,
        directions: int | None = None,
    ) -> None:
        check_count(width, f"{label}: d", least=1)
        self.label = label
        self._settings = settings = settings.checked()
        self._width = width = int(width)
        self._max_rank = width if settings.max_rank is None else min(settings.max_rank, width)
        self._old = torch.empty(width, 0, device="cpu") if basis is None else self._admit(basis)
        self.free = self._max_rank - self._old.shape[1]
        if directions is None:
            directions = streamed_directions(width, self._old.shape[1], settings.max_rank)
        layer, method = (width, min(directions, self.free)), settings.method
        if method == "auto":
            [method] = resolve_auto([layer], settings.memory_budget)
        self._plan = Plan(method, *layer)
        self._device = None if basis is None else basis.device
        self._dtype = torch.float32
        self._stream: Stream | None = None

    def fork(self) -> "Growth":
        """A copy that takes other samples from here on."""
        other = copy.copy(self)
        with _own_modes(self._device):
            other._stream = self._stream and self._stream.fork()
        return other

    def add(self, samples: Tensor, mask: Tensor | None = None) -> None:
        check_form(self.label, samples, self._width, mask)
        if self._device not in (None, samples.device):
            raise ValueError(
                f"{self.label}: samples are on device {samples.device}, "
                f"but the basis or earlier samples are on {self._device}"
            )
        if samples.numel():
            with _own_modes(samples.device):
                batch, stream = as_batch(self.label, samples, mask), self._stream
                if stream is None:
                    old = self._old.to(batch.rows.device)
                    stream = Stream(self._plan, self._settings, old, samples.dtype)
                stream.add(self.label, batch)
                self._stream = stream
        self._device = samples.device
        self._dtype = torch.promote_types(self._dtype, samples.dtype)

    def add_all(self, samples: Tensor) -> None:
        """For the only batch there is, which a sketch may therefore read twice."""
        self.add(samples)
        with _own_modes(self._device):
            again = self._stream and self._stream.for_second_pass()
        if again:
            self._stream = again
            self.add(samples)

    def tally(self) -> tuple[int, torch.dtype]:
        """The samples so far, and the dtype that they ask of the basis."""
        return self._stream.count(self.label) if self._stream else 0, self._dtype

    def export(self, dtype: torch.dtype) -> list[Tensor]:
        """Statistics for another rank's `absorb`. `dtype` is the widest of all ranks' tallies."""
        self._dtype = dtype
        with _own_modes(self._device):
            old = self._old.to(precise_device(self._old.device))
            self._stream = self._stream or Stream(self._plan, self._settings, old, dtype)
            return self._stream.export(self.label)

    def absorb(self, exported: list[Tensor]) -> None:
        """After this one's own `export`."""
        assert self._stream
        with _own_modes(self._device):
            self._stream.absorb(self.label, exported)

    def finish(self) -> Outcome:
        old, method = self._old.to(self._dtype, copy=True).to(self._device), self._plan.method
        if self._stream is None or not (samples := self._stream.count(self.label)):
            return Outcome(old, method)
        with _own_modes(self._device):
            precise, threshold = orthonormalize(old), self._settings.threshold
            spectrum, effective = self._stream.spectrum(self.label, precise)
            needed = min(directions_needed(spectrum, threshold), self._width - old.shape[1])
            count = min(needed, self.free if method == "exact" else self._plan.directions)
            # Weak directions come out slightly askew to the old ones and to each other.
            new = spectrum.directions(count).contiguous()
            new.addmm_(precise, precise.T @ new, alpha=-1)
            new = torch.linalg.qr(new).Q.to(old.dtype).to(old.device)
            basis, captured = torch.cat([old, new], dim=1), captured_share(spectrum, count)
        stopped_by = None
        if count < needed or not is_within_reach(spectrum, threshold):
            stopped_by = "max_rank" if count == self.free else "the streaming method's width"
        return Outcome(basis, method, count, captured, samples, effective, stopped_by)

    def _admit(self, basis: Tensor) -> Tensor:
        error = check_orthonormal(self.label, basis)
        width, rank = basis.shape
        if width != self._width:
            raise ValueError(
                f"{self.label}: basis has {width} rows, but samples have d = {self._width}"
            )
        if rank > self._max_rank:
            raise ValueError(
                f"{self.label}: max_rank is {self._max_rank}, but the basis already has {rank} "
                "columns, and old columns are never dropped"
            )
        if error <= _ORTHONORMAL_ENOUGH:
            return basis.detach().clone()
        return orthonormalize(basis)


@contextmanager
def _own_modes(device: torch.device | None) -> Iterator[None]:
    """A later batch may come outside inference mode, and autocast would lower the precision."""
    kind = precise_device(device or torch.device("cpu")).type
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=False):
        yield
