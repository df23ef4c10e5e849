"""The kernel for the whole step against the fp64 reference, through `gpm_fast.AdamW`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import nn

from gpm_fast import GPM, AdamW, reference
from gpm_fast._backends.self_check import ERROR_BOUNDS
from gpm_fast._backends.triton.config import largest_adamw_rank
from gpm_fast._backends.tuned import gpu_arch
from gpm_fast._cli.bench.steps import kernels_in
from gpm_fast._cli.bench.workloads import STEPS_ON_GPU
from gpm_fast._timing import Step
from gpu_check.check import Case, half_in_span, relative_error
from gpu_check.rows import GPU, Setting, attempt, random_basis
from gpu_check.summary import Row

# With these numbers a step changes all three results by much, and is well conditioned.
_LR, _BETAS, _EPS, _DECAY = 0.5, (0.5, 0.75), 1.0, 0.25
_RESULTS = ("weight", "exp_avg", "exp_avg_sq")


def timed_cases(tiny: bool) -> list[Case]:
    """Return the cases whose steps are timed, without those that this chip cannot fuse."""
    if tiny:
        return [Case("tiny", ((24, 64),), torch.bfloat16, 16)]
    cases = [Case("block", one.shapes, one.dtype, int(one.rank)) for one in STEPS_ON_GPU]
    return [c for c in cases if c.rank <= largest_adamw_rank(c.dtype, True, gpu_arch(GPU))]


def check_step(setting: Setting) -> Iterator[Row]:
    """The timed cases come first, which also leaves their kernels compiled for the timings."""
    ragged = ((19, 41),) if setting.tiny else ((333, 1021), (67, 4099))
    for case in [*timed_cases(setting.tiny), Case("ragged", ragged, torch.float32, 31)]:
        yield attempt(case.name, partial(_row, case, setting.backend))


def _row(case: Case, backend: str | None) -> Row:
    row, _ = checked_step(case, backend)
    return row | {"result": f"the largest error is {row['share_of_bound']:.2f} of its bound"}


@torch.no_grad()
def checked_step(case: Case, backend: str | None) -> tuple[Row, Step]:
    """Take two fused steps, and return their errors and the step. Raise if one is wrong."""
    by_width = {width: random_basis(width, case.rank) for _, width in set(case.shapes)}
    model = nn.ModuleList(nn.Linear(d, m, bias=False, device="meta") for m, d in case.shapes)
    for layer, (count, width) in zip(model, case.shapes, strict=True):
        layer.weight = nn.Parameter(half_in_span(case, count, by_width[width]))
    bases = {weight: by_width[weight.shape[1]] for weight in model.parameters()}
    anchors = {weight: reference.anchor(weight.double(), bases[weight]) for weight in bases}
    optimizer = AdamW(model.parameters(), _LR, _BETAS, _EPS, _DECAY, fused=True)
    gpm = GPM(model, backend=backend)
    gpm.import_bases([basis.float() for basis in bases.values()])
    gpm.attach(optimizer)

    def results(weight: nn.Parameter) -> list[torch.Tensor]:
        state = optimizer.state.get(weight, {})
        return [weight, *(state.get(name, torch.zeros_like(weight)) for name in _RESULTS[1:])]

    errors = dict.fromkeys(_RESULTS, 0.0)
    exact = partial(
        reference.adamw_step,
        lr=_LR,
        beta1=_BETAS[0],
        beta2=_BETAS[1],
        eps=_EPS,
        weight_decay=_DECAY,
    )
    for step in (1, 2):
        before = {}
        for weight, basis in bases.items():
            weight.grad = half_in_span(case, len(weight), basis)
            before[weight] = [tensor.clone() for tensor in (weight.grad, *results(weight))]
        optimizer.step()
        for weight, basis in bases.items():
            g, start, exp_avg, exp_avg_sq = (tensor.double() for tensor in before[weight])
            wanted = exact(start, g, exp_avg, exp_avg_sq, basis, anchors[weight], step=step)
            for name, found, own in zip(_RESULTS, results(weight), wanted, strict=True):
                errors[name] = max(errors[name], relative_error(found, own, own))

    description = gpm.describe()
    if description.count("fused with AdamW") != len(model):
        raise RuntimeError(f"the step was not fused: {description}")
    bound = 2 * ERROR_BOUNDS[case.dtype]  # the squared gradient has twice the gradient's error
    if faults := [f"{name}'s error is {e:.2g}" for name, e in errors.items() if e > bound]:
        raise ArithmeticError(f"{', '.join(faults)}, past the bound of {bound:g}")
    share = max(errors.values()) / bound
    row = {"errors": errors, "share_of_bound": share, "kernels": kernels_in(description)}
    return row, optimizer.step
