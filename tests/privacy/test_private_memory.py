"""What a private recording protects, stores, says and refuses."""

import json
import re
import warnings

import pytest
import torch
from support import models, relative
from support.privacy import NO_NOISE, PRIVATE, assert_same_sums, low_rank, mlp, seeded_noise, sums
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from tqdm import tqdm

from gpm_fast import GPM, CoverageWarning, GPMWarning, PrivacyWarning
from gpm_fast._cli.main import main

LITTLE = "the noise leaves too little"


@pytest.fixture(autouse=True)
def _noise():
    with seeded_noise():
        yield


def unread():
    raise AssertionError("the data was read")
    yield


@pytest.mark.parametrize("settings", [{}, {"max_rank": 12}, {"max_rank": 28, "rebalance": False}])
def test_two_private_tasks_are_protected_and_the_report_knows_how_well(settings):
    model, tasks = mlp(), [low_rank(4000, rank=2) for _ in range(2)]
    gpm = GPM(model, **settings)
    for x in tasks:
        gpm.consolidate(x.split(500), **PRIVATE)
    first, last = (gpm.coverage([x], progress=False) for x in tasks)
    assert min(*first.values(), *last.values()) > 0.93
    for layer in gpm.report().layers:
        assert layer.captured == pytest.approx(last[layer.name], abs=0.02)
        assert layer.samples == pytest.approx(4000, abs=60)
    assert gpm.bases["0"].shape[1] == 4


def test_without_noise_rows_of_one_sample_give_the_plain_basis():
    model, x = mlp(), low_rank(300)
    plain, private = GPM(model), GPM(model)
    plain.consolidate([x], progress=False)
    private.consolidate([x], **NO_NOISE)
    for one, other in zip(plain.bases.values(), private.bases.values(), strict=True):
        assert (one @ one.T - other @ other.T).norm() < 1e-3


@pytest.mark.filterwarnings("ignore::gpm_fast.CapacityWarning", f"ignore:.*{LITTLE}")
@pytest.mark.parametrize("name", ["llama", "mixtral", "resnet"])
def test_training_keeps_the_outputs_on_what_was_recorded(name):
    make = (lambda: torch.randn(2, 3, 8, 8)) if name == "resnet" else lambda: models.tokens(2, 5)
    model, old = getattr(models, name)(), make()
    (gpm := GPM(model, threshold=1.0)).consolidate([old], **NO_NOISE | {"epsilon": 1e15})
    kept, optimizer = models.evaluate(model, old), torch.optim.AdamW(model.parameters(), 1e-3)
    gpm.attach(optimizer)
    start = models.evaluate(model, new := make())
    for _ in range(3):
        optimizer.zero_grad()
        models.call(model, new).square().sum().backward()
        optimizer.step()
    moved = relative(models.evaluate(model, new) - start, start)
    assert relative(models.evaluate(model, old) - kept, kept) < 0.01 * moved


@pytest.mark.parametrize(("rank", "decay"), [(5, 1.0), (70, 1.0), (400, 0.99)])
def test_a_cap_on_a_wide_layer_finds_the_directions_that_the_whole_spectrum_has(rank, decay):
    axes = torch.linalg.qr(torch.randn(1100, rank)).Q.T * decay ** torch.arange(rank)[:, None]
    layer, x, found = nn.Linear(1100, 1), torch.randn(3000, rank) @ axes, []
    for cap in (80, None):
        with seeded_noise():
            (gpm := GPM(layer, 1.0, cap)).consolidate([x], **PRIVATE | {"epsilon": 30})
        found.append(gpm.bases[""][:, :80])
    assert found[0].shape == found[1].shape == (1100, min(rank, 80))
    assert (x @ found[0]).norm() > 0.999 * (x @ found[1]).norm()


def test_the_same_task_again_adds_no_directions_of_noise():
    gpm, x = GPM(nn.Linear(64, 1), threshold=1.0), low_rank(2000, 64)
    for _ in range(4):
        gpm.consolidate([x], **PRIVATE)
    assert gpm.bases[""].shape[1] == 3


@pytest.mark.parametrize("rank", [2, 16])
@pytest.mark.parametrize("tokens", [1, 8])
def test_too_few_examples_warn_with_a_number_that_does(rank, tokens):
    model, mixing = mlp(), torch.linalg.qr(torch.randn(16, 16)).Q[:rank]
    with pytest.warns(CoverageWarning, match=f"0, 2: {LITTLE}") as caught:
        (gpm := GPM(model, 0.7)).consolidate([torch.randn(3, tokens, rank) @ mixing], **PRIVATE)
    assert [(layer.k, layer.captured) for layer in gpm.report().layers] == [(0, 0), (0, 0)]
    (warning,) = caught
    needed = int(re.search(r"about ([\d,]+) examples", str(warning.message))[1].replace(",", ""))
    assert 300 < needed < 2000
    GPM(model, 0.7).consolidate([torch.randn(needed, tokens, rank) @ mixing], **PRIVATE)


