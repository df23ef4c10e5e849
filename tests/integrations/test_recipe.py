"""The two-line recipe: `protect=`, half precision through checkpoints, and what is uploaded."""

import copy
import os
import re
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from huggingface_hub.utils import filter_repo_objects
from support import ROOT, models, relative, same_bits, text
from support.ranks import assert_same_on_all_ranks, on_ranks, parallel
from support.text import chat

from gpm_fast import GPM, CoverageWarning, PrivacyWarning
from gpm_fast._memory import file
from gpm_fast.integrations.transformers import GPMCallback, text_batches

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:.*so few samples")]

OLD = ["20 21 22", "23 24", "25 26 27 28", "29"]
ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(5, 17).view(4, 3)]


def trainer(model, folder, callback, tokenizer=text.tokenizer, **options):
    defaults = {"max_steps": 4, "learning_rate": 3e-3, "per_device_train_batch_size": 2}
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no"}
    arguments = hf.TrainingArguments(folder, **defaults | quiet | options)
    parts = {"train_dataset": ROWS, "processing_class": tokenizer(), "callbacks": [callback]}
    return hf.Trainer(model, arguments, data_collator=hf.default_data_collator, **parts)


def old_logits(model):
    [batch] = text_batches(text.tokenizer(), OLD)
    return models.evaluate(model, batch)[batch["attention_mask"].bool()].float()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_protect_records_once_and_the_trainers_own_adamw_is_fused(tmp_path, dtype, fused_steps):
    gpm = GPM(model := models.llama().to(dtype), threshold=1.0)
    kept, before = old_logits(model), model.lm_head.weight.clone()
    own = trainer(model, tmp_path, GPMCallback(gpm, protect=OLD))
    own.train(), own.train()
    assert (gpm.report().recordings, gpm.report().layers[0].samples) == (1, 14)
    assert type(own.optimizer.optimizer) is torch.optim.AdamW
    assert fused_steps == [15] * 8
    assert relative(old_logits(model) - kept, kept) < (1e-4 if dtype == torch.float32 else 2e-2)
    assert relative(model.lm_head.weight - before, before) > 0.1


@pytest.mark.parametrize(
    ("options", "protect", "error", "cause"),
    [
        ({"tokenizer": lambda: None}, True, ValueError, "needs a tokenizer.*processing_class"),
        ({}, [], ValueError, "no text"),
        ({}, 3, TypeError, "is a int"),
    ],
)
def test_what_cannot_be_recorded_stops_the_run_before_a_step(
    tmp_path, options, protect, error, cause
):
    before = copy.deepcopy((model := models.llama()).state_dict())
    with pytest.raises(error, match=cause):
        trainer(model, tmp_path, GPMCallback(GPM(model), protect=protect), **options).train()
    assert not models.moved(model, before)


def test_fp16_is_refused_before_the_recording_is_paid_for(tmp_path):
    gpm = GPM(model := models.llama().half())
    with pytest.raises(ValueError, match=r"fp16 weights.*adam_epsilon"):
        trainer(model, tmp_path, GPMCallback(gpm, protect=True)).train()
    assert gpm.report().recordings == 0


def test_a_bf16_run_resumes_from_its_checkpoint_bit_for_bit(tmp_path):
    fresh = copy.deepcopy(model := models.llama().bfloat16())
    options = {"save_strategy": "steps", "save_steps": 2}
    trainer(model, tmp_path, GPMCallback(GPM(model, max_rank=8), protect=OLD), **options).train()
    callback = GPMCallback(gpm := GPM(fresh), protect=OLD)
    trainer(fresh, tmp_path, callback, **options).train(str(tmp_path / "checkpoint-2"))
    assert gpm.report().recordings == 1
    assert all(map(same_bits, fresh.parameters(), model.parameters()))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("is_protected", [False, True])
def test_tokens_that_were_added_before_protect_learn_unless_its_text_has_them(
    tmp_path, tied, is_protected
):
    saved = text.tokenizer()
    saved.add_tokens(["<old>"]), saved.save_pretrained(tmp_path)
    words, model = (
        hf.AutoTokenizer.from_pretrained(tmp_path),
        models.llama(tie_word_embeddings=tied),
    )
    words.add_tokens(["<new>"])
    before = model.resize_token_embeddings(42, mean_resizing=False).weight.detach().clone()
    kept, gpm = old_logits(model), GPM(model, threshold=1.0)
    callback = GPMCallback(gpm, protect=OLD + ["<new> 7"] * is_protected)
    own = trainer(model, tmp_path, callback, lambda: words)
    own.train_dataset = [dict.fromkeys(["input_ids", "labels"], torch.tensor([5, 40, 41, 6]))] * 2
    own.train()
    moved = (model.get_input_embeddings().weight != before).any(dim=1).nonzero()[:, 0].tolist()
    assert moved == [41] * (not is_protected)
    assert relative(old_logits(model) - kept, kept) < 1e-4


