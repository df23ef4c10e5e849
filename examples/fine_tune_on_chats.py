"""Fine-tune an instruct model on chats, in full and with QLoRA, with and without GPM.

    python examples/fine_tune_on_chats.py HuggingFaceTB/SmolLM2-135M-Instruct chats.jsonl

Each line of the file is {"messages": [...]}, and the last message is the answer to learn. GPM
records only text that the model generates. Every method gets its own best learning rate. The mode
"full" trains the model as it loads, which is mostly in bf16, and "fp32" is there to compare.

Under torchrun, `--deepspeed examples/configs/zero3.json` trains with ZeRO.
"""

import os
import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PrinterCallback
from trl import SFTConfig, SFTTrainer

import gpm_fast
from gpm_fast.integrations.transformers import GPMCallback, generated_batches, text_batches

Batches = list[dict[str, torch.Tensor]]

RATES = [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]
FIRST_RATES = {"full": 3e-4, "fp32": 3e-4, "QLoRA": 3e-3}
IGNORED = -100
ACCELERATOR = torch.accelerator.current_accelerator(check_available=True)


def parse() -> Namespace:
    parser = ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("model", help="a name on the Hugging Face Hub, or a folder")
    add("chats", type=Path, help="a JSONL file of the chats to learn")
    add("--check", type=Path, nargs="+", default=[], help="other text to measure the loss on")
    add("--modes", nargs="+", choices=FIRST_RATES, default=list(FIRST_RATES), help="default: all")
    add("--rates", type=float, nargs="+", default=RATES, help="the learning rates to search")
    add("--steps", type=int, default=12)
    add("--batch", type=int, default=4, help="chats in a step")
    add("--held-out", type=int, default=32, help="chats that are not trained on")
    add("--recorded", type=int, default=4096, help="tokens to generate and record")
    add("--checked", type=int, default=1024, help="tokens of each old text to measure on")
    add("--max-rank", type=int, default=128)
    add = parser.add_mutually_exclusive_group().add_argument  # ZeRO's flat shards cut the rows.
    add("--rows", action="store_true", help="train the protected runs with gpm_fast.RowAdamW")
    add("--deepspeed", metavar="CONFIG", help="a DeepSpeed configuration, under torchrun")
    return parser.parse_args()


