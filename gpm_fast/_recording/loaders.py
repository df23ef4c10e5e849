"""Makes a loader give each example once, as a private recording needs, or refuses it."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
)
from tqdm import tqdm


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
    source = next(own for own in (sampler, shards, batches.sampler) if own is not None)
    if _draws(source, batches.dataset):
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


def loader_over(loader: Any, order: Iterable[int], size: int, **options: Any) -> Iterable[Any]:
    """Return a loader like this one that takes the examples in `order`, to the last one."""
    usual = {"collate_fn": loader.collate_fn, "num_workers": loader.num_workers}
    return DataLoader(loader.dataset, size, sampler=order, **usual | options)
