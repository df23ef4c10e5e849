"""`text_batches` and `generated_batches`, and the error that leads to them."""

import json
import random
from collections import Counter

import datasets
import pandas
import peft
import pytest
import torch
from support import models, text
from support.text import ASSISTANT, BOS, EOS, USER, chat, sequences
from torch import nn
from torch.utils.data import DataLoader

from gpm_fast import GPM, CoverageWarning
from gpm_fast.integrations.transformers import generated_batches, text_batches

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]

TEXTS, TEXT_IDS = ["7 8 9", "10 11"], [[BOS, 7, 8, 9], [BOS, 10, 11]]
CHATS = [chat("7 8", "9"), chat("10", "11")]
CHAT_IDS = [[BOS, USER, 7, 8, EOS, ASSISTANT, 9, EOS], [BOS, USER, 10, EOS, ASSISTANT, 11, EOS]]
PAIR_IDS = [CHAT_IDS[1], [BOS, USER, 10, EOS, ASSISTANT, 9, EOS]]
LEFT_PADDED = {
    "input_ids": [TEXT_IDS[0], [9, BOS, 10, 11]],
    "attention_mask": [[1] * 4, [0, 1, 1, 1]],
}
ROWS = {
    "text": ([{"text": t, "label": 1} for t in TEXTS], TEXT_IDS),
    "messages": ([{"messages": c} for c in CHATS], CHAT_IDS),
    "completions": (
        [{"prompt": "7 8", "completion": " 9"}, {"prompt": "10", "completion": " 11"}],
        TEXT_IDS,
    ),
    "chat completions": ([{"prompt": c[:1], "completion": c[1:]} for c in CHATS], CHAT_IDS),
    "sharegpt": (
        [{"conversations": [{"from": "human", "value": "7 8"}, {"from": "gpt", "value": "9"}]}],
        CHAT_IDS[:1],
    ),
    "mixed": (
        [{"text": TEXTS[0], "messages": None}, {"text": None, "messages": CHATS[0]}],
        [TEXT_IDS[0], CHAT_IDS[0]],
    ),
    "blanks": (
        [{"text": t, "id": 1} for t in (None, TEXTS[0], "", " \n", TEXTS[1])],
        TEXT_IDS,
    ),
    "alpaca": (
        [
            {"instruction": "7", "input": "8", "output": "9"},
            {"instruction": "10", "input": "", "output": "11"},
            {"instruction": "", "input": "", "output": None},
        ],
        CHAT_IDS,
    ),
    "pair": (
        [{"prompt": "7", "chosen": " 8 9", "rejected": " 10"}],
        [TEXT_IDS[0], [BOS, 7, 10]],
    ),
    "pair of chats": ([{"chosen": CHATS[0], "rejected": CHATS[1]}], CHAT_IDS),
    "pair of answers": (
        [{"prompt": CHATS[1][:1], "chosen": CHATS[1][1:], "rejected": CHATS[0][1:]}],
        PAIR_IDS,
    ),
    "pair that repeats its prompt": (
        [{"prompt": "10", "chosen": CHATS[1], "rejected": chat("10", "9")}],
        PAIR_IDS,
    ),
    "pair for a question": ([{"question": "10", "chosen": "11", "rejected": "9"}], PAIR_IDS),
    "tokens": ([{"input_ids": ids, "labels": [-100] * len(ids)} for ids in TEXT_IDS], TEXT_IDS),
    "packed": ([{"input_ids": [*TEXT_IDS[0], *TEXT_IDS[1]], "seq_lengths": [4, 3]}], TEXT_IDS),
}


