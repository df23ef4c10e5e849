"""What the package knows of an optimiser: who steps, what it keeps, and what is refused."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._backends.rule import Rule
from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.dtensor import local_part
from gpm_fast._model.sharding import own_parameters
from gpm_fast._torch_compat import (
    GLOBAL_STEP_HOOKS,
    fires_step_hooks,
    step_hooks,
    steps_during_backward,
)
from gpm_fast._training.adamw import rule_of

_DIVIDING = (optim.Adagrad, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop)
_LEAST_FP16_EPS = 1e-4


class OptimizerInfo(NamedTuple):
    """What stays true of an optimiser while it is attached."""

    rule: Rule | None
    rounds_to_nearest: bool  # The user has turned stochastic rounding off.
    loses_small_updates: bool  # Neither a rule nor its own options keep them in half precision.
    calls_closure_first: bool  # It surely does so before it reads a gradient, as torch's own do.

    @classmethod
    def of(cls, optimizer: Optimizer) -> "OptimizerInfo":
        rule, options = rule_of(optimizer), vars(optimizer) | optimizer.defaults
        cures = [
            on is True for name, on in options.items() if "stochastic" in name or "kahan" in name
        ]
        steppers = [own for own in held_optimizers(optimizer) if not held_optimizers(own)]
        has_rule = bool(rule or (steppers and all(map(rule_of, steppers))))
        is_nearest = bool(rule) and options.get("stochastic_rounding") is False
        is_torchs = type(optimizer).step.__module__.startswith("torch.optim.")
        return cls(rule, is_nearest, not (has_rule or any(cures)), is_torchs)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def stepping_optimizer(optimizer: Optimizer) -> Optimizer:
    """Return the optimiser inside wrappers that have no hooks, such as Accelerate's."""
    _check_kind(optimizer)
    _check_kind(inner := getattr(optimizer, "optimizer", None))
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer is a {type(optimizer).__name__}; expected a torch optimiser")
    if fires_step_hooks(optimizer):
        return optimizer
    if not isinstance(inner, Optimizer):
        raise TypeError(f"{type(optimizer).__name__} fires no step hooks; attach the one it wraps")
    return stepping_optimizer(inner)


def held_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """Return the optimisers that a wrapper steps, such as SAM's, or Muon and AdamW in a list."""
    found, waiting = [optimizer], [optimizer]
    while waiting:
        for name, value in vars(waiting.pop()).items():
            if name not in ("state", "param_groups"):  # These are long, and each step comes here.
                items = value.values() if isinstance(value, dict) else value
                for item in items if isinstance(value, dict | list | tuple) else (value,):
                    if isinstance(item, Optimizer) and item not in found:
                        found.append(item)
                        waiting.append(item)
    return found[1:]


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


def has_other_hooks(optimizer: Optimizer, own: Iterable[object]) -> bool:
    """Return whether someone else's hook may read the gradients, add noise, or clip the weights."""
    every = (*GLOBAL_STEP_HOOKS, *step_hooks(optimizer))
    return bool({id(hook) for hooks in every for hook in hooks.values()} - set(map(id, own)))


def is_plain_fp32_sgd(optimizer: Optimizer) -> bool:
    """Return whether a step only adds a multiple of the projected gradient, in full precision."""
    if type(optimizer) is not optim.SGD or matmul_precision() != "highest":
        return False
    return not any(
        group["momentum"]
        or group["weight_decay"]
        or any(t is not None and t.itemsize < 4 for p in group["params"] for t in (p, p.grad))
        for group in optimizer.param_groups
    )


def is_state_init_step(optimizer: Optimizer) -> bool:
    """Return whether a step only makes the optimiser's state, as a checkpoint loader has it do."""
    if deepspeed.is_initializing():
        return True
    if any(float(group.get("lr") or 0) for group in optimizer.param_groups):
        return False
    gradients = (p.grad for p in parameters_of(optimizer) if p.grad is not None)
    return not any(bool(torch.any(local_part(g))) for g in gradients if not g.is_sparse)


def check_model(model: nn.Module) -> None:
    """Refuse a wrapped model by the marks on its parameters, which show inside a wrapper too."""
    marks = {mark for parameter in model.parameters() for mark in vars(parameter)}
    if marks & {"_is_flat_param", "_fsdp_flattened"}:
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) takes the weights out of their modules, where GPM "
            "cannot follow them; use FSDP2 (torch.distributed.fsdp.fully_shard) or DeepSpeed's ZeRO"
        )
    if "_st_info" in marks:
        raise ValueError(
            "DDP around tensor parallelism makes new parameters in every forward call, which GPM "
            "cannot follow; use FSDP2 (torch.distributed.fsdp.fully_shard) on that mesh axis"
        )


def check_holds_model(optimizer: Optimizer, model: nn.Module) -> None:
    check_model(model)
    own = set(own_parameters(model))
    held = set(parameters_of(optimizer))
    missing = [parameter for parameter in own - held if parameter.requires_grad]
    of_copies = {p.shape for p in missing if p.ndim > 1} | {(sum(p.numel() for p in missing),)}
    if held.isdisjoint(own):
        found = "none of this model's parameters"
    elif any(stranger.numel() and stranger.shape in of_copies for stranger in held - own):
        found = "other tensors in place of some of this model's weights"
    else:
        return
    cure = (
        "was it made for another model, before fully_shard or reshard(), or for master copies of "
        "the weights? Give it the model's own, and use autocast or FSDP2's MixedPrecisionPolicy "
        "for low precision"
    )
    cure = deepspeed.HOW_TO_ATTACH if deepspeed.manages(model) else cure
    raise ValueError(f"the optimiser holds {found}, so its steps cannot be protected; {cure}")


def _check_kind(optimizer: object) -> None:
    if steps_during_backward(optimizer):
        raise ValueError(
            "with overlap_with_ddp=True the weights change during the backward pass, before GPM's "
            "hooks run; turn it off"
        )
    if hasattr(optimizer, "fused_backward"):
        raise ValueError(
            f"{type(optimizer).__name__} changes the weights during the backward pass, where GPM's "
            "hooks cannot protect them; use an optimiser that updates in step(), such as Adafactor"
        )


def check_fp16_eps(optimizer: Optimizer) -> None:
    """Refuse an optimiser whose squared gradients underflow, so that it divides by `eps` alone."""
    for own in (optimizer, *held_optimizers(optimizer)):
        for group in own.param_groups if isinstance(own, _DIVIDING) else ():
            in_fp16 = any(p.dtype is torch.float16 and p.requires_grad for p in group["params"])
            if in_fp16 and group["eps"] < _LEAST_FP16_EPS:
                raise ValueError(
                    f"{type(own).__name__} has fp16 weights and eps={group['eps']:g}. Their "
                    "squared gradients underflow, and the huge steps that follow wreck the model. "
                    "Load it with dtype=torch.bfloat16 or torch.float32, or raise eps (the "
                    f"Trainer's adam_epsilon) to {_LEAST_FP16_EPS:g}"
                )
