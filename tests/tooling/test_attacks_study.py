"""The study of attacks at a tiny size, on connections that are made here."""

import gzip
import json
import math
import random
import shutil
from dataclasses import asdict, replace

import pytest
import torch
from sklearn.metrics import average_precision_score
from studies import cli
from studies.attacks import data, methods, run, search, study
from studies.attacks.methods import Recipe, Wave
from studies.tables import plus_minus
from support import ROOT

import gpm_fast

pytestmark = pytest.mark.host

SIZES = data.Sizes(waves=3, examples=40, normal=60, validation=5, test=8, odds=4)
COUNTS = {"normal": 240, "scan": 62, "flood": 60, "guess": 58, "rare": 3}
TINY = "--search-seeds 5 --seeds 0 1 --trials 2 --epsilons 8 --draws 2 --width 16 --steps 10"


def made_up_rows():
    """Each label has large numbers in columns of its own, and each attack its own service."""
    chance, rows = random.Random(0), []
    for index, (label, count) in enumerate(COUNTS.items()):
        for _ in range(count):
            numbers = [chance.randint(0, 3) + 50 * (column // 4 == index) for column in range(38)]
            service = chance.choice(["http", "smtp"]) if label == "normal" else label
            rows.append([numbers[0], "tcp", service, "SF", *numbers[1:], label, 21])
    chance.shuffle(rows)
    return rows


def packed(rows, start="", end="\n"):
    return gzip.compress((start + "".join(",".join(map(str, row)) + end for row in rows)).encode())


def write(folder, rows, **form):
    """The two files share a third of the rows."""
    third = len(rows) // 3
    for name, part in zip(data.FILES, (rows[: 2 * third], rows[third:]), strict=True):
        (folder / name).write_bytes(packed(part, **form))
    return folder


ROWS = made_up_rows()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), ROWS)


@pytest.fixture(scope="module")
def traffic(folder):
    return data.load(folder, SIZES)


def launch(folder, out, *more):
    sizes = [f"--{name}={value}" for name, value in asdict(SIZES).items()]
    cli.main(["attacks", "--data", str(folder), "--out", str(out), *sizes, *TINY.split(), *more])
    return json.loads((out / "attacks/summary.json").read_text())


@pytest.fixture(scope="module")
def finished(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    return out, launch(folder, out)


def assert_same(first, second):
    torch.testing.assert_close(first.splits, second.splits, rtol=0, atol=0)


def test_no_encoded_row_comes_twice_though_the_files_repeat_rows(tmp_path):
    twins = [[*row[:2], "unheard-of", *row[3:]] for row in ROWS if row[41] != "normal"]
    loaded = data.load(write(tmp_path, ROWS + twins), SIZES)
    rows = torch.cat([rows for split in loaded.splits.values() for rows in split.values()])
    assert len(rows) == len(rows.unique(dim=0)) == len(ROWS) - COUNTS["rare"]
    assert loaded.attacks == ["scan", "flood", "guess"]
    assert [len(rows) for rows in loaded.splits["test"].values()] == [32, 8, 8, 8]
    assert [len(rows) for rows in loaded.splits["validation"].values()] == [20, 5, 5, 5]


def test_a_row_with_two_labels_is_left_out(tmp_path):
    write(tmp_path, [*ROWS, [*ROWS[0][:41], "other", 21]])
    by_label = data.pool(tmp_path / name for name in data.FILES)
    assert {label: len(rows) for label, rows in by_label.items()} == COUNTS | {
        ROWS[0][41]: COUNTS[ROWS[0][41]] - 1
    }


def test_the_last_column_is_no_feature(traffic, tmp_path):
    write(tmp_path, [[*row[:42], index] for index, row in enumerate(ROWS)])
    assert_same(data.load(tmp_path, SIZES), traffic)


def test_a_byte_order_mark_crlf_and_blank_lines_change_nothing(traffic, tmp_path):
    write(tmp_path, ROWS, start="\ufeff", end="\r\n\r\n")
    assert_same(data.load(tmp_path, SIZES), traffic)


def test_only_normal_training_rows_decide_the_encoding(traffic):
    train = traffic.splits["train"]
    assert train["normal"].mean(0).abs().max() < 1e-5
    assert train["normal"].std(0, correction=0).max() == pytest.approx(1)
    # One protocol, two services and one flag each have a further code for all other values.
    assert train["scan"].shape[1] == 38 + 2 + 3 + 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        (b"plain", "Not a gzipped file"),
        (packed(ROWS)[:-9], "ended before"),
        (gzip.compress(b"\xff"), "can't decode"),
        (packed([]), "it has no rows"),
        (packed([ROWS[0], ROWS[1][:42]]), "row 2 has 42 columns"),
        (packed([["duration", *ROWS[0][1:]]]), "row 1: could not convert .* 'duration'"),
        (packed([["nan", *ROWS[0][1:]]]), "row 1 has a number that is negative or not finite"),
        (packed([[-1, *ROWS[0][1:]]]), "row 1 has a number that is negative or not finite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_one_line_with_its_cause(content, cause, folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "data") / data.FILES[1]
    path.unlink()
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=rf"^attacks: cannot read .*test.csv.gz: .*{cause}.*$"):
        launch(path.parent, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--waves=5", "4 kinds of attack; 5 are needed"),
        ("--examples=46", "58 distinct rows of guess; 59 are needed"),
        ("--normal=63", "240 distinct rows of normal; 241 are needed"),
    ],
)
def test_too_few_rows_are_one_line_with_the_numbers(flag, cause, folder, tmp_path):
    with pytest.raises(SystemExit, match=rf"^attacks: .* has {cause}$"):
        launch(folder, tmp_path, flag)


