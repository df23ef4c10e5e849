"""The kinds of protection that a scan gives to a model's parameters."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpm_fast._model.layers.found import Layout, found_parts, layer_name
from gpm_fast._model.layers.parts import Part, Region, is_opaque
from gpm_fast._model.placement import Placement, Slot

WIDEST_BATCHED = 64  # Past this d, a kernel for each member of a stack beats one batched product.


class Reason(StrEnum):
    """The reasons to hold a parameter still that other code acts on."""

    UNRECORDED = "not recorded yet"
    OPAQUE = "quantised or offloaded"
    TIED = "tied between different kinds of module"
    BYPASSED = "not seen to only multiply its inputs"


def adapters_of(layer: str) -> str:
    """Return the name that stands for a layer's adapters, in the seal and among the bypassed."""
    return f"{layer}:adapters"


def label_of(name: str) -> str:
    """Return a layer's name for messages. The model's own parameters need no module's in front."""
    return name[1:] if re.match(r":\D", name) else name or "(the model)"


class Use(NamedTuple):
    """A module whose calls multiply by a weight."""

    owner: str  # This is the path of the module that holds the weight.
    module: nn.Module
    part: Part

    @property
    def name(self) -> str:
        return f"{self.owner}:{self.part.name}" if self.part.name else self.owner


@dataclass(frozen=True, eq=False)
class Site:
    """A weight, or a region of one, that has a basis; and its every use.

    One that is not projected is held still. Its basis serves adapters, new rows and later copies.
    """

    names: tuple[str, ...]
    uses: tuple[Use, ...]
    placement: Placement
    region: Region
    is_projected: bool = True

    @property
    def weight(self) -> Tensor:
        weight: Tensor = self.placement.tensor
        return weight

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def label(self) -> str:
        return label_of(self.name)

    @property
    def stack_label(self) -> str:
        return label_of(self.stack_name)

    @property
    def part(self) -> Part:
        return self.uses[0].part

    @property
    def kind(self) -> str:
        return self.part.kind

    @property
    def modules(self) -> list[nn.Module]:
        return [use.module for use in self.uses]

    @property
    def is_opaque(self) -> bool:
        """Whether the weight's values cannot be read, as it is quantised or offloaded."""
        return not self.is_projected and is_opaque(self.uses[0].module, self.weight)

    @property
    def needs_recording(self) -> bool:
        """Whether a memory without this layer leaves it held still, and not free."""
        return not self.is_projected or self.part.is_held_until_recorded

    @property
    def stack_name(self) -> str:
        """The name of the stack that this is a member of, or else the site's own."""
        return self.name if self.part.member is None else self.name.rpartition(":")[0]

    @property
    def width(self) -> int:
        stated = getattr(self.uses[0].module, "in_features", None) if self.is_opaque else None
        return stated or self.region.width(self.weight)

    @property
    def input_device(self) -> torch.device:
        if self.is_opaque and self.weight.is_meta:
            hook = getattr(self.uses[0].module, "_hf_hook", None)
            return torch.empty(0, device=getattr(hook, "execution_device", "cpu")).device
        return self.placement.compute_device()

    @property
    def basis_device(self) -> torch.device:
        """Where the whole basis is kept: for a sharded model, which has no room, on the host."""
        is_on_host = self.placement.is_sharded or (self.is_opaque and self.weight.is_meta)
        return torch.device("cpu") if is_on_host else self.weight.device


class Candidate(NamedTuple):
    """A parameter that no class describes. It is a layer once a recording has found its layout."""

    placement: Placement
    owners: Mapping[str, Slot]  # These hold it, by its names.

    @property
    def names(self) -> list[str]:
        """The names of the layer that it would be."""
        return [layer_name(n.rpartition(".")[0], own) for n, (_, own) in self.owners.items()]

    def uses(self, layout: Layout) -> dict[str, list[Use]]:
        """Return its uses, by its names."""
        return {
            name: [
                Use(name.rpartition(".")[0], module, part)
                for part in found_parts(own, self.placement.shape, layout)
            ]
            for name, (module, own) in self.owners.items()
        }

    def sites(self, layout: Layout) -> list[Site]:
        return sites_of(self.placement, (use for own in self.uses(layout).values() for use in own))


class Adapter(NamedTuple):
    """LoRA's A and B. They have no memory of their own: it belongs to the base layer.

    Each member of a stack has its own rows of A, and all share B.
    """

    base: Site
    down: Site
    up: Site


@dataclass(frozen=True, eq=False)
class ProtectedTensor:
    """A parameter or a buffer, and how it is protected.

    With `sites` it is projected. Otherwise it is held still, apart from any `free_rows`.
    """

    name: str
    placement: Placement
    modules: Sequence[nn.Module]  # These hold it or call it, so a load into one may change it.
    sites: Sequence[Site] = ()
    reason: str = ""  # This says why a parameter is held still.
    free_rows: tuple[int, ...] = ()  # These are an embedding's new tokens.
    head: Site | None = None  # The free rows also make logits from this layer's inputs.
    slot: Slot | None = None  # A buffer has one, since its module may replace it.
    is_rescaled_unseen: bool = False  # What its `max_norm` does to it changes no output.

    @property
    def max_norm(self) -> tuple[float, float] | None:
        """The kind of norm and its limit, if an embedding scales down each row that it looks up."""
        limits = (
            (module.norm_type, module.max_norm)
            for module in self.modules
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm
        )
        return next(limits, None)

    @property
    def tensor(self) -> Tensor:
        return getattr(*self.slot) if self.slot else self.placement.tensor  # type: ignore[no-any-return]


def sites_of(placement: Placement, uses: Iterable[Use], *, is_projected: bool = True) -> list[Site]:
    by_region: defaultdict[Region, list[Use]] = defaultdict(list)
    for use in uses:
        by_region[use.part.region].append(use)
    sites = []
    for region, own in by_region.items():
        names, calls = dict.fromkeys(use.name for use in own), {use.module: use for use in own}
        sites.append(Site(tuple(names), tuple(calls.values()), placement, region, is_projected))
    return sites


def stacked(sites: Iterable[Site]) -> list[list[Site]]:
    """Return the members of each stack as one list, and every other site in a list of its own."""
    found: defaultdict[object, list[Site]] = defaultdict(list)
    for site in sites:
        found[site if site.part.member is None else id(site.weight)].append(site)
    return list(found.values())
