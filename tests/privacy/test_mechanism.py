"""The size of the noise, the noise itself, and an audit by someone who knows all other examples."""

import math
from unittest.mock import patch

import pytest
import torch
from scipy import integrate, stats
from support.privacy import PRIVATE, low_rank, mlp, seeded_noise, sums
from torch import nn

from gpm_fast import GPM
from gpm_fast._bases import private_sums
from gpm_fast._bases.privacy import Privacy, noise_multiplier, with_noise
from gpm_fast._recording import private

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.GPMWarning")]


@pytest.mark.parametrize(("epsilon", "published"), [(1, "4.22"), (3, "1.54"), (8, "0.653")])
def test_the_noise_has_the_published_size(epsilon, published):
    assert f"{noise_multiplier(Privacy(epsilon, 1e-6)):.3g}" == published


@pytest.mark.parametrize("epsilon", [1e-6, 0.01, 1, 8, 1000])
@pytest.mark.parametrize("delta", [1e-30, 1e-6, 0.3])
def test_the_noise_spends_delta_and_no_more(epsilon, delta):
    """δ is the mean of 1 − exp(ε − loss) where the loss, which is normal, exceeds ε."""
    mu = 1 / noise_multiplier(Privacy(epsilon, delta))
    start = epsilon / mu - mu / 2
    excess = lambda x: -math.expm1(-mu * (x - start)) * stats.norm.pdf(x)  # noqa: E731
    spent, _ = integrate.quad(excess, start, start + 20, epsabs=0)
    assert 0.999 * delta < spent < (1 + 1e-7) * delta


def test_the_noise_is_a_symmetrised_standard_normal():
    with seeded_noise():
        noise = with_noise(torch.full((600, 600), 7.0, dtype=torch.float64).triu(1), 2.0)
    assert torch.equal(noise, noise.T)
    off_diagonal = noise[tuple(torch.tril_indices(600, 600, -1))] / 2**0.5
    assert len(off_diagonal.unique()) == len(off_diagonal)
    for numbers in (off_diagonal, noise.diagonal() / 2):
        assert stats.kstest(numbers, "norm").pvalue > 0.01
    assert torch.linalg.eigvalsh(noise)[-1] == pytest.approx(2 * 1200**0.5, rel=0.03)


def test_no_seed_repeats_the_noise_and_none_is_used_up():
    model, x, found = mlp(), low_rank(500), []
    for _ in range(2):
        state = torch.manual_seed(0).get_state()
        (gpm := GPM(model)).consolidate([x], **PRIVATE)
        assert torch.equal(torch.get_rng_state(), state)
        found.append(gpm.bases["0"][:, 0].abs())
    assert not torch.allclose(*found, atol=1e-4)


def test_the_count_has_the_noise_that_its_share_of_the_bound_needs():
    model, x = nn.Linear(2, 1), torch.randn(1, 2)
    with seeded_noise():
        counts = torch.tensor([sums(model, [x], epsilon=3.0).examples for _ in range(150)])
    assert private_sums.GRAM_NORM**2 + private_sums.COUNT_NORM**2 < 1
    assert counts.std() == pytest.approx(1.544 / private_sums.COUNT_NORM, rel=0.15)


LAYERS, TOKENS, KNOWN = 25, 16, 200
AUDITED = {"epsilon": 1.0, "delta": 0.05}  # A large δ gives few trials their power.


def audit_scene():
    """Every layer reads the example as it is, so one along an axis is the worst for them all."""
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(LAYERS)))
    for layer in model:
        nn.init.eye_(layer.weight)
    axes = torch.eye(2)[:, None].expand(2, TOKENS, 2)
    known = axes.repeat(KNOWN, 1, 1)
    return model, [known, torch.cat([known, axes[:1]])]


def sized_for_one_token():
    return patch.object(private_sums, "GRAM_NORM", TOKENS)  # Each token then adds a norm of 1.


def with_less_noise(factor):
    return patch.object(private, "noise_multiplier", lambda own: factor * noise_multiplier(own))


MECHANISMS = {
    "as it is": lambda: with_less_noise(1),
    "no noise": lambda: with_less_noise(1e-9),
    "sized for one token": sized_for_one_token,
    "sized for one layer": lambda: with_less_noise(LAYERS**-0.5),
}


def proven_epsilon(absent, present, threshold):
    """Returns the ε that a guess by this threshold proves, by Clopper and Pearson's 99% bounds."""
    hits, alarms = (int((scores > threshold).sum()) for scores in (present, absent))
    least_hits = stats.binomtest(hits, len(present)).proportion_ci(0.98).low
    most_alarms = stats.binomtest(alarms, len(absent)).proportion_ci(0.98).high
    return math.log(max(least_hits - AUDITED["delta"], 1e-9) / most_alarms)


@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_the_best_attack_on_the_noisy_sums_does_no_better_than_epsilon(mechanism):
    """This attacker sees more than the memory keeps, and takes the likelihood ratio."""
    model, worlds = audit_scene()
    with MECHANISMS[mechanism](), seeded_noise():
        seen = [sums(model, [data], **AUDITED) for data in worlds]
        # One large matrix holds many independent draws for an entry of the diagonal.
        entries = [torch.cat([gram[:, 0, 0] for gram in own.grams.values()]) for own in seen]
        absent, present = (
            torch.stack(
                [with_noise(own.repeat(4).diag(), seen[0].sigma).diag() for _ in range(500)]
            )
            .view(-1, LAYERS)
            .sum(dim=1)
            for own in entries
        )
    proven = proven_epsilon(absent, present, entries[1].sum())
    if mechanism == "as it is":
        assert 0.3 < proven < AUDITED["epsilon"]  # The lower limit shows that the attack has power.
    else:
        assert proven_epsilon(absent, present, (entries[0] + entries[1]).sum() / 2) > 2


@pytest.mark.slow
@pytest.mark.parametrize("mechanism", MECHANISMS)
def test_an_attack_on_the_stored_memory_does_no_better_than_epsilon(mechanism):
    model, worlds = audit_scene()

    def score(data):
        """Returns by how much the memory favours the planted example's axis."""
        (gpm := GPM(model, threshold=1.0)).consolidate([data], **PRIVATE | AUDITED)
        state, lead = gpm.state_dict(), 0.0
        for layer in state["layers"].values():
            basis, energies = state["bases"][layer["basis"]], state["tensors"][layer["energies"]]
            first, second = basis.double().square() @ energies
            lead += first - second
        return lead

    trials = 25 if mechanism in ("no noise", "sized for one token") else 100
    with MECHANISMS[mechanism](), seeded_noise():
        absent, present = (torch.stack([score(data) for _ in range(trials)]) for data in worlds)
    proven = proven_epsilon(absent, present, LAYERS / (2 * KNOWN + 1) / 2)
    assert (proven < AUDITED["epsilon"]) == (mechanism == "as it is")
