"""Which of a layer's samples are padding, going by the masks of the calls that it runs within."""

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpm_fast._model import peft
from gpm_fast._model.layers.parts import is_a
from gpm_fast._model.names import innermost
from gpm_fast._recording import masks
from gpm_fast._recording.origins import MODEL, Origins, Repeats
from gpm_fast._recording.samples import Samples
from gpm_fast._recording.scopes import Arguments, Scope, scope_of, takes_masks
from gpm_fast._recording.views import is_same_data

_NO_MASK_FITS = (
    "no mask of the model's call fits the samples, so padding was recorded; set recording.mask "
    "to {layer: a mask in the shape of its samples}, or do not pad"
)
_MASK_UNCLEAR = (
    "no mask is known to mark the padding among the samples, though {!r} may, so any padding was "
    "recorded; set recording.mask to true for each real token, or give the model an attention_mask "
    "that is 1 for real tokens and 0 for padding, or do not pad"
)
_MASK_INVERTED = (
    "{!r} keeps no token of one row and not all of any, so it may be inverted; an attention_mask "
    "is 1 for real tokens and a key_padding_mask is true for padding; else set recording.mask"
)
ROUTED_PADDING = (
    "no mask fits the tokens that an expert gets, so padding was recorded; record without padding"
)
_RECURRENT_PADDING = (
    "a recurrent layer reads its padding, so padding was recorded; pack the sequences, or set "
    "recording.mask if no output that matters comes after padding"
)
_MASK_NEVER_READ = (
    "the model never read its attention_mask, so the samples that were left out as padding still "
    "shape its outputs; record without the mask"
)
Hook = Callable[..., None]


class _GivenMask(NamedTuple):
    mask: Tensor
    has_tokens: bool  # The call's inputs are tokens, and not frames of sound.


class Padding:
    """Keeps the masks of the calls that are running, and fits them to each layer's samples.

    Without `reads_values`, no example's values decide which mask is used.
    """

    def __init__(
        self, note_fault: Callable[[str, str, Tensor | bool], None], *, reads_values: bool
    ) -> None:
        self._note_fault, self._reads_values = note_fault, reads_values
        self._origins, self._repeats = Origins(), Repeats()
        self._scopes = [Scope()]
        # Each running call has its masks of unknown meaning, and says whether it has a scope.
        self._calls: list[tuple[list[masks.Stream], bool]] = []
        self._unread: dict[int, _GivenMask] = {}  # The model has not read these masks yet.

    @property
    def is_in_call(self) -> bool:
        return bool(self._calls)

    def watch(
        self,
        model: nn.Module,
        stack: ExitStack,
        layers: Container[nn.Module],
        wrap: Callable[[Hook], Hook],
    ) -> None:
        """Follow the model's calls, with `wrap` around each hook. Hook `layers` only after this."""
        roots = {innermost(own) for own in (model, *filter(peft.is_model, model.modules()))}
        for buffer in model.buffers():
            self._origins.set(buffer, MODEL)
        for module in model.modules():
            has_scope, names = module in roots or takes_masks(module), _argument_names(module)
            is_torchs = type(module).__module__.startswith("torch.nn.")
            if not has_scope and (is_torchs or not any("mask" in name.lower() for name in names)):
                continue
            enter, leave = wrap(partial(self._enter, names, has_scope)), wrap(self._leave)
            if module in layers:
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            else:  # Hooks would miss a direct call of `forward`.
                stack.enter_context(_around_forward(module, enter, leave))

    def follow(self, name: str, operands: Sequence[Tensor], result: object) -> None:
        """Note a function of the model that has read these operands."""
        for operand in operands if self._unread else ():
            self._unread.pop(id(operand), None)
        if name in ("cat", "concat") and isinstance(result, Tensor):
            for operand in operands:  # Another sequence may be joined on, which no mask then fits.
                stream = self._stream_of(operand)
                if stream and operand.ndim == 3 and operand.shape[:2] != result.shape[:2]:
                    self._scopes[-1] = self._scopes[-1]._replace(joined=stream)
        self._origins.follow(name, operands, result, self.is_in_call)
        self._repeats.follow(name, operands, result)

    def prepared(self, samples: Samples) -> Samples:
        """Return the samples in the axes of their module, with what their origin says of them."""
        source = samples.as_given
        if self._origins.of(source) is MODEL:
            samples = samples._replace(is_unpadded=True)
        if source in self._repeats:
            samples = samples._replace(is_routed=False)
        if samples.is_turned and self._scopes[-1].is_sequence_first:
            keep = None if samples.keep is None else samples.keep.T
            return samples._replace(rows=samples.rows.transpose(0, 1), keep=keep)
        return samples

    def mask_for(self, label: str, samples: Samples) -> Tensor | None:
        """Return which samples count, and note padding that must stay among them."""
        if samples.keep is not None:
            return samples.keep
        scope, lead = self._scopes[-1], samples.lead
        source = samples.as_given
        stream, mask = self._stream_of(source), scope.own
        if any(is_same_data(source, states) for states in scope.memory_states):
            mask = scope.memory
        if stream and (mask is None or mask is scope.own):
            mask = stream.keep
        if mask is None:
            self._note_doubts(label, samples, stream)
            return None
        # Whisper takes a mask for its frames and reads them all, so it applies only once read.
        if any(not tokens and m.shape == mask.shape for m, tokens in self._unread.values()):
            return None
        if samples.is_routed or samples.is_recurrent:
            cause = ROUTED_PADDING if samples.is_routed else _RECURRENT_PADDING
            self._note_fault(label, cause, ~mask.all())
            return None
        if (fitted := _fitted(mask, samples)) is not None:
            return fitted
        if scope.keeps_last and len(lead) == 2 and lead[0] == len(mask) and lead[1] < mask.shape[1]:
            return mask[:, -lead[1] :]
        if _may_be_tokens(lead, mask):
            self._note_fault(label, _NO_MASK_FITS, ~mask.all())
        return None

    def _stream_of(self, tensor: Tensor) -> masks.Stream | None:
        origin = self._origins.of(tensor)
        return next((stream for stream in self._scopes[-1].streams if stream is origin), None)

    def _note_doubts(self, label: str, samples: Samples, own: masks.Stream | None) -> None:
        """Note samples without a mask that may be those of a padded sequence."""
        scope = self._scopes[-1]
        if scope.is_unclear and len(samples.lead) > 1:
            self._note_fault(label, _NO_MASK_FITS, True)
        unknown = (stream for streams, _ in self._calls for stream in streams)
        for stream in (*scope.streams, *unknown):
            is_near = stream in (own, scope.joined) and _may_be_tokens(samples.lead, stream.mask)
            if (is_near or _fitted(stream.mask, samples) is not None) and stream.may_mark_padding:
                self._note_fault(label, _MASK_UNCLEAR.format(stream.name), True)
                return

    def _enter(
        self,
        names: list[str],
        has_scope: bool,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: Arguments,
    ) -> None:
        given = dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs
        outer, mask = self._scopes[-1], given.get("attention_mask")
        if self._calls and not has_scope:
            # An inner block's mask may be another sequence's, so it can only raise a doubt.
            known = [own for scope in self._scopes for own in scope.known_masks()]
            new = [s for s in masks.streams_of(given) if not any(map(s.has_shape_of, known))]
            self._calls.append((new, False))
            return
        scope = scope_of(module, given, outer, self._reads_values)._replace(model=outer.model)
        self._scopes.append(scope)
        # A doubt holds within inner scopes too, unless torch's layers there get that very mask.
        unknown = [s for s in scope.streams if s.keep is None and not s.is_for_torch]
        self._calls.append((unknown, True))
        for stream in scope.inverted:
            self._note_fault(type(module).__name__, _MASK_INVERTED.format(stream.name), True)
        for stream in scope.streams:
            for tensor in (stream.given, *stream.sequences):
                self._origins.set(tensor, stream)
        if is_a(module, "PreTrainedModel") and outer.model is None:
            self._scopes[-1] = self._scopes[-1]._replace(model=module)
            if isinstance(mask, Tensor):
                has_tokens = any(given.get(n) is not None for n in ("input_ids", "inputs_embeds"))
                self._unread[id(mask)] = _GivenMask(mask, has_tokens)

    def _leave(self, module: nn.Module, args: object, output: Any) -> None:
        if self._calls and self._calls.pop()[1] and self._scopes.pop().model is module:
            unread, self._unread = self._unread, {}
            for mask, has_tokens in unread.values():
                if has_tokens and output is not None:
                    self._note_fault(type(module).__name__, _MASK_NEVER_READ, (mask == 0).any())
        if self._scopes[-1].encoder is module and output is not None:
            self._scopes[-1] = self._scopes[-1]._replace(memory_states=(output[0],))


