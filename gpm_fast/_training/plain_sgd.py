"""Plain SGD adds a multiple of the projected gradient, so only rounding is left to restore."""

import torch
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

STEPS_PER_RESTORE = 64


def only_rounds(optimizer: Optimizer) -> bool:
    """Whether this step leaves W M as it was, but for rounding in fp32."""
    if type(optimizer) is not SGD or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return False
    hooks = len(optimizer._optimizer_step_pre_hooks) + len(optimizer._optimizer_step_post_hooks)
    if hooks > 2 or _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return False  # another hook may add noise, or clip the weights
    return not any(
        group["momentum"]
        or group["weight_decay"]
        or any(t is not None and t.itemsize < 4 for p in group["params"] for t in (p, p.grad))
        for group in optimizer.param_groups
    )
