"""The autotuner by itself, on candidates whose checks and times are scripted."""

import json
import time

import pytest
import torch

from gpm_fast import GPMWarning, _timing
from gpm_fast._backends import autotune, registry
from gpm_fast._backends.autotune import Autotuner, Candidate
from gpm_fast._backends.interface import BackendBrokenError

pytestmark = pytest.mark.host
CPU = torch.device("cpu")


class Field:
    """Candidates by name. Each takes the given seconds, or its check raises the given error."""

    def __init__(self, **outcomes):
        self.outcomes, self.checked, self.timed = outcomes, [], []

    def fastest(self, tuner=None, key="key", kernel="", attempt=0):
        """Without a tuner it takes a new one, as a new process does."""
        candidates = {n: Candidate(n + kernel, lambda n=n: self._check(n)) for n in self.outcomes}
        return (tuner or Autotuner(CPU, "tests")).fastest(key, candidates, attempt=attempt)

    def _check(self, name):
        self.checked.append(name)
        if isinstance(self.outcomes[name], Exception):
            raise self.outcomes[name]
        return lambda: self.timed.append(name) or self.outcomes[name]


@pytest.fixture
def scripted_clock(monkeypatch):
    monkeypatch.setattr(_timing, "seconds", lambda step, device: step())


@pytest.fixture
def one_store(monkeypatch):
    """Each autotuner stands for one process of a job."""
    store = torch.distributed.HashStore()
    monkeypatch.setattr("gpm_fast._distributed.group._store", lambda: store)
    monkeypatch.setattr(autotune, "is_distributed", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda: 3)


def test_the_real_clock_decides():
    steps = {"fused": lambda: time.sleep(0.05), "three steps": lambda: None}
    candidates = {name: Candidate(name, lambda step=step: step) for name, step in steps.items()}
    name, reason = Autotuner(CPU, "the whole step").fastest("key", candidates, "three steps")
    assert name == "three steps"
    assert reason.startswith("checked, and fastest [three steps ")


