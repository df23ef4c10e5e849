"""`GPM`: a few lines that protect a model."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from types import MappingProxyType
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpm_fast._backends.select import requested_backend
from gpm_fast._bases import settings
from gpm_fast._distributed.group import Group, Processes, SharedGroup
from gpm_fast._distributed.replicas import Description, check_alike
from gpm_fast._memory import anchors, file, seal
from gpm_fast._memory.format import State, as_dict, capture, from_dict, identity
from gpm_fast._memory.load import imported, loaded
from gpm_fast._memory.memory import (
    MaxRank,
    Memory,
    MemorySettings,
    Threshold,
    check_for_layers,
    warn_of_losses,
)
from gpm_fast._memory.report import Report, bytes_by_device, make_report
from gpm_fast._memory.tolerances import product_tolerance
from gpm_fast._model.patterns import check_patterns, setting_for
from gpm_fast._model.scan import ModelScan, classify, excludable_names, scan_model
from gpm_fast._model.tokens import NewTokens, named_rows
from gpm_fast._recording.batches import Forward, run_batches
from gpm_fast._recording.coverage import Coverage
from gpm_fast._recording.hooks import Observer, Recording
from gpm_fast._recording.session import RecordingSession, Request
from gpm_fast._training.gradient_stats import GradientStats
from gpm_fast._training.module_hooks import ModuleHooks
from gpm_fast._training.optimizer_hooks import Attachment, OptimizerWatch
from gpm_fast._training.optimizers import (
    check_fp16_eps,
    check_holds_model,
    check_model,
    is_state_init_step,
    stepping_optimizer,
)
from gpm_fast._training.step import ProtectedStep, Selection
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
        self._group = SharedGroup(process_group)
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
        self._model, self._exclude = model, exclude
        self._memory = Memory()
        self._new_tokens = named_rows(model, new_tokens)
        self._scan = classify(scan_model(model, exclude), new_tokens=self._new_tokens)
        check_for_layers(self._scan, threshold, max_rank)
        self._stats = GradientStats()
        self._is_unverified = False  # The next step must see to the seal, as after a load.
        self._start_unattached()

    def _start_unattached(self) -> None:
        """Make the state that a copy does not inherit."""
        self._step: ProtectedStep | None = None
        self._attachments: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()
        self._module_hooks = ModuleHooks()
        self._watch = OptimizerWatch(self._model, self._exclude)
        self._parameter_ids: list[int] = []  # The model had these at the last update.
        self._embedding_sizes: dict[str, int] = {}  # Its embeddings had this many rows.
        self._step_tolerance = 0.0  # The seal allows for steps at this precision.
        self._is_recording = False

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what ties this object to hooks, so that a copy is attached to nothing."""
        return vars(self) | dict.fromkeys(["_step", "_attachments", "_module_hooks", "_watch"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_unattached()
        self._watch.expect_attachment(self._memory.recordings > 0)

    def attach(self, optimizer: Optimizer) -> Attachment:
        """Project before each of the optimiser's steps and restore after it, until `.remove()`."""
        optimizer = stepping_optimizer(optimizer)
        check_holds_model(optimizer, self._model)
        check_fp16_eps(optimizer)
        step = self._update()
        self._check_all_remember()
        if self._memory.recordings:
            step.prepare(self._processes)
        attachment = self._attachments.get(optimizer)
        if attachment is None:
            self._watch.note_attached(optimizer)
            attachment = self._attachments[optimizer] = Attachment(self, optimizer)
        if self._memory.recordings:
            attachment._introduce(step)
        return attachment

    @contextmanager
    def record(
        self, threshold: Threshold | None = None, max_rank: MaxRank = None, *, weight: float = 1.0
    ) -> Iterator[Recording]:
        """Protect the inputs that the model is run on in this block, in eval mode and without grad.

        The bases grow when the block ends; an exception leaves them as they were. `threshold` and
        `max_rank` override this object's for the one recording. `weight` is how much the task
        counts when the memory is rebalanced or shrunk.
        """
        self._refuse_while_recording("record")
        self._finish_open_step()
        request = Request(self._settings, self._backend, threshold, max_rank, weight)
        session = RecordingSession(self._processes, self._start_recording, request)
        self._check_seal()
        with self._watching(session.observer) as recording:
            yield recording
        self._replace_memory(session.finish(self._memory), reseal=True)

    def consolidate(
        self,
        batches: Iterable[Any],
        *,
        threshold: Threshold | None = None,
        max_rank: MaxRank = None,
        weight: float = 1.0,
        forward: Forward | None = None,
        progress: bool = True,
    ) -> None:
        """Record a loader's batches, which are moved to the model's device.

        A dict is passed by keyword, and a tuple without its labels. For any other call, give
        `forward`, which takes a batch.
        """
        with self.record(threshold, max_rank, weight=weight) as recording:
            bar = "recording" if progress else None
            run_batches(self._model, batches, forward, bar, self._processes, recording)

    def shrink(self, max_rank: MaxRank) -> None:
        """Drop each layer's weakest directions beyond `max_rank`. This needs no data.

        Later recordings keep to this object's own `max_rank`. All processes must call this.
        """
        self._refuse_while_recording("shrink")
        self._finish_open_step()
        self._scan, self._memory = self._current()
        self._processes.each(lambda: check_for_layers(self._scan, 1.0, max_rank))
        caps = {site: setting_for(site.names, max_rank, None) for site in self._scan.sites}
        own = {site.label: Description({"max_rank": cap}) for site, cap in caps.items()}
        check_alike(self._processes, self._processes.each(lambda: own))
        self._check_seal()
        if (memory := self._memory.shrunk(caps)) is not self._memory:
            warn_of_losses(self._memory, memory, self._scan)
            self._replace_memory(memory, reseal=True)

    def coverage(
        self, batches: Iterable[Any], *, forward: Forward | None = None, progress: bool = True
    ) -> dict[str, float]:
        """Return, for each layer that the batches reach, the protected share of their energy."""
        self._refuse_while_recording("coverage")
        (scan, memory), processes = self._current(), self._processes
        coverage = Coverage(memory.bases(scan), self._settings.normalize)
        observer = Observer(scan, coverage.add, processes)
        with self._watching(observer) as recording:
            bar = "coverage" if progress else None
            run_batches(self._model, batches, forward, bar, processes, recording)
        processes.each(observer.raise_failure)
        return coverage.shares(processes)

    @property
    def bases(self) -> Mapping[str, Tensor]:
        """Each recorded layer's d × k basis, by module name."""
        scan, memory = self._current()
        return MappingProxyType({n: m for s, m in memory.bases(scan).items() for n in s.names})

    def project_gradients(self) -> None:
        """Begin a step: project the gradients, and drop those of what is held still."""
        if self._memory.recordings:
            self._follow_parameters()
            self._watch.note_manual_call(restores=False)
            step = self._begin_step(None)
            self._project(step, step.select())

    def restore_weights(self) -> None:
        """End a step: undo what the update, or your own code, did to all that is protected."""
        if self._memory.recordings:
            self._watch.note_manual_call(restores=True)
            (self._step or self._update()).restore_all()
            if self._is_resized():  # No restore can put back an embedding of another size.
                self._check_seal()

    def reanchor(self) -> None:
        """Accept the weights as they now are, so that no restore undoes a change made by hand."""
        self._scan, memory = self._current()
        self._memory = anchors.dropped(memory, self._scan)
        step = self._update(reseal=self._memory.recordings > 0)
        self._is_unverified = False
        step.invalidate()
        if self._memory.recordings:
            self._module_hooks.loaded.clear()
            self._watch.note_manual_call(restores=True)
            self._project(step, ())  # A loop that only restores needs its anchors now.
            step.is_open = False

    def verify(self) -> dict[str, float]:
        """Return how far each protected layer, held parameter and buffer has drifted.

        A drift is relative, and counts from the last recording or `reanchor()`. One that rounding
        cannot explain gives a `DriftWarning`. With a sharded model all processes must call this.
        """
        if not self._memory.recordings:
            warn(
                CoverageWarning, "the memory is empty, so nothing is protected; record or load one"
            )
        scan, drifts = self._check_seal()
        seal.warn_of_unchecked(self._memory.seal or {}, scan)
        return drifts

    def report(self) -> Report:
        """Return each layer's used capacity, and what is held still or excluded. Print it."""
        scan, memory = self._current()
        in_memory = bytes_by_device(
            [*self._memory.tensors(), *(self._step.kept_tensors() if self._step else ())]
        )
        return make_report(
            capture(memory, scan, self._settings), self._stats.shares(scan), in_memory
        )

    def track_gradients(self, enabled: bool = True) -> None:
        """Have each step measure the share of the gradient that survives, for the report."""
        self._stats.__init__(enabled)  # type: ignore[misc]

    def state_dict(self) -> dict[str, Any]:
        """Return the memory and its settings as plain data and CPU tensors."""
        scan, memory = self._current()
        return as_dict(capture(memory, scan, self._settings))

    def load_state_dict(self, state_dict: Mapping[str, Any], *, strict: bool = True) -> None:
        """Replace the memory. Without `strict`, layers that do not fit the model are left out."""
        self._load("the state dict", from_dict("the state dict", state_dict), strict)

    def save(self, path: file.FilePath, *, dtype: torch.dtype | None = None) -> None:
        """Write the memory file, atomically and for its owner alone. `torch.bfloat16` halves it.

        The recorded data can be read from the file, so guard it as you guard that data.
        """
        if dtype not in (None, torch.float32, torch.bfloat16):
            raise ValueError(f"dtype is {dtype!r}; expected None, torch.float32 or torch.bfloat16")
        scan, memory = self._current()
        found = seal.Comparison({}, [], {})
        if memory.seal and not scan.is_sharded:
            found = seal.compare(memory.seal, scan, memory.bases(scan), memory.entries)
            memory = replace(memory, seal=found.seal)
        state = capture(memory, scan, self._settings)
        file.write_once(path, lambda: identity(state, dtype), lambda: as_dict(state, dtype))
        seal.warn_of_drift(found, scan)  # As an error, it would lose the file.

    def load(self, path: file.FilePath, *, strict: bool = True) -> None:
        """Replace the memory by a file's, or by the one in a checkpoint's folder."""
        self._load(str(path), file.read(path), strict)

    def import_bases(self, bases: Sequence[Any] | Mapping[str, Any]) -> None:
        """Take d × k tensors or numpy arrays from elsewhere: by name, or in the layers' order."""
        self._refuse_while_recording("import_bases")
        self._scan, self._memory = self._current()
        memory = imported(bases, self._scan, self._memory)
        self._check_seal()
        self._replace_memory(memory, reseal=True)

    def describe(self) -> str:
        """Return whether the whole step is fused, and which kernel serves each layer and why."""
        step = self._step or ProtectedStep(*self._current(), self._backend, self._stats)
        for attachment in self._attachments.values():
            attachment._forecast(step)
        return step.describe() or "no layer is protected yet"

    @property
    def _settings(self) -> MemorySettings:
        return self._memory.settings.overridden(self._given)

    @property
    def _processes(self) -> Processes:
        """The group's processes, looked up at each use, since a Trainer starts them late."""
        return Processes(self._group.group)

    def _current(self, memory: Memory | None = None) -> tuple[ModelScan, Memory]:
        """Find the modules by name again, since users replace heads and add adapters."""
        memory = memory or self._memory
        facts = (memory.bypassed, memory.recorded(), memory.embedding_sizes, self._new_tokens)
        scan = classify(scan_model(self._model, self._exclude), *facts)
        return scan, memory.following(self._scan.sites, scan.sites)

    def _compare(self) -> tuple[ModelScan, seal.Comparison]:
        """Compare with the seal, and have it allow from now on for any cast that it finds."""
        if not self._memory.seal:
            return self._scan, seal.Comparison({}, [], {})
        scan, memory = self._current()
        found = seal.compare(memory.seal or {}, scan, memory.bases(scan), memory.entries)
        self._memory = replace(self._memory, seal=found.seal)
        return scan, found

    def _check_seal(self) -> tuple[ModelScan, dict[str, float]]:
        scan, found = self._compare()
        seal.warn_of_drift(found, scan)
        return scan, found.drifts

    def _project(
        self, step: ProtectedStep, selection: Selection, optimizer: Optimizer | None = None
    ) -> None:
        taken = step.project(selection, self._processes, self._memory)
        # The weights of a rehearsal are about to be replaced by a checkpoint's.
        if taken and not (optimizer and is_state_init_step(optimizer)):
            self._memory = anchors.with_anchors(self._memory, taken)
        # After the update, nothing would show that the weights had been cast to half and back.
        if step.may_have_been_cast and not step.scan.is_sharded:
            self._compare()

    def _update(self, new: Memory | None = None, *, reseal: bool = False) -> ProtectedStep:
        """Bring the scan, the memory, the step and the hooks up to date: all of them, or none."""
        check_model(self._model)
        scan, memory = self._current(new)
        if reseal:
            memory = replace(memory, seal=seal.take_seal(scan, memory.bases(scan)))
        elif memory.seal:
            memory = replace(memory, seal=seal.without_new_rows(memory.seal, scan))
        step = self._step
        if new or not (step and step.serves(scan, memory)):
            step = ProtectedStep(scan, memory, self._backend, self._stats)
        before = (self._scan, self._memory, self._step)
        try:
            self._scan, self._memory, self._step = scan, memory, step
            self._module_hooks.install(scan if memory.recordings else None)
            self._watch.expect_attachment(memory.recordings > 0, anew=new is not None)
        except BaseException:
            self._scan, self._memory, self._step = before
            self._module_hooks.install(self._scan if self._memory.recordings else None)
            raise
        self._parameter_ids = _parameter_ids(self._model)
        self._embedding_sizes = scan.tokens.sizes()
        self._step_tolerance = 0.0
        self._is_unverified |= seal.needs_completing(memory.seal or {}, scan)
        return step

    def _count_as_added(self, embedding: Tensor, first_row: int) -> None:
        """Let an embedding's rows from this one on learn, as if they came after the recording."""
        tables, sizes = self._scan.tokens.tables, self._memory.embedding_sizes
        own = {n: min(first_row, sizes[n]) for n in sizes if tables.get(n) is embedding}
        self._update(replace(self._memory, embedding_sizes={**sizes, **own}))

    def _follow_parameters(self) -> None:
        """Scan the model again if a parameter has been added, removed or replaced."""
        if _parameter_ids(self._model) != self._parameter_ids:
            self._update()

    def _is_resized(self) -> bool:
        """Return whether an embedding has a new size, which its parameter's id does not show."""
        return self._scan.tokens.sizes() != self._embedding_sizes

    def _replace_memory(self, memory: Memory, *, reseal: bool) -> None:
        if reseal:
            memory = anchors.carried(self._memory, memory, self._scan)
        step = self._update(memory, reseal=reseal)
        self._is_unverified = not reseal
        if self._attachments and memory.recordings:
            # Under DDP's Join a process may never reach the next step, so they agree now.
            self._check_all_remember()
            if not step.scan.adapters:  # Adapters are not prepared until they train.
                step.prepare(self._processes)
            for attachment in self._attachments.values():
                attachment._align(step)

    def _begin_step(self, optimizer: Optimizer | None) -> ProtectedStep:
        """Return the step, after telling it of loaded weights and seeing to the seal."""
        step = self._step
        if not step or self._is_resized():
            step = self._update()
        if self._module_hooks.loaded:
            step.invalidate(self._module_hooks.loaded)
            self._module_hooks.loaded.clear()
        # A checkpoint loader makes the optimiser's state by a step before it loads the weights.
        if self._is_unverified and not (optimizer and is_state_init_step(optimizer)):
            self._is_unverified = False
            if sealed := self._memory.seal:
                sealed = seal.completed(sealed, self._scan, self._memory.bases(self._scan))
                self._memory = replace(self._memory, seal=sealed)
                self._check_seal()
            else:
                step = self._update(reseal=True)
            if step.anchors:
                step.invalidate()
        if (tolerance := product_tolerance()) > self._step_tolerance and self._memory.seal:
            names = dict.fromkeys(seal.reading_names(self._scan.site_names()), tolerance)
            self._memory = replace(self._memory, seal=seal.widened(self._memory.seal, names))
            self._step_tolerance = tolerance
        return step

    def _finish_open_step(self) -> None:
        """Restore after a step that was cut short, so that its drift is not recorded for good."""
        if self._step and self._step.is_open and not self._module_hooks.loaded:
            self._project(self._step, ())
            self._step.is_open = False

    def _load(self, source: str, state: State, strict: bool) -> None:
        self._refuse_while_recording("load")
        self._scan, self._memory = self._current()
        self._replace_memory(loaded(source, state, self._scan, self._memory, strict), reseal=False)

    def _check_all_remember(self) -> None:
        """Refuse a process with no memory, which would step freely while the others wait for it."""
        own = {"the model": Description({"recordings": self._memory.recordings})}
        check_alike(self._processes, self._processes.each(lambda: own))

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

    def _start_recording(self) -> tuple[ModelScan, Memory]:
        self._scan, self._memory = self._current()
        check_model(self._model)
        return self._scan, self._memory

    def _detach(self, attachment: Attachment) -> None:
        for optimizer in [o for o, known in self._attachments.items() if known is attachment]:
            del self._attachments[optimizer]
            self._watch.note_removed(optimizer)
            if not self._attachments:  # Without the hooks a load would go unseen, so all is let go.
                if not self._scan.is_sharded:
                    self._finish_open_step()
                self._module_hooks.install(None)
                self._step, self._parameter_ids = None, []


def _parameter_ids(model: nn.Module) -> list[int]:
    """Leave out offloaded parameters, which are new objects after every call."""
    return [id(parameter) for parameter in model.parameters() if not parameter.is_meta]
