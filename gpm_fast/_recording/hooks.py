"""The hooks that turn each layer's inputs into samples while the model runs."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from gpm_fast._bases.samples import check_mask
from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.dtensor import arrived, as_shard, is_dtensor, joined_columns
from gpm_fast._distributed.group import Processes
from gpm_fast._model import peft
from gpm_fast._model.layers.parts import Part, first_input
from gpm_fast._model.layers.standard import quantized_weight
from gpm_fast._model.names import check_setting, setting_for
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sharding import StandIns, reshard, sharded_parameters
from gpm_fast._model.sites import Site, stacked
from gpm_fast._projection.checks import check_dense
from gpm_fast._recording.padding import Hook, Padding

Mask = Tensor | Mapping[str, Tensor | None] | None
Sink = Callable[[Site, Tensor, Tensor | None], None]

_UNFOLDED_ELEMENTS = 1 << 22
_PRODUCTS = ("linear", "addmm", "mm", "matmul", "__matmul__")
_LOOKUPS = ("embedding", "__getitem__", "index_select", "index_copy")
MET_NEW_TOKEN = (
    "the recorded data has tokens whose rows are named to learn, so its outputs will change as "
    "they do; record data without them, or stop naming them"
)
_HIDDEN_HEAD = (
    "the embedding also serves as a head that is no module, so its new rows are held still; make "
    "that head an nn.Linear with the same weight"
)
_ALL_MUST_RECORD = (
    "every process of the group must record, and with sharded weights make equally many forward "
    "calls, which consolidate() sees to"
)


class Recording:
    """What `GPM.record()` yields. `mask` overrides the masks of the model's own calls."""

    __slots__ = ("_is_filler", "_mask", "_names")  # A misspelt `mask` is then an error.

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._mask: Mask = None
        self._is_filler = False  # The batch runs only to keep this process in step with others.

    @property
    def mask(self) -> Mask:
        """True where a sample counts; or a mapping from name pattern to such a mask."""
        return self._mask

    @mask.setter
    def mask(self, mask: Mask) -> None:
        check_setting("recording.mask", mask, self._names, _check_mask)
        self._mask = mask


def _check_mask(mask: object, label: str) -> None:
    if mask is not None:
        check_mask(mask, label)


def _mask_per_sample(site: Site, mask: Tensor, rows: torch.Size) -> Tensor | None:
    """Return `recording.mask` with one entry for each sample, or None if it does not apply."""
    if mask.shape == rows[: mask.ndim]:
        return mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim)).expand(rows)
    if rows == (mask.numel(),):
        return mask.flatten()
    if len(rows) < mask.ndim:  # The layer comes after pooling.
        return None
    raise ValueError(
        f"{site.label}: recording.mask has shape {tuple(mask.shape)}, "
        f"but the layer's samples come as {tuple(rows)}"
    )