@pytest.mark.usefixtures("scripted_clock")
class TestWithAScriptedClock:
    @pytest.mark.parametrize(("other", "winner"), [(0.94, "torch"), (0.98, "cpu"), (1.5, "cpu")])
    def test_the_preferred_candidate_loses_only_to_a_clear_lead(self, other, winner):
        assert Field(cpu=1.0, torch=other).fastest()[0] == winner

    def test_a_hopeless_candidate_is_timed_only_briefly(self):
        field = Field(torch=0.001, triton=0.01)
        field.fastest()
        assert field.timed.count("triton") == 2 < field.timed.count("torch")

    def test_a_key_is_tuned_once_in_a_process(self):
        field, tuner = Field(cuda=1.0, torch=2.0), Autotuner(CPU, "tests")
        assert field.fastest(tuner) == field.fastest(tuner)
        assert field.checked == ["cuda", "torch"]

    def test_a_faulty_candidate_gives_one_warning_and_wins_nothing_more(self):
        field, tuner = Field(cuda=1.0, triton=2.0, torch=3.0), Autotuner(CPU, "tests")
        assert field.fastest(tuner, "first")[0] == "cuda"
        field.outcomes["cuda"] = RuntimeError("no kernel image")
        with pytest.warns(GPMWarning, match="'cuda' is not used for tests.*no kernel") as caught:
            answers = [field.fastest(tuner, key) for key in ("second", "third", "first")]
        assert len(caught) == 1
        assert all(name == "triton" and why.endswith("; cuda failed") for name, why in answers)

    def test_it_raises_if_no_candidate_is_sound(self):
        field = Field(cuda=ArithmeticError(), torch=ArithmeticError())
        with pytest.warns(GPMWarning), pytest.raises(RuntimeError, match="no kernel for tests"):
            field.fastest()

    def test_without_memory_the_fallback_serves_and_no_kernel_is_blamed(self):
        field, tuner = Field(cuda=torch.OutOfMemoryError(), torch=2.0), Autotuner(CPU, "tests")
        assert field.fastest(tuner) == ("torch", autotune.NO_MEMORY)
        field.outcomes["cuda"] = 1.0
        assert field.fastest(tuner)[0] == "cuda"

    def test_the_rule_takes_the_first_sound_candidate(self, deterministic, cache_folder):
        field = Field(cuda=RuntimeError(), triton=9.0, torch=1.0)
        with pytest.warns(GPMWarning):
            name, reason = field.fastest()
        assert name == "triton"
        assert "by rule" in reason
        assert not field.timed
        assert not cache_folder.exists()

    def test_a_later_process_checks_the_cached_winner_and_times_nothing(self):
        Field(cuda=1.0, triton=2.0, torch=3.0).fastest()
        later = Field(cuda=9.0, triton=2.0, torch=3.0)
        assert "fastest in an earlier run [cuda" in later.fastest()[1]
        assert (later.checked, later.timed) == (["cuda"], [])
        with pytest.warns(GPMWarning, match="'cuda' is not used"):
            assert Field(cuda=RuntimeError(), triton=2.0, torch=3.0).fastest()[0] == "triton"

    def test_of_two_runs_that_time_at_once_the_first_to_finish_decides(self):
        def check_while_another_run_finishes():
            Field(cuda=2.0, torch=1.0).fastest()
            return lambda: 1.0

        candidates = {
            "cuda": Candidate("cuda", check_while_another_run_finishes),
            "torch": Candidate("torch", lambda: lambda: 2.0),
        }
        assert Autotuner(CPU, "tests").fastest("key", candidates)[0] == "torch"

    def test_other_kernels_and_versions_are_timed_anew(self, monkeypatch, cache_folder):
        Field(cuda=1.0, torch=2.0).fastest()
        assert Field(cuda=3.0, torch=2.0).fastest(kernel=" with other tiles")[0] == "torch"
        monkeypatch.setattr(torch, "__version__", "9.9")
        assert Field(cuda=3.0, torch=2.0).fastest()[0] == "torch"
        versions = [json.loads(path.read_text())["versions"] for path in cache_folder.iterdir()]
        assert len({found["torch"] for found in versions}) == 2

    @pytest.mark.parametrize(
        "damage",
        [
            lambda text: text[:40],
            lambda text: "[]",
            lambda text: "\x00\udcff",
            lambda text: "[" * 100_000,
            lambda text: '{"seconds": 3}',
            lambda text: text.replace('"cuda":', '"reference":'),
            lambda text: text.replace('"cuda": ', '"cuda": -'),
            lambda text: text.replace('"cuda":', '"cuda": null, "x":'),
        ],
    )
    def test_a_damaged_cache_is_replaced(self, cache_folder, damage):
        field = Field(cuda=1.0, torch=2.0)
        field.fastest()
        [path] = cache_folder.iterdir()
        path.write_text(damage(path.read_text()), errors="surrogateescape")
        assert ["earlier run" in field.fastest()[1] for _ in range(2)] == [False, True]

    def test_an_unwritable_cache_does_no_harm(self, cache_folder):
        cache_folder.write_text("a file where the folder should be")
        assert Field(cuda=1.0, torch=2.0).fastest()[0] == "cuda"

    def test_the_first_process_to_ask_answers_for_all(self, one_store):
        answer, other = Field(cuda=1.0, torch=2.0).fastest(), Field(cuda=2.0, torch=1.0)
        assert answer[0] == "cuda"
        assert answer[1].endswith("in process 3")
        assert other.fastest() == answer
        assert Field(cuda=torch.OutOfMemoryError(), torch=2.0).fastest(key="big")[0] == "torch"
        assert other.fastest(key="big")[0] == "torch"
        assert not other.checked

    def test_processes_agree_on_each_attempt_whichever_others_they_made(self, one_store):
        full, free = Field(cuda=torch.OutOfMemoryError(), torch=2.0), Field(cuda=1.0, torch=2.0)
        early, late = Autotuner(CPU, "tests"), Autotuner(CPU, "tests")
        assert full.fastest(early, attempt=2) == ("torch", autotune.NO_MEMORY)
        assert full.checked == ["cuda"]
        assert free.fastest(late, attempt=2) == ("torch", autotune.NO_MEMORY)
        assert free.fastest(early, attempt=3)[0] == "cuda"
        assert full.fastest(late, attempt=5)[0] == "cuda"
        assert [free.fastest(tuner, attempt=1)[0] for tuner in (early, late)] == ["torch"] * 2


def test_a_backend_that_does_not_load_warns_and_an_absent_one_does_not(monkeypatch):
    def broken(device):
        raise BackendBrokenError("the driver is too old")

    tuner = Autotuner(CPU, "tests")
    assert [backend.name for backend in tuner.load(["cuda", "torch"])] == ["torch"]
    monkeypatch.setitem(registry._FACTORIES, "cuda", broken)
    with pytest.warns(GPMWarning, match="driver is too old") as caught:
        assert [len(tuner.load(["cuda", "torch"])) for _ in range(2)] == [1, 1]
    assert len(caught) == 1
