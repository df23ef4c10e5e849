"""What `GPM` needs to know of an optimiser: which object steps, and what else it keeps."""

import torch
from torch import Tensor
from torch.optim import SGD, Optimizer

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._distributed.dtensor import local_part
from gpm_fast._model.unsupported import check_optimizer
from gpm_fast._torch_compat import fires_step_hooks, step_hooks

_OWN_HOOKS = 4  # An attachment has three, and the watch for unattached optimisers has one.


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def stepping_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimiser inside wrappers that have no hooks, such as Accelerate's."""
    check_optimizer(optimizer)
    check_optimizer(inner := getattr(optimizer, "optimizer", None))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; expected a torch optimiser")
    if fires_step_hooks(optimizer):
        return optimizer
    if not isinstance(inner, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} fires no step hooks; attach the one it wraps")
    return stepping_optimizer(inner)


def held_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimisers that a wrapper steps, such as SAM's base optimiser."""
    return [value for value in vars(optimizer).values() if isinstance(value, Optimizer)]


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the held optimisers that take hooks, and have the very same parameters."""
    own = set(parameters_of(optimizer))
    hooked = filter(fires_step_hooks, held_optimizers(optimizer))
    return [inner for inner in hooked if set(parameters_of(inner)) == own]


def second_copies(optimizer: Optimizer) -> list[dict[int, Tensor]]:
    """Return, by the parameters' ids, the iterates that `optimizer.eval()` mixes into them.

    Schedule-free optimisers keep these under the letters of their paper.
    """
    if not hasattr(optimizer, "eval"):
        return []
    states = optimizer.state.items()
    found = ({id(p): state[key] for p, state in states if key in state} for key in "xyz")
    return [copies for copies in found if copies]


def calls_closure_first(optimizer: Optimizer) -> bool:
    """Return whether a step surely runs its closure before it reads a gradient, as torch's do."""
    return type(optimizer).step.__module__.startswith("torch.optim.")


def has_other_hooks(optimizer: Optimizer) -> bool:
    """Return whether someone else's hook may read the gradients, add noise, or clip the weights."""
    return len(step_hooks(optimizer)) > _OWN_HOOKS


def only_rounds(optimizer: Optimizer) -> bool:
    """Return whether a step only adds a multiple of the projected gradient, in full precision."""
    if type(optimizer) is not SGD or matmul_precision() != "highest":
        return False
    if has_other_hooks(optimizer):
        return False
    return not any(
        group["momentum"]
        or group["weight_decay"]
        or any(t is not None and t.itemsize < 4 for p in group["params"] for t in (p, p.grad))
        for group in optimizer.param_groups
    )


def is_rehearsal(optimizer: Optimizer) -> bool:
    """Return whether a step only makes the optimiser's state, as a checkpoint loader has it do."""
    if any(float(group.get("lr") or 0) for group in optimizer.param_groups):
        return False
    gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
    return not any(bool(torch.any(local_part(g))) for g in gradients if not g.is_sparse)
