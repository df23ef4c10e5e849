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
_HUGGING_FACE_MASKS = ("attention_mask", "encoder_attention_mask", "decoder_attention_mask")
_MAIN_MASKS = ("attention_mask", "src_key_padding_mask")  # These serve all of a model's layers.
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
    inverted: Sequence[masks.Stream] = ()  # These seem to mean the opposite of their names.
    joined: masks.Stream | None = None  # This sequence has become a part of a longer one.
    is_sequence_first: bool = False  # The call is torch's attention, without `batch_first`.

    def known_masks(self) -> list[Tensor | None]:
        return [self.own, self.memory, *(stream.keep for stream in self.streams)]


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
    scope = _hugging_face_scope(module, given, outer)
    known: Sequence[str] = _HUGGING_FACE_MASKS
    if peft.is_model(module):  # The model within gets the same arguments.
        return scope
    if not _is_hugging_face(module):
        for batch in [value for value in given.values() if isinstance(value, Mapping)]:
            given = {str(name): value for name, value in batch.items()} | given
        given = given | {"attention_mask": _without_cache(given.get("attention_mask"), given, "")}
        scope, known = Scope(memory_states=scope.memory_states, keeps_last=scope.keeps_last), ()
    streams = masks.streams_of(given, known, reads_values=reads_values)
    own = [stream for stream in streams if not stream.has_shape_of(scope.own)]
    return _with_streams(scope, own, module, masks.inputs_of(given), reads_values)


def _with_streams(
    scope: Scope,
    streams: list[masks.Stream],
    module: nn.Module,
    inputs: list[Tensor],
    reads_values: bool,
) -> Scope:
    """Add the masks, and unset each `keep` by which a wrong guess could drop real tokens."""
    inverted = [own for own in streams if own.looks_inverted()]
    owners = Counter(id(x) for own in streams if own.keep is not None for x in own.sequences)
    for stream in streams:
        if (keep := stream.keep) is None:
            continue
        is_shared = sum(owners[id(x)] for x in stream.sequences) > 1
        if is_shared or _may_be_transposed(module, keep) or (reads_values and stream in inverted):
            stream.keep = None
            continue
        if stream.is_for_torch and not _is_batch_first(module):
            stream.keep = keep = keep.transpose(0, -1)
        is_main = stream.name in _MAIN_MASKS or len(inputs) == len(stream.sequences) == 1
        has_rival = len(masks.fitting(inputs, keep.shape)) > 1
        if is_main and scope.own is None and not has_rival and _has_one_order(module, keep):
            scope = scope._replace(own=keep)
    return scope._replace(streams=_without_settled(streams, scope.own), inverted=inverted)


def _without_settled(streams: list[masks.Stream], main: Tensor | None) -> list[masks.Stream]:
    """Return the masks, less the doubts about tokens whose padding another mask marks."""
    known = [keep for keep in (main, *(own.keep for own in streams)) if keep is not None]
    for own in (own for own in streams if own.keep is None):
        own.sequences = [
            x for x in own.sequences if not any(masks.fitting([x], keep.shape) for keep in known)
        ]
    return [s for s in streams if s.keep is not None or not any(map(s.has_shape_of, known))]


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
    own = _mask_if_2d(_without_cache(raw, given, ""))
    memory = _mask_if_2d(given.get("encoder_attention_mask"))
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
    own = _mask_if_2d(_without_cache(given.get("decoder_attention_mask"), given, "decoder_"))
    labels = given.get("labels")
    if own is None and isinstance(labels, Tensor) and labels.ndim == 2:
        own = labels != _IGNORED_LABEL
    if own is None and outer.encoder:
        own = outer.own
    return Scope(own, _mask_if_2d(given.get("attention_mask")), encoder=module.get_encoder())


def _mask_if_2d(mask: object) -> Tensor | None:
    return masks.attended(mask) if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _without_cache(mask: object, given: Arguments, prefix: str) -> object:
    """Return the mask of this call's tokens: with a cache, it also covers the earlier ones."""
    inputs = (given.get(f"{prefix}{name}") for name in ("input_ids", "inputs_embeds"))
    tokens = next((value for value in inputs if isinstance(value, Tensor)), None)
    has_cache = any(given.get(name) is not None for name in _CACHES)
    if not (isinstance(mask, Tensor) and mask.ndim == 2 and has_cache) or tokens is None:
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
