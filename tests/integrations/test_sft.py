"""TRL's `SFTTrainer`, and recording the training data when training ends."""

import os

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from support import models, relative, text
from support.ranks import assert_same_on_all_ranks, on_ranks
from support.text import chat

from gpm_fast import GPM, CoverageWarning
from gpm_fast.integrations.transformers import GPMCallback, generated_batches, text_batches

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]

CHATS = [chat("7 8", "9"), chat("10", "11")]  # They have 8 and 7 tokens.
QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "learning_rate": 1e-2}
first_task = pytest.mark.filterwarnings("ignore:GPMCallback has an empty memory")


def fine_tune(model, folder, callback, rows=None, adapter=None, **options):
    options = {"max_steps": 8, "bf16": False, "pad_to_multiple_of": 16} | QUIET | options
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig(folder, **options),
        train_dataset=datasets.Dataset.from_list(rows or [{"messages": c} for c in CHATS]),
        processing_class=text.tokenizer(),
        callbacks=[callback],
        peft_config=adapter,
    )
    trainer.train()
    return trainer


def logits(model, batches):
    return torch.cat([models.evaluate(model, b)[b["attention_mask"].bool()] for b in batches])


def loss(model, chats):
    ids = map(torch.tensor, text.sequences(text_batches(text.tokenizer(), chats)))
    return sum(model.eval()(row[None], labels=row[None]).loss.item() for row in ids) / len(chats)


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_generated_text_then_two_tasks_with_the_memory_beside_the_model(tmp_path, lora):
    model, words = models.llama(), text.tokenizer()
    gpm = GPM(model, threshold=1.0)
    gpm.consolidate(own := generated_batches(model, words, ["20"], tokens=12, max_new_tokens=7))
    kept, before = logits(model, own), loss(model, CHATS)
    adapter = peft.LoraConfig(target_modules="all-linear", lora_alpha=32) if lora else None
    trainer = fine_tune(model, tmp_path, GPMCallback(gpm, record=True), adapter=adapter)
    assert relative(logits(model, own) - kept, kept) < 1e-4
    assert loss(model, CHATS) < before - 0.05
    assert {layer.samples for layer in gpm.report().layers} == {15}

    (trainer.model.merge_and_unload() if lora else model).save_pretrained(tmp_path)
    model, later = hf.AutoModelForCausalLM.from_pretrained(tmp_path), [chat("30 31", "32 33")]
    gpm, old = GPM(model), [*own, *text_batches(words, CHATS)]
    gpm.load(tmp_path)
    kept, before = logits(model, old), loss(model, later)
    fine_tune(model, tmp_path / "next", GPMCallback(gpm), [{"messages": c} for c in later])
    assert relative(logits(model, old) - kept, kept) < 1e-4
    assert loss(model, later) < before - 0.05
    assert gpm.report().recordings == 2
    assert not (tmp_path / "next/_gpm_memory.safetensors").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"packing": True, "max_length": 32},
        {"padding_free": True, "max_length": None},
        {"rows": [{"prompt": c[:1], "completion": c[1:]} for c in CHATS]},
    ],
    ids=["packed", "padding-free", "completions"],
)
@first_task
def test_each_form_of_batch_records_the_chats_and_no_padding(tmp_path, options):
    gpm = GPM(model := models.llama(), threshold=1.0)
    fine_tune(model, tmp_path, GPMCallback(gpm, record=True), max_steps=1, **options)
    assert {layer.samples for layer in gpm.report().layers} == {15}
    assert min(gpm.coverage(text_batches(text.tokenizer(), CHATS)).values()) > 1 - 1e-5


