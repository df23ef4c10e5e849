"""The manual's code runs, and what it says of the API and of its own pages is true."""

import doctest
import inspect
import json
import re
from functools import reduce

import plot_speed
import pytest
from support import ROOT

import gpm_fast
from gpm_fast.integrations import transformers

pytestmark = pytest.mark.host

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# `make gpu-check` generates one page of results, which is no part of the manual.
MANUAL = [page for page in PAGES if page.name != "gpu-results.md"]


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def test_the_manual_has_twelve_pages_and_the_readme_links_each():
    readme, *pages = MANUAL
    assert len(pages) == 12
    for page in pages:
        assert page.parent == ROOT / "docs"
        assert f"](docs/{page.name})" in text_of(readme)


def test_the_manual_has_at_most_15000_words():
    assert sum(len(text_of(page).split()) for page in MANUAL) <= 15_000


def test_the_quick_start_forgets_only_without_attach(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (code,) = re.findall(
        r"```python\n(import torch\nfrom torch .*?)```", text_of("README.md"), re.DOTALL
    )
    exec(code, {})
    assert f"# {capsys.readouterr().out.splitlines()[0]};" in code
    assert (tmp_path / "memory.safetensors").exists()
    with pytest.warns(gpm_fast.DriftWarning):
        exec(code.replace("gpm.attach(optimizer)", ""), plain := {})
    assert min(plain["losses"][:2]) > 0.3


def test_the_worked_example():
    outcome = doctest.testfile(ROOT / "docs/method.md", module_relative=False, encoding="utf-8")
    assert outcome.attempted
    assert not outcome.failed


def public_calls():
    names = [name for name in gpm_fast.__all__ if name != "reference" and "Warning" not in name]
    names += [f"reference.{name}" for name in gpm_fast.reference.__all__]
    for kind in (gpm_fast.GPM, gpm_fast.Projector, gpm_fast.BasisBuilder):
        names += [f"{kind.__name__}.{name}" for name in vars(kind) if not name.startswith("_")]
    found = {name: reduce(getattr, name.split("."), gpm_fast) for name in names}
    return {name: call for name, call in found.items() if callable(call)} | {
        name: getattr(transformers, name) for name in transformers.__all__
    }


def test_the_api_page_gives_every_signature():
    page = text_of("docs/api.md")
    for name, call in public_calls().items():
        given = inspect.signature(call).parameters.values()
        bare = inspect.Signature([p.replace(annotation=p.empty) for p in given if p.name != "self"])
        assert f"`{name}{bare}`".replace("'", '"') in page


def anchors_of(page):
    """Return the anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", re.sub(r"\]\([^)]*\)", "", prose), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text_of(page)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_the_speed_page_gives_the_times_of_the_files_that_it_links():
    timed = {}
    for name in re.findall(r"bench/results/[\w-]+\.json", page := text_of("docs/speed.md")):
        results = json.loads(text_of(name))
        for row in [*results["rows"], *results.get("step_rows", [])]:
            if isinstance(row, dict):
                timed[row["workload"], f"{1000 * row['seconds']:.2f}"] = row
    shown = re.findall(r"\| ([a-z]\w*-\S+) \| ([\d.]+) \| ([\d.]+)× \|", page)
    assert shown
    for workload, milliseconds, speed_up in shown:
        row = timed[workload, milliseconds]
        peer = row["peer_seconds"]
        if isinstance(peer, dict):  # Some of the contenders are this package's own.
            own = ("attach", "project_", "gpm_fast.AdamW")
            peer = min(time for name, time in peer.items() if name not in own)
        assert speed_up == f"{peer / row['seconds']:.2f}"


def test_the_readmes_figures_for_a_gpu_are_those_of_its_page():
    page, readme = text_of("docs/gpu-results.md"), text_of("README.md")

    def figure(case, against):
        return re.search(rf"\| {case} \| default \|.*? ([\d.]+×) the {against}", page)[1]

    for model in ("llama8b", "step-llama8b/8"):
        speed_ups = (figure(f"{model}-bf16-k{rank}", "speed") for rank in (16, 128))
        assert f"| {' | '.join(speed_ups)} |" in readme
    assert f"takes {figure('step-llama8b/8-bf16-k128-rows', 'time')} the time" in readme


def test_the_costs_under_zero_are_those_of_their_file():
    rows = json.loads(text_of("bench/results/zero-step.json"))["rows"]
    for stage, times in rows.items():
        (plain, *protected), cells = times.values(), [stage]
        for part, seconds in plain.items():
            cells += [f"{seconds:.2f}", ", ".join(f"{t[part] / seconds:.2f}×" for t in protected)]
        assert f"| {' | '.join(cells)} |" in text_of("docs/speed.md")
    assert list(rows) == ["1", "2", "3"]


def test_the_costs_of_a_private_recording_are_those_of_their_file():
    rows = json.loads(text_of("bench/results/private-recording.json"))["rows"]
    costs = [times["private"] / times["plain"] for caps in rows.values() for times in caps.values()]
    assert f"{min(costs):.2f}× to {max(costs):.2f}×" in text_of("docs/speed.md")


def test_the_losses_on_chats_are_those_of_their_file():
    rows = json.loads(text_of("bench/results/chats.json"))["rows"]
    columns = ("new answers", "us_inaugural.txt", "own text")
    measured = {" | ".join(f"{row[column]:.3f}" for column in columns) for row in rows}
    shown = re.findall(r"\| (?:fp32|bf16|QLoRA), \w+ \|.*?\| (.*) \|", text_of("docs/studies.md"))
    assert shown
    assert set(shown) <= measured


def test_the_speed_plot_compares_with_the_fastest_peer():
    row = {"workload": "w", "seconds": 2, "peer_seconds": {"a": 8, "b": 6, "project_": 2}}
    assert plot_speed.speed_ups({"rows": [row]}) == {"w": 3}
    results = json.loads(text_of("bench/results/cpu.json"))
    assert len(plot_speed.draw(results).axes[0].patches) == len(results["rows"])
