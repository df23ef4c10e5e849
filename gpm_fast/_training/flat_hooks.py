"""The hooks around an optimiser that ZeRO calls for one flat master after another."""

from collections.abc import Mapping, Set
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.flat import FlatShard
from gpm_fast._distributed.group import Processes
from gpm_fast._training.description import Fusion
from gpm_fast._training.optimizer_hooks import Attachment
from gpm_fast._training.optimizers import OptimizerInfo, parameters_of
from gpm_fast._training.protected_model import ProtectedModel
from gpm_fast._training.row_adamw import RowAdamW
from gpm_fast._training.step import Selection

if TYPE_CHECKING:
    from gpm_fast._training.attachments import Attachments


class FlatAttachment(Attachment):
    """Projects a master's gradient before its update, and restores it before ZeRO casts it.

    One protected step spans the calls for all masters, so that its checks are made only once.
    """

    def __init__(
        self, attachments: "Attachments", optimizer: Optimizer, masters: Mapping[Tensor, FlatShard]
    ) -> None:
        super().__init__(attachments, optimizer, masters)
        deepspeed.cast_only_after_steps(optimizer)
        self._flats = frozenset(id(shard.flat) for shard in masters.values())
        self._waiting: Set[int] = set()  # The present step has yet to update these masters.
        self._of_call: Selection = ()
        self._has_moved = False
        self._last_proof = (self._has_moved, attachments.reanchorings)

    def _forecast_fusion(self) -> None:
        unfused = Fusion(type(self._optimizer()).__name__, "ZeRO steps on flat master weights")
        self._step.fusions |= dict.fromkeys(self._step.select(self._flats), unfused)

    def _before_step(self, info: OptimizerInfo, optimizer: Optimizer, *_: object) -> None:
        step, call = self._step, set(map(id, parameters_of(optimizer)))
        if not step.protected.memory.recordings:
            return
        if not call <= self._flats:
            raise RuntimeError("the optimiser's master weights have been replaced since attach")
        if call <= self._waiting:
            self._of_call = step.select(call)
            step.project_gradients(self._of_call)
        else:
            self._waiting = set()
            self._begin(optimizer, is_state_init=bool)
            # A change by hand may have reached only one of a weight's two copies.
            if (now := (self._has_moved, self._attachments.reanchorings)) != self._last_proof:
                Processes(None).each(lambda: _prove(self._masters, step.protected, "at a step"))
                self._last_proof = now
            self._of_call = step.select(call)
            step.project(self._of_call)
        self._waiting = (self._waiting or self._flats) - call

    def _after_step(self, info: OptimizerInfo, optimizer: Optimizer, *_: object) -> None:
        if self._step.protected.memory.recordings:
            self._step.restore(self._of_call, closes=not self._waiting)
            # A warm-up's first step moves nothing, and so would prove nothing.
            self._has_moved |= any(group.get("lr", 1) for group in optimizer.param_groups)


def proven_masters(zero: Any, protected: ProtectedModel) -> Mapping[Tensor, FlatShard]:
    """Return where each weight's master lies. What any process refuses, all of them do."""
    masters: dict[Tensor, FlatShard] = {}

    def find() -> None:
        masters.update(deepspeed.master_shards(zero))
        if isinstance(zero.optimizer, RowAdamW):
            raise ValueError("RowAdamW needs whole rows, which ZeRO's flat shards cut; use AdamW")
        if masters.keys().isdisjoint(protected.model.parameters()):
            raise ValueError("the optimiser holds none of this model's parameters")
        if protected.processes.size < Processes(None).size:
            raise ValueError("under ZeRO, GPM's process_group must have all processes")
        _prove(masters, protected, "at attach")

    Processes(None).each(find)
    return masters


def _prove(masters: Mapping[Tensor, FlatShard], protected: ProtectedModel, when: str) -> None:
    """Check the layout by its values: each master's piece, once cast, must be the model's."""
    excluded = set(protected.scan.structure.excluded.values())
    for parameter, master in masters.items():
        if parameter in excluded:
            continue
        own = deepspeed.model_shard(parameter)
        used = own.values() if own else master.part_of(parameter)
        cast = master.values().to(used)
        if cast.shape != used.shape or not torch.allclose(cast, used, 0, 0, equal_nan=True):
            names = {id(p): name for name, p in protected.model.named_parameters()}
            raise ValueError(
                f"{names.get(id(parameter), 'a weight')} differs {when} from what GPM takes for "
                "DeepSpeed's master copy of it, so it cannot be protected. If your code changes "
                "it after deepspeed.initialize, change both copies, as load_checkpoint does, or "
                "exclude it; otherwise this version or setting of DeepSpeed has a layout that GPM "
                "does not know"
            )
