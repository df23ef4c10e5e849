"""The hooks that turn each layer's inputs into samples while the model runs."""

import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import debug_unwrap
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from gpm_fast._bases.samples import check_mask
from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.dtensor import arrived, as_shard, is_dtensor, joined_columns
from gpm_fast._distributed.group import Processes
from gpm_fast._model.layers.found import FOUND
from gpm_fast._model.layers.parts import Part, first_input
from gpm_fast._model.layers.standard import quantized_weight
from gpm_fast._model.names import check_setting, setting_for
from gpm_fast._model.scan import ModelScan
from gpm_fast._model.sharding import StandIns, reshard, sharded_parameters
from gpm_fast._model.sites import Site, stacked
from gpm_fast._projection.checks import check_dense
from gpm_fast._recording.hidden import HiddenReads, leaves_of
from gpm_fast._recording.padding import ROUTED_PADDING, Hook, Padding, patches_kept
from gpm_fast._recording.samples import Samples
from gpm_fast._recording.views import tensors_in
from gpm_fast._recording.weights import Delivery, WeightWatch

Mask = Tensor | Mapping[str, Tensor | None] | None
Sink = Callable[[Site, Tensor, Tensor | None], None]

_UNFOLDED_ELEMENTS = 1 << 22
_READS_WITHOUT_TENSORS = ("__setitem__", "numpy", "tolist")
_BACKWARD = (Tensor.backward, torch.autograd.backward)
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


