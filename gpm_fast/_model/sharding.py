"""How a model is sharded: its tensors' placements, and the shards that FSDP2 swaps out."""

from collections.abc import Mapping

from torch import Tensor, nn

from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._distributed.flat import FlatShard
from gpm_fast._model.flat_placement import FlatPlacement
from gpm_fast._model.placement import DTensorPlacement, Placement, Slot
from gpm_fast._torch_compat import fsdp_modules, fsdp_shards


def placement_of(tensor: Tensor, master: FlatShard | None = None) -> Placement:
    """Return where the model's own values lie, or with `master` where the optimiser's do."""
    if shard := master or deepspeed.model_shard(tensor):
        return FlatPlacement(tensor, shard)
    return (DTensorPlacement if is_dtensor(tensor) else Placement)(tensor)


def sharded_parameters(model: nn.Module) -> dict[Slot, nn.Parameter]:
    """Return the shards that an optimiser holds, which FSDP2 swaps for whole weights in a call.

    Resharding would be simpler, but a report printed on one process would then hang the next call.
    """
    return {slot: shard for module in fsdp_modules(model) for slot, shard in fsdp_shards(module)}


def own_parameters(model: nn.Module) -> list[nn.Parameter]:
    shards = sharded_parameters(model)
    return [
        shards.get((module, name), parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]


def is_sharded(model: nn.Module) -> bool:
    """Return whether the model's own weights are sharded, so that its calls are collectives."""
    return any(placement_of(parameter).is_sharded for parameter in own_parameters(model))


def reshard(model: nn.Module) -> None:
    for module in fsdp_modules(model):
        module.reshard()


class StandIns:
    """Maps the whole weights that FSDP2 swaps in for a call back to the optimiser's shards."""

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