@pytest.mark.parametrize("form", ROWS)
def test_rows_from_a_list_a_dataset_a_stream_and_a_file(form, tmp_path):
    (rows, expected), words = ROWS[form], text.tokenizer()
    dataset, lines, whole = (
        datasets.Dataset.from_list(rows),
        tmp_path / "a.jsonl",
        tmp_path / "a.json",
    )
    lines.write_text("\n\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    whole.write_text(json.dumps(rows, indent=1))
    dataset.to_parquet(table := tmp_path / "a.parquet")
    sources = [rows, iter(rows), dataset, dataset.with_format("torch"), pandas.DataFrame(rows)]
    sources += [dataset.with_format("numpy"), dataset.to_pandas()]
    for data in [*sources, dataset.to_iterable_dataset(), str(lines), whole, table]:
        assert sequences(text_batches(words, data)) == sorted(expected), data


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ([*TEXTS, " \n", None, float("nan"), {}, []], TEXT_IDS),
        (["7/8", "9 10"], [[BOS, 5], [BOS, 9, 10]]),
        (TEXTS[0], TEXT_IDS[:1]),
        ({"text": TEXTS}, TEXT_IDS),
        (datasets.Dataset.from_dict({"question": TEXTS})["question"], TEXT_IDS),
        (pandas.Series(TEXTS, index=[4, 9]), TEXT_IDS),
        (CHATS, CHAT_IDS),
        (CHATS[0], CHAT_IDS[:1]),
        (TEXT_IDS, TEXT_IDS),
        (torch.tensor(TEXT_IDS[0]), TEXT_IDS[:1]),
        (torch.tensor([TEXT_IDS[0]] * 2), [TEXT_IDS[0]] * 2),
        (LEFT_PADDED, TEXT_IDS),
        ([{key: torch.tensor(value) for key, value in LEFT_PADDED.items()}], TEXT_IDS),
        (
            {
                "input_ids": [[*TEXT_IDS[0], *TEXT_IDS[1], 0, 0]],
                "position_ids": [[0, 1, 2, 3, 0, 1, 2, 0, 1]],
                "labels": [[-100, 7, 8, 9, -100, -100, -100, -100, -100]],
                "max_length_q": 4,
            },
            TEXT_IDS,
        ),
    ],
)
def test_other_forms(data, expected):
    assert sequences(text_batches(text.tokenizer(), data)) == sorted(expected)


SYSTEM = [{"role": "system", "content": "6"}]


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        ({"text": "7 8", "rejected": False}, ["7 8"]),
        ({"text": "7 8", "chosen": "yes", "rejected": "no"}, ["7 8"]),
        ({"messages": CHATS[0], "chosen": 1, "rejected": 0}, CHATS[:1]),
        ({"prompt": "7", "completion": " 8", "chosen": True}, ["7 8"]),
        ({"system": "6", "prompt": "7 8", "completion": "9"}, [SYSTEM + CHATS[0]]),
        (
            {"system": "6", "prompt": "10", "chosen": "11", "rejected": "9"},
            [SYSTEM + CHATS[1], SYSTEM + chat("10", "9")],
        ),
        ({"messages": CHATS[0][:1], "completion": "9"}, CHATS[:1]),
        ({"messages": CHATS[0], "completion": "9"}, CHATS[:1]),
        ({"instruction": "7", "text": "8", "output": "9"}, CHATS[:1]),
        ({"instruction": "7", "text": "6 7 9", "output": "9"}, ["6 7 9"]),
        ({"prompt": "7 ", "completion": '[{"role": "cook"}]'}, ['7 [{"role": "cook"}]']),
    ],
)
def test_no_column_of_text_is_dropped_and_no_label_stands_in_for_one(row, meant):
    words = text.tokenizer()
    assert sequences(text_batches(words, [row])) == sequences(text_batches(words, meant))


def test_tools_and_options_reach_the_template_and_a_datasets_nones_do_not():
    template = "{{ tools[0].name }} {{ mood }} {{ 9 if 'tool_calls' in messages[0] else 8 }}"
    template += " {{ messages[0].content }}"
    row = {"messages": [{"role": "user", "content": "7", "tool_calls": None}]}
    row |= {"tools": json.dumps([{"name": "6"}]), "chat_template_kwargs": {"mood": 20}}
    words = text.tokenizer(chat_template=template)
    assert sequences(text_batches(words, [row])) == [[6, 20, 8, 7]]


@pytest.mark.parametrize("options", [{"pad_token": None}, {"padding_side": "left"}])
def test_texts_are_recorded_as_each_alone_would_be_whatever_the_padding(options):
    model, words = models.gpt2(), text.tokenizer(**options)
    before, gpm = (words.pad_token, words.padding_side), GPM(model, threshold=1.0)
    gpm.consolidate(text_batches(words, TEXTS))
    assert (words.pad_token, words.padding_side) == before
    assert {layer.samples for layer in gpm.report().layers} == {7}
    models.assert_promise(gpm, model, torch.tensor(TEXT_IDS[1:]), models.tokens(2, 5), steps=8)


