"""The kinds of module that say how their weights lie: ours, and those that users register."""

from torch import nn

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._model.layers.experts import expert_parts
from gpm_fast._model.layers.parts import Inputs, Part, Region, behaves_as, first_input
from gpm_fast._model.layers.standard import (
    attention_parts,
    convolution_parts,
    dense_parts,
    recurrent_parts,
)

_registered: dict[type[nn.Module], dict[str, Part]] = {}


def register_layer(
    module_type: type[nn.Module],
    *,
    weight: str = "weight",
    dim: int = -1,
    inputs: Inputs | None = None,
    part: str = "",
) -> None:
    """Let `GPM` project a parameter whose products a recording cannot see, as in a custom kernel.

    The module must use it only in products along `dim` with the (..., d) tensor that
    `inputs(module, args, kwargs)` gives for a call: by default, the first argument. Register each
    of several weights under a `part` of its own.
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(f"module_type is {module_type!r}; expected a subclass of torch.nn.Module")
    for name, value, kind in (("weight", weight, str), ("dim", dim, int), ("part", part, str)):
        if not isinstance(value, kind):
            raise TypeError(f"{name} is {value!r}; expected {kind.__name__}")
    if inputs is not None and not callable(inputs):
        raise TypeError(f"inputs is {inputs!r}; expected a function of (module, args, kwargs)")
    parts = _registered.setdefault(module_type, {})
    if any(other.weight != weight and other.name == part for other in parts.values()):
        raise ValueError(f"{module_type.__name__} already has a weight with part={part!r}")
    parts[weight] = Part(module_type.__name__, weight, Region(dim), inputs or first_input, part)


def parts_of(module: nn.Module) -> list[Part]:
    for kind in type(module).__mro__:
        if kind in _registered and behaves_as(module, kind):
            return [_checked(module, part) for part in _registered[kind].values()]
    kinds = (dense_parts, convolution_parts, attention_parts, recurrent_parts, expert_parts)
    return next(filter(None, (parts(module) for parts in kinds)), [])


def _checked(module: nn.Module, part: Part) -> Part:
    weight = dict(module.named_parameters(remove_duplicate=False)).get(part.weight)
    axes = 0 if weight is None else len(shape_of(weight))
    if not -axes <= part.region.dim < axes:
        raise ValueError(
            f"{part.kind} is registered with weight={part.weight!r} and dim={part.region.dim}, "
            "but has no such parameter or axis"
        )
    return part._replace(region=Region(part.region.dim % axes))
