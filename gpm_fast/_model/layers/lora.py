"""PEFT's layers. Only a plain LoRA adapter can keep its base layer's promise."""

import copy
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gpm_fast._distributed.dtensor import whole

_PLAIN = {"Linear", "Conv1d", "Conv2d", "Conv3d", "Embedding", "ParamWrapper"}


def is_a(module: nn.Module, class_name: str) -> bool:
    """Test a module's class by name, so that no optional package is imported."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def unsupported_method(module: nn.Module) -> str | None:
    if is_a(module, "PeftModel"):
        for config in module.peft_config.values():  # type: ignore[operator]
            if config.is_prompt_learning or config.is_adaption_prompt:
                return type(config).__name__.removesuffix("Config")
    configs = vars(module).get("peft_config", {}).values()
    if any(getattr(config, "layer_replication", None) for config in configs):
        return "layer replication"
    if not is_a(module, "BaseTunerLayer") or is_a(module, "TrainableTokensLayer"):
        return None
    kind = type(module)
    is_quantized = "bit" in kind.__name__ or "Lora" in kind.__name__
    if not kind.__module__.startswith("peft.tuners.lora.") or not (
        kind.__name__ in _PLAIN or is_quantized
    ):
        return f"{kind.__module__.removeprefix('peft.tuners.').partition('.')[0]} ({kind.__name__})"
    if any(getattr(module, "use_dora", {}).values()):
        return "DoRA"
    return next((type(v).__name__ for v in getattr(module, "lora_variant", {}).values()), None)


def adapted_slot(layer: Any) -> tuple[nn.Module, str]:
    """Return the module and the name of the weight that a LoRA layer adds to."""
    return layer.get_base_layer(), vars(layer).get("parameter_name", "weight")


def adapters_in(layer: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield the modules A and B of each adapter."""
    down, up = (dict(layer.get_submodule(f"lora_{side}").named_children()) for side in "AB")
    return ((down[name], up[name]) for name in down)


def active_deltas(layer: Any) -> Iterator[Tensor]:
    """Yield what each adapter in effect adds to the weight."""
    if not (layer.disable_adapters or layer.merged):
        for name in layer.active_adapters:
            if name in layer.lora_A or name in layer.lora_embedding_A:
                yield _gathered(layer, name).get_delta_weight(name)


def _gathered(layer: Any, name: str) -> Any:
    """Return a stand-in with whole A and B if they are for experts, which shards may cut in two."""
    if vars(layer).get("num_experts", 1) == 1:
        return layer
    stand_in = copy.copy(layer)
    for side in ("lora_A", "lora_B"):
        vars(stand_in)[side] = {
            name: SimpleNamespace(weight=whole(getattr(layer, side)[name].weight))
        }
    return stand_in
