"""`GPM`: a few lines that protect a model."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpm_fast._bases import settings
from gpm_fast._peers import Group, check_group
from gpm_fast._training import adoption, file, fsdp, state
from gpm_fast._training.attachment import Attachment, stepping_optimizer
from gpm_fast._training.batches import Forward, run_batches
from gpm_fast._training.coverage import Coverage
from gpm_fast._training.findings import findings
from gpm_fast._training.guard import Guard
from gpm_fast._training.inventory import excludable_names
from gpm_fast._training.patterns import check_patterns, check_setting, setting_for
from gpm_fast._training.ranks import running_together
from gpm_fast._training.recorder import Recorder, Wanted
from gpm_fast._training.recording import Observer, Recording
from gpm_fast._training.refusals import check_holds_model, check_model
from gpm_fast._training.report import Report, make_report
from gpm_fast._training.survival import Survival

Threshold = float | Mapping[str, float]
MaxRank = int | Mapping[str, int | None] | None


class GPM:
    """Keeps a model's outputs on recorded inputs fixed while it learns from others.

    `threshold` is the share of each layer's input energy to protect, and `max_rank` caps a layer's
    basis; either may map name patterns to values. Modules that `exclude` names train freely.
    `method="auto"` is exact while all layers' statistics fit in `memory_budget` bytes.
    Under torch.distributed the ranks of `process_group`, by default all, keep one memory.
    """

    def __init__(
        self,
        model: nn.Module,
        threshold: Threshold = settings.DEFAULT_THRESHOLD,
        max_rank: MaxRank = None,
        method: str = "auto",
        normalize: bool = False,
        exclude: str | Iterable[str] = (),
        backend: str | None = None,
        *,
        memory_budget: float = settings.DEFAULT_MEMORY_BUDGET,
        process_group: "Group | None" = None,
    ) -> None:
        check_group(process_group)
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
        shared = settings.Settings(1.0, None, method, normalize, backend, memory_budget)
        self._settings = shared.checked()
        exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        check_patterns("exclude", exclude, excludable_names(model), "module or parameter")
        self._guard = Guard(model, exclude, backend, process_group)
        self._check_settings(threshold, max_rank)
        self._threshold = dict(threshold) if isinstance(threshold, Mapping) else threshold
        self._max_rank = dict(max_rank) if isinstance(max_rank, Mapping) else max_rank
        self._attachments: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()
        self._is_recording = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy is attached to nothing."""
        return {name: value for name, value in vars(self).items() if name != "_attachments"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _attachments=WeakKeyDictionary())

    def attach(self, optimizer: Optimizer) -> Attachment:
        """Project before each of the optimiser's steps and restore after it, until `.remove()`."""
        optimizer = stepping_optimizer(optimizer)
        check_holds_model(optimizer, self._guard.model)
        self._guard.engage()
        self._guard.check_peers_remember()
        self._guard.settle_adapters()
        self._guard.agree_ahead()
        if optimizer not in self._attachments:
            self._attachments[optimizer] = Attachment(self._guard, optimizer, self._detach)
        return self._attachments[optimizer]

    @contextmanager
    def record(
        self, threshold: Threshold | None = None, max_rank: MaxRank = None
    ) -> Iterator[Recording]:
        """Protect the inputs that the model is run on in this block, in eval mode and without grad.

        The bases grow when the block ends; an exception leaves them as they were. `threshold` and
        `max_rank` override this object's for the one recording.
        """
        self._refuse_while_recording("record")
        guard = self._guard
        recorder = Recorder(guard, guard.peers, lambda: self._wanted(threshold, max_rank))
        with self._watching(recorder.observer) as recording:
            yield recording
        outcomes, bypassed, unplaced = recorder.finish()
        for warning in findings(outcomes, bypassed, guard.inventory, unplaced):
            warnings.warn(warning, stacklevel=3)
        guard.memory.commit(outcomes, bypassed)
        guard.outdate_anchors()
        guard.engage()
        guard.agree_ahead()

    def consolidate(
        self,
        batches: Iterable[Any],
        *,
        threshold: Threshold | None = None,
        max_rank: MaxRank = None,
        forward: Forward | None = None,
        progress: bool = True,
    ) -> None:
        """`record()` over a loader, whose batches are moved to the model's device.

        A dict is passed by keyword, and a tuple without its labels. For any other call, give
        `forward`, which takes a batch.
        """
        guard, bar = self._guard, "recording" if progress else None
        with self.record(threshold, max_rank) as recording:
            run_batches(guard.model, batches, forward, bar, guard.peers, recording)

    def coverage(
        self, batches: Iterable[Any], *, forward: Forward | None = None, progress: bool = True
    ) -> dict[str, float]:
        """For each layer that the batches reach, the share of their energy that is protected."""
        self._refuse_while_recording("coverage")
        guard = self._guard
        guard.refresh()
        bases = {site: guard.memory.entry(site).basis for site in guard.inventory.sites}
        coverage = Coverage(bases, self._settings.normalize)
        shards, peers = fsdp.sharded_parameters(guard.model), guard.peers
        observer = Observer(list(bases), coverage.add, shards, defers=peers.are_several)
        with self._watching(observer) as recording:
            bar = "coverage" if progress else None
            run_batches(guard.model, batches, forward, bar, peers, recording)
        peers.each(observer.raise_failure)
        return coverage.shares(peers)

    @property
    def bases(self) -> Mapping[str, Tensor]:
        """Each projected layer's d × k basis, by module name."""
        self._guard.refresh()
        memory, sites = self._guard.memory, self._guard.inventory.sites
        return MappingProxyType({n: memory.entry(site).basis for site in sites for n in site.names})

    def project_gradients(self) -> None:
        """The first half of a step: project the gradients, and drop those of what is held still."""
        if self._guard.memory.recordings:
            self._guard.engage()
            self._guard.begin_step(None)
            self._guard.confine_gradients(None)

    def restore_weights(self) -> None:
        """The second half: undo what the update did inside the protected subspaces."""
        self._guard.end_step(None)

    def reanchor(self) -> None:
        """Accept the weights as they now are, so that no restore undoes a change made by hand."""
        self._guard.engage()
        self._guard.outdate_anchors()
        self._guard.begin_step(None)  # for loops that only restore
        self._guard.outdate_anchors()

    def report(self) -> Report:
        """Each layer's used capacity, and what is held still or excluded. Print it."""
        self._guard.refresh()
        guard, kept = self._guard, {}
        if survival := guard.survival:
            kept = {
                n: survival.share(site.name) for site in guard.inventory.sites for n in site.names
            }
            for base, down, _ in guard.inventory.adapters:
                if (share := survival.share(down.name)) is not None:
                    kept[base.name] = share
        return make_report(state.capture(guard.memory, guard.inventory), kept)

    def track_gradients(self, enabled: bool = True) -> None:
        """Have each step measure the share of the gradient that survives, for the report."""
        self._guard.survival = Survival() if enabled else None

    def state_dict(self) -> dict[str, Any]:
        """The memory, as plain data and CPU tensors. The settings are not part of it."""
        return state.as_dict(self._state(), None)

    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        """Replace the memory. Without `strict`, layers that do not fit the model are left out."""
        self._adopt("the state dict", state.from_dict("the state dict", state_dict), strict)

    def save(self, path: file.FilePath, *, dtype: torch.dtype | None = None) -> None:
        """Write the memory file, atomically. `torch.bfloat16` halves it."""
        if dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"dtype is {dtype!r}; expected None, torch.float32 or torch.bfloat16")
        now = self._state()
        file.write_once(path, lambda: state.identity(now, dtype), lambda: state.as_dict(now, dtype))

    def load(self, path: file.FilePath, *, strict: bool = True) -> None:
        """Replace the memory by a file's, as `load_state_dict` does."""
        self._adopt(str(path), file.read(path), strict)

    def import_bases(self, bases: Sequence[Any] | Mapping[str, Any]) -> None:
        """Take d × k tensors or numpy arrays from elsewhere: by name, or in the layers' order."""
        self._refuse_while_recording("import_bases")
        guard = self._guard
        guard.refresh()
        guard.memory.entries |= adoption.imported(bases, guard.inventory, guard.memory)
        guard.memory.recordings += 1
        self._follow_new_memory()

    def describe(self) -> str:
        """Which kernel serves each protected layer, and why."""
        return self._guard.anchoring().projector.describe() or "no layer is protected yet"

    def _state(self) -> state.State:
        self._guard.refresh()
        return state.capture(self._guard.memory, self._guard.inventory)

    def _adopt(self, source: str, found: state.State, strict: bool) -> None:
        self._refuse_while_recording("load")
        guard = self._guard
        guard.refresh()
        guard.memory = adoption.loaded(source, found, guard.inventory, guard.memory, strict)
        self._follow_new_memory()

    def _follow_new_memory(self) -> None:
        self._guard.outdate_anchors()
        self._guard.engage()
        if self._attachments:  # under DDP's Join, a rank may never reach the next step
            self._guard.check_peers_remember()
            self._guard.agree_ahead()

    @contextmanager
    def _watching(self, observer: Observer) -> Iterator[Recording]:
        guard, self._is_recording = self._guard, True
        try:
            with (
                running_together(guard.peers, guard.model, guard.inventory),
                observer.watching(guard.model) as recording,
            ):
                yield recording
        finally:
            self._is_recording = False

    def _refuse_while_recording(self, name: str) -> None:
        if self._is_recording:
            raise RuntimeError(f"a recording is running, and {name}() cannot be nested in it")

    def _check_settings(self, threshold: Threshold, max_rank: MaxRank) -> None:
        names = self._guard.inventory.site_names()
        check_setting("threshold", threshold, names, settings.check_threshold)
        check_setting("max_rank", max_rank, names, settings.check_max_rank)

    def _wanted(self, threshold: Threshold | None, max_rank: MaxRank) -> Wanted:
        self._guard.refresh()
        self._check_settings(1.0 if threshold is None else threshold, max_rank)
        check_model(self._guard.model)
        wanted = {}
        for site in self._guard.inventory.sites:
            share = setting_for(site.names, self._threshold, settings.DEFAULT_THRESHOLD)
            cap = setting_for(site.names, self._max_rank, None)
            own = self._settings._replace(
                threshold=share if threshold is None else setting_for(site.names, threshold, share),
                max_rank=cap if max_rank is None else setting_for(site.names, max_rank, cap),
            )
            wanted[site] = (self._guard.memory.entry(site).basis, own)
        return wanted

    def _detach(self, attachment: Attachment) -> None:
        for optimizer in [o for o, known in self._attachments.items() if known is attachment]:
            del self._attachments[optimizer]
            if not self._attachments:
                self._guard.disengage()
