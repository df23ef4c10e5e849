"""`GPMCallback` records each example once, whatever the Trainer's loader would do."""

import copy
import os
from types import SimpleNamespace

import datasets
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from support import models, text
from support.privacy import NO_NOISE, PRIVATE, assert_same_sums, sums, sums_of
from support.ranks import as_under_torchrun, on_ranks
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from gpm_fast import GPM, PrivacyWarning
from gpm_fast._bases import privacy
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


def test_a_text_file_to_protect_is_one_example_however_long(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("7 8 9 10\n" * 5000)
    model, paths = models.llama(), sorted(tmp_path.iterdir())
    own = trainer(model, tmp_path, GPMCallback(GPM(model), protect=paths, **EXACT))
    own.callback_handler.processing_class = text.tokenizer(model_max_length=5)
    assert_same_sums(sums_of(own.train), sums(model, [torch.tensor([[1, 7, 8, 9, 10]] * 2)]))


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


class Pooled(nn.Module):
    """Takes sequences of vectors, and has no mask. With `counts`, its calls change a buffer."""

    def __init__(self, counts=False):
        super().__init__()
        self.layer, self.counts = nn.Linear(4, 2), counts
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, extra=None):
        self.calls += self.counts
        return {"loss": self.layer(x).square().mean()}


def padded_to_the_longest(rows):
    keys = set.intersection(*map(set, rows))
    return {key: pad_sequence([row[key] for row in rows], batch_first=True) for key in keys}


def pooled_trainer(model, folder, callbacks, rows):
    options = {"max_steps": 1, "per_device_train_batch_size": 2, "save_strategy": "no"}
    arguments = hf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **options)
    return hf.Trainer(model, arguments, padded_to_the_longest, rows, callbacks=callbacks)


@pytest.mark.parametrize(
    ("last", "counts", "message"),
    [
        ({"x": torch.ones(5, 4)}, False, "changes its shape between batches"),
        ({"x": torch.ones(3, 4), "extra": torch.ones(1)}, False, "only some batches have"),
        ({"x": torch.ones(3, 4)}, True, "calls: the model's calls change this tensor"),
    ],
)
def test_what_only_the_last_batch_shows_is_refused_before_the_first_step(
    tmp_path, last, counts, message
):
    before = copy.deepcopy((model := Pooled(counts)).state_dict())
    rows = [{"x": x} for x in torch.randn(6, 3, 4)] + [last] * 2
    own = pooled_trainer(
        model, tmp_path, [GPMCallback(gpm := GPM(model), record=True, **EXACT)], rows
    )
    with pytest.raises(ValueError, match=message):
        own.train()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert gpm.report().recordings == 0


def test_the_trial_of_a_private_recording_draws_no_noise_and_leaves_no_trace(tmp_path, monkeypatch):
    draws, seen, rows = [], [], [{"x": x} for x in torch.randn(8, 3, 4)]
    entropy = SimpleNamespace(urandom=lambda count: draws.append(count) or os.urandom(count))
    monkeypatch.setattr(privacy, "os", entropy)

    class Spy(hf.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            state = (torch.get_rng_state(), model.layer.weight.clone())
            seen.append((len(draws), gpm.report().recordings, *state))

    for options in ({}, {"record": True, **EXACT}):
        torch.manual_seed(0)
        gpm = GPM(model := Pooled(), max_rank=2)
        pooled_trainer(model, tmp_path, [GPMCallback(gpm, **options), Spy()], rows).train()
    torch.testing.assert_close(*seen, rtol=0, atol=0)
    assert draws
    assert list(gpm.report().privacy) == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": 9}, "displaces others; pass tokens=None"),
        ({"max_length": 4}, "into pieces"),
        ({"data": [PACKED]}, "split packed rows"),
        ({"data": [{"chosen": "7", "rejected": "8"}]}, "or pairs"),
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
