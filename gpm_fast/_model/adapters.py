"""Pairs each LoRA adapter with the basis of its base layer."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from gpm_fast._model.fsdp import Slot
from gpm_fast._model.layers.lora import adapted_slot, adapters_in
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.sites import UNRECORDED, Adapter, Held, Site


def set_adapters_apart(
    sites: Sequence[Site], lora_layers: Iterable[nn.Module], unrecorded: Container[Site]
) -> tuple[list[Site], list[Adapter], list[Held]]:
    """Return the sites that are no part of an adapter, the adapters, and those held still."""
    by_slot: defaultdict[Slot, list[Site]] = defaultdict(list)
    for site in sites:
        for use in site.uses:
            by_slot[use.module, use.part.weight].append(site)
    apart, adapters, held = set[Site](), list[Adapter](), list[Held]()
    for layer in lora_layers:
        slot = adapted_slot(layer)
        stored = (use for use in by_slot if use[0] is slot[0])  # A quantiser has its own names.
        bases = by_slot.get(slot if hasattr(*slot) else next(stored, slot), [])
        for modules in adapters_in(layer):
            down, up = (by_slot.get((module, "weight"), []) for module in modules)
            apart.update(down, up)
            if not (found := _paired(bases, down, up)):
                reason = "adapter of a layer that is not projected"
            elif bases[0] in unrecorded:
                reason = UNRECORDED
            elif bases[0].is_opaque and down[0].weight.is_meta:
                reason = "adapter without values, on the meta device"
            else:
                adapters += found
                continue
            own = {site.weight: site for site in (*down, *up)}
            held += [Held(f"{s.uses[0].owner}.weight", w, reason) for w, s in own.items()]
    return [site for site in sites if site not in apart], adapters, held


def adapted_weights(
    layers: Iterable[Any], shards: Mapping[Slot, nn.Parameter]
) -> dict[Tensor, list[nn.Module]]:
    """Return the LoRA layers around each weight. A tied one may have several."""
    found: defaultdict[Any, list[nn.Module]] = defaultdict(list)
    for layer in layers:
        slot = adapted_slot(layer)
        found[shards.get(slot, getattr(*slot, None))].append(layer)
    return dict(found)


def _paired(bases: Sequence[Site], downs: Sequence[Site], ups: Sequence[Site]) -> list[Adapter]:
    if not (bases and len(downs) == len(ups) == 1):
        return []
    (down,), (up,) = downs, ups
    if len(bases) == 1 and bases[0].part.member is None:
        return [Adapter(bases[0], down, up)] if bases[0].width == down.width else []
    if bases[0].part.deal is None or bases[0].width != down.width:
        return []  # Only for experts does PEFT give each member its own rows of A.
    rank, found = len(down.weight) // len(bases), []
    for member, base in enumerate(bases):
        region = Region(1, (member * rank, (member + 1) * rank))
        part = down.part._replace(region=region, name=str(member), member=member)
        use = down.uses[0]._replace(part=part)
        found.append(
            Adapter(base, replace(down, names=(use.name,), uses=(use,), region=region), up)
        )
    return found
