"""Finds an embedding's rows that learn: those that are named, and those added since a recording."""

import operator
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._model import peft
from gpm_fast._model.names import check_patterns, covers, named_modules
from gpm_fast._model.placement import Slot
from gpm_fast._model.sites import ProtectedTensor, Site

NewTokens = Iterable[int] | Mapping[str, Iterable[int]]
"""Ids in the model's input embedding, or a mapping from an embedding's name pattern to ids."""

Modules = Sequence[tuple[str, nn.Module]]


class Tokens(NamedTuple):
    """What a scan has found out about the embeddings."""

    tables: Mapping[str, Tensor]  # These are the embeddings' weights, by name.
    free: Mapping[Tensor, tuple[int, ...]]  # These rows may change, by training or by a merge.
    named: Mapping[nn.Module, tuple[str, tuple[int, ...]]]  # A recording should not meet these.

    def sizes(self) -> dict[str, int]:
        """Return each embedding's number of rows now, which a resize changes in place."""
        return {name: shape_of(weight)[0] for name, weight in self.tables.items()}


def named_rows(model: nn.Module, new_tokens: NewTokens) -> dict[str, tuple[int, ...]]:
    """Check `new_tokens`, and return its ids by the names of the embeddings."""
    tables = {path: m for path, m in named_modules(model) if isinstance(m, nn.Embedding)}
    if isinstance(new_tokens, Mapping):
        check_patterns("new_tokens", new_tokens, list(tables), "embedding")
        given = {pattern: _ids(ids) for pattern, ids in new_tokens.items()}
        found = {n: [i for p in given if covers(p, n) for i in given[p]] for n in tables}
    elif ids := _ids(new_tokens):
        getter = getattr(model, "get_input_embeddings", None)
        inside = set((getter() if getter else model).modules())
        if (name := next((n for n, m in tables.items() if m in inside), None)) is None:
            raise ValueError("new_tokens is given, but the model has no nn.Embedding")
        found = {name: ids}
    else:
        return {}
    for name, ids in found.items():
        size = shape_of(tables[name].weight)[0]
        if outside := [i for i in ids if not 0 <= i < size]:
            raise ValueError(
                f"new_tokens has id {outside[0]}, but {name or 'the model'} has {size} rows; rows "
                "that are added later learn without being named"
            )
    return {name: tuple(sorted(set(ids))) for name, ids in found.items() if ids}


def _ids(given: Any) -> list[int]:
    try:
        return [operator.index(token) for token in given]
    except TypeError as error:
        raise TypeError(
            f"new_tokens has {given!r:.40}; expected a list of ids, such as "
            "tokenizer.convert_tokens_to_ids gives"
        ) from error


def find_tokens(
    modules: Modules,
    held: Mapping[Slot, ProtectedTensor],
    sites: Sequence[Site],
    unrecorded: Container[Site],
    named: Mapping[str, tuple[int, ...]],
    recorded_sizes: Mapping[str, int],
) -> tuple[Tokens, list[ProtectedTensor]]:
    """Look through the parameters that would be `held`, and also return those with free rows.

    Rows learn only in an embedding whose size a recording has noted, and whose head has a basis.
    """
    wrappers, watched = peft.token_layers(module for _, module in modules), {}
    embeddings: defaultdict[ProtectedTensor, dict[nn.Module, str]] = defaultdict(dict)
    for path, module in modules:
        if isinstance(module, nn.Embedding) and (module, "weight") in held:
            embeddings[held[module, "weight"]][module] = path
    learning = []

    def set_free(table: ProtectedTensor, rows: Collection[int], heads: Sequence[Site]) -> None:
        is_unfit = (
            h in unrecorded or h.region.dim != 1 or h.placement.split(h.region) for h in heads
        )
        if rows and not any(is_unfit):
            reason, head = f"all rows but {len(rows)} new ones", next(iter(heads), None)
            learning.append(replace(table, reason=reason, free_rows=tuple(sorted(rows)), head=head))

    for table, paths in embeddings.items():
        size = table.placement.shape[0]
        own = {i for path in paths.values() for i in named.get(path, ()) if i < size}
        for module in paths:
            if ids := sorted(own.union(peft.trained_tokens(wrappers.get(module)))):
                watched[wrappers.get(module, module)] = (table.name, tuple(ids))
        if table.name in recorded_sizes:
            heads = [site for site in sites if site.weight is table.tensor]
            set_free(table, own.union(range(recorded_sizes[table.name], size)), heads)
    # PEFT trains copies of the rows, which a tied head shares.
    copies = {layer: layer.trainable_tokens_delta for layer in wrappers.values()}
    for deltas in dict.fromkeys(copies.values()):
        heads = [site for site in sites if any(copies.get(m) is deltas for m in site.modules)]
        for table in (held[deltas, key] for key in deltas if (deltas, key) in held):
            set_free(table, range(table.placement.shape[0]), heads)

    free = defaultdict[Tensor, set[int]](set, {t.tensor: set(t.free_rows) for t in learning})
    for base, layer in wrappers.items():
        if (base, "weight") in held:
            free[held[base, "weight"].tensor].update(peft.trained_tokens(layer))
    tables = {table.name: table.tensor for table in embeddings}
    return Tokens(tables, {w: tuple(sorted(rows)) for w, rows in free.items()}, watched), learning
