"""Finds the reads that no torch function shows: by TorchScript, by autograd and through caches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from gpm_fast._recording.views import tensors_in
from gpm_fast._torch_compat import DispatchMode, without_function_modes

# Making a parameter or a parametrization calls these, which read no values.
_ALIASING = ("detach.", "set_.")


class HiddenReads(DispatchMode):
    """Tells `on_read` of the operands of each operator that runs while this is not paused.

    It is paused within every torch function, so it costs little and leaves their kernels alone.
    """

    supports_higher_order_operators = True

    def __init__(self, on_read: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self._on_read, self._is_paused = on_read, False

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        is_lifted = self.lift()
        try:
            yield
        finally:
            self._is_paused = was_paused
            if is_lifted:
                self.put_on_stack()

    def __torch_dispatch__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        with without_function_modes():
            if not (self._is_paused or getattr(func, "__name__", "").startswith(_ALIASING)):
                self._on_read([own for x in (*args, *kwargs.values()) for own in tensors_in(x)])
            return func(*args, **kwargs)


def leaves_of(results: Iterable[Tensor], starts: Iterable[Tensor] = ()) -> list[Tensor]:
    """Return the leaves of autograd's graph behind the results, as far back as `starts`."""
    nodes: list[Any] = [own.grad_fn for own in results]
    seen, leaves = {None, *(own.grad_fn for own in starts)}, []
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes += (earlier for earlier, _ in node.next_functions)
            leaves += tensors_in(getattr(node, "variable", None))
    return leaves


def stored_tensors(module: nn.Module) -> Iterator[Tensor]:
    """Yield a module's own buffers and other tensors, apart from its parameters."""
    for value in vars(module).values():
        for item in value.values() if isinstance(value, dict) else [value]:
            yield from (own for own in tensors_in(item) if not isinstance(own, nn.Parameter))
