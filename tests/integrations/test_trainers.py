"""`record=True` works under any trainer, or says so before the first step."""

import copy
import random
import sys

import datasets
import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import trl
from support import models, text
from support.privacy import assert_same_sums, padded, sums
from support.ranks import as_under_torchrun, assert_same_on_all_ranks, on_ranks
from support.text import ASSISTANT, BOS, EOS, USER, chat
from torch import nn
from torch.utils.data import IterableDataset

from gpm_fast import GPM, CoverageWarning
from gpm_fast._memory import file
from gpm_fast.integrations import _drawn
from gpm_fast.integrations.transformers import GPMCallback, text_batches

pytestmark = [
    pytest.mark.host,
    pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning"),
    pytest.mark.filterwarnings("ignore:GPMCallback has an empty memory"),
]

QUIET = {"use_cpu": True, "disable_tqdm": True, "save_strategy": "no", "bf16": False}
QUIET |= {"max_steps": 1, "per_device_train_batch_size": 2}
ROWS = [{"input_ids": ids, "labels": ids} for ids in torch.arange(5, 37).view(8, 4)]
QUESTIONS = range(10, 16)


def spied(gpm):
    """Return a list that gains the batches of each recording."""
    seen, consolidate = [], gpm.consolidate
    gpm.consolidate = lambda batches, **own: (seen.extend(batches), consolidate(seen, **own))
    return seen


def grpo(model, folder, callback, rows, **options):
    arguments = trl.GRPOConfig(
        folder, num_generations=2, max_completion_length=3, **QUIET | options
    )
    parts = {"train_dataset": rows, "processing_class": text.tokenizer(), "callbacks": [callback]}
    return trl.GRPOTrainer(model, lambda completions, **_: [0.0, 1.0], arguments, **parts)


def prompts(as_chats=True, **columns):
    own = [chat(str(n), "")[:1] if as_chats else str(n) for n in QUESTIONS]
    return datasets.Dataset.from_list([{"prompt": prompt} | columns for prompt in own])


@pytest.mark.parametrize("form", ["chats", "text", "stream"])
def test_a_trainer_that_generates_records_each_prompt_once_with_an_answer(tmp_path, form):
    seen = spied(gpm := GPM(model := models.llama(), threshold=1.0))
    rows = prompts().to_iterable_dataset() if form == "stream" else prompts(form == "chats")
    grpo(model, tmp_path, GPMCallback(gpm, record=True), rows).train()
    starts = [[BOS, n] if form == "text" else [BOS, USER, n, EOS, ASSISTANT] for n in QUESTIONS]
    found, length = text.sequences(seen), len(starts[0])
    assert [row[:length] for row in found] == starts
    assert all(len(row) == length + 3 or EOS in row[length:] for row in found)
    assert min(gpm.coverage(seen, progress=False).values()) > 0.999
    assert file.read(tmp_path).memory.recordings == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*max_rank stopped")
@on_ranks(2)
def test_processes_divide_the_answers_and_keep_to_the_budget(tmp_path):
    as_under_torchrun()
    seen = spied(gpm := GPM(model := models.llama(), max_rank=8))
    callback = GPMCallback(gpm, record=True, tokens=30)
    grpo(model, tmp_path, callback, prompts(), ddp_backend="gloo").train()
    dist.all_gather_object(found := [None, None], text.sequences(seen))
    questions = [row[2] for own in found for row in own]
    assert all(found)
    assert len(set(questions)) == len(questions)
    assert gpm.report().layers[0].samples == 30
    assert_same_on_all_ranks(gpm.bases.values())


@pytest.mark.parametrize(
    ("columns", "options", "cause"),
    [
        ({"image": "a.png"}, {}, "the first batch .* text alone"),
        ({}, {"epsilon": 3.0, "delta": 1e-6}, "generates its answers"),
    ],
)
def test_answers_that_cannot_be_recorded_stop_the_run_at_once(tmp_path, columns, options, cause):
    callback = GPMCallback(GPM(model := models.llama()), record=True, **options)
    with pytest.raises(ValueError, match=f"no step was taken.*{cause}"):
        grpo(model, tmp_path, callback, prompts(**columns)).train()


