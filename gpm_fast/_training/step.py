"""`ProtectedStep`: project the gradients before an update, and restore the weights after it."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from gpm_fast._backends.precision import is_capturing, matmul_precision
from gpm_fast._backends.select import requested_backend
from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.dtensor import Term
from gpm_fast._memory import anchors
from gpm_fast._memory.memory import Memory
from gpm_fast._memory.seal import Seal, reading_names
from gpm_fast._memory.tolerances import FULL_TOLERANCE, PRODUCT_TOLERANCES, tolerance_of_values
from gpm_fast._model.scan import ModelScan, classify, fingerprint
from gpm_fast._model.sharding import placement_of
from gpm_fast._model.sites import ProtectedTensor, Site
from gpm_fast._projection.plan import Anchor
from gpm_fast._training import lora
from gpm_fast._training.backlog import MOST_UNRESTORED_STEPS, Backlogs
from gpm_fast._training.batched import NewRows, Stack
from gpm_fast._training.changes import AnchorsByTensor, ChangeTracker, moved_parts, warn_of_repeats
from gpm_fast._training.description import Fusion, describe_step
from gpm_fast._training.gradient_stats import GradientStats
from gpm_fast._training.module_hooks import ModuleHooks
from gpm_fast._training.optimizers import check_model
from gpm_fast._training.protected_model import ProtectedModel
from gpm_fast._training.protections import (
    Bases,
    HeldTensors,
    Protection,
    Subspaces,
    Tensors,
    local_values,
)

Selection = Sequence[ProtectedTensor]
"""The parameters that an update may move."""

_SECONDS_TO_MEET = 2.0  # A replica that would settle waits so long for the others.


class ProtectedStep:
    """Applies the memory to the model, and owns all that decides whether the anchors are valid.

    A weight that was changed between steps is anchored as it then is, so that no restore undoes a
    merge or a load. Anchoring all weights at every step would let rounding pile up in bf16.
    """

    def __init__(self, protected: ProtectedModel, backend: str | None) -> None:
        self.protected, self._backend, self.stats = protected, backend, GradientStats()
        self._hooks = ModuleHooks()
        self._is_verified = False  # Otherwise the next step checks the seal, as after a load.
        self._is_under_way = False  # It is set from `begin` until `restore`.
        # Within a step, this is told of the weights whose gradients are about to be projected.
        self.before_projection: Callable[[Iterable[Tensor]], None] | None = None
        self._precision = ""  # The seal allows for steps at this precision.
        self._embeddings: list[tuple[Tensor, int]] = []  # Each had this many rows at the update.
        self._fingerprint: object = None  # It is None while the step is released.
        self._start(replace(protected.scan, tensors=(), sites=(), adapters=()), Memory())

    def __reduce__(self) -> tuple[object, ...]:
        """Start a copy anew, since it has none of the hooks."""
        return ProtectedStep, (self.protected, self._backend), {"stats": self.stats}

    def _start(self, scan: ModelScan, memory: Memory) -> None:
        self.scan, self._bases = scan, memory.bases(scan)
        self._is_open = False  # It is set from `project` until `restore`.
        self.anchors: AnchorsByTensor = {}  # A tensor that lacks one gets it when it next trains.
        self._forms: Mapping[ProtectedTensor, object] = {}  # The anchors were taken of these forms.
        self.backlogs = Backlogs()
        self._up_bases: dict[Site, Tensor] = {}
        self._has_prepared_adapters = False
        self._held = HeldTensors([t for t in scan.tensors if not (t.sites or t.free_rows)])
        self._tracker = ChangeTracker()
        self._build()

    def _build(self) -> None:
        """Make the protections of the weights, which then need new anchors."""
        downs = {adapter.down: self._bases[adapter.base] for adapter in self.scan.adapters}
        bases, served, batched = self._bases | downs | self._up_bases, [], list[Protection]()
        for own in self.scan.tensors:
            if own.free_rows:
                batched.append(NewRows(own, bases))
            elif not any(site in bases and bases[site].shape[1] for site in own.sites):
                continue
            elif Stack.suits(own) and not requested_backend(self._backend):
                batched.append(Stack(own, bases))
            else:
                served.append(own)
        self.subspaces, self._is_synchronized = Subspaces(served, bases, self._backend), False
        self._protections = [self.subspaces, *batched, self._held]
        self._watched = [own for protection in self._protections for own in protection.tensors]
        splits = (p.splits.get(own) for p in self._protections for own in p.tensors)
        self._splits = [(at, split) for at, split in enumerate(splits) if split]
        self._weights = {t: _device(t) for p in self._protections[:-1] for t in p.tensors}
        self._unread: tuple[Tensor, Selection, Callable[[], bool]] | None = None  # See `wait`.
        self.fusions: dict[ProtectedTensor, Fusion] = {}
        self._drop_anchors({own for own in self.scan.tensors if own.sites or own.free_rows})
        self._tracker.watch(len(self._weights))

    def update(self, new: Memory | None = None, *, reseal: bool = False) -> None:
        """Bring the scan, the memory, the protections and the hooks up to date: all, or none."""
        protected = self.protected
        check_model(protected.model)
        scan, memory = protected.current(new)
        bases = memory.bases(scan)
        seal = Seal.take(scan, bases) if reseal else memory.seal.follow(scan)
        pairs = zip(self._bases.values(), bases.values(), strict=False)
        has_same_bases = all(old is own or old.shape[1] == own.shape[1] == 0 for old, own in pairs)
        before = dict(vars(self)), dict(vars(protected))
        try:
            if new or not has_same_bases or scan.identity() != self.scan.identity():
                self._start(scan, memory)
            protected.scan, protected.memory = scan, replace(memory, seal=seal)
            self._fingerprint, self._precision = scan.structure.fingerprint, ""
            # A flat shard's parameter is empty between calls, and cannot be resized in place.
            tables = (t for t in scan.tokens.tables.values() if not placement_of(t).is_flat)
            self._embeddings = [(table, len(table)) for table in tables]
            self._is_verified = reseal or (self._is_verified and not seal.in_other_form(scan))
            self._hooks.install(scan if memory.recordings else None)
        except BaseException:
            self.__dict__, protected.__dict__ = before
            self._hooks.install(protected.scan if protected.memory.recordings else None)
            raise
        if self._is_under_way and memory.recordings and not self.anchors:
            # A closure or a hook has brought this memory, and the update is still to come.
            self.project((), is_state_init=lambda: True)
            self._is_open = False

    def replace_memory(self, memory: Memory, *, is_loaded: bool) -> None:
        """Take a new memory. A loaded one keeps its seal, which the next step checks."""
        if is_loaded:
            self._is_verified = False
        else:
            old, scan = self.protected.memory, self.protected.scan
            if memory.layouts != old.layouts:  # The recording has found layers.
                scan = classify(scan.structure, memory.facts())
            memory = anchors.carried(old, memory, scan)
        self.update(memory, reseal=not is_loaded)

    def follow_model(self) -> None:
        """Scan the model again if a module or a tensor has been added, removed or replaced."""
        if fingerprint(self.protected.model) != self._fingerprint:
            self.update()

    def leave_masters(self, call: str) -> None:
        """Protect the model's weights instead of ZeRO's master copies, or refuse a call by hand."""
        deepspeed.check_unmanaged(self.protected.model, call)
        if self.protected.masters:
            self.protected.masters = {}
            self.update()

    def reanchor(self) -> None:
        """Accept all the tensors as they now are."""
        scan, memory = self.protected.rescan()
        self.protected.memory = anchors.dropped(memory, scan)
        self.update(reseal=memory.recordings > 0)
        self._hooks.loaded.clear()
        self._invalidate()
        if memory.recordings:  # A loop that only restores needs its anchors now.
            self.project(())
            self._is_open = False

    def finish_open_step(self) -> None:
        """Restore after a step that was cut short, so that its drift is not recorded for good."""
        if self._is_open and not self._hooks.loaded:
            self.project(())
            self._is_open = False

    @torch.no_grad()
    def settle(self, *, for_checkpoint: bool = False, may_be_alone: bool = False) -> None:
        """Restore the weights whose steps have put that off, and decay them.

        A weight whose W M was changed since then is left as it is, so that `verify` finds it.
        With `may_be_alone`, nothing is done unless all replicas come, since they must stay equal.
        """
        backlogs = self.backlogs
        owed = [t for t in backlogs.owed(for_checkpoint=for_checkpoint) if self._fits_its_anchor(t)]
        if not owed:
            return
        occasion = f"{for_checkpoint} {backlogs.checksum(owed)}"
        if may_be_alone and not self.protected.processes.all_come(occasion, _SECONDS_TO_MEET):
            return
        # Averaged weights may have been swapped in, and the decay is not theirs.
        is_untouched = self._tracker.is_untouched(self._watched_values())
        decays = not for_checkpoint and (is_untouched or self.scan.is_sharded)
        now = self._take_anchors(set(owed), {})
        weights = {t: t.placement.master for t in owed if not any(self._moved(t, now[t]))}
        for own in weights:
            backlogs.clear(own, decays=decays)
        self._restore(weights, self.anchors, backlogs.rounds_to_nearest)
        if is_untouched:
            self._tracker.resample(self._watched_values())

    def release(self) -> None:
        """Remove the hooks. Without them a load would go unseen, so the anchors go too."""
        if not self.scan.is_sharded:
            self.finish_open_step()
            self.settle()
        self._hooks.install(None)
        self._fingerprint, self._is_under_way = None, False
        self._start(replace(self.scan, tensors=(), sites=(), adapters=()), Memory())

    def begin(self, is_state_init: Callable[[], bool] = bool) -> None:
        """Follow resized embeddings and loaded weights, and check the seal if that is due.

        A checkpoint loader makes the optimiser's state by a step before it loads the weights.
        `is_state_init` says whether this is such a step.
        """
        protected, self._is_under_way, self.before_projection = self.protected, False, None
        if is_capturing():
            raise RuntimeError(
                "a CUDA graph cannot capture a protected step, which checks the weights on the "
                "host; capture the forward and backward passes, and step outside the graph"
            )
        if self._fingerprint is None or self._is_resized():
            self.update()
        if self._hooks.loaded:
            self._invalidate(self._hooks.loaded)
            self._hooks.loaded.clear()
        if not self._is_verified and not is_state_init():
            self._is_verified = True
            scan, memory = protected.rescan()
            if memory.seal:
                protected.set_seal(memory.seal.completed(scan, memory.bases(scan)))
                protected.compare_with_seal().warn_of_drift()
            else:
                self.update(reseal=True)
            self._invalidate()
        if (precision := matmul_precision()) != self._precision:
            names, self._precision = reading_names(self.scan.site_names()), precision
            allowed = dict.fromkeys(names, PRODUCT_TOLERANCES[precision])
            protected.set_seal(protected.memory.seal.widened(allowed))
        self._is_under_way = True

    def select(self, ids: Container[int] | None = None) -> Selection:
        """Return the protected parameters that have these ids, or all."""
        parameters = (own for own in self.scan.tensors if not own.slot)
        return [own for own in parameters if ids is None or id(own.placement.master) in ids]

    def projects(self, own: ProtectedTensor) -> bool:
        """Return whether a weight is projected and restored, as it is once it has a basis."""
        return own in self._weights

    def _invalidate(self, modules: set[nn.Module] | None = None) -> None:
        """Have the next step take these modules' tensors as they then are; by default, all."""
        stale = {t for t in self.scan.tensors if modules is None or modules.intersection(t.modules)}
        self._drop_anchors(stale)
        self._tracker.forget(stale)
        ups = {adapter.up for adapter in self.scan.adapters}
        self._has_prepared_adapters &= all(ups.isdisjoint(own.sites) for own in stale)
        if modules is None:  # Replicas that took unequal numbers of steps restore together again.
            self._is_open, self._tracker.steps = False, 0

    def prepare(self) -> None:
        """Prepare the adapters, and choose kernels with the other processes, if not yet done."""
        if not self._has_prepared_adapters:
            adapters, before, processes = (
                self.scan.adapters,
                self._up_bases,
                self.protected.processes,
            )
            self._up_bases = lora.prepare_adapters(adapters, self._bases, processes, before)
            if before or self._up_bases:
                self._build()
        if not self._is_synchronized:
            if (processes := self.protected.processes).are_several:
                self.subspaces.engine.synchronize(processes)
            # Until the first step, the processes may not have been started.
            self._is_synchronized = processes.are_several or bool(self.anchors)

    def project(
        self, selection: Selection, is_state_init: Callable[[], bool] = bool, *, waits: bool = True
    ) -> None:
        """Open a step: project the gradients, drop the held ones, and anchor what needs it.

        Without `waits`, the caller may plan the update first, and must `wait` before it writes.
        """
        self.wait()
        with torch.no_grad():  # After backward(create_graph=True), gradients require grad.
            self.prepare()
            self._has_prepared_adapters = True
            changes, lacks_anchors = self._find_changes()
            # A split weight's anchor is a sum over processes, so all must renew it if one does.
            terms = [(split, changes[at]) for at, split in self._splits]
            self.project_gradients(selection, terms)
        self._unread = changes, selection, is_state_init
        if waits or lacks_anchors or self._is_open:
            self.wait()

    def wait(self) -> bool:
        """Finish `project`, by the step's one wait for a GPU. Return whether any anchor is new."""
        if not self._unread:
            return False
        (changes, selection, is_state_init), self._unread = self._unread, None
        before = self.anchors
        if any(levels := changes.tolist()):
            with torch.no_grad():
                self._follow_changes(levels, is_state_init)
        self._is_open = self._has_prepared_adapters
        if not self._is_open:
            self.project(selection, is_state_init)
        return self.anchors is not before

    def will_wait_for(self, device: torch.device) -> bool:
        """Return whether a `wait` is still to come that lets this device finish its copies."""
        return bool(self._unread and self._unread[0].device == device)

    @torch.no_grad()
    def project_gradients(self, selection: Selection, extra: Sequence[Term] = ()) -> None:
        """Project gradients within a step. The `extra` terms go with the split weights' message."""
        gradients = {t: g for t in selection if (g := t.placement.master.grad) is not None}
        if self.before_projection:
            self.before_projection(t.placement.master for t in gradients if t in self._weights)
        before = self.stats.norms(gradients) if self.stats.is_enabled else None
        self.subspaces.project(gradients, extra)
        for protection in self._protections[1:]:
            protection.project(gradients)
        if before:
            self.stats.note(before, self.stats.norms(gradients))

    def restore(
        self,
        selection: Selection,
        *,
        rarely: bool = False,
        nearest: bool = False,
        closes: bool = True,
    ) -> None:
        """Restore after an update, which `closes` the step unless others are to follow.

        With `rarely` the update only rounds W M, so few steps need a restore. Half-precision
        weights are rounded stochastically, unless `nearest` is set.
        """
        if not rarely or (self._tracker.steps + 1) % MOST_UNRESTORED_STEPS == 0:
            weights = _trainable(filter(self._weights.__contains__, selection))
            if missing := weights.keys() - self.anchors.keys():
                raise RuntimeError(
                    f"{next(filter(missing.__contains__, weights)).name} has no anchor to be "
                    "restored to; call project_gradients() or reanchor() before the weights are "
                    "updated"
                )
            self._restore(weights, self.anchors, nearest)
        self._held.put_back()
        if not closes:
            return
        self._tracker.after_step(self._watched_values())
        self._is_open = self._is_under_way = False
        self.before_projection = None
        self.stats.measured.clear()

    def restore_all(self) -> None:
        """Close a step, put back what is held still, and undo the changes that were warned of."""
        if self._fingerprint is None:
            self.update()
        self.settle()
        repeated, first = self._tracker.repeated_changes(), self._tracker.first_anchors
        if repeated:
            self.anchors = {**self.anchors, **{t: first[t] for t in repeated if t in first}}
        self.restore(self.select())
        held = (t for t in self.anchors if t not in self._weights and (t in repeated or not t.slot))
        self._held.restore({own: local_values(own) for own in held}, self.anchors, nearest=False)
        self._tracker.forget(repeated)
        if self._is_resized():  # No restore can put back an embedding of another size.
            self.protected.rescan()
            self.protected.compare_with_seal().warn_of_drift()

    def restore_copies(self, copies: Mapping[int, Tensor], *, anew: bool = False) -> None:
        """Restore second copies of the parameters, given by the parameters' ids.

        They take the weights' anchors, or with `anew` all that is protected as it is now.
        """
        targets = {own: copies[id(own.placement.master)] for own in self.select(copies)}
        own_anchors = self._take_anchors(targets, {}) if anew else self.anchors
        wanted = own_anchors.keys() if anew else own_anchors.keys() & self._weights
        self._restore({own: copy for own, copy in targets.items() if own in wanted}, own_anchors)

    def describe(self) -> str:
        step = self
        if self._fingerprint is None:
            (step := copy(self))._start(*self.protected.current())
        return describe_step(step._protections, self.fusions)

    def kept_tensors(self) -> Iterator[Tensor]:
        """Yield what the step keeps alive, for the report."""
        yield from self._tracker.kept_tensors()
        for protection in self._protections:
            yield from protection.kept_tensors()
        for anchor in chain(*self.anchors.values(), *self._tracker.first_anchors.values()):
            yield from (field for field in vars(anchor).values() if isinstance(field, Tensor))

    def _drop_anchors(self, tensors: Container[ProtectedTensor]) -> None:
        self.anchors = {own: parts for own, parts in self.anchors.items() if own not in tensors}
        self.backlogs.forget(tensors)
        first = self._tracker.first_anchors
        self._tracker.first_anchors = {t: parts for t, parts in first.items() if t not in tensors}

    def _take_anchors(
        self, tensors: Container[ProtectedTensor], known: Bases
    ) -> dict[ProtectedTensor, Sequence[Anchor]]:
        return {t: a for p in self._protections for t, a in p.anchor(tensors, known).items()}

    def _restore(self, targets: Tensors, to: AnchorsByTensor, nearest: bool = False) -> None:
        for protection in self._protections if targets else ():
            protection.restore(targets, to, nearest=nearest)

    def _fits_its_anchor(self, own: ProtectedTensor) -> bool:
        """Return whether a weight has not been loaded, cast or moved since its last step."""
        values = local_values(own)
        is_alike = self._forms[own] == (values.shape, values.dtype)
        is_alike &= self._weights[own] == values.device
        return is_alike and own in self.anchors and self._hooks.loaded.isdisjoint(own.modules)

    def _moved(self, own: ProtectedTensor, now: Sequence[Anchor]) -> list[bool]:
        leak = self.backlogs.largest_leak(own)
        return moved_parts(local_values(own), self.anchors[own], now, leak)

    def _is_resized(self) -> bool:
        return any(len(table) != rows for table, rows in self._embeddings)

    def _watched_values(self) -> list[Tensor]:
        return list(map(local_values, self._watched))

    def _find_changes(self) -> tuple[Tensor, bool]:
        """Return, without waiting, 1 for each tensor that changed, or inf if it needs an anchor.

        The second result says whether any does need one.
        """
        if not (values := self._watched_values()):
            return torch.zeros(0), False
        if self._tracker.follow(values):
            if any(_device(own) != device for own, device in self._weights.items()):
                self._build()
                self.prepare()
                self._tracker.follow(values)
            forms = dict(zip(self._watched, ((v.shape, v.dtype) for v in values), strict=True))
            if reshaped := {own for own in self.anchors if self._forms[own] != forms[own]}:
                self._drop_anchors(reshaped)
            self._forms = forms
        changes = self._tracker.changes()
        if len(self.anchors) < len(values):
            frozen = self._weights.keys() - _trainable(self._weights).keys()
            is_missing = (t not in self.anchors and t not in frozen for t in self._watched)
            if missing := [at for at, lacks in enumerate(is_missing) if lacks]:
                rows = torch.tensor(missing, device="cpu").to(changes.device, non_blocking=True)
                return changes.index_fill_(0, rows, torch.inf), True
        return changes, False

    def _follow_changes(self, levels: Sequence[float], is_state_init: Callable[[], bool]) -> None:
        """Anchor what lacks an anchor or has moved. A change within rounding keeps the old one."""
        found = dict(zip(self._watched, levels, strict=True))
        missing = [own for own, level in found.items() if level == torch.inf]
        changed = [t for t, level in found.items() if 0 < level < torch.inf and t in self.anchors]
        if self._is_open:  # The last step was cut short, or this one runs inside another.
            weights = {own: own.placement.master for own in changed if own in self._weights}
            self._restore(weights, self.anchors)
            changed = [own for own in changed if own not in weights]
        kept = anchors.for_step(missing, self.scan, self.protected.memory)
        if kept and not is_state_init():  # In such a step the weights are about to be replaced.
            self.protected.memory = anchors.with_anchors(self.protected.memory, kept)
        zeros = lora.anchors_of_new(missing, self.scan.adapters, self._bases, self._up_bases)
        new = self._take_anchors({*missing, *changed}, kept | zeros)
        old, moved = self.anchors, {}
        for own in changed:
            if any(verdicts := self._moved(own, new[own])):
                # Terms add up only if all are renewed together, so each follows its shared verdict.
                parts = zip(old[own], new[own], verdicts, strict=True)
                new[own] = [a if a.is_term and not has_moved else b for a, b, has_moved in parts]
                moved[own] = old[own]
        if renewed := [*missing, *moved]:
            self.anchors = {**old, **{own: new[own] for own in renewed}}
        downs, restarted = lora.changed_adapters(moved, self.scan.adapters)
        had_repeats = self._tracker.repeated_changes()
        touched = (own for own in changed if own not in moved)
        # Only the seal can tell what `max_norm` does to a table from a change that matters.
        counted = {t: a for t, a in moved.items() if not (t in restarted or t.is_rescaled_unseen)}
        self._tracker.note(counted, touched)
        if downs:  # Their adapters are prepared again.
            self.anchors = {own: parts for own, parts in self.anchors.items() if own not in downs}
            self._has_prepared_adapters = False
        if not had_repeats and (repeated := self._tracker.repeated_changes()):
            warn_of_repeats(repeated, [own for own in repeated if not self._held.has_copy(own)])
        # After the update, nothing would show that the weights had been cast to half and back.
        samples = dict(zip(self._weights, self._tracker.samples.cpu(), strict=False))
        wide = (samples[t] for t in renewed if t in samples and t.tensor.itemsize > 2)
        if not self.scan.is_sharded and any(tolerance_of_values(x) > FULL_TOLERANCE for x in wide):
            self.protected.rescan()
            self.protected.compare_with_seal()


def _device(own: ProtectedTensor) -> torch.device:
    return own.placement.master.device


def _trainable(tensors: Iterable[ProtectedTensor]) -> dict[ProtectedTensor, Tensor]:
    return {t: w for t in tensors if (w := t.placement.master).requires_grad or w.grad is not None}