def test_each_seed_has_its_own_order_and_no_row_comes_in_two_waves(traffic):
    orders, known = set(), torch.cat(list(traffic.splits["train"].values()))
    for seed in study.Options().seeds:
        torch.manual_seed(seed)
        waves = run.draw_waves(traffic, SIZES)
        orders.add(tuple(waves))
        rows = torch.cat([wave.rows() for wave in waves.values()])
        assert len(rows.unique(dim=0)) == 3 * (40 + 60)
        assert len(torch.cat([known, rows]).unique(dim=0)) == len(known)
    assert len(orders) == 3


def test_average_precision_is_scikit_learns_also_with_ties():
    attacks, normal = torch.randint(3, 12, (30,)).float(), torch.randint(8, (200,)).float()
    expected = average_precision_score([1] * 30 + [0] * 200, torch.cat([attacks, normal]))
    assert run.average_precision(attacks, normal) == pytest.approx(expected)
    assert run.average_precision(attacks * math.nan, normal) == 0


def test_the_fisher_matrix_is_the_expected_square_of_each_rows_gradient():
    model, rows = run.network(5, 4), torch.randn(6, 5)
    expected = [torch.zeros_like(weight) for weight in model.parameters()]
    for row in rows:
        for sign in (1, -1):
            chance = (sign * model(row)[0]).sigmoid()
            grads = torch.autograd.grad(chance.log(), list(model.parameters()))
            for total, grad in zip(expected, grads, strict=True):
                total += chance.detach() * grad.square() / len(rows)
    torch.testing.assert_close(methods.fisher(model, rows), expected)


@pytest.mark.parametrize(
    ("method", "knob"), [("EWC", 1e4), ("Replay", 0.1), ("AllData", 0), ("GPM", 0.9)]
)
def test_each_method_keeps_an_attack_that_plain_training_forgets(method, knob):
    # The second attack is the opposite of the first in one feature.
    shifts, normal = torch.tensor([[4.0, 0], [-4, 4]]) @ torch.eye(2, 8), torch.randn(200, 8)
    waves = [Wave(shift + torch.randn(100, 8) / 4, normal) for shift in shifts]

    def logits(recipe):
        torch.manual_seed(0)
        learner = methods.METHODS[recipe.method](run.network(8, 32), recipe, batch=32)
        for wave in waves:
            learner.learn(wave)
            yield learner.model(shifts)[:, 0].tolist()

    recipe = Recipe(method, 1e-2, 60, knob, buffer=5)
    _, (forgotten, _) = logits(replace(recipe, method="Plain"))
    (_, unknown), (kept, learnt) = logits(recipe)
    assert forgotten < 0 < kept
    assert learnt > unknown + 1


