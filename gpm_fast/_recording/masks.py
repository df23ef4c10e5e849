"""Reads the masks among a call's arguments, and says which of them are known to mark padding.

A mask of observed steps or of a prefix has the very values of one of padding, and a wrong guess
would leave real tokens unprotected. So only a name can make a mask count.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gpm_fast._recording.products import HIDING, kept_keys
from gpm_fast._recording.views import has_own_entries

_NOT_SEQUENCES = ("mask", "label", "token_type", "position")
_NOT_PADDING = ("loss", "label")
_ATTENTION, _KEY_PADDING = "attention_mask", "key_padding_mask"


@dataclass(eq=False)
class Stream:
    """A mask of a call, with the arguments that have an entry for each of its own."""

    name: str
    given: Tensor
    mask: Tensor  # This has the given values, one for each token.
    sequences: list[Tensor]
    keep: Tensor | None = None  # It is true for real tokens, or None if that is not known.

    @property
    def is_for_torch(self) -> bool:
        """Whether it has the name of torch's masks, which have the batch first in any layout."""
        return self.name.endswith(_KEY_PADDING)

    def has_shape_of(self, other: Tensor | None) -> bool:
        return other is not None and self.mask.shape in (other.shape, other.shape[::-1])

    @cached_property
    def may_mark_padding(self) -> bool:
        """Whether the values call for a warning. Those of causal or scattered masks do not."""
        mask = torch.atleast_2d(self.mask)
        marked = mask > HIDING if _is_signed(mask) and mask.min() < 0 else mask != 0
        if marked.all() or not marked.any():
            return False
        if self.keep is not None or "pad" in self.name or self.name == _ATTENTION:
            return True
        readings = (marked, ~marked, marked.T, ~marked.T)
        return not _is_causal(marked) and any(map(_is_padded, readings))

    def looks_inverted(self) -> bool:
        """Return whether `keep` leaves a row empty and none full, as the opposite of it would."""
        if self.keep is None or self.keep.ndim != 2:
            return False
        return not (self.keep.any(dim=1).all() or self.keep.all(dim=1).any())


def inputs_of(given: Mapping[str, Any]) -> list[Tensor]:
    """Return the distinct arguments that may be sequences."""
    own = (v for name, v in given.items() if not any(w in name.lower() for w in _NOT_SEQUENCES))
    return list({id(v): v for v in own if _is_dense(v) and v.ndim > 1}.values())


def fitting(inputs: list[Tensor], shape: torch.Size) -> list[Tensor]:
    return [x for x in inputs if x.shape[:2] in (shape, shape[::-1])]


def streams_of(
    given: Mapping[str, Any], known: Container[str] = (), *, reads_values: bool = False
) -> Iterator[Stream]:
    """Yield a call's masks. Without `reads_values`, names and shapes alone decide their `keep`."""
    inputs = inputs_of(given)
    for name, raw in _masks_in(given, known):
        mask = _by_token(raw)
        if not mask.numel() or not (mask.ndim == 2 or name.endswith(_KEY_PADDING)):
            continue
        prefix = name.removesuffix(_ATTENTION).removesuffix(_KEY_PADDING)
        namesakes = {n: v for n, v in given.items() if prefix and f"{n}_".startswith(prefix)}
        named = fitting(inputs_of(namesakes), mask.shape)
        own, keep = named or fitting(inputs, mask.shape), None
        if raw.ndim <= 2 and name.endswith(_KEY_PADDING):
            keep = kept_keys(mask)
        elif raw.ndim == 2 and name.endswith(_ATTENTION) and (named or not prefix):
            keep = attended(mask)
        elif reads_values and "pad" in name and len(own) == 1:
            keep = _clear_reading(mask, own[0])
        channels_first = [x for x in inputs if x.ndim == 3 and x.shape[::2] == mask.shape]
        yield Stream(name, raw, mask, own or (channels_first if keep is None else []), keep)


def attended(mask: Tensor) -> Tensor:
    """Return the real tokens of a mask of ones, or of one that is added to attention's scores.

    Each row is read alone, so that no example decides how another is read.
    """
    if not _is_signed(mask) or not mask.numel():
        return mask != 0
    is_additive = (mask < 0).any(dim=1, keepdim=True)
    if mask.is_floating_point():
        is_additive |= (mask == 0).all(dim=1, keepdim=True)
    return torch.where(is_additive, mask > HIDING, mask != 0)


def _masks_in(given: Mapping[str, Any], known: Container[str]) -> Iterator[tuple[str, Tensor]]:
    for name, value in given.items():
        lower = name.lower()
        if "mask" not in lower or name in known or any(word in lower for word in _NOT_PADDING):
            continue
        if isinstance(value, Mapping | list | tuple):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            yield from ((f"{name}[{key!r}]", own) for key, own in items if _is_dense(own))
        elif _is_dense(value):
            yield name, value


def _is_dense(value: object) -> bool:
    return isinstance(value, Tensor) and has_own_entries(value)


def _is_signed(mask: Tensor) -> bool:
    return mask.dtype.is_signed and not mask.is_complex()


def _by_token(mask: Tensor) -> Tensor:
    """Return one entry for each token. Of an attention's matrix, that is the diagonal."""
    if mask.ndim > 2 and mask.shape[-1] == mask.shape[-2] > 1:
        mask = mask.diagonal(dim1=-2, dim2=-1)
        return mask[:, 0] if mask.ndim == 3 else mask
    return mask.squeeze(tuple(range(1, mask.ndim))) if mask.ndim > 2 else mask


def _is_causal(marked: Tensor) -> bool:
    if len(marked) != marked.shape[1]:
        return False
    return torch.equal(marked == marked[0, 0], torch.ones_like(marked).tril())


def _clear_reading(mask: Tensor, sequence: Tensor) -> Tensor | None:
    """Return the real tokens of a mask of padding, if only one of its values can stand for them."""
    if _is_signed(mask) and mask.min() < 0:
        return mask > HIDING
    if ((mask != 0) & (mask != 1)).any():
        return None
    marked = (mask != 0).to(sequence.device)
    tokens = sequence if sequence.shape[:2] == mask.shape else sequence.transpose(0, 1)
    clear = [
        keep
        for keep in (marked, ~marked)
        if (_is_padded(keep) or _is_padded(keep.T))
        and _are_alike(tokens[~keep])
        and not _are_alike(tokens[keep])
    ]
    if not clear and _is_padded(marked) and marked[:, 0].all() and marked[:, -1].any():
        clear = [marked]  # If true meant padding, the longest row would have nothing else.
    return clear[0].to(mask.device) if clear and not clear[0].all() else None


def _is_padded(keep: Tensor) -> bool:
    """Return whether the rows keep one run each, through one column, as padding leaves them."""
    keep = keep[keep.any(dim=1)]
    starts = keep[:, 0].long() + (keep[:, 1:] & ~keep[:, :-1]).sum(dim=1)
    return bool((starts == 1).all() and keep.all(dim=0).any())


def _are_alike(tokens: Tensor) -> bool:
    return len(tokens) > 1 and bool((tokens == tokens[:1]).all())
