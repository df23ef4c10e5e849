"""Rebalancing and the estimate of what it still protects, as seeded properties against fp64.

At this width and rank the streaming methods really sketch.
"""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import random_basis, same_bits
from support.bases import assert_orthonormal, assert_same_span, share

from gpm_fast import BasisBuilder, CoverageWarning, reference
from gpm_fast._bases import budget
from gpm_fast._bases.accumulator import Accumulator
from gpm_fast._bases.settings import Settings
from gpm_fast._memory.balance import Balance

each_method = pytest.mark.parametrize("method", ["exact", "randomized", "incremental"])
WIDTH, RANK = 168, 10
NONE = torch.empty(WIDTH, 0), torch.empty(0)


def task(count=400, decay=0.6, rank=24):
    return (torch.randn(count, rank) * decay ** torch.arange(rank)) @ random_basis(WIDTH, rank).T


def rebalanced(x, basis, energies, **options):
    builder = BasisBuilder(WIDTH, basis, energies=energies, **{"max_rank": RANK} | options)
    for part in x.split(300):
        builder.add(part)
    return builder.finish()


def weighted(basis, energies):
    return (basis.double() * energies) @ basis.double().T


def test_the_reference_is_the_stated_eigenproblem():
    old, energies, x = torch.eye(3)[:, :2], torch.tensor([0.7, 0.2]), torch.tensor([[0, 0, 5.0]])
    basis, found = reference.rebalance(x, old, energies, threshold=1.0, max_rank=2, weight=0.25)
    assert torch.allclose(basis.abs(), torch.eye(3)[:, [0, 2]])
    assert found.tolist() == pytest.approx([0.7 / 1.25, 0.25 / 1.25])
    # The threshold is a share of all weight, and not of the 0.92 that is left of it.
    ranks = [
        len(reference.rebalance(x, old, energies, threshold=t, weight=0.25)[1])
        for t in (0.76, 0.77)
    ]
    assert ranks == [2, 3]


@each_method
@settings(max_examples=15)
@given(
    seed=st.integers(0, 99),
    count=st.sampled_from([5, 400]),
    threshold=st.sampled_from([0.6, 0.97, 0.9999]),
    weight=st.sampled_from([0.1, 1, 30]),
)
def test_every_method_follows_the_reference(method, seed, count, threshold, weight):
    torch.manual_seed(seed)
    basis, energies = NONE
    for _ in range(3):
        x, options = task(count), {"threshold": threshold, "weight": weight, "max_rank": RANK}
        wanted = reference.rebalance(x, basis, energies, **options)
        result = rebalanced(x, basis, energies, method=method, **options)
        basis, energies = result.basis, result.energies
        assert basis.shape == wanted[0].shape
        assert basis.is_contiguous()
        assert torch.allclose(weighted(basis, energies), weighted(*wanted), atol=1e-4)
        assert result.captured <= share(x, basis) + 1e-6
        assert_orthonormal(basis)


@each_method
@pytest.mark.parametrize(("scale", "copies"), [(1e-20, 1), (3e20, 1), (1, 5)])
def test_the_scale_and_size_of_a_task_do_not_matter(method, scale, copies):
    first, x = rebalanced(task(), *NONE), task()
    plain, other = (
        rebalanced(samples, first.basis, first.energies, method=method)
        for samples in (x, scale * x.repeat(copies, 1))
    )
    assert_same_span(plain.basis, other.basis)
    assert torch.allclose(plain.energies, other.energies, atol=1e-5)


@each_method
def test_with_room_to_spare_threshold_one_protects_every_task_wholly(method):
    tasks, (basis, energies) = [task(decay=0.1, rank=3) for _ in range(3)], NONE
    for number, x in enumerate(tasks):
        options = {"method": method, "threshold": 1.0, "weight": 1 / max(1, number)}
        result = rebalanced(x, basis, energies, **options)
        basis, energies = result.basis, result.energies
    assert basis.shape[1] == 9
    assert all(reference.project(x.double(), basis).norm() < 1e-6 * x.norm() for x in tasks)


