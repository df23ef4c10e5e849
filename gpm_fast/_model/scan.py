"""Sorts a model's parameters into those that are projected, held still and excluded."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._model.adapters import adapted_weights, set_adapters_apart
from gpm_fast._model.fsdp import Slot, sharded_parameters
from gpm_fast._model.layers.experts import router_parts, router_shape
from gpm_fast._model.layers.lora import is_a, unsupported_method
from gpm_fast._model.layers.parts import is_opaque, is_plain
from gpm_fast._model.layers.registry import parts_of
from gpm_fast._model.names import joined, named_modules
from gpm_fast._model.patterns import covers
from gpm_fast._model.sites import OPAQUE, UNRECORDED, Adapter, Held, Site, Use, sites_of
from gpm_fast._model.tokens import Modules, Tokens, find_tokens, token_layers
from gpm_fast._torch_compat import has_running_statistics, persistent_buffers

_TIED = "tied between different kinds of module"


@dataclass(frozen=True, eq=False)
class ModelScan:
    """How each of a model's tensors is protected, as the model was at one time."""

    model: nn.Module
    sites: Sequence[Site]  # These are recorded, whether or not they are projected.
    adapters: Sequence[Adapter]
    held: Sequence[Held]
    tokens: Tokens
    excluded: Mapping[str, nn.Parameter]
    norms: Mapping[str, nn.Module]  # These have running statistics.
    buffers: Mapping[str, Slot]  # These are the persistent floating-point ones.
    owners: Sequence[nn.Module]  # These hold a tensor that is protected.
    adapted: Mapping[Tensor, Sequence[nn.Module]]  # This gives the LoRA layers around a weight.
    layer_names: Set[str]  # These include the layers that are held still or excluded.
    is_sharded: bool

    def site_names(self) -> list[str]:
        return [name for site in self.sites for name in site.names]

    def projected(self) -> list[Site]:
        """Return the sites that are projected, those of adapters included."""
        own = (site for site in self.sites if site.is_projected)
        return [*own, *dict.fromkeys(site for adapter in self.adapters for site in adapter[1:])]

    def identity(self) -> object:
        """Return a value that is equal for two scans that found the very same objects."""
        sites = [(site.names, id(site.weight), site.region) for site in self.projected()]
        held = [(name, p.is_meta or id(p)) for name, p, _ in self.held]  # Offloading swaps them.
        rows = [(rows.name, id(rows.weight), rows.free) for rows in self.tokens.learning]
        return sites, self.site_names(), held, rows, self.buffers, self.owners


class _Owner(NamedTuple):
    path: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return joined(self.path, self.attribute)


def excludable_names(model: nn.Module) -> list[str]:
    return [
        joined(path, name)
        for path, module in named_modules(model)
        for name in ("", *_own_parameters(module), *persistent_buffers(module))
    ]


def scan_model(
    model: nn.Module,
    exclude: Sequence[str],
    bypassed: Container[str],
    recorded: Set[str] | None = None,
    embedding_sizes: Mapping[str, int] = MappingProxyType({}),
    new_tokens: Mapping[str, tuple[int, ...]] = MappingProxyType({}),
) -> ModelScan:
    """Scan a model, given what its memory knows.

    `bypassed` names the layers whose weight is used outside their own call, and `recorded` those
    that have been recorded; it is None before the first recording.
    """
    shards, modules = sharded_parameters(model), list(named_modules(model))
    kept = [(path, module) for path, module in modules if not _is_covered(path, exclude)]
    _check_peft_methods(kept)
    owners: defaultdict[nn.Parameter, list[_Owner]] = defaultdict(list)
    for path, module in modules:
        for name, parameter in _own_parameters(module).items():
            owners[shards.get((module, name), parameter)].append(_Owner(path, module, name))
    uses = _uses(modules)
    sites, held, excluded = _sorted(owners, uses, exclude, bypassed)
    for path, module in kept:  # Some quantisers keep the weight in a buffer.
        for name, buffer in module.named_buffers(recurse=False):
            if not is_plain(buffer):
                sites += sites_of(buffer, uses.get(joined(path, name), ()), is_projected=False)

    unrecorded = set[Site]()
    for site in sites:
        if recorded is not None and site.needs_recording and recorded.isdisjoint(site.names):
            unrecorded.add(site)
            if site.is_projected:
                held[site.weight] = Held(owners[site.weight][0].name, site.weight, UNRECORDED)
    for at, site in enumerate(sites):
        if site.is_projected and site.weight in held:  # One member holds its whole stack still.
            sites[at] = replace(site, is_projected=False)
            unrecorded.add(sites[at])
    lora_layers = list(dict.fromkeys(module for _, module in modules if is_a(module, "LoraLayer")))
    sites, adapters, held_adapters = set_adapters_apart(sites, lora_layers, unrecorded)
    slots = {(o.module, o.attribute): held[p] for p in held for o in owners[p]}
    tokens = find_tokens(modules, slots, sites, unrecorded, new_tokens, embedding_sizes)
    for rows in tokens.learning:
        del held[rows.weight]
    buffers = {
        joined(path, name): (module, name)
        for path, module in kept
        for name, buffer in persistent_buffers(module).items()
        if is_plain(buffer) and not _is_covered(joined(path, name), exclude)
    }
    holders = [owner.module for own in owners.values() for owner in own]
    holders += [module for site in sites for module in site.modules]
    return ModelScan(
        model,
        sites,
        adapters,
        [*held.values(), *held_adapters],
        tokens,
        excluded,
        {path: module for path, module in kept if has_running_statistics(module)},
        buffers,
        list(dict.fromkeys([*holders, *(module for module, _ in buffers.values())])),
        adapted_weights(lora_layers, shards),
        {use.name for own in uses.values() for use in own},
        any(map(is_dtensor, [*owners, *(getattr(*slot) for slot in buffers.values())])),
    )


