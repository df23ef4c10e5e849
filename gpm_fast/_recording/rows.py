"""Takes a batch apart by its rows, which are the examples of a private recording."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)
from tqdm import tqdm

from gpm_fast._recording.batches import has_tensor, map_leaves

_PLAIN = str | bytes | int | float | None


class Pieces(dict[str, Tensor]):
    """A batch whose rows are not the examples that it was made from. `fault` says why."""

    def __init__(self, batch: Mapping[str, Tensor], fault: str = "") -> None:
        super().__init__(batch)
        self.fault = fault

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a mapping that `torch.load(weights_only=True)` takes."""
        return OrderedDict, (), None, None, iter(self.items())


def check_rows_are_examples(batch: Any) -> None:
    if isinstance(batch, Pieces):
        raise ValueError(f"a private recording needs one row for each example, but {batch.fault}")


def each_example_once(batches: Iterable[Any]) -> Iterable[Any]:
    """Return batches in which no example repeats or displaces another, or refuse them.

    Distributed loaders fill up with repeats, and under `drop_last` one example brings in a batch.
    """
    if isinstance(batches, tqdm) and isinstance(batches.iterable, DataLoader):
        batches = batches.iterable
    if not isinstance(batches, DataLoader) or isinstance(batches.dataset, IterableDataset):
        return batches
    shards: Any = batches.batch_sampler
    grouping = getattr(shards, "batch_sampler", shards)  # Accelerate wraps the user's.
    sampler: Any = getattr(grouping, "sampler", None)
    if isinstance(sampler, DistributedSampler):
        order = range(len(batches.dataset))[sampler.rank :: sampler.num_replicas]  # type: ignore[arg-type]
        return loader_over(batches, order, grouping.batch_size)
    if _draws(
        next(s for s in (sampler, shards, batches.sampler) if s is not None), batches.dataset
    ):
        raise ValueError(
            "the loader draws with replacement, repeats examples or takes a fixed number, and a "
            "private recording needs each example once; give it a loader with no sampler"
        )
    if sampler is None or not (grouping is not shards or getattr(grouping, "drop_last", False)):
        return batches
    own = slice(getattr(shards, "process_index", 0), None, getattr(shards, "num_processes", 1))
    return loader_over(batches, sorted(sampler)[own], grouping.batch_size)


def _draws(sampler: Any, dataset: Any) -> bool:
    """Return whether a sampler may repeat an example, or leave one out to make room for another."""
    inner = getattr(sampler, "sampler", sampler)
    if getattr(inner, "replacement", False):
        return True
    if isinstance(inner, RandomSampler | WeightedRandomSampler):
        return inner.num_samples != len(dataset)
    if isinstance(sampler, Iterator):  # Looking would use it up.
        return False
    indices: list[Any] = []
    with torch.random.fork_rng(devices=[]):
        for own in sampler:
            plain = own.tolist() if hasattr(own, "tolist") else own
            indices += plain if isinstance(plain, list) else [plain]
    return len(set(map(str, indices))) < len(indices)


def loader_over(loader: Any, order: Iterable[int], size: int, collate: Any = None) -> Iterable[Any]:
    """Return a loader like this one that takes the examples in `order`, to the last one."""
    options = {"collate_fn": collate or loader.collate_fn, "num_workers": loader.num_workers}
    return DataLoader(loader.dataset, size, sampler=order, **options)


def main_column(batch: Any) -> Any:
    """Return the batch's tokens, or else its first tensor or list with an entry for each row."""
    columns: list[Any] = []
    map_columns(batch, columns.append)
    has_tokens = isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), Tensor)
    main = batch["input_ids"] if has_tokens else max(columns, key=len, default=None)
    if main is None:
        raise ValueError(f"a batch is a {type(batch).__name__} with no rows; expected tensors")
    if len(main) > 1 and (odd := {*map(len, columns)} - {1, len(main)}):
        raise ValueError(
            f"a batch has parts of lengths {len(main)} and {min(odd)}, so its rows cannot be told "
            "apart; a private recording needs the examples along each first axis, or one to a batch"
        )
    return main


def named_columns(batch: Any, name: str = "batch") -> dict[str, Any]:
    """Return each tensor or array that has an axis, by the expression that gives it."""
    if isinstance(batch, Tensor | np.ndarray):
        return {name: batch} if batch.ndim else {}
    if not isinstance(batch, Mapping | tuple | list):
        return {}
    items = batch.items() if isinstance(batch, Mapping) else enumerate(batch)
    found = (named_columns(value, f"{name}[{key!r}]") for key, value in items)
    return {path: column for own in found for path, column in own.items()}


def rows_of(batch: Any, start: int, stop: int) -> Any:
    """Return some rows as a batch. Parts of length 1 are broadcast, so they stay."""
    count = len(main_column(batch))
    if stop - start >= count:
        return batch
    return map_columns(batch, lambda x: x[start:stop] if len(x) == count else x)


def blank_row(batch: Any) -> Any:
    """Return a row of the batch's form that has nothing of its data."""

    def blank(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return torch.ones_like(leaf, device="cpu")
        return np.ones_like(leaf) if isinstance(leaf, np.ndarray) else leaf is None or type(leaf)(1)

    return map_columns(rows_of(batch, 0, 1), lambda column: map_leaves(column, blank))


def has_padded_tokens(batch: Any) -> bool:
    if not isinstance(batch, Mapping):
        return False
    tokens, mask = batch.get("input_ids"), batch.get("attention_mask")
    are_given = isinstance(tokens, Tensor) and isinstance(mask, Tensor)
    return are_given and tokens.ndim == 2 and tokens.shape == mask.shape  # type: ignore[union-attr]


def with_least_padding(batch: Mapping[str, Any], *, has_decoder: bool) -> Mapping[str, Any]:
    """Return the tokens padded on the right, and no further than the longest row.

    Padding on the left would let a long example move all others' positions. A decoder's own
    sequence stays as it is.
    """
    keep = batch["attention_mask"] != 0
    length, before, after = keep.shape[1], keep.byte().argmax(1), keep.flip(1).byte().argmax(1)
    longest = int((length - before - after).max())
    places = (torch.arange(longest, device=keep.device) + before[:, None]) % length
    rows = torch.arange(len(keep), device=keep.device)[:, None]
    return {**batch} | {
        key: value[rows, places]
        for key, value in batch.items()
        if isinstance(value, Tensor) and value.shape[:2] == keep.shape
        if key == "attention_mask" or not value.is_floating_point()
        if not (has_decoder and key.startswith(("decoder_", "labels")))
    }


def map_columns(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to each tensor or array that has an axis, and each list of plain values."""
    if isinstance(batch, Tensor | np.ndarray):
        return function(batch) if batch.ndim else batch
    if isinstance(batch, Mapping):
        return {key: map_columns(value, function) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        if batch and not has_tensor(batch) and not isinstance(batch[0], np.ndarray):
            return function(batch)
        return getattr(batch, "_make", type(batch))(map_columns(x, function) for x in batch)
    if isinstance(batch, _PLAIN):
        return batch
    raise TypeError(
        f"a batch holds a {type(batch).__name__}, which a private recording cannot take apart into "
        "rows; expected tensors, in a dict or tuple, and a forward= that builds the rest"
    )