def _unfolded(
    patches: Tensor, mask: Tensor | None, lead: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield the patches as rows, in copies of bounded size. The first `lead` axes count them."""
    if lead == 0 or patches.numel() <= _UNFOLDED_ELEMENTS:
        yield patches.flatten(lead), mask
        return
    step = _UNFOLDED_ELEMENTS // patches[0].numel()
    for first in range(0, len(patches), step or 1):
        index = slice(first, first + step) if step else first
        yield from _unfolded(
            patches[index], None if mask is None else mask[index], lead - (not step)
        )


class Observer(TorchFunctionMode):
    """Feeds each layer's inputs to `sink`, and notices weights that are used elsewhere.

    Hooks cannot see such a use, so its inputs are unknown. With several processes, a fault in the
    inputs waits for `raise_failure`, since the others need this one to finish its calls.
    A stack in `batched` is fed whole, under its first member.
    """

    def __init__(
        self,
        scan: ModelScan,
        sink: Sink,
        processes: Processes,
        batched: Container[Site] = (),
    ) -> None:
        super().__init__()
        self.recording = Recording(scan.site_names())
        self.bypassed: set[Site] = set()
        self.hidden_heads: set[str] = set()  # These embeddings make logits outside any module.
        self.tensor_parallel_group: set[int] = set()
        self._scan = scan
        self._sink = sink
        self._batched = batched
        self._processes = processes
        self._stand_ins = StandIns(sharded_parameters(scan.model))
        self._padding = Padding(self._note_fault)
        self._failure: Exception | None = None
        self._faults: dict[tuple[str, str], Tensor | bool] = {}
        self._tables = {id(weight): name for name, weight in scan.tokens.tables.items()}
        self._heads = {id(s.weight): s.modules for s in scan.sites if id(s.weight) in self._tables}
        self._by_weight: defaultdict[int, list[Site]] = defaultdict(list)
        self._by_module: defaultdict[nn.Module, list[tuple[list[Site], Part]]] = defaultdict(list)
        for members in stacked(scan.sites):
            site = members[0]
            is_wrapped = any(
                map(peft.reads_parameter_early, scan.structure.adapted.get(site.weight, ()))
            )
            if (site.is_projected or site.part.is_held_until_recorded) and not is_wrapped:
                self._by_weight[id(site.weight)] += members
            for use in site.uses:
                self._by_module[use.module].append((members, use.part))
        self._routers: dict[nn.Module, tuple[Site, Part]] = {}  # These routers are running.
        self._routed: set[nn.Module] = set()  # Their product with the weight has been seen.
        self._running: Counter[nn.Module] = Counter()
        self._is_in_hook = False

    @contextmanager
    def watching(self) -> Iterator[Recording]:
        """Install the hooks for the block, which runs in eval mode and without grad."""
        model = self._scan.model
        enter, see_lookup = self._unobserved(self._enter), self._unobserved(self._see_lookup)
        with ExitStack() as stack:
            stack.enter_context(_running_together(self._processes, self._scan))
            stack.enter_context(evaluating(model))
            self._padding.watch(model, stack, self._by_module, self._unobserved)
            for module in self._by_module:
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(
                    module.register_forward_hook(self._leave, prepend=True, always_call=True)
                )
            for module in self._scan.tokens.named:
                stack.enter_context(module.register_forward_pre_hook(see_lookup, with_kwargs=True))
            stack.enter_context(torch.no_grad())
            # Compiled code does not notice new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # An active mode also keeps torch's transformers off their fast path, which skips hooks.
            stack.enter_context(self)
            yield self.recording

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def faults(self) -> list[tuple[str, str]]:
        """Return the layers whose samples call for a warning, each with the cause."""
        hidden = self.hidden_heads.intersection(n for n, _ in self._scan.tokens.named.values())
        held = {(name, MET_NEW_TOKEN) for name in hidden}  # Rows that are held change nothing.
        found = [
            fault for fault, happened in self._faults.items() if happened and fault not in held
        ]
        return found + [(name, _HIDDEN_HEAD) for name in sorted(hidden)]

    def _note_fault(self, label: str, cause: str, happened: Tensor | bool) -> None:
        """Keep a cause for a warning. `happened` is read at the end, so that no GPU waits."""
        self._faults[label, cause] = self._faults.get((label, cause), False) | happened

    def _unobserved(self, hook: Hook) -> Hook:
        """Wrap a hook, so that what it reads does not count as read by the model."""

        def wrapped(*call: Any) -> None:
            self._is_in_hook = True
            try:
                hook(*call)
            finally:
                self._is_in_hook = False

        return wrapped

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running[module] += 1
        for sites, part in self._by_module[module]:
            weight = attrgetter(part.weight)(module)
            if part.inputs is None:
                self._routers[module] = (sites[0], part)
            elif part.route_to_experts and (
                is_dtensor(weight) or weight.shape != sites[0].weight.shape
            ):
                self.bypassed.update(sites)  # Tensor parallelism hides the experts' samples.
            else:
                rows = self._whole_samples(sites[0], weight, part.inputs(module, args, kwargs))
                self._try_to_feed(sites, part, rows, (module, args, kwargs))

    def _see_lookup(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Notice tokens in the data whose rows of an embedding are named to learn."""
        (name, named), ids = self._scan.tokens.named[module], first_input(module, args, kwargs)
        if self.recording._is_filler or is_dtensor(ids):
            return
        is_met = torch.isin(ids, torch.tensor(named, device="cpu").to(ids.device))
        given = self.recording.mask
        mask = given if isinstance(given, Tensor) else self._padding.mask_for(name, ids, ids.shape)
        if mask is not None and mask.shape == ids.shape:
            is_met &= mask.to(ids.device) != 0
        self._note_fault(name, MET_NEW_TOKEN, is_met.any())

    def _see_read(self, function: str, operand: object) -> None:
        """Notice a weight that is read while none of its modules is running."""
        key, is_running = id(self._stand_ins.original(operand)), self._running.__getitem__
        if (sites := self._by_weight.get(key)) and not any(map(is_running, sites[0].modules)):
            self.bypassed.update(sites)
        is_table_read_whole = key in self._tables and function not in _LOOKUPS
        if is_table_read_whole and not any(map(is_running, self._heads.get(key, ()))):
            self.hidden_heads.add(self._tables[key])

    def _see_product(self, name: str, rows: Any, factor: Any) -> None:
        """Take a router's samples where it multiplies by its weight, or by a cast of it."""
        for module, (site, part) in self._routers.items():
            weight, given = getattr(module, part.weight), factor if name == "linear" else factor.mT
            if given is weight or (
                not is_dtensor(weight)
                and given.shape == weight.shape
                and given.equal(weight.to(given))
            ):
                self._routed.add(module)
                self._try_to_feed([site], part, self._whole_samples(site, weight, rows), None)

    def _whole_samples(self, site: Site, weight: Any, rows: Any) -> Tensor:
        """Return whole samples. FSDP2 has gathered `weight`, so only tensor parallelism cuts it."""
        for tensor in filter(is_dtensor, (weight, rows)):
            self.tensor_parallel_group.update(tensor.device_mesh.mesh.flatten().tolist())
        if is_dtensor(rows):
            return arrived(rows.full_tensor())
        # Hugging Face's row-wise layers take a plain tensor with only this process's columns.
        if is_dtensor(weight) and not site.region.flattens:
            split = as_shard(site.label, weight, [site.region.dim]).split
            if split and rows.shape[-1] == len(split.indices) < split.width:
                return joined_columns(arrived(rows), split)
        return arrived(rows)

    def _try_to_feed(self, sites: list[Site], part: Part, rows: Tensor, call: Any) -> None:
        """Feed the samples. With several processes, keep an error for `raise_failure`."""
        try:
            if not self._failure and not self.recording._is_filler:
                self._feed(sites, part, rows, call)
        except Exception as error:
            if not self._processes.are_several:
                raise
            self._failure = error

    def _feed(self, sites: list[Site], part: Part, rows: Tensor, call: Any) -> None:
        site, label = sites[0], sites[0].stack_name or sites[0].label
        check_dense(label, rows, "input")
        rows = rows.to(site.input_device) if site.is_opaque else rows
        lead, names = rows.shape[: -part.sample_axes], [n for s in sites for n in s.names]
        if (given := setting_for(names, self.recording.mask, None)) is None:
            mask = self._padding.mask_for(label, rows, lead)
        else:
            mask = _mask_per_sample(site, given, lead)
        self._deliver(sites, part, rows, mask, call)

    def _deliver(
        self, sites: list[Site], part: Part, rows: Tensor, mask: Tensor | None, call: Any
    ) -> None:
        """Give the sink the samples of each of a stack's members, or of the one site."""
        site, lead = sites[0], rows.shape[: -part.sample_axes]
        if part.route_to_experts:
            for member, own in zip(sites, part.route_to_experts(*call, mask), strict=True):  # type: ignore[call-arg]
                self._sink(member, own, None)
            return
        pieces = [(rows, mask)] if part.sample_axes == 1 else _unfolded(rows, mask, len(lead))
        members = [site] if site in self._batched else sites
        for piece, own_mask in pieces:
            slices = piece.chunk(len(members), dim=-1) if members[1:] else [piece]
            for member, own in zip(members, slices, strict=True):
                self._sink(member, own, own_mask)

    def _leave(self, module: nn.Module, *_: object) -> None:
        self._running[module] = max(0, self._running[module] - 1)
        if (router := self._routers.pop(module, None)) and module not in self._routed:
            self.bypassed.add(router[0])
        self._routed.discard(module)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if self._is_in_hook:
            return result
        if isinstance(result, Tensor) or _holds_tensors(result):  # It is no shape or dtype.
            name = getattr(func, "__name__", "")
            if deepspeed.is_its_own_read(name, sys._getframe(1)):
                return result
            factors = args[name == "addmm" :][:2]
            if self._routers and name in _PRODUCTS and len(factors) > 1 and factors[1].ndim == 2:
                self._see_product(name, *factors)
            for operand in _operands(name, args, kwargs or {}):
                self._padding.note_read(operand)
                self._see_read(name, operand)
        return result


def _holds_tensors(result: object) -> bool:
    return isinstance(result, tuple | list) and any(isinstance(item, Tensor) for item in result)


def _operands(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[object]:
    """Yield the arguments whose values the function reads."""
    if name.startswith("new_") or name.endswith("_like"):
        return
    for argument in args[:1] if name in ("to", "type_as") else (*args, *kwargs.values()):
        yield from argument if isinstance(argument, tuple | list) else (argument,)


@contextmanager
def _running_together(processes: Processes, scan: ModelScan) -> Iterator[None]:
    """Let each process run the model on its own data, and raise any one's error in all."""
    with ExitStack() as stack:
        stack.enter_context(deepspeed.calls_without_backward(scan.model))
        # Each process has running statistics of its own, and DDP would later pick the first's.
        for buffer in (
            b for norm in scan.structure.norms.values() for b in norm.buffers(recurse=False)
        ):
            if not is_dtensor(buffer):
                processes.broadcast_(0, buffer)
        if processes.are_several:
            stack.enter_context(_without_buffer_broadcasts())
        stack.callback(reshard, scan.model)
        stack.enter_context(processes.ending_together(_ALL_MUST_RECORD))
        yield


@contextmanager
def _without_buffer_broadcasts() -> Iterator[None]:
    """Stop DDP's broadcasts, as a process may make no call. DDP may be around GPM's model."""
    flag = "require_forward_param_sync"
    before: dict[nn.Module, bool] = {}

    def silence(module: nn.Module, _: object) -> None:
        if isinstance(module, DistributedDataParallel):
            before.setdefault(module, getattr(module, flag))
            setattr(module, flag, False)

    try:
        with register_module_forward_pre_hook(silence), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*when there are global hooks on modules")
            yield
    finally:
        for module, value in before.items():
            setattr(module, flag, value)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Run the block in eval mode, and then leave each module as it was."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        # In eval mode such a layer may repack its weight for inference, and never train again.
        for module in filter(quantized_weight, modes):
            module.training = True
        yield
    finally:
        # This goes through `train()`, parents first, since a module may merge weights there.
        for module, training in modes.items():
            if module.training != training:
                module.train(training)
                module.training = training
