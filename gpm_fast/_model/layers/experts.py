"""The fused experts of transformers' common interface, whose kernels hide their products."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor, nn

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._model.layers.parts import Part, Region, Routed, first_input, is_opaque

_INTERFACE = ("has_gate", "has_bias", "is_transposed", "_apply_gate")


def expert_parts(module: nn.Module) -> list[Part]:
    if not _are_experts(module):
        return []
    dim, count = 1 if module.is_transposed else 2, shape_of(module.get_parameter("down_proj"))[0]
    stacks = (
        Part("Experts", weight, Region(dim), first_input, weight, route_to_experts=route)
        for weight, route in ((_up_name(module), _routed), ("down_proj", _activated))
    )
    return [p for s in stacks for p in s._replace(is_held_until_recorded=True).cut(count, count)]


def _are_experts(module: nn.Module) -> bool:
    """Test for the interface. With expert parallelism, equal names would mean other experts."""
    if "has_gate" not in vars(module) or not all(map(partial(hasattr, module), _INTERFACE)):
        return False
    own = dict(module.named_parameters(recurse=False))
    weights = [own.get(name) for name in (_up_name(module), "down_proj")]
    is_plain = all(
        w is not None and len(shape_of(w)) == 3 and not is_opaque(module, w) for w in weights
    )
    return is_plain and not getattr(module, "_is_expert_parallel", False)


def _up_name(module: nn.Module) -> str:
    return "gate_up_proj" if module.has_gate else "up_proj"


def _tokens_and_choices(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    tokens, chosen = [*args, *kwargs.values()][:2]
    tokens = kwargs.get("hidden_states", tokens).flatten(0, -2)
    return tokens, kwargs.get("top_k_index", chosen).reshape(len(tokens), -1)


def _routed(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: Tensor | None
) -> Iterator[Routed]:
    """Yield the tokens that each expert gets."""
    (tokens, chosen), count = _tokens_and_choices(args, kwargs), len(module.down_proj)
    if keep is not None:
        chosen = chosen.masked_fill(keep.reshape(-1, 1).to(chosen.device) == 0, count)
    experts, order = chosen.flatten().sort(stable=True)
    sizes = experts.bincount(minlength=count).tolist()  # Numbers past the last expert mean none.
    for places in (order // chosen.shape[1]).split(sizes)[:count]:
        yield tokens[places], places


def _activated(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any], keep: Tensor | None
) -> Iterator[Routed]:
    """Yield the inputs of each expert's second projection, which no implementation shows."""
    weights = getattr(module, _up_name(module))
    biases = getattr(module, f"{_up_name(module)}_bias") if module.has_bias else None
    for expert, (tokens, places) in enumerate(_routed(module, args, kwargs, keep)):
        weight = weights[expert] if module.is_transposed else weights[expert].T
        inner = tokens.to(weight.dtype) @ weight + (0 if biases is None else biases[expert])
        yield module._apply_gate(inner) if module.has_gate else module.act_fn(inner), places
