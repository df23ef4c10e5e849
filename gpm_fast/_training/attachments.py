"""`Attachments`: the optimisers that one `GPM` protects, and a warning for those it does not."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary, WeakSet

from torch import Tensor
from torch.optim import Optimizer

from gpm_fast._distributed import deepspeed
from gpm_fast._memory.memory import Memory
from gpm_fast._model.names import covers, joined, named_modules
from gpm_fast._model.sharding import sharded_parameters
from gpm_fast._training import optimizers
from gpm_fast._training.flat_hooks import FlatAttachment, proven_masters
from gpm_fast._training.optimizer_hooks import Attachment, all_attachments, global_hook
from gpm_fast._training.optimizers import held_optimizers, parameters_of
from gpm_fast._training.row_adamw import RowAdamW
from gpm_fast._training.step import ProtectedStep
from gpm_fast._warnings import CoverageWarning, DriftWarning, warn


class Attachments:
    """The optimisers that one `GPM` has attached, and whether its loop restores by hand."""

    def __init__(self, step: ProtectedStep) -> None:
        self.step = step
        self._attached: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()
        self._dismissed: WeakSet[Optimizer] = WeakSet()  # These need no warning, or have had it.
        self._projections = self._restores = 0  # The user's own loop has made this many.
        self.has_stepped = False  # A step has come since the memory last changed.
        self.postponed: list[str] = []  # These warnings hold only if training goes on.
        self.reanchorings = 0  # After each, ZeRO's master weights are compared with the model's.
        self._at_last_step: WeakKeyDictionary[Optimizer, tuple[int, int, int]] = WeakKeyDictionary()
        all_attachments.add(self)
        if step.protected.memory.recordings:
            global_hook()

    def __reduce__(self) -> tuple[object, ...]:
        """Attach a copy to nothing."""
        return Attachments, (self.step,)

    def attach(self, optimizer: Optimizer) -> Attachment:
        protected, zero = self.step.protected, deepspeed.optimizer_within(optimizer)
        masters = {} if zero is None else proven_masters(zero, protected)
        optimizer = optimizers.stepping_optimizer(optimizer if zero is None else zero.optimizer)
        if not masters:
            optimizers.check_holds_model(optimizer, protected.model)
            optimizers.check_fp16_eps(optimizer)
        elif (known := self._attached.get(optimizer)) and not known._masters:
            known.remove()  # It was attached before DeepSpeed gave it flat masters.
            self._dismissed.discard(optimizer)
        self.step.settle()
        protected.release_masters(parameters_of(optimizer))
        protected.masters = {**protected.masters, **masters}
        self.step.update()
        protected.check_equal_recordings()
        if protected.memory.recordings:
            self.step.prepare()
        if optimizer not in self._attached:
            self._warn_of_other_gpms(optimizer, set(masters or parameters_of(optimizer)))
            kind = FlatAttachment if masters else Attachment
            self._attached[optimizer] = kind(self, optimizer, masters)
        if protected.memory.recordings:
            self._attached[optimizer]._prepare_for_scan()
        return self._attached[optimizer]

    def remove(self, attachment: Attachment) -> None:
        for optimizer in [own for own, known in self._attached.items() if known is attachment]:
            del self._attached[optimizer]
            self._dismissed |= [optimizer, *held_optimizers(optimizer)]
            self.step.protected.release_masters(attachment._held_masters())
            if not self._attached:
                self.step.release()

    def replace_memory(self, memory: Memory, *, is_loaded: bool = False) -> None:
        """Give the step a new memory, and prepare the attached optimisers for it."""
        if memory.recordings:
            global_hook()
        self.step.replace_memory(memory, is_loaded=is_loaded)
        self._projections = self._restores = 0
        self.has_stepped = False
        self._at_last_step.clear()
        if self._attached and memory.recordings:
            # Under DDP's Join a process may never reach the next step, so they agree now.
            self.step.protected.check_equal_recordings()
            if not self.step.scan.adapters:  # Adapters are not prepared until they train.
                self.step.prepare()
            for attachment in self._attached.values():
                attachment._align_second_copies()

    def forecast_fusion(self) -> None:
        for attachment in self._attached.values():
            attachment._forecast_fusion()

    @contextmanager
    def projecting_by_hand(self) -> Iterator[None]:
        """Let the rule by rows see the gradients before and after the user's loop projects them."""
        with ExitStack() as stack:
            for optimizer in (own for own in self._attached if isinstance(own, RowAdamW)):
                stack.enter_context(optimizer._projecting_by_hand())
            yield

    def reanchor(self) -> None:
        self._restores += 1
        self.reanchorings += 1
        self.step.reanchor()

    def note_step(self) -> None:
        self.has_stepped = True
        while self.postponed:
            warn(CoverageWarning, self.postponed.pop())

    def note_manual_call(self, *, restores: bool) -> None:
        """Note that the user's loop projects or restores by itself."""
        self.note_step()
        self._projections += not restores
        self._restores += restores

    def _warn_of_other_gpms(self, optimizer: Optimizer, trained: set[Tensor]) -> None:
        others = [watch for watch in all_attachments if optimizer in watch._attached]
        if any(trained & self._protected() & other._protected() for other in others):
            warn(
                DriftWarning,
                "the optimiser is already attached to another GPM of the same layers, and each "
                "will undo the other's restore; record all tasks with one GPM, or remove() the "
                "other's handle",
            )

    def _see_unattached_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._dismissed or optimizers.is_state_init_step(optimizer):
            return
        projections, restores, unrestored = self._at_last_step.get(optimizer, (0, 0, 0))
        unrestored = unrestored + 1 if restores == self._restores else 0
        self._at_last_step[optimizer] = (self._projections, self._restores, unrestored)
        # This step's restore is still to come, and an interrupt may have cost the last one.
        may_go_on = unrestored <= 2 or optimizers.is_plain_fp32_sgd(optimizer)
        if not unrestored or (projections != self._projections and may_go_on):
            return
        self._dismissed.add(optimizer)
        protected = self._protected()
        if any(p.requires_grad and p in protected for p in parameters_of(optimizer)):
            cure = (
                "call gpm.attach(optimizer) for every new optimiser and for a copy of one, or "
                "gpm.restore_weights() after each step"
            )
        elif deepspeed.updates_any(optimizer, protected):
            cure = deepspeed.HOW_TO_ATTACH
        else:
            return
        warn(
            DriftWarning,
            f"this {type(optimizer).__name__} changes a model that a GPM protects, but is not "
            f"attached to it, so nothing is protected; {cure}",
        )

    def _protected(self) -> set[Tensor]:
        model, exclude = self.step.protected.model, self.step.protected.exclude
        shards = sharded_parameters(model)
        return {
            shards.get((module, name), parameter)
            for path, module in named_modules(model)
            for name, parameter in module.named_parameters(recurse=False)
            if not any(covers(pattern, joined(path, name)) for pattern in exclude)
        }
