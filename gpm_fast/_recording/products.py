"""The torch functions that multiply a weight by inputs, and the samples that each gives it."""

import inspect
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpm_fast._recording import recurrent
from gpm_fast._recording.samples import Samples
from gpm_fast._recording.views import is_same_data

Arguments = dict[str, Any]
HIDING = -100  # A score this far down has no weight after a softmax.
_ATTENTION = inspect.signature(functional.multi_head_attention_forward)


class Product(NamedTuple):
    """One factor of a call, seen as a weight."""

    argument: str
    across: tuple[int, ...]  # A sample meets these axes of the factor, in this order.
    samples: Callable[[], Samples]  # They may be costly, so they are made only for a weight.
    place: int | None = None  # This is the factor's place in an argument that is a list.
    paired: Mapping[int, int] = MappingProxyType({})  # These axes run along ones of the samples.
    groups: int = 1  # The factor's first axis has so many parts, each with a slice of a sample.
    rows: slice | None = None  # Only this part of the factor's first axis meets the samples.
    is_symmetric: bool = False  # The other factor could as well be the weight.

    def factor(self, given: Arguments) -> Any:
        value = given[self.argument]
        return value if self.place is None else value[self.place]


def products_of(
    name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Arguments
) -> tuple[Arguments, list[Product]]:
    """Return a call's arguments by name, and its products. Most functions have none."""
    names, find = _FUNCTIONS.get(name, ("", None))
    if name in recurrent.FUNCTIONS and not kwargs:
        given = recurrent.arguments(name, args)
        found = recurrent.samples_by_weight(name, func, given)
        return given, [Product(argument, (1,), own, index) for argument, index, own in found]
    if find is None or len(args) > len(names.split()) or kwargs.get("out") is not None:
        return {}, []
    given = dict(zip(names.split(), args, strict=False)) | kwargs
    return given, list(find(given))


def _linear(given: Arguments) -> Iterator[Product]:
    yield Product("weight", (given["weight"].ndim - 1,), lambda: Samples(given["input"]))


def _matmul(left: str, right: str, given: Arguments) -> Iterator[Product]:
    counts = given[left].ndim, given[right].ndim
    batch = string.ascii_uppercase[: max(0, max(counts) - 2)]
    labels = [
        (batch + own)[-count:] if count > 1 else "j"
        for own, count in zip(("ij", "jk"), counts, strict=True)
    ]
    return _contraction(given, {left: labels[0], right: labels[1]}, batch + "ik")


def _tensordot(given: Arguments) -> Iterator[Product]:
    left, right, dims = given["a"].ndim, given["b"].ndim, given.get("dims", 2)
    if isinstance(dims, int):
        dims = range(left - dims, left), range(dims)
    if isinstance(dims, Tensor) or not all(isinstance(own, Sequence) for own in dims):
        return iter(())
    a, b = string.ascii_lowercase[:left], list(string.ascii_uppercase[:right])
    for own, other in zip(*dims, strict=True):
        b[other] = a[own]
    kept = "".join(set(a).symmetric_difference(b))
    return _contraction(given, {"a": a, "b": "".join(b)}, kept)


def _einsum(given: Arguments) -> Iterator[Product]:
    """Serve an equation of two factors. Each axis of an ellipsis gets a digit as its label."""
    if isinstance(given["a"], tuple | list):
        given.update(zip("abc", given["a"], strict=False))
    if not isinstance(given["equation"], str) or "b" not in given or "c" in given:
        return iter(())
    inputs, arrow, output = given["equation"].replace(" ", "").partition("->")
    labels = {
        name: own.replace("...", string.digits[: max(0, given[name].ndim - len(own) + 3)][::-1])
        for name, own in zip("ab", inputs.split(","), strict=True)
    }
    single = "".join(label for label in inputs if inputs.count(label) == 1)
    return _contraction(given, labels, (output if arrow else single) + string.digits)


def _contraction(given: Arguments, labels: dict[str, str], output: str) -> Iterator[Product]:
    """Yield each of two factors as the weight, the second first. A label names one axis."""
    for weight, other in ([*labels][::-1], [*labels]):
        own, theirs, x = labels[weight], labels[other], given[other]
        summed = [label for label in own if label in theirs and label not in output]
        rest = [label for label in theirs if label not in summed]
        sizes = dict(zip(own, given[weight].shape, strict=False))
        is_equal = {label: sizes.get(label) == n for label, n in zip(theirs, x.shape, strict=False)}
        are_distinct = (len(sizes), len(is_equal)) == (given[weight].ndim, x.ndim)
        if summed and are_distinct and all(map(is_equal.get, summed)):
            order = [theirs.index(label) for label in (*rest, *summed)]
            yield Product(
                weight,
                tuple(map(own.index, summed)),
                partial(_summed_last, x, order, len(rest)),
                paired={own.index(label): at for at, label in enumerate(rest) if is_equal[label]},
                is_symmetric=True,
            )


