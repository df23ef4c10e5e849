"""`GPM(rebalance=True)`, `weight=` and `shrink`. Here an unexpected warning is an error."""

import re
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from support import ROOT, models, random_basis, same_bits
from support.bases import assert_orthonormal, assert_same_span, share
from support.ranks import assert_same_on_all_ranks, on_ranks
from torch import nn

import gpm_fast
from gpm_fast import CoverageWarning, reference

GPM = partial(gpm_fast.GPM, normalize=False)  # The samples' sizes set their energies here.
WIDTH, RANK = 168, 10  # so that the streaming methods really sketch
METHODS = ["exact", "randomized", "incremental"]
may_lose_tasks = pytest.mark.filterwarnings("ignore:.*lost over half")


class Pair(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.q, self.k = nn.Linear(width, 4, bias=False), nn.Linear(width, 4, bias=False)

    def forward(self, x):
        return self.q(x) + self.k(x)


def task(decay=0.6, rank=24, width=WIDTH):
    return (torch.randn(300, rank) * decay ** torch.arange(rank)) @ random_basis(width, rank).T


def along(*axes):
    """Return samples on these axes, each with a quarter of the energy of the one before."""
    draws = torch.randn(200, len(axes), generator=torch.Generator().manual_seed(0))
    mixes = torch.linalg.qr(draws).Q  # The samples differ, and keep the axes' energies.
    return mixes @ (torch.eye(WIDTH)[list(axes)] * 0.5 ** torch.arange(len(axes))[:, None])


def record(gpm, x, **options):
    gpm.consolidate([x], progress=False, **options)


def axes_of(gpm, name="q"):
    return sorted(gpm.bases[name].abs().argmax(dim=0).tolist())


def coverage(gpm, x):
    return gpm.coverage([x], progress=False)["q"]


def estimates(gpm):
    """Return the estimate, on which the warning rests, of each task's protected share."""
    entry = gpm._protected.memory.entries["q"]
    return [entry.balance.estimated_share(task.recording) for task in entry.history]


def to_fp16(shares):
    return pytest.approx(shares, abs=torch.finfo(torch.float16).eps)


@pytest.mark.parametrize("method", METHODS)
def test_shared_layers_follow_the_reference_and_the_estimate_is_near_the_truth(method):
    gpm = GPM(Pair(), threshold=0.9999, max_rank=RANK, method=method, rebalance=True)
    tasks, weights = [task(), 1e6 * task(), task()], [3, 1, 0.5]
    basis, energies = torch.empty(WIDTH, 0), torch.empty(0)
    for at, x in enumerate(tasks):
        record(gpm, x, weight=weights[at])
        options = {"max_rank": RANK, "weight": weights[at] / (sum(weights[:at]) or 1)}
        basis, energies = reference.rebalance(x, basis, energies, threshold=0.9999, **options)
    assert gpm.bases["q"] is gpm.bases["k"]
    assert torch.allclose(gpm.bases["q"] @ gpm.bases["q"].T, basis @ basis.T, atol=1e-3)
    assert estimates(gpm) == pytest.approx([coverage(gpm, x) for x in tasks], abs=0.02)
    assert min(estimates(gpm)) > 0.5


@pytest.mark.parametrize(("weight", "axes"), [(1, [0, 1, 3, 4]), (20, [0, 1, 2, 3])])
@pytest.mark.parametrize("rebalance", [False, True])
def test_weight_decides_what_stays(rebalance, weight, axes):
    gpm = GPM(Pair(), threshold=1.0, max_rank=4 if rebalance else None, rebalance=rebalance)
    record(gpm, along(0, 1, 2), weight=weight)
    record(gpm, along(3, 4, 5))
    gpm.shrink(4)
    assert axes_of(gpm) == axes
    assert gpm.bases["q"] is gpm.bases["k"]
    true_shares = [share(along(*own), gpm.bases["q"]) for own in ((0, 1, 2), (3, 4, 5))]
    assert estimates(gpm) == to_fp16(true_shares)


def test_shrink_by_name_frees_directions_and_the_rest_stays_protected():
    model = Pair()
    gpm = GPM(model, threshold=1.0)
    record(gpm, along(0, 1, 2))
    gpm.attach(optimizer := torch.optim.AdamW(model.parameters(), 0.1))
    gpm.shrink({"q": 1})
    assert (axes_of(gpm, "q"), axes_of(gpm, "k")) == ([0], [0, 1, 2])
    before = model.q.weight.detach().clone()
    model(torch.ones(WIDTH)).sum().backward()
    optimizer.step()
    assert ((model.q.weight - before)[0, :3].abs() > 1e-3).tolist() == [False, True, True]
    assert max(gpm.verify().values()) < 1e-5


def test_a_task_that_falls_far_warns_once():
    gpm = GPM(Pair(), threshold=1.0, max_rank=2, rebalance=True)
    record(gpm, along(0, 1))
    with pytest.warns(CoverageWarning, match=r"recording 1 in .*, 0% .* where 100% was") as caught:
        record(gpm, along(2, 3), weight=10)
    assert len(caught) == 1
    assert coverage(gpm, along(0, 1)) < 1e-6
    record(gpm, along(2, 3))
    with pytest.warns(CoverageWarning, match="lost over half"):
        gpm.shrink(0)
    record(gpm, along(5))
    assert estimates(gpm) == pytest.approx([0, 0, 0, 1], abs=1e-6)


def test_a_task_that_is_crowded_out_warns_and_rounding_is_not_counted_as_its_protection():
    gpm = GPM(Pair(), threshold=1.0, max_rank=2, rebalance=True)
    record(gpm, task(), weight=1e8)
    with pytest.warns(CoverageWarning, match="earlier tasks outweigh this one"):
        record(gpm, task())
    assert estimates(gpm)[1] == 0


def test_a_slow_loss_warns_but_a_basis_that_only_turns_does_not():
    gpm = GPM(Pair(), threshold=0.999, max_rank=RANK, rebalance=True)
    mixing = 0.96 ** torch.arange(WIDTH)[:, None] * random_basis(WIDTH, WIDTH)
    tasks = torch.randn(12, 300, WIDTH) @ mixing
    for x in tasks:
        record(gpm, x)
    layer = gpm.report().layers[0]
    assert layer.history[0].captured < 1.1 * coverage(gpm, tasks[0])
    with pytest.warns(CoverageWarning, match="lost over half"):  # noqa: PT031
        for _ in range(12):
            record(gpm, task(), weight=2)
    assert coverage(gpm, tasks[0]) < layer.history[0].captured / 2


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("overlap", "most_left"), [(0, 0.5), (0.3, 0.6), (3, 0.5)])
def test_the_warning_agrees_with_the_measured_coverage(method, overlap, most_left):
    """Tasks that share most of their energy lose little, and the others push each other out.

    The estimate misses what later tasks bring back, so a partial overlap warns somewhat early.
    """
    gpm = GPM(Pair(), threshold=0.999, max_rank=RANK, method=method, rebalance=True)
    common, tasks, named = task(), [], []
    for number in range(12):
        tasks.append(overlap * common + task())
        with warnings.catch_warnings(record=True, action="always") as caught:
            record(gpm, tasks[-1], weight=1.3**number)
        history = gpm.report().layers[0].history
        left = [coverage(gpm, x) / own.captured for x, own in zip(tasks, history, strict=True)]
        for warning in caught:
            named.append(int(re.search(r"of recording (\d+)", str(warning.message))[1]))
            assert left[named[-1] - 1] < most_left
        assert named or min(left) > 0.5
    assert bool(named) == (overlap < 1)


