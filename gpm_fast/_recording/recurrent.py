"""The inputs of a recurrent layer's matrices. Its function hides them, so each layer runs again."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

from gpm_fast._recording.samples import Samples

_LAYERS = ("lstm", "gru", "rnn_tanh", "rnn_relu")
FUNCTIONS = frozenset({*_LAYERS, *(f"{name}_cell" for name in _LAYERS)})
_SETTINGS = ("hx", "params", "has_biases", "layers", "dropout", "train", "bidirectional")


def arguments(name: str, args: Sequence[Any]) -> dict[str, Any]:
    """Name a call's arguments. Packed sequences come with the batch's size at each step."""
    if name not in _LAYERS:
        return dict(zip(("input", "hx", "ih", "hh", "b_ih", "b_hh"), args, strict=False))
    is_packed = not isinstance(args[3], bool)
    names = ("input", "sizes", *_SETTINGS) if is_packed else ("input", *_SETTINGS, "batch_first")
    return dict(zip(names, args, strict=True))


def samples_by_weight(
    name: str, func: Callable[..., Any], given: dict[str, Any]
) -> Iterator[tuple[str, int | None, Callable[[], Samples]]]:
    """Yield each matrix's argument, its place there, and a function that gives its samples."""
    if name not in _LAYERS:
        state = given["hx"][0] if name == "lstm_cell" else given["hx"]
        yield "ih", None, lambda: Samples(given["input"], is_recurrent=True)
        yield "hh", None, lambda: Samples(state, source=given["input"], is_recurrent=True)
        return
    found = cache(lambda: list(_all_samples(func, given)))
    matrices = (at for at, parameter in enumerate(given["params"]) if parameter.ndim == 2)
    for number, at in enumerate(matrices):
        yield "params", at, partial(lambda number: found()[number], number)


def _all_samples(func: Callable[..., Any], given: dict[str, Any]) -> Iterator[Samples]:
    """Yield the samples of all matrices, in the order of the parameters."""
    x, sizes, directions = given["input"], given.get("sizes"), 1 + given["bidirectional"]
    is_lstm, has_biases = isinstance(given["hx"], tuple | list), given["has_biases"]
    states = given["hx"] if is_lstm else [given["hx"]]
    count = len(given["params"]) // (given["layers"] * directions)

    def by_step(values: Tensor) -> Tensor:
        if sizes is not None:
            return pad_packed_sequence(PackedSequence(values, sizes))[0]
        return values.transpose(0, 1) if given["batch_first"] else values

    def as_samples(steps: Tensor) -> Samples:
        if sizes is not None:
            return Samples(steps[is_real[..., 0]], is_unpadded=True)
        return Samples(by_step(steps), source=given["input"], is_recurrent=True)

    is_real = by_step(torch.ones_like(x[..., :1])) != 0
    for first in range(0, given["layers"] * directions, directions):
        own = [state[first : first + directions].contiguous() for state in states]
        parameters = given["params"][first * count : (first + directions) * count]
        settings = (own if is_lstm else own[0], parameters, has_biases, 1, 0.0, False)
        with warnings.catch_warnings():  # cuDNN would blame the user for this slice of its weights.
            warnings.filterwarnings("ignore", "RNN module weights are not part of")
            if sizes is None:
                y = func(x, *settings, directions > 1, given["batch_first"])[0]
            else:
                y = func(x, sizes, *settings, directions > 1)[0]
        for back, outputs in enumerate(by_step(y).chunk(directions, dim=-1)):
            # A sequence starts from the initial state, which in reverse is after its last step.
            has_started = is_real.roll(-1 if back else 1, 0)
            has_started[-1 if back else 0] = False
            before = outputs.roll(-1 if back else 1, 0).where(has_started, own[0][back])
            yield Samples(
                x, source=given["input"], is_unpadded=sizes is not None, is_recurrent=True
            )
            yield as_samples(before)
            if count % 2:  # An LSTM with `proj_size` has a third matrix.
                ih, hh, *biases, _ = parameters[back * count : (back + 1) * count]
                gates = functional.linear(by_step(x), ih) + functional.linear(before, hh)
                yield as_samples(_unprojected(gates + sum(biases), own[1][back], is_real, back))
        x = y


def _unprojected(gates: Tensor, cell: Tensor, is_real: Tensor, back: int) -> Tensor:
    """Return an LSTM's hidden states before their projection, given its gates at all steps."""
    enter, forget, new, leave = gates.chunk(4, dim=-1)
    added, kept, cells = enter.sigmoid() * new.tanh(), forget.sigmoid(), torch.empty_like(new)
    for step in range(len(gates))[:: -1 if back else 1]:
        cells[step] = cell = (kept[step] * cell + added[step]).where(is_real[step], cell)
    return leave.sigmoid() * cells.tanh()
