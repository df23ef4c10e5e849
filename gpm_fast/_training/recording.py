"""One recording: the layers' inputs on their way into the bases."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpm_fast._bases.samples import check_mask
from gpm_fast._kinds.dense import input_rows
from gpm_fast._training.inventory import Site
from gpm_fast._training.patterns import check_setting, setting_for
from gpm_fast._training.sharing import SharedGrowths

Mask = Tensor | Mapping[str, Tensor | None] | None


class Recording:
    """What `GPM.record()` yields. Set `mask` before a call of the model to leave out padding."""

    __slots__ = ("_mask", "_names")  # so that a misspelt `mask` is an error

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._mask: Mask = None

    @property
    def mask(self) -> Mask:
        """True where a sample counts; or a mapping from name pattern to such a mask."""
        return self._mask

    @mask.setter
    def mask(self, mask: Mask) -> None:
        check_setting("recording.mask", mask, self._names, _check_mask)
        self._mask = mask


def _check_mask(mask: object, label: str) -> None:
    if mask is not None:
        check_mask(mask, label)


def _mask_for(site: Site, mask: Tensor | None, rows: torch.Size) -> Tensor | None:
    if mask is None:
        return None
    if mask.shape == rows[: mask.ndim]:
        return mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim)).expand(rows)
    if rows == (mask.numel(),):
        return mask.flatten()
    if len(rows) < mask.ndim:  # the layer comes after pooling
        return None
    raise ValueError(
        f"{site.label}: recording.mask has shape {tuple(mask.shape)}, "
        f"but the layer's samples come as {tuple(rows)}"
    )


class Observer(TorchFunctionMode):
    """Feeds each layer's input to its basis, and notices weights that are used elsewhere.

    Hooks cannot see such a use (`nn.MultiheadAttention` makes one), so its inputs are unknown.
    """

    def __init__(self, growths: SharedGrowths, recording: Recording) -> None:
        super().__init__()
        self.bypassed: set[Site] = set()
        self._growths = growths
        self._recording = recording
        self._sites = {id(site.weight): site for site in growths.sites}
        self._running: Site | None = None

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
            model.eval()
            for site in self._growths.sites:
                for module in site.modules:
                    enter = partial(self._enter, site)
                    stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                    stack.enter_context(
                        module.register_forward_hook(self._leave, prepend=True, always_call=True)
                    )
            stack.enter_context(torch.no_grad())
            # Compiled code does not notice new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # An active mode also keeps torch's transformers off their fast path, which skips hooks.
            stack.enter_context(self)
            yield

    def _enter(
        self, site: Site, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        rows = input_rows(args, kwargs)
        mask = setting_for(site.names, self._recording.mask, None)
        self._growths.add(site, rows, _mask_for(site, mask, rows.shape[:-1]))
        self._running = site

    def _leave(self, *_: object) -> None:
        self._running = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) or _holds_tensors(result):  # not a shape, dtype or device
            for operand in _operands(getattr(func, "__name__", ""), args, kwargs or {}):
                site = self._sites.get(id(operand))
                if site and site is not self._running:
                    self.bypassed.add(site)
        return result


def _holds_tensors(result: object) -> bool:
    return isinstance(result, tuple | list) and any(isinstance(item, Tensor) for item in result)


def _operands(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[object]:
    """The arguments whose values the function reads."""
    if name.startswith("new_") or name.endswith("_like"):
        return
    for argument in args[:1] if name in ("to", "type_as") else (*args, *kwargs.values()):
        yield from argument if isinstance(argument, tuple | list) else (argument,)
