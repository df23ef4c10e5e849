"""Follows what a model's tensors are computed from, which says whose mask may fit them."""

from collections.abc import Sequence

from torch import Tensor, nn

from gpm_fast._recording.views import ByTensor, tensors_in
from gpm_fast._torch_compat import base_of

MODEL = object()  # This is the origin of position tables, learnt queries and the like.
# A kernel that torch does not show may fill `zeros` or `empty` with anything.
_FACTORIES = ("arange", "linspace", "eye", "ones", "full")
# These leave each token in its place: the first kind in its first operand, and the second in all.
_BY_TOKEN = frozenset({"view", "reshape", "contiguous", "to", "chunk", "bmm", "baddbmm", "matmul"})
_BY_ENTRY = frozenset({"mul", "add", "relu", "gelu", "silu", "sigmoid", "tanh", "dropout"})


class Origins:
    """Passes each tensor's origin on: the model alone, or one input. A mixture has none."""

    def __init__(self) -> None:
        self._origins = ByTensor[object]()

    def of(self, tensor: object) -> object:
        return MODEL if isinstance(tensor, nn.Parameter) else self._origins.get(tensor)

    def set(self, tensor: Tensor, origin: object) -> None:
        self._origins.set(tensor, origin)

    def follow(
        self, name: str, operands: Sequence[Tensor], result: object, is_in_call: bool
    ) -> None:
        """Note one function. Outside the model's call, new tensors are the user's data."""
        origin = MODEL if operands or (is_in_call and name in _FACTORIES) else None
        for own in map(self.of, operands):
            if own is not MODEL:
                origin = own if origin is MODEL or origin is own else None
        for tensor in operands[:1] if name == "__setitem__" else tensors_in(result):
            is_written = any(tensor is own for own in operands) and self.of(tensor) is not origin
            if is_written:
                self._origins.discard(base_of(tensor))
            self._origins.discard(tensor) if origin is None else self.set(tensor, origin)


class Repeats:
    """Knows the tensors that hold all tokens, in their order, once for each expert.

    Their shape cannot tell them from an expert's gathered tokens, which no mask fits.
    """

    def __init__(self) -> None:
        self._repeats = ByTensor[bool]()

    def __contains__(self, tensor: object) -> bool:
        return bool(self._repeats.get(tensor))

    def follow(self, name: str, operands: Sequence[Tensor], result: object) -> None:
        if not operands or not (name in ("repeat", "expand") or self._repeats):
            return
        for tensor in operands[:1] if name == "__setitem__" else tensors_in(result):
            if name in ("repeat", "expand"):
                is_repeat = tensor.shape[1:] in (operands[0].shape, operands[0].shape[1:])
            elif name in _BY_ENTRY:
                whole = [own in self for own in operands if own.shape == tensor.shape]
                is_repeat = bool(whole) and all(whole)
            else:
                is_repeat = name in _BY_TOKEN and operands[name == "baddbmm"] in self
            self._repeats.set(tensor, True) if is_repeat else self._repeats.discard(tensor)