def test_the_budget_is_met_by_a_seeded_sample_of_all_the_data():
    words, data = text.tokenizer(), [f"{n} {n} {n}" for n in range(5, 40) for _ in range(20)]
    before = (random.getstate(), torch.get_rng_state())
    first, again, other = (
        sequences(text_batches(words, data, tokens=202, seed=seed)) for seed in (0, 0, 1)
    )
    text_batches(words, DataLoader([{"input_ids": torch.arange(5)}]))
    assert first == again != other
    assert sum(map(len, first)) == 202
    assert len({row[1] for row in first}) > 20
    assert random.getstate() == before[0]
    assert torch.equal(torch.get_rng_state(), before[1])
    everything = text_batches(words, data, tokens=None)
    assert sequences(everything) == sorted(words(data).input_ids)
    assert [batch["input_ids"].numel() for batch in everything] == [1024, 1024, 752]


def test_an_endless_stream_is_read_only_up_to_the_budget():
    stream = (str(5 + n % 30) for n in iter(int, 1))
    assert len(sequences(text_batches(text.tokenizer(), stream, tokens=20))) == 10


@pytest.mark.parametrize("limit", ["max_length", "model_max_length"])
def test_a_long_text_is_cut_into_pieces_with_their_special_tokens(limit, tmp_path):
    (tmp_path / "book.txt").write_text(" ".join(map(str, range(5, 15))))
    words = text.tokenizer(closes=True, **{limit: 6} if limit == "model_max_length" else {})
    batches = text_batches(words, tmp_path / "book.txt", max_length=6 + 9 * (limit != "max_length"))
    pieces = [[5, 6, 7, 8], [9, 10, 11, 12], [13, 14]]
    assert sequences(batches) == [[BOS, *piece, EOS] for piece in pieces]


def test_alpacas_rows_are_plain_text_for_a_model_without_a_template():
    row = {"system": "6", "history": [["7", "8"]], "instruction": "9", "input": "10", "output": 11}
    assert sequences(text_batches(text.tokenizer(chat_template=None), [row])) == [
        [BOS, *range(6, 12)]
    ]


def test_long_documents_share_the_budget():
    data = [f"{n} " * 100 for n in range(5, 15)]
    batches = text_batches(text.tokenizer(), data, tokens=100, max_length=5)
    assert Counter(row[1] for row in sequences(batches)) == dict.fromkeys(range(5, 15), 2)


@pytest.mark.parametrize(
    ("data", "options", "error", "cause"),
    [
        ([], {}, ValueError, "data has no text"),
        (7, {}, TypeError, "data is a int"),
        ("chats.jsonl", {}, FileNotFoundError, "chats.jsonl"),
        ("owner/dataset", {}, FileNotFoundError, "owner/dataset"),
        ("imdb", {}, FileNotFoundError, "'imdb'.*datasets.load_dataset"),
        ("my chats.jsonl", {}, FileNotFoundError, "my chats.jsonl"),
        (["a.jsonl", "old/b.xlsx"], {}, FileNotFoundError, "a.jsonl"),
        ("", {}, ValueError, "data has no text"),
        (["7", "8 \ud83d"], {}, ValueError, r"data\[1\]: not UTF-8 text.*surrogates"),
        ([{"messages": [{"role": "user", "text": "7"}]}], {}, TypeError, r"data\[0\].*'text'"),
        ([{"prompt": "7", "answer": "8"}], {}, TypeError, "'prompt', 'answer'"),
        ([{"question": "7"}], {}, TypeError, r"'question'.*dataset\[name\]"),
        ([{"body": "7", "chosen": True, "rejected": False}], {}, TypeError, "'body'"),
        ([{"messages": "7"}], {}, TypeError, "role and content"),
        (torch.rand(2, 3), {}, TypeError, "whole numbers"),
        ({"input_ids": [5, 6], "attention_mask": [1]}, {}, ValueError, "1 entries for 2"),
        (
            datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS})),
            {},
            TypeError,
            r"splits \['train'\]",
        ),
        (TEXTS, {"tokens": 0}, ValueError, "tokens is 0"),
        (TEXTS, {"max_length": 1}, ValueError, "special tokens alone"),
    ],
)
def test_bad_data(data, options, error, cause):
    with pytest.raises(error, match=cause):
        text_batches(text.tokenizer(), data, **options)


