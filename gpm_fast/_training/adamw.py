"""The optimisers whose step is fused: their rules, and `gpm_fast.AdamW`."""

from collections.abc import Mapping
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from gpm_fast import reference
from gpm_fast._backends.rule import Rule, Update
from gpm_fast._torch_compat import make_adam_state


def _adamw_step(update: Update, group: Mapping[str, Any]) -> None:
    """Take torch's own step. Under amsgrad the state has a third list."""
    exp_avgs, exp_avg_sqs, *largest = map(list, update.state)
    tensors = (list(update.weights), list(update.gradients), exp_avgs, exp_avg_sqs)
    options = {name: group[name] for name in ("amsgrad", "capturable", "decoupled_weight_decay")}
    options |= {"fused": bool(group["fused"]) or update.weights[0].is_cpu, "foreach": False}
    options |= {"grad_scale": update.grad_scale, "found_inf": update.found_inf}
    options |= update.groups[0]._asdict()
    adam(*tensors, largest[0] if largest else [], list(update.steps), **options)


ADAMW = Rule(
    "AdamW",
    "adamw",
    torch.optim.AdamW,
    state=("exp_avg", "exp_avg_sq"),
    options={"amsgrad": False, "differentiable": False, "decoupled_weight_decay": True},
    reference=reference.adamw_step,
    unfused_step=_adamw_step,
    make_state=make_adam_state,
)
RULES = [ADAMW]


def rule_of(optimizer: torch.optim.Optimizer) -> Rule | None:
    """Return the rule whose very step an optimiser takes, if there is one."""
    rules = (rule for rule in RULES if isinstance(optimizer, rule.optimizer))
    step = type(optimizer).step
    return next((rule for rule in rules if unwrap(step) is unwrap(rule.optimizer.step)), None)


class AdamW(torch.optim.AdamW):
    """A `torch.optim.AdamW` whose stochastic rounding can be turned off.

    Under `GPM.attach` both project, update and restore in one pass, and round bf16 and fp16
    weights up or down at random, so that updates below their precision add up. With
    `stochastic_rounding=False` this one rounds to nearest. The choice is not in the state dict.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        stochastic_rounding: bool | None = None,
    ) -> None:
        if not isinstance(stochastic_rounding, bool | None):
            found = f"stochastic_rounding is {stochastic_rounding!r}"
            raise TypeError(f"{found}; expected None, True or False")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )
        self.stochastic_rounding = stochastic_rounding

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"stochastic_rounding": self.stochastic_rounding}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # `migrate.take_optimizer_anchors` reads these.
        self._loaded_anchors = dict(state_dict.get("anchors", {}))
