"""`gpm_fast.AdamW`: torch's optimiser, with room for an attached `GPM` to update the weights."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gpm_fast._torch_compat import without_step_hooks

_TORCH_STEP = without_step_hooks(torch.optim.AdamW.step)


class AdamW(torch.optim.AdamW):
    """A `torch.optim.AdamW` that, under `GPM.attach`, projects, updates and restores in one pass.

    With `stochastic_rounding`, that pass rounds bf16 and fp16 weights up or down at random, so
    that updates below their precision add up. The choice is not part of the state dict.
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
        stochastic_rounding: bool = False,
    ) -> None:
        if not isinstance(stochastic_rounding, bool):
            raise TypeError(f"stochastic_rounding is {stochastic_rounding!r}; expected a bool")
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
        # An attachment's hook leaves one for the coming step. It returns the ids that it updated.
        self._fused_updates: dict[object, Callable[[AdamW], Collection[int]]] = {}
        # Anchors taken anew from rounded weights would differ, so a resume needs these, by layer.
        self._anchors: dict[str, Tensor] = {}
        self._loaded_anchors: dict[str, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        own = {"stochastic_rounding": self.stochastic_rounding, "_fused_updates": {}}
        return super().__getstate__() | own | {"_anchors": {}, "_loaded_anchors": {}}

    def state_dict(self) -> dict[str, Any]:
        """Return torch's state. Stochastic rounding adds "anchors", which torch's AdamW ignores."""
        anchors = self._anchors | self._loaded_anchors
        return super().state_dict() | ({"anchors": anchors} if anchors else {})

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        anchors = state_dict.get("anchors", {}) if self.stochastic_rounding else {}
        self._loaded_anchors = {name: values.clone() for name, values in anchors.items()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self._fused_updates:
            return _TORCH_STEP(self, closure)
        updates, self._fused_updates = self._fused_updates, {}
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            done = {key for update in updates.values() for key in update(self)}
        groups = self.param_groups
        rest = [g | {"params": [p for p in g["params"] if id(p) not in done]} for g in groups]
        try:
            self.param_groups = rest
            _TORCH_STEP(self)
        finally:
            self.param_groups = groups
        return loss