def test_bad_tokenizers():
    with pytest.raises(TypeError, match="tokenizer is a list"):
        text_batches(TEXTS, text.tokenizer())
    with pytest.raises(ValueError, match="no chat template"):
        text_batches(text.tokenizer(chat_template=None), CHATS)


def test_both_show_progress_unless_told_not_to(capsys):
    model, words = models.llama(), text.tokenizer()
    for progress in (True, False):
        text_batches(words, TEXTS, progress=progress)
        generated_batches(model, words, ["7"], tokens=8, max_new_tokens=3, progress=progress)
        shown = capsys.readouterr().err
        assert ("tokenising" in shown, "generating" in shown) == (progress, progress)


TOKENISED = datasets.Dataset.from_dict({"input_ids": [[5, 6], [7, 8]]})


@pytest.mark.parametrize(
    "batches",
    [
        TEXTS[0],
        TEXTS,
        [TEXTS],
        CHATS,
        datasets.Dataset.from_list(ROWS["messages"][0]),
        datasets.DatasetDict(train=TOKENISED),
        TOKENISED,
        TOKENISED.with_format("torch"),
        TOKENISED.with_format("numpy"),
        DataLoader(TOKENISED, 2),
        DataLoader(ROWS["text"][0], 2),
    ],
)
def test_the_wrong_kind_of_batch_gets_an_error_that_names_the_helpers(batches):
    gpm = GPM(models.llama())
    with pytest.raises(TypeError, match=r"text_batches\(tokenizer, data\).*generated_batches"):
        gpm.consolidate(batches)
    assert gpm.report().recordings == 0


def test_a_model_that_takes_strings_gets_them_and_other_errors_stay_as_they_are():
    class Reader(nn.Sequential):
        def forward(self, word):
            return self[0](torch.tensor([[len(word), 1.0, 0.0]]))

    gpm = GPM(Reader(nn.Linear(3, 2)), threshold=1.0)
    gpm.consolidate(["a", "bb"])
    assert gpm.bases["0"].shape == (3, 2)
    with pytest.raises(IndexError):
        GPM(models.llama()).consolidate([{"input_ids": torch.tensor([[models.WORDS]])}])


def generated(model, words, prompts=None, **options):
    options = {"tokens": 90, "max_new_tokens": 4} | options
    return sequences(generated_batches(model, words, prompts, **options))


def test_generation_is_seeded_meets_its_budget_and_leaves_all_as_it_was():
    model, words = models.gpt2().train(), text.tokenizer(pad_token=None, chat_template=None)
    model.transformer.h[0].eval()
    modes, state = [module.training for module in model.modules()], torch.get_rng_state()
    settings = model.generation_config.to_dict()
    first = generated(model, words, max_new_tokens=128)  # The model has only 16 positions.
    generated(model, words, DataLoader([{"input_ids": torch.arange(5, 9)}]))
    assert torch.equal(torch.get_rng_state(), state)
    assert [module.training for module in model.modules()] == modes
    assert (model.generation_config.to_dict(), words.pad_token) == (settings, None)
    assert first == generated(model.eval(), words, max_new_tokens=128)
    assert first != generated(model, words, max_new_tokens=128, seed=1)
    assert sum(map(len, first)) == 90
    assert all(row[0] == BOS and EOS not in row[:-1] and len(row) <= 16 for row in first)


def test_tokens_follow_the_models_distribution_whatever_its_generation_config():
    model, words = models.gpt2(), text.tokenizer(chat_template=None)
    for parameter in model.parameters():
        parameter.data *= 3
    model.generation_config.update(
        do_sample=True, temperature=0.1, top_k=2, repetition_penalty=9.0, num_beams=2
    )
    model.generation_config.update(min_p=0.5, typical_p=0.2, suppress_tokens=list(range(5, 25)))
    prompts = ["7", "8 9 10 11"]  # The shorter one is padded, which must not move its positions.
    rows = generated(model, words, prompts, tokens=18000, max_new_tokens=1, batch_size=1000)
    for prompt in words(prompts).input_ids:
        drawn = torch.tensor([row[-1] for row in rows if row[:-1] == prompt])
        expected = models.evaluate(model, torch.tensor([prompt]))[0, -1].softmax(0)
        found = drawn.bincount(minlength=models.WORDS) / len(drawn)
        assert len(drawn) > 1900
        assert (found - expected).abs().sum() < 0.15 < 0.5 < (expected - 1 / 40).abs().sum()


