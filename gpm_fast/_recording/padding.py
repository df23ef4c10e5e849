"""Which of a layer's samples are padding, going by the masks of the calls that it runs within."""

import inspect
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpm_fast._model import peft
from gpm_fast._model.layers.parts import is_a
from gpm_fast._model.names import unwrapped

_TORCH_MASKS = {
    nn.TransformerEncoderLayer: "src_key_padding_mask",
    nn.TransformerDecoderLayer: "tgt_key_padding_mask",
}
_CACHES = ("past_key_values", "cache_params", "cache")
_NOT_SEQUENCES = ("mask", "label", "token_type", "position")
_IGNORED_LABEL = -100
_NO_MASK_FITS = (
    "no mask of the model's call fits the samples, so padding was recorded; set recording.mask, "
    "or do not pad"
)
_MASK_NEVER_READ = (
    "the model never read its attention_mask, so the samples that were left out as padding still "
    "shape its outputs; record without the mask"
)
Arguments = dict[str, Any]
Hook = Callable[..., None]


class _GivenMask(NamedTuple):
    mask: Tensor
    has_tokens: bool  # The call's inputs are tokens, and not frames of sound.


class _Scope(NamedTuple):
    """The masks of one running call. They are true for real tokens, in the activations' axes."""

    own: Tensor | None = None
    memory: Tensor | None = None  # It masks `memory_states`, which cross-attention reads.
    memory_states: tuple[object, ...] = ()
    encoder: nn.Module | None = None  # It is set within an encoder-decoder.
    keeps_last: bool = False  # The head sees only the last positions.
    is_unclear: bool = False  # There is padding, but nothing says whose.
    model: nn.Module | None = None  # This is the outermost Hugging Face model that is running.


class Padding:
    """Keeps the masks of the calls that are running, and fits them to each layer's samples."""

    def __init__(self, note_fault: Callable[[str, str, Tensor | bool], None]) -> None:
        self._note_fault = note_fault
        self._scopes = [_Scope()]
        self._unread: dict[int, _GivenMask] = {}  # The model has not read these masks yet.

    def watch(
        self,
        model: nn.Module,
        stack: ExitStack,
        layers: Container[nn.Module],
        wrap: Callable[[Hook], Hook],
    ) -> None:
        """Follow the model's calls, with `wrap` around each hook. Hook `layers` only after this."""
        root = unwrapped(model)
        for module in model.modules():
            is_torch = isinstance(module, (nn.MultiheadAttention, *_TORCH_MASKS))
            if not (is_torch or module is root or _is_hugging_face(module)):
                continue
            enter = wrap(partial(self._enter, list(inspect.signature(module.forward).parameters)))
            if module in layers:
                stack.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(self._leave, always_call=True))
            else:  # Hooks would miss a direct call of `forward`.
                stack.enter_context(_around_forward(module, enter, self._leave))

    def note_read(self, operand: object) -> None:
        self._unread.pop(id(operand), None)

    def mask_for(self, label: str, rows: Tensor, lead: torch.Size) -> Tensor | None:
        """Return which samples count. `lead` is the shape of `rows` without a sample's axes."""
        scope = self._scopes[-1]
        is_memory = any(_is_same_data(rows, states) for states in scope.memory_states)
        mask = scope.memory if is_memory else scope.own
        if mask is None:
            if scope.is_unclear and len(lead) > 1:
                self._note_fault(label, _NO_MASK_FITS, True)
            return None
        # Whisper takes a mask for its frames and reads them all, so it applies only once read.
        if any(not tokens and m.shape == mask.shape for m, tokens in self._unread.values()):
            return None
        if lead == mask.shape:
            return mask
        if lead == (*mask.shape[:1], 1, *mask.shape[1:]):  # Latent attention has one shared head.
            return mask[:, None]
        if lead == (mask.numel(),):
            return mask.flatten()
        if lead == mask.shape[::-1]:
            return mask.T
        if scope.keeps_last and len(lead) == 2 and lead[0] == len(mask) and lead[1] < mask.shape[1]:
            return mask[:, -lead[1] :]
        if (lead.numel() not in (1, *mask.shape[:1]) and lead[1:]) or (
            len(lead) == 1 and lead[0] not in (0, *mask.shape)
        ):
            self._note_fault(label, _NO_MASK_FITS, ~mask.all())
        return None

    def _enter(
        self, names: list[str], module: nn.Module, args: tuple[Any, ...], kwargs: Arguments
    ) -> None:
        given = dict.fromkeys(names) | dict(zip(names, args, strict=False)) | kwargs
        outer, mask = self._scopes[-1], given.get("attention_mask")
        self._scopes.append(_scope(module, given, outer)._replace(model=outer.model))
        if is_a(module, "PreTrainedModel") and outer.model is None:
            self._scopes[-1] = self._scopes[-1]._replace(model=module)
            if isinstance(mask, Tensor):
                has_tokens = any(given.get(n) is not None for n in ("input_ids", "inputs_embeds"))
                self._unread[id(mask)] = _GivenMask(mask, has_tokens)

    def _leave(self, module: nn.Module, args: object, output: Any) -> None:
        if len(self._scopes) > 1 and self._scopes.pop().model is module:
            unread, self._unread = self._unread, {}
            for mask, has_tokens in unread.values():
                if has_tokens and output is not None:
                    self._note_fault(type(module).__name__, _MASK_NEVER_READ, (mask == 0).any())
        if self._scopes[-1].encoder is module and output is not None:
            self._scopes[-1] = self._scopes[-1]._replace(memory_states=(output[0],))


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