def _uses(modules: Modules) -> dict[str, list[Use]]:
    """Return the uses of each parameter, by its name."""
    uses: defaultdict[str, list[Use]] = defaultdict(list)
    routers = {router_shape(module) for _, module in modules} - {None}
    # With trainable tokens, PEFT's layer multiplies by the weight and never calls its module.
    callers = token_layers(modules)
    for path, module in modules:
        for part in parts_of(module) or (router_parts(module, routers) if routers else []):
            owner = joined(path, part.weight.rpartition(".")[0])
            uses[joined(path, part.weight)].append(Use(owner, callers.get(module, module), part))
    return dict(uses)


def _sorted(
    owners: Mapping[nn.Parameter, Sequence[_Owner]],
    uses: Mapping[str, list[Use]],
    exclude: Sequence[str],
    bypassed: Container[str],
) -> tuple[list[Site], dict[nn.Parameter, Held], dict[str, nn.Parameter]]:
    """Return the parameters' sites, those that are held still, and those that are excluded."""
    sites, held, excluded = list[Site](), {}, {}
    unused = (p for p, own in owners.items() if not any(owner.name in uses for owner in own))
    # PEFT ties an embedding's adapter to the head's by two parameters over the same memory.
    aliased = set(map(_address, unused)) - {0}
    for parameter, own in owners.items():
        own_uses = [uses.get(owner.name, []) for owner in own]
        all_uses = [use for each in own_uses for use in each]
        if _is_excluded(own, exclude):
            excluded[own[0].name] = parameter
        elif reason := _why_held(parameter, own[0], own_uses, bypassed):
            held[parameter] = Held(own[0].name, parameter, reason)
            linear = [use for use in all_uses if use.part.kind in ("Linear", "Conv1D")]
            if reason in (_TIED, OPAQUE):
                sites += sites_of(parameter, linear, is_projected=False)
        elif _address(parameter) in aliased:
            held[parameter] = Held(own[0].name, parameter, _TIED)
        else:
            sites += sites_of(parameter, all_uses)
    # A tied head is met at its embedding, but belongs at the end.
    return sorted(sites, key=lambda site: not (site.is_projected or site.is_opaque)), held, excluded


def _address(parameter: Tensor) -> int:
    return parameter.data_ptr() if is_plain(parameter) and not is_dtensor(parameter) else 0


def _own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _is_covered(name: str, patterns: Sequence[str]) -> bool:
    return any(covers(pattern, name) for pattern in patterns)


def _check_peft_methods(modules: Iterable[tuple[str, nn.Module]]) -> None:
    for path, module in modules:
        if method := unsupported_method(module):
            raise ValueError(
                f"{path or 'the model'}: PEFT's {method} would change the protected outputs; "
                "use plain LoRA, or exclude the layer"
            )


def _is_excluded(owners: Sequence[_Owner], exclude: Sequence[str]) -> bool:
    inside = [o.name for o in owners if _is_covered(o.name, exclude)]
    outside = [o.name for o in owners if o.name not in inside]
    if inside and outside:
        raise ValueError(
            f"exclude covers {inside[0]} but not {outside[0]}, which is the same parameter; "
            "exclude both or neither"
        )
    return bool(inside)


def _why_held(
    weight: nn.Parameter, first: _Owner, uses: Sequence[Sequence[Use]], bypassed: Container[str]
) -> str:
    if len({frozenset(use.part.region for use in own) for own in uses}) > 1:
        return _TIED
    if not uses[0]:
        is_bias = first.attribute.endswith("bias")
        return "bias" if is_bias else f"parameter of {type(first.module).__name__}"
    if is_lazy(weight) or weight.is_complex() or weight.layout is not torch.strided:
        return "not a plain floating-point weight"
    if is_opaque(uses[0][0].module, weight):
        return OPAQUE
    if weight.ndim <= uses[0][0].part.region.dim or weight.numel() == 0:
        return "not a matrix"
    if any(use.name in bypassed for own in uses for use in own):
        return "used without calling its module"
    return ""
