"""The hooks that stay on a protected model. In a copy or a pickle of the model they do nothing."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from gpm_fast._training.inventory import Inventory


class _Uncopied:
    def __init__(self, hook: Callable[[nn.Module], object] | None = None) -> None:
        self._hook = hook

    def __call__(self, module: nn.Module, *_: object) -> None:
        if self._hook:
            self._hook(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Uncopied, ()


class ModuleHooks:
    """Notes the layers that load a state dict, and keeps norms on their running statistics."""

    def __init__(self) -> None:
        self.loaded: set[nn.Module] = set()
        self._modes: dict[nn.Module, bool] = {}
        self._handles = ExitStack()
        self._modules: list[nn.Module] = []
        self._has_norms = False

    def __reduce__(self) -> tuple[Any, ...]:
        return ModuleHooks, ()  # a copy's hooks do nothing, so it must install its own

    def install(self, inventory: Inventory) -> None:
        layers = [module for site in inventory.with_adapters() for module in site.modules]
        norms = list(dict.fromkeys(inventory.norms.values()))
        if layers + norms == self._modules:
            return
        self.remove()
        self._modules = layers + norms
        keep = self._handles.enter_context
        for layer in layers:
            keep(layer.register_load_state_dict_post_hook(_Uncopied(self.loaded.add)))
        for norm in norms:
            keep(norm.register_forward_pre_hook(_Uncopied(self._enter_eval), prepend=True))
            keep(norm.register_forward_hook(_Uncopied(self._leave_eval), always_call=True))
        if norms:
            self._has_norms = True
            torch.compiler.reset()  # compiled code does not notice new hooks

    def remove(self) -> None:
        self._handles.close()
        self._modules = []
        if self._has_norms:
            self._has_norms = False
            torch.compiler.reset()

    def _enter_eval(self, norm: nn.Module) -> None:
        self._modes[norm], norm.training = norm.training, False

    def _leave_eval(self, norm: nn.Module) -> None:
        norm.training = self._modes.pop(norm, norm.training)
