"""Turns a Trainer's own data into batches to record, without disturbing its loader."""

import random
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from math import ceil, inf
from multiprocessing import current_process
from typing import Any

from torch import Tensor

from gpm_fast._distributed.group import Processes
from gpm_fast._recording.batches import input_device
from gpm_fast._recording.loaders import loader_over
from gpm_fast._recording.rows import main_column
from gpm_fast._warnings import CoverageWarning, some, warn
from gpm_fast.integrations._drawn import KeptStream, batches_of_this_step
from gpm_fast.integrations._examples import examples_in, is_stream
from gpm_fast.integrations._forms import Example, Reader
from gpm_fast.integrations._generation import NEW_TOKENS, TextSampler
from gpm_fast.integrations._text import NEEDS_LENGTH, Batch, padded_batches
from gpm_fast.integrations._tokens import Tokens, unpacked

_LABELS = re.compile("(shift_|chosen_|rejected_)?labels")
_ANSWER_LENGTHS = ("max_completion_length", "max_new_tokens")
_OPTIONS = "chat_template_kwargs"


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
        self._dataset = getattr(loader, "dataset", None)
        if is_private:
            _check_whole_dataset(self._dataset)
        may_run_out = self._dataset is None or is_stream(self._dataset)
        self._kept = KeptStream(processes, tokens or inf, is_open=may_run_out)
        self.is_tried = False

    def see_step(self) -> list[Any]:
        """Return the batches that the Trainer has just drawn, as long as they are needed."""
        drawn = batches_of_this_step() if self._kept.is_open or not self.is_tried else []
        if self._kept.is_open:
            counts = (_count_tokens(own) if _has_tokens(own) else self._rows for own in drawn)
            self._kept.add(drawn, sum(counts))
        return drawn

    def end_epoch(self) -> None:
        self._kept.is_open = False

    def trial_batches(self, drawn: list[Any]) -> Iterable[Any] | None:
        """Return the first drawn batch, or all that a private recording reads; None if unknown."""
        self.is_tried = True
        if not any(self._processes.each(lambda: bool(drawn))):
            warn(
                CoverageWarning,
                "this trainer's loop does not show its batches, so record=True is not tried "
                "before training; it will fail afterwards if the data cannot be read again",
            )
            return None
        if new_tokens := self._answer_length(drawn):
            examples = (Example("the first batch", row) for own in drawn[:1] for row in own)
            prompts = self._prompts(examples, new_tokens, is_trial=True)
            return self._answers(prompts[:1], 2, progress=False)
        if self._is_private:
            return self._all_batches(**_in_a_fork(self._loader, self._model))
        return [own for batch in drawn[:1] for own in _recordable(batch, self._model)]

    def batches(self) -> Iterable[Any]:
        """Return this process's batches of the recording."""
        if self._is_private:
            return self._all_batches()
        batches = self._kept.then(self._loader)
        first = list(islice(batches, 1))
        if new_tokens := self._answer_length(first):
            kept = chain(*self._processes.each(lambda: [*chain(*self._kept.batches, *first)]))
            examples = chain(
                (Example("train_dataset", row) for row in kept),
                examples_in(self._dataset, "train_dataset", random.Random(0), None, 0),
            )
            prompts = self._prompts(examples, new_tokens, is_trial=False)
            return self._answers(prompts, new_tokens, not self._args.disable_tqdm)
        return self._within_budget(first, batches)

    def _answer_length(self, batches: list[Any]) -> int:
        """Return how many tokens the trainer generates for a prompt, or 0 if it generates none."""
        names = [name for name in _ANSWER_LENGTHS if hasattr(self._args, name)]
        if not names or any(self._processes.each(lambda: any(map(_has_tokens, batches)))):
            return 0
        return getattr(self._args, names[0]) or NEW_TOKENS

    def _prompts(
        self, examples: Iterable[Example], new_tokens: int, is_trial: bool
    ) -> list[Tokens]:
        """Return each distinct prompt as a trainer that generates puts it to the model."""
        if self._is_private:
            raise ValueError(
                "this trainer generates its answers, and a private recording cannot take those, "
                "since one prompt changes the random draws of the others"
            )
        options, seen, faults = getattr(self._args, _OPTIONS, None), set(), []

        def usable() -> Iterator[Example]:
            for where, row, _ in islice(examples, self._tokens):  # A stream may repeat for ever.
                try:
                    example = Example(where, _prompt_in(where, row) | {_OPTIONS: options})
                    key = tuple(Reader(self._tokenizer).prompt(example))
                except (TypeError, ValueError) as error:
                    if is_trial:
                        raise
                    faults.append(str(error))  # One such row must not cost the whole recording.
                else:
                    yield from () if key in seen else [example]
                    seen.add(key)

        sampler, prompts = TextSampler(self._model, self._tokenizer), list[Tokens]()
        take = partial(sampler.prompts, usable(), self._tokens or sys.maxsize, new_tokens)
        self._processes.each(lambda: prompts.extend(take()))
        if faults:
            warn(CoverageWarning, f"some prompts are not recorded: {some(faults)}")
        return prompts

    def _answers(self, prompts: list[Tokens], new_tokens: int, progress: bool) -> list[Batch]:
        """Return this process's share of the prompts, each with one answer of the model's."""
        most = self._processes.from_process(0, sum(len(own) + new_tokens for own in prompts))
        sampler = TextSampler(self._model, self._tokenizer, self._processes)
        tokens = min(most, self._tokens or most)
        batches = sampler.batches(prompts, tokens, new_tokens, progress=progress)
        return padded_batches([own for b in batches for own in unpacked(b)][self._part], None)

    def _within_budget(self, first: list[Any], rest: Iterator[Any]) -> Iterable[Any]:
        """Return the first batches, until all processes together have `tokens` tokens.

        In data without tokens an example counts as one.
        """
        batches, tokens, processes = chain(first, rest), self._tokens, self._processes
        recordable, kept = partial(_recordable, model=self._model), list[Any]()
        if tokens is None or not any(processes.each(lambda: any(map(_has_tokens, first)))):
            count = tokens and ceil(tokens / (self._rows * processes.size))
            return chain.from_iterable(map(recordable, islice(batches, count)))

        def take_one() -> int:
            kept.extend(new := [own for batch in islice(batches, 1) for own in recordable(batch)])
            return sum(map(_count_tokens, new))

        # The processes stop together, since drawing a batch may itself be a collective.
        while tokens > 0 and (taken := sum(processes.each(take_one))):
            tokens -= taken
        return kept

    def _all_batches(self, **options: Any) -> Iterator[Any]:
        """Yield this process's part of the whole dataset, with one row for each example.

        The loader may repeat examples or drop some, and a budget would let one displace others.
        """
        order = range(len(self._loader.dataset))[self._part]
        options["collate_fn"] = partial(_row_by_row, self._loader.collate_fn)
        for batch in chain.from_iterable(loader_over(self._loader, order, self._rows, **options)):
            if _needs_no_labels(batch, self._model) and _is_packed(batch):
                # With a cache, transformers would let a row's sequences attend to each other.
                batch = {**batch, "use_cache": False}
            yield _without_labels(batch, self._model)


