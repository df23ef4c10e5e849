"""`GPMCallback` records each example once, whatever the Trainer's loader would do."""

import copy

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from support import models, text
from support.privacy import NO_NOISE, PRIVATE, assert_same_sums, sums, sums_of
from support.ranks import as_under_torchrun, on_ranks

from gpm_fast import GPM, PrivacyWarning
from gpm_fast._memory import file
from gpm_fast.integrations.transformers import GPMCallback, text_batches

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.CoverageWarning")]
EXACT = {"epsilon": NO_NOISE["epsilon"], "delta": 1e-6}
TEXTS = [" ".join(map(str, range(5 + n, 7 + 2 * n))) for n in range(7)]
ROWS = [{"input_ids": text.tokenizer()(own)["input_ids"]} for own in TEXTS]
ALONE = [torch.tensor([row["input_ids"]]) for row in ROWS]
PACKED = {"input_ids": [5, 6, 7] * 4, "seq_lengths": [3] * 4}


def trainer(model, folder, callback, rows=ROWS, **options):
    quiet = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "bf16": False}
    still = {"max_steps": 1, "learning_rate": 0.0, "per_device_train_batch_size": 3}
    data = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
    parts = {"train_dataset": data, "processing_class": text.tokenizer(), "callbacks": [callback]}
    return trl.SFTTrainer(model, trl.SFTConfig(folder, **quiet | still | options), **parts)


@pytest.mark.parametrize(
    "options", [{}, {"dataloader_drop_last": True}, {"padding_free": True, "max_length": None}]
)
def test_all_training_data_is_recorded_with_a_row_for_each_example(tmp_path, options):
    callback = GPMCallback(GPM(model := models.llama()), record=True, tokens=5, **EXACT)
    assert_same_sums(
        sums_of(trainer(model, tmp_path, callback, **options).train), sums(model, ALONE)
    )
    assert file.read(tmp_path).memory.privacy == {1: (1e12, 1e-6)}


def test_a_packed_row_is_one_example_whose_sequences_stay_apart(tmp_path):
    gpm = GPM(model := models.llama(), threshold=0.9999)
    own = trainer(
        model, tmp_path, GPMCallback(gpm, record=True, **EXACT), packing=True, max_length=24
    )
    assert sums_of(own.train).examples == pytest.approx(len(own.train_dataset), abs=0.01)
    assert len(own.train_dataset) < len(ROWS)
    assert min(gpm.coverage(ALONE, progress=False).values()) > 0.999


def test_protect_is_private_too_and_a_long_text_is_one_row(tmp_path):
    model, words = models.llama(), text.tokenizer(model_max_length=5)
    own = trainer(model, tmp_path, GPMCallback(GPM(model), protect=TEXTS, tokens=5, **EXACT))
    own.callback_handler.processing_class = words
    assert_same_sums(sums_of(own.train), sums(model, [row[:, :5] for row in ALONE]))


def test_a_packed_row_to_protect_is_one_example_and_a_batch_is_several(tmp_path):
    data, model = [PACKED, {"input_ids": [[5, 6], [7, 8]]}], models.llama()
    own = trainer(model, tmp_path, GPMCallback(GPM(model), protect=data, **EXACT))
    assert sums_of(own.train).examples == pytest.approx(3, abs=0.01)


def test_sampled_text_can_be_saved_and_loaded_without_the_package(tmp_path):
    torch.save(batches := text_batches(text.tokenizer(), TEXTS, tokens=9), tmp_path / "batches")
    torch.testing.assert_close(torch.load(tmp_path / "batches", weights_only=True), batches)


@pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")
def test_the_models_own_text_needs_no_noise(tmp_path):
    gpm = GPM(model := models.llama(), max_rank=8)
    trainer(
        model, tmp_path, GPMCallback(gpm, protect=True, record=True, tokens=20, **EXACT)
    ).train()
    assert (gpm.report().recordings, list(gpm.report().privacy)) == (2, [2])


@pytest.mark.slow
@on_ranks(2)
def test_processes_that_the_examples_do_not_divide_among(tmp_path):
    as_under_torchrun()
    gpm = GPM(model := models.llama())
    own = trainer(model, tmp_path, GPMCallback(gpm, record=True, **EXACT), ddp_backend="gloo")
    assert own.accelerator.num_processes == dist.get_world_size()
    assert sums_of(own.train).examples == pytest.approx(len(ROWS), abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"record": True, "epsilon": 0, "delta": 1e-6}, "epsilon is 0"),
        ({"record": True, "delta": 1e-6}, "epsilon is missing"),
        (EXACT, "applies only to data that the callback records"),
        (EXACT | {"protect": True}, "applies only to data that the callback records"),
    ],
)
def test_a_callback_that_would_not_be_private_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        GPMCallback(GPM(models.llama()), **options)


@pytest.mark.parametrize("case", ["too wide", "a stream", "a stream to protect"])
def test_a_refusal_comes_before_the_first_step(tmp_path, case):
    before = copy.deepcopy((model := models.llama()).state_dict())
    gpm = GPM(model, **{"memory_budget": 1000} if case == "too wide" else {})
    rows = datasets.Dataset.from_list(ROWS).to_iterable_dataset() if case == "a stream" else ROWS
    protect = iter(TEXTS) if case == "a stream to protect" else None
    callback = GPMCallback(gpm, protect=protect, record=True, **EXACT)
    with pytest.raises(
        (ValueError, TypeError), match="d = 64" if case == "too wide" else "no stream"
    ):
        trainer(model, tmp_path, callback, rows, learning_rate=1e-2).train()
    assert not models.moved(model, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 9}, "displaces others; pass tokens=None"),
        ({"max_length": 4}, "into pieces"),
        ({"data": [PACKED]}, "split packed rows"),
    ],
)
def test_text_whose_rows_are_not_its_examples_is_refused(options, message):
    model, words = models.llama(), text.tokenizer()
    with pytest.raises(ValueError, match=message):
        GPM(model).consolidate(text_batches(words, **{"data": TEXTS} | options)[::2], **NO_NOISE)
    assert_same_sums(sums(model, text_batches(words, TEXTS)), sums(model, ALONE))


@pytest.mark.filterwarnings("ignore:.*so few samples")
@pytest.mark.parametrize("revealing", [{"progress": False}, NO_NOISE])
def test_only_a_memory_with_a_revealing_recording_warns_of_an_upload(tmp_path, revealing):
    gpm = GPM(models.llama(), max_rank=8)
    push = GPMCallback(gpm).on_push_begin, hf.TrainingArguments(tmp_path, use_cpu=True)
    gpm.consolidate(ALONE, **PRIVATE)
    gpm.save(tmp_path / "memory")
    push[0](push[1], None, None)
    gpm.consolidate(ALONE, **revealing)
    gpm.save(tmp_path / "memory")
    with pytest.warns(PrivacyWarning, match="memory: the Trainer uploads this"):
        push[0](push[1], None, None)
