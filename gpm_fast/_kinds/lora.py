"""PEFT's layers. Only a plain LoRA adapter can keep its base layer's promise."""

from collections.abc import Iterator

from torch import nn

_PLAIN = {"Linear", "Conv1d", "Conv2d", "Conv3d", "Embedding"}


def is_a(module: nn.Module, class_name: str) -> bool:
    """By name, so that no optional package is imported."""
    return any(kind.__name__ == class_name for kind in type(module).__mro__)


def unsupported_method(module: nn.Module) -> str | None:
    if is_a(module, "PeftModel"):
        for config in module.peft_config.values():  # type: ignore[operator]
            if config.is_prompt_learning or config.is_adaption_prompt:
                return type(config).__name__.removesuffix("Config")
    configs = vars(module).get("peft_config", {}).values()
    if any(getattr(config, "layer_replication", None) for config in configs):
        return "layer replication"
    if not is_a(module, "BaseTunerLayer"):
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


def adapters_in(module: nn.Module) -> Iterator[tuple[nn.Module, nn.Module, nn.Module]]:
    """For each adapter: the base layer, and the modules A and B."""
    if is_a(module, "LoraLayer"):
        down, up = (dict(module.get_submodule(f"lora_{side}").named_children()) for side in "AB")
        for name in down:
            yield module.get_submodule("base_layer"), down[name], up[name]
