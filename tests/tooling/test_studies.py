"""Each study at a tiny size, on data and models that are made here."""

import csv
import gzip
import json
import math
import random
import re
import shutil
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib import import_module

import pytest
import torch
import transformers
from studies import cli, texts
from studies.intents import data as intents_data
from studies.intents.study import TRIALS
from studies.language import run as language_run
from studies.language import study as language
from studies.language.model import Llama
from studies.mnist import data as mnist_data
from studies.mnist import run as mnist_run
from studies.store import Store
from studies.tables import forgetting_scores, plus_minus
from support import ROOT
from tokenizers import Tokenizer, models, pre_tokenizers

pytestmark = [pytest.mark.host, pytest.mark.slow]

WORDS = [f"w{index}" for index in range(48)]
TINY = {
    "mnist": "--seeds 0 1 --tasks 3 --epochs 1 --first 0.5 0.95 --second 0.99 "
    "--head 0.99 --samples 200 --start-samples 200",
    "mnist-long": "--seeds 0 --tasks 6 --batch 50 --samples 200 --others 0.5",
    "intents": "--seeds 0 --waves 2 --intents 3 --examples 10 --validation 3 --epochs 1 --trials 2",
    "language": "--blocks 1 --context 16 --batch 2 --steps 4 --recorded 16 --held-out 2 "
    "--max-rank 16 --lora-rank 2 --seeds 1 2",
}
STUDIES = ["mnist", "intents", "language"]


def write_digits(folder):
    shapes = torch.rand(10, 12, 12) < 0.3
    for part, count in (("train", 500), ("t10k", 100)):
        labels = torch.randint(10, (count,))
        images = 200 * shapes[labels] + torch.randint(50, (count, 12, 12))
        for name, values in (("images-idx3", images), ("labels-idx1", labels)):
            head = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
            raw = head + values.byte().numpy().tobytes()
            (folder / f"{part}-{name}-ubyte.gz").write_bytes(gzip.compress(raw))


def write_questions(folder, chance):
    """Each intent has words of its own. Every test question is also in the training file."""
    rows = [
        ("\n".join(chance.choices(WORDS[8 * intent :][:8], k=chance.randint(6, 9))), f"i{intent}")
        for _ in range(20)
        for intent in range(6)
    ]
    for name, part in (("train.csv", rows), ("test.csv", rows[:30])):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([("text", "category"), *part])


def write_model(folder, kind, **more):
    sizes = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    kind(kind.config_class(vocab_size=len(WORDS), **sizes, **more)).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, chance = tmp_path_factory.mktemp("data"), random.Random(0)
    torch.manual_seed(0)
    write_digits(folder)
    write_questions(folder, chance)
    for name, first in ((language_run.RECORDED, 0), (language_run.TESTED, 0), ("gsm8k_test", 12)):
        text = " ".join(chance.choices(WORDS[first:][:4], k=400))
        (folder / f"{name}.txt").write_text(text)
    write_model(folder / "intents", transformers.BertModel)
    write_model(folder / "language", transformers.LlamaForCausalLM, initializer_range=0.1)
    return folder


def launch(study, data, out, *more):
    model = [] if "mnist" in study else ["--model", str(data / study)]
    cli.main([study, "--data", str(data), "--out", str(out), *model, *TINY[study].split(), *more])
    return out / study


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return lambda study: out / study if (out / study).exists() else launch(study, data, out)


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def runs_of(folder):
    runs = [json.loads(line) for line in (folder / "runs.jsonl").read_text().splitlines()]
    for run in runs:
        run["result"].pop("cpu_seconds", None)
    return runs


