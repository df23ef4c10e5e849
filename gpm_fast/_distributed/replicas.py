"""Checks that all processes have the same layers, settings and bases."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._distributed.group import Processes

_SAME_CALLS = "every process must use the same settings, and load the same memory"


class Description(NamedTuple):
    """What processes compare of one layer."""

    form: Mapping[str, object]
    checksum: float = 0.0


def checksum(basis: Tensor) -> float:
    """Return a number that depends only on the span, so that rounding barely moves it."""
    probe = torch.arange(len(basis), dtype=torch.float32, device=basis.device).square_().cos_()
    return float(torch.mv(basis.detach().float().T, probe).square().sum())


def describe_basis(basis: Tensor, **settings: object) -> Description:
    form = {"d": len(basis), "k": basis.shape[1], "dtype": basis.dtype}
    return Description(settings | form, checksum(basis))


def check_alike(processes: Processes, layers: Sequence[Mapping[str, Description]]) -> None:
    """Raise on all processes if any one's layers, given by name, differ from the first's."""
    for rank, theirs in enumerate(layers):
        same_order = list(layers[0]) == list(theirs)
        for name in {**layers[0], **theirs}:
            one, other = layers[0].get(name), theirs.get(name)
            if one is None or other is None or not same_order:
                cause = "have different layers; for a pipeline, give each stage its process_group"
            elif odd := next((k for k in one.form if one.form[k] != other.form[k]), None):
                cause = (
                    f"have {odd} {one.form[odd]} and {other.form[odd]} for {name}; {_SAME_CALLS}"
                )
            elif not math.isclose(one.checksum, other.checksum, rel_tol=1e-4, abs_tol=1e-6):
                cause = f"have different bases for {name}; {_SAME_CALLS}"
            else:
                continue
            raise ValueError(
                f"ranks {processes.global_rank(0)} and {processes.global_rank(rank)} {cause}"
            )
