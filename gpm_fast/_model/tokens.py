"""Finds an embedding's rows that learn: those that are named, and those added since a recording."""

import operator
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpm_fast._model.fsdp import Slot
from gpm_fast._model.layers.lora import is_a
from gpm_fast._model.names import named_modules
from gpm_fast._model.patterns import check_patterns, covers
from gpm_fast._model.sites import Held, NewRows, Site
from gpm_fast._model.weights import split_of

NewTokens = Iterable[int] | Mapping[str, Iterable[int]]
"""Ids in the model's input embedding, or a mapping from an embedding's name pattern to ids."""

Modules = Sequence[tuple[str, nn.Module]]


class Tokens(NamedTuple):
    """What a scan has found out about the embeddings."""

    tables: Mapping[str, nn.Parameter]  # These are the embeddings' weights, by name.
    free: Mapping[Tensor, tuple[int, ...]]  # These rows may change, by training or by a merge.
    named: Mapping[nn.Module, tuple[str, tuple[int, ...]]]  # A recording should not meet these.
    learning: Sequence[NewRows]

    def sizes(self) -> dict[str, int]:
        """Return each embedding's number of rows now, which a resize changes in place."""
        return {name: len(weight) for name, weight in self.tables.items()}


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
        if outside := [i for i in ids if not 0 <= i < len(tables[name].weight)]:
            raise ValueError(
                f"new_tokens has id {outside[0]}, but {name or 'the model'} has "
                f"{len(tables[name].weight)} rows; rows that are added later learn without being "
                "named"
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


def token_layers(modules: Modules) -> dict[nn.Module, Any]:
    """Return PEFT's layers for trainable tokens, by the embedding or head that each wraps."""
    layers: list[Any] = [module for _, module in modules if is_a(module, "TrainableTokensLayer")]
    return {layer.base_layer: layer for layer in layers}


def find_tokens(
    modules: Modules,
    held: Mapping[Slot, Held],
    sites: Sequence[Site],
    unrecorded: Container[Site],
    named: Mapping[str, tuple[int, ...]],
    recorded_sizes: Mapping[str, int],
) -> Tokens:
    """Look through the parameters that would be `held`.

    Rows learn only in an embedding whose size a recording has noted, and whose head has a basis.
    """
    wrappers, watched = token_layers(modules), {}
    embeddings: defaultdict[Held, dict[nn.Module, str]] = defaultdict(dict)
    for path, module in modules:
        if isinstance(module, nn.Embedding) and (module, "weight") in held:
            embeddings[held[module, "weight"]][module] = path

    learning: list[NewRows] = []
    for (name, weight, _), paths in embeddings.items():
        own = {i for path in paths.values() for i in named.get(path, ()) if i < len(weight)}
        for module in paths:
            if ids := sorted(own.union(_trained_by_peft(wrappers.get(module)))):
                watched[wrappers.get(module, module)] = (name, tuple(ids))
        if name in recorded_sizes:
            rows = own.union(range(recorded_sizes[name], len(weight)))
            heads = [site for site in sites if site.weight is weight]
            learning += _new_rows(name, weight, paths, rows, heads, unrecorded)
    # PEFT trains copies of the rows, which a tied head shares.
    for deltas in dict.fromkeys(layer.trainable_tokens_delta for layer in wrappers.values()):
        heads = [site for site in sites if any(_has_deltas(m, deltas) for m in site.modules)]
        for name, weight, _ in (held[deltas, key] for key in deltas if (deltas, key) in held):
            learning += _new_rows(name, weight, [deltas], range(len(weight)), heads, unrecorded)

    free = defaultdict[Tensor, set[int]](set, {rows.weight: set(rows.free) for rows in learning})
    for base, layer in wrappers.items():
        if (base, "weight") in held:
            free[held[base, "weight"].parameter].update(_trained_by_peft(layer))
    tables = {name: weight for name, weight, _ in embeddings}
    return Tokens(tables, {w: tuple(sorted(rows)) for w, rows in free.items()}, watched, learning)


def _new_rows(
    name: str,
    weight: nn.Parameter,
    modules: Iterable[nn.Module],
    rows: Collection[int],
    heads: Sequence[Site],
    unrecorded: Container[Site],
) -> list[NewRows]:
    """Return nothing if there are no rows, or if they cannot be projected against their head."""
    if not rows or any(h in unrecorded or h.region.dim != 1 or split_of(h) for h in heads):
        return []
    return [NewRows(name, weight, tuple(modules), tuple(sorted(rows)), next(iter(heads), None))]


def _trained_by_peft(layer: Any) -> list[int]:
    return [] if layer is None else [int(i) for ids in layer.token_indices.values() for i in ids]


def _has_deltas(module: nn.Module, deltas: object) -> bool:
    return is_a(module, "TrainableTokensLayer") and module.trainable_tokens_delta is deltas