@pytest.mark.parametrize("settings", [{}, {"max_rank": 12}])
def test_a_recording_of_noise_leaves_the_earlier_memory_as_it_was(settings):
    gpm = GPM(mlp(), **settings)
    gpm.consolidate([low_rank(300, rank=2)], progress=False)
    before = dict(gpm.bases)
    with pytest.warns(CoverageWarning, match=LITTLE):
        gpm.consolidate([low_rank(2)], **PRIVATE)
    assert all(torch.equal(gpm.bases[name], basis) for name, basis in before.items())


def test_a_cap_that_is_reached_is_no_fault_of_the_noise():
    GPM(nn.Linear(16, 1), max_rank=2).consolidate([torch.randn(3000, 16)], **PRIVATE)


@pytest.mark.parametrize("name", ["mixtral", "llama"])
def test_nothing_but_the_noisy_sums_reaches_the_file_or_the_warnings(name, monkeypatch, tmp_path):
    """With the noisy numbers made equal, any other trace of the data would show."""
    monkeypatch.setattr(
        "gpm_fast._bases.private_sums.with_noise",
        lambda lower, _: (1e3 * 0.5 ** torch.arange(len(lower), dtype=lower.dtype)).diag(),
    )
    model, found = getattr(models, name)(), []
    for at, data in enumerate([torch.tensor([[7]]), torch.arange(3, 39).view(6, 6)]):
        noise = torch.tensor((100 - len(data)) / 15.4386)  # This makes the noisy count 100.
        monkeypatch.setattr("gpm_fast._recording.private.standard_normal", lambda _, n=noise: n)
        gpm = GPM(model, new_tokens=[30])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", GPMWarning)
            gpm.consolidate([data], **PRIVATE)
        gpm.save(path := tmp_path / str(at))
        content = sorted(path.read_bytes())  # The header's keys come in any order.
        found.append((content, gpm.report().table(), [str(w.message) for w in caught]))
    assert found[0] == found[1]


def test_the_memory_keeps_each_recordings_guarantee(tmp_path, capsys):
    gpm, x = GPM(mlp(), max_rank=12), low_rank(3000)
    gpm.consolidate([x], progress=False)
    assert "rivate" not in str(gpm.report())
    for epsilon in (3, 0.5, 3):
        gpm.consolidate([x], **PRIVATE | {"epsilon": epsilon})
    gpm.shrink(8)
    gpm.save(path := tmp_path / "memory", dtype=torch.bfloat16)
    main(["inspect", str(path)])
    gpm.load(path)
    gpm.load_state_dict(gpm.state_dict())
    for text in (capsys.readouterr().out, str(gpm.report())):
        assert "Not private: recording 1\n" in text
        assert "Private at ε = 3, δ = 1e-06: recordings 2, 4\n" in text
        assert "Private at ε = 0.5, δ = 1e-06: recording 3\n" in text
    main(["inspect", "--json", str(path)])
    stated = json.loads(capsys.readouterr().out)["privacy"]
    assert stated[1] == {"recording": 3, "epsilon": 0.5, "delta": 1e-6}
    state = gpm.state_dict()
    state["privacy"][0]["epsilon"] = -1.0
    with pytest.raises(ValueError, match="damaged: its privacy: epsilon is -1"):
        gpm.load_state_dict(state)


@pytest.mark.parametrize(
    ("epsilon", "delta", "error", "message"),
    [
        *((e, 1e-6, ValueError, "epsilon is") for e in (0, -1, torch.inf, torch.nan, 1e-9)),
        *((3, d, ValueError, "delta is") for d in (0, 1, -0.1, torch.nan, 1e6)),
        (None, 1e-6, ValueError, "epsilon is missing"),
        (3, None, ValueError, "delta is missing"),
        ("3", 1e-6, TypeError, "epsilon is '3'"),
        (True, 1e-6, TypeError, "epsilon is True"),
    ],
)
def test_senseless_parameters_are_refused_before_any_data_is_read(epsilon, delta, error, message):
    with pytest.raises(error, match=message):
        (gpm := GPM(mlp())).consolidate(unread(), epsilon=epsilon, delta=delta)
    assert not gpm.report().recordings


