"""One run of the model under watch: the layers' inputs on their way to the bases."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gpm_fast._bases.samples import check_mask
from gpm_fast._kinds.parts import Part
from gpm_fast._projection.checks import check_dense
from gpm_fast._projection.shards import arrived, as_shard, is_dtensor, joined_columns
from gpm_fast._training.fsdp import Slot, StandIns
from gpm_fast._training.inventory import Site
from gpm_fast._training.padding import Padding
from gpm_fast._training.patterns import check_setting, setting_for

Mask = Tensor | Mapping[str, Tensor | None] | None
Sink = Callable[[Site, Tensor, Tensor | None], None]

_UNFOLDED_ELEMENTS = 1 << 22


class Recording:
    """What `GPM.record()` yields. `mask` overrides the masks of the model's own calls."""

    __slots__ = ("_is_masked", "_mask", "_names")  # so that a misspelt `mask` is an error

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._mask: Mask = None
        self._is_masked = False  # wholly: this rank only keeps the others company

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


def _fitted(site: Site, mask: Tensor, rows: torch.Size) -> Tensor | None:
    if mask.shape == rows[: mask.ndim]:
        return mask.reshape(mask.shape + (1,) * (len(rows) - mask.ndim)).expand(rows)
    if rows == (mask.numel(),):
        return mask.flatten()
    if len(rows) < mask.ndim:  # the layer comes after pooling
        return None
    raise ValueError(
        f"{site.label}: recording.mask has shape {tuple(mask.shape)}, "
        f"but the layer's samples come as {tuple(rows)}"
    )


def _unfolded(
    patches: Tensor, mask: Tensor | None, lead: int
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Bounded copies, with the axes after the first `lead` joined."""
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

    Hooks cannot see such a use, so its inputs are unknown. With `defers`, a fault in the inputs
    waits for `raise_failure`, since other ranks need this one to finish its calls.
    """

    def __init__(
        self,
        sites: Sequence[Site],
        sink: Sink,
        shards: Mapping[Slot, nn.Parameter],
        *,
        defers: bool,
    ) -> None:
        super().__init__()
        self.recording = Recording([name for site in sites for name in site.names])
        self.padding = Padding()
        self.bypassed: set[Site] = set()
        self.team: set[int] = set()  # the ranks of this one's tensor-parallel group
        self._sink = sink
        self._stand_ins = StandIns(shards)
        self._defers = defers
        self._failure: Exception | None = None
        self._by_weight: defaultdict[int, list[Site]] = defaultdict(list)
        self._by_module: defaultdict[nn.Module, list[tuple[Site, Part]]] = defaultdict(list)
        for site in sites:
            self._by_weight[id(site.weight)].append(site)
            for use in site.uses:
                self._by_module[use.module].append((site, use.part))
        self._running: Counter[nn.Module] = Counter()

    @contextmanager
    def watching(self, model: nn.Module) -> Iterator[Recording]:
        with ExitStack() as stack:
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
            model.eval()
            self.padding.watch(model, stack)
            for module in self._by_module:
                stack.enter_context(module.register_forward_pre_hook(self._enter, with_kwargs=True))
                stack.enter_context(
                    module.register_forward_hook(self._leave, prepend=True, always_call=True)
                )
            stack.enter_context(torch.no_grad())
            # Compiled code does not notice new hooks.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            # An active mode also keeps torch's transformers off their fast path, which skips hooks.
            stack.enter_context(self)
            yield self.recording

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._running[module] += 1
        for site, part in self._by_module[module]:
            rows = self._whole(
                site, attrgetter(part.weight)(module), part.inputs(module, args, kwargs)
            )
            try:
                if not self._failure and not self.recording._is_masked:
                    self._take(site, part, rows)
            except Exception as error:
                if not self._defers:
                    raise
                self._failure = error

    def _whole(self, site: Site, weight: Any, rows: Any) -> Tensor:
        """FSDP2 has gathered `weight` by now, so what still cuts it is tensor parallelism."""
        for tensor in filter(is_dtensor, (weight, rows)):
            self.team.update(tensor.device_mesh.mesh.flatten().tolist())
        if is_dtensor(rows):
            return arrived(rows.full_tensor())
        # Hugging Face's row-wise layers take a plain tensor with only this rank's columns.
        if is_dtensor(weight) and not site.region.flattens:
            split = as_shard(site.label, weight, [site.region.dim]).split
            if split and rows.shape[-1] == len(split.indices) < split.width:
                return joined_columns(arrived(rows), split)
        return arrived(rows)

    def _take(self, site: Site, part: Part, rows: Tensor) -> None:
        check_dense(site.label, rows, "input")
        lead = rows.shape[: -part.sample_axes]
        if (given := setting_for(site.names, self.recording.mask, None)) is None:
            mask = self.padding.mask_for(site.label, rows, lead)
        else:
            mask = _fitted(site, given, lead)
        for piece in [(rows, mask)] if part.sample_axes == 1 else _unfolded(rows, mask, len(lead)):
            self._sink(site, *piece)

    def _leave(self, module: nn.Module, *_: object) -> None:
        self._running[module] = max(0, self._running[module] - 1)

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) or _holds_tensors(result):  # not a shape, dtype or device
            for operand in _operands(getattr(func, "__name__", ""), args, kwargs or {}):
                sites = self._by_weight.get(id(self._stand_ins.original(operand)))
                if sites and not any(self._running[module] for module in sites[0].modules):
                    self.bypassed.update(sites)
        return result


def _holds_tensors(result: object) -> bool:
    return isinstance(result, tuple | list) and any(isinstance(item, Tensor) for item in result)


def _operands(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[object]:
    """The arguments whose values the function reads."""
    if name.startswith("new_") or name.endswith("_like"):
        return
    for argument in args[:1] if name in ("to", "type_as") else (*args, *kwargs.values()):
        yield from argument if isinstance(argument, tuple | list) else (argument,)
