"""`GPM`: a few lines that protect a model."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.optim import Optimizer

from gpm_fast._bases import settings
from gpm_fast._projection.choice import Chooser
from gpm_fast._training.attachment import Attachment, parameter_ids
from gpm_fast._training.findings import findings
from gpm_fast._training.guard import Guard
from gpm_fast._training.inventory import excludable_names
from gpm_fast._training.patterns import check_patterns, check_setting, setting_for
from gpm_fast._training.recording import Observer, Recording
from gpm_fast._training.report import Report, make_report
from gpm_fast._training.sharing import SharedGrowths

Threshold = float | Mapping[str, float]
MaxRank = int | Mapping[str, int | None] | None


class GPM:
    """Keeps a model's outputs on recorded inputs fixed while it learns from others.

    `threshold` is the share of each layer's input energy to protect, and `max_rank` caps a layer's
    basis; either may map name patterns to values. Modules that `exclude` names train freely.
    `method="auto"` is exact while all layers' statistics fit in `memory_budget` bytes.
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
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
        shared = settings.Settings(1.0, None, method, normalize, backend, memory_budget)
        self._settings = shared.checked()
        exclude = (exclude,) if isinstance(exclude, str) else tuple(exclude)
        check_patterns("exclude", exclude, excludable_names(model), "module or parameter")
        self._guard = Guard(model, exclude, backend)
        self._check_settings(threshold, max_rank)
        self._threshold = dict(threshold) if isinstance(threshold, Mapping) else threshold
        self._max_rank = dict(max_rank) if isinstance(max_rank, Mapping) else max_rank
        self._attachments: WeakKeyDictionary[Optimizer, Attachment] = WeakKeyDictionary()
        self._is_recording = False

    def attach(self, optimizer: Optimizer) -> Attachment:
        """Project before each of the optimiser's steps and restore after it, until `.remove()`."""
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"optimizer is a {type(optimizer).__name__}; expected a torch optimiser"
            )
        if parameter_ids(optimizer).isdisjoint(map(id, self._guard.model.parameters())):
            raise ValueError(
                "the optimiser holds none of this model's parameters, so its steps cannot be "
                "protected; was it made for another model, or for copies of the weights?"
            )
        self._guard.engage()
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
        if self._is_recording:
            raise RuntimeError("a recording is already running; record() cannot be nested")
        guard = self._guard
        guard.refresh()
        self._check_settings(1.0 if threshold is None else threshold, max_rank)
        inventory = guard.inventory
        for device in {site.weight.device for site in inventory.sites}:
            Chooser(self._settings.backend, device)  # one that cannot run says so before the work
        growths = self._growths(threshold, max_rank)
        recording = Recording(inventory.site_names())
        observer = Observer(growths, recording)
        self._is_recording = True
        try:
            with observer.watching(guard.model):
                yield recording
        finally:
            self._is_recording = False
        outcomes = growths.finish(without=observer.bypassed)
        for warning in findings(outcomes, observer.bypassed, inventory):
            warnings.warn(warning, stacklevel=3)
        guard.memory.commit(outcomes, observer.bypassed)
        guard.outdate_anchors()
        guard.engage()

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
        return make_report(self._guard.inventory, self._guard.memory)

    def describe(self) -> str:
        """Which kernel serves each protected layer, and why."""
        return self._guard.anchoring().projector.describe()

    def _check_settings(self, threshold: Threshold, max_rank: MaxRank) -> None:
        names = self._guard.inventory.site_names()
        check_setting("threshold", threshold, names, settings.check_threshold)
        check_setting("max_rank", max_rank, names, settings.check_max_rank)

    def _growths(self, threshold: Threshold | None, max_rank: MaxRank) -> SharedGrowths:
        wanted = {}
        for site in self._guard.inventory.sites:
            share = setting_for(site.names, self._threshold, settings.DEFAULT_THRESHOLD)
            cap = setting_for(site.names, self._max_rank, None)
            own = self._settings._replace(
                threshold=share if threshold is None else setting_for(site.names, threshold, share),
                max_rank=cap if max_rank is None else setting_for(site.names, max_rank, cap),
            )
            wanted[site] = (self._guard.memory.entry(site).basis, own)
        return SharedGrowths(wanted)

    def _detach(self, attachment: Attachment) -> None:
        for optimizer in [o for o, known in self._attachments.items() if known is attachment]:
            del self._attachments[optimizer]
            if not self._attachments:
                self._guard.disengage()
