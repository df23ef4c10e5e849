"""The shared suite for the whole step: every case runs on every backend that fuses it."""

import pytest
import torch
from support import BOUNDS, each_dtype, each_orientation, random_basis, relative, same_bits
from support.steps import (
    GUARD,
    OTHER,
    USUAL,
    Layer,
    each_fast_target,
    each_form,
    each_half,
    each_restoring_form,
    each_target,
    stepper,
)
from torch.optim.adamw import adamw

from gpm_fast import reference


@each_orientation
@pytest.mark.parametrize("group", [USUAL, OTHER])
def test_the_reference_is_torchs_adamw_between_a_projection_and_a_restore(dim, group):
    basis, weight = random_basis(9, 4, torch.float64), torch.randn(9, 9, dtype=torch.float64)
    anchor = reference.anchor(weight, basis, dim=dim)
    ours = (weight.clone(), torch.zeros_like(weight), torch.zeros_like(weight))
    state = {"exp_avgs": [ours[1].clone()], "exp_avg_sqs": [ours[2].clone()]}
    for step in range(1, 5):
        g = torch.randn_like(weight)
        ours = reference.adamw_step(
            ours[0], g, *ours[1:], basis, anchor, step=step, dim=dim, **group._asdict()
        )
        adamw(  # an Optimizer would spend seconds on importing dynamo
            [weight],
            [reference.project(g, basis, dim=dim)],
            **state,
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(step - 1.0)],
            amsgrad=False,
            **group._asdict(),
        )
        weight = reference.restore(weight, basis, anchor, dim=dim)
    torch.testing.assert_close(ours, (weight, *state["exp_avgs"], *state["exp_avg_sqs"]))


@each_half
def test_the_reference_rounds_to_a_neighbour_without_bias(dtype):
    x = torch.tensor([1.0, 1.003, -0.99999, 300.7, 0.0, 3e-9, -4e-7, 6.1e-5])[:, None]
    noise = torch.arange(1 << 16)
    rounded = reference.round_stochastically(x, dtype, noise)
    low, high = rounded.amin(1), rounded.amax(1)
    assert torch.equal(torch.nextafter(low, high), high)
    error = rounded.double().mean(1) - x[:, 0]
    assert (error.abs() <= (high - low).double() / 2**13).all()
    special = torch.tensor([0x7FFFFFFF, 0x7F800000], dtype=torch.int32).view(torch.float32)
    nan, inf = reference.round_stochastically(special[:, None], dtype, noise)
    assert nan.isnan().all()
    assert inf.isposinf().all()


def test_the_noise_is_unrelated_between_elements_steps_and_seeds():
    halfway = [torch.full((200, 200), 1 + 2**-8)] * 3
    draws = [
        x.float()
        for seed, step in [(0, 1), (0, 2), (1, 1), (2**32 - 1, 2**24)]
        for x in reference.round_step(halfway, torch.bfloat16, seed=seed, step=step)
    ]
    draws += [draws[0].roll(1, 0), draws[0].roll(1, 1)]
    signs = (torch.stack(draws).flatten(1) - 1) * 2**8 - 1
    assert signs.mean(1).abs().max() < 0.02  # four standard deviations
    assert (signs @ signs.T / 200**2 - torch.eye(len(signs))).abs().max() < 0.02


@each_target
@each_dtype
@each_orientation
@pytest.mark.parametrize(
    ("shape", "gap"),
    [
        ((1, 2, 1), 0),
        ((7, 13, 12), 3),
        ((72, 128, 16), 0),
        ((67, 100, 50), 1),
        ((35, 300, 136), 0),
    ],
    ids=str,
)
@each_form
def test_a_step_matches_the_reference_and_writes_nothing_else(target, form, dtype, dim, shape, gap):
    layer = form.layer(target, shape, dtype, dim, gap=gap)
    layer.weight.add_(torch.randn_like(layer.weight))  # far from its anchors
    layer.step += 700
    expected, g, anchors = layer.expected(), layer.g.clone(), layer.job.restore.anchors.clone()
    stepper([layer])()
    layer.assert_near(expected)
    assert same_bits(layer.g, g)
    assert same_bits(layer.job.restore.anchors, anchors)
    for matrix, buffer in zip(layer.matrices, layer.buffers, strict=True):
        matrix.fill_(GUARD)
        assert (buffer == GUARD).all()