@each_method
def test_200_tasks_keep_the_rank_and_orthonormality(method):
    basis, energies = NONE
    for number in range(200):
        x = task(170 if number % 10 == 0 else 12, decay=0.9)
        result = rebalanced(
            x, basis, energies, method=method, weight=1 / max(1, number), threshold=0.999
        )
        basis, energies = result.basis, result.energies
        assert basis.shape[1] == len(energies) == RANK
    assert_orthonormal(basis)
    assert 0 < energies.min() <= energies.sum() <= 1


@each_method
def test_appending_gives_the_energies_that_a_later_rebalancing_needs(method):
    first, x = task(), task()
    old = rebalanced(first, *NONE, threshold=0.9)
    options = Settings(0.9, RANK, method, False, None, 1e9, weight=3)
    accumulator = Accumulator("layer", WIDTH, old.basis, options, old.energies)
    accumulator.add(x)
    outcome = accumulator.finish()
    own = torch.tensor([share(x, column[:, None]) for column in outcome.basis.T]).double()
    earlier = torch.nn.functional.pad(old.energies, (0, outcome.added))
    assert same_bits(outcome.basis[:, : len(old.energies)], old.basis)
    assert torch.allclose(outcome.energies, (earlier + 3 * own) / 4, atol=1e-4)


def test_the_estimated_share_is_exact_after_one_cut_of_tasks_that_do_not_overlap():
    basis, balance = NONE[0], Balance.guessed(0, ())
    strengths = [(0.5 + n / 20) ** torch.arange(4)[:, None] for n in range(3)]
    tasks = [axes * own for axes, own in zip(torch.eye(WIDTH).split(4), strengths, strict=False)]
    for number, x in enumerate(tasks):
        options = Settings(1.0, RANK, "exact", False, None, 1e9, 1 / max(1, number), True)
        accumulator = Accumulator("layer", WIDTH, basis, options, balance.energies)
        accumulator.add(x)
        outcome = accumulator.finish()
        basis, balance = outcome.basis, balance.after_recording(number, basis, outcome, 1.0)
    shares = [share(x, basis) for x in tasks]
    assert min(shares) < 0.99
    estimates = [balance.estimated_share(number) for number in range(3)]
    assert estimates == pytest.approx(shares, abs=torch.finfo(torch.float16).eps)


def test_a_lower_cap_drops_the_weakest_columns_also_without_samples():
    old, energies = random_basis(WIDTH, 3), torch.tensor([0.2, 0.1, 0.6])
    assert rebalanced(task(), old, energies, max_rank=2).basis.shape[1] == 2
    result = rebalanced(torch.zeros(5, WIDTH), old, energies, max_rank=2)
    assert same_bits(result.basis, old[:, [2, 0]])
    assert result.energies.tolist() == pytest.approx([0.6, 0.2])


def test_without_a_cap_the_streaming_width_still_warns(monkeypatch):
    monkeypatch.setattr(budget, "STREAMED_DIRECTIONS", 4)
    old, x = rebalanced(task(), *NONE), torch.randn(400, WIDTH)
    with pytest.warns(CoverageWarning, match="streaming method's width"):
        rebalanced(x, old.basis, old.energies, method="incremental", max_rank=None)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"energies": torch.ones(3) / 3}, ValueError, r"expected \(2,\)"),
        ({"energies": torch.tensor([0.5, -0.1])}, ValueError, "negative"),
        ({"energies": torch.tensor([0.5, torch.nan])}, ValueError, "NaN"),
        ({"energies": torch.tensor([5.0, 1.0])}, ValueError, "sum to 6"),
        ({"energies": [0.5, 0.5]}, TypeError, "energies is a list"),
        *[({"weight": w}, ValueError, "above 0") for w in (0, -1, torch.inf, torch.nan)],
        ({"weight": "2"}, TypeError, "weight is '2'"),
    ],
)
def test_bad_energies_and_weights(options, error, cause):
    with pytest.raises(error, match=cause):
        BasisBuilder(6, torch.eye(6)[:, :2], **options)
