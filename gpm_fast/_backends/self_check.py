"""Scratch tensors on which a backend's launch is checked against the reference, and timed.

The launch has the vectors of all the real layers, so it gets the same grid and the same binary as
the step. Its memory stays bounded, because the matrices take turns in one buffer.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from gpm_fast import reference
from gpm_fast._backends.interface import Backend, Job, Launch, Layout, Mode, Problem
from gpm_fast._backends.pytorch import allows_tf32
from gpm_fast._timing import Step

# These bound a kernel's relative error: by dtype, in fp32 at a lower precision, and for bases.
ERROR_BOUNDS = {torch.float32: 5e-6, torch.bfloat16: 1.2e-2, torch.float16: 1.5e-3}
_LOWERED_BOUNDS = {"high": 3e-3, "medium": 1.2e-2}
GRAM_BOUND = 2e-6
_SCRATCH_BYTES = 320 << 20  # half of it is still more than three times an H100's L2
_BYTES_IN_FLIGHT = 1024  # on one processor, for each entry along d: 512 vectors in 16 bits
_TILE_MULTIPLE = 256  # every kernel's tile of vectors divides this
_ALIGNMENT = 128  # elements; matrices start on these boundaries, as PyTorch's allocations do
_CHECKED_VECTORS = 97


def error_bound(dtype: torch.dtype, precision: str) -> float:
    bound = ERROR_BOUNDS[dtype]
    return _LOWERED_BOUNDS.get(precision, bound) if dtype == torch.float32 else bound


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], bound: float) -> None:
    for ours, exact in zip(found, expected, strict=True):
        require_within(((ours - exact).norm() / exact.norm()).item(), bound)


def require_within(error: float, bound: float) -> None:
    """Raise if a kernel's relative error is past the bound, or is NaN."""
    if not error <= bound:
        raise ArithmeticError(f"its error is {error:.2g}, past the bound of {bound:g}")


