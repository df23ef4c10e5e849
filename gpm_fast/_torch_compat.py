"""Every use of a private torch name. tests/tooling/test_torch_compat.py checks each."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib import import_module
from operator import attrgetter
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.hooks import RemovableHandle

_optimizers = import_module("torch.optim.optimizer")

foreach_add_ = torch._foreach_add_
# These give the mappings of the hooks around a step: an optimiser's own, and those of all.
step_hooks = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
GLOBAL_STEP_HOOKS = (
    _optimizers._global_optimizer_pre_hooks,
    _optimizers._global_optimizer_post_hooks,
)


def memory_view(address: int, count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor over memory that it does not own. Only living tensors' parts may be read."""
    nbytes = count * dtype.itemsize
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, (count,), (1,))


def version_of(tensor: Tensor) -> int | None:
    """Return how often torch has seen a tensor written, if it keeps count."""
    return None if tensor.is_inference() else tensor._version


def base_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor that this is a view of."""
    return tensor._base


def fires_step_hooks(optimizer: Optimizer) -> bool:
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def register_first_post_hook(optimizer: Optimizer, hook: Callable[..., None]) -> RemovableHandle:
    """Add a hook that runs after a step, and before all the others that do."""
    handle = optimizer.register_step_post_hook(hook)
    cast(Any, optimizer._optimizer_step_post_hooks).move_to_end(handle.id, last=False)
    return handle


def make_adam_state(optimizer: torch.optim.AdamW, group: dict[str, Any], weight: Tensor) -> None:
    """Give a parameter that has a gradient the state that its first step would give it."""
    optimizer._init_group(group | {"params": [weight]}, [], [], [], [], [], [])


def steps_during_backward(optimizer: object) -> bool:
    """Return whether this is a `ZeroRedundancyOptimizer` with `overlap_with_ddp`."""
    return bool(getattr(optimizer, "_overlap_with_ddp", False))


def has_running_statistics(module: nn.Module) -> bool:
    """Return whether a module is a norm that updates buffers in training mode."""
    if isinstance(module, nn.modules.batchnorm._NormBase):
        return module.track_running_stats
    is_parametrization = isinstance(module, nn.utils.parametrizations._SpectralNorm)
    return is_parametrization or "weight_u" in module._buffers


def persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return a module's own buffers that its state dict has."""
    skipped = module._non_persistent_buffers_set
    return {n: b for n, b in module._buffers.items() if b is not None and n not in skipped}


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a module's children. Unlike in `named_children`, one with two names comes twice."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


def local_tensor(dtensor: Any) -> Tensor:
    """Return the shard itself, where `to_local` would make an autograd node at every step."""
    local: Tensor = dtensor._local_tensor
    return local


def default_store(prefix: str) -> Any:
    store = torch.distributed.distributed_c10d._get_default_store()
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def fsdp_modules(model: nn.Module) -> list[Any]:
    """Return FSDP2's modules in the model, and those around it, which own what the others leave."""
    own = set(model.modules())
    if not any(getattr(module, "_is_fsdp_managed_module", False) for module in own):
        return []
    from torch.distributed._composable_state import _module_state_mapping
    from torch.distributed.fsdp import FSDPModule

    everywhere: list[Any] = [m for m in _module_state_mapping if isinstance(m, FSDPModule)]
    return [module for module in everywhere if not own.isdisjoint(module.modules())]


def fsdp_shards(fsdp_module: Any) -> Iterator[tuple[tuple[nn.Module, str], nn.Parameter]]:
    """Yield each slot that the module manages, with the shard that an optimiser would hold."""
    state = fsdp_module._get_fsdp_state()
    groups = vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]  # torch 2.11
    for parameter in (p for group in groups if group for p in group.fsdp_params):
        info, is_swapped = parameter._module_info, parameter.sharded_state.name != "SHARDED"
        shared = zip(info.shared_modules, info.shared_param_names, strict=True)
        for slot in [(info.module, info.param_name), *shared]:
            yield slot, parameter.sharded_param if is_swapped else getattr(*slot)


def cpu_multiplies_bf16() -> bool:
    """Return whether the processor has AMX, or AVX-512's dot products of bf16."""
    return torch.cpu._is_amx_tile_supported() or torch.cpu._is_avx512_bf16_supported()


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that can leave the stack and come back, without the flags of a `with`."""

    def __init__(self) -> None:
        cast(Any, super()).__init__()

    def put_on_stack(self) -> None:
        torch._C._push_on_torch_dispatch_stack(self)

    def lift(self) -> bool:
        """Leave the stack if this mode is on top, and return whether it was."""
        count = torch._C._len_torch_dispatch_stack()
        is_on_top = count > 0 and torch._C._get_dispatch_stack_at(count - 1) is self
        if is_on_top:
            torch._C._pop_torch_dispatch_stack(None)
        return is_on_top


def without_function_modes() -> AbstractContextManager[object]:
    """Return a context in which no `TorchFunctionMode` sees the calls."""
    return torch._C.DisableTorchFunction()