@pytest.mark.parametrize("loose", [{"epsilon": 100}, {"delta": 0.5}])
def test_a_promise_of_next_to_nothing_warns(loose):
    with pytest.warns(PrivacyWarning, match="promises next to nothing"):
        GPM(mlp()).consolidate([low_rank(2000)], **PRIVATE | loose)


def test_a_layer_that_is_too_wide_is_refused_before_any_data_is_read():
    model = nn.Sequential(nn.Linear(16, 400_000), nn.Linear(400_000, 1))
    with pytest.raises(ValueError, match=r"1 has d = 400,000.*1.28 TB.*past memory_budget"):
        GPM(model).consolidate(unread(), **PRIVATE)
    with pytest.raises(MemoryError, match=r"1 has d = 400,000.*does not fit"):
        GPM(model, method="exact").consolidate(unread(), **PRIVATE)
    (gpm := GPM(model, max_rank={"1": 0})).consolidate([low_rank(8)], **NO_NOISE)
    assert [basis.shape[1] for basis in gpm.bases.values()] == [3, 0]


def bypassing(always):
    class Model(nn.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return y @ self[2].weight if always or x.max() > 50 else y

    return Model(*mlp())


def drawing_loaders():
    x, weighted = torch.ones(4, 16), WeightedRandomSampler([1] * 4, 4)
    samplers = weighted, RandomSampler(x, num_samples=9), RandomSampler(x, num_samples=2), [0, 1, 0]
    yield from (DataLoader(x, 2, sampler=sampler) for sampler in samplers)
    yield DataLoader(x, batch_sampler=[[0, 1], [2, 0]])
    yield DataLoader(x, None, sampler=BatchSampler(weighted, 2, drop_last=False))
    yield tqdm(DataLoader(x, 2, sampler=weighted), disable=True)


def counting():
    model = mlp()
    model.register_buffer("seen", torch.zeros(()))
    model.register_forward_hook(lambda own, args, _: own.seen.add_(len(args[0])))
    return model


@pytest.mark.parametrize(
    ("make", "batches", "error", "message"),
    [
        (mlp, [], ValueError, "batches is empty"),
        (mlp, [torch.full((2, 16), torch.nan)], ValueError, "0: samples have a NaN"),
        (mlp, [(torch.ones(4, 16), torch.ones(3))], ValueError, "lengths 4 and 3"),
        (mlp, [object()], TypeError, "holds a object"),
        (mlp, ["text"], ValueError, "a str with no rows"),
        (counting, [torch.ones(4, 16)], ValueError, "seen: the model's calls change this tensor"),
        (
            lambda: nn.Sequential(nn.Embedding(9, 16, max_norm=1.0), mlp()),
            [torch.arange(8).view(4, 2)],
            ValueError,
            "0.weight: the model's calls change this tensor",
        ),
        (
            lambda: bypassing(always=False),
            [torch.ones(1, 16), torch.full((1, 16), 99.0)],
            ValueError,
            "2: only some examples",
        ),
        (
            lambda: nn.TransformerEncoderLayer(16, 2, 8),
            [torch.arange(320.0).view(5, 4, 16).sin()],
            ValueError,
            "takes a batch's first axis for the sequence",
        ),
        *((mlp, loader, ValueError, "needs each example once") for loader in drawing_loaders()),
    ],
)
def test_what_would_break_the_guarantee_is_refused_and_changes_nothing(
    make, batches, error, message
):
    with pytest.raises(error, match=message):
        (gpm := GPM(make())).consolidate(batches, **PRIVATE)
    assert not gpm.report().recordings


def test_a_weight_that_every_call_uses_elsewhere_is_held_still():
    with pytest.warns(CoverageWarning, match="2: the weight was not seen to only multiply"):
        (gpm := GPM(bypassing(always=True))).consolidate([low_rank(2000)], **PRIVATE)
    assert list(gpm.bases) == ["0"]


def test_batches_of_any_form_give_the_same_sums():
    model, x = mlp(), low_rank(11)
    expected, labelled = sums(model, [x]), TensorDataset(x, torch.arange(11))
    forms = [
        (DataLoader(labelled, 4, shuffle=True, drop_last=True), None),
        ([{"input": x, "names": [*"abcdefghijk"], "scale": 2}], None),
        ([x.numpy()], lambda batch: model(torch.from_numpy(batch))),
        ([[0, 1, 2, 3], [*range(4, 11)]], lambda batch: model(x[batch])),
        ([x[:0], x], None),
        (DataLoader(x, batch_sampler=[[0, 5], [*range(1, 5)], [*range(6, 11)]]), None),
    ]
    for batches, forward in forms:
        assert_same_sums(sums(model, batches, forward=forward), expected)
    with torch.inference_mode():
        assert_same_sums(sums(model, [x]), expected)
