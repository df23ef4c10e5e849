"""All that the package knows of PEFT's classes. Only plain LoRA can keep a layer's promise."""

import copy
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from gpm_fast._model.layers.found import FOUND
from gpm_fast._model.layers.parts import Region, is_a
from gpm_fast._model.placement import Slot
from gpm_fast._model.sharding import placement_of
from gpm_fast._model.sites import Adapter, Reason, Site, adapters_of

WRAPPED_CHILD = {
    "PeftModel": "base_model",
    "BaseTuner": "model",
    "BaseTunerLayer": "base_layer",
    "TrainableTokensWrapper": "token_adapter",
}
_PLAIN = {"Linear", "Conv1d", "Conv2d", "Conv3d", "Embedding", "ParamWrapper"}


def is_model(module: nn.Module) -> bool:
    return is_a(module, "PeftModel")


def is_adapter_name(name: str) -> bool:
    return any(part.startswith(("lora_", "trainable_tokens")) for part in name.split("."))


def reads_parameter_early(layer: nn.Module) -> bool:
    """Return whether a LoRA layer reads its weight just before the module's call."""
    return is_a(layer, "ParamWrapper")


def saved_copies(module: Any) -> list[tuple[str, nn.Module]] | None:
    """Return what counts of a module that PEFT trains a copy of. The one in use has no name."""
    if not is_a(module, "ModulesToSaveWrapper"):
        return None
    copies = [*module.modules_to_save.named_children(), ("", module.original_module)]
    return [
        ("" if name in module.active_adapters[:1] else name, child)
        for name, child in copies
        if name in module.active_adapters[:1]
        or not module.active_adapters
        or any(p.requires_grad for p in child.parameters())
    ]


def token_layers(modules: Iterable[nn.Module]) -> dict[nn.Module, Any]:
    """Return the layers for trainable tokens, by the embedding or head that each wraps."""
    layers: list[Any] = [module for module in modules if is_a(module, "TrainableTokensLayer")]
    return {layer.base_layer: layer for layer in layers}


def trained_tokens(layer: Any) -> list[int]:
    return [] if layer is None else [int(i) for ids in layer.token_indices.values() for i in ids]


def lora_layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return list(dict.fromkeys(module for module in modules if is_a(module, "LoraLayer")))


def unsupported_method(module: nn.Module) -> str | None:
    """Return the name of a method that would change the protected outputs, if it is one."""
    if is_model(module):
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


def adapted_slot(layer: Any) -> Slot:
    """Return the module and the name of the weight that a LoRA layer adds to."""
    return layer.get_base_layer(), vars(layer).get("parameter_name", "weight")


def active_deltas(layer: Any) -> Iterator[Tensor]:
    """Yield what each adapter in effect adds to the weight."""
    if not (layer.disable_adapters or layer.merged):
        for name in layer.active_adapters:
            if name in layer.lora_A or name in layer.lora_embedding_A:
                yield _gathered(layer, name).get_delta_weight(name)


def _gathered(layer: Any, name: str) -> Any:
    """Return a stand-in with whole A and B if their shards are flat, or may cut an expert's."""
    is_embedding = name in layer.lora_embedding_A
    sides = [f"lora_{'embedding_' * is_embedding}{letter}" for letter in "AB"]
    held = [getattr(layer, side)[name] for side in sides]
    placements = [placement_of(getattr(own, "weight", own)) for own in held]
    if vars(layer).get("num_experts", 1) == 1 and not placements[0].is_flat:
        return layer
    stand_in = copy.copy(layer)
    for side, placement in zip(sides, placements, strict=True):
        whole = placement.whole()
        vars(stand_in)[side] = {name: whole if is_embedding else SimpleNamespace(weight=whole)}
    return stand_in


def set_adapters_apart(
    sites: Sequence[Site],
    layers: Iterable[Any],
    unrecorded: Container[Site],
    bypassed: Container[str],
) -> tuple[list[Site], list[Adapter], dict[Site, str]]:
    """Return the sites that are no part of an adapter, the adapters, and why others are held."""
    by_slot: defaultdict[Slot, list[Site]] = defaultdict(list)
    for site in sites:
        for use in site.uses:
            by_slot[use.module, use.part.weight].append(site)
    apart, adapters, held = set[Site](), list[Adapter](), dict[Site, str]()
    for layer in layers:
        slot = adapted_slot(layer)
        stored = (use for use in by_slot if use[0] is slot[0])  # A quantiser has its own names.
        bases = by_slot.get(slot if hasattr(*slot) else next(stored, slot), [])
        for name in layer.lora_A:
            down, up = (by_slot[side[name], "weight"] for side in (layer.lora_A, layer.lora_B))
            apart.update(down, up)
            if not (found := _paired(bases, down, up)):
                reason = "adapter of a layer that is not projected"
            elif not _reads_samples(layer, bases[0], bypassed):
                reason = "adapter that reads other inputs than its layer's weight"
            elif bases[0] in unrecorded:
                reason = Reason.UNRECORDED
            elif bases[0].is_opaque and down[0].weight.is_meta:
                reason = "adapter without values, on the meta device"
            else:
                adapters += found
                continue
            held |= dict.fromkeys([*down, *up], reason)
    return [site for site in sites if site not in apart], adapters, held


def _reads_samples(layer: Any, base: Site, bypassed: Container[str]) -> bool:
    """Return whether A meets the very inputs that the base layer's basis was made of."""
    if not reads_parameter_early(layer):
        return adapters_of(base.stack_name) not in bypassed
    # PEFT guesses which axis of a parameter meets the inputs.
    is_swapped = len(base.placement.shape) == 3 and vars(layer).get("_did_swap_in_out_features")
    return base.kind != FOUND or base.region._replace(rows=None) == Region(2 if is_swapped else 1)


def _paired(bases: Sequence[Site], downs: Sequence[Site], ups: Sequence[Site]) -> list[Adapter]:
    if not (bases and len(downs) == len(ups) == 1):
        return []
    (down,), (up,) = downs, ups
    if len(bases) == 1 and bases[0].part.member is None:
        return [Adapter(bases[0], down, up)] if bases[0].width == down.width else []
    if bases[0].part.is_sliced or bases[0].width != down.width:
        return []  # Only for experts does PEFT give each member its own rows of A.
    rank, found = down.placement.shape[0] // len(bases), []
    for member, base in enumerate(bases):
        region = Region(1, (member * rank, (member + 1) * rank))
        part = down.part._replace(region=region, name=str(member), member=member)
        use = down.uses[0]._replace(part=part)
        found.append(
            Adapter(base, replace(down, names=(use.name,), uses=(use,), region=region), up)
        )
    return found
