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

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._distributed.group import Processes
from gpm_fast._model.names import unwrapped
from gpm_fast._model.sharding import is_sharded
from gpm_fast._recording.hooks import Recording

Forward = Callable[[Any], object]
Parameters = Mapping[str, inspect.Parameter]

_COLUMN_INPUT = re.compile(r"(.+_|)(input_ids|pixel_values|input_features|input_values)\w*")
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
    leaves: list[Any] = []
    map_leaves(batch, leaves.append)
    return not all(isinstance(x, str | bytes | int | float | None | np.ndarray) for x in leaves)


def map_leaves(batch: Any, function: Callable[[Any], Any]) -> Any:
    """Return the batch with `function` applied to all that is not a mapping, tuple or list."""
    if isinstance(batch, Mapping):
        return {key: map_leaves(value, function) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(map_leaves(x, function) for x in batch)
    return function(batch)


def call_model(model: nn.Module, batch: Any) -> object:
    """Call the model on a batch: a dict by keyword, and a tuple without its labels."""
    parameters = inspect.signature(unwrapped(model).forward).parameters
    if dtype := _half_dtype(model):
        batch = map_leaves(batch, lambda x: x.to(dtype) if _is_floating(x) else x)
    if isinstance(batch, Mapping):
        return [_call_on_dict(model, own, parameters) for own in _inputs_in(batch, parameters)]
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


def _half_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the dtype of a model whose matrices, adapters aside, are all fp16 or all bf16."""
    weights = (p for name, p in model.named_parameters() if "lora_" not in name)
    dtypes = {p.dtype for p in weights if p.is_floating_point() and len(shape_of(p)) > 1}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None


def _is_floating(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point()


def _needed(parameters: Parameters) -> list[str]:
    positional = (p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
    return [p.name for p in positional if p.default is p.empty]


def _takes_the_dict(batch: Mapping[str, Any], parameters: Parameters) -> bool:
    """Return whether the model needs just one argument, and the batch has none of that name."""
    needed = _needed(parameters)
    return len(needed) == 1 and needed[0] not in batch


def _inputs_in(batch: Mapping[str, Any], parameters: Parameters) -> list[Mapping[str, Any]]:
    """Return the batch, or each of its columns if the model takes those one at a time.

    The keys then have a column's name in front, as "anchor_input_ids" and "chosen_input_ids" do.
    """
    found = (_COLUMN_INPUT.fullmatch(str(key)) for key in batch)
    prefixes = dict.fromkeys(own[1] for own in found if own)
    takes_one = "input_ids" in parameters or _takes_the_dict(batch, parameters)
    # An input without a prefix, or an argument with one, shows that the model takes them together.
    are_joined = any(name.startswith(tuple(prefixes)) for name in parameters)
    if are_joined or not (takes_one and prefixes):
        return [batch]
    return [
        {key.removeprefix(prefix): value for key, value in batch.items() if key.startswith(prefix)}
        for prefix in prefixes
    ]


def _call_on_dict(model: nn.Module, batch: Mapping[str, Any], parameters: Parameters) -> object:
    if _takes_the_dict(batch, parameters):
        try:
            return model(dict(batch))
        except (KeyError, TypeError, AttributeError) as error:
            raise TypeError(
                f"a batch has the keys {list(batch)}, and the model takes {list(parameters)}; it "
                f"failed on the whole dict ({type(error).__name__}: {error}); pass forward="
            ) from error
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    unknown = set() if takes_any else batch.keys() - parameters.keys()
    if masks := [key for key in unknown if "mask" in str(key)]:
        raise ValueError(f"the model takes no argument {masks[0]!r}; pass forward=")
    return model(**{key: value for key, value in batch.items() if key not in unknown})


def _is_like_a_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.ndim == 2 and bool(((item == 0) | (item == 1)).all())