def test_a_recording_that_misses_a_layer_takes_nothing_from_it():
    model = Pair()
    gpm = GPM(model, threshold=1.0, max_rank=2, rebalance=True)
    record(gpm, along(0, 1))
    with pytest.warns(CoverageWarning, match="no input"):
        record(gpm, along(0, 1), forward=model.k, weight=1000)
    with pytest.warns(CoverageWarning, match="earlier tasks outweigh this one"):
        record(gpm, along(2, 3))
    assert (axes_of(gpm, "q"), axes_of(gpm, "k")) == ([0, 2], [0, 1])
    assert estimates(gpm) == to_fp16([0.8, None, 0.8])


@may_lose_tasks
def test_200_tasks_keep_the_size_and_a_resumed_memory_goes_on_bit_for_bit(tmp_path):
    model, options = Pair(32), {"threshold": 0.999, "max_rank": RANK, "rebalance": True}
    gpm, common, sizes = GPM(model, **options), task(0.8, width=32), []
    for number in range(1, 201):
        record(gpm, common + task(0.8, width=32))
        if number in (20, 200):
            gpm.save(tmp_path / "memory")
            sizes.append({key: t.numel() for key, t in load_file(tmp_path / "memory").items()})
    assert sizes[0]["basis.0"] == sizes[1]["basis.0"] == 32 * RANK
    assert sizes[0]["energies.0"] == sizes[1]["energies.0"] == RANK
    assert sizes[1]["energies.0.tasks"] == 200 * RANK
    assert_orthonormal(gpm.bases["q"])
    (resumed := GPM(model, **options)).load(tmp_path / "memory")
    for each in (gpm, resumed):
        record(each, common, weight=2)
    assert same_bits(gpm.bases["q"], resumed.bases["q"])
    assert gpm.report().to_dict() == resumed.report().to_dict()
    assert estimates(gpm) == estimates(resumed)


