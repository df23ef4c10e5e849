"""`update_basis` and `BasisBuilder`, against an fp64 SVD."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import random_basis, same_bits
from support.bases import WORKED_EXAMPLE, assert_orthonormal, assert_same_span, share

from gpm_fast import BasisBuilder, CoverageWarning, reference, update_basis


def decaying(count, width):
    return (torch.randn(count, width) * 0.8 ** torch.arange(width)) @ random_basis(width, width)


@pytest.mark.parametrize("update", [update_basis, reference.update_basis])
def test_worked_example(update):
    assert_same_span(update(WORKED_EXAMPLE, threshold=0.8), torch.full((2, 1), 0.5**0.5))
    for threshold in (0.80001, 0.99, 1.0):
        assert_same_span(update(WORKED_EXAMPLE, threshold=threshold), torch.eye(2))


@given(
    width=st.integers(1, 30),
    counts=st.lists(st.integers(1, 60), min_size=1, max_size=4),
    threshold=st.sampled_from([0.3, 0.9, 0.97, 0.9999]),
)
def test_each_task_appends_the_fewest_directions(width, counts, threshold):
    torch.manual_seed(width)
    old = torch.empty(width, 0)
    for count in counts:
        samples = decaying(count, width)
        basis = update_basis(samples, old, threshold=threshold, method="exact")
        assert_same_span(basis, reference.update_basis(samples, old, threshold=threshold))
        assert same_bits(basis[:, : old.shape[1]], old)
        assert_orthonormal(basis)
        assert share(samples, basis) >= threshold - 2e-6
        assert basis.shape == old.shape or share(samples, basis[:, :-1]) < threshold
        old = basis


@pytest.mark.parametrize("count", [12, 5000])
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
def test_threshold_one_gives_the_numerical_rank_at_any_scale(count, scale):
    strengths = torch.tensor([1, 1, 1e-2, 1e-4, 1e-5])
    samples = scale * (torch.randn(count, 5) * strengths) @ random_basis(40, 5).T
    basis = update_basis(samples, threshold=1.0)
    assert basis.shape == (40, 5)
    assert_orthonormal(basis)
    assert same_bits(update_basis(samples, basis, threshold=1.0), basis)


@pytest.mark.parametrize("count", [3, 50])
def test_degenerate_samples_invent_no_direction(count):
    assert update_basis(torch.zeros(count, 8), threshold=1.0).shape == (8, 0)
    assert update_basis(torch.ones(count, 8), threshold=1.0).shape == (8, 1)
    full = random_basis(8, 8)
    assert same_bits(update_basis(torch.randn(count, 8), full, threshold=1.0), full)


def test_one_dominant_channel_is_kept():
    samples = torch.randn(100, 8) * torch.tensor([1e3] + [1] * 7)
    assert update_basis(samples).abs().argmax(dim=0).tolist() == [0]


def test_normalize_gives_each_sample_the_same_weight():
    samples = torch.cat([torch.eye(4), 1e4 * torch.eye(4)[:1], torch.zeros(1, 4)])
    assert update_basis(samples).shape[1] == 1
    assert update_basis(samples, normalize=True).shape[1] == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_dtypes_and_autocast(dtype):
    samples = (3000 * decaying(200, 12)).to(dtype)
    with torch.autocast("cpu"):
        basis = update_basis(samples.requires_grad_())
    assert basis.dtype == torch.promote_types(dtype, torch.float32)
    assert not basis.requires_grad
    assert_same_span(basis.double(), reference.update_basis(samples.double()))


def test_a_rounded_old_basis_comes_back_orthonormal():
    old = random_basis(30, 10, torch.bfloat16)
    basis = update_basis(torch.randn(99, 30), old)
    assert_orthonormal(basis)
    assert torch.allclose(basis[:, :10], old.float(), atol=1e-2)


@pytest.mark.parametrize("batch", [1, 7, 100])
def test_batches_masks_and_reused_buffers_change_nothing(batch):
    samples, keep = decaying(300, 20).double().view(100, 3, 20), torch.rand(100, 3) < 0.7
    builder = BasisBuilder(20)
    for part, mask in zip(samples.split(batch), keep.split(batch), strict=True):
        buffer = part.masked_fill(~mask[..., None], torch.nan)
        with torch.inference_mode(batch == 7 and len(part) == 7):
            builder.add(buffer, mask.long())
        buffer.zero_()
    result = builder.finish()
    assert_same_span(result.basis, update_basis(samples[keep]))
    assert result.samples == keep.sum()
    assert result.captured == pytest.approx(share(samples[keep], result.basis), abs=1e-6)


def test_max_rank_caps_the_total_width_and_warns():
    samples, old = torch.randn(100, 10), random_basis(10, 2)
    builder = BasisBuilder(10, old, max_rank=5)
    builder.add(samples)
    with pytest.warns(CoverageWarning, match="max_rank stopped .* at 5 columns"):
        result = builder.finish()
    assert result.basis.shape == (10, 5)
    assert result.captured == pytest.approx(share(samples, result.basis), abs=1e-6)
    assert update_basis(samples, max_rank=99).shape == (10, 10)


def test_no_samples_warn_and_keep_the_basis():
    old = random_basis(6, 2)
    with pytest.warns(CoverageWarning, match="no samples"):
        assert same_bits(update_basis(torch.empty(0, 6), old), old)
    with pytest.warns(CoverageWarning, match="no samples"):
        assert BasisBuilder(6).finish().basis.shape == (6, 0)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        *[({"threshold": t}, ValueError, r"\(0, 1\]") for t in (0, -1, 1.01, 97, torch.nan)],
        ({"threshold": "0.9"}, TypeError, "threshold is '0.9'"),
        ({"max_rank": -1}, ValueError, "max_rank is -1"),
        ({"max_rank": 0.5}, TypeError, "max_rank is 0.5"),
        ({"max_rank": 1, "basis": torch.eye(6)[:, :2]}, ValueError, "already has 2 columns"),
        ({"normalize": "no"}, TypeError, "normalize is 'no'"),
        ({"method": "svd"}, ValueError, "method is 'svd'"),
        ({"basis": torch.eye(5)}, ValueError, "basis has 5 rows"),
        ({"basis": torch.ones(6, 2)}, ValueError, "not orthonormal"),
    ],
)
def test_bad_settings(options, error, cause):
    with pytest.raises(error, match=cause):
        update_basis(torch.randn(9, 6), **options)


@pytest.mark.parametrize(
    ("samples", "mask", "cause"),
    [
        (torch.ones(3, 5), None, r"expected \(\.\.\., 6\)"),
        (torch.ones(3, 6).long(), None, "int64"),
        (torch.ones(5000, 6).index_fill(0, torch.tensor(4999), torch.nan), None, "NaN"),
        (torch.full((3, 6), -torch.inf), None, "an inf"),
        (torch.full((3, 6), 1e200, dtype=torch.float64), None, "past the limit"),
        (torch.ones(3, 6), torch.ones(4), "mask has shape"),
        (torch.ones(3, 6), torch.tensor([0, -torch.inf, 0]), "other than 0 and 1"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_no_trace(samples, mask, cause):
    good, builder = decaying(20, 6), BasisBuilder(6)
    builder.add(good)
    with pytest.raises((ValueError, TypeError), match=cause):
        builder.add(samples, mask)
    assert same_bits(builder.finish().basis, update_basis(good))