def _is_hugging_face(module: nn.Module) -> bool:
    return is_a(module, "PreTrainedModel") or peft.is_model(module)


def _scope(module: nn.Module, given: Arguments, outer: _Scope) -> _Scope:
    """Return the masks of a call, from its arguments and the call that it runs within."""
    if isinstance(module, nn.MultiheadAttention):
        keys = _inverted(given.get("key_padding_mask"), module)
        if _is_same_data(given.get("query"), given.get("key")):
            return _Scope(keys)
        return _Scope(outer.own, keys, (given.get("key"), given.get("value")))
    for kind, name in _TORCH_MASKS.items():
        if isinstance(module, kind):
            return _Scope(_inverted(given.get(name), module))
    if "decoder_input_ids" in given and hasattr(module, "get_encoder"):
        return _encoder_decoder_scope(module, given, outer)
    if _is_hugging_face(module):
        return _hugging_face_scope(module, given, outer)
    return _custom_model_scope(module, given, outer)


def _custom_model_scope(module: nn.Module, given: Arguments, outer: _Scope) -> _Scope:
    """Take a mask with one of the usual names, unless a wrong guess could drop real tokens."""
    source, target = (given.get(f"{side}_key_padding_mask") for side in ("src", "tgt"))
    scope = _hugging_face_scope(module, given, outer)
    if source is not None:
        scope = _Scope(_inverted(source, module))
    if (mask := scope.own) is None:
        return scope._replace(is_unclear=scope.is_unclear or target is not None)
    sequences = [
        name
        for name, value in given.items()
        if isinstance(value, Tensor)
        and value.shape[:2] in (mask.shape, mask.shape[::-1])
        and not any(word in name for word in _NOT_SEQUENCES)
    ]
    has_decoder = any(
        isinstance(inner, nn.TransformerDecoderLayer)
        or getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
        for inner in module.modules()
    )
    may_be_transposed = (
        mask.ndim == 2 and len(mask) == mask.shape[1] and not _is_batch_first(module)
    )
    if has_decoder or len(sequences) > 1 or may_be_transposed:
        return _Scope(is_unclear=target is not None or not mask.all())
    return scope


def _hugging_face_scope(module: nn.Module, given: Arguments, outer: _Scope) -> _Scope:
    raw, states = given.get("attention_mask"), given.get("encoder_hidden_states")
    own, memory = (
        _mask_without_cache(raw, given, ""),
        _mask_if_2d(given.get("encoder_attention_mask")),
    )
    if own is None and module is outer.encoder:
        own = outer.memory
    elif own is None and (raw is not None or states is not None):  # The outer mask applies.
        own = outer.own
    keeps_last = isinstance(given.get("logits_to_keep"), int) and given["logits_to_keep"] > 0
    return _Scope(
        own,
        outer.memory if memory is None else memory,
        (states,),
        keeps_last=keeps_last,
        is_unclear=raw is not None and own is None,
    )


def _encoder_decoder_scope(module: Any, given: Arguments, outer: _Scope) -> _Scope:
    own = _mask_without_cache(given.get("decoder_attention_mask"), given, "decoder_")
    labels = given.get("labels")
    if own is None and isinstance(labels, Tensor) and labels.ndim == 2:
        own = labels != _IGNORED_LABEL
    if own is None and outer.encoder:
        own = outer.own
    return _Scope(own, _mask_if_2d(given.get("attention_mask")), encoder=module.get_encoder())


def _mask_if_2d(mask: object) -> Tensor | None:
    return mask != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _mask_without_cache(raw: object, given: Arguments, prefix: str) -> Tensor | None:
    """Return the mask of this call's tokens: with a cache, it also covers the earlier ones."""
    mask = _mask_if_2d(raw)
    inputs = (given.get(f"{prefix}{name}") for name in ("input_ids", "inputs_embeds"))
    tokens = next((value for value in inputs if isinstance(value, Tensor)), None)
    if mask is None or tokens is None or all(given.get(name) is None for name in _CACHES):
        return mask
    return mask[:, -tokens.shape[1] :].contiguous()


def _inverted(mask: Tensor | None, module: nn.Module) -> Tensor | None:
    """Invert one of torch's masks, which are true or −inf for padding and have the batch first."""
    if mask is None:
        return None
    keep = mask > -1e4 if mask.is_floating_point() else mask == 0
    return keep if _is_batch_first(module) else keep.transpose(0, -1)


def _is_batch_first(module: nn.Module) -> bool:
    attentions = (inner for inner in module.modules() if isinstance(inner, nn.MultiheadAttention))
    return next((attention.batch_first for attention in attentions), True)


def _is_same_data(a: object, b: object) -> bool:
    both = isinstance(a, Tensor) and isinstance(b, Tensor)
    return both and (a.data_ptr(), a.numel()) == (b.data_ptr(), b.numel())  # type: ignore[attr-defined]
