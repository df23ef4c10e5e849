"""Calls a model on each batch of a loader, in the way that its form suggests."""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from gpm_fast._distributed.group import Processes
from gpm_fast._model.names import unwrapped
from gpm_fast._model.sharding import is_sharded
from gpm_fast._recording.half_inputs import casting_where_needed
from gpm_fast._recording.hooks import Recording

Forward = Callable[[Any], object]
Parameters = Mapping[str, inspect.Parameter]

_COLUMN_INPUT = re.compile(r"(.+_|)(input_ids|pixel_values|input_features|input_values)(\w*)")
_ADVICE_FOR_TEXT = (
    "for text, chats or a datasets.Dataset pass text_batches(tokenizer, data), and with no data "
    "generated_batches(model, tokenizer), both from gpm_fast.integrations.transformers"
)


@dataclass
class Attempt:
    """A batch that we have made up, so the model may fail on it."""

    batch: Any


def run_batches(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None,
    bar: str | None,
    processes: Processes,
    recording: Recording,
    calls: Callable[[Iterable[Any], Forward | None], Iterable[Any]] = lambda batches, _: batches,
) -> None:
    """Run the model on every batch, or on what `calls` makes of them.

    `bar` labels a progress bar, and None hides it.
    """
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches is a {type(batches).__name__}; expected a loader or a list, such as [batch]"
            + ("" if isinstance(batches, Tensor) else f"; {_ADVICE_FOR_TEXT}")
        )
    is_quiet = bar is None or processes.index > 0
    with tqdm(batches, desc=bar, unit="batch", disable=is_quiet, leave=False) as progress:
        own = calls(progress, forward)
        if processes.are_several and is_sharded(model):
            counts = [call_on_each(model, _in_lockstep(processes, own, recording), forward)]
        else:
            counts = processes.each(lambda: call_on_each(model, own, forward))
    if not any(counts):
        raise ValueError("batches is empty; was it an iterator that has been used up?")


def input_device(model: nn.Module) -> torch.device:
    """Return where a model's inputs belong. An offloaded layer moves them itself."""
    return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu"))


def _in_lockstep(
    processes: Processes, batches: Iterable[Any], recording: Recording
) -> Iterator[Any]:
    """Yield batches until all processes run out, since a sharded model's calls are collectives.

    A process that has run out repeats its last batch as a filler, or borrows a blank one.
    """
    rest, last, is_first = iter(batches), list[Any](), True

    def advance() -> bool:
        for batch in rest:
            last[:] = [batch]
            return True
        return False

    while any(have := processes.each(advance)):
        if is_first and not all(have):
            lender = have.index(True)
            blank = processes.from_process(
                lender, map_leaves(last[0], _blank) if processes.index == lender else None
            )
            last[:] = last or [blank]
        recording._is_filler = not have[processes.index]
        is_first = False
        yield last[0]


def _blank(leaf: Any) -> Any:
    """Return a leaf of the same form without the data. A 1 is a valid token, label and mask."""
    if isinstance(leaf, Tensor):
        return torch.ones_like(leaf, device="cpu")
    return "1" if isinstance(leaf, str) else leaf


def call_on_each(model: nn.Module, batches: Iterable[Any], forward: Forward | None) -> int:
    """Move each batch to the model and call it, and return how many there were."""
    device, count = input_device(model), 0
    for batch in batches:
        if isinstance(batch, Attempt):
            with suppress(Exception):
                call_on_each(model, [batch.batch], forward)
            continue
        batch = map_leaves(batch, lambda x: x.to(device) if isinstance(x, Tensor) else x)
        count += 1
        try:
            forward(batch) if forward else call_model(model, batch)
        except Exception as error:
            # The batch is judged only after a failure, since a model may well take strings.
            if forward or not (fault := _likely_mistake(batch, model)):
                raise
            raise TypeError(
                f"a batch {fault}, and the model failed on it ({type(error).__name__}: {error}); "
                f"expected tensors with a batch axis; {_ADVICE_FOR_TEXT}"
            ) from error
    return count


def _likely_mistake(batch: Any, model: nn.Module) -> str:
    """Return why a batch looks like raw data or a single example, or nothing if it does not."""
    if not has_tensor(batch):
        keys = f" with the keys {list(batch)}" if isinstance(batch, Mapping) else ""
        return f"is a {type(batch).__name__}{keys} that holds no tensor"
    if getattr(unwrapped(model), "main_input_name", "") != "input_ids":
        return ""
    if isinstance(batch, Mapping):
        if "input_ids" not in batch:
            has_text = any(not has_tensor(v) and v is not None for v in batch.values())
            return f"has the keys {list(batch)}, but no input_ids" if has_text else ""
        batch = batch["input_ids"]
        if not isinstance(batch, Tensor):
            return f"has a {type(batch).__name__} as input_ids"
    return "is a single sequence" if isinstance(batch, Tensor) and batch.ndim == 1 else ""


