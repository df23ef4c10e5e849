"""The text of `GPM.describe`: which kernel serves each layer, and whether its step is fused."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from gpm_fast._model.sites import ProtectedTensor
from gpm_fast._training.protections import Protection


class Fusion(NamedTuple):
    """How an attached optimiser's step serves a weight, for `describe`."""

    optimizer: str
    reason: str
    kernel: str = ""  # It is empty for three separate steps.


def describe_step(
    protections: Iterable[Protection], fusions: Mapping[ProtectedTensor, Fusion]
) -> str:
    """Return a line for each layer, after a verdict if an attached optimiser trains any."""
    lines, are_fused = [], dict[ProtectedTensor, bool]()
    for own, heading, line in (found for p in protections for found in p.describe()):
        if fusion := fusions.get(own):
            optimizer, reason, kernel = fusion
            line += f"; not fused, so {optimizer} takes three steps: {reason}"
            line = f"{heading} {kernel}, fused with {optimizer}; {reason}" if kernel else line
            are_fused |= {own: bool(kernel)} if own.tensor.requires_grad else {}
        lines.append(line)
    if are_fused:
        fused, count = sum(are_fused.values()), len(are_fused)
        share = "all" if fused == count else f"{fused} of the" if fused else "none of the"
        lines.insert(0, f"The whole step is fused for {share} {count} protected weights.")
    return "\n".join(lines)
