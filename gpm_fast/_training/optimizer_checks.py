"""Checks for an attached optimiser that trains what nothing protects, or cannot learn."""

import torch
from torch import Tensor, nn, optim
from torch.optim import Optimizer

from gpm_fast._memory.memory import Memory
from gpm_fast._model.fsdp import own_parameters
from gpm_fast._model.scan import ModelScan
from gpm_fast._training.adamw import rule_of
from gpm_fast._training.optimizers import held_optimizers, parameters_of
from gpm_fast._warnings import CoverageWarning, GPMWarning, some, warn

_DIVIDING = (optim.Adagrad, optim.Adam, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop)
_LEAST_FP16_EPS = 1e-4


def check_fp16_eps(optimizer: Optimizer) -> None:
    """Refuse an optimiser whose squared gradients underflow, so that it divides by `eps` alone."""
    for own in (optimizer, *held_optimizers(optimizer)):
        for group in own.param_groups if isinstance(own, _DIVIDING) else ():
            in_fp16 = any(p.dtype is torch.float16 and p.requires_grad for p in group["params"])
            if in_fp16 and group["eps"] < _LEAST_FP16_EPS:
                raise ValueError(
                    f"{type(own).__name__} has fp16 weights and eps={group['eps']:g}. Their "
                    "squared gradients underflow, and the huge steps that follow wreck the model. "
                    "Load it with dtype=torch.bfloat16 or torch.float32, or raise eps (the "
                    f"Trainer's adam_epsilon) to {_LEAST_FP16_EPS:g}"
                )


def rounds_to_nearest(optimizer: Optimizer) -> bool:
    """Return whether neither GPM nor, by its options, the optimiser itself keeps small updates."""
    if any(map(rule_of, (optimizer, *held_optimizers(optimizer)))):
        return False
    options = vars(optimizer) | optimizer.defaults
    cures = (on for name, on in options.items() if "stochastic" in name or "kahan" in name)
    return not any(on is True for on in cures)


def warn_of_lost_updates(optimizer: Optimizer, dtype: torch.dtype) -> None:
    warn(
        GPMWarning,
        f"{type(optimizer).__name__} trains weights in {dtype}, and its own rounding loses small "
        "updates, with or without GPM; use torch.optim.AdamW, which GPM rounds stochastically, or "
        "keep the weights in fp32",
    )


def warn_of_foreign_parameters(optimizer: Optimizer, model: nn.Module) -> None:
    known = set(own_parameters(model))
    if foreign := [p for p in parameters_of(optimizer) if p.requires_grad and p not in known]:
        warn(
            CoverageWarning,
            f"the optimiser also trains {len(foreign)} parameters that are not in GPM's model, "
            "and nothing protects against those; make the GPM on the outermost module, and "
            "exclude what should train freely. If the model has replaced them, as a resize does "
            "an untied head, make a new optimiser",
        )


def warn_of_futility(optimizer: Optimizer, scan: ModelScan, memory: Memory) -> list[Tensor]:
    """Warn of layers that train with no basis, and of an optimiser that can move nothing.

    Return the optimiser's frozen weights that have no basis.
    """
    trained = {p for p in parameters_of(optimizer) if p.requires_grad}
    owners = [(site, site) for site in scan.sites if site.is_projected]
    owners += [(site, adapter.base) for adapter in scan.adapters for site in adapter[1:]]
    entries = [(base, site, memory.entry(base)) for site, base in owners if site.weight in trained]
    if unrecorded := [*dict.fromkeys(base.label for base, _, e in entries if not e.history)]:
        warn(
            CoverageWarning,
            f"{some(unrecorded)}: the layer trains but was never recorded, so nothing is protected "
            "there or after it; record the old tasks again, freeze it, or exclude it if it is new",
        )
    stuck = {site.weight for _, site, _ in entries}
    stuck -= {site.weight for _, site, e in entries if e.basis.shape[1] < len(e.basis)}
    if trained <= stuck | {held.tensor for held in scan.held()}:
        warn(
            CoverageWarning,
            "nothing in the optimiser can move: each of its parameters is frozen, held still or "
            "in a full layer; gpm.report() says why, and exclude= frees one",
        )
    frozen = set(parameters_of(optimizer)) - trained
    return [s.weight for s, base in owners if s.weight in frozen and not memory.entry(base).history]
