"""The text that `GPMCallback(protect=...)` records before the first step."""

from typing import Any

from gpm_fast._distributed.group import Processes
from gpm_fast.integrations._examples import Tokens, bare, unpacked
from gpm_fast.integrations._generation import GENERATED_TOKENS, Writer, written_batches
from gpm_fast.integrations._text import Batch, padded_batches, text_batches


def protected_batches(
    protect: Any, model: Any, tokenizer: Any, tokens: int | None, args: Any, processes: Processes
) -> tuple[list[Batch], int | None]:
    """Return this process's share of the text, and the first new token. `args` are the Trainer's.

    All processes make the same text and then deal it out, since a sharded model writes together.
    """
    if tokenizer is None:
        raise ValueError("protect= needs a tokenizer; give it to the Trainer as processing_class")
    progress = not args.disable_tqdm
    if protect is True:
        writer = Writer(model, bare(tokenizer), processes)
        count = min(tokens or GENERATED_TOKENS, GENERATED_TOKENS)
        batches = written_batches(writer, tokenizer, tokens=count, progress=progress)
    else:
        batches = text_batches(tokenizer, protect, tokens=tokens, progress=progress)
    # The neighbours that form a tensor-parallel group must see the same text.
    owners = (model, getattr(args, "parallelism_config", None))
    group = max(getattr(owner, "tp_size", None) or 1 for owner in owners)
    sequences = [sequence for batch in batches for sequence in unpacked(batch)]
    own = sequences[processes.index // group :: max(1, processes.size // group)]
    known = [] if protect is True else sequences
    return padded_batches(own, None), _first_new_token(bare(tokenizer), known)


def _first_new_token(tokenizer: Any, known: list[Tokens]) -> int | None:
    """Return the first id that was added since the tokenizer was loaded, past all that is known."""
    if (loaded := tokenizer.init_kwargs.get("added_tokens_decoder")) is None:
        return None
    last = max(tokenizer.vocab_size - 1, *map(int, loaded), *map(max, known), -1)
    return min((token for token in tokenizer.added_tokens_decoder if token > last), default=None)
