"""What only the rule by rows promises, on every backend that fuses it."""

import pytest
import torch
from support import each_dtype, each_orientation, random_basis, relative, same_bits
from support.steps import ROWS, UNRESTORED, USUAL, each_form, each_target, stepper

from gpm_fast import reference
from gpm_fast._backends.rule import UpdateKind
from gpm_fast._memory.tolerances import product_leak


def with_share_inside(layer, share):
    """Give the layer a gradient with this share of its energy in the span of the basis."""
    free = reference.project(torch.randn_like(layer.g, dtype=torch.float64).cpu(), layer.basis)
    inside = torch.randn(len(free), layer.basis.shape[1], dtype=torch.float64) @ layer.basis.T
    free, inside = (x / x.norm(dim=1, keepdim=True) for x in (free, inside))
    layer.g.copy_(share**0.5 * inside + (1 - share) ** 0.5 * free)
    layer.exp_avg.zero_(), layer.exp_avg_sq.zero_()


@each_orientation
def test_the_reference_is_the_rule_as_it_is_written_for_one_unit(dim):
    basis, (lr, beta1, beta2, eps, decay, _) = random_basis(9, 4, torch.float64), USUAL
    w, m, v = torch.randn(9, dtype=torch.float64), 0.0, 0.0
    a, shape = basis.T @ w, (9, 1) if dim == 0 else (1, 9)
    ours = w.view(shape), w.new_zeros(shape), w.new_zeros(1, 1)
    for step in range(1, 6):
        g = basis[:, 0] if step == 3 else torch.randn_like(w)
        p = g - basis @ basis.T @ g
        m = beta1 * m + (1 - beta1) * p
        v = beta2 * v + (1 - beta2) * max(p @ p, 0.001 * g @ g) / 9
        update = m / (1 - beta1**step) / ((v / (1 - beta2**step)) ** 0.5 + eps)
        w = w - lr * (update + decay * (w - basis @ a))
        numbers = {"step": step, "dim": dim, "restores": step == 4, **USUAL._asdict()}
        ours = reference.row_adamw_step(
            ours[0], g.view(shape), *ours[1:], basis, a[None], **numbers
        )
    torch.testing.assert_close([x.flatten() for x in ours], [w, m, v[None]])
    torch.testing.assert_close(basis.T @ w, a)


@each_target
@each_dtype
@each_orientation
def test_a_gradient_inside_the_basis_meets_the_floor_and_takes_no_full_step(target, dtype, dim):
    layer = UNRESTORED.layer(target, (21, 200, 40), dtype, dim)
    with_share_inside(layer, 1.0)
    layer.weight.zero_()
    stepper([layer])()
    # Rounded products may make the free energy seem larger than the floor, but never smaller.
    floor = (1 - USUAL.beta2) * 1e-3 / 200
    assert layer.exp_avg_sq.min() >= 0.99 * floor
    assert layer.exp_avg_sq.max() <= (1.01 if dtype == torch.float32 else 8) * floor
    error = 2 * product_leak(torch.finfo(dtype).eps) / 1e-3**0.5  # Half of it is outside the basis.
    assert layer.weight.float().square().mean().sqrt() <= error * USUAL.lr


@each_target
@each_dtype
@each_orientation
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_the_update_leaks_no_more_than_the_backend_says(target, dtype, dim, precision):
    """The schedule of restores rests on this, at 99% of the gradient's energy in the basis."""
    layer = UNRESTORED.layer(target, (24, 256, 64), dtype, dim)
    with_share_inside(layer, 0.99)
    layer.weight.zero_()
    expected = layer.expected()
    stepper([layer], precision)()
    kind = UpdateKind(ROWS.rule, precision)
    eps = layer.backend.update_eps(layer.job.restore.problem, kind)
    weight, _, moment = (x.double() for x in layer.results())
    rounding = torch.finfo(dtype).eps / 2
    assert relative(weight @ layer.basis, weight) <= 10 * product_leak(eps) + rounding
    assert relative(moment - expected[2], expected[2]) <= 100 * product_leak(eps)


@each_target
@each_orientation
def test_a_step_without_a_restore_reads_no_anchor(target, dim):
    layer = UNRESTORED.layer(target, (20, 40, 8), torch.float32, dim)
    layer.job.restore.anchors.fill_(1e30)
    expected = layer.expected()
    stepper([layer])()
    layer.assert_near(expected)


@each_target
@each_form
def test_nothing_is_written_if_the_wait_raises(target, form):
    layer = form.layer(target, (20, 40, 8), torch.float32)
    before = layer.results()
    with pytest.raises(ZeroDivisionError):
        stepper([layer])(wait=lambda: 1 / 0)
    assert all(map(same_bits, layer.results(), before))
