"""Sorts a model's parameters into those that are projected, held still and excluded."""

from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from gpm_fast._distributed.deepspeed import shape_of
from gpm_fast._distributed.flat import FlatShard
from gpm_fast._model import peft
from gpm_fast._model.layers import parts_of
from gpm_fast._model.layers.found import Layout, may_be_found
from gpm_fast._model.layers.parts import is_opaque, is_plain
from gpm_fast._model.names import covers, joined, named_modules
from gpm_fast._model.placement import Placement, Slot
from gpm_fast._model.sharding import placement_of, sharded_parameters
from gpm_fast._model.sites import Adapter, Candidate, ProtectedTensor, Reason, Site, Use, sites_of
from gpm_fast._model.tokens import Modules, Tokens, find_tokens
from gpm_fast._torch_compat import has_running_statistics, persistent_buffers

Owners = dict[str, Slot]
"""The slots that hold one tensor, by its names."""


class Structure(NamedTuple):
    """What one walk over a model finds. It does not depend on the memory."""

    modules: Modules
    parameters: Mapping[Placement, Owners]  # This leaves out the excluded ones.
    excluded: Mapping[str, Tensor]
    buffers: Owners
    norms: Mapping[str, nn.Module]  # These have running statistics.
    uses: Mapping[str, list[Use]]  # These are by a parameter's name.
    adapted: Mapping[Tensor, Sequence[nn.Module]]  # These are the LoRA layers around a weight.
    fingerprint: object


class Facts(NamedTuple):
    """What recordings have shown of a model, and the rows that its user has named."""

    bypassed: Set[str] = frozenset()  # These layers or parameters do more than multiply inputs.
    recorded: Set[str] | None = None  # It is None before the first recording.
    layouts: Mapping[str, Layout] = {}  # These are by a parameter's name.
    embedding_sizes: Mapping[str, int] = {}
    new_tokens: Mapping[str, tuple[int, ...]] = {}


@dataclass(frozen=True, eq=False)
class ModelScan:
    """How each of a model's tensors is protected, as the model was at one time."""

    structure: Structure
    facts: Facts
    tensors: Sequence[ProtectedTensor]
    sites: Sequence[Site]  # These are recorded, whether or not they are projected.
    candidates: Sequence[Candidate]  # These are held still, unless a recording finds their layout.
    adapters: Sequence[Adapter]
    tokens: Tokens
    is_sharded: bool

    @property
    def model(self) -> nn.Module:
        return self.structure.modules[0][1]

    def site_names(self) -> list[str]:
        return [name for site in self.sites for name in site.names]

    def layer_names(self) -> list[str]:
        """Return the names of the sites, and of the layers that a recording may yet find."""
        return [*self.site_names(), *(name for own in self.candidates for name in own.names)]

    def held(self) -> list[ProtectedTensor]:
        """Return the parameters that are held still as a whole."""
        return [own for own in self.tensors if own.reason and not own.free_rows]

    def identity(self) -> object:
        """Return a value that is equal for two scans that found the very same objects."""
        # Offloading makes new parameters at every call.
        objects = [
            (t.slot or t.tensor.is_meta or (id(t.tensor), id(t.placement.master)), t.modules)
            for t in self.tensors
        ]
        forms = [(t.name, t.free_rows, [s.region for s in t.sites]) for t in self.tensors]
        return self.site_names(), objects, forms


def advice_on_embeddings(scan: ModelScan) -> str:
    """Return the end of a warning of what is held still, if an embedding is among that."""
    advice = ". An embedding's ids that were never used learn only if new_tokens= names them"
    tables = set(scan.tokens.tables.values())
    return advice * any(own.tensor in tables and own.tensor.requires_grad for own in scan.held())


def excludable_names(model: nn.Module) -> list[str]:
    return [
        joined(path, name)
        for path, module in named_modules(model)
        for name in ("", *_own_parameters(module), *persistent_buffers(module))
    ]


def fingerprint(model: nn.Module) -> object:
    """Return a value that shows a replaced module or parameter, and a new or lost buffer."""
    # Offloaded parameters are new objects after every call.
    ids = [id(parameter) for parameter in model.parameters() if not parameter.is_meta]
    return (
        ids,
        list(map(id, model.modules())),
        [n for n, _ in model.named_buffers(remove_duplicate=False)],
    )