@pytest.mark.slow
def test_the_budget_and_the_global_generator(tmp_path):
    rows, states = [{"text": f"{n} 7 8"} for n in range(5, 40)], []  # Each has 5 tokens.
    for record in (False, True):
        gpm = models.recorded(model := models.llama(), models.tokens(1, 3))
        callback = GPMCallback(gpm, record=record, tokens=18)
        fine_tune(model, tmp_path, callback, rows, max_steps=1, per_device_train_batch_size=2)
        states.append(torch.get_rng_state())
    assert torch.equal(*states)
    assert {layer.samples for layer in gpm.report().layers} == {20}
    with pytest.raises(ValueError, match="tokens is -1"):
        GPMCallback(gpm, record=True, tokens=-1)


def test_an_empty_memory_warns_even_if_the_run_records(tmp_path):
    model = models.llama()
    with pytest.warns(CoverageWarning, match="protects nothing.*generated_batches"):
        fine_tune(model, tmp_path, GPMCallback(GPM(model, 0.5), record=True), max_steps=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "row", "layer", "samples"),
    [
        (models.vit, {"pixel_values": torch.rand(3, 8, 8), "labels": 1}, "classifier", 6),
        (
            models.t5,
            {"input_ids": torch.tensor([5, 6]), "labels": torch.tensor([7, 8, 9])},
            "decoder.block.0.layer.0.SelfAttention.q",
            4 * 3,
        ),
    ],
)
@first_task
def test_images_count_as_one_token_and_a_decoder_gets_its_labels(
    tmp_path, make, row, layer, samples
):
    gpm = GPM(model := make(), threshold=0.5)
    arguments = hf.TrainingArguments(tmp_path, max_steps=1, per_device_train_batch_size=2, **QUIET)
    callbacks = [GPMCallback(gpm, record=True, tokens=5)]
    hf.Trainer(model, arguments, train_dataset=[row] * 20, callbacks=callbacks).train()
    assert gpm.report().to_dict()["layers"][layer]["samples"] == samples


@pytest.mark.slow
@first_task
@on_ranks(2)
def test_processes_share_the_budget_and_keep_one_memory(tmp_path):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    gpm = GPM(model := models.llama(), threshold=0.9)
    options = {"ddp_backend": "gloo", "per_device_train_batch_size": 1} | QUIET
    rows = [{"input_ids": ids, "labels": ids} for ids in models.tokens(20, 5)]
    callbacks = [GPMCallback(gpm, record=True, tokens=25)]
    arguments = hf.TrainingArguments(tmp_path, max_steps=1, **options)
    hf.Trainer(model, arguments, train_dataset=rows, callbacks=callbacks).train()
    assert {layer.samples for layer in gpm.report().layers} == {30}
    assert_same_on_all_ranks(gpm.bases.values())
    dist.barrier()
    (saved := GPM(model)).load(tmp_path)
    torch.testing.assert_close(dict(saved.bases), dict(gpm.bases))


@pytest.mark.slow
def test_qlora_on_the_quantised_models_own_text(tmp_path):
    whole = models.llama(hidden_size=64, intermediate_size=128)
    whole.save_pretrained(tmp_path)
    four_bits = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=four_bits, device_map="cpu"
    )
    gpm = GPM(model, threshold=1.0)
    assert sum(gpm.report().parameters["all"].values()) == whole.num_parameters()
    own = generated_batches(model, text.tokenizer(), ["20"], tokens=12, max_new_tokens=7)
    gpm.consolidate(own)
    old, new = own[0]["input_ids"][:1], text_batches(text.tokenizer(), CHATS[:1])[0]["input_ids"]
    model.train()  # In eval mode bitsandbytes may repack the weights.
    kept, before = model(old).logits, model(new, labels=new).loss
    adapter = peft.LoraConfig(target_modules="all-linear", lora_alpha=32)
    fine_tune(model, tmp_path, GPMCallback(gpm, record=True), adapter=adapter)
    assert relative(model.train()(old).logits - kept, kept) < 1e-4
    assert model(new, labels=new).loss < before - 0.05
    assert {layer.samples for layer in gpm.report().layers} == {15}