def test_a_prompt_that_training_never_met_does_not_cost_the_recording(tmp_path):
    rows = datasets.Dataset.from_dict({"prompt": ["7", "8", "9"], "image": [None, None, "a.png"]})
    rows.set_transform(lambda own: {key: cells for key, cells in own.items() if any(cells)})
    callback = GPMCallback(GPM(model := models.llama()), record=True)
    with pytest.warns(CoverageWarning, match=r"not recorded: train_dataset\[2\]"):
        grpo(model, tmp_path, callback, rows, shuffle_dataset=False).train()
    assert file.read(tmp_path).memory.recordings == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*of the trainable weights")
def test_sentence_transformers_record_every_column_without_its_padding(tmp_path):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    (words := text.tokenizer(chat_template=None)).save_pretrained(tmp_path)
    models.bert().bert.save_pretrained(tmp_path)
    model = st.SentenceTransformer(str(tmp_path), device="cpu")
    columns = {"anchor": ["7 8 9", "10"], "positive": ["11", "12 13"]}
    gpm = GPM(model, threshold=1.0)
    gpm.consolidate(text_batches(words, ["20 21", "22"]))
    assert gpm.report().layers[0].samples == 5
    arguments = st.SentenceTransformerTrainingArguments(tmp_path / "out", **QUIET)
    parts = {
        "loss": MultipleNegativesRankingLoss(model),
        "callbacks": [GPMCallback(gpm, record=True)],
    }
    rows = datasets.Dataset.from_dict(columns)
    st.SentenceTransformerTrainer(model, arguments, train_dataset=rows, **parts).train()
    assert gpm.report().layers[0].samples == 11
    trained = text_batches(words, [*columns["anchor"], *columns["positive"]])
    assert min(gpm.coverage(trained).values()) > 0.999
    assert file.read(tmp_path / "out").memory.recordings == 2


def test_a_private_recording_takes_a_rows_columns_for_one_example():
    rows = [[torch.arange(5, 5 + n), torch.arange(20, 26 - n)] for n in range(1, 5)]

    def batch(own):
        columns = zip(("left", "right"), zip(*own, strict=True), strict=True)
        return {f"{n}_{k}": v for n, c in columns for k, v in padded([*c], "right").items()}

    whole = sums(model := models.llama(), [batch(rows[:3]), batch(rows[3:])])
    assert whole.examples == pytest.approx(4, abs=0.01)
    assert_same_sums(whole, sums(model, [batch([row]) for row in rows]))
    one = sums(model, [batch(rows[:1])])
    assert all(gram.norm() < 1 for gram in one.grams.values())


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = models.llama()

    def forward(self, input_ids=None, **others):
        return self.inner(others["left_input_ids"] if input_ids is None else input_ids)


def test_columns_are_run_one_by_one_unless_the_model_names_them():
    batch = {"left_input_ids": models.tokens(1, 3), "right_input_ids": models.tokens(1, 4)}
    (gpm := GPM(model := Towers(), threshold=1.0)).consolidate([batch])
    assert gpm.report().layers[0].samples == 7
    model.forward = lambda left_input_ids, input_ids=None: model.inner(left_input_ids)
    gpm.consolidate([batch])
    assert gpm.report().layers[0].samples == 3


@pytest.mark.parametrize("form", ["neg_{}", "{}_neg"])
def test_a_column_beside_the_plain_input_is_recorded_too(form):
    plain, other = (padded([torch.arange(5, 5 + n)] * 2, "right") for n in (4, 4))
    plain["attention_mask"][:, 2:], other["input_ids"] = 0, other["input_ids"] + 9
    batch = plain | {form.format(key): value for key, value in other.items()}
    (gpm := GPM(model := models.llama(), threshold=1.0)).consolidate([batch])
    assert gpm.report().layers[0].samples == 12
    apart = {f"left_{key}": value for key, value in plain.items()}
    apart |= {f"right_{key}": value for key, value in other.items()}
    assert_same_sums(sums(model, [batch]), sums(model, [apart]))