@pytest.mark.parametrize(
    ("title", "rows", "privacy"),
    [
        ("GPM", 40, {}),
        ("GPM, recording all traffic", 100, {}),
        ("GPM at ε = 8", 40, {"epsilon": 8, "delta": 1e-6}),
        ("GPM at ε = 3", 40, {"epsilon": 3, "delta": 1e-6}),
        ("GPM at ε = 1", 40, {"epsilon": 1, "delta": 1e-6}),
    ],
)
def test_every_recording_gets_its_rows_and_its_epsilon(title, rows, privacy, traffic, monkeypatch):
    calls = []
    monkeypatch.setattr(
        gpm_fast.GPM, "consolidate", lambda _, b, **given: calls.append((len(torch.cat(b)), given))
    )
    recipe, _ = study.contenders(study.Options(steps=1))[title]
    learner = methods.METHODS[recipe.method](run.network(45, 16), recipe, batch=8)
    for wave in run.draw_waves(traffic, SIZES).values():
        learner.learn(wave)
    assert calls == 3 * [(rows, privacy | {"progress": False})]


def test_the_search_climbs_to_the_peak_and_spends_all_its_trials():
    first, grid = study.contenders(study.Options())["EWC"]

    def score(recipe):
        return -abs(math.log(recipe.rate / 1e-3)) - abs(math.log(recipe.knob / 1e4))

    tried = search.search(first, grid, score, trials=16)
    best = next(iter(tried))
    assert (len(tried), best.rate, best.knob) == (16, 1e-3, 1e4)
    assert search.is_surrounded(best, grid, tried)
    early = search.search(first, grid, score, trials=3)
    assert not search.is_surrounded(next(iter(early)), grid, early)


def test_the_methods_get_equal_trials_and_only_the_winners_are_tested(finished):
    out, summary = finished
    runs = [json.loads(line) for line in (out / "attacks/runs.jsonl").read_text().splitlines()]
    assert [one["settings"]["split"] for one in runs].count("validation") == 7 * 2
    for title, row in summary["test"].items():
        tried = summary["validation"][title]
        assert len(tried) == 2
        assert row["recipe"].items() <= max(tried, key=lambda trial: trial["precision"]).items()
        assert len(row["passes"]) == (4 if "ε" in title else 2)
    assert summary["share_of_attacks"] == 8 / (8 + 32)
    assert (out / "attacks/plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_summary_says_what_each_method_keeps(finished):
    rows = finished[1]["test"]
    assert [title for title, row in rows.items() if row["keeps_rows"]] == ["replay", "all data"]
    weights = sum(weight.numel() for weight in run.network(45, 16).parameters())
    numbers = {"plain": 0, "EWC": weights, "replay": 3 * 10 * 45, "all data": 3 * 100 * 45}
    assert {title: rows[title]["bytes_stored"] / 4 for title in numbers} == numbers


def test_the_two_ways_of_recording_are_compared_at_one_recipe(finished):
    rows = [finished[1]["recordings"][title] for title in ("attacks", "all traffic")]
    assert rows[0]["recipe"] | {"method": "GPMOnAll"} == rows[1]["recipe"]
    some, every = (row["coverage"] for row in rows)
    assert some["attacks"]["first"] > some["all traffic"]["first"]
    assert every["normal traffic"]["first"] > some["normal traffic"]["first"]


def test_a_finished_study_computes_nothing_again(finished, folder, monkeypatch):
    out, summary = finished
    monkeypatch.setattr(study, "run", lambda *_: pytest.fail("a run was repeated"))
    assert launch(folder, out)["test"] == summary["test"]


def test_the_manual_gives_the_stored_scores():
    def text_of(path):
        return " ".join((ROOT / path).read_text(encoding="utf-8").split())

    rows = json.loads(text_of("bench/results/studies/attacks/summary.json"))["test"]
    for title, row in rows.items():
        cells = title, plus_minus(row["precision"], 3), f"{row['bytes_stored'] / 1000:,.0f}"
        assert f"| {' | '.join(cells)} |" in text_of("docs/studies.md")
    score = {title: f"{row['precision']['mean']:.2f}" for title, row in rows.items()}
    assert (
        f"precision of {score['GPM']}, as replay does, plain fine-tuning {score['plain']}, and "
        f"keeping all data {score['all data']}. With `epsilon=3.0, delta=1e-6` it keeps "
        f"{score['GPM at ε = 3']}."
    ) in text_of("README.md")
    assert score["replay"] == score["GPM"]
