"""Set-ups that step on other copies of the weights, where hooks would silently protect nothing."""

from torch import nn

from gpm_fast._kinds.lora import is_a

_WAY_OUT = "use DistributedDataParallel or FSDP2 (torch.distributed.fsdp.fully_shard) instead"
_DEEPSPEED = (
    "DeepSpeed steps on flat master copies of the weights, which GPM's hooks cannot protect; "
    + _WAY_OUT
)
_FSDP1 = (
    "FullyShardedDataParallel (FSDP1) steps on flat shards of the weights, which GPM's hooks "
    f"cannot protect; {_WAY_OUT}"
)


def check_model(model: nn.Module) -> None:
    """Either library marks the parameters, so a model inside its wrapper is known too."""
    marks = {mark for parameter in model.parameters() for mark in vars(parameter)}
    if is_a(model, "DeepSpeedEngine") or marks & {"ds_id", "_hp_mapping"}:
        raise ValueError(_DEEPSPEED)
    if marks & {"_is_flat_param", "_fsdp_flattened"}:
        raise ValueError(_FSDP1)


def check_optimizer(optimizer: object) -> None:
    if any(kind.__module__.startswith("deepspeed.runtime.") for kind in type(optimizer).__mro__):
        raise ValueError(_DEEPSPEED)
    if getattr(optimizer, "_overlap_with_ddp", False):
        raise ValueError(
            "with overlap_with_ddp=True the weights change during the backward pass, before GPM's "
            "hooks run; turn it off"
        )