def test_a_dict_that_fits_the_model_in_no_way_names_forward():
    with pytest.raises(TypeError, match=r"keys \['image'\].*\['input'\].*forward="):
        GPM(nn.Sequential(nn.Linear(3, 2))).consolidate([{"image": torch.ones(1, 3)}])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_floating_inputs_take_a_half_models_dtype(dtype):
    model, x = nn.Sequential(nn.Linear(8, 4)).to(dtype), torch.randn(3, 8)
    (expected := GPM(model)).consolidate([x.to(dtype)])
    for batch in (x, (x.double(), torch.ones(3)), {"input": x}):
        (gpm := GPM(model)).consolidate([batch])
        assert torch.equal(gpm.bases["0"], expected.bases["0"])
    assert gpm.coverage([x]) == gpm.coverage([x.to(dtype)])


class Timed(nn.Module):
    """Takes its timesteps in fp32, and needs its other input in the weights' dtype."""

    def __init__(self):
        super().__init__()
        self.time, self.cell = nn.Linear(8, 8), nn.GRU(8, 8, batch_first=True)
        self.weight = nn.Parameter(torch.randn(8, 8))

    def forward(self, x, t):
        time = self.time(torch.sin(t[:, None] * torch.linspace(0.1, 1, 8)).to(self.weight.dtype))
        return time[:, None] + self.cell(x)[0] + x.flip(1) @ self.weight


def test_only_the_inputs_that_a_half_model_refuses_are_cast():
    model, x, t = Timed().bfloat16(), torch.randn(2, 3, 8), torch.tensor([901.7, 1203.0])
    gpm, expected = GPM(model, threshold=1.0), GPM(model, threshold=1.0)
    gpm.consolidate([(x, t)])
    expected.consolidate([(x.bfloat16(), t)], forward=lambda batch: model(*batch))
    torch.testing.assert_close(dict(gpm.bases), dict(expected.bases), rtol=0, atol=0)
    assert gpm.report().layers == expected.report().layers
    assert_same_sums(sums(model, [(x, t)]), sums(model, [(x.bfloat16(), t)]))


def test_deepspeeds_own_reads_are_known_while_inputs_are_cast():
    model = nn.Sequential(nn.Linear(8, 4)).bfloat16()
    gather = eval("lambda own, _: own[0].weight.data.numel() and None", {"__name__": "deepspeed.z"})
    model.register_forward_pre_hook(gather)
    (gpm := GPM(model)).consolidate([torch.randn(3, 8)])
    assert "0" in gpm.bases


def test_inputs_keep_their_dtype_for_a_mixed_model_and_for_forward():
    model, x, seen = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2).half()), torch.randn(2, 8), []
    model[1].register_forward_pre_hook(lambda _, inputs: inputs[0].half())
    (gpm := GPM(model)).consolidate([x])
    assert gpm.report().layers[0].samples == 2
    GPM(model.half()).consolidate([x], forward=lambda own: (seen.append(own), model(own.half())))
    assert seen[0].dtype == torch.float32