@pytest.mark.parametrize("study", STUDIES)
def test_a_resumed_study_computes_only_what_is_missing_and_gets_the_same(
    study, data, finished, tmp_path, monkeypatch
):
    whole = finished(study)
    lines = (whole / "runs.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / study).mkdir()
    (tmp_path / study / "runs.jsonl").write_text("".join(lines[:1] + lines[2:-1]))
    module, calls = import_module(cli.COMMANDS[study]), []
    real = module.run
    monkeypatch.setattr(module, "run", lambda *arguments: calls.append(1) or real(*arguments))
    resumed = launch(study, data, tmp_path)
    assert len(calls) == 2
    expected = runs_of(whole)
    pairs = zip(runs_of(resumed)[-2:], (expected[1], expected[-1]), strict=True)
    for again, first in pairs:
        assert (again["settings"], again["result"]) == (first["settings"], first["result"])
    assert (resumed / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert summary_of(resumed)["machine"]["versions"]["torch"] == torch.__version__


@pytest.mark.parametrize("study", TINY)
def test_missing_data_is_one_line_and_nothing_is_written(study, tmp_path):
    with pytest.raises(SystemExit, match=r"^[^\n]*cannot read .*absent.*No such file[^\n]*$"):
        launch(study, tmp_path / "absent", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("study", "name", "content", "cause"),
    [
        ("mnist", mnist_data.FILES[0], b"plain", "Not a gzipped file"),
        ("mnist", mnist_data.FILES[0], gzip.compress(b"x" * 99)[:-9], "ended before"),
        ("mnist", mnist_data.FILES[1], gzip.compress(b"x" * 99), "not an idx1 file"),
        ("mnist", mnist_data.FILES[1], gzip.compress(b"\0\0\x08\x01\0\0\0\x05ab"), "do not fill"),
        ("mnist", mnist_data.FILES[1], gzip.compress(b"\0\0\x08\x01\0\0\0\x01\0"), "one digit"),
        ("intents", "train.csv", b"question,label\na,b\n", "row 1 lacks"),
        ("intents", "test.csv", b"text,category\na,i0\n", "1 intents, too few"),
        ("intents", "intents/config.json", b"{", "cannot load the model"),
        ("language", "gsm8k_test.txt", b"\xff", "can't decode"),
        ("language", "gsm8k_test.txt", b"w1 w2", "has 2 tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_input_is_one_line_with_its_cause(study, name, content, cause, data, tmp_path):
    (shutil.copytree(data, tmp_path / "data") / name).write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^[^\n]*{cause}[^\n]*$"):
        launch(study, tmp_path / "data", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("flag", ["--tasks=0", "--first=1.5", "--first=nan", "--epochs=x"])
def test_a_bad_option_is_refused(flag, data, tmp_path, capsys):
    with pytest.raises(SystemExit):
        launch("mnist", data, tmp_path, flag)
    assert f"argument {flag.partition('=')[0]}" in capsys.readouterr().err


@dataclass(frozen=True)
class Job:
    number: int


def test_two_workers_share_the_runs_and_both_get_all_results(tmp_path):
    jobs, done, both_busy = list(map(Job, range(2))), [], threading.Barrier(2, timeout=20)

    def run(job):
        both_busy.wait()
        done.append(job.number)
        return {"twice": 2 * job.number}

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: Store(tmp_path).results("", jobs, run), range(2)))
    assert sorted(done) == [0, 1]
    assert results == 2 * [[{"twice": 0}, {"twice": 2}]]


def test_backward_transfer_leaves_out_the_last_task():
    scores = forgetting_scores(learnt=[90, 80, 70], final=[84, 80, 70])
    assert scores == {"accuracy": 78, "backward_transfer": -3}


def test_mnist_tests_the_settings_that_won_on_validation(finished):
    runs, rows = runs_of(finished("mnist")), summary_of(finished("mnist"))["test"]
    low, high = trials = [run for run in runs if run["settings"]["split"] == "validation"]
    assert low["result"]["ranks"][-1][0] < high["result"]["ranks"][-1][0]
    winner = max(trials, key=lambda run: run["result"]["accuracy"])
    assert rows["chosen"]["thresholds"] == winner["settings"]["thresholds"]
    assert rows["paper"]["accuracy"]["mean"] > 50
    assert runs[-1]["result"] != runs[-2]["result"]  # two seeds


def attach_dense(model, optimizer, bases):
    """The paper's `g − g (M Mᵀ)`, with the d × d matrix made once."""
    projectors = [basis @ basis.T for basis in bases]

    def project(*_: object) -> None:
        for weight, projector in zip(model.parameters(), projectors, strict=True):
            assert weight.grad is not None
            weight.grad -= weight.grad @ projector

    optimizer.register_step_pre_hook(project)


def test_the_dense_contender_takes_the_same_steps_as_gpm(data):
    digits = mnist_data.load(data)
    learner = mnist_run.Learner(digits, mnist_run.Settings("", seed=0, tasks=2, epochs=1))
    learner.learn(learner.permutations[0])
    dense = mnist_run.network(144)
    dense.load_state_dict(learner.model.state_dict())
    optimizer = torch.optim.SGD(dense.parameters(), mnist_run.LEARNING_RATE)
    attach_dense(dense, optimizer, list(learner.gpm.bases.values()))
    batch = digits.splits["test"].permuted(learner.permutations[1])
    mnist_run.step(dense, optimizer, *batch)
    mnist_run.step(learner.model, learner.optimizer, *batch)
    torch.testing.assert_close(dense.state_dict(), learner.model.state_dict(), atol=1e-6, rtol=0)


def test_the_intents_splits_share_no_question(data):
    for wave in intents_data.load(data, waves=2, intents=3, validation=3).waves:
        for train, validation, test in wave:
            assert len({*train, *validation, *test}) == len(train) + len(validation) + len(test)


def test_the_intents_methods_get_equal_trials_and_keep_what_they_should(finished):
    assert {len(set(recipes)) for recipes in TRIALS.values()} == {4}
    summary = summary_of(finished("intents"))
    rows = summary["test"]
    for name, row in rows.items():
        tried = [trial for trial in summary["validation"] if trial["method"] == name]
        assert row["recipe"].items() <= max(tried, key=lambda trial: trial["accuracy"]).items()
        known, unknown = (row[mode]["accuracy"] for mode in ("head for each wave", "growing head"))
        assert known["mean"] >= unknown["mean"] > 100 / 6
        assert (row["bytes_stored"] == 0) == (name in ("Plain", "Frozen"))
        assert row["keeps_text"] == (name == "Replay")
    for name in ("Frozen", "LoRA"):
        assert rows[name]["head for each wave"]["backward_transfer"]["mean"] == 0


def test_the_llama_in_parts_has_the_whole_models_gradient(data):
    whole = transformers.LlamaForCausalLM.from_pretrained(data / "language")
    llama, tokens = Llama(str(data / "language"), blocks=1), torch.randint(len(WORDS), (2, 16))
    whole(tokens, labels=tokens).loss.backward()
    llama.backward(llama.top, *llama.batches(tokens, 2))
    (block,), expected = llama.top.body.layers, whole.model.layers[-1].named_parameters()
    torch.testing.assert_close(
        {name: p.grad for name, p in block.named_parameters() if p.requires_grad},
        {name: p.grad for name, p in expected if p.ndim == 2},
    )


@pytest.mark.parametrize("size", [40, 43, 999])
def test_each_set_of_sequences_has_its_own_stretch_of_the_text_under_every_seed(size):
    def count(text, verbose):
        return transformers.BatchEncoding({"input_ids": list(range(size))})

    draws = [texts.draw(texts.Texts({"a": ""}, ""), "a", count, [1, 2, 7], 4) for _ in range(5)]
    first, second, third = (torch.stack(sets) for sets in zip(*draws, strict=True))
    assert [part.shape[1:] for part in (first, second, third)] == [(1, 4), (2, 4), (7, 4)]
    assert first.max() < second.min() < second.max() < third.min()


@pytest.mark.parametrize("first", [1 / 32, 1.0, 4.0])
def test_the_search_for_a_rate_ends_with_two_worse_ones_on_each_side(first):
    def trial(rate):  # Learning alone would choose 2, and the runs above it diverge.
        return {"learnt": 2 * rate if rate <= 2 else math.nan, "kl": rate**2}

    best, curve = language.search(first, trial)
    assert best == 1
    assert {1 / 4, 1 / 2, 2, 4} < {run["rate"] for run in curve}


def test_the_language_study_tests_the_rates_that_won_on_validation(finished):
    summary = summary_of(finished("language"))
    for title, row in summary["test"].items():
        assert row["rate"] == max(summary["validation"][title], key=language.net_gain)["rate"]
        assert len(set(row["learnt"]["seeds"])) == 2
        assert row["learnt"]["mean"] > 0


def test_the_manual_gives_the_language_studys_stored_scores():
    page = (ROOT / "docs/studies.md").read_text(encoding="utf-8")
    rows = summary_of(ROOT / "bench/results/studies/language")["test"]
    assert list(rows) == [title for title, _ in language.METHODS.values()]
    for title, row in rows.items():
        scores = f"{plus_minus(row['learnt'], 3)} | {plus_minus(row['kl'], 3)}"
        (rate,) = re.findall(rf"\| {title} \| (\S+) \| {re.escape(scores)} \|", page)
        assert float(rate) == row["rate"]


@pytest.mark.filterwarnings("ignore:.*max_rank stopped:gpm_fast.CoverageWarning")
def test_a_memory_lowers_the_kl_and_holds_the_protected_weights(data):
    sizes = dict(blocks=1, context=16, batch=2, steps=4, recorded=16, held_out=2, max_rank=16)
    start = language_run.Start(data, language_run.Sizes(str(data / "language"), **sizes))

    def run(**method):
        recipe = language_run.Recipe(1e-2, **method)
        return language_run.run(start, language_run.Settings(start.setup, recipe, 0, "test"))

    kls = set()
    for rows in False, True:
        plain, protected = run(rows=rows), run(rows=rows, memory=True)
        assert protected["learnt"] > 0
        assert 0 < protected["kl"] < plain["kl"] / 4
        assert protected["drift"] < 1e-5
        kls |= {plain["kl"], protected["kl"]}
    assert len(kls) == 4


def test_a_rebalanced_memory_has_fewer_directions_after_many_tasks(finished):
    rows = summary_of(finished("mnist-long"))["test"]
    by_memory = {row["memory"]: row for row in rows if row["threshold"] == 0.9}
    assert by_memory["rebalanced"]["rank"] < by_memory["appended"]["rank"]
    assert len({row["accuracy"]["mean"] for row in rows}) == 4