@pytest.mark.parametrize("appends_first", [False, True])
def test_an_import_gets_energies_by_the_stated_rule_and_warns_at_its_first_cut(appends_first):
    source, gpm = GPM(model := Pair(), threshold=1.0), GPM(model, 1.0, 3, rebalance=True)
    source.import_bases([torch.eye(WIDTH)[:, :3]] * 2)
    if appends_first:
        record(source, along(0))
    gpm.load_state_dict(source.state_dict())
    with pytest.warns(CoverageWarning, match="without energies") as caught:
        record(gpm, along(7))
    assert (len(caught), axes_of(gpm)) == (1, [0, 1, 7])
    energies = gpm.state_dict()["tensors"]["energies.0"] * (2 + appends_first)
    assert sorted(energies.tolist()) == pytest.approx(sorted([6 / 11 + appends_first, 3 / 11, 1]))
    assert estimates(gpm)[0] is None
    record(gpm, along(7))


def test_a_file_of_version_1_opens_whole_and_can_shrink():
    layers = {"q": nn.Linear(8, 3), "k": nn.Linear(8, 3), "conv": nn.Conv1d(2, 3, 3)}
    gpm = GPM(nn.ModuleDict(layers | {"head": nn.Linear(8, 2)}), max_rank=2, rebalance=True)
    gpm.load(ROOT / "tests/data/memory_v1.safetensors")
    whole = gpm.bases["q"]
    assert whole.shape == (8, 6)
    assert [own.captured for own in gpm.report().layers[0].history] == [1, 1]
    with pytest.warns(CoverageWarning, match="q, k: .* without energies"):
        gpm.shrink(2)
    assert same_bits(gpm.bases["q"], whole[:, [0, 3]])  # the first of each recording


@pytest.mark.parametrize("version", [2, 3])
def test_a_file_that_also_holds_bounds_keeps_its_energies_and_estimates(version):
    path = ROOT / f"tests/data/stack_v{version}.safetensors"
    (gpm := GPM(nn.Conv1d(6, 12, 2, groups=3, bias=False))).load(path)
    stored, state = load_file(path), gpm.state_dict()
    for key in ("energies.0", "energies.1", "energies.2"):
        assert state["energies"][key] == {"weight": 1.0, "guessed": False, "tasks": [[1, 2]]}
        assert same_bits(state["tensors"][key], stored[key][:2])
        assert same_bits(state["tensors"][f"{key}.tasks"], stored[f"{key}.tasks"])