def load(name: str, mode: str, *, for_deepspeed: bool = False) -> Any:
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    options: dict[str, Any] = {"quantization_config": four_bits} if mode == "QLoRA" else {}
    options |= {} if for_deepspeed else {"device_map": {"": ACCELERATOR or "cpu"}}
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32 if mode == "fp32" else "auto", **options
    )
    for module in model.modules():
        # In eval mode on some CPUs, bitsandbytes would repack a weight so that it cannot train.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def deepspeed_on_cpus() -> dict[str, Any]:
    """Return the Trainer's settings for DeepSpeed without a GPU, which it does not expect."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be built first.
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    AcceleratorState._reset_state(reset_partial_state=True)  # Each Trainer needs its own.
    PartialState(backend="gloo")
    return {"use_cpu": False, "accelerator_config": {"use_configured_state": True}}


def train(
    mode: str, protect: Batches | None, rate: float, tokenizer: Any, chats: Any, options: Namespace
) -> tuple[Any, list[str]]:
    """Return the trained model, and what GPM says of its step."""
    devices: dict[str, Any] = {"use_cpu": not ACCELERATOR}
    if options.deepspeed and not ACCELERATOR:
        devices = deepspeed_on_cpus()
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    with tempfile.TemporaryDirectory() as folder:
        arguments = SFTConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=rate,
            bf16=mode != "fp32" and options.is_bf16,
            activation_checkpointing=False,
            pad_to_multiple_of=None,
            save_strategy="no",
            disable_tqdm=True,
            deepspeed=options.deepspeed,
            **devices,
        )
        # After a configuration of stage 3, the model loads in pieces.
        model = load(options.model, mode, for_deepspeed=bool(options.deepspeed))
        gpm = gpm_fast.GPM(model, max_rank=options.max_rank)
        protection: dict[str, Any] = {}
        if protect:
            protection["callbacks"] = [GPMCallback(gpm, protect=protect)]
        if protect and options.rows:
            protection["optimizer_cls_and_kwargs"] = gpm_fast.RowAdamW, {"gpm": gpm, "lr": rate}
        trainer = SFTTrainer(
            model,
            arguments,
            train_dataset=chats,
            processing_class=tokenizer,
            peft_config=lora if mode == "QLoRA" else None,
            **protection,
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    return trainer.model, gpm.describe().splitlines()[:1] if protect else []


def answers(tokenizer: Any, chats: Any) -> Batches:
    """Return batches of the chats, with labels on their answers alone."""
    batches = []
    for rows in chats.batch(8):
        whole = [p + c for p, c in zip(rows["prompt"], rows["completion"], strict=True)]
        ids = tokenizer.apply_chat_template(whole, return_dict=False)
        asked = tokenizer.apply_chat_template(
            rows["prompt"], add_generation_prompt=True, return_dict=False
        )
        labels = [[IGNORED] * len(a) + row[len(a) :] for a, row in zip(asked, ids, strict=True)]
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        batches.append(
            {
                "input_ids": pad([torch.tensor(row) for row in ids]),
                "labels": pad([torch.tensor(row) for row in labels], padding_value=IGNORED),
            }
        )
    return batches


def labelled(batches: Batches) -> Batches:
    return [
        b | {"labels": b["input_ids"].masked_fill(b["attention_mask"] == 0, IGNORED)}
        for b in batches
    ]


@torch.no_grad()
def loss(model: Any, batches: Batches) -> float:
    total, count = 0.0, 0
    for batch in batches:
        tokens = int((batch["labels"][:, 1:] != IGNORED).sum())
        output = model.eval()(**{key: value.to(model.device) for key, value in batch.items()})
        total, count = total + output.loss.nan_to_num(torch.inf).item() * tokens, count + tokens
    return total / count


def best_rate(
    run: Callable[[float], list[float]], rates: list[float], guess: float
) -> tuple[float, list[float]]:
    """Try rates until the one with the lowest loss on the new chats has both its neighbours."""
    first = min(rates, key=lambda rate: abs(rate - guess))
    losses = {first: run(first)}
    while True:
        best = min(losses, key=lambda rate: losses[rate][0])
        at = rates.index(best)
        untried = [rate for rate in rates[max(0, at - 1) : at + 2] if rate not in losses]
        if not untried:
            return best, losses[best]
        losses[untried[-1]] = run(untried[-1])


def row(name: str, rate: object, cells: list[Any]) -> str:
    texts = (f"{cell:.3f}" if isinstance(cell, float) else cell for cell in cells)
    return f"{name:<14}{rate!s:>8}" + "".join(f"  {text:>16}" for text in texts)


def compare(
    mode: str, tokenizer: Any, chats: Any, own: Batches, tests: list[Batches], options: Namespace
) -> list[str]:
    """Return the rows of one mode: plain, and with GPM."""

    def run(name: str, rate: float) -> list[float]:
        protect = own if name == "GPM" else None
        model, verdict = train(mode, protect, rate, tokenizer, chats, options)
        losses = [loss(model, batches) for batches in tests]
        show(row(f"{mode}, {name}", rate, losses), *verdict, sep="  ")
        return losses

    rates, first = sorted(options.rates), FIRST_RATES[mode]
    return [
        row(f"{mode}, {name}", *best_rate(partial(run, name), rates, first))
        for name in ("plain", "GPM")
    ]


def show(*cells: str, sep: str = " ") -> None:
    if os.environ.get("RANK", "0") == "0":
        print(*cells, sep=sep, flush=True)


def main() -> None:
    options = parse()
    if ACCELERATOR:
        torch.accelerator.set_device_index(int(os.environ.get("LOCAL_RANK", "0")))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chats = Dataset.from_json(str(options.chats))
    if "messages" not in chats.column_names or len(chats) <= options.held_out:
        raise SystemExit(f'{options.chats} needs over {options.held_out} lines with "messages"')
    chats = chats.map(
        lambda chat: {"prompt": chat["messages"][:-1], "completion": chat["messages"][-1:]},
        remove_columns=chats.column_names,
    ).train_test_split(options.held_out, seed=0)

    tests = {"new answers": answers(tokenizer, chats["test"])}
    for path in options.check:
        batches = text_batches(tokenizer, path, tokens=options.checked, max_length=128)
        tests[path.name] = labelled(batches)
    writer = load(options.model, "full")
    write = partial(generated_batches, writer, tokenizer, max_new_tokens=64)
    own = write(tokens=options.recorded, batch_size=64)
    tests["own text"] = labelled(write(tokens=options.checked, seed=1))
    options.is_bf16 = writer.dtype == torch.bfloat16
    del write, writer

    show(header := row("held-out loss", "rate", list(tests)))
    texts, before, best = list(tests.values()), {}, []
    for mode in options.modes:  # These come first, while a model still loads whole.
        before[mode] = list(map(partial(loss, load(options.model, mode)), texts))
    for mode in options.modes:
        best.append(row(f"{mode}, before", "-", before[mode]))
        best += compare(mode, tokenizer, chats["train"], own, texts, options)
    show("\nEach at the rate with the lowest loss on the new answers:", header, *best, sep="\n")


if __name__ == "__main__":
    main()
