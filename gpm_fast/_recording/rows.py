"""Takes a batch apart by its rows, which are the examples of a private recording."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpm_fast._recording.batches import columns_in, has_tensor, map_leaves

_PLAIN = str | bytes | int | float | None


class Pieces(dict[str, Tensor]):
    """A batch whose rows are not the examples that it was made from. `fault` says why."""

    def __init__(self, batch: Mapping[str, Tensor], fault: str) -> None:
        super().__init__(batch)
        self.fault = fault

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a mapping that `torch.load(weights_only=True)` takes."""
        return OrderedDict, (), None, None, iter(self.items())


def check_rows_are_examples(batch: Any) -> None:
    if isinstance(batch, Pieces):
        raise ValueError(f"a private recording needs one row for each example, but {batch.fault}")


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


def kept_span(keep: Tensor) -> tuple[Tensor, Tensor]:
    """Return where each row of a mask starts and stops being true."""
    return keep.byte().argmax(1), keep.shape[1] - keep.flip(1).byte().argmax(1)


def with_least_padding(batch: Mapping[str, Any], *, has_decoder: bool) -> Mapping[str, Any]:
    """Return the tokens padded on the right, and no further than the longest row.

    Padding on the left would let a long example move all others' positions. A decoder's own
    sequence, and any other column's, stays as it is.
    """
    keep = batch["attention_mask"] != 0
    start, stop = kept_span(keep)
    longest = int((stop - start).max())
    places = (torch.arange(longest, device=keep.device) + start[:, None]) % keep.shape[1]
    rows = torch.arange(len(keep), device=keep.device)[:, None]
    return {**batch} | {
        key: value[rows, places]
        for key, value in batch.items()
        if isinstance(value, Tensor) and value.shape[:2] == keep.shape
        if key == "attention_mask" or not value.is_floating_point()
        if not (has_decoder and key.startswith(("decoder_", "labels")))
        if not any(key in own for own in columns_in(batch))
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
