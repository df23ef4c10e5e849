"""Device functions that the optimisers share: Adam's numbers and first moment, and the rounding.

`states` holds each job's `StateWords`. `numbers` holds `StepWords`, then each group's `GroupWords`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from gpm_fast._backends.triton.arithmetic import mix_bits
from gpm_fast._backends.triton.panels import Block, Panel, load_addend, load_pointer
from gpm_fast._backends.triton.table import GroupWords, StateWords, StepWords

_STATE_WORDS = tl.constexpr(len(StateWords._fields))
_STEP_WORDS = tl.constexpr(len(StepWords._fields))
_GROUP_WORDS = tl.constexpr(len(GroupWords._fields))
_EPS = tl.constexpr(GroupWords._fields.index("eps"))
_LOG_BETA1 = tl.constexpr(GroupWords._fields.index("log_beta1"))
_LOG_BETA2 = tl.constexpr(GroupWords._fields.index("log_beta2"))
_LR = tl.constexpr(GroupWords._fields.index("lr"))
_LR_ADDRESS = tl.constexpr(GroupWords._fields.index("lr_address"))
_RATE1 = tl.constexpr(GroupWords._fields.index("rate1"))
_RATE2 = tl.constexpr(GroupWords._fields.index("rate2"))
_SIGN = tl.constexpr(GroupWords._fields.index("sign"))
_WEIGHT_DECAY = tl.constexpr(GroupWords._fields.index("weight_decay"))
_EXP_AVG = tl.constexpr(StateWords._fields.index("exp_avg"))
_EXP_AVG_SQ = tl.constexpr(StateWords._fields.index("exp_avg_sq"))
_GROUP = tl.constexpr(StateWords._fields.index("group"))
_LAG = tl.constexpr(StateWords._fields.index("lag"))
_SEED = tl.constexpr(StateWords._fields.index("seed"))
_SLACK = tl.constexpr(StateWords._fields.index("slack"))
_STEP_ADDRESS = tl.constexpr(StateWords._fields.index("step_address"))
_WEIGHT = tl.constexpr(StateWords._fields.index("weight"))
_FOUND_INF_ADDRESS = tl.constexpr(StepWords._fields.index("found_inf_address"))
_GRAD_SCALE_ADDRESS = tl.constexpr(StepWords._fields.index("grad_scale_address"))
_LATEST = tl.constexpr(StepWords._fields.index("latest"))


class Numbers(NamedTuple):
    """AdamW's numbers for one layer at this step."""

    unscale: tl.tensor  # multiplies the gradient
    rate1: tl.tensor  # 1 − β₁
    rate2: tl.tensor
    step_size: tl.tensor  # with the first bias correction
    correction2: tl.tensor  # multiplies the root of exp_avg_sq
    eps: tl.tensor
    decay: tl.tensor  # multiplies the weight


class Matrices(NamedTuple):
    weight: tl.tensor
    gradient: tl.tensor
    exp_avg: tl.tensor


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _follow(word: tl.tensor, default: tl.tensor) -> tl.tensor:
    """Load the fp32 number whose address is in `word`, or return `default` if there is none."""
    address = tl.load(word)
    return tl.load(address.to(tl.pointer_type(tl.float32)), address != 0, other=default)


@triton.jit
def _bias(step: tl.tensor, log_beta: tl.tensor) -> tl.tensor:
    """Return 1 − βⁿ, which would cancel in fp32."""
    return (1 - tl.exp(step.to(tl.float64) * log_beta)).to(tl.float32)


@triton.jit
def is_skipped(numbers: tl.tensor) -> tl.tensor:
    return _follow(numbers + _FOUND_INF_ADDRESS, 0.0) != 0


@triton.jit
def state_of(states: tl.tensor, position: tl.tensor) -> tl.tensor:
    return states + position * _STATE_WORDS


@triton.jit
def open_matrices(state: tl.tensor, gradient: tl.tensor, ALIGNED: tl.constexpr) -> Matrices:
    DTYPE: tl.constexpr = gradient.dtype.element_ty
    return Matrices(
        load_pointer(state + _WEIGHT, DTYPE, ALIGNED),
        gradient,
        load_pointer(state + _EXP_AVG, DTYPE, ALIGNED),
    )


@triton.jit
def open_second_moment(state: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    return load_pointer(state + _EXP_AVG_SQ, DTYPE, ALIGNED)


@triton.jit
def load_step(state: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    on_host = tl.load(numbers + _LATEST) - tl.load(state + _LAG)
    return _follow(state + _STEP_ADDRESS, on_host.to(tl.float32))


@triton.jit
def load_rule(state: tl.tensor, numbers: tl.tensor, step: tl.tensor) -> Numbers:
    group = numbers + _STEP_WORDS + tl.load(state + _GROUP) * _GROUP_WORDS
    grad_scale = _follow(numbers + _GRAD_SCALE_ADDRESS, 1.0)
    lr = _follow(group + _LR_ADDRESS, _load_float(group + _LR))
    bias1 = _bias(step, _load_float(group + _LOG_BETA1))
    bias2 = _bias(step, _load_float(group + _LOG_BETA2))
    return Numbers(
        _load_float(group + _SIGN) / grad_scale,
        _load_float(group + _RATE1),
        _load_float(group + _RATE2),
        lr / bias1,
        1 / tl.sqrt(bias2),
        _load_float(group + _EPS),
        1 - lr * _load_float(group + _WEIGHT_DECAY),
    )


@triton.jit
def average(
    matrices: Matrices,
    place: Block,
    protected: tl.tensor,
    rule: Numbers,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return one block's old weight, its gradient without the `protected` part, and new exp_avg."""
    always = rule.rate1 >= 0  # true, but not known to the compiler, as `load_addend` requires
    g = load_addend(matrices.gradient, place, always, TRANSPOSED)
    m = load_addend(matrices.exp_avg, place, always, TRANSPOSED)
    w = load_addend(matrices.weight, place, always, TRANSPOSED)
    g = (g - protected) * rule.unscale
    return w, g, (1 - rule.rate1) * m + rule.rate1 * g


@triton.jit
def damp(excess: tl.tensor, state: tl.tensor) -> tl.tensor:
    """Do what `reference.damp` does, with the layer's slack."""
    slack = _load_float(state + _SLACK)
    share = excess * (1 / tl.where(slack > 0, slack, 1.0))
    return tl.where(tl.abs(excess) < slack, excess * share * share, excess)


@triton.jit
def open_noise(state: tl.tensor, step: tl.tensor, panel: Panel) -> tuple[tl.tensor, tl.tensor]:
    """Return whether rounding is stochastic, and `reference.round_step`'s counter for each row."""
    seed = tl.load(state + _SEED)
    key = mix_bits(mix_bits((seed - 1).to(tl.uint32)) + step.to(tl.uint32))
    vectors = (panel.first + tl.arange(0, panel.offsets.shape[0])).to(tl.uint32)
    return seed != 0, key + vectors[:, None] * panel.width.to(tl.uint32)


@triton.jit
def noise_at(counters: tl.tensor, start: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Return 32 random bits for each element of the block that begins at `start` along d."""
    # A thread's columns lie eight apart, so in this form it holds two numbers and not one for each.
    first = (counters + start.to(tl.uint32))[:, :, None] + tl.arange(0, 8).to(tl.uint32)[
        None, None, :
    ]
    eights = (8 * tl.arange(0, COLUMNS // 8)).to(tl.uint32)[None, :, None]
    return mix_bits(tl.reshape(first + eights, (counters.shape[0], COLUMNS)))
