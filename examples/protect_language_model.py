"""Fine-tune a causal language model on new texts without losing the first one.

    python examples/protect_language_model.py HuggingFaceTB/SmolLM2-135M-Instruct old.txt new.txt

The start of each file is used for recording or training, and its end is held out.
"""

import copy
import tempfile
from argparse import ArgumentParser, Namespace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PrinterCallback,
    Trainer,
    TrainingArguments,
)

import gpm_fast
from gpm_fast.integrations.transformers import GPMCallback


def parse() -> Namespace:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("protected", type=Path, help="the text to protect")
    add("new", type=Path, nargs="+", help="the texts to learn, one after another")
    add("--threshold", type=float, default=0.95)
    add("--learning-rate", type=float, default=5e-4)
    add("--steps", type=int, default=40, help="for each new text")
    add("--batch", type=int, default=3)
    add("--context", type=int, default=128, help="tokens in a sequence")
    add("--recorded", type=int, default=64, help="sequences of each text that is protected")
    add("--held-out", type=int, default=16, help="sequences of each text")
    return parser.parse_args()


def read(path: Path, tokenizer: Any, options: Namespace) -> tuple[Tensor, Tensor]:
    """The sequences to use, and those held out."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from error
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    if len(tokens) < (needed := (options.held_out + 1) * options.context):
        raise SystemExit(f"{path} has {len(tokens):,} tokens; at least {needed:,} are needed")
    sequences = tokens.unfold(0, options.context, options.context)
    return sequences[: -options.held_out], sequences[-options.held_out :]


@torch.no_grad()
def loss(model: Any, sequences: Tensor) -> float:
    batches = sequences.to(model.device).split(4)
    total = sum(model.eval()(batch, labels=batch).loss.item() * len(batch) for batch in batches)
    return float(total / len(sequences))


def train(model: Any, sequences: Tensor, gpm: gpm_fast.GPM | None, options: Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=options.learning_rate,
            lr_scheduler_type="constant",
            save_strategy="no",
            dataloader_pin_memory=False,
        )
        data = [{"input_ids": tokens, "labels": tokens} for tokens in sequences]
        callbacks = [GPMCallback(gpm)] if gpm else []
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=callbacks)
        trainer.remove_callback(PrinterCallback)
        trainer.train()


def main() -> None:
    options = parse()
    tokenizer, paths = (
        AutoTokenizer.from_pretrained(options.model),
        [options.protected, *options.new],
    )
    used, held_out = zip(*(read(path, tokenizer, options) for path in paths), strict=True)
    start = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    start.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    losses = {"before": [loss(start, sequences) for sequences in held_out]}

    for name in ("with GPM", "without"):
        model, gpm = copy.deepcopy(start), None
        if name == "with GPM":
            gpm = gpm_fast.GPM(model, threshold=options.threshold, normalize=True)
        for last, new in pairwise(used):
            if gpm:  # evenly over the text, as its start may not be typical
                spread = last[:: max(1, len(last) // options.recorded)][: options.recorded]
                gpm.consolidate(spread.split(8))
            train(model, new, gpm, options)
        losses[name] = [loss(model, sequences) for sequences in held_out]

    width = max(len(path.name) for path in paths) + 2
    print("\n" + "held-out loss".ljust(width) + "".join(f"{name:>10}" for name in losses))
    for index, path in enumerate(paths):
        print(path.name.ljust(width) + "".join(f"{row[index]:10.3f}" for row in losses.values()))


if __name__ == "__main__":
    main()
