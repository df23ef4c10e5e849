"""The example that fine-tunes on chats, on a tiny model."""

import json
import re
import runpy
import sys

import pytest
from support import ROOT, models, text
from support.ranks import torchrun

pytestmark = pytest.mark.host
EXAMPLE = ROOT / "examples/fine_tune_on_chats.py"


def command(folder):
    model = models.llama(hidden_size=64, num_hidden_layers=1, initializer_range=0.2)
    model.bfloat16().save_pretrained(folder)
    text.tokenizer().save_pretrained(folder)
    chats = [{"messages": text.chat(f"{n} 8", "9 10")} for n in range(11, 31)]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    (folder / "old.txt").write_text("20 21 22 " * 9)
    options = ["--steps=4", "--held-out=4", "--recorded=300", "--checked=200", "--max-rank=56"]
    files = [folder, folder / "chats.jsonl", "--check", folder / "old.txt"]
    return [str(word) for word in (EXAMPLE, *files, *options, "--rates=0.02")]


def assert_learns_and_keeps(out):
    header, *lines = out.splitlines()[-10:]
    assert re.split("  +", header)[2:] == ["new answers", "old.txt", "own text"]
    rows = {
        name: list(map(float, cells)) for name, _, *cells in (re.split("  +", x) for x in lines)
    }
    for mode in ("full", "fp32", "QLoRA"):
        before, plain, protected = (rows[f"{mode}, {name}"] for name in ("before", "plain", "GPM"))
        assert max(plain[0], protected[0]) < before[0] - 0.1
        assert abs(protected[2] - before[2]) < abs(plain[2] - before[2]) / 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")
@pytest.mark.parametrize("rule", ["AdamW", "RowAdamW"])
def test_gpm_learns_the_chats_and_keeps_what_it_recorded(
    tmp_path, monkeypatch, capsys, fused_steps, rule
):
    monkeypatch.setattr(sys, "argv", command(tmp_path) + ["--rows"] * (rule == "RowAdamW"))
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    assert fused_steps.rules == {rule}
    out = capsys.readouterr().out
    assert re.search("^full, GPM .* The whole step is fused for all 8 ", out, re.MULTILINE)
    assert_learns_and_keeps(out)


@pytest.mark.slow
def test_it_does_so_under_zero_3_on_two_processes(tmp_path):
    done = torchrun(*command(tmp_path), "--deepspeed", ROOT / "examples/configs/zero3.json")
    assert "DriftWarning" not in done.stderr
    assert re.search("^full, GPM .* fused for none of the 8 ", done.stdout, re.MULTILINE)
    assert_learns_and_keeps(done.stdout)


@pytest.mark.parametrize("best", [1e-6, 1e-4, 3e-4, 1e-2])
def test_the_search_ends_at_a_rate_that_beats_its_neighbours(best):
    example, tried = runpy.run_path(str(EXAMPLE)), []
    rates = example["RATES"]

    def run(rate):
        tried.append(rate)
        return [abs(rates.index(rate) - rates.index(best))]

    assert example["best_rate"](run, rates, 3e-4) == (best, [0])
    assert {rate for rate in rates if abs(rates.index(rate) - rates.index(best)) <= 1} <= {*tried}
    assert len(tried) == len({*tried})
