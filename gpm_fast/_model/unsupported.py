"""Set-ups that step on other copies of the weights, where hooks would silently protect nothing."""

from torch import nn
from torch.optim import Optimizer

from gpm_fast._model.fsdp import own_parameters
from gpm_fast._model.layers.parts import is_a
from gpm_fast._torch_compat import steps_during_backward

_WAY_OUT = "use DistributedDataParallel or FSDP2 (torch.distributed.fsdp.fully_shard) instead"
_DEEPSPEED = (
    "DeepSpeed's ZeRO stages and its fp16 and bf16 optimisers step on flat master copies of the "
    f"weights, which GPM's hooks cannot protect; {_WAY_OUT}"
)
_FSDP1 = (
    "FullyShardedDataParallel (FSDP1) steps on flat shards of the weights, which GPM's hooks "
    f"cannot protect; {_WAY_OUT}"
)


def check_model(model: nn.Module) -> None:
    """Refuse a wrapped model by the marks on its parameters, which show inside a wrapper too."""
    marks = {mark for parameter in model.parameters() for mark in vars(parameter)}
    if is_a(model, "DeepSpeedEngine") or marks & {"ds_id", "_hp_mapping"}:
        raise ValueError(_DEEPSPEED)
    if marks & {"_is_flat_param", "_fsdp_flattened"}:
        raise ValueError(_FSDP1)
    if "_st_info" in marks:
        raise ValueError(
            "DDP around tensor parallelism makes new parameters in every forward call, which GPM "
            "cannot follow; use FSDP2 (torch.distributed.fsdp.fully_shard) on that mesh axis"
        )


def check_holds_model(optimizer: Optimizer, model: nn.Module) -> None:
    check_model(model)
    own = set(own_parameters(model))
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    missing = [parameter for parameter in own - held if parameter.requires_grad]
    of_copies = {p.shape for p in missing if p.ndim > 1} | {(sum(p.numel() for p in missing),)}
    if held.isdisjoint(own):
        found = "none of this model's parameters"
    elif any(stranger.numel() and stranger.shape in of_copies for stranger in held - own):
        found = "other tensors in place of some of this model's weights"
    else:
        return
    raise ValueError(
        f"the optimiser holds {found}, so its steps cannot be protected; was it made for another "
        "model, before fully_shard or reshard(), or for master copies of the weights? Give it the "
        "model's own, and use autocast or FSDP2's MixedPrecisionPolicy for low precision"
    )


def check_optimizer(optimizer: object) -> None:
    if any(kind.__module__.startswith("deepspeed.runtime.") for kind in type(optimizer).__mro__):
        raise ValueError(_DEEPSPEED)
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
