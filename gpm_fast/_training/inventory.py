"""Sorts a model's parameters into those that are projected, held still and excluded."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from gpm_fast._kinds.lora import adapters_in, is_a, unsupported_method
from gpm_fast._kinds.parts import Part, Region
from gpm_fast._kinds.registry import parts_of
from gpm_fast._projection.checks import FLOAT_DTYPES
from gpm_fast._projection.shards import is_dtensor, local_part
from gpm_fast._training.fsdp import sharded_parameters
from gpm_fast._training.names import joined, named_modules
from gpm_fast._training.patterns import covers


class Use(NamedTuple):
    """A module whose calls multiply by a weight."""

    owner: str  # the path of the module that holds the weight
    module: nn.Module
    part: Part

    @property
    def name(self) -> str:
        return f"{self.owner}:{self.part.name}" if self.part.name else self.owner


@dataclass(frozen=True, eq=False)
class Site:
    """A weight, or a region of one, that is projected; and its every use."""

    names: tuple[str, ...]
    uses: tuple[Use, ...]
    weight: nn.Parameter
    region: Region

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label(self) -> str:
        return self.name or "(the model)"

    @property
    def kind(self) -> str:
        return self.uses[0].part.kind

    @property
    def modules(self) -> list[nn.Module]:
        return [use.module for use in self.uses]

    @property
    def width(self) -> int:
        return self.region.width(self.weight)

    @property
    def basis_device(self) -> torch.device:
        """A sharded model has no room to spare, so its whole bases wait in host memory."""
        return torch.device("cpu") if is_dtensor(self.weight) else self.weight.device


class Adapter(NamedTuple):
    """LoRA's A and B. They have no memory of their own: it belongs to the base layer."""

    base: Site
    down: Site
    up: Site


class Held(NamedTuple):
    name: str
    parameter: nn.Parameter
    reason: str


@dataclass
class Inventory:
    sites: list[Site] = field(default_factory=list)
    adapters: list[Adapter] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    excluded: dict[str, nn.Parameter] = field(default_factory=dict)
    norms: dict[str, nn.Module] = field(default_factory=dict)  # those with running statistics

    layer_names: set[str] = field(default_factory=set)  # also of those held still or excluded

    def site_names(self) -> list[str]:
        return [name for site in self.sites for name in site.names]

    def with_adapters(self) -> list[Site]:
        return [*self.sites, *(site for adapter in self.adapters for site in adapter[1:])]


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
        for name in ("", *module._parameters)
    ]


def take_inventory(model: nn.Module, exclude: Sequence[str], bypassed: Container[str]) -> Inventory:
    """`bypassed` names the layers whose weight has been seen in use outside their own call."""
    inventory, modules = Inventory(), list(named_modules(model))
    owners: defaultdict[nn.Parameter, list[_Owner]] = defaultdict(list)
    uses: defaultdict[str, list[Use]] = defaultdict(list)  # by the parameter's name
    shards = sharded_parameters(model)
    for path, module in modules:
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[shards.get((module, attribute), parameter)].append(
                _Owner(path, module, attribute)
            )
        for part in parts_of(module):
            owner = joined(path, part.weight.rpartition(".")[0])
            uses[joined(path, part.weight)].append(Use(owner, module, part))
        if any(covers(pattern, path) for pattern in exclude):
            continue
        if _has_running_statistics(module):
            inventory.norms[path] = module
        if method := unsupported_method(module):
            raise ValueError(
                f"{path or 'the model'}: PEFT's {method} would change the protected outputs; "
                "use plain LoRA, or exclude the layer"
            )

    inventory.layer_names = {use.name for own in uses.values() for use in own}
    for parameter, own in owners.items():
        own_uses = [uses[owner.name] for owner in own]
        if _is_excluded(own, exclude):
            inventory.excluded[own[0].name] = parameter
        elif reason := _why_held(parameter, own[0], own_uses, bypassed):
            inventory.held.append(Held(own[0].name, parameter, reason))
        else:
            inventory.sites += _sites(parameter, (use for each in own_uses for use in each))
    _set_adapters_apart(inventory, dict.fromkeys(module for _, module in modules))
    return inventory


def _has_running_statistics(module: nn.Module) -> bool:
    if isinstance(module, _NormBase):
        return module.track_running_stats
    return is_a(module, "_SpectralNorm") or "weight_u" in module._buffers  # its power iteration


def _sites(weight: nn.Parameter, uses: Iterable[Use]) -> list[Site]:
    by_region: defaultdict[Region, list[Use]] = defaultdict(list)
    for use in uses:
        by_region[use.part.region].append(use)
    return [
        Site(
            tuple(dict.fromkeys(use.name for use in own)),
            tuple({use.module: use for use in own}.values()),
            weight,
            region,
        )
        for region, own in by_region.items()
    ]


def _set_adapters_apart(inventory: Inventory, modules: Iterable[nn.Module]) -> None:
    whole = {m: site for site in inventory.sites for m in site.modules if not site.region.rows}
    apart: set[nn.Module] = set()
    for base, down, up in (adapter for module in modules for adapter in adapters_in(module)):
        apart |= {down, up}
        if all(module in whole for module in (base, down, up)):
            inventory.adapters.append(Adapter(whole[base], whole[down], whole[up]))
    protected = {site for adapter in inventory.adapters for site in adapter[1:]}
    sites = [site for site in inventory.sites if not apart.isdisjoint(site.modules)]
    for weight, site in {site.weight: site for site in sites if site not in protected}.items():
        reason = "adapter of a layer that is not projected"
        inventory.held.append(Held(f"{site.uses[0].owner}.weight", weight, reason))
    inventory.sites = [site for site in inventory.sites if apart.isdisjoint(site.modules)]


def _is_excluded(owners: Sequence[_Owner], exclude: Sequence[str]) -> bool:
    inside = [o.name for o in owners if any(covers(pattern, o.name) for pattern in exclude)]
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
        return "tied between different kinds of module"
    if not uses[0]:
        is_bias = first.attribute.endswith("bias")
        return "bias" if is_bias else f"parameter of {type(first.module).__name__}"
    is_plain = type(local_part(weight)) in (nn.Parameter, torch.Tensor)
    if not is_plain or weight.dtype not in FLOAT_DTYPES or weight.is_sparse:
        return "not a plain floating-point weight"
    if weight.ndim <= uses[0][0].part.region.dim or weight.numel() == 0:
        return "not a matrix"
    if any(use.name in bypassed for own in uses for use in own):
        return "used without calling its module"
    return ""
