"""All that the package knows of DeepSpeed, which it never imports.

Its documented getters and setters mix up the weights under `round_robin_gradients`, and send whole
weights. So this reads its internals, and `FlatAttachment` proves what it finds by the values.
"""

import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from itertools import chain
from traceback import walk_stack
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gpm_fast._distributed.flat import FlatShard, Partition
from gpm_fast._distributed.group import SharedGroup

WRAPPED_CHILD = {"DeepSpeedEngine": "module"}
HOW_TO_ATTACH = "under DeepSpeed, call gpm.attach(engine.optimizer) after deepspeed.initialize"

_STAGE_3 = "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3"
# These keep whole weights, as views of one buffer for each group. They differ in their names.
_STAGES_1_AND_2 = {
    "deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer": "bit16_groups",
    "deepspeed.runtime.bf16_optimizer.BF16_Optimizer": "bf16_groups",
}
_NVME = "offload to NVMe"
_SEVERAL_GROUPS = "expert, tensor or pipeline parallelism"


def shape_of(tensor: Tensor) -> torch.Size:
    """Return a tensor's shape, though under stage 3 a parameter is empty between calls."""
    return getattr(tensor, "ds_shape", tensor.shape)


def model_shard(parameter: Any) -> FlatShard | None:
    """Return this process's part of the model's own weight, if stage 3 has partitioned it."""
    if (own := getattr(parameter, "ds_tensor", None)) is None:
        return None
    if parameter.nvme_swapper:
        raise _refusal(_NVME)
    if own.dtype != parameter.dtype:
        raise _refusal("zero_quantized_nontrainable_weights")
    return _shard(own, 0, Partition(parameter.ds_numel, 0, len(own)), parameter.ds_process_group)


def overwrite(parameter: Any, values: Tensor) -> None:
    """Give new values to the model's own copies of a weight."""
    if parameter.numel():
        parameter.detach().copy_(values)
    if shard := model_shard(parameter):
        shard.values().copy_(shard.part_of(values))
        parameter.ds_secondary_tensor = None  # ZeRO++ makes this copy again.


def manages(model: nn.Module) -> bool:
    """Return whether ZeRO has partitioned the model's weights, or their master copies."""
    if "deepspeed" not in sys.modules:  # A loop that projects by hand asks twice in each step.
        return False
    return any(hasattr(p, "ds_id") or getattr(p, "_hp_mapping", None) for p in model.parameters())


def check_unmanaged(model: nn.Module, call: str) -> None:
    if manages(model):
        raise RuntimeError(
            f"{call}() cannot reach the gradients and master weights that ZeRO keeps until "
            f"engine.destroy(); {HOW_TO_ATTACH}"
        )


def is_initializing() -> bool:
    """Return whether the caller is within `deepspeed.initialize`, which may step to make state."""
    return any(frame.f_code.co_name == "__init__" for frame in _own_frames())


def updates_any(optimizer: Optimizer, parameters: Container[Tensor]) -> bool:
    """Return whether DeepSpeed is calling this optimiser for a master copy of a parameter.

    Stage 0 leaves no mark on the weights or the optimiser, so only the call stack can tell.
    """
    callers = (frame.f_locals.get("self") for frame in _own_frames())
    return any(
        weight in parameters
        for caller in callers
        if getattr(caller, "optimizer", None) is optimizer
        for name in ("fp16_groups", *_STAGES_1_AND_2.values())
        for weight in chain(*vars(caller).get(name, ()))
    )


def optimizer_within(optimizer: Any) -> Any:
    """Return DeepSpeed's own optimiser, inside any wrappers such as Accelerate's, or None."""
    is_its = any(k.__module__.startswith("deepspeed.runtime.") for k in type(optimizer).__mro__)
    if is_its and not isinstance(optimizer, nn.Module):
        return optimizer
    inner = getattr(optimizer, "optimizer", None)
    return None if inner is None or inner is optimizer else optimizer_within(inner)


