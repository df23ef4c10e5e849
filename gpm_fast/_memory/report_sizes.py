"""The report's sizes: the model's parameters by treatment."""

from math import prod

from torch import Tensor

from gpm_fast._model.scan import ModelScan

ParameterCounts = dict[str, dict[str, int]]
"""For "all" parameters and the "trainable" ones: how many are projected, held still, excluded."""


def count_parameters(scan: ModelScan) -> ParameterCounts:
    treatments: dict[Tensor, str] = {site.weight: "projected" for site in scan.projected()}
    treatments |= {held.parameter: "held still" for held in scan.held}
    treatments |= {rows.weight: "held still" for rows in scan.tokens.learning}
    treatments |= dict.fromkeys(scan.excluded.values(), "excluded")
    counts = {
        scope: dict.fromkeys(("projected", "held still", "excluded"), 0)
        for scope in ("all", "trainable")
    }
    for parameter, treatment in treatments.items():
        # A 4-bit weight's own shape is that of its packed bytes.
        shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
        size = prod(shape or parameter.shape)
        counts["all"][treatment] += size
        counts["trainable"][treatment] += size * parameter.requires_grad
    return counts
