"""Files as people save them give what the same rows in a list give, or an error with the place."""

import bz2
import csv
import gzip
import json
import random
import tracemalloc
import zipfile
from itertools import islice

import datasets
import pytest
from support import text
from support.text import BOS, chat, sequences

from gpm_fast.integrations import _examples
from gpm_fast.integrations._forms import Example
from gpm_fast.integrations.transformers import text_batches

pytestmark = pytest.mark.host

TEXTS = ['She said "é, 你"\nand left', "007", "NA", "2020-01-01"]
LINES = "".join(json.dumps({"text": own}, ensure_ascii=False) + "\n" for own in TEXTS)
TABLE = 'id,text\r\n1,"She said ""é, 你""\nand left"\r\n2,007\r\n\r\n3,\r\n4,NA\r\n5,2020-01-01\r\n'


def recorded(data, **options):
    letters = text.byte_tokenizer()
    return sorted(map(letters.decode, sequences(text_batches(letters, data, **options))))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSONL", LINES.encode()),
        ("a.ndjson", ("null\n\n" + LINES + "{}").replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.json", LINES.encode()),
        ("a.json", b"\n " + json.dumps([None, *TEXTS], indent=1).encode()),
        ("my rows [1].v2.jsonl", LINES.encode()),
        ("a.jsonl.GZ", gzip.compress(LINES.encode("utf-8-sig"))),
        ("a.CSV", TABLE.encode("utf-8-sig")),
        ("a.csv.bz2", bz2.compress(TABLE.encode("utf-8-sig"))),
        ("a.tsv", TABLE.replace(",", "\t").replace("é\t", "é,").encode()),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_each_format_gives_its_rows_as_they_are_written(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert recorded(str(tmp_path / name)) == sorted(TEXTS)


def test_a_file_may_mix_the_forms_of_its_rows(tmp_path):
    typed = [{"role": "user", "content": [{"type": "text", "text": "8"}]}]
    rows = [chat("7", "true"), {"messages": chat("9", "[1]")}, {"messages": typed}, "plain"]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
    assert recorded(tmp_path / "a.jsonl") == recorded(rows)
    (tmp_path / "a.json").write_text(json.dumps(rows[0]))
    assert recorded(tmp_path / "a.json") == ["<s> user 7 </s> assistant true </s> "]


def test_a_folder_and_any_collection_of_paths_give_their_files_text(tmp_path):
    (tmp_path / "more").mkdir()
    files = {"a.jsonl": LINES, "more/b.TXT": "one\r\n\r\ntwo", "empty.csv": "text\n", "c.txt": ""}
    files["LICENSE_agreements.jsonl"] = files.pop("a.jsonl")
    notes = dict.fromkeys(["readme.md", "LICENSE", "requirements.txt", ".DS_Store"], "About")
    for name, content in (files | notes).items():
        (tmp_path / name).write_bytes(content.encode())
    paths = [tmp_path / name for name in files]
    for data in (tmp_path, str(tmp_path), paths, {*map(str, paths)}, iter(paths)):
        assert recorded(data) == sorted([*TEXTS, "one\n\ntwo"])
    with pytest.raises(FileNotFoundError, match="a typo"):
        recorded([str(paths[0]), "a typo"])
    with pytest.raises(TypeError, match="paths holds None"):
        recorded([str(paths[0]), None])


@pytest.mark.parametrize("name", ["wiki.train.raw", "notes", "My Data/a.log", "a.txt.gz"])
def test_a_file_of_any_other_name_is_text(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "My Data").mkdir()
    content = "one\r\ntwo".encode("utf-8-sig")
    (tmp_path / name).write_bytes(gzip.compress(content) if "gz" in name else content)
    assert recorded(f"~/{name}") == ["one\ntwo"]


@pytest.mark.parametrize(
    "data",
    [
        "./My Dta",
        "My Dta/train",
        "données/train",
        r"C:\My Data\train",
        ["wikitext"],
        ["a/b", "a/c"],
    ],
)
def test_a_missing_path_is_never_recorded_as_its_name(data):
    with pytest.raises(FileNotFoundError, match="there is no file or folder"):
        recorded(data)


@pytest.mark.parametrize(
    "texts",
    [["example.org", "google.com"], ["Open config.json", "Summarise report.csv"], ["Hello"]],
)
def test_texts_that_mention_files_or_hosts_stay_texts(texts):
    assert recorded(texts) == texts


def test_each_file_of_an_archive_has_its_own_format_and_header(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.csv", "text,id\none,1\n")
        archive.writestr("b.csv", "id,text\n2,two\n")
        archive.writestr("c.jsonl", '"three"')
        archive.writestr("README.md", "About")
    assert recorded(tmp_path / "a.zip") == ["one", "three", "two"]
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("xl/sheet.xml", "<row>one</row>")
    with pytest.raises(ValueError, match=r"a\.xlsx.xl.sheet\.xml is none of"):
        recorded(tmp_path / "a.xlsx")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": chat("7", "8")[:1], "completion": chat("7", "8")[1:]},
        {"chosen": chat("7", "8"), "rejected": chat("7", "9")},
        {"text": "A loan", "chosen": 1, "rejected": 0},
    ],
)
def test_a_tables_cells_may_hold_chats_and_labels(tmp_path, row):
    cells = [own if isinstance(own, str) else json.dumps(own) for own in row.values()]
    with open(tmp_path / "a.csv", "w", newline="") as file:
        csv.writer(file).writerows([row, cells])
    assert recorded(tmp_path / "a.csv") == recorded([row]) != ["0", "1"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", b'"7"\n\n{"text"', r"a\.jsonl: line 3 is not JSON"),
        ("a.json", b'[\n"7",\n]', r"a\.json: not JSON: .*line [23]"),
        ("a.jsonl", b'"7"\n\n{"body": "8"}', r"a\.jsonl, line 3: .*\['body'\]"),
        ("a.json", b'["7", {"messages": 8}]', r"a\.json, row 2: a chat is 8"),
        ("a.jsonl", LINES.encode("utf-16"), r"a\.jsonl: not UTF-8"),
        ("a.csv", "text\ncafé".encode("cp1252"), r"a\.csv: not UTF-8"),
        ("a.csv", b"text\nhello, world\n", r"a\.csv: .*1 fields in line 2, saw 2"),
        ("a.csv", b"prompt;completion\n7;8\n", r"a\.csv, row 1: .*'prompt;completion'"),
        ("a.txt.gz", gzip.compress(LINES.encode())[:-20], r"a\.txt\.gz: .*ended before"),
        ("a.parquet", b"version https://git-lfs", r"a\.parquet: .*not a parquet file"),
        ("a.xlsb", b"\xd0\xcf\x11", r"a\.xlsb: not UTF-8"),
        ("a.tsv", b'text\tn\n"Good\t1\nBad"\t0\n', r"a\.tsv: a quote .* row 1 .*QUOTE_NONE"),
        ("a.csv", b"prompt,completion\n\"[{'role': 'user'}]\",7", r"a\.csv, row 1: a chat is"),
    ],
    ids=lambda own: own[:12] if isinstance(own, str) else "",
)
def test_an_error_gives_the_file_the_row_and_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises((TypeError, ValueError), match=cause):
        recorded(tmp_path / name)