def master_shards(zero: Any) -> dict[Tensor, FlatShard]:
    """Return where each weight's master copy lies, or refuse the optimiser by name."""
    kind, shards = f"{type(zero).__module__}.{type(zero).__name__}", {}
    if type(zero).__name__.startswith("FP16_"):  # It also serves bf16.
        raise _refusal("stage 0 in half precision")
    if kind != _STAGE_3 and kind not in _STAGES_1_AND_2:
        raise _refusal(f"the optimiser {type(zero).__name__}")
    _check_settings(zero)
    if kind == _STAGE_3:
        for flat, weights in zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True):
            at = 0
            for weight in weights:
                partition = Partition(weight.ds_numel, 0, weight.partition_numel())
                shards[weight] = _shard(flat, at, partition, weight.ds_process_group)
                at += partition.size
    else:
        groups, buffers = (getattr(zero, _STAGES_1_AND_2[kind] + end) for end in ("", "_flat"))
        own = zip(zero.optimizer.param_groups, zero.real_dp_process_group, strict=True)
        for (settings, group), weights, buffer in zip(own, groups, buffers, strict=True):
            (flat,) = settings["params"]
            for weight in weights:
                offset = weight.storage_offset() - buffer.storage_offset()
                shards[weight] = _shard(
                    flat, 0, Partition(weight.numel(), offset, len(flat)), group
                )
    if any(dist.get_world_size(s.group.group) < dist.get_world_size() for s in shards.values()):
        raise _refusal(_SEVERAL_GROUPS)
    if any(shard.flat.dtype is not torch.float32 for shard in shards.values()):
        raise _refusal("master weights in half precision")
    return shards


def cast_only_after_steps(optimizer: Any) -> None:
    """Stop `DeepSpeedCPUAdam` from writing the GPU's copy in its step, before the restore."""
    if hasattr(optimizer, "copy_supported"):
        optimizer.copy_supported = lambda: False


@contextmanager
def calls_without_backward(model: nn.Module) -> Iterator[None]:
    """Refuse a model that cannot run yet, and afterwards drop stage 3's trace of the calls."""
    partitioned: list[Any] = [p for p in model.parameters() if hasattr(p, "ds_id")]
    has_hooks = any("ds_id" in vars(module) for module in model.modules())
    if not has_hooks and any(p.numel() < p.ds_numel for p in partitioned):
        raise RuntimeError(
            "the model was made under DeepSpeed's zero.Init, so it cannot be called until the "
            "engine exists; with the Trainer, give the data to GPMCallback(gpm, protect=...), and "
            "otherwise record after deepspeed.initialize"
        )
    try:
        yield
    finally:
        # A first backward pass fails on a trace that has none.
        for zero in {getattr(p, "_z3_optimizer", None) for p in partitioned} - {None}:
            coordinator = zero.parameter_offload.get_param_coordinator()  # type: ignore[union-attr]
            if not coordinator.is_invalid_trace():
                coordinator._invalidate_trace()


def is_its_own_read(function: str, caller: FrameType) -> bool:
    """Return whether stage 3 reads a weight's `.data` or the like, to gather or release it."""
    while caller.f_code.co_name == "__torch_function__" and caller.f_back:  # Another mode asks.
        caller = caller.f_back
    return function == "__get__" and _is_own(caller)


def _is_own(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("deepspeed.")


def _own_frames() -> Iterator[FrameType]:
    return (frame for frame, _ in walk_stack(sys._getframe()) if _is_own(frame))


def _shard(flat: Tensor, at: int, partition: Partition, group: Any) -> FlatShard:
    return FlatShard(flat, at, partition, dist.get_rank(group), SharedGroup(group))


def _check_settings(zero: Any) -> None:
    has, groups = vars(zero).get, zero.optimizer.param_groups
    unserved = {
        _NVME: has("swap_optimizer") or has("params_in_nvme_and_cpu"),
        "a partial offload (a ratio below 1)": has("backup_optimizer"),
        "ZenFlow": has("zenflow"),
        "Muon": any(group.get("use_muon") for group in groups),
        _SEVERAL_GROUPS: has("has_moe_layers"),
    }
    if found := next((name for name, is_used in unserved.items() if is_used), None):
        raise _refusal(found)


def _refusal(feature: str) -> ValueError:
    return ValueError(
        f"GPM cannot protect a DeepSpeed run with {feature}; it serves ZeRO's stages 1, 2 and 3 "
        "over all processes, with fp32 master weights on the device or wholly on the CPU"
    )
