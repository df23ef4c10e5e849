"""The hooks that stay on a protected model. A copy or a pickle of the model has none of them."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from gpm_fast._model.scan import ModelScan
from gpm_fast._warnings import DriftWarning, warn


class _Uncopied:
    """A hook whose copies do nothing. Models that earlier releases pickled name this class."""

    def __init__(self, hook: Callable[[nn.Module], object] | None = None) -> None:
        self._hook = hook

    def __call__(self, module: nn.Module, *_: object) -> None:
        if self._hook:
            self._hook(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (nullcontext(), "__exit__")  # This takes any arguments, and does nothing.


class _FrozenStatistics:
    """A norm's state while GPMs hold it still. It takes the place of `reset_running_stats`."""

    def __init__(self, norm: nn.Module) -> None:
        self.norm = norm
        self.holders = 0
        self.was_training = False

    def __call__(self) -> None:
        if not self.holders:
            warn(
                DriftWarning,
                "the running statistics of a copy of a protected model are being reset, as "
                "update_bn does, so the copy will lose the protected outputs; leave that out, "
                "since the statistics that were recorded hold for averaged weights too",
            )
            type(self.norm).reset_running_stats(self.norm)  # type: ignore[attr-defined]

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.norm, "reset_running_stats")  # A pickle gets the norm's own method.

    def __deepcopy__(self, memo: dict[int, Any]) -> "_FrozenStatistics":
        return _FrozenStatistics(deepcopy(self.norm, memo))

    def state_without_hooks(self) -> dict[str, Any]:
        """Take the place of the norm's `__getstate__`, so that no pickle names this package."""
        state = dict(type(self.norm).__getstate__(self.norm))
        state.pop("__getstate__", None)
        for name, hooks in state.items():
            if isinstance(hooks, OrderedDict) and name.endswith("_hooks"):
                others = (
                    item for item in hooks.items() if item[1] not in (_enter_eval, _leave_eval)
                )
                state[name] = OrderedDict(others)
        return state


# TorchScript compiles a module's hooks, so these are plain functions with nothing in them for it.
def _enter_eval(module: Any, args: tuple[Tensor]) -> None:
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        state = module.reset_running_stats
        if getattr(state, "holders", 0) and module.training:
            state.was_training, module.training = True, False


def _leave_eval(module: Any, args: tuple[Tensor], output: Tensor) -> None:
    if not torch.jit.is_scripting():  # type: ignore[attr-defined]
        state = module.reset_running_stats
        if getattr(state, "was_training", False):
            state.was_training, module.training = False, True


class ModuleHooks:
    """Notes the modules that load a state dict, and keeps norms on their running statistics."""

    def __init__(self) -> None:
        self.loaded: set[nn.Module] = set()
        self._handles = ExitStack()
        self._modules: list[nn.Module] | None = []

    def install(self, scan: ModelScan | None) -> None:
        """Hook the scan's modules and no others; with None, remove all hooks."""
        owners = [*dict.fromkeys(m for own in scan.tensors for m in own.modules)] if scan else []
        norms = list(dict.fromkeys(scan.structure.norms.values())) if scan else []
        if [*owners, *norms] == self._modules:
            return
        self._modules = None  # An interrupt leaves some of the hooks, which the next call removes.
        self._handles.close()
        keep = self._handles.enter_context
        for module in owners:
            keep(module.register_load_state_dict_post_hook(_Uncopied(self.loaded.add)))
        if norms:
            self._handles.callback(torch.compiler.reset)
            torch.compiler.reset()  # Compiled code does not notice hooks that come or go.
        for norm in norms:
            state = vars(norm).get("reset_running_stats")
            state = state if isinstance(state, _FrozenStatistics) else _FrozenStatistics(norm)
            vars(norm).update(reset_running_stats=state, __getstate__=state.state_without_hooks)
            state.holders += 1
            self._handles.callback(_release, state)
            keep(norm.register_forward_pre_hook(_enter_eval, prepend=True))
            keep(norm.register_forward_hook(_leave_eval, always_call=True))
        self._modules = [*owners, *norms]


def _release(state: _FrozenStatistics) -> None:
    state.holders -= 1
    if not state.holders:
        del state.norm.reset_running_stats, state.norm.__getstate__