def test_bad_arguments_change_nothing():
    with pytest.raises(TypeError, match="rebalance is 'yes'"):
        GPM(Pair(), rebalance="yes")
    record(gpm := GPM(Pair()), along(0, 1))
    before = gpm.report().to_dict()
    for call, cause in [
        (lambda: record(gpm, along(2), weight=0), "weight is 0"),
        (lambda: record(gpm, along(2), weight="1"), "weight is '1'"),
        (lambda: record(gpm, along(2), forward=lambda _: gpm.shrink(1)), "cannot be nested"),
        (lambda: gpm.shrink(-1), "max_rank is -1"),
        (lambda: gpm.shrink(0.5), "max_rank is 0.5"),
        (lambda: gpm.shrink({"v": 1}), "'v' matches no"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=cause):
            call()
    assert gpm.report().to_dict() == before


@pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")
def test_lora_keeps_the_promise_after_a_rebalancing():
    import peft

    model, old = models.llama(), models.tokens(2, 4)
    gpm = GPM(model, threshold=1.0, max_rank=16, rebalance=True)
    for part in old.split(1):
        record(gpm, part)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    models.assert_promise(gpm, adapted, old, models.tokens(4, 6), rate=1e-2)
    with warnings.catch_warnings(action="ignore", category=CoverageWarning):
        record(gpm, new := models.tokens(1, 4))
        gpm.shrink(12)
        kept = models.evaluate(adapted, both := torch.cat([old, new]))
        gpm.attach(optimizer := torch.optim.AdamW(adapted.parameters(), 1e-2))
        adapted(models.tokens(4, 6)).logits.square().sum().backward()
        optimizer.step()
    assert torch.allclose(models.evaluate(adapted, both), kept, atol=1e-4)


@may_lose_tasks
@pytest.mark.parametrize("channels", [3, 30])
def test_each_member_of_a_stack_is_rebalanced_by_itself(channels):
    model = nn.Conv1d(4 * channels, 4, 3, groups=4, bias=False)
    gpm = GPM(model, threshold=0.9999, max_rank=3, rebalance=True)
    expected = [(torch.empty(3 * channels, 0), torch.empty(0))] * 4
    for weight in (1, 2):
        groups = [task(rank=5, width=3 * channels) for _ in expected]
        record(gpm, torch.cat(groups, dim=1).view(300, -1, 3), weight=weight)
        options = {"threshold": 0.9999, "max_rank": 3, "weight": weight}
        pairs = zip(groups, expected, strict=True)
        expected = [reference.rebalance(x, *old, **options) for x, old in pairs]
    for found, (basis, _) in zip(gpm.bases.values(), expected, strict=True):
        assert_same_span(found, basis)


@pytest.mark.slow
@pytest.mark.host
@on_ranks(2)
def test_two_processes_get_the_same_bits():
    for method in METHODS:
        gpm = GPM(Pair(), threshold=0.999, max_rank=RANK, method=method, rebalance=True)
        basis, energies = torch.empty(WIDTH, 0), torch.empty(0)
        for weight in (1, 2):
            x = task(rank=8)
            record(gpm, x.split(200)[dist.get_rank()], weight=weight)
            options = {"threshold": 0.999, "max_rank": RANK, "weight": weight}
            basis, energies = reference.rebalance(x, basis, energies, **options)
        assert_same_span(gpm.bases["q"], basis)
        gpm.shrink(7)
        assert_same_on_all_ranks([gpm.bases["q"], gpm.state_dict()["tensors"]["energies.0"]])
    with pytest.raises(ValueError, match="have max_rank 1 and 2"):
        gpm.shrink(1 + dist.get_rank())
    with pytest.raises(ValueError, match="have weight"):
        record(gpm, x, weight=1 + dist.get_rank())
