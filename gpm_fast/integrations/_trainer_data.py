"""Turns a Trainer's own data into batches to record, without disturbing its loader."""

import random
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import chain, islice
from math import ceil
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from gpm_fast._distributed.group import Processes
from gpm_fast._recording.loaders import loader_over
from gpm_fast._recording.rows import main_column
from gpm_fast._warnings import CoverageWarning, warn
from gpm_fast.integrations._examples import examples_in, is_stream
from gpm_fast.integrations._forms import Example
from gpm_fast.integrations._generation import NEW_TOKENS, TextSampler
from gpm_fast.integrations._text import NEEDS_LENGTH, Batch, padded_batches
from gpm_fast.integrations._tokens import Tokens, unpacked

_LABELS = re.compile("(shift_|chosen_|rejected_)?labels")
_ANSWER_LENGTHS = ("max_completion_length", "max_new_tokens")


class TrainerData:
    """What a callback records of a Trainer's data: a trial first, and the rest at the end."""

    def __init__(
        self,
        loader: Any,
        model: Any,
        tokenizer: Any,
        args: Any,
        processes: Processes,
        tokens: int | None,
        is_private: bool,
    ) -> None:
        self._loader, self._model, self._tokenizer, self._args = loader, model, tokenizer, args
        self._processes, self._tokens, self._is_private = processes, tokens, is_private
        self._part, self._rows = own_part(model, args, processes), args.train_batch_size
        self._prompts: list[Tokens] = []  # Only a trainer that generates has any.
        self._new_tokens = 0

    def trial_batches(self) -> Iterable[Any] | None:
        """Return the first batch, or all that a private recording will read; None if unknown."""
        if self._is_private:
            _check_whole_dataset(self._loader)
        twin, first = _twin_of(self._loader, [*self._model.modules(), self._tokenizer]), list[Any]()
        if any(self._processes.each(lambda: twin is None)):
            warn(
                CoverageWarning,
                "the Trainer's data or collator cannot be copied, so record=True is not tried "
                "before training; it will fail afterwards if the data cannot be read again",
            )
            return None
        self._processes.each(lambda: first.extend(islice(twin, 1)))
        lengths = [name for name in _ANSWER_LENGTHS if hasattr(self._args, name)]
        if lengths and not any(self._processes.each(lambda: any(map(_has_tokens, first)))):
            self._new_tokens = getattr(self._args, lengths[0]) or NEW_TOKENS
            self._processes.each(partial(self._take_prompts, twin.dataset))
            return self._answers(self._prompts[:1], 2, progress=False)
        if self._is_private:
            return _all_batches(twin, self._model, self._rows, self._part)
        return [own for batch in first for own in _recordable(batch, self._model)]

    def batches(self) -> Iterable[Any]:
        """Return this process's batches of the recording."""
        loader, model = self._loader, self._model
        if self._prompts:
            return self._answers(self._prompts, self._new_tokens, not self._args.disable_tqdm)
        if self._is_private:
            return _all_batches(loader, model, self._rows, self._part)
        return _first_batches(loader, model, self._tokens, self._rows, self._processes)

    def _take_prompts(self, dataset: Any) -> None:
        if self._is_private:
            raise ValueError(
                "this trainer generates its answers, and a private recording cannot take those, "
                "since one prompt changes the random draws of the others"
            )
        examples = _prompts_of(dataset, self._args, self._tokens)
        sampler = TextSampler(self._model, self._tokenizer)
        self._prompts = sampler.prompts(examples, self._tokens or sys.maxsize, self._new_tokens)

    def _answers(self, prompts: list[Tokens], new_tokens: int, progress: bool) -> list[Batch]:
        """Return this process's share of the prompts, each with one answer of the model's."""
        most = self._processes.from_process(0, sum(len(own) + new_tokens for own in prompts))
        sampler = TextSampler(self._model, self._tokenizer, self._processes)
        tokens = min(most, self._tokens or most)
        batches = sampler.batches(prompts, tokens, new_tokens, progress=progress)
        return padded_batches([own for b in batches for own in unpacked(b)][self._part], None)