@each_target
@each_form
def test_one_launch_serves_layers_of_every_kind_with_their_own_numbers(target, form):
    kinds = [(dtype, dim) for dtype in BOUNDS for dim in (-1, 0)]
    layers = [
        form.layer(target, (20 + 9 * i, 70 - 7 * i, 1 + 5 * i), dtype, dim, group=i % 2)
        for i, (dtype, dim) in enumerate(kinds)
    ]
    for i, layer in enumerate(layers):
        layer.step += 3 * i
    step = stepper(layers)
    for groups in [(USUAL, OTHER), (OTHER, USUAL._replace(lr=0.1))]:
        expected = [layer.expected(groups[layer.job.group]) for layer in layers]
        step(groups)
        for layer, wanted in zip(layers, expected, strict=True):
            layer.assert_near(wanted)
            layer.matrices = [matrix.clone() for matrix in layer.matrices]  # new addresses
            layer.weight, layer.g, layer.exp_avg, layer.exp_avg_sq = layer.matrices


@each_target
@each_orientation
@pytest.mark.parametrize(
    ("shape", "precision"), [((7, 13, 12), "high"), ((150, 601, 33), "medium")], ids=str
)
@each_restoring_form
def test_a_lower_precision_may_round_the_gradient_but_not_the_weights(
    target, form, dim, shape, precision
):
    layer, group = form.layer(target, shape, torch.float32, dim, gap=1), USUAL._replace(lr=1e-5)
    layer.step += 700
    layer.exp_avg.copy_(reference.project(layer.exp_avg.cpu(), layer.basis))
    weight, average, squares = layer.expected(group)
    stepper([layer], precision)([group])
    assert relative(layer.results()[0] - weight, weight) <= BOUNDS[torch.float32]
    assert layer.drift() <= 1e-6
    # A projection errs by a share of the whole gradient, however little of it is left.
    share = 0.1 * torch.finfo(torch.bfloat16).eps  # 0.1 is 1 − beta1
    assert relative(layer.results()[1] - average, layer.g.cpu()) <= share
    assert relative(layer.results()[2] - squares, squares) <= share


@each_target
@each_form
def test_the_first_step_starts_from_zeros_and_a_zero_gradient_gives_no_nan(target, form):
    layer = form.layer(target, (20, 40, 8), torch.float32)
    layer.exp_avg.zero_(), layer.exp_avg_sq.zero_(), layer.g[3].zero_()
    group = USUAL._replace(eps=1e-2)  # the update is g / (|g| + eps), which is steep at 0
    expected = layer.expected(group)
    stepper([layer])([group])
    layer.assert_near(expected)


@each_target
@each_form
def test_numbers_on_the_device_and_a_loss_scaler(target, form):
    def on_device(number):
        return torch.tensor(number, device=target.device)

    layer = form.layer(target, (20, 40, 8), torch.float32)
    layer.step = on_device(5.0)
    layer.g *= 1024
    step, groups = stepper([layer]), [USUAL._replace(lr=on_device(USUAL.lr))]
    before = layer.results()
    step(groups, grad_scale=on_device(1024.0), found_inf=on_device(1.0))
    assert all(map(same_bits, layer.results(), before))
    expected = layer.expected(grad_scale=1024)
    step(groups, grad_scale=on_device(1024.0), found_inf=on_device(0.0))
    layer.assert_near(expected)


@each_target
@each_dtype
@each_orientation
@each_form
def test_a_row_with_nan_or_inf_stays_visible_and_touches_no_other(target, form, dtype, dim):
    results = []
    for is_spoiled in (False, True):
        torch.manual_seed(0)
        layer = form.layer(target, (19, 37, 5), dtype, dim, seed=1 if dim else None)
        if is_spoiled:
            layer.g[4, 36], layer.g[18, 0] = torch.nan, torch.inf
        stepper([layer])()
        results.append(layer.results())
    others = [row for row in range(19) if row not in (4, 18)]
    for clean, spoiled in zip(*results, strict=True):
        assert not spoiled[[4, 18]].isfinite().any()
        assert same_bits(spoiled[others], clean[others])