def test_a_saved_dataset_is_refused_with_the_call_that_opens_it(tmp_path):
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk(tmp_path)
    with pytest.raises(ValueError, match="load_from_disk"):
        recorded(tmp_path)


@pytest.mark.parametrize("room", [1, 300, 10**6])
def test_a_stream_is_shuffled_whole_and_alike_whatever_room_there_is(room):
    rows = [Example("", "x" * random.Random(n).randrange(40) + str(n)) for n in range(200)]
    shuffled = [*_examples.in_random_order(lambda: rows, room, random.Random(0))]
    assert sorted(shuffled) == sorted(rows)
    assert shuffled == [*_examples.in_random_order(lambda: rows, 10**7, random.Random(0))]
    assert 70 < sum(map(rows.index, islice(shuffled, 30))) / 30 < 130


@pytest.mark.parametrize("form", ["a.txt", "a.jsonl", "one line.txt", "string"])
def test_a_long_sorted_text_is_sampled_throughout_and_only_that_is_tokenised(
    tmp_path, monkeypatch, form
):
    words, sizes, lines = text.tokenizer(), [], [f"{n} " * 20 for n in range(10, 40)]
    lines = [line for line in lines for _ in range(100)]
    lines = map(json.dumps, lines) if form == "a.jsonl" else lines
    (tmp_path / form).write_text(whole := ("" if "line" in form else "\n").join(lines))
    tokenise = type(words).__call__
    spy = lambda self, own, **options: sizes.append(len(own)) or tokenise(self, own, **options)  # noqa: E731
    monkeypatch.setattr(type(words), "__call__", spy)
    data = [whole] if form == "string" else tmp_path / form
    rows = sequences(text_batches(words, data, tokens=640, max_length=32))
    assert sum(map(len, rows)) == 640
    assert sum(sizes) < 64 * 640 < len(whole) / 4
    assert min(row[1] for row in rows) < 15 < 35 < max(row[1] for row in rows)
    everything = sequences(text_batches(words, data, tokens=None, max_length=512))
    assert sorted(t for row in everything for t in row if t != BOS) == sorted(
        [*range(10, 40)] * 2000
    )


@pytest.mark.parametrize(("suffix", "end"), [("txt", "\n"), ("txt", " "), ("jsonl", "\n")])
def test_memory_follows_the_budget_and_not_the_file(tmp_path, suffix, end):
    (path := tmp_path / f"a.{suffix}").write_text(('"' + "7 8 " * 1000 + '"' + end) * 4000)
    words = text.tokenizer()
    text_batches(words, path, tokens=1)  # Imports would count.
    tracemalloc.start()
    try:
        text_batches(words, path, tokens=1000)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
