"""Calls a model on each batch of a loader, in the way that its form suggests."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from gpm_fast._peers import Peers
from gpm_fast._projection.shards import is_dtensor
from gpm_fast._training.fsdp import own_parameters
from gpm_fast._training.names import unwrapped
from gpm_fast._training.ranks import in_lockstep
from gpm_fast._training.recording import Recording

Forward = Callable[[Any], object]


def run_batches(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Forward | None,
    bar: str | None,
    peers: Peers,
    recording: Recording,
) -> None:
    if isinstance(batches, Tensor | Mapping | str) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches is a {type(batches).__name__}; expected a loader or a list, such as [batch]"
        )
    is_quiet = bar is None or peers.rank > 0
    with tqdm(batches, desc=bar, unit="batch", disable=is_quiet, leave=False) as progress:
        if peers.are_several and any(map(is_dtensor, own_parameters(model))):
            counts = [_run(model, in_lockstep(peers, progress, recording), forward)]
        else:
            counts = peers.each(lambda: _run(model, progress, forward))
    if not any(counts):
        raise ValueError("batches is empty; was it an iterator that has been used up?")


def _run(model: nn.Module, batches: Iterable[Any], forward: Forward | None) -> int:
    device, count = next((p.device for p in model.parameters()), torch.device("cpu")), 0
    for batch in batches:
        batch, count = _moved(batch, device), count + 1
        forward(batch) if forward else _call(model, batch)
    return count


def _moved(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, Mapping):
        return {key: _moved(value, device) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return getattr(batch, "_make", type(batch))(_moved(value, device) for value in batch)
    return batch.to(device) if isinstance(batch, Tensor) else batch


def _call(model: nn.Module, batch: Any) -> object:
    parameters = inspect.signature(unwrapped(model).forward).parameters
    if isinstance(batch, Mapping):
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        unknown = set() if takes_any else batch.keys() - parameters.keys()
        if masks := [key for key in unknown if "mask" in str(key)]:
            raise ValueError(f"the model takes no argument {masks[0]!r}; pass forward=")
        return model(**{key: value for key, value in batch.items() if key not in unknown})
    if not isinstance(batch, tuple | list):
        return model(batch)
    positional = (p for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
    needed = max(1, sum(p.default is p.empty for p in positional))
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


def _is_like_a_mask(item: object) -> bool:
    return isinstance(item, Tensor) and item.ndim == 2 and bool(((item == 0) | (item == 1)).all())
