"""The shared suite for anchors and restores: every case runs on every backend."""

import pytest
import torch
from support import (
    assert_restored,
    each_dtype,
    each_orientation,
    oriented,
    random_basis,
    relative,
    same_bits,
)

import gpm_fast


@each_dtype
@each_orientation
@pytest.mark.parametrize(
    ("count", "width", "rank"),
    [(1, 5, 0), (7, 13, 3), (72, 128, 16), (67, 100, 50), (35, 170, 136), (6, 20, 20)],
)
def test_restore_undoes_the_protected_part_of_a_step(target, dtype, dim, count, width, rank):
    basis = random_basis(width, target.fitting(rank))
    projector = target.projector([basis], dim)
    weight = oriented(torch.randn(count, width), dim).to(target.device, dtype)
    start = weight.clone()
    anchors = projector.anchors([weight])
    assert same_bits(weight, start)
    moved = weight.add_(torch.randn_like(weight)).clone()
    projector.restore_([weight], anchors)
    assert_restored(weight, start, moved, basis, dim)


@each_dtype
@each_orientation
def test_restoring_an_unchanged_weight_keeps_its_bits(target, dtype, dim):
    projector = target.projector([random_basis(90, 70)], dim)
    weight = oriented(torch.randn(40, 90), dim).to(target.device, dtype)
    start = weight.clone()
    projector.restore_([weight], projector.anchors([weight]))
    assert same_bits(weight, start)


def test_anchors_follow_the_values_and_not_the_layout(target):
    basis = random_basis(20, 6)
    projector = target.projector([basis])
    start = torch.randn(3, 4, 20, device=target.device)
    anchors = projector.anchors([start])
    moved = start + torch.randn_like(start)
    for order in [(2, 0, 1), (1, 0, 2), (0, 2, 1)]:
        weight = torch.empty_permuted(start.shape, order, device=target.device).copy_(moved)
        projector.restore_([weight], anchors)
        assert_restored(weight, start, moved, basis)


def test_parameters_and_skipped_layers(target):
    bases = [random_basis(16, 4), random_basis(24, 20), random_basis(16, 2)]
    projector = target.projector(bases)
    weights = [torch.nn.Parameter(torch.randn(40, len(b), device=target.device)) for b in bases]
    starts = [weight.detach().clone() for weight in weights]
    anchors = projector.anchors([*weights[:2], None])
    moved = [weight.data.add_(1).clone() for weight in weights]
    projector.restore_([*weights[:2], None], anchors)
    for i in range(2):
        assert_restored(weights[i].detach(), starts[i], moved[i], bases[i])
    assert same_bits(weights[2].detach(), moved[2])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("shape", [(3, 1500, 400), (900, 2, 400)])
def test_large_strided_weights_go_in_pieces(backend, shape):
    basis = random_basis(200, 9)
    projector = gpm_fast.Projector([basis], backend=backend)
    weight = torch.randn(shape)[..., ::2]
    start = weight.clone()
    anchors = projector.anchors([weight])
    moved = weight.add_(torch.randn_like(weight)).clone()
    projector.restore_([weight], anchors)
    assert_restored(weight, start, moved, basis)


@pytest.mark.slow
def test_5000_restores_at_a_high_rank_neither_drift_nor_distort(target):
    steps, width, rank = 5000, 40, 32
    axes = random_basis(width, width, torch.float64)
    protected, free = axes[:, :rank], axes[:, rank:]
    # The limits for the two parts, relative to the weights and to all that is learned. Rounding a
    # weight at each step is a random walk in the free part, which no restore can undo.
    limits = {torch.float32: (1e-6, 1e-4), torch.bfloat16: (6e-3, 0.25)}
    if target.is_interpreted:  # the interpreter takes a minute for each dtype
        del limits[torch.float32]
    start = torch.randn(16, width).bfloat16().double()
    weights = [start.to(target.device, dtype) for dtype in limits]
    projector = target.projector([protected] * len(limits))
    anchors = projector.anchors(weights)
    wanted = torch.zeros_like(start)
    for _ in range(steps):
        step = 0.02 * torch.randn_like(start)
        wanted += step
        for weight in weights:
            weight.copy_(weight + step.to(target.device))
        projector.restore_(weights, anchors)
    for weight, (drift_limit, free_limit) in zip(weights, limits.values(), strict=True):
        change = weight.cpu().double() - start
        assert relative(change @ protected, start @ protected) <= drift_limit
        assert relative((change - wanted) @ free, wanted @ free) <= free_limit
