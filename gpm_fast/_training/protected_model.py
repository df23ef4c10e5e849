"""`ProtectedModel`: a model and its memory, kept in line as the model changes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from gpm_fast._distributed.flat import FlatShard
from gpm_fast._distributed.group import Description, Group, Processes, SharedGroup, check_alike
from gpm_fast._memory.memory import Memory
from gpm_fast._memory.seal import Comparison, Seal
from gpm_fast._model.scan import Facts, ModelScan, classify, fingerprint, scan_model
from gpm_fast._model.tokens import NewTokens, named_rows
from gpm_fast._training.optimizers import check_model


class ProtectedModel:
    """Holds the latest scan and the memory, which both `GPM` and its step work on."""

    def __init__(
        self, model: nn.Module, exclude: Sequence[str], new_tokens: NewTokens, group: "Group | None"
    ) -> None:
        self.model, self.exclude, self._group = model, exclude, SharedGroup(group)
        self._new_tokens = named_rows(model, new_tokens)
        self.scan = classify(scan_model(model, exclude), Facts(new_tokens=self._new_tokens))
        self.memory = Memory()
        self.masters: Mapping[Tensor, FlatShard] = {}  # Attached optimisers step on these copies.

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"masters": {}}  # A copy is attached to nothing.

    @property
    def processes(self) -> Processes:
        """The group's processes, looked up at each use, since a Trainer starts them late."""
        return Processes(self._group.group)

    def current(self, new: Memory | None = None) -> tuple[ModelScan, Memory]:
        """Return the scan and the memory for the model as it is now, and change nothing.

        Users replace heads and add adapters, so the model is scanned again. A `new` memory was
        made from the latest scan, which serves it as long as the model has the same parts.
        """
        memory, structure = new or self.memory, self.scan.structure
        if not new or structure.fingerprint != fingerprint(self.model):
            structure = scan_model(self.model, self.exclude, self.masters)
        scan = classify(structure, memory.facts()._replace(new_tokens=self._new_tokens))
        return scan, memory.following(self.scan.sites, scan.sites)

    def rescan(self) -> tuple[ModelScan, Memory]:
        self.scan, self.memory = self.current()
        return self.scan, self.memory

    def checked_rescan(self) -> tuple[ModelScan, Memory]:
        check_model(self.model)
        return self.rescan()

    def with_added_rows(self, embedding: Tensor, first_row: int) -> Memory:
        """Return the memory as if an embedding's rows from this one on came after the recording."""
        tables, sizes = self.scan.tokens.tables, self.memory.embedding_sizes
        cut = {name: min(first_row, sizes[name]) for name in sizes if tables.get(name) is embedding}
        return replace(self.memory, embedding_sizes={**sizes, **cut})

    def release_masters(self, parameters: Iterable[Tensor]) -> None:
        released = set(parameters)
        self.masters = {p: shard for p, shard in self.masters.items() if p not in released}

    def set_seal(self, seal: Seal) -> None:
        self.memory = replace(self.memory, seal=seal)

    def compare_with_seal(self) -> Comparison:
        """Compare the latest scan with the seal, which then allows for any cast that was found."""
        found = self.memory.compared(self.scan)
        self.set_seal(found.seal)
        return found

    def check_equal_recordings(self) -> None:
        """Refuse a process with no memory, which would step freely while the others wait for it."""
        own = {"the model": Description({"recordings": self.memory.recordings})}
        check_alike(self.processes, self.processes.each(lambda: own))