class OwnInputs(hf.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(inputs["words"], labels=inputs["words"]).loss


@pytest.mark.parametrize("case", ["unknown batches", "another file in the memory's place"])
def test_a_recording_that_would_fail_stops_the_run_before_anything_changes(tmp_path, case):
    before = copy.deepcopy((model := models.llama()).state_dict())
    rows = [{"words": row["input_ids"]} for row in ROWS]
    if "file" in case:
        (tmp_path / file.CHECKPOINT_FILE).write_text("notes")
    arguments = hf.TrainingArguments(tmp_path, remove_unused_columns=False, **QUIET)
    callbacks = [GPMCallback(gpm := GPM(model), record=True)]
    with pytest.raises(
        ValueError, match="no safetensors" if "file" in case else "record=.*forward="
    ):
        OwnInputs(model, arguments, train_dataset=rows, callbacks=callbacks).train()
    assert not models.moved(model, before)
    assert gpm.report().recordings == 0


class Noisy:
    """A collator that draws from every generator, its own included."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(0)

    def __call__(self, rows):
        own = (torch.randint(9, (), generator=g) for g in (self.generator, None))
        batch, shift = hf.default_data_collator(rows), random.randrange(9) + np.random.randint(9)
        return batch | {"input_ids": (batch["input_ids"] + shift + sum(own)) % models.WORDS}


class Stream(IterableDataset):
    """Goes on from where it was, however often it is read."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return self.rows


class Crops:
    """Draws its rows from a generator of its own."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, _):
        return ROWS[self.generator.integers(len(ROWS))]


class Shared(IterableDataset):
    """Reads from an iterator that no copy would take along."""

    def __init__(self, rows):
        self.draw = lambda: rows

    def __iter__(self):
        yield from self.draw()


def plain_trainer(model, folder, callback, rows, collate):
    arguments = hf.TrainingArguments(folder, **QUIET | {"max_steps": 3})
    return hf.Trainer(model, arguments, collate, rows, callbacks=[callback])


@pytest.mark.filterwarnings("ignore::gpm_fast.CoverageWarning")
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (Crops, {}),
        (Crops, {"epsilon": 3.0, "delta": 1e-6}),
        (lambda: Shared(iter(ROWS * 2)), {}),
    ],
    ids=["indexed", "private", "once"],
)
def test_the_trial_changes_nothing_in_the_run(tmp_path, rows, options):
    if options and sys.platform != "linux":
        pytest.skip("Only a fork reads all examples without a trace.")
    first = models.llama(attention_dropout=0.5)
    on = {"record": True, "tokens": 8} | options
    for model, own in ((second := copy.deepcopy(first), on), (first, {})):
        callback = GPMCallback(models.recorded(model, models.STORED_TOKENS[:1]), **own)
        closure = lambda batch, noisy=Noisy(): noisy(batch)  # noqa: B008, E731
        plain_trainer(model, tmp_path, callback, rows(), closure).train()
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rows", "count"),
    [(lambda: Stream(iter(ROWS[:6])), 6), (lambda: Shared(ROWS), 8), (lambda: Shared(ROWS[:4]), 4)],
    ids=["used up", "restarts", "two epochs"],
)
def test_a_streams_examples_are_each_recorded_once(tmp_path, rows, count):
    seen = spied(gpm := GPM(model := models.llama()))
    callback = GPMCallback(gpm, record=True)
    plain_trainer(model, tmp_path, callback, rows(), hf.default_data_collator).train()
    found = torch.cat([batch["input_ids"] for batch in seen]).tolist()
    assert found == [row["input_ids"].tolist() for row in ROWS[:count]]


def test_a_used_up_stream_that_was_too_large_to_keep_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(_drawn, "_KEPT_BYTES", 1)
    callback, rows = GPMCallback(GPM(model := models.llama()), record=True), Stream(iter(ROWS[:6]))
    with pytest.warns(CoverageWarning, match="used up its stream"):
        plain_trainer(model, tmp_path, callback, rows, hf.default_data_collator).train()
    assert file.read(tmp_path).memory.recordings == 1


def test_a_loop_that_hides_its_batches_is_named_before_its_first_step(tmp_path):
    callback = GPMCallback(GPM(model := models.llama()), record=True)
    parts = {
        "model": model,
        "train_dataloader": [],
        "optimizer": torch.optim.SGD(model.parameters()),
    }
    call = (hf.TrainingArguments(tmp_path, **QUIET), hf.TrainerState(), None)
    callback.on_train_begin(*call, **parts)
    with pytest.warns(CoverageWarning, match="not tried before training"):
        callback.on_step_begin(*call, **parts)