def own_part(model: Any, args: Any, processes: Processes) -> slice:
    """Return this process's examples. The neighbours of a tensor-parallel group take the same."""
    owners = (model, getattr(args, "parallelism_config", None))
    group = max(getattr(owner, "tp_size", None) or 1 for owner in owners)
    return slice(processes.index // group, None, max(1, processes.size // group))


def _in_a_fork(loader: Any, model: Any) -> dict[str, Any]:
    """Return the options by which a loader leaves all state of its data and collator as it is.

    A fork cannot use a GPU, and only a loader that pins its batches is known to need none.
    """
    is_on_cpu = loader.pin_memory or input_device(model).type == "cpu"
    if loader.num_workers or not is_on_cpu or sys.platform != "linux" or current_process().daemon:
        return {}
    return {"num_workers": 1, "multiprocessing_context": "fork"}


def _prompt_in(where: str, row: Any) -> dict[str, Any]:
    if "prompt" not in row or row.get("image") or row.get("images"):
        raise ValueError(f"{where} has the keys {list(row)}; expected a prompt of text alone")
    return {"text" if isinstance(row["prompt"], str) else "prompt": row["prompt"]}


def _check_whole_dataset(dataset: Any) -> None:
    """Refuse data whose examples cannot each be fetched once."""
    if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")) or is_stream(dataset):
        raise TypeError(f"the training data is a {type(dataset).__name__}; {NEEDS_LENGTH}")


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
    """Return "input_ids", and each column's own, such as "anchor_input_ids"."""
    items = batch.items() if isinstance(batch, Mapping) else ()
    keys = [k for k, v in items if "input_ids" in str(k) and isinstance(v, Tensor)]
    return [key for key in keys if key != "decoder_input_ids"]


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
