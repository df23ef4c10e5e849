"""The kernels for the whole step against the fp64 reference, through our optimisers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from gpm_fast import GPM, AdamW, RowAdamW, reference
from gpm_fast._backends.precision import fp32_precision
from gpm_fast._backends.rule import Hyperparameters, Rule
from gpm_fast._backends.self_check import error_bound
from gpm_fast._backends.triton.config import largest_adamw_rank
from gpm_fast._backends.tuned import gpu_arch
from gpm_fast._cli.bench.steps import kernels_in
from gpm_fast._cli.bench.workloads import STEPS_ON_GPU, Workload
from gpm_fast._training.adamw import ADAMW
from gpm_fast._training.row_adamw import ROW_ADAMW
from gpu_check.check import Case, half_in_span, relative_error
from gpu_check.rows import GPU, Setting, attempt, random_basis
from gpu_check.summary import Row

# With these numbers a step changes all three results by much, and is well conditioned.
_GROUP = Hyperparameters(0.5, 0.5, 0.75, 1.0, 0.25, maximize=False)


def rule_of(workload: Workload) -> Rule:
    return ROW_ADAMW if workload.optimizer == "rows" else ADAMW


def timed_cases(tiny: bool) -> list[Workload]:
    """Return the steps that are timed, those by rows first, if this chip can fuse them."""
    if tiny:
        tiniest = partial(Workload, "tiny", ((24, 64),), 16, torch.bfloat16)
        return [tiniest(optimizer="rows"), tiniest(optimizer="adamw")]
    by_rows = [one for one in STEPS_ON_GPU if one.optimizer == "rows"]
    others = dict.fromkeys(replace(one, optimizer="adamw") for one in (*by_rows, *STEPS_ON_GPU))
    return by_rows + [
        w for w in others if w.rank <= largest_adamw_rank(w.dtype, True, gpu_arch(GPU))
    ]


def check_step(setting: Setting) -> Iterator[Row]:
    """The timed cases come first, which also leaves their kernels compiled for the timings."""
    shapes = ((19, 41),) if setting.tiny else ((333, 1021), (67, 4099))
    ragged = [Workload("ragged", shapes, 31, optimizer=name) for name in ("rows", "adamw")]
    for workload in [*timed_cases(setting.tiny), *ragged]:
        in_tf32 = workload.precision != "highest"
        with fp32_precision(torch.backends.cuda.matmul, "tf32" if in_tf32 else "ieee"):
            row = attempt(workload.name, partial(_two_steps, workload, setting.backend))
        yield row


@torch.no_grad()
def _two_steps(workload: Workload, backend: str | None) -> Row:
    """Return the errors of two fused steps, or raise if one is wrong."""
    rule = rule_of(workload)
    case = Case(workload.model, workload.shapes, workload.dtype, int(workload.rank))
    by_width = {width: random_basis(width, case.rank) for _, width in set(case.shapes)}
    model = nn.ModuleList(nn.Linear(d, m, bias=False, device="meta") for m, d in case.shapes)
    for layer, (count, width) in zip(model, case.shapes, strict=True):
        layer.weight = nn.Parameter(half_in_span(case, count, by_width[width]))
    bases = {weight: by_width[weight.shape[1]] for weight in model.parameters()}
    anchors = {weight: reference.anchor(weight.double(), bases[weight]) for weight in bases}
    gpm, numbers = GPM(model, backend=backend), (_GROUP.lr, _GROUP[1:3], _GROUP.eps)
    gpm.import_bases([basis.float() for basis in bases.values()])
    if rule is ADAMW:
        gpm.attach(optimizer := AdamW(model.parameters(), *numbers, fused=True))
    else:
        optimizer = RowAdamW(model.parameters(), gpm, *numbers)

    def results(weight: nn.Parameter) -> list[Tensor]:
        state = optimizer.state.get(weight, {})
        return [weight, *(state.get(name, weight.new_zeros(())) for name in rule.state)]

    errors = dict.fromkeys(("weight", *rule.state), 0.0)
    # The first step by rows need not restore, as it has no decay. The second must.
    for step, group in enumerate((_GROUP._replace(weight_decay=0.0), _GROUP), 1):
        before, optimizer.param_groups[0]["weight_decay"] = {}, group.weight_decay
        for weight, basis in bases.items():
            weight.grad = half_in_span(case, len(weight), basis)
            before[weight] = [tensor.clone() for tensor in (weight.grad, *results(weight))]
        optimizer.step()
        for weight, basis in bases.items():
            g, start, *state = (tensor.double() for tensor in before[weight])
            given = (start, g, *state, basis, anchors[weight])
            wanted = rule.reference(*given, step=step, **group._asdict())
            for name, found, own in zip(errors, results(weight), wanted, strict=True):
                errors[name] = max(errors[name], relative_error(found, own, own))

    description = gpm.describe()
    if description.count(f"fused with {rule.name}") != len(model):
        raise RuntimeError(f"the step was not fused: {description}")
    # The squared gradient has twice the gradient's error.
    bound = 2 * error_bound(case.dtype, workload.precision)
    if faults := [f"{name}'s error is {e:.2g}" for name, e in errors.items() if e > bound]:
        raise ArithmeticError(f"{', '.join(faults)}, past the bound of {bound:g}")
    return {
        "errors": errors,
        "share_of_bound": (share := max(errors.values()) / bound),
        "kernels": kernels_in(description),
        "result": f"the largest error is {share:.2f} of its bound",
    }
