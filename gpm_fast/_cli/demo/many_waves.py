"""More waves than a memory of a fixed size has room for."""

import copy
import warnings
from statistics import fmean

from torch import nn

from gpm_fast import GPM, AdamW, CoverageWarning
from gpm_fast._cli.demo.digits import load_waves
from gpm_fast._cli.demo.waves import learn
from gpm_fast._table import format_table

_WAVES, _GROUP = 20, 5
_SIDE, _HIDDEN, _MAX_RANK = 16, 128, 64


def show_many_waves(epochs: int, backend: str | None) -> None:
    """Print what is left of each wave without a memory, with a full one and when rebalancing."""
    print(f"\nNow a two-layer network learns {_WAVES} waves, in a memory of max_rank={_MAX_RANK}.")
    print("The table gives its accuracy after the last wave.\n", flush=True)
    waves, rows = load_waves(_WAVES, _SIDE), []
    start = nn.Sequential(nn.Linear(_SIDE**2, _HIDDEN), nn.ReLU(), nn.Linear(_HIDDEN, 10))
    groups = range(0, _WAVES, _GROUP)
    for title, rebalance in ("plain AdamW", None), ("GPM", False), ("GPM, rebalance=True", True):
        model, gpm = copy.deepcopy(start), None
        if rebalance is not None:
            gpm = GPM(model, 0.99, _MAX_RANK, backend=backend, rebalance=rebalance)
        optimizer = AdamW(model.parameters(), lr=1e-2, fused=True)
        with warnings.catch_warnings():
            # The memory is too small on purpose, and the table shows what that costs.
            warnings.simplefilter("ignore", CoverageWarning)
            *_, final = learn(model, optimizer, waves, epochs, gpm, batch_size=64)
        means = [*(fmean(final[first : first + _GROUP]) for first in groups), fmean(final)]
        rank = max(basis.shape[1] for basis in gpm.bases.values()) if gpm else "-"
        rows.append([title, rank, *(f"{mean:.0%}" for mean in means)])
    spans = (f"waves {first + 1}-{first + _GROUP}" for first in groups)
    print(format_table(["", "k", *spans, "all"], rows))
    print("A full memory protects no more waves. A rebalanced one shares its room among them all.")