@each_target
@each_dtype
@each_orientation
def test_a_separate_restore_accepts_what_the_fused_step_left(target, dtype, dim):
    layer = Layer(target, (24, 90, 40), dtype, dim)
    stepper([layer])([OTHER])
    fused = layer.weight.clone()
    layer.backend.prepare([layer.job.restore])([layer.weight])
    assert relative(layer.weight - fused, fused) <= 2 * torch.finfo(dtype).eps


@each_target
@each_half
@each_orientation
@pytest.mark.parametrize("seed", [None, 0, 2**32 - 1])
@each_form
def test_halves_are_rounded_once_and_with_the_references_noise(target, form, dtype, dim, seed):
    layer = form.layer(target, (37, 300, 2), dtype, dim, gap=1, seed=seed)
    layer.step += 1000
    # With a small gradient and rate, a basis that is packed in 16 bits changes few roundings.
    layer.g /= 64
    layer.weight[:9] *= 2**-16  # subnormal in fp16
    layer.exp_avg[:9] *= 2**-16
    layer.g[:9] *= 2**-10
    layer.take_anchors()
    group = USUAL._replace(lr=0.01)
    exact = layer.expected(group)
    expected = [x.to(dtype) for x in exact]
    if seed is not None:
        expected = reference.round_step(exact, dtype, seed=seed, step=1001)
    stepper([layer])([group])
    for result, wanted in zip(layer.results(), expected, strict=True):
        assert result.dtype != dtype or (result == wanted).float().mean() > 0.99
    layer.assert_near(exact)


@each_target
@each_half
@each_orientation
@pytest.mark.parametrize("shape", [(37, 90, 7), (35, 300, 136)], ids=str)
@each_restoring_form
def test_the_restore_is_damped_as_in_the_reference(target, form, dtype, dim, shape):
    layer = form.layer(target, shape, dtype, dim, seed=1)
    layer.weight.add_(torch.randn_like(layer.weight))
    layer.step += 700
    unit = layer.backend.anchor_unit(layer.job.restore.problem)
    layer.job = layer.job._replace(slack=1.5 / unit)
    undamped, expected = layer.expected(), layer.expected(slack=1.5)
    stepper([layer])()
    layer.assert_near(expected)
    assert relative(undamped[0] - expected[0], expected[0]) > 5 * BOUNDS[dtype]


@each_target
@each_orientation
@each_form
def test_stochastic_rounding_gives_the_same_bits_after_a_resume(target, form, dim):
    def new_layer():
        torch.manual_seed(0)
        return form.layer(target, (20, 64, 25), torch.bfloat16, dim, seed=7)

    step = stepper([first := new_layer()])
    step(), step()
    resumed = new_layer()  # it has the same basis and the same anchors
    for ours, theirs in zip(resumed.matrices, first.matrices, strict=True):
        ours.copy_(theirs)
    resumed.step.copy_(first.step)
    step(), stepper([resumed])()
    assert all(map(same_bits, first.results(), resumed.results()))


@each_target
@each_form
def test_a_seed_does_not_change_fp32(target, form):
    results = []
    for seed in (None, 5):
        torch.manual_seed(0)
        stepper([layer := form.layer(target, (9, 30, 4), torch.float32, seed=seed)])()
        results.append(layer.results())
    assert all(map(same_bits, *results))