def _mask_per_sample(site: Site, mask: Tensor, samples: Samples) -> Tensor | None:
    """Return `recording.mask` with one entry for each sample, or None if it does not apply."""
    rows = samples.lead
    if (by_patch := patches_kept(mask, samples)) is not None:
        return by_patch
    if mask.shape == rows[: mask.ndim]:
        return mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim)).expand(rows)
    if rows == (mask.numel(),):
        return mask.flatten()
    if len(rows) < mask.ndim:  # The layer comes after pooling.
        return None
    raise ValueError(
        f"{site.label}: recording.mask has shape {tuple(mask.shape)}, "
        f"but the layer's samples come as {tuple(rows)}; map layers' patterns to their own masks"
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
    """Feeds each layer's inputs to `sink`: from its products, or from a call that vouches for them.

    With several processes, a fault in the inputs waits for `raise_failure`, since the others need
    this one to finish its calls. A stack in `batched` is fed whole, under its first member.
    """

    _reads_values = True

    def __init__(
        self,
        scan: ModelScan,
        sink: Sink,
        processes: Processes,
        batched: Container[Site] = (),
    ) -> None:
        super().__init__()
        self.recording = Recording(scan.layer_names())
        self.hidden_heads: set[str] = set()  # These embeddings make logits outside any module.
        self.tensor_parallel_group: set[int] = set()
        self._scan = scan
        self._sink = sink
        self._batched = batched
        self._processes = processes
        self._stand_ins = StandIns(sharded_parameters(scan.model))
        self._running: Counter[nn.Module] = Counter()
        self.weights = WeightWatch(scan, self._stand_ins, self._running)
        self.hidden_reads = HiddenReads(self.weights.see_hidden)
        self._padding = Padding(self._note_fault, reads_values=self._reads_values)
        self._failure: Exception | None = None
        self._faults: dict[tuple[str, str], Tensor | bool] = {}
        self._tables = {id(weight): name for name, weight in scan.tokens.tables.items()}
        self._heads = {id(s.weight): s.modules for s in scan.sites if id(s.weight) in self._tables}
        self._by_module: defaultdict[nn.Module, list[tuple[list[Site], Part]]] = defaultdict(list)
        for members in stacked(scan.sites):
            for use in (use for use in members[0].uses if use.part.kind != FOUND):
                self._by_module[use.module].append((members, use.part))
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
            self.hidden_reads.put_on_stack()
            stack.callback(self.hidden_reads.lift)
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
                with self.hidden_reads.paused():
                    hook(*call)
            finally:
                self._is_in_hook = False

        return wrapped

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running[module] += 1
        for sites, part in self._by_module[module]:
            if part.inputs is None:
                self.weights.expect_product(module, sites[0], [*args, *kwargs.values(), None][0])
                continue
            weight, route = attrgetter(part.weight)(module), part.route_to_experts
            if route and (is_dtensor(weight) or weight.shape != sites[0].weight.shape):
                self.weights.hold(sites[0])  # Tensor parallelism hides the experts' samples.
            else:
                own = route and partial(route, module, args, kwargs)
                samples = Samples(part.inputs(module, args, kwargs), route=own)
                if isinstance(rows := samples.rows, Tensor) and debug_unwrap(rows) is not rows:
                    self.weights.hold(sites[0])  # `vmap` and its kin hide the samples.
                else:
                    self._try_to_feed(Delivery(sites, samples, weight))

    def _see_lookup(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Notice tokens in the data whose rows of an embedding are named to learn."""
        (name, named), ids = self._scan.tokens.named[module], first_input(module, args, kwargs)
        if self.recording._is_filler or is_dtensor(ids):
            return
        is_met = torch.isin(ids, torch.tensor(named, device="cpu").to(ids.device))
        given, tokens = self.recording.mask, Samples(ids[..., None], source=ids)
        mask = given if isinstance(given, Tensor) else self._padding.mask_for(name, tokens)
        if mask is not None and mask.shape == ids.shape:
            is_met &= mask.to(ids.device) != 0
        self._note_fault(name, MET_NEW_TOKEN, is_met.any())

    def _see_table(self, function: str, operand: object) -> None:
        """Notice an embedding that is read whole while none of its heads is running."""
        key = id(self._stand_ins.original(operand))
        is_read_whole = key in self._tables and function not in _LOOKUPS
        if is_read_whole and not any(map(self._running.get, self._heads.get(key, ()))):
            self.hidden_heads.add(self._tables[key])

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

    def _try_to_feed(self, delivery: Delivery) -> None:
        """Feed the samples. With several processes, keep an error for `raise_failure`."""
        sites, samples, weight = delivery
        samples = self._padding.prepared(samples)
        rows = self._whole_samples(sites[0], weight, samples.rows)
        try:
            if not self._failure and not self.recording._is_filler:
                self._feed(sites, samples._replace(rows=rows))
        except Exception as error:
            if not self._processes.are_several:
                raise
            self._failure = error

    def _feed(self, sites: list[Site], samples: Samples) -> None:
        site, label = sites[0], sites[0].stack_label
        check_dense(label, samples.rows, "input")
        if site.is_opaque:
            samples = samples._replace(rows=samples.rows.to(site.input_device))
        given = setting_for([n for s in sites for n in s.names], self.recording.mask, None)
        if samples.is_unpadded:
            mask = None
        elif given is None:
            mask = self._padding.mask_for(label, samples)
        elif samples.is_routed:
            self._note_fault(label, ROUTED_PADDING, (given == 0).any())
            mask = None
        else:
            mask = _mask_per_sample(site, given, samples)
        self._deliver(sites, samples, mask)

    def _deliver(self, sites: list[Site], samples: Samples, mask: Tensor | None) -> None:
        """Give the sink the samples of each of a stack's members, or of the one site."""
        site, rows = sites[0], samples.rows
        if samples.route:
            for member, (own, _) in zip(sites, samples.route(mask), strict=True):
                self._sink(member, own, None)
            return
        if site.part.member is not None and not site.part.is_sliced:
            # A model may give each expert all tokens, with zeros for those of the others.
            is_its_own = (rows != 0).any(dim=-1)
            mask = is_its_own if mask is None else is_its_own * mask.to(rows.device)
        pieces = [(rows, mask)] if samples.axes == 1 else _unfolded(rows, mask, len(samples.lead))
        members = [site] if site in self._batched else sites
        for piece, own_mask in pieces:
            slices = piece.chunk(len(members), dim=-1) if members[1:] else [piece]
            for member, own in zip(members, slices, strict=True):
                self._sink(member, own, own_mask)

    def _leave(self, module: nn.Module, _: object, output: object) -> None:
        self._running[module] = max(0, self._running[module] - 1)
        self.weights.end_call(module, has_failed=output is None)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_in_hook:
            return func(*args, **kwargs)
        if func is torch.autograd.grad or (func in _BACKWARD and self._padding.is_in_call):
            # A derivative multiplies by each weight along its other axis. The graph lacks frozen
            # weights, and the operators may get autocast's copies, so both are looked at.
            inputs = args[1] if func is torch.autograd.grad else ()
            self.weights.see_hidden(leaves_of(tensors_in(args[0]), tensors_in(inputs)))
            return func(*args, **kwargs)
        with self.hidden_reads.paused():
            result = func(*args, **kwargs)
            self._see(func, args, kwargs, result, sys._getframe(1))
        return result

    def _see(
        self,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        result: object,
        caller: FrameType,
    ) -> None:
        name = getattr(func, "__name__", "")
        if not (tensors_in(result) or name in _READS_WITHOUT_TENSORS):  # It gave a shape or dtype.
            return
        if deepspeed.is_its_own_read(name, caller):
            return
        if name == "__get__":  # This reads a property, such as `T`.
            name = getattr(getattr(func, "__self__", None), "__name__", name)
        elif str(getattr(func, "__module__", "")).startswith("torch._ops"):
            name = f"ops.{name}"  # A library's operator may have the name of one of torch's.
        operands = _operands(name, args, kwargs)
        for delivery in self.weights.see(name, func, (args, kwargs), operands, result):
            self._try_to_feed(delivery)
        self._padding.follow(name, operands, result)
        for operand in operands:
            self._see_table(name, operand)


def _operands(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """Return the arguments whose values the function reads."""
    if name.startswith("new_") or name.endswith("_like") or name == "_cudnn_rnn_flatten_weight":
        return []
    read = args[:1] if name == "to" or name.endswith("_as") else (*args, *kwargs.values())
    return [tensor for argument in read for tensor in tensors_in(argument)]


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