def _argument_names(module: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(module.forward).parameters)
    except (AttributeError, TypeError, ValueError):  # Compiled code may have no signature.
        return []


@contextmanager
def _around_forward(module: nn.Module, enter: Hook, leave: Hook) -> Iterator[None]:
    forward, is_own = module.forward, "forward" in vars(module)

    @wraps(forward)
    def followed(*args: Any, **kwargs: Any) -> Any:
        enter(module, args, kwargs)
        output = None
        try:
            output = forward(*args, **kwargs)
        finally:
            leave(module, args, output)
        return output

    vars(module)["forward"] = followed
    try:
        yield
    finally:
        vars(module).update(forward=forward) if is_own else vars(module).pop("forward")


def _fitted(mask: Tensor, samples: Samples) -> Tensor | None:
    """Return the mask with an entry for each sample, if their shapes show how."""
    lead = samples.lead
    if lead == mask.shape:
        return mask
    if lead == (*mask.shape[:1], 1, *mask.shape[1:]):  # Latent attention has one shared head.
        return mask[:, None]
    if lead == (mask.numel(),):
        return mask.flatten()
    if lead == mask.shape[::-1]:
        return mask.T
    return patches_kept(mask, samples)


def patches_kept(mask: Tensor, samples: Samples) -> Tensor | None:
    """Return the patches that hold a real token, if a causal convolution has more than tokens."""
    source = samples.source
    is_over_tokens = source is not None and source.ndim == 3 and source.shape[::2] == mask.shape
    if samples.unfold and is_over_tokens and samples.lead[1] > mask.shape[1]:
        return samples.unfold(mask[:, None].float()).flatten(2).any(dim=2)
    return None


def _may_be_tokens(lead: torch.Size, mask: Tensor) -> bool:
    """Return whether samples are counted otherwise than after pooling."""
    if len(lead) == 1:
        return lead[0] not in (0, *mask.shape)
    return lead.numel() not in (1, *mask.shape[:1])
