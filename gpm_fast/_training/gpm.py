"""`GPM`: a few lines that protect a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from types import MappingProxyType
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpm_fast._backends.select import requested_backend
from gpm_fast._bases import settings
from gpm_fast._distributed.group import Description, Group, check_alike
from gpm_fast._memory import file
from gpm_fast._memory.format import State, as_dict, capture, from_dict, identity
from gpm_fast._memory.load import imported, loaded
from gpm_fast._memory.memory import (
    MaxRank,
    MemorySettings,
    Threshold,
    check_for_layers,
    warn_of_losses,
)
from gpm_fast._memory.report import Report, bytes_by_device, make_report
from gpm_fast._model.names import check_patterns, setting_for
from gpm_fast._model.scan import excludable_names
from gpm_fast._model.tokens import NewTokens
from gpm_fast._recording.batches import Forward, run_batches
from gpm_fast._recording.coverage import Coverage
from gpm_fast._recording.hooks import Observer, Recording
from gpm_fast._recording.private import PrivateRehearsal, PrivateSession
from gpm_fast._recording.session import RecordingSession, Request
from gpm_fast._training.attachments import Attachments
from gpm_fast._training.gradient_stats import GradientStats
from gpm_fast._training.optimizer_hooks import Attachment
from gpm_fast._training.protected_model import ProtectedModel
from gpm_fast._training.step import ProtectedStep
from gpm_fast._warnings import CoverageWarning, warn

_Init = TypeVar("_Init", bound=Callable[..., None])


def _noting_what_is_given(init: _Init) -> _Init:
    """Tell a constructor which arguments it was given, since one may equal its default."""

    @wraps(init)
    def noting(self: "GPM", *args: Any, **kwargs: Any) -> None:
        self._given = inspect.signature(init).bind(self, *args, **kwargs).arguments
        init(self, *args, **kwargs)

    return cast(_Init, noting)


class GPM:
    """Keeps a model's outputs on recorded inputs fixed while it learns from others.

    `threshold` is the share of each layer's input energy to protect, and `max_rank` caps a layer's
    basis; either may map name patterns to values. Modules that `exclude` names train freely.
    `new_tokens` names rows of the embedding that learn, as rows added after a recording do.
    `method="auto"` is exact while that is quick and all statistics fit in `memory_budget` bytes.
    With `rebalance`, a basis holds the strongest directions of all tasks, and so never fills up;
    that is the default under a `max_rank`. Settings that are not given follow a loaded memory.
    Under torch.distributed the processes of `process_group`, by default all, keep one memory.
    """

    _given: dict[str, Any]  # These settings win over those of a loaded memory.

    @_noting_what_is_given
    def __init__(
        self,
        model: nn.Module,
        threshold: Threshold = settings.DEFAULT_THRESHOLD,
        max_rank: MaxRank = None,
        method: str = "auto",
        normalize: bool = True,
        exclude: str | Iterable[str] = (),
        backend: str | None = None,
        *,
        memory_budget: float = settings.DEFAULT_MEMORY_BUDGET,
        process_group: "Group | None" = None,
        rebalance: bool | None = None,
        new_tokens: NewTokens = (),
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
        own = MemorySettings(threshold, max_rank, method, normalize, memory_budget, rebalance)
        self._given = {n: v for n, v in own.checked()._asdict().items() if n in self._given}
        if rebalance is None:
            self._given.pop("rebalance", None)
        requested_backend(backend)
        self._backend = backend
        exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        check_patterns("exclude", exclude, excludable_names(model), "module or parameter")
        self._protected = ProtectedModel(model, exclude, new_tokens, process_group)
        check_for_layers(self._protected.scan, threshold, max_rank)
        self._step = ProtectedStep(self._protected, backend)
        self._attachments = Attachments(self._step)
        self._is_recording = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_is_recording": False}

    def attach(self, optimizer: Optimizer) -> Attachment:
        """Project before each of the optimiser's steps and restore after it, until `.remove()`."""
        return self._attachments.attach(optimizer)

    @contextmanager
    def record(
        self, threshold: Threshold | None = None, max_rank: MaxRank = None, *, weight: float = 1.0
    ) -> Iterator[Recording]:
        """Protect the inputs that the model is run on in this block, in eval mode and without grad.

        The bases grow when the block ends; an exception leaves them as they were. `threshold` and
        `max_rank` override this object's for the one recording. `weight` is how much the task
        counts when the memory is rebalanced or shrunk.
        """
        with self._session(threshold, max_rank, weight, None) as session:
            yield session.observer.recording

    def consolidate(
        self,
        batches: Iterable[Any],
        *,
        threshold: Threshold | None = None,
        max_rank: MaxRank = None,
        weight: float = 1.0,
        epsilon: float | None = None,
        delta: float | None = None,
        forward: Forward | None = None,
        progress: bool = True,
    ) -> None:
        """Record a loader's batches, which are moved to the model's device.

        A dict is passed by keyword, and a tuple without its labels. For any other call, give
        `forward`, which takes a batch.

        With `epsilon` and `delta`, what this adds to the memory is differentially private for each
        row of a batch, given the model. Weights trained on the same rows need their own guarantee.
        """
        model, processes = self._protected.model, self._protected.processes
        privacy = None if epsilon is None and delta is None else (epsilon, delta)
        with self._session(threshold, max_rank, weight, privacy) as session:
            bar, recording = "recording" if progress else None, session.observer.recording
            run_batches(
                model, session.checked(batches), forward, bar, processes, recording, session.calls
            )

    def shrink(self, max_rank: MaxRank) -> None:
        """Drop each layer's weakest directions beyond `max_rank`. This needs no data.

        Later recordings keep to this object's own `max_rank`. All processes must call this.
        """
        self._refuse_while_recording("shrink")
        self._step.finish_open_step()
        self._step.settle()
        protected, processes = self._protected, self._protected.processes
        scan, _ = protected.rescan()
        processes.each(lambda: check_for_layers(scan, 1.0, max_rank))
        caps = {site: setting_for(site.names, max_rank, None) for site in scan.sites}
        own = {site.label: Description({"max_rank": cap}) for site, cap in caps.items()}
        check_alike(processes, processes.each(lambda: own))
        protected.compare_with_seal().warn_of_drift()
        if (memory := protected.memory.shrunk(caps)) is not protected.memory:
            warn_of_losses(protected.memory, memory, scan)
            self._attachments.replace_memory(memory)

    def coverage(
        self, batches: Iterable[Any], *, forward: Forward | None = None, progress: bool = True
    ) -> dict[str, float]:
        """Return, for each layer that the batches reach, the protected share of their energy."""
        self._refuse_while_recording("coverage")
        (scan, memory), processes = self._protected.current(), self._protected.processes
        coverage = Coverage(memory.bases(scan), self._settings.normalize)
        observer = Observer(scan, coverage.add, processes)
        with self._watching(observer) as recording:
            bar = "coverage" if progress else None
            run_batches(self._protected.model, batches, forward, bar, processes, recording)
        processes.each(observer.raise_failure)
        return coverage.shares(processes)

    @property
    def bases(self) -> Mapping[str, Tensor]:
        """Each recorded layer's d × k basis, by module name."""
        scan, memory = self._protected.current()
        return MappingProxyType({n: m for s, m in memory.bases(scan).items() for n in s.names})

    def project_gradients(self) -> None:
        """Begin a step: project the gradients, and drop those of what is held still."""
        if self._protected.memory.recordings:
            self._step.leave_masters("project_gradients")
            self._attachments.note_manual_call(restores=False)
            self._step.follow_model()
            self._step.begin()
            with self._attachments.projecting_by_hand():
                self._step.project(self._step.select())

    def restore_weights(self) -> None:
        """End a step: undo what the update, or your own code, did to all that is protected."""
        if self._protected.memory.recordings:
            self._step.leave_masters("restore_weights")
            self._attachments.note_manual_call(restores=True)
            self._step.restore_all()

    def reanchor(self) -> None:
        """Accept the weights as they now are, so that no restore undoes a change made by hand."""
        self._attachments.reanchor()

    def verify(self) -> dict[str, float]:
        """Return how far each protected layer, held parameter and buffer has drifted.

        A drift is relative, and counts from the last recording or `reanchor()`. One that rounding
        cannot explain gives a `DriftWarning`. With a sharded model all processes must call this.
        """
        self._step.settle(may_be_alone=not self._step.scan.is_sharded)
        scan, memory = self._protected.rescan()
        if not memory.recordings:
            cure = "record or load one"
            warn(CoverageWarning, f"the memory is empty, so nothing is protected; {cure}")
        (found := self._protected.compare_with_seal()).warn_of_drift()
        memory.seal.warn_of_unchecked(scan)
        return found.drifts

    def report(self) -> Report:
        """Return each layer's used capacity, and what is held still or excluded. Print it."""
        scan, memory = self._protected.current()
        in_memory = bytes_by_device([*self._protected.memory.tensors(), *self._step.kept_tensors()])
        shares = self._step.stats.shares(scan)
        return make_report(capture(memory, scan, self._settings), shares, in_memory)

    def track_gradients(self, enabled: bool = True) -> None:
        """Have each step measure the share of the gradient that survives, for the report."""
        self._step.stats = GradientStats(enabled)

    def state_dict(self) -> dict[str, Any]:
        """Return the memory and its settings as plain data and CPU tensors."""
        self._settle_for_checkpoint()
        scan, memory = self._protected.current()
        return as_dict(capture(memory, scan, self._settings))

    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        """Replace the memory. Without `strict`, layers that do not fit the model are left out."""
        self._load("the state dict", from_dict("the state dict", state_dict), strict)

    def save(self, path: file.FilePath, *, dtype: torch.dtype | None = None) -> None:
        """Write the memory file, atomically and for its owner alone. `torch.bfloat16` halves it.

        Data that was recorded without `epsilon` can be read from the file, so guard it likewise.
        """
        if dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"dtype is {dtype!r}; expected None, torch.float32 or torch.bfloat16")
        scan, memory = self._protected.current()
        self._settle_for_checkpoint()
        found = None if scan.is_sharded else memory.compared(scan)
        state = capture(replace(memory, seal=found.seal) if found else memory, scan, self._settings)
        file.write_once(path, lambda: identity(state, dtype), lambda: as_dict(state, dtype))
        if found:  # This comes last, since as an error it would lose the file.
            found.warn_of_drift()

    def load(self, path: file.FilePath, *, strict: bool = True) -> None:
        """Replace the memory by a file's, or by the one in a checkpoint's folder."""
        self._load(str(path), file.read(path), strict)

    def import_bases(self, bases: Sequence[Any] | Mapping[str, Any]) -> None:
        """Take d × k tensors or numpy arrays from elsewhere: by name, or in the layers' order."""
        self._refuse_while_recording("import_bases")
        self._step.settle()
        self._protected.rescan()
        self._protected.compare_with_seal().warn_of_drift()
        self._attachments.replace_memory(
            imported(bases, self._protected.scan, self._protected.memory)
        )

    def describe(self) -> str:
        """Return whether the whole step is fused, and which kernel serves each layer and why."""
        self._attachments.forecast_fusion()
        return self._step.describe() or "no layer is protected yet"

    @property
    def _settings(self) -> MemorySettings:
        return self._protected.memory.settings.overridden(self._given)

    def _rehearse(
        self,
        batches: Iterable[Any],
        forward: Forward | None,
        privacy: tuple[object, object] | None,
        progress: bool,
    ) -> None:
        """Raise what a recording of these batches would raise, and keep nothing of them."""
        protected, kind = self._protected, PrivateRehearsal if privacy else RecordingSession
        request = Request(self._settings, self._backend, None, None, 1.0, privacy)
        session = kind(processes := protected.processes, protected.checked_rescan, request)
        with self._watching(session.observer) as recording:
            bar = "trying the recording" if progress else None
            run_batches(protected.model, batches, forward, bar, processes, recording, session.calls)
        processes.each(session.observer.raise_failure)
        if isinstance(session, PrivateRehearsal):
            session.checked_closings()

    def _settle_for_checkpoint(self) -> None:
        """Do only what leaves a checkpoint whole, in whichever order its files are written."""
        if not self._step.scan.is_sharded:
            self._step.settle(for_checkpoint=True, may_be_alone=True)

    def _load(self, source: str, state: State, strict: bool) -> None:
        self._refuse_while_recording("load")
        memory = loaded(source, state, *self._protected.rescan(), strict)
        self._attachments.replace_memory(memory, is_loaded=True)

    @contextmanager
    def _session(
        self,
        threshold: Threshold | None,
        max_rank: MaxRank,
        weight: float,
        privacy: tuple[object, object] | None,
    ) -> Iterator[RecordingSession]:
        self._refuse_while_recording("record")
        self._step.finish_open_step()
        self._step.settle()
        protected, kind = self._protected, PrivateSession if privacy else RecordingSession
        request = Request(self._settings, self._backend, threshold, max_rank, weight, privacy)
        session = kind(protected.processes, protected.checked_rescan, request)
        protected.compare_with_seal().warn_of_drift()
        with self._watching(session.observer):
            yield session
        memory, postponed = session.finish(
            protected.memory, ends_task=self._attachments.has_stepped
        )
        self._attachments.replace_memory(memory)
        self._attachments.postponed += postponed

    @contextmanager
    def _watching(self, observer: Observer) -> Iterator[Recording]:
        self._is_recording = True
        try:
            with observer.watching() as recording:
                yield recording
        finally:
            self._is_recording = False

    def _refuse_while_recording(self, name: str) -> None:
        if self._is_recording:
            raise RuntimeError(f"a recording is running, and {name}() cannot be nested in it")
