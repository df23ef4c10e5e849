"""Reads the masks that a model takes under names of its own.

Such a mask may be true for padding, or mark something else, and a wrong guess would leave real
tokens unprotected. So it counts only if its name or the data says what it means.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpm_fast._recording.products import kept_keys

_NOT_SEQUENCES = ("mask", "label", "token_type", "position")
_NOT_PADDING = ("loss", "label")


class Stream(NamedTuple):
    """A mask of a call, with the arguments that have an entry for each of its own."""

    given: Tensor
    sequences: list[Tensor]
    keep: Tensor | None  # It is true for real tokens, or None if that is not clear.


def inputs_of(given: Mapping[str, Any]) -> list[Tensor]:
    """Return the distinct arguments that may be sequences."""
    own = (v for name, v in given.items() if not any(word in name for word in _NOT_SEQUENCES))
    return list({id(v): v for v in own if isinstance(v, Tensor) and v.ndim > 1}.values())


def fitting(inputs: list[Tensor], shape: torch.Size) -> list[Tensor]:
    return [x for x in inputs if x.shape[:2] in (shape, shape[::-1])]


def streams_of(
    given: Mapping[str, Any], known: Container[str], *, reads_values: bool
) -> Iterator[Stream]:
    """Yield the masks that may mark padding. Without `reads_values`, only names can clear one."""
    inputs = [x for x in inputs_of(given) if x.ndim > 2 or not x.is_floating_point()]
    for name, raw in given.items():
        if "mask" not in name.lower() or name in known or not isinstance(raw, Tensor):
            continue
        mask = by_token(raw)
        if any(word in name for word in _NOT_PADDING) or not (own := fitting(inputs, mask.shape)):
            continue
        keep = None
        if raw.ndim == 2 and name.endswith("attention_mask"):
            keep = mask != 0
        elif raw.ndim == 2 and name.endswith("key_padding_mask"):
            keep = kept_keys(mask)
        elif reads_values:
            if (mask == mask.flatten()[:1]).all() or _is_causal(mask):
                continue
            keep = _clear_reading(mask, own[0])
        yield Stream(raw, own, None if own[1:] else keep)


def by_token(mask: Tensor) -> Tensor:
    """Return one entry for each token. Of an attention's matrix, that is the diagonal."""
    if mask.ndim > 2 and mask.shape[-1] == mask.shape[-2] > 1:
        mask = mask.diagonal(dim1=-2, dim2=-1)
    return mask.squeeze(tuple(range(1, mask.ndim))) if mask.ndim > 2 else mask


def _is_causal(mask: Tensor) -> bool:
    if len(mask) != mask.shape[1]:
        return False
    return torch.equal(mask == mask[0, 0], torch.ones_like(mask, dtype=torch.bool).tril())


def _clear_reading(mask: Tensor, sequence: Tensor) -> Tensor | None:
    """Return the real tokens, if only one of a mask's two values can stand for padding."""
    is_additive = bool(mask.min() < 0)
    if not is_additive and ((mask != 0) & (mask != 1)).any():
        return None
    marked = (kept_keys(mask) if is_additive else mask != 0).to(sequence.device)
    tokens = sequence if sequence.shape[:2] == mask.shape else sequence.transpose(0, 1)
    readings = [marked] if is_additive else [marked, ~marked]
    clear = [
        keep
        for keep in readings
        if (_are_runs(keep) or _are_runs(keep.T))
        and _are_alike(tokens[~keep])
        and not _are_alike(tokens[keep])
    ]
    if not clear and _are_runs(marked) and marked[:, 0].all() and marked[:, -1].any():
        clear = [marked]  # If true meant padding, the longest row would have nothing else.
    return clear[0].to(mask.device) if clear else None


def _are_runs(keep: Tensor) -> bool:
    """Return whether each row keeps one run of tokens, as padding on either side leaves it."""
    starts = keep[:, 0].long() + (keep[:, 1:] & ~keep[:, :-1]).sum(dim=1)
    return bool((starts == 1).all())


def _are_alike(tokens: Tensor) -> bool:
    return len(tokens) > 1 and bool((tokens == tokens[:1]).all())