def has_tensor(batch: Any) -> bool:
    """Return whether there is a tensor, or an object of unknown kind that may hold one."""
    plain = str | bytes | int | float | None | np.ndarray
    return not all(isinstance(leaf, plain) for leaf in leaves_of(batch))


def leaves_of(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(batch, leaves.append)
    return leaves


def map_leaves(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Return the batch with `function` applied to all that is not a mapping, tuple or list."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(value, function) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(map_leaves(x, function) for x in batch)
    return function(batch)


def call_model(model: nn.Module, batch: Any) -> object:
    """Call the model on a batch: a dict by keyword, and a tuple without its labels."""
    with casting_where_needed(model, leaves_of(batch)):
        return _call(model, batch, inspect.signature(unwrapped(model).forward).parameters)


def _call(model: nn.Module, batch: Any, parameters: Parameters) -> object:
    if isinstance(batch, Mapping):
        inputs = _inputs_in(model, batch, parameters)
        return [_call_on_dict(model, own, parameters) for own in inputs]
    if not isinstance(batch, tuple | list):
        return model(batch)
    needed = max(1, len(_needed(parameters)))
    takes_mask = any("mask" in name for name in list(parameters)[needed:])
    # One more item is the labels, unless it could as well be the mask.
    if len(batch) > needed + 1 or (
        takes_mask and len(batch) > needed and _is_like_a_mask(batch[-1])
    ):
        raise ValueError(
            f"a batch has {len(batch)} items and the model needs {needed}, so the rest have no "
            "clear place; use dicts, or pass forward=lambda batch: model(...)"
        )
    return model(*batch[:needed])


def _needed(parameters: Parameters) -> list[str]:
    positional = (p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return [p.name for p in positional if p.default is p.empty]


def _takes_the_dict(batch: Mapping[str, Any], parameters: Parameters) -> bool:
    """Return whether the model needs just one argument, and the batch has none of that name."""
    needed = _needed(parameters)
    return len(needed) == 1 and needed[0] not in batch


def columns_in(batch: Mapping[str, Any]) -> list[dict[str, str]]:
    """Return the keys of each named column, with the arguments that they stand for.

    The name comes first, as in "anchor_input_ids", or last, as in "input_ids_chosen".
    """
    found = filter(None, (_COLUMN_INPUT.fullmatch(str(key)) for key in batch))
    names = dict.fromkeys((own[1], own[3] if own[2] == "input_ids" else "") for own in found)
    return [
        {key: own[1] for key in batch if (own := re.fullmatch(form, str(key)))}
        for form in (f"{re.escape(first)}(.+){last}" for first, last in names)
        if form not in ("(.+)", "decoder_(.+)")
    ]


def _inputs_in(model: nn.Module, batch: Mapping[str, Any], parameters: Parameters) -> list[Any]:
    """Return the batch, or each of its columns if the model takes those one at a time."""
    columns = [own for own in columns_in(batch) if not own.keys() & parameters.keys()]
    rest = {key: value for key, value in batch.items() if not any(key in own for own in columns)}
    inputs = [{name: batch[key] for key, name in own.items()} for own in columns]
    if not any(_COLUMN_INPUT.fullmatch(str(key)) for key in rest):
        takes_one = "input_ids" in parameters or _takes_the_dict(batch, parameters)
        return inputs if inputs and takes_one else [batch]
    # Beside its plain input, a model of the user's own may read the columns from **kwargs.
    may_read_them = _takes_any(parameters) and not hasattr(unwrapped(model), "main_input_name")
    main = {key for key in rest if key in parameters and _COLUMN_INPUT.fullmatch(key)}
    are_alike = all(own.keys() & main for own in inputs)
    return [rest, *inputs] if are_alike and not may_read_them else [batch]


def _takes_any(parameters: Parameters) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def _call_on_dict(model: nn.Module, batch: Mapping[str, Any], parameters: Parameters) -> object:
    if _takes_the_dict(batch, parameters):
        try:
            return model(dict(batch))
        except (KeyError, TypeError, AttributeError) as error:
            raise TypeError(
                f"a batch has the keys {list(batch)}, and the model takes {list(parameters)}; it "
                f"failed on the whole dict ({type(error).__name__}: {error}); pass forward="
            ) from error
    unknown = set() if _takes_any(parameters) else batch.keys() - parameters.keys()
    if masks := [key for key in unknown if "mask" in str(key)]:
        raise ValueError(f"the model takes no argument {masks[0]!r}; pass forward=")
    return model(**{key: value for key, value in batch.items() if key not in unknown})


def _is_like_a_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.ndim == 2 and bool(((item == 0) | (item == 1)).all())
