"""Scratch data for one class of layers, on which a kernel is checked and timed."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import Backend, Job, Mode, Problem

_ERROR_BOUNDS = {torch.float32: 5e-6, torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3}
_TF32_BOUND = 3e-3
_SCRATCH_BYTES = 192 << 20  # more than three times an H100's L2
_MOST_COPIES = 16  # enough to show what one launch for many layers saves
_CHECKED_VECTORS = 97


class DisagreementError(ArithmeticError):
    """A kernel ran, and its result is wrong."""


def allows_tf32(device: torch.device) -> bool:
    return device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"


class Trial:
    """`columns` are what the kernels pack; `layers` is how many a call may bring."""

    def __init__(
        self, problem: Problem, columns: Tensor, layers: int, scratch_bytes: int = _SCRATCH_BYTES
    ) -> None:
        (count, width, _, transposed), dtype = problem.layout, problem.dtype
        fitting = max(64, scratch_bytes // (width * dtype.itemsize) // 64 * 64)
        count = min(count, fitting) if count >= 64 else count + 64  # one vector may round badly
        layout = problem.layout._replace(count=count, stride=count if transposed else width)
        copies = max(1, min(layers, _MOST_COPIES, fitting // count))
        offset = 0 if problem.aligned else 1
        self._buffers = [
            columns.new_empty(offset + count * width, dtype=dtype)[offset:] for _ in range(copies)
        ]
        aligned = layout.is_aligned(self._buffers[0].data_ptr(), dtype)
        self._problem = problem._replace(layout=layout, aligned=aligned)
        self._columns = columns
        self._generator = torch.Generator(columns.device)
        picked = min(count, _CHECKED_VECTORS)
        self._picked = (
            torch.arange(picked, device=columns.device) * (count - 1) // (picked - 1 or 1)
        )

    def checked_step(self, backend: Backend) -> Callable[[], None]:
        """The backend's step on the scratch data, once it has agreed with the reference."""
        problem, basis = self._problem, self._columns.double()
        self._generator.manual_seed(0)
        packed = backend.pack(self._columns, problem)
        jobs = [Job(problem, packed, None)] * len(self._buffers)
        start = first = self._randomize()
        if problem.mode is Mode.RESTORE:
            shape = (problem.layout.count, problem.rank)
            jobs = [j._replace(anchors=packed.new_empty(shape, dtype=torch.float32)) for j in jobs]
            anchoring = problem._replace(mode=Mode.ANCHOR)
            backend.prepare([job._replace(problem=anchoring) for job in jobs])(self._buffers)
            anchors, start = reference.anchor(start, basis), self._randomize()
            expected = reference.restore(start, basis, anchors)
        else:
            expected = reference.project(start, basis)
            expected = start - expected if problem.mode is Mode.KEEP else expected
        step = partial(backend.prepare(jobs), self._buffers)
        step()
        errors = (self._picked_vectors() - expected).flatten(1).norm(dim=1)
        # A restored weight is as large as its anchors, whatever it was before.
        sizes = torch.maximum(first.flatten(1).norm(dim=1), start.flatten(1).norm(dim=1))
        error = (errors / sizes).max().item()
        in_tf32 = problem.dtype == torch.float32 and allows_tf32(basis.device)
        bound = _TF32_BOUND if in_tf32 and backend.name == "torch" else _ERROR_BOUNDS[problem.dtype]
        if not error <= bound:
            raise DisagreementError(f"its error is {error:.2g}, past the bound of {bound:g}")
        return lambda keeps_the_jobs_alive=jobs: step()  # type: ignore[misc]

    def _randomize(self) -> Tensor:
        """Half the energy of the vectors that are checked lies in the span, so idling fails."""
        width, rank = self._columns.shape
        for buffer in self._buffers:
            matrix = self._problem.layout.view(buffer.normal_(generator=self._generator))
            inside = self._columns.new_empty(len(self._picked), rank)
            inside.normal_(std=(width / rank) ** 0.5, generator=self._generator)
            matrix[self._picked] += (inside @ self._columns.T).to(matrix.dtype)
        return self._picked_vectors()

    def _picked_vectors(self) -> Tensor:
        view = self._problem.layout.view
        return torch.stack([view(buffer)[self._picked] for buffer in self._buffers]).double()
