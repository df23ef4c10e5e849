"""`gpm_fast.RowAdamW`: AdamW with one second moment for each output unit of a projected weight."""

import torch

from gpm_fast import reference
from gpm_fast._backends.rule import Rule

ROW_ADAMW = Rule(
    "RowAdamW",
    "row_adamw",
    torch.optim.AdamW,
    state=("exp_avg", "exp_avg_sq_row"),
    options={},
    reference=reference.row_adamw_step,
    unfused_step=print,
    make_state=print,
    row_state=("exp_avg_sq_row",),
    always_restores=False,
)
