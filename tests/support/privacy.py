"""Looks inside a private recording, at the sums that its noise is added to."""

import random
import warnings
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import nn

from gpm_fast import GPM, GPMWarning
from gpm_fast._bases import privacy, private_sums

PRIVATE = {"epsilon": 3.0, "delta": 1e-6, "progress": False}
NO_NOISE = PRIVATE | {"epsilon": 1e12}


def seeded_noise():
    return patch.object(privacy, "os", SimpleNamespace(urandom=random.Random(0).randbytes))


def sums_of(record):
    """Returns what `record()` adds noise to: the matrices by layer, the count, and σ."""
    seen = SimpleNamespace(grams={}, sigma=None, examples=None)
    finish = private_sums.PrivateSums.finish

    def spy(self):
        lower = self._lower.tril()
        seen.grams[self._label] = lower + lower.tril(-1).mT
        seen.sigma, seen.examples = self.sigma, self.examples
        return finish(self)

    with patch.object(private_sums.PrivateSums, "finish", spy), warnings.catch_warnings():
        warnings.simplefilter("ignore", GPMWarning)
        record()
    return seen


def sums(model, batches, settings=None, **options):
    gpm = GPM(model, **settings or {})
    return sums_of(lambda: gpm.consolidate(batches, **NO_NOISE | options))


def assert_same_sums(one, other, allowed=1e-3):
    """An example has a norm of about 1, so this allows a thousandth of one."""
    assert one.grams.keys() == other.grams.keys()
    assert abs(one.examples - other.examples) < 0.01
    for name, gram in one.grams.items():
        assert (gram - other.grams[name]).norm() < allowed, name


def calls_of(model):
    """Returns a list that gains the number of rows in each call of the model."""
    rows = []

    def note(_, args, kwargs):
        rows.append(len(next(iter((*args, *kwargs.values())))))

    model.register_forward_pre_hook(note, with_kwargs=True)
    return rows


def padded(rows, side, extra=0):
    ids = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side)
    ids = nn.functional.pad(ids, (extra, 0) if side == "left" else (0, extra))
    return {"input_ids": ids, "attention_mask": (ids > 0).long()}


def mlp(width=16):
    return nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 2))


def low_rank(count, width=16, rank=3):
    return torch.randn(count, rank) @ torch.randn(rank, width)