def test_a_memory_that_was_not_loaded_is_named_and_not_lost(tmp_path):
    def train(model, protect):
        callback = GPMCallback(GPM(model), protect=protect, record=True)
        (own := trainer(model, tmp_path, callback, max_steps=1)).train()
        own.save_model()

    train(models.llama(), OLD)
    first = (tmp_path / file.CHECKPOINT_FILE).read_bytes()
    with pytest.warns(CoverageWarning, match="whose memory was not loaded"):
        train(hf.AutoModelForCausalLM.from_pretrained(tmp_path), OLD[:2])
    [aside] = tmp_path.glob(f"_*{file.CHECKPOINT_FILE}")
    assert aside.read_bytes() == first


@pytest.fixture
def uploads(monkeypatch):
    """The files that the Trainer hands to a stand-in for the Hub."""
    found = []

    def upload_folder(folder_path, ignore_patterns=None, **_):
        names = [str(p.relative_to(folder_path)) for p in Path(folder_path).rglob("*.*")]
        kept = filter_repo_objects(names, ignore_patterns=ignore_patterns)
        found.extend(name for name in kept if file.stored_directions(Path(folder_path, name)))
        found.extend(name for name in names if name == "model.safetensors")
        return mock.Mock()

    hub = mock.Mock(upload_folder=upload_folder)
    hub.create_repo.return_value.repo_id = "tests/model"
    monkeypatch.setattr(hf.trainer, "hf_api", lambda: hub)
    monkeypatch.setattr(hf.Trainer, "create_model_card", mock.Mock())
    return found


def test_nothing_that_is_uploaded_holds_a_memory_even_one_under_the_former_name(tmp_path, uploads):
    models.recorded(model := models.llama(), models.tokens(1, 4)).save(tmp_path / file.FORMER_FILE)
    (gpm := GPM(model)).load(tmp_path)
    options = {"push_to_hub": True, "save_strategy": "steps", "save_steps": 2}
    own = trainer(model, tmp_path, GPMCallback(gpm, record=True), **options)
    own.train(), own.push_to_hub()
    assert set(uploads) == {"model.safetensors"}
    assert file.read(tmp_path).memory.recordings == 2
    assert (tmp_path / file.CHECKPOINT_FILE).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("choice", ["name", "strategy"])
def test_a_choice_that_uploads_the_memory_is_said_before_training(tmp_path, uploads, choice):
    gpm = models.recorded(model := models.llama(), models.tokens(1, 4))
    options = {"push_to_hub": True} | ({"hub_strategy": "checkpoint"} if choice != "name" else {})
    gpm.save(tmp_path / ("mine" if choice == "name" else "_mine"))
    with pytest.warns(PrivacyWarning, match="^(mine|each checkpoint): .*uploads"):
        trainer(model, tmp_path, GPMCallback(gpm), max_steps=1, **options).train()
    assert not uploads


@pytest.mark.slow
@pytest.mark.parametrize("protect", [True, OLD], ids=["generated", "given"])
@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp", "fsdp around lora"])
@on_ranks(2)
def test_each_process_records_its_own_part_after_sharding(tmp_path, layout, protect):
    rank = str(dist.get_rank())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    gpm, seen = GPM(model := models.llama(), max_rank=8), []
    if "lora" in layout:  # FSDP2's root is then outside GPM's model.
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    if layout != "ddp":
        parallel(model, layout)
        if layout != "tp":  # The Trainer does this.
            dist.fsdp.register_fsdp_forward_method(model, "generate")
        model._tp_size = 2 if layout == "tp" else None
    if layout != "tp":  # Processes whose logits differ must still agree on the text.
        model.lm_head.register_forward_hook(lambda _, x, logits: logits.roll(int(rank), -1))
    consolidate = gpm.consolidate
    gpm.consolidate = lambda batches, **own: (seen.extend(batches), consolidate(batches, **own))
    arguments = hf.TrainingArguments(tmp_path, use_cpu=True, ddp_backend="gloo", disable_tqdm=True)
    parts = {"optimizer": torch.optim.AdamW(model.parameters()), "model": model}
    GPMCallback(gpm, protect=protect, tokens=300).on_train_begin(
        arguments, hf.TrainerState(), None, processing_class=text.tokenizer(), **parts
    )
    dist.all_gather_object(texts := [None, None], text.sequences(seen))
    assert (texts[0] == texts[1]) == (layout == "tp")
    assert gpm.report().layers[0].samples == (300 if protect is True else 14)
    assert_same_on_all_ranks(gpm.bases.values())


@pytest.mark.slow
def test_the_readmes_first_program(tmp_path, monkeypatch, capsys, fused_steps):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    models.llama().bfloat16().save_pretrained(tmp_path / "tiny")
    text.tokenizer().save_pretrained(tmp_path / "tiny")
    chats = [{"messages": chat(f"{n} 8", "9 10")} for n in range(11, 31)]
    datasets.Dataset.from_list(chats).to_json(tmp_path / "chats.jsonl")
    monkeypatch.chdir(tmp_path)
    code = code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "tiny").replace("=128", "=16")
    exec(code, program := {})
    assert program["model"].dtype == torch.bfloat16
    assert set(fused_steps) == {15}
    assert "The whole step is fused for all 15" in capsys.readouterr().out
    assert file.read(program["args"].output_dir).memory.recordings == 2
