"""`generated_batches`: a language model's own text, to record when its training data is gone."""

import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice, repeat
from math import ceil
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList

from gpm_fast._bases.settings import check_count
from gpm_fast._distributed import deepspeed
from gpm_fast._distributed.group import Processes, is_distributed
from gpm_fast._model.names import unwrapped
from gpm_fast._model.sharding import is_sharded
from gpm_fast._recording.batches import input_device
from gpm_fast._recording.hooks import evaluating
from gpm_fast._warnings import CoverageWarning, some, warn
from gpm_fast.integrations._chats import has_template, rendered
from gpm_fast.integrations._examples import examples_in
from gpm_fast.integrations._forms import Example, Reader
from gpm_fast.integrations._text import (
    Batch,
    padded_batch,
    padded_batches,
    token_bar,
    within_budget,
)
from gpm_fast.integrations._tokens import Tokens, bare, text_tokens

GENERATED_TOKENS = 16384
NEW_TOKENS, _BATCH_SIZE = 128, 32
_QUESTION_TOKENS = 48
_PLACEHOLDER = "GPMFASTQUESTION"
# Without top_k=0, generate keeps only the 50 likeliest tokens.
_PLAIN_SAMPLING = dict(do_sample=True, top_k=0, num_beams=1, num_return_sequences=1, use_cache=True)


def generated_batches(
    model: nn.Module,
    tokenizer: Any,
    prompts: Any = None,
    *,
    tokens: int = GENERATED_TOKENS,
    max_new_tokens: int = NEW_TOKENS,
    batch_size: int = _BATCH_SIZE,
    seed: int = 0,
    progress: bool = True,
) -> list[Batch]:
    """Return `tokens` tokens that the model samples, prompts included, as batches to record.

    Without `prompts` the model writes freely; one with a chat template also asks itself questions
    and answers them. With such a template, a prompt that is a string is a user's message.
    """
    check_count(tokens, "tokens", least=1)
    check_count(max_new_tokens, "max_new_tokens", least=1)
    check_count(batch_size, "batch_size", least=1)
    sampler = TextSampler(model, tokenizer)
    starts = None
    if prompts is not None:
        with torch.random.fork_rng(devices=[]):  # A DataLoader draws from the global generator.
            examples = examples_in(prompts, "prompts", random.Random(seed), tokens, 0)
            starts = cycle(sampler.prompts(examples, tokens, max_new_tokens))
    return sampler.batches(starts, tokens, max_new_tokens, batch_size, seed, progress)