def _summed_last(x: Tensor, order: list[int], kept: int) -> Samples:
    return Samples(x.permute(order).flatten(kept), source=x)


def _convolution(given: Arguments) -> Iterator[Product]:
    across = tuple(range(1, given["weight"].ndim))
    yield Product("weight", across, partial(_patches, given), groups=given.get("groups", 1))


def _patches(given: Arguments) -> Samples:
    """Return a view of shape (batch, *positions, channels, *kernel); a copy could be huge."""
    x, kernel, padding = given["input"], given["weight"].shape[2:], given.get("padding", 0)

    def each(setting: Any) -> list[int]:
        values = [setting] if isinstance(setting, int) else list(setting)
        return values * (len(kernel) // len(values))

    strides, dilations = each(given.get("stride", 1)), each(given.get("dilation", 1))
    spans = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    if padding == "same":
        pads = [(span // 2, span - span // 2) for span in spans]
    else:
        pads = [(pad, pad) for pad in each(0 if padding == "valid" else padding)]

    def unfolded(values: Tensor) -> Tensor:
        values = functional.pad(values, [pad for pair in reversed(pads) for pad in pair])
        for axis, (span, stride, dilation) in enumerate(
            zip(spans, strides, dilations, strict=True)
        ):
            values = values.unfold(axis + 2, span + 1, stride)[..., ::dilation]
        return values.movedim(1, 1 + len(kernel))

    x = x if x.ndim == len(kernel) + 2 else x[None]
    return Samples(unfolded(x), 1 + len(kernel), source=x, unfold=unfolded)


def _transposed_convolution(given: Arguments) -> Iterator[Product]:
    """Yield the product with each position's channels. The output is a sum of those."""
    if given.get("groups", 1) == 1:
        x, channels = given["input"], 1 - given["weight"].ndim
        yield Product("weight", (0,), lambda: Samples(x.movedim(channels, -1), source=x))


def _attention(given: Arguments) -> Iterator[Product]:
    size, padding = given["embed_dim_to_check"], given.get("key_padding_mask")
    keep = None if padding is None else kept_keys(padding)
    is_self = is_same_data(given["query"], given["key"])

    def samples(name: str) -> Samples:
        x = _attended(given) if name == "out" else given[name]
        own = keep if is_self or name in ("key", "value") else None
        rows = x.transpose(0, 1) if x.ndim == 3 else x
        return Samples(rows, source=x, keep=own, is_turned=x.ndim == 3)

    for at, name in enumerate(("query", "key", "value")):
        if given.get("use_separate_proj_weight"):
            yield Product(f"{name[0]}_proj_weight", (1,), partial(samples, name))
        else:
            rows = slice(at * size, (at + 1) * size)
            yield Product("in_proj_weight", (1,), partial(samples, name), rows=rows)
    yield Product("out_proj_weight", (1,), partial(samples, "out"))


def _attended(given: Arguments) -> Tensor:
    """Return the last projection's input, by running the attention with the identity there."""
    weight = given["out_proj_weight"]
    identity = torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device)
    last: Arguments = {"out_proj_weight": identity, "out_proj_bias": None}
    return functional.multi_head_attention_forward(**given | last)[0]


def kept_keys(mask: Tensor) -> Tensor:
    """Invert one of torch's masks, which are true or far below zero for padding."""
    return mask > HIDING if mask.is_floating_point() else mask == 0


_CONVOLVES = "input weight bias stride padding dilation groups", _convolution
_SPREADS = (
    "input weight bias stride padding output_padding groups dilation",
    _transposed_convolution,
)
_FUNCTIONS: dict[str, tuple[str, Callable[[Arguments], Iterator[Product]] | None]] = {
    "linear": ("input weight bias", _linear),
    "matmul": ("input other", partial(_matmul, "input", "other")),
    "__matmul__": ("input other", partial(_matmul, "input", "other")),
    "linalg_matmul": ("input other", partial(_matmul, "input", "other")),
    "mv": ("input vec", partial(_matmul, "input", "vec")),
    "addmv": ("input mat vec", partial(_matmul, "mat", "vec")),
    "tensordot": ("a b dims", _tensordot),
    "mm": ("input mat2", partial(_matmul, "input", "mat2")),
    "bmm": ("input mat2", partial(_matmul, "input", "mat2")),
    "addmm": ("input mat1 mat2", partial(_matmul, "mat1", "mat2")),
    "baddbmm": ("input batch1 batch2", partial(_matmul, "batch1", "batch2")),
    "einsum": ("equation a b", _einsum),
    **{f"conv{axes}d": _CONVOLVES for axes in (1, 2, 3)},
    **{f"conv_transpose{axes}d": _SPREADS for axes in (1, 2, 3)},
    "multi_head_attention_forward": (" ".join(_ATTENTION.parameters), _attention),
}
