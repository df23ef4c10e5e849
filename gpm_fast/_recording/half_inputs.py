"""Lets a model in fp16 or bf16 take a batch in another dtype, and rounds no more than it must."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._recording.views import tensors_in

_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.RNNBase)


@contextmanager
def casting_where_needed(model: nn.Module, leaves: list[Any]) -> Iterator[None]:
    """Cast to a half model's dtype the operands of each function that refuses them as they are.

    The batch itself is not cast, since a model may take timesteps or positions in fp32.
    """
    with ExitStack() as stack:
        if (given := _dtypes(leaves)) and (dtype := _half_dtype(model)) and given != {dtype}:
            mode = stack.enter_context(_Casting(dtype))
            for layer in (own for own in model.modules() if _takes_only(own, dtype)):
                hook = layer.register_forward_pre_hook(
                    lambda _, *call: mode.cast(call), prepend=True, with_kwargs=True
                )
                stack.enter_context(hook)
        yield


class _Casting(TorchFunctionMode):
    """A recording sees only the functions that return, so a refused one adds no samples."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            are_mixed = _dtypes([*args, *kwargs.values()]) > {self._dtype}
            if not are_mixed or isinstance(error, torch.OutOfMemoryError):
                raise
        return func(*self.cast(args), **self.cast(kwargs))

    def cast(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self.cast, value))
        if isinstance(value, dict):
            return {key: self.cast(own) for key, own in value.items()}
        needs_it = isinstance(value, Tensor | PackedSequence) and _dtypes([value]) - {self._dtype}
        return value.to(self._dtype) if needs_it else value


def _takes_only(layer: nn.Module, dtype: torch.dtype) -> bool:
    """Return whether a layer is one of torch's whose input is read before any function runs."""
    is_plain = isinstance(layer, _LAYERS) and type(layer).forward.__module__.startswith("torch.")
    return is_plain and _dtypes([*layer.parameters()]) == {dtype}


def _dtypes(values: list[Any]) -> set[torch.dtype]:
    return {own.dtype for value in values for own in tensors_in(value) if own.is_floating_point()}


def _half_dtype(model: nn.Module) -> torch.dtype | None:
    """Return the dtype of a model whose matrices, adapters aside, are all fp16 or all bf16."""
    weights = (p for name, p in model.named_parameters() if "lora_" not in name)
    dtypes = {p.dtype for p in weights if p.is_floating_point() and len(shape_of(p)) > 1}
    return dtypes.pop() if dtypes in ({torch.float16}, {torch.bfloat16}) else None