class TextSampler:
    """Samples text from a causal language model's plain distribution.

    With `processes`, all keep the first one's text, so that they go on to make the same calls.
    """

    def __init__(self, model: Any, tokenizer: Any, processes: Processes | None = None) -> None:
        inner = bare(tokenizer)
        self._tokenizer, self._processes = tokenizer, processes
        self._model = cast(Any, unwrapped(model) if isinstance(model, nn.Module) else model)
        if not hasattr(self._model, "generate") or self._model.config.is_encoder_decoder:
            raise TypeError(
                f"model is a {type(model).__name__}; expected a causal language model, such as "
                "AutoModelForCausalLM gives; for another, record real text with text_batches"
            )
        # A sharded model's calls are collectives, whatever each process has been asked to write.
        self._lockstep = Processes(None) if is_distributed() and is_sharded(self._model) else None
        self._device, config = input_device(self._model), self._model.config.get_text_config()
        eos = self._model.generation_config.eos_token_id
        eos = [inner.eos_token_id, *(eos if isinstance(eos, list) else [eos])]
        self._eos = [token for token in dict.fromkeys(eos) if token is not None]
        # A pad token that was added to the tokenizer alone has no embedding.
        pads = (inner.pad_token_id, *self._eos, 0)
        self._pad: int = next(pad for pad in pads if pad is not None and pad < config.vocab_size)
        self._max_positions = max(0, getattr(config, "max_position_embeddings", None) or 0)

    def prompts(self, examples: Iterable[Example], tokens: int, new_tokens: int) -> list[Tokens]:
        """Return the first prompts, up to `tokens` tokens. One that is too long keeps its end."""
        reader, limit, prompts, too_long = Reader(self._tokenizer), self._max_positions, [], []
        for example in examples:
            prompt = reader.prompt(example)
            if 0 < limit <= len(prompt):
                too_long.append(example.where)
                prompt = prompt[min(new_tokens, limit // 2) - limit :]
            prompts += [prompt] if prompt else []
            if (tokens := tokens - len(prompt)) <= 0:
                break
        if not prompts:
            raise ValueError("prompts has no text; pass None to let the model write freely")
        reader.warn_of_losses()
        if too_long:
            warn(
                CoverageWarning,
                f"{some(too_long)}: the prompt leaves none of the model's {limit} positions for an "
                "answer, so only its end is recorded; shorten it",
            )
        return prompts

    def batches(
        self,
        prompts: Iterable[Tokens] | None,
        tokens: int,
        max_new_tokens: int = NEW_TOKENS,
        batch_size: int = _BATCH_SIZE,
        seed: int = 0,
        progress: bool = True,
    ) -> list[Batch]:
        """Continue one prompt after another until there are `tokens` tokens, or no prompts."""
        sequences, count, seeded = list[Tokens](), 0, _seeded(self._device, seed)
        with (
            deepspeed.calls_without_backward(self._model),
            evaluating(self._model),
            seeded,
            token_bar("generating", tokens, progress) as bar,
        ):
            own = self._own_prompts(min(batch_size, ceil(tokens / max_new_tokens)))
            starts = own if prompts is None else iter(prompts)
            while count < tokens:
                usual_length = count / len(sequences) if sequences else max_new_tokens
                rows = list(islice(starts, min(batch_size, ceil((tokens - count) / usual_length))))
                if not (written := self._continued(rows, max_new_tokens)):
                    break
                sequences += written
                count += sum(map(len, written))
                bar.update(min(count, tokens) - bar.n)
            while self._lockstep and any(self._lockstep.each(lambda: False)):
                self._generated([[self._pad]], 1)
        return padded_batches(within_budget(sequences, tokens), self._pad)

    def _continued(self, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
        """Return each prompt with its continuation, up to and including the first eos token."""
        if self._processes:
            prompts = self._processes.from_process(0, prompts)
        limit = self._max_positions
        sequences = [prompt[1 - limit :] if limit else prompt for prompt in prompts]
        rooms = [min(new_tokens, limit - len(own)) if limit else new_tokens for own in sequences]
        # A batch ends with its longest row, so a prompt near the limit must not join the others.
        for room in dict.fromkeys(rooms):
            if self._lockstep:
                self._lockstep.each(lambda: True)
            group = [at for at, own in enumerate(rooms) if own == room]
            written = self._generated([sequences[at] for at in group], room)
            for at, sequence in zip(group, written, strict=True):
                sequences[at] = sequence
        return sequences

    def _generated(self, prompts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
        batch = padded_batch(prompts, self._pad, "left")
        # None undoes each option that the model's own generation_config sets.
        options = dict.fromkeys(self._model.generation_config.to_diff_dict()) | _PLAIN_SAMPLING
        options |= {"eos_token_id": self._eos or None, "pad_token_id": self._pad}
        rows = self._model.generate(
            **{key: tensor.to(self._device) for key, tensor in batch.items()},
            **options | {"max_new_tokens": new_tokens},
            synced_gpus=bool(self._lockstep),
            logits_processor=LogitsProcessorList([_checked_logits]),
        )[:, batch["input_ids"].shape[1] :]
        sequences = []
        for prompt, row in zip(prompts, rows.tolist(), strict=True):
            end = next((at for at, token in enumerate(row) if token in self._eos), len(row))
            sequences.append(prompt + row[: end + 1])
        return self._processes.from_process(0, sequences) if self._processes else sequences

    def _own_prompts(self, batch_size: int) -> Iterator[Tokens]:
        """Yield a document's start for ever; for a chat model, a question every other time."""
        tokenizer = self._tokenizer
        if not has_template(tokenizer):
            yield from repeat(self._document_start([]))
        # A model that is shown the opening of a user's turn writes a question there.
        asked, _ = rendered(tokenizer, [{"role": "user", "content": _PLACEHOLDER}], {}, ask=True)
        before, _, after = asked.partition(_PLACEHOLDER)
        opening, closing = (text_tokens(tokenizer, text, special=False) for text in (before, after))
        document = self._document_start(opening)
        while True:
            for question in self._continued([opening or document] * batch_size, _QUESTION_TOKENS):
                yield question[: -1 if question[-1] in self._eos else None] + closing
                yield document

    def _document_start(self, chat_opening: Tokens) -> Tokens:
        """Return the tokens after which the model writes a new document."""
        tokenizer = bare(self._tokenizer)
        markers = (tokenizer.bos_token_id, self._model.generation_config.bos_token_id, *self._eos)
        start = [marker for marker in markers if marker is not None][:1]
        # Some chat models name their turns' marker as bos, though no document begins with it.
        opens_a_turn = start == chat_opening[:1] and start != text_tokens(tokenizer, "a")[:1]
        if opens_a_turn or not start:
            start = text_tokens(tokenizer, "\n", special=False) or start
        if not start:
            raise ValueError("the tokenizer has no bos or eos token to start from; pass prompts")
        return start


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of one device, and put them back afterwards."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type):
        torch.default_generator.manual_seed(seed)  # torch.manual_seed would seed every device.
        if accelerators:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield


def _checked_logits(input_ids: Tensor, logits: Tensor) -> Tensor:
    """Return the logits, or raise here, since on a GPU the sampler would end the process."""
    if not logits.amax(dim=-1).isfinite().all():
        raise ValueError("the model's logits have a NaN or inf, so no text can be sampled")
    return logits
