"""`Rule`: an optimiser's update, which a backend may fuse with the projection and the restore.

A fused step is done in fp32 or better. The weight and its state are rounded to their dtype once,
when they are stored.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer


class Hyperparameters(NamedTuple):
    """One parameter group's numbers, which may change at every step."""

    lr: float | Tensor  # A tensor holds one number, on the CPU or on the jobs' device.
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool


class Update(NamedTuple):
    """One step's tensors. Each list but `groups` has an entry for each job.

    A job's matrices have passed every check, do not overlap, and have the dtype, layout and
    alignment of its problem. The gradient is not written.

    `grad_scale` and `found_inf` are as in torch's fused optimisers, and save a wait for a GPU.
    As there, the caller adds 1 to `steps` before the launch, and takes `found_inf` off after it.
    """

    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    state: Sequence[Sequence[Tensor]]  # This has a list for each name in the rule's `state`.
    steps: Sequence[Tensor]  # Each is 1 at the first step; on the CPU, or fp32 on the jobs' device.
    groups: Sequence[Hyperparameters]
    grad_scale: Tensor | None = None  # This fp32 number on that device divides the gradients.
    found_inf: Tensor | None = None  # Unless this is 0, nothing is written.
    # A rule that need not always restore does so only with this, and otherwise is given no decay.
    restores: bool = True
    # A launch calls this once its host work is done, and before it writes anything. It may raise.
    wait: Callable[[], object] = bool


@dataclass(frozen=True, eq=False)
class Rule:
    """All that the package knows of one optimiser's update."""

    name: str
    kernel: str  # This names the C++ kernel, and the module of the Triton kernel.
    optimizer: type[Optimizer]  # The rule serves this class, and subclasses that keep its `step`.
    state: tuple[str, ...]  # These are a weight's one or two moments in the optimiser's state.
    options: Mapping[str, bool]  # A parameter group is fused only with these settings.
    # This is the fused step's mathematics, with the arguments of `reference.adamw_step`.
    reference: Callable[..., Sequence[Tensor]]
    # This takes the optimiser's own step on an update with one group, given all of its settings.
    unfused_step: Callable[[Update, Mapping[str, Any]], None]
    make_state: Callable[[Any, dict[str, Any], Tensor], None]  # It takes optimiser, group, weight.
    row_state: tuple[str, ...] = ()  # These, the last of `state`, hold one fp32 for each vector.
    always_restores: bool = True  # Otherwise `reference` also takes `Update.restores`.


class UpdateKind(NamedTuple):
    """All that the kernel of a fused step depends on, besides the layer.

    Below a `precision` of "highest", the gradient's two products and the correction may use TF32
    or bf16. W M never does.
    """

    rule: Rule
    precision: str = "highest"
    stochastic_rounding: bool = False

    def rounds_stochastically(self, dtype: torch.dtype) -> bool:
        """Return whether weights of a dtype round so, which is far slower in three steps."""
        return self.stochastic_rounding and dtype.itemsize == 2