def test_tokens_are_not_cut_to_the_fifty_that_generate_keeps_by_default():
    model = models.gpt2()
    model.resize_token_embeddings(200, mean_resizing=False)
    words = text.tokenizer(chat_template=None)
    rows = generated(model, words, ["7"], tokens=1500, max_new_tokens=1, batch_size=500)
    assert len({row[-1] for row in rows}) > 100


@pytest.mark.parametrize(
    ("prompt", "start"),
    [
        ("7 8", CHAT_IDS[0][:6]),
        (CHATS[0], CHAT_IDS[0][:6]),
        ({"prompt": "7 8", "completion": "9"}, CHAT_IDS[0][:6]),
        ({"prompt": CHATS[0][:1]}, CHAT_IDS[0][:6]),
        ({"instruction": "7", "input": "8", "output": "9"}, CHAT_IDS[0][:6]),
        ({"chosen": CHATS[0], "rejected": chat("7 8", "10")}, CHAT_IDS[0][:6]),
        ({"text": "7 8"}, [BOS, 7, 8]),
        ([9, 9], [9, 9]),
    ],
)
def test_prompts(prompt, start):
    rows = generated(models.llama(), text.tokenizer(), [prompt], tokens=60, max_new_tokens=2)
    whole = [row for row in rows if len(row) > len(start)]
    assert len(whole) >= len(rows) - 1
    assert all(row[: len(start)] == start for row in whole)
    assert len({row[len(start)] for row in whole}) > 2


def never_ending(model):
    model.lm_head.register_forward_hook(
        lambda *call: call[2].index_fill(-1, torch.tensor(EOS), -99)
    )
    return model


@pytest.mark.parametrize(
    ("name", "content"), [("q.txt", "7 8\r\n\r\n10\r\n"), ("q.json", '["7 8", null, "10"]')]
)
def test_a_file_of_questions_gets_an_answer_to_each(tmp_path, name, content):
    (tmp_path / name).write_text(content, encoding="utf-8-sig")
    rows = generated(never_ending(models.llama()), text.tokenizer(), tmp_path / name, tokens=19)
    assert [row[:-4] for row in rows] == [CHAT_IDS[0][:6], CHAT_IDS[1][:5]]


def test_a_prompt_near_the_models_limit_shortens_no_other_answer():
    model, words = never_ending(models.gpt2()), text.tokenizer()  # It has 16 positions.
    rows = generated(model, words, [[7] * 15, [8], [9, 9]], tokens=27)
    assert {row[0]: len(row) for row in rows} == {7: 16, 8: 5, 9: 6}
    with pytest.warns(CoverageWarning, match=r"prompts\[0\]: .* 16 positions"):
        [row] = generated(model, words, [[*range(5, 25)]], tokens=16)
    assert (row[:12], len(row)) == ([*range(13, 25)], 16)


def test_a_chat_model_asks_itself_questions_and_also_writes_documents():
    rows = generated(models.llama(), text.tokenizer(), tokens=300)
    chats = [row for row in rows if row[:2] == [BOS, USER] and EOS in row[:-1]]
    assert all(row[row.index(EOS) + 1] == ASSISTANT for row in chats)
    assert len({tuple(row) for row in chats}) >= 4
    assert sum(len(row) <= 5 for row in rows) >= 4


@pytest.mark.parametrize("wrap", [False, True])
def test_what_was_generated_is_protected(wrap):
    model = models.llama()
    if wrap:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    batches = generated_batches(model, text.tokenizer(), ["7"], tokens=16, max_new_tokens=3)
    gpm = GPM(model, threshold=1.0)
    gpm.consolidate(batches)
    old = batches[0]["input_ids"][:1]
    models.assert_promise(gpm, model, old, models.tokens(2, 5), steps=8, rate=1e-2)


def test_what_cannot_generate():
    words = text.tokenizer()
    for model in (models.t5(), models.bert(), words):
        with pytest.raises(TypeError, match="expected a causal language model"):
            generated_batches(model, words)
    model = models.llama()
    with pytest.raises(ValueError, match="prompts has no text"):
        generated_batches(model, words, [""])
    with pytest.raises(ValueError, match="batch_size is 0"):
        generated_batches(model, words, batch_size=0)
    model.lm_head.weight.data[0] = torch.nan
    with pytest.raises(ValueError, match="NaN"):
        generated_batches(model, words)
    assert model.training