@each_fast_target
@each_dtype
@each_orientation
@each_form
def test_large_layers_give_the_same_bits_on_any_number_of_threads(target, form, dtype, dim):
    results = []
    for threads in (1, 3):
        torch.manual_seed(0)
        shapes = [(1100, 60, 5), (50, 1100, 30)]
        layers = [form.layer(target, shape, dtype, dim, seed=3) for shape in shapes]
        for layer in layers:
            layer.step += 700
        expected = [layer.expected() for layer in layers]
        torch.set_num_threads(threads)
        stepper(layers)()
        torch.set_num_threads(2)
        for layer, wanted in zip(layers, expected, strict=True):
            layer.assert_near(wanted)
        results.append([result for layer in layers for result in layer.results()])
    assert all(map(same_bits, *results))


@each_fast_target
@each_dtype
@each_form
def test_a_step_with_a_basis_of_a_million_entries_matches_the_reference(target, form, dtype):
    """From this size on, the CPU kernel takes taller panels."""
    layer = form.layer(target, (53, 8200, 128), dtype)
    layer.step += 700
    expected = layer.expected()
    stepper([layer])()
    layer.assert_near(expected)


@each_fast_target
@pytest.mark.parametrize("precision", ["highest", "medium"])
def test_drift_does_not_grow_in_5000_steps(target, precision):
    """The bound is rounding plus, below "highest", 2⁻⁷ of one update: see docs/kernels.md."""
    kinds = [(torch.float32, -1, None), (torch.float32, 0, None), (torch.bfloat16, -1, 1)]
    layers = [Layer(target, (16, 40, 24), dtype, dim, seed=seed) for dtype, dim, seed in kinds]
    starts = [layer.weight.clone() for layer in layers]
    step, group = stepper(layers, precision), USUAL._replace(lr=1e-3, weight_decay=0.01)
    for layer in layers:
        layer.exp_avg.zero_(), layer.exp_avg_sq.zero_()
    for _ in range(10):
        for layer in layers:
            layer.g.copy_(torch.randn(16, 40))
        for _ in range(500):
            step([group])
        for layer in layers:
            limit = 1e-6 if precision == "highest" else 1e-6 + group.lr / 2**7
            assert layer.drift() <= (limit if layer.weight.dtype == torch.float32 else 8e-3)
    for layer, start in zip(layers, starts, strict=True):
        assert relative(layer.weight - start, start) > 0.3


@each_fast_target
def test_stochastic_rounding_lets_bf16_learn_at_a_small_rate(target):
    count, width, rank, steps = 32, 64, 25, 1000
    start, inputs = (torch.randn(count, width) * 0.05).bfloat16(), torch.randn(256, width)
    layers = [
        Layer(target, (count, width, rank), dtype, seed=seed)
        for dtype, seed in [(torch.float32, None), (torch.bfloat16, None), (torch.bfloat16, 7)]
    ]
    gram = (inputs.T @ inputs / len(inputs)).to(target.device)
    offset, removed = 0.02 * torch.randn(count, width), []
    for layer in layers:
        layer.weight.copy_(start), layer.exp_avg.zero_(), layer.exp_avg_sq.zero_()
        layer.take_anchors()
        goal = (start + reference.project(offset, layer.basis)).to(target.device)

        def loss(layer=layer, goal=goal):
            return ((layer.weight - goal) @ gram * (layer.weight - goal)).sum().item()

        step, first = stepper([layer]), loss()
        for _ in range(steps):
            layer.g.copy_((layer.weight - goal) @ gram)
            step([USUAL._replace(lr=1e-5, weight_decay=0.0)])
        removed.append(1 - loss() / first)
    fp32, nearest, stochastic = removed
    assert fp32 > 0.4
    assert nearest < 0.2 * fp32
    assert stochastic > 0.8 * fp32


@each_fast_target
def test_stochastic_rounding_lets_a_bf16_exp_avg_sq_decay(target):
    layers = [Layer(target, (16, 32, 4), torch.bfloat16, seed=seed) for seed in (None, 7)]
    for layer in layers:
        layer.g.zero_(), layer.exp_avg_sq.fill_(1)
    step = stepper(layers)
    for _ in range(300):
        step()
    nearest, stochastic = (layer.exp_avg_sq.float().mean().item() for layer in layers)
    assert nearest == 1
    assert stochastic == pytest.approx(USUAL.beta2**300, rel=0.01)
