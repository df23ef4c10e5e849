"""Takes weights out of the hands of torch's AdamW for one step, by hooks alone.

The step gets a closure, which torch calls before it reads any gradient. That updates some weights
and hides their gradients, so that torch passes over them. So the optimiser keeps its class.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gpm_fast._backends.rule import Hyperparameters, Update
from gpm_fast._distributed.dtensor import is_dtensor, local_part
from gpm_fast._memory.tolerances import HALF_TOLERANCES
from gpm_fast._model.layers.parts import is_plain
from gpm_fast._projection.rounding import Noise, seed_of, slices_of, store_rounded
from gpm_fast._training.adamw import rule_of

Closure = Callable[[], Any]

_eager = cache(torch.compiler.disable)  # As a decorator it would import Triton with the package.
_SHIFTS = (0, 8, 16, 16)  # These pick the bits of the weight and of each tensor of its state.


def wants_nearest(optimizer: Optimizer) -> bool:
    """Return whether the user has turned stochastic rounding off."""
    return bool(rule_of(optimizer)) and getattr(optimizer, "stochastic_rounding", None) is False


def hyperparameters(group: Mapping[str, Any]) -> Hyperparameters:
    beta1, beta2, eps, decay = map(float, (*group["betas"], group["eps"], group["weight_decay"]))
    return Hyperparameters(group["lr"], beta1, beta2, eps, decay, group["maximize"])


def loss_scaling(optimizer: Optimizer) -> tuple[Tensor | None, Tensor | None]:
    """Return what a `GradScaler` has left for this step of a fused optimiser."""
    return getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)


class Takeover:
    """The closure of one step. All the attachments of an optimiser share it."""

    def __init__(self, optimizer: Optimizer, closure: Closure | None) -> None:
        self.closure = closure
        self.updates: list[Callable[[], Iterable[Tensor]]] = []  # Each returns what it updated.
        self._optimizer = optimizer
        self._hidden: list[tuple[Tensor, Tensor | None]] = []
        self._eager_run = _eager(Takeover._run)  # torch.compile cannot trace raw addresses.

    def __call__(self) -> Any:
        return self._eager_run(self)

    def _run(self) -> Any:
        loss = self.closure() if self.closure else None
        with torch.no_grad():
            for update in self.updates:
                self._hide(update())
            if not wants_nearest(self._optimizer):
                self._hide(_update_halves(self._optimizer))
        return loss

    def reveal(self) -> None:
        for weight, gradient in self._hidden:
            weight.grad = gradient
        self._hidden.clear()

    def _hide(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            self._hidden.append((weight, weight.grad))
            weight.grad = None


def _update_halves(optimizer: Any) -> Iterator[Tensor]:
    """Update the half-precision weights that are left, and yield each."""
    for number, group in enumerate(optimizer.param_groups):
        for at, weight in enumerate(() if group["differentiable"] else group["params"]):
            if weight.dtype not in HALF_TOLERANCES or weight.grad is None:
                continue
            if is_plain(weight) and not weight.grad.is_sparse:
                _update_in_fp32(optimizer, group, weight, seed_of(f"{number}.{at}", weight))
                yield weight


def _update_in_fp32(optimizer: Any, group: dict[str, Any], weight: Any, seed: int) -> None:
    """Take torch's own step on slices in fp32, and round the results stochastically."""
    rule = rule_of(optimizer)
    assert rule
    if not (state := optimizer.state[weight]):
        rule.make_state(optimizer, group, weight)
    gradient, before = weight.grad, state["step"]
    if is_dtensor(gradient):  # It may be a partial sum.
        gradient = gradient.redistribute(placements=weight.placements)
    names = [*rule.state, *["max_exp_avg_sq"] * bool(group["amsgrad"])]
    tensors = [gradient, weight, *(state[name] for name in names)]
    gradient, *targets = (torch.atleast_1d(local_part(t).detach()) for t in tensors)
    (scale, found_inf), noise = loss_scaling(optimizer), Noise(seed, before + 1)
    for part in slices_of(gradient):
        g, w, *own = ([_widened(tensor[part])] for tensor in (gradient, *targets))
        numbers = [before.clone()], [hyperparameters(group)]
        rule.unfused_step(Update(w, g, own, *numbers, scale, found_inf), group)
        bits = noise.draw(w[0])
        for target, (values,), shift in zip(targets, (w, *own), _SHIFTS, strict=False):
            store_rounded(target[part], values, bits >> shift)
    before += 1 if found_inf is None else 1 - found_inf.to(before.device).view(())
    torch.autograd.graph.increment_version(weight)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
