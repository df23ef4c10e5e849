"""`Origins`: which tensors are computed from the model alone, or from just one of its inputs."""

from collections.abc import Sequence

from torch import Tensor, nn

from gpm_fast._recording.views import ByTensor, tensors_in
from gpm_fast._torch_compat import base_of

MODEL = object()  # This is the origin of position tables, learnt queries and the like.
# A kernel that torch does not show may fill `zeros` or `empty` with anything.
_FACTORIES = ("arange", "linspace", "eye", "ones", "full")


class Origins:
    """Passes each tensor's origin on to what is computed from it. A mixture has none."""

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