def scan_model(
    model: nn.Module,
    exclude: Sequence[str] = (),
    masters: Mapping[Tensor, FlatShard] = MappingProxyType({}),
) -> Structure:
    """Walk over a model's modules. `classify` says how to protect what this finds.

    `masters` has the parameters that an optimiser updates through master copies.
    """
    shards, modules = sharded_parameters(model), list(named_modules(model))
    owners: defaultdict[Tensor, Owners] = defaultdict(dict)
    buffers, norms = Owners(), {}
    for path, module in modules:
        for name, parameter in _own_parameters(module).items():
            owners[shards.get((module, name), parameter)][joined(path, name)] = (module, name)
        if _is_covered(path, exclude):
            continue
        if method := peft.unsupported_method(module):
            raise ValueError(
                f"{path or 'the model'}: PEFT's {method} would change the protected outputs; "
                "use plain LoRA, or exclude the layer"
            )
        buffers |= {
            joined(path, n): (module, n)
            for n, _ in module.named_buffers(recurse=False, remove_duplicate=False)
        }
        if has_running_statistics(module):
            norms[path] = module
    excluded = {next(iter(own)): p for p, own in owners.items() if _is_excluded(own, exclude)}
    parameters = {
        placement_of(parameter, masters.get(parameter)): own
        for parameter, own in owners.items()
        if excluded.keys().isdisjoint(own)
    }
    buffers = {name: slot for name, slot in buffers.items() if not _is_covered(name, exclude)}
    adapted: defaultdict[Any, list[nn.Module]] = defaultdict(list)
    for layer in peft.lora_layers(module for _, module in modules):
        slot = peft.adapted_slot(layer)
        adapted[shards.get(slot, getattr(*slot, None))].append(layer)
    uses, mark = _uses(modules), fingerprint(model)
    return Structure(modules, parameters, excluded, buffers, norms, uses, dict(adapted), mark)


def classify(structure: Structure, facts: Facts | None = None) -> ModelScan:
    """Decide how each tensor is protected, given what the memory knows."""
    facts = facts or Facts()
    (candidates, found_uses), recorded = _candidates(structure, facts), facts.recorded
    uses = {**structure.uses, **found_uses}
    sites, reasons = _sites_and_reasons(structure, uses, facts.bypassed)
    buffers = []
    for name, (module, key) in structure.buffers.items():
        placement = placement_of(buffer := getattr(module, key))
        if not is_plain(buffer):  # Some quantisers keep the weight in a buffer.
            sites += sites_of(
                placement, (u for u in uses.get(name, ()) if u.part.inputs), is_projected=False
            )
        elif key in persistent_buffers(module):
            buffers.append(ProtectedTensor(name, placement, [module], slot=(module, key)))
    unrecorded = set[Site]()
    for site in sites:
        if recorded is not None and site.needs_recording and recorded.isdisjoint(site.names):
            unrecorded.add(site)
            if site.is_projected:
                reasons[site.placement] = Reason.UNRECORDED
    for at, site in enumerate(sites):
        if site.is_projected and site.placement in reasons:  # One member holds its whole stack.
            sites[at] = replace(site, is_projected=False)
            unrecorded.add(sites[at])
    layers = chain.from_iterable(structure.adapted.values())
    sites, adapters, held_adapters = peft.set_adapters_apart(
        sites, layers, unrecorded, facts.bypassed
    )
    reasons |= {site.placement: reason for site, reason in held_adapters.items()}

    projected: defaultdict[Placement, dict[Site, None]] = defaultdict(dict)
    for site in chain((s for s in sites if s.is_projected), *(own[1:] for own in adapters)):
        projected[site.placement][site] = None
    tensors, held = {}, dict[Slot, ProtectedTensor]()
    for placement, owners in structure.parameters.items():
        reason = reasons.get(placement, "")
        own = () if reason else tuple(projected[placement])
        modules = [*(module for module, _ in owners.values()), *(own[0].modules if own else ())]
        name = (own[0].stack_name or "(the model)") if own else next(iter(owners))
        tensors[placement] = ProtectedTensor(name, placement, modules, own, reason)
        held |= dict.fromkeys(owners.values() if reason else (), tensors[placement])
    found = (structure.modules, held, sites, unrecorded, facts.new_tokens, facts.embedding_sizes)
    tokens, learning = find_tokens(*found)
    everything = [*(tensors | {own.placement: own for own in learning}).values(), *buffers]
    for at, table in enumerate(everything):
        if table.max_norm and _is_only_looked_up(table, facts):
            everything[at] = replace(table, is_rescaled_unseen=True)
    placements = [
        *(own.placement for own in everything),
        *map(placement_of, structure.excluded.values()),
    ]
    is_sharded = any(placement.is_sharded for placement in placements)
    return ModelScan(structure, facts, everything, sites, candidates, adapters, tokens, is_sharded)


def _is_only_looked_up(table: ProtectedTensor, facts: Facts) -> bool:
    """Return whether one embedding, and nothing else, reads a table.

    A recording notes no size for an embedding that it has seen serve as a head.
    """
    is_bag = isinstance(table.modules[0], nn.EmbeddingBag)
    return len(set(table.modules)) == 1 and (is_bag or table.name in facts.embedding_sizes)