def stand_ins(problem: Problem, rank: int, most_bytes: int) -> Iterator[Problem]:
    """Yield the problem without gaps between its rows, cut at whole tiles if it is too large."""
    (count, width, _, transposed), dtype, aligned, _, mode = problem
    mode = Mode.RESTORE if mode is Mode.ANCHOR else mode  # a restore's check takes anchors too
    vector_bytes = width * dtype.itemsize + 4 * rank * (mode is Mode.RESTORE)
    step = max(1, most_bytes // (vector_bytes * _TILE_MULTIPLE)) * _TILE_MULTIPLE
    for own in (min(step, count - first) for first in range(0, count, step)):
        layout = Layout(own, width, own if transposed else width, transposed)
        yield Problem(layout, dtype, aligned, rank, mode)


def scratch_size(problems: Sequence[Problem], device: torch.device, operands: int) -> int:
    """Return the bytes for each operand of a trial.

    Programs that run together must not share vectors, or L2 would flatter a kernel that reads them
    twice. All operands take at most 1/16 of a GPU, and half of what is free, unless that is little.
    """
    if device.type != "cuda":
        return _SCRATCH_BYTES
    processors = torch.cuda.get_device_properties(device).multi_processor_count
    in_flight = processors * _BYTES_IN_FLIGHT * max(p.layout.width for p in problems)
    free, total = torch.cuda.mem_get_info(device)
    free += torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(max(_SCRATCH_BYTES, min(in_flight, min(total // 16, free // 2) // operands)))


class Scratch:
    """Random data for `problems`, which share a dtype, and are all restores or all projections.

    `bases` has an fp32 basis for each width. All layers of that width take it, whatever their rank.
    """

    def __init__(
        self,
        problems: Sequence[Problem],
        bases: Mapping[int, Tensor],
        scratch_bytes: int = _SCRATCH_BYTES,
    ) -> None:
        most_bytes = scratch_bytes // 2 - 4 * _ALIGNMENT
        self.problems = [
            part
            for problem in problems
            for part in stand_ins(problem, bases[problem.layout.width].shape[1], most_bytes)
        ]
        self.bases = bases
        self._sizes = [p.layout.count * p.layout.width for p in self.problems]
        self._rooms = [(size // _ALIGNMENT + 1) * _ALIGNMENT for size in self._sizes]
        dtype, device = problems[0].dtype, next(iter(bases.values())).device
        length = min(sum(self._rooms), max(scratch_bytes // dtype.itemsize, 2 * max(self._rooms)))
        self.buffer = torch.empty(length, dtype=dtype, device=device)
        self.generator = torch.Generator(device).manual_seed(0)
        most = max(p.layout.count * p.rank * (p.mode is Mode.RESTORE) for p in self.problems)
        self._anchors = self.buffer.new_zeros(most, dtype=torch.float32)

    def checked_step(self, backend: Backend) -> Step:
        """Return the backend's launch on the scratch data, or raise if its result is wrong."""
        self.buffer.normal_(generator=self.generator)
        in_tf32 = backend.name == "torch" and allows_tf32(self.buffer.device)
        bound, jobs = (
            error_bound(self.buffer.dtype, "high" if in_tf32 else "highest"),
            self.jobs(backend),
        )
        for watched in self.passes():
            require_within(self._error(backend, jobs, watched), bound)
        return partial(prepared(backend, jobs), self.tensors())

    def jobs(self, backend: Backend, mode: Mode | None = None) -> list[Job]:
        """Return the backend's job for each problem, in `mode` if given. Restores share anchors."""
        problems = [p if mode is None else p._replace(mode=mode) for p in self.problems]
        examples = {(p.layout.width, backend.pack_key(p)): p for p in problems}
        packed = {key: backend.pack(self.bases[key[0]], p) for key, p in examples.items()}
        return [
            Job(p, packed[p.layout.width, backend.pack_key(p)], self._shared_anchors(p))
            for p in problems
        ]

    def passes(self) -> list[list[int]]:
        """Return the positions to check in each launch: the first, and the last of each problem."""
        last = {problem: at for at, problem in enumerate(self.problems)}
        all_fit = sum(self._rooms) == len(self.buffer)
        room = len(self.buffer) - (0 if all_fit else max(self._rooms))
        passes: list[list[int]] = [[]]
        for at in sorted({0, *last.values()}):
            if sum(self._rooms[other] for other in (*passes[-1], at)) > room:
                passes.append([])
            passes[-1].append(at)
        return passes

    def tensors(self, watched: Sequence[int] = (), buffer: Tensor | None = None) -> list[Tensor]:
        """Return a tensor for each problem. Those in `watched` overlap no other."""
        starts, start = {}, 0
        reserved = sum(self._rooms[at] for at in watched)
        # Launches take the widest matrices first, and those that run together must not overlap.
        order = sorted(range(len(self.problems)), key=lambda at: -self.problems[at].layout.width)
        for at in dict.fromkeys([*watched, *order]):
            start = start if start + self._rooms[at] <= len(self.buffer) else reserved
            starts[at] = start + (not self.problems[at].aligned)
            start += self._rooms[at]
        buffer = self.buffer if buffer is None else buffer
        return [buffer.narrow(0, starts[at], size) for at, size in enumerate(self._sizes)]

    def _shared_anchors(self, problem: Problem) -> Tensor | None:
        if problem.mode is not Mode.RESTORE:
            return None
        return self._anchors[: problem.layout.count * problem.rank].view(-1, problem.rank)

    def _error(self, backend: Backend, jobs: Sequence[Job], watched: Sequence[int]) -> float:
        """Run the whole launch once, and return the largest error among the watched matrices."""
        tensors = self.tensors(watched)
        matrices = {at: self.problems[at].layout.view(tensors[at]) for at in watched}
        first = start = {at: self.randomize(matrix) for at, matrix in matrices.items()}
        if self._anchors.numel():
            jobs = anchored(backend, jobs, tensors, watched)
            start = {at: self.randomize(matrix, first[at]) for at, matrix in matrices.items()}
        backend.prepare(jobs)(tensors)
        errors = []
        for at, matrix in matrices.items():
            basis, mode = self.bases[matrix.shape[1]].double(), self.problems[at].mode
            if mode is Mode.RESTORE:
                expected = reference.restore(start[at], basis, reference.anchor(first[at], basis))
            else:
                expected = reference.project(start[at], basis)
                expected = start[at] - expected if mode is Mode.KEEP else expected
            errors.append((matrix[checked_vectors(matrix)] - expected).norm() / start[at].norm())
        return torch.stack(errors).max().item()

    def randomize(self, matrix: Tensor, old: Tensor | None = None) -> Tensor:
        """Give the checked vectors random values, or move them a little from `old`; return them.

        Half of their energy lies in the span, so a kernel that does nothing fails.
        """
        picked, basis = checked_vectors(matrix), self.bases[matrix.shape[1]]
        width, rank = basis.shape
        noise = basis.new_empty(len(picked), width + rank).normal_(generator=self.generator)
        values = noise[:, :width].addmm(noise[:, width:], basis.T, alpha=(width / rank) ** 0.5)
        if old is not None:
            values = old + values * (old.norm() / values.norm() / 4)
        matrix[picked] = values.to(matrix.dtype)
        return matrix[picked].double()


def prepared(backend: Backend, jobs: Sequence[Job]) -> Launch:
    """Return the jobs' launch, which keeps them alive."""
    launch = backend.prepare(jobs)
    return lambda tensors, keeps_the_jobs_alive=jobs: launch(tensors)  # type: ignore[misc]


def anchored(
    backend: Backend, jobs: Sequence[Job], tensors: Sequence[Tensor], watched: Sequence[int]
) -> list[Job]:
    """Take the anchors of `tensors`, and return jobs in which the watched have their own."""
    jobs = list(jobs)
    for at in watched:
        if (shared := jobs[at].anchors) is not None:
            jobs[at] = jobs[at]._replace(anchors=torch.empty_like(shared))
    anchoring = [job._replace(problem=job.problem._replace(mode=Mode.ANCHOR)) for job in jobs]
    backend.prepare(anchoring)(tensors)
    return jobs


def checked_vectors(matrix: Tensor) -> Tensor:
    """Return the indices of the vectors to check, evenly spaced from the first to the last."""
    number = min(len(matrix), _CHECKED_VECTORS)
    return torch.arange(number, device=matrix.device) * (len(matrix) - 1) // (number - 1 or 1)