def own_part(model: Any, args: Any, processes: Processes) -> slice:
    """Return this process's examples. The neighbours of a tensor-parallel group take the same."""
    owners = (model, getattr(args, "parallelism_config", None))
    group = max(getattr(owner, "tp_size", None) or 1 for owner in owners)
    return slice(processes.index // group, None, max(1, processes.size // group))


def _twin_of(loader: Any, shared: Iterable[object]) -> Any:
    """Return a loader with the same batches and state of its own, or None if there can be none.

    Reading a loader advances its sampler, its collator's generator and any stream, which would
    change the run. The `shared` objects, models and data that can be indexed are not copied.
    """
    dataset, collate = getattr(loader, "dataset", None), getattr(loader, "collate_fn", None)
    models = [v for v in getattr(collate, "__dict__", {}).values() if isinstance(v, nn.Module)]
    kept = [*shared, *models, getattr(collate, "__self__", None), is_stream(dataset) or dataset]
    copy: Any = partial(deepcopy, memo={id(own): own for own in kept})
    with suppress(Exception):  # Python cannot copy a running generator, an open file or a lock.
        if not isinstance(loader, DataLoader):
            return copy(loader)
        # Accelerate's loaders keep the sampler and the size in the loader that they wrap.
        base = getattr(loader, "base_dataloader", loader)
        make = partial(DataLoader, copy(dataset), collate_fn=copy(collate))
        if is_stream(dataset):
            return make(base.batch_size)
        if base.batch_sampler is None:
            return make(None, sampler=copy(base.sampler))
        return make(batch_sampler=copy(base.batch_sampler))
    return None


def _prompts_of(dataset: Any, args: Any, tokens: int | None) -> Iterator[Example]:
    """Yield each distinct prompt as a trainer that generates puts it to the model."""
    options, seen = getattr(args, "chat_template_kwargs", None), set()
    examples = examples_in(dataset, "train_dataset", random.Random(0), None, 0)
    for where, row, _ in islice(examples, tokens):  # A stream may repeat its prompts for ever.
        if "prompt" not in row or row.get("image") or row.get("images"):
            raise ValueError(f"{where} has the keys {list(row)}; expected a prompt of text alone")
        if (key := str(prompt := row["prompt"])) not in seen:
            seen.add(key)
            own = {"text" if isinstance(prompt, str) else "prompt": prompt}
            yield Example(where, own | {"chat_template_kwargs": options})


def _first_batches(
    loader: Iterable[Any], model: Any, tokens: int | None, rows: int, processes: Processes
) -> Iterable[Any]:
    """Return the loader's first batches, until all processes together have `tokens` tokens.

    In data without tokens an example counts as one, and `rows` is how many a batch has.
    """
    batches = iter(loader)
    first = list(islice(batches, 1))
    batches = chain(first, batches)
    if tokens is None or not any(processes.each(lambda: any(map(_has_tokens, first)))):
        count = tokens and ceil(tokens / (rows * processes.size))
        return (own for batch in islice(batches, count) for own in _recordable(batch, model))
    kept: list[Any] = []

    def take_one() -> int:
        new = [own for batch in islice(batches, 1) for own in _recordable(batch, model)]
        kept.extend(new)
        return sum(map(_count_tokens, new))

    # The processes stop together, since drawing a batch may itself be a collective.
    while tokens > 0 and (taken := sum(processes.each(take_one))):
        tokens -= taken
    return kept


def _check_whole_dataset(loader: Any) -> None:
    """Refuse a loader whose examples cannot each be fetched once."""
    dataset = getattr(loader, "dataset", None)
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")) or is_stream(dataset):
        raise TypeError(f"the training data is a {type(dataset).__name__}; {NEEDS_LENGTH}")


def _all_batches(loader: Any, model: Any, rows: int, part: slice) -> Iterator[Any]:
    """Yield this part of the loader's whole dataset, with one row for each example.

    The loader itself may repeat examples or drop some, and a budget would let one displace others.
    """
    order, collate = range(len(loader.dataset))[part], partial(_row_by_row, loader.collate_fn)
    for batch in chain.from_iterable(loader_over(loader, order, rows, collate)):
        if _needs_no_labels(batch, model) and _is_packed(batch):
            # With a cache, transformers would let a row's sequences attend to each other.
            batch = {**batch, "use_cache": False}
        yield _without_labels(batch, model)


def _row_by_row(collate: Any, examples: list[Any]) -> list[Any]:
    """Return the examples as one batch, or each as its own if the collator joins their rows."""
    batch = collate(examples)
    with suppress(ValueError):
        if len(main_column(batch)) == len(examples):
            return [batch]
    singles = [collate([example]) for example in examples]
    if most := max(len(main_column(single)) for single in singles) - 1:
        raise ValueError(
            f"the data collator makes {most + 1} rows of one example, and a private recording "
            "needs one; call gpm.consolidate with batches of your own"
        )
    return singles


def _token_keys(batch: Any) -> list[str]:
    """Return "input_ids", or else each column's own, such as "anchor_input_ids"."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    keys = [k for k, v in items if str(k).endswith("input_ids") and isinstance(v, Tensor)]
    return ["input_ids"] if "input_ids" in keys else [k for k in keys if k != "decoder_input_ids"]


def _has_tokens(batch: Any) -> bool:
    return bool(_token_keys(batch))


def _count_tokens(batch: Mapping[str, Any]) -> int:
    count = 0
    for key in _token_keys(batch):
        mask = batch.get(key.replace("input_ids", "attention_mask"))
        is_flat = isinstance(mask, Tensor) and mask.shape == batch[key].shape
        count += int(mask.count_nonzero() if is_flat else batch[key].numel())  # type: ignore[union-attr]
    return count


def _recordable(batch: Any, model: Any) -> Iterator[Any]:
    """Yield a training batch in a form for recording: unpacked, or without its labels."""
    if _needs_no_labels(batch, model) and _is_packed(batch):
        yield from padded_batches(unpacked(batch), getattr(model.config, "pad_token_id", None))
    else:
        yield _without_labels(batch, model)


def _needs_no_labels(batch: Any, model: Any) -> bool:
    """Return False for a model of the user's own, and for an encoder-decoder, which reads them."""
    config = getattr(model, "config", None)
    return isinstance(batch, Mapping) and not getattr(config, "is_encoder_decoder", True)


def _without_labels(batch: Any, model: Any) -> Any:
    """Drop the labels, with which a fused loss would use the head's weight without calling it."""
    if not _needs_no_labels(batch, model):
        return batch
    return {key: value for key, value in batch.items() if not _LABELS.fullmatch(key)}


def _is_packed(batch: Mapping[str, Any]) -> bool:
    positions = batch.get("position_ids")
    return (
        _token_keys(batch) == ["input_ids"]
        and batch.get("attention_mask") is None
        and isinstance(positions, Tensor)
        and positions.shape == batch["input_ids"].shape
        and not any(
            isinstance(v, Tensor) and v.is_floating_point() and v.ndim > 1 for v in batch.values()
        )
    )