def _uses(modules: Modules) -> dict[str, list[Use]]:
    """Return the uses of each parameter, by its name."""
    uses: defaultdict[str, list[Use]] = defaultdict(list)
    # With trainable tokens, PEFT's layer multiplies by the weight and never calls its module.
    callers = peft.token_layers(module for _, module in modules)
    for path, module in modules:
        for part in parts_of(module):
            owner = joined(path, part.weight.rpartition(".")[0])
            uses[joined(path, part.weight)].append(Use(owner, callers.get(module, module), part))
    return dict(uses)


def _candidates(structure: Structure, facts: Facts) -> tuple[list[Candidate], dict[str, list[Use]]]:
    """Return the parameters that a recording may yet find, and the uses of those it has found."""
    candidates, uses = [], dict[str, list[Use]]()
    addresses = Counter(map(_address, structure.parameters))
    addresses.update(_address(placement_of(p)) for p in structure.excluded.values())
    for placement, owners in structure.parameters.items():
        weight, own = placement.tensor, Candidate(placement, owners)
        if is_lazy(weight) or not structure.uses.keys().isdisjoint(owners):
            continue
        is_fit = all(
            may_be_found(module, placement.shape)
            and not (is_opaque(module, weight) or peft.is_adapter_name(name))
            for name, (module, _) in owners.items()
        )
        if not is_fit or ((address := _address(placement)) and addresses[address] > 1):
            continue
        layout = next(filter(None, map(facts.layouts.get, owners)), None)
        if layout and layout.fits(placement.shape):
            uses |= own.uses(layout)
        elif facts.bypassed.isdisjoint(owners):
            candidates.append(own)
    return candidates, uses


def _sites_and_reasons(
    structure: Structure, uses: Mapping[str, list[Use]], bypassed: Container[str]
) -> tuple[list[Site], dict[Placement, str]]:
    """Return the parameters' sites, and why the others are held still."""
    sites, reasons = list[Site](), {}
    unused = [p for p, owners in structure.parameters.items() if uses.keys().isdisjoint(owners)]
    unused += [placement_of(p) for name, p in structure.excluded.items() if name not in uses]
    # PEFT ties an embedding's adapter to the head's by two parameters over the same memory.
    aliased = set(map(_address, unused)) - {0}
    for placement, owners in structure.parameters.items():
        own_uses = [uses.get(name, []) for name in owners]
        all_uses = [use for each in own_uses for use in each]
        if reason := _why_held(placement.tensor, next(iter(owners.values())), own_uses, bypassed):
            reasons[placement] = reason
            linear = [u for u in all_uses if u.part.inputs and u.part.kind in ("Linear", "Conv1D")]
            if reason in (Reason.TIED, Reason.OPAQUE):
                sites += sites_of(placement, linear, is_projected=False)
        elif _address(placement) in aliased:
            reasons[placement] = Reason.TIED
        else:
            sites += sites_of(placement, all_uses)
    # A tied head is met at its embedding, but belongs at the end.
    return sorted(sites, key=lambda site: not (site.is_projected or site.is_opaque)), reasons


def _address(placement: Placement) -> int:
    is_readable = is_plain(placement.tensor) and not placement.is_sharded
    return placement.master.data_ptr() if is_readable else 0


def _own_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _is_covered(name: str, patterns: Sequence[str]) -> bool:
    return any(covers(pattern, name) for pattern in patterns)


def _is_excluded(names: Collection[str], exclude: Sequence[str]) -> bool:
    inside = [name for name in names if _is_covered(name, exclude)]
    outside = [name for name in names if name not in inside]
    if inside and outside:
        raise ValueError(
            f"exclude covers {inside[0]} but not {outside[0]}, which is the same parameter; "
            "exclude both or neither"
        )
    return bool(inside)


def _why_held(
    weight: Tensor, first: Slot, uses: Sequence[Sequence[Use]], bypassed: Container[str]
) -> str:
    if len({frozenset(use.part.region for use in own) for own in uses}) > 1:
        return Reason.TIED
    if not uses[0]:
        return "bias" if first[1].endswith("bias") else f"parameter of {type(first[0]).__name__}"
    if is_lazy(weight) or weight.is_complex() or weight.layout is not torch.strided:
        return "not a plain floating-point weight"
    if is_opaque(uses[0][0].module, weight):
        return Reason.OPAQUE
    if len(shape := shape_of(weight)) <= uses[0][0].part.region.dim or shape.numel() == 0:
        return "not a matrix"
    if any(use.name in bypassed for own in uses for use in own):
        return Reason.BYPASSED
    return ""
