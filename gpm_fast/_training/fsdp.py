"""During a forward call, and at the root until the next backward, FSDP2 swaps in whole weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gpm_fast._kinds.lora import is_a
from gpm_fast._projection.shards import is_dtensor

Slot = tuple[nn.Module, str]


def sharded_parameters(model: nn.Module) -> dict[Slot, nn.Parameter]:
    """What the optimiser holds, whichever is in the slot now.

    Resharding would be simpler, but a report printed on one rank would then hang the next call.
    """
    found = {}
    for module in _sharded_modules(model):
        state = module._get_fsdp_state()
        groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]  # torch 2.11
        for parameter in (p for group in groups if group for p in group.fsdp_params):
            info = parameter._module_info
            shared = zip(info.shared_modules, info.shared_param_names, strict=True)
            for slot in [(info.module, info.param_name), *shared]:
                now = getattr(*slot)
                is_swapped = parameter.sharded_state.name != "SHARDED"
                found[slot] = parameter.sharded_param if is_swapped else now
    return found


def own_parameters(model: nn.Module) -> list[nn.Parameter]:
    shards = sharded_parameters(model)
    return [
        shards.get((module, name), parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def reshard(model: nn.Module) -> None:
    for module in _sharded_modules(model):
        module.reshard()


def compute_device(weight: Any) -> torch.device:
    """Where its inputs are: shards may be offloaded to the CPU."""
    kind = weight.device_mesh.device_type if is_dtensor(weight) else weight.device.type
    if kind == weight.device.type:
        return torch.device(weight.device)
    return torch.device(kind, torch.accelerator.current_device_index())


class StandIns:
    """Knows a swapped-in weight for the shard that it stands for."""

    def __init__(self, slots: Mapping[Slot, nn.Parameter]) -> None:
        self._slots = slots
        self._known: dict[int, tuple[Tensor, Tensor]] = {}  # kept alive, so that no id is reused

    def original(self, operand: object) -> object:
        if not self._slots or not isinstance(operand, nn.Parameter):
            return operand
        if id(operand) not in self._known:
            self._known[id(operand)] = (operand, operand)
            for slot, shard in self._slots.items():
                now = getattr(*slot)
                self._known[id(now)] = (now, shard)
        return self._known[id(operand)][1]


def _sharded_modules(model: nn.Module) -> list[Any]:
    """Also those around the model, which own whatever no inner one has taken."""
    own = set(model.modules())
    if not any(getattr(module, "_is_fsdp_managed_module", False) for module in own):
        return []
    from torch.distributed._composable_state import _module_state_mapping

    everywhere = (module for module in _module_state_mapping if is_a(module, "FSDPModule"))
    return [module for module in everywhere if not own.isdisjoint(module.modules())]
