"""Reads a call's masks from its arguments, for torch's layers, transformers and other models."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from gpm_fast._model import peft
from gpm_fast._model.layers.parts import is_a
from gpm_fast._recording import masks
from gpm_fast._recording.products import kept_keys
from gpm_fast._recording.views import is_same_data

_TORCH_MASKS = {
    nn.TransformerEncoderLayer: "src_key_padding_mask",
    nn.TransformerDecoderLayer: "tgt_key_padding_mask",
}
_CACHES = ("past_key_values", "cache_params", "cache")
_USUAL_MASKS = ("attention_mask", *_TORCH_MASKS.values(), "memory_key_padding_mask")
_IGNORED_LABEL = -100
Arguments = dict[str, Any]


class Scope(NamedTuple):
    """The masks of one running call. They are true for real tokens, in the activations' axes."""

    own: Tensor | None = None
    memory: Tensor | None = None  # It masks `memory_states`, which cross-attention reads.
    memory_states: tuple[object, ...] = ()
    encoder: nn.Module | None = None  # It is set within an encoder-decoder.
    keeps_last: bool = False  # The head sees only the last positions.
    is_unclear: bool = False  # There is padding, but nothing says whose.
    model: nn.Module | None = None  # This is the outermost Hugging Face model that is running.
    streams: Sequence[masks.Stream] = ()  # Each masks what is computed from its sequence alone.
    joined: masks.Stream | None = None  # This sequence has become a part of a longer one.
    is_sequence_first: bool = False  # The call is torch's attention, without `batch_first`.


def takes_masks(module: nn.Module) -> bool:
    """Return whether a module's class says which of its arguments are masks."""
    return isinstance(module, (nn.MultiheadAttention, *_TORCH_MASKS)) or _is_hugging_face(module)


def _is_hugging_face(module: nn.Module) -> bool:
    return is_a(module, "PreTrainedModel") or peft.is_model(module)


def scope_of(module: nn.Module, given: Arguments, outer: Scope, reads_values: bool) -> Scope:
    """Return the masks of a call, from its arguments and the call that it runs within."""
    if isinstance(module, nn.MultiheadAttention):
        keys = _inverted(given.get("key_padding_mask"), module)
        scope = Scope(keys, is_sequence_first=not module.batch_first)
        if is_same_data(given.get("query"), given.get("key")):
            return scope
        states = (given.get("key"), given.get("value"))
        return scope._replace(own=outer.own, memory=keys, memory_states=states)
    for kind, name in _TORCH_MASKS.items():
        if isinstance(module, kind):
            return Scope(_inverted(given.get(name), module))
    if "decoder_input_ids" in given and hasattr(module, "get_encoder"):
        return _encoder_decoder_scope(module, given, outer)
    if _is_hugging_face(module):
        return _hugging_face_scope(module, given, outer)
    for batch in [value for value in given.values() if isinstance(value, Mapping)]:
        given = {str(name): value for name, value in batch.items()} | given
    scope = _custom_model_scope(module, given, outer)
    streams = list(masks.streams_of(given, _USUAL_MASKS, reads_values=reads_values))
    return _with_streams(scope, streams, module, given)


def _custom_model_scope(module: nn.Module, given: Arguments, outer: Scope) -> Scope:
    """Take a mask with one of the usual names, unless a wrong guess could drop real tokens."""
    source, target = (given.get(f"{side}_key_padding_mask") for side in ("src", "tgt"))
    scope = _hugging_face_scope(module, given, outer)
    if source is not None:
        scope = Scope(_inverted(source, module))
    if (mask := scope.own) is None:
        return scope._replace(is_unclear=scope.is_unclear or target is not None)
    if len(masks.fitting(masks.inputs_of(given), mask.shape)) > 1 or not _has_one_order(
        module, mask
    ):
        return Scope(is_unclear=target is not None or not mask.all())
    return scope


def _with_streams(
    scope: Scope, streams: list[masks.Stream], module: nn.Module, given: Arguments
) -> Scope:
    """Add masks of other names. That of a model's only input serves all its layers."""
    if scope.own is not None:
        streams = [own for own in streams if not masks.fitting(own.sequences, scope.own.shape)]
    if len(streams) == len(masks.inputs_of(given)) == 1 and not scope.is_unclear:
        keep = streams[0].keep
        if keep is not None and _has_one_order(module, keep):
            return scope._replace(own=keep)
    owners = Counter(id(sequence) for own in streams for sequence in own.sequences)
    for at, (_, (sequence, *_), keep) in enumerate(streams):
        if keep is not None and (owners[id(sequence)] > 1 or _may_be_transposed(module, keep)):
            streams[at] = streams[at]._replace(keep=None)
    return scope._replace(streams=streams)


def _has_one_order(module: nn.Module, mask: Tensor) -> bool:
    """Return whether all samples of a mask's shape are surely those of its own tokens."""
    has_decoder = any(
        isinstance(inner, nn.TransformerDecoderLayer)
        or getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
        for inner in module.modules()
    )
    return not (has_decoder or _may_be_transposed(module, mask))


def _may_be_transposed(module: nn.Module, mask: Tensor) -> bool:
    return mask.ndim == 2 and len(mask) == mask.shape[1] and not _is_batch_first(module)


def _hugging_face_scope(module: nn.Module, given: Arguments, outer: Scope) -> Scope:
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
    return Scope(
        own,
        outer.memory if memory is None else memory,
        (states,),
        keeps_last=keeps_last,
        is_unclear=raw is not None and own is None,
    )


def _encoder_decoder_scope(module: Any, given: Arguments, outer: Scope) -> Scope:
    own = _mask_without_cache(given.get("decoder_attention_mask"), given, "decoder_")
    labels = given.get("labels")
    if own is None and isinstance(labels, Tensor) and labels.ndim == 2:
        own = labels != _IGNORED_LABEL
    if own is None and outer.encoder:
        own = outer.own
    return Scope(own, _mask_if_2d(given.get("attention_mask")), encoder=module.get_encoder())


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
    keep = kept_keys(mask)
    return keep if _is_batch_first(module) else keep.transpose(0, -1)


def _is_batch_first(module: nn.Module) -> bool:
    attentions = (inner for inner in module.modules() if isinstance(inner, nn.MultiheadAttention))
    return next((attention.batch_first for attention in attentions), True)
