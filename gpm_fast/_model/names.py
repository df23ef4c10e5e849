"""Modules by the names that they have without wrappers, so that a memory outlives those."""

from collections.abc import Iterator

from torch import nn

from gpm_fast._model import peft
from gpm_fast._torch_compat import children

_WRAPPED_CHILD = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    **peft.WRAPPED_CHILD,
}


def named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Yield each module with its name. One that is used in two places comes twice."""
    yield path, module
    if (copies := peft.saved_copies(module)) is not None:
        for name, child in copies:
            yield from named_modules(child, joined(path, name))
        return
    wrapped = _wrapped_child(type(module))
    # PEFT nests a wrapper for each adapted parameter of a module, so their adapters need its name.
    own = joined(path, vars(module).get("parameter_name", "")) if wrapped else path
    for name, inner in children(module):
        if name == "original_module" and wrapped:
            continue  # PEFT's wrapper has it inside the wrapped child too.
        yield from named_modules(inner, path if name == wrapped else joined(own, name))


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the outermost module whose forward has the model's own arguments."""
    wrapped = _wrapped_child(type(model))
    is_outermost = wrapped is None or peft.is_model(model)
    return model if is_outermost else unwrapped(model.get_submodule(wrapped or ""))


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def _wrapped_child(kind: type) -> str | None:
    return next(
        (_WRAPPED_CHILD[k.__name__] for k in kind.__mro__ if k.__name__ in _WRAPPED_CHILD), None
    )
