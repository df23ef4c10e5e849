"""Sorts a model's parameters into those that are projected, held still and excluded."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn
from torch.nn.modules.batchnorm import _NormBase

from gpm_fast._kinds.dense import input_axis
from gpm_fast._projection.checks import FLOAT_DTYPES
from gpm_fast._training.patterns import covers


@dataclass(frozen=True, eq=False)
class Site:
    """A weight that is projected, and every module that uses it."""

    names: tuple[str, ...]
    modules: tuple[nn.Module, ...]
    weight: nn.Parameter
    axis: int

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label(self) -> str:
        return self.name or "(the model)"

    @property
    def width(self) -> int:
        return self.weight.shape[self.axis]


class Held(NamedTuple):
    name: str
    parameter: nn.Parameter
    reason: str


@dataclass
class Inventory:
    sites: list[Site] = field(default_factory=list)
    held: list[Held] = field(default_factory=list)
    excluded: dict[str, nn.Parameter] = field(default_factory=dict)
    norms: dict[str, nn.Module] = field(default_factory=dict)  # those with running statistics

    def site_names(self) -> list[str]:
        return [name for site in self.sites for name in site.names]


class _Owner(NamedTuple):
    path: str
    module: nn.Module
    attribute: str

    @property
    def name(self) -> str:
        return f"{self.path}.{self.attribute}" if self.path else self.attribute

    @property
    def axis(self) -> int | None:
        return input_axis(self.module) if self.attribute == "weight" else None


def excludable_names(model: nn.Module) -> list[str]:
    modules = model.named_modules(remove_duplicate=False)
    return [name for name, _ in (*modules, *model.named_parameters(remove_duplicate=False))]


def take_inventory(model: nn.Module, exclude: Sequence[str], bypassed: Container[str]) -> Inventory:
    """`bypassed` names the layers whose weight has been seen in use outside their own call."""
    inventory = Inventory()
    owners: defaultdict[nn.Parameter, list[_Owner]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            owners[parameter].append(_Owner(path, module, attribute))
        has_statistics = isinstance(module, _NormBase) and module.track_running_stats
        if has_statistics and not any(covers(pattern, path) for pattern in exclude):
            inventory.norms[path] = module

    for parameter, own in owners.items():
        if _is_excluded(own, exclude):
            inventory.excluded[own[0].name] = parameter
        elif reason := _why_held(parameter, own, bypassed):
            inventory.held.append(Held(own[0].name, parameter, reason))
        else:
            names, modules = tuple(o.path for o in own), dict.fromkeys(o.module for o in own)
            inventory.sites.append(Site(names, tuple(modules), parameter, own[0].axis or 0))
    return inventory


def _is_excluded(owners: Sequence[_Owner], exclude: Sequence[str]) -> bool:
    inside = [o.name for o in owners if any(covers(pattern, o.name) for pattern in exclude)]
    outside = [o.name for o in owners if o.name not in inside]
    if inside and outside:
        raise ValueError(
            f"exclude covers {inside[0]} but not {outside[0]}, which is the same parameter; "
            "exclude both or neither"
        )
    return bool(inside)


def _why_held(weight: nn.Parameter, owners: Sequence[_Owner], bypassed: Container[str]) -> str:
    axes = {owner.axis for owner in owners}
    if len(axes) > 1:
        return "tied between different kinds of module"
    if axes == {None}:
        is_bias = owners[0].attribute == "bias"
        return "bias" if is_bias else f"parameter of {type(owners[0].module).__name__}"
    if type(weight) is not nn.Parameter or weight.dtype not in FLOAT_DTYPES or weight.is_sparse:
        return "not a plain floating-point weight"
    if weight.ndim != 2 or weight.numel() == 0:
        return "not a matrix"
    if any(owner.path in bypassed for owner in owners):
        return "used without calling its module"
    return ""
