"""One basis and axis, and the route that its tensors take to a kernel."""

from collections import Counter, defaultdict
from collections.abc import ItemsView, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.interface import Layout, Mode, Problem, packed_rows
from gpm_fast._backends.rule import Rule, Update, UpdateKind
from gpm_fast._backends.select import Choice, Chooser
from gpm_fast._backends.trials import Request
from gpm_fast._distributed.dtensor import Split, are_alike
from gpm_fast._projection import checks
from gpm_fast._projection.overlap import check_no_self_overlap
from gpm_fast._projection.packed_basis import PackedBasis

_PIECE_ELEMENTS = 1 << 18


class Route(NamedTuple):
    problem: Problem
    choice: Choice
    through_copies: bool  # No kernel can walk the tensor where it lies.


class Layer:
    def __init__(
        self, label: str, basis: PackedBasis, dim: int, chooser: Chooser, seed: int = 0
    ) -> None:
        checks.check_dim(label, dim)
        self.label = label
        self.basis = basis
        self.dim = dim
        self.chooser = chooser
        self.seed = seed  # This is for stochastic rounding.
        self.last_route: Route | None = None
        self._part: tuple[Split, Layer] | None = None

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_part": None}  # Process groups cannot be copied.

    @property
    def projecting_mode(self) -> Mode:
        return Mode.KEEP if self.basis.prefers_complement else Mode.REMOVE

    def part(self, split: Split | None) -> "Layer":
        """Return the layer for this process's entries of the vectors."""
        if split is None:
            return self
        if split.width != self.basis.width:
            raise ValueError(
                f"{self.label}: tensor has {split.width} entries along dim {self.dim} but its "
                f"basis has {self.basis.width} rows; is dim right?"
            )
        if len(split.indices) == split.width and not self.basis.prefers_complement:
            return self
        if self._part is None or not are_alike(self._part[0], split):
            rows = self.basis.rows(split.indices)
            self._part = (split, Layer(self.label, rows, self.dim, self.chooser, self.seed))
        return self._part[1]

    def check(self, tensor: Tensor) -> int:
        """Check a tensor, and return the bytes that it spans: 0 for an empty one."""
        checks.check_dense(self.label, tensor)
        checks.check_fit(self.label, tensor, self.dim, self.basis.width, self.basis.device)
        check_no_self_overlap(self.label, tensor)
        self.chooser.check_dtype(self.label, tensor.dtype)
        nbytes = checks.extent(tensor)
        checks.check_storage(self.label, tensor, nbytes)
        return nbytes

    def problem(self, tensor: Tensor, mode: Mode) -> tuple[Problem, bool]:
        """Return a checked tensor's problem, and whether it must go through copies."""
        width, dtype, address = self.basis.width, tensor.dtype, tensor.data_ptr()
        layout, through_copies = matrix_layout(tensor, self.dim), False
        if layout is None or tensor.is_neg() or address % dtype.itemsize:
            layout, address, through_copies = packed_rows(tensor.numel() // width, width), 0, True
        aligned = layout.is_aligned(address, dtype)
        return Problem(layout, dtype, aligned, self._rank(mode), mode), through_copies

    def shared_problem(self, rule: Rule, update: Update, at: int) -> Problem | str:
        """Return the one problem of a weight, its gradient and its state, or why there is none."""
        state = {name: own[at] for name, own in zip(rule.state, update.state, strict=False)}
        per_row = [state.pop(name) for name in rule.row_state if name in state]
        weight, *_ = matrices = [update.weights[at], update.gradients[at], *state.values()]
        if self.basis.rank == self.basis.width:
            return "the weight cannot move"
        if any(type(m) not in checks.PLAIN_TYPES or m.is_sparse for m in (*matrices, *per_row)):
            return "its gradient or state is no plain dense tensor"
        rows = (weight.numel() // self.basis.width, torch.float32, weight.device, True)
        if len({(m.shape, m.dtype, m.device) for m in matrices}) > 1 or any(
            (t.numel(), t.dtype, t.device, t.is_contiguous()) != rows for t in per_row
        ):
            return "its gradient or state differs from it in dtype, shape or device"
        for matrix in matrices:
            self.check(matrix)
        problems, need_copies = zip(*(self.problem(m, Mode.RESTORE) for m in matrices), strict=True)
        if any(need_copies) or len({problem.layout for problem in problems}) > 1:
            return "its gradient and state do not lie in memory as one kind of matrix"
        problem: Problem = problems[0]._replace(aligned=all(p.aligned for p in problems))
        return problem

    def zero_coefficients(self, tensor: Tensor) -> Tensor:
        count = tensor.movedim(self.dim, -1).shape[:-1].numel()
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return tensor.new_zeros(count, self.basis.rank, dtype=dtype)

    def route(self, tensor: Tensor, mode: Mode, choice: Choice) -> Route:
        problem, through_copies = self.problem(tensor, mode)
        return Route(problem, choice, through_copies)

    @property
    def heading(self) -> str:
        return f"{self.label}: d={self.basis.width} k={self.basis.rank} dim={self.dim}"

    def describe(self) -> str:
        head, width, rank = self.heading, self.basis.width, self.basis.rank
        if rank == 0:
            return f"{head}: no kernel, nothing is protected"
        if rank == width:
            return f"{head}: no kernel, every direction is protected"
        served = self._part[1] if self._part else self
        if self._part:
            head += f", {served.basis.width} of the basis's rows in this process"
        if route := served.last_route:
            kernel, reason = route.choice.backend.describe(route.problem), route.choice.reason
        else:
            mode = served.projecting_mode
            square = packed_rows(width, width)
            assumed = Problem(square, torch.float32, True, self._rank(mode), mode)
            kernel, reason = self.chooser.forecast(assumed)
        parts = [kernel]
        if served.basis.prefers_complement:
            parts.append(f"projects in the complement of rank {width - rank}")
        if route and route.through_copies:
            parts.append("through small copies, as the strides form no matrix")
        seen = str(route.problem.dtype).removeprefix("torch.") if route else "float32 assumed"
        return f"{head} {seen}: {', '.join(parts)}; {reason}"

    def kept_tensors(self) -> list[Tensor]:
        return self.basis.kept_tensors() + (self._part[1].kept_tensors() if self._part else [])

    def _rank(self, mode: Mode) -> int:
        return self.basis.width - self.basis.rank if mode is Mode.KEEP else self.basis.rank or 1


def choose_routes(work: Mapping[int, tuple[Layer, Tensor, Mode]]) -> dict[int, Route]:
    """Route all of a call's tensors at once, since a launch's speed depends on all that it has."""
    problems = {at: layer.problem(tensor, mode) for at, (layer, tensor, mode) in work.items()}
    autotune = not any(layer.basis.one_off for layer, _, _ in work.values())
    return {
        at: Route(problems[at][0], choice, problems[at][1])
        for chooser, own in _requests({at: (work[at][0], p) for at, (p, _) in problems.items()})
        for at, choice in zip(own, chooser.choose([*own.values()], autotune=autotune), strict=True)
    }


def choose_fused_routes(
    layers: Mapping[int, Layer], kind: UpdateKind, update: Update, *, autotune: bool
) -> dict[int, Route | str]:
    """Return each layer's route to a fused step, or why it takes three steps."""
    layers = {at: layer for at, layer in layers.items() if update.weights[at].numel()}
    problems = {at: layer.shared_problem(kind.rule, update, at) for at, layer in layers.items()}
    found: dict[int, Route | str] = {at: p for at, p in problems.items() if isinstance(p, str)}
    work = {at: (layers[at], p) for at, p in problems.items() if not isinstance(p, str)}
    for chooser, own in _requests(work):
        choices = chooser.choose_fused([*own.values()], kind, autotune=autotune)
        for at, choice in zip(own, choices, strict=True):
            found[at] = choice if isinstance(choice, str) else Route(own[at].problem, choice, False)
    # The layers that share a count of steps are one parameter, which torch updates as a whole.
    parts, unfused = Counter(id(update.steps[at]) for at in layers), {}
    for at, why in found.items():
        if isinstance(why, str):
            key = id(update.steps[at])
            unfused[key] = why if parts[key] == 1 else f"in {layers[at].label}, {why}"
    return {at: unfused.get(id(update.steps[at]), found[at]) for at in layers}


def _requests(work: Mapping[int, tuple[Layer, Problem]]) -> ItemsView[Chooser, dict[int, Request]]:
    requests: defaultdict[Chooser, dict[int, Request]] = defaultdict(dict)
    for at, (layer, problem) in work.items():
        columns = partial(layer.basis.columns, problem)
        requests[layer.chooser][at] = Request(layer.label, problem, columns)
    return requests.items()


def matrix_layout(tensor: Tensor, dim: int) -> Layout | None:
    """Return how a kernel can walk the tensor where it lies, or None if it needs copies."""
    axes = list(zip(tensor.shape, tensor.stride(), strict=True))
    width, step = axes.pop(dim)
    others = [axis for axis in axes if axis[0] != 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(others)):
        return None
    count = tensor.numel() // width
    between = others[-1][1] if others else width
    if step == 1 or width == 1:
        return Layout(count, width, between, transposed=False)
    if between == 1 or count == 1:
        return Layout(count, width, step, transposed=True)
    return None


def pieces(vectors: Tensor) -> Iterator[Tensor]:
    """Yield small consecutive views of a tensor whose last axis holds the vectors."""
    if vectors.ndim == 1 or vectors.numel() <= _PIECE_ELEMENTS:
        yield vectors
    elif step := _PIECE_ELEMENTS // vectors[0].numel():
        yield from vectors.split(step)
    else:
        for part in vectors:
            yield from pieces(part)
