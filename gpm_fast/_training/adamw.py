"""`gpm_fast.AdamW`: torch's optimiser, with a switch for stochastic rounding."""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT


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
        # Beside a memory of format 2, which has no anchors, a checkpoint may have them here.
        self._loaded_anchors = dict(state_dict.get("anchors", {}))
