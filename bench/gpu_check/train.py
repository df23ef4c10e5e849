"""The demo's transformer learns its waves of real digits on the GPU, through one backend."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gpm_fast import GPM
from gpm_fast._backends.cuda.config import MAX_RANK
from gpm_fast._backends.self_check import ERROR_BOUNDS
from gpm_fast._cli.bench.steps import kernels_in
from gpm_fast._cli.demo import DigitTransformer, Wave, learn, load_waves
from gpu_check.rows import GPU, Setting, attempt, drift
from gpu_check.summary import Row

_LEAST_KEPT = 0.8  # of the earlier waves' test images; without GPM about a third is kept
_TINY_IMAGES = 32  # one batch
TINY_STEPS = 5  # for each wave


def train(setting: Setting) -> Iterator[Row]:
    yield attempt("digits", partial(train_on_digits, setting))


def train_on_digits(setting: Setting) -> Row:
    """Return each wave's loss before and after its training, the drift, and the accuracies."""
    torch.manual_seed(0)
    if setting.tiny:
        waves = [Wave(*(part[:_TINY_IMAGES] for part in wave)) for wave in load_waves(2)]
        model, epochs, lr, max_rank = DigitTransformer(width=16, depth=1), TINY_STEPS, 2e-2, 6
    else:
        waves = load_waves(4)
        model, epochs, lr, max_rank = DigitTransformer(), 8, 1e-3, MAX_RANK
    waves = [Wave(*(part.to(GPU) for part in wave)) for wave in waves]
    gpm = GPM(
        model.to(GPU), threshold=0.99, max_rank=max_rank, rebalance=False, backend=setting.backend
    )

    optimizer = torch.optim.AdamW(model.parameters(), lr, fused=True)
    losses, drifts, training = [], [], learn(model, optimizer, waves, epochs, gpm)
    for wave in waves:
        bases, loss = dict(gpm.bases), _loss(model, wave)
        before = copy.deepcopy(model.state_dict())
        accuracies = next(training)
        losses.append([loss, _loss(model, wave)])
        for name, basis in bases.items():
            if basis.shape[1]:
                key = f"{name}.weight"
                drifts.append(drift(before[key], model.get_parameter(key), basis))

    kept = sum(accuracies[:-1]) / (len(waves) - 1)
    worst = float(torch.tensor(drifts).max())  # unlike Python's max, it keeps a NaN
    kernels = kernels_in(gpm.describe())
    row: Row = {"losses": losses, "drift": worst, "accuracies": accuracies, "kernels": kernels}
    row["result"] = (
        f"the last wave's loss fell from {losses[-1][0]:.2f} to {losses[-1][1]:.2f}; "
        f"the earlier waves end at {kept:.1%}; drift {worst:.0e}"
    )
    faults = _faults(losses, worst, 1 if setting.tiny else kept)
    return row | ({"error": "; ".join(faults)} if faults else {})


def _faults(losses: Sequence[Sequence[float]], worst_drift: float, kept: float) -> list[str]:
    met = {
        f"a wave's loss did not fall: {losses}": all(end < start for start, end in losses),
        f"W M drifted by {worst_drift:.1e}": worst_drift <= ERROR_BOUNDS[torch.float32],
        f"the earlier waves end at {kept:.1%}": kept >= _LEAST_KEPT,
    }
    return [fault for fault, is_met in met.items() if not is_met]


@torch.no_grad()
def _loss(model: nn.Module, wave: Wave) -> float:
    return float(cross_entropy(model(wave.train_images), wave.train_labels))
