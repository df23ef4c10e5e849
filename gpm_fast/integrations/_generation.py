"""`generated_batches`: a language model's own text, to record when its training data is gone."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle, islice, repeat
from math import ceil
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import LogitsProcessorList

from gpm_fast._distributed.group import Processes
from gpm_fast._model.modes import evaluating, input_device
from gpm_fast._model.names import unwrapped
from gpm_fast.integrations._examples import (
    Tokens,
    as_row,
    bare,
    chat_text,
    chat_tokens,
    examples_in,
    has_template,
    is_chat,
    sequences_of,
    text_tokens,
)
from gpm_fast.integrations._text import (
    Batch,
    check_counts,
    padded_batch,
    padded_batches,
    token_bar,
    within_budget,
)

GENERATED_TOKENS = 16384
_NEW_TOKENS, _BATCH_SIZE = 128, 32
_QUESTION_TOKENS = 48
_PLACEHOLDER = "GPMFASTQUESTION"
_PLAIN_SAMPLING = {
    "do_sample": True,
    "top_k": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
}


def generated_batches(
    model: nn.Module,
    tokenizer: Any,
    prompts: Any = None,
    *,
    tokens: int = GENERATED_TOKENS,
    max_new_tokens: int = _NEW_TOKENS,
    batch_size: int = _BATCH_SIZE,
    seed: int = 0,
    progress: bool = True,
) -> list[Batch]:
    """Return `tokens` tokens that the model samples, prompts included, as batches to record.

    Without `prompts` the model writes freely; one with a chat template also asks itself questions
    and answers them. With such a template, a prompt that is a string is a user's message.
    """
    check_counts(tokens=tokens, max_new_tokens=max_new_tokens, batch_size=batch_size)
    writer = Writer(model, bare(tokenizer))
    return written_batches(
        writer, tokenizer, prompts, tokens, max_new_tokens, batch_size, seed, progress
    )


def written_batches(
    writer: "Writer",
    tokenizer: Any,
    prompts: Any = None,
    tokens: int = GENERATED_TOKENS,
    max_new_tokens: int = _NEW_TOKENS,
    batch_size: int = _BATCH_SIZE,
    seed: int = 0,
    progress: bool = True,
) -> list[Batch]:
    sequences, count = list[Tokens](), 0
    seeded = _seeded(input_device(writer.model), seed)
    with evaluating(writer.model), seeded, token_bar("generating", tokens, progress) as bar:
        if prompts is None:
            starts = _own_starts(writer, tokenizer, min(batch_size, ceil(tokens / max_new_tokens)))
        else:
            examples = examples_in(prompts, "prompts", random.Random(seed))
            starts = cycle(filter(None, (_prompt(tokenizer, example) for example in examples)))
        while count < tokens:
            usual_length = count / len(sequences) if sequences else max_new_tokens
            rows = list(islice(starts, min(batch_size, ceil((tokens - count) / usual_length))))
            if not rows:
                raise ValueError("prompts has no text; pass None to let the model write freely")
            sequences += (written := writer.continued(rows, max_new_tokens))
            count += sum(map(len, written))
            bar.update(min(count, tokens) - bar.n)
    return padded_batches(within_budget(sequences, tokens), writer.pad)


class Writer:
    """Samples from the model's unaltered distribution.

    With `processes`, all keep the first one's text, so that they make the same calls.
    """

    def __init__(
        self, model: nn.Module, tokenizer: Any, processes: Processes | None = None
    ) -> None:
        self._processes = processes
        self.model = cast(Any, unwrapped(model) if isinstance(model, nn.Module) else model)
        if not hasattr(self.model, "generate") or self.model.config.is_encoder_decoder:
            raise TypeError(
                f"model is a {type(model).__name__}; expected a causal language model, such as "
                "AutoModelForCausalLM gives; for another, record real text with text_batches"
            )
        config = self.model.config.get_text_config()
        ends = self.model.generation_config.eos_token_id
        ends = [tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])]
        self.ends = [end for end in dict.fromkeys(ends) if end is not None]
        # A pad token that was added to the tokenizer alone has no embedding.
        pads = (tokenizer.pad_token_id, *self.ends, 0)
        self.pad: int = next(pad for pad in pads if pad is not None and pad < config.vocab_size)
        self._positions = max(0, getattr(config, "max_position_embeddings", None) or 0)

    def continued(self, starts: Sequence[Tokens], new_tokens: int) -> list[Tokens]:
        """Return each start with its continuation, up to and with the token that ends it."""
        if self._positions:
            starts = [start[: self._positions - 1] for start in starts]
            new_tokens = min(new_tokens, self._positions - max(map(len, starts)))
        batch = padded_batch(starts, self.pad, "left")
        # None undoes each option that the model's own generation_config sets.
        options = dict.fromkeys(self.model.generation_config.to_diff_dict()) | _PLAIN_SAMPLING
        options.update(
            max_new_tokens=new_tokens, eos_token_id=self.ends or None, pad_token_id=self.pad
        )
        rows = self.model.generate(
            **{key: tensor.to(input_device(self.model)) for key, tensor in batch.items()},
            logits_processor=LogitsProcessorList([_checked_logits]),
            **options,
        )[:, batch["input_ids"].shape[1] :]
        sequences = []
        for start, row in zip(starts, rows.tolist(), strict=True):
            end = next((at for at, token in enumerate(row) if token in self.ends), len(row))
            sequences.append(start + row[: end + 1])
        return self._processes.from_process(0, sequences) if self._processes else sequences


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


def _prompt(tokenizer: Any, example: Any) -> Tokens:
    row = as_row(example)
    prompt = example if isinstance(example, str) else row.get("prompt", row.get("messages"))
    if isinstance(prompt, str):
        if not (has_template(tokenizer) and prompt.strip()):
            return text_tokens(tokenizer, prompt)
        prompt = [{"role": "user", "content": prompt}]
    if is_chat(prompt):
        return chat_tokens(tokenizer, prompt, row, ask=True)
    sequences = sequences_of(tokenizer, example)
    if len(sequences) > 1:
        raise ValueError("a prompt holds several sequences; pass them one by one")
    return sequences[0] if sequences else []


def _own_starts(writer: Writer, tokenizer: Any, batch_size: int) -> Iterator[Tokens]:
    """Yield the start of a document; with a chat template, every other is a question instead."""
    if not has_template(tokenizer):
        yield from repeat(_document_start(writer, bare(tokenizer), []))
    # A model that is shown the opening of a user's turn writes a question there.
    asked = chat_text(tokenizer, [{"role": "user", "content": _PLACEHOLDER}], {}, ask=True)
    before, _, after = asked.partition(_PLACEHOLDER)
    opening, closing = (text_tokens(tokenizer, text, special=False) for text in (before, after))
    document = _document_start(writer, bare(tokenizer), opening)
    while True:
        for question in writer.continued([opening or document] * batch_size, _QUESTION_TOKENS):
            yield question[: -1 if question[-1] in writer.ends else None] + closing
            yield document


def _document_start(writer: Writer, tokenizer: Any, chat_opening: Tokens) -> Tokens:
    markers = (tokenizer.bos_token_id, writer.model.generation_config.bos_token_id, *writer.ends)
    start = [marker for marker in markers if marker is not None][:1]
    # Some chat models name their turns' marker as bos, though no document begins with it.
    opens_a_turn = start == chat_opening[:1] and start != text_tokens(tokenizer, "a")[:1]
    if opens_a_turn or not start:
        start = text_tokens(tokenizer, "\n", special=False) or start
    if not start:
        raise ValueError("the tokenizer has no bos or eos token to start from; pass prompts")
    return start
