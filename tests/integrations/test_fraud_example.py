"""The example that learns waves of fraud."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT
from support.privacy import seeded_noise

from gpm_fast import CoverageWarning

pytestmark = pytest.mark.host
EXAMPLE = ROOT / "examples/fraud_waves.py"


@pytest.mark.slow
def test_gpm_keeps_the_scams_that_plain_fine_tuning_forgets_and_nothing_warns(tmp_path):
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert not any(tmp_path.iterdir())
    rows = (re.split("  +", line) for line in done.stdout.splitlines()[-6:])
    table = {name: list(map(float, cells)) for name, *cells in rows}
    plain_learned, gpm_learned, plain_kept, gpm_kept = table["mean"]
    assert plain_learned > 0.8
    assert gpm_learned > 0.65
    assert gpm_kept > plain_kept + 0.2
    plain, gpm = table["card testing returns"]
    assert gpm > plain + 0.25


@pytest.mark.filterwarnings("ignore:.*promises next to nothing")
@pytest.mark.parametrize(
    "options", [[], ["--epsilon=1000", "--frauds=1000"]], ids=["exact", "private"]
)
def test_a_later_wave_trains_only_its_own_payees(tmp_path, monkeypatch, options):
    main = runpy.run_path(str(EXAMPLE))["main"]
    example = main.__globals__
    example.update(STEPS=4, HONEST=100)
    for wave in range(2):
        command = [str(EXAMPLE), f"--wave={wave}", f"--folder={tmp_path}", *options]
        monkeypatch.setattr(sys, "argv", command)
        main()
    before, after = (load_file(tmp_path / f"GPM-{n}/model.safetensors") for n in range(2))
    changed = (before["payee.weight"] != after["payee.weight"]).any(dim=1)
    assert torch.where(changed)[0].tolist() == list(example["new_payees"](1))


def test_too_few_frauds_for_a_private_memory_give_a_warning(tmp_path, monkeypatch):
    command = [str(EXAMPLE), "--wave=0", f"--folder={tmp_path}", "--epsilon=3"]
    monkeypatch.setattr(sys, "argv", command)
    with seeded_noise(), pytest.warns(CoverageWarning, match="the noise leaves too little"):
        runpy.run_path(str(EXAMPLE), run_name="__main__")
