"""The interface of backends that project, update with AdamW and restore in one pass.

`gpm_fast.reference.adamw_step` is the mathematics. All of it is done in fp32 or better, and the
weight and its two averages are rounded to their dtype once, when they are stored.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from gpm_fast._backends.interface import Backend, Job, Problem


class Hyperparameters(NamedTuple):
    """One parameter group's numbers, which may change at every step."""

    lr: float | Tensor  # a tensor holds one number, on the CPU or on the jobs' device
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    maximize: bool


class AdamWJob(NamedTuple):
    """What stays the same for one weight from step to step."""

    restore: Job  # the weight's job for Mode.RESTORE on this backend, with its anchors
    group: int  # a position in `AdamWStep.groups`
    seed: int | None  # below 2³², for `reference.round_step`; None rounds to nearest
    slack: float = 0.0  # for `reference.damp`, in the anchors' unit; 0 without a seed


class AdamWStep(NamedTuple):
    """One step's tensors: an entry for each job in the first five fields.

    A job's four matrices have passed every check, do not overlap, and all have the dtype, layout
    and alignment of its problem. Only the weight and the two averages are written.

    The last fields are those of torch's fused optimisers, so that a step need not wait for a GPU.
    As there, the caller adds 1 to `steps` before the launch, and takes `found_inf` off after it.
    """

    weights: Sequence[Tensor]
    gradients: Sequence[Tensor]
    exp_avgs: Sequence[Tensor]
    exp_avg_sqs: Sequence[Tensor]
    steps: Sequence[Tensor]  # 1 at the first step; on the CPU, or fp32 on the jobs' device
    groups: Sequence[Hyperparameters]
    grad_scale: Tensor | None = None  # one fp32 number on that device, which divides the gradients
    found_inf: Tensor | None = None  # likewise; unless it is 0, nothing is written


AdamWLaunch = Callable[[AdamWStep], None]
"""Runs one step. Whoever calls it keeps the jobs alive, and may rewrite their anchors in place."""


class AdamWBackend(Backend):
    """A backend with a kernel for the whole step. Its problems are those of Mode.RESTORE.

    `precision` is a value of `torch.get_float32_matmul_precision()`. Below "highest", the
    gradient's two products and the correction may use TF32 or bf16. W M never does.
    """

    def adamw_refusal(self, problem: Problem) -> str | None:
        """Return why the kernel cannot take a problem of one of `dtypes`, or None if it can."""
        return self.refusal(problem)

    def adamw_advice(self, problem: Problem, precision: str) -> str | None:
        """Return why three separate steps are known to be faster, or None.

        The kernel still takes the problem, which matters where weights must be rounded once.
        """
        return None

    @abstractmethod
    def prepare_adamw(self, jobs: Sequence[AdamWJob], precision: str) -> AdamWLaunch:
        """Do once what steps would repeat, for one or more jobs that are all on one device."""

    def describe_adamw(self, problem: Problem, precision: str) -> str:
        """Return the name of the kernel that the problem gets."""
        return self.describe(problem)
