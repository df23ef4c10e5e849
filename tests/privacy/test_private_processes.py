"""Several processes make the private recording that one would make, with noise added once."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import models, zero
from support.privacy import NO_NOISE, PRIVATE, low_rank, mlp, sums_of
from support.ranks import as_under_torchrun, assert_same_on_all_ranks, on_ranks, parallel
from support.sharded import alone
from torch.utils.data import DataLoader, DistributedSampler

from gpm_fast import GPM
from gpm_fast._bases import private_sums

pytestmark = pytest.mark.host


def assert_as_one_process(single, everything, gpm, own):
    """Each layer is solved in just one process, from all examples and with the same σ."""
    reference, noised, add = GPM(single, process_group=alone()), [], private_sums.with_noise
    expected = sums_of(lambda: reference.consolidate(everything, **NO_NOISE))
    private_sums.with_noise = lambda *given: noised.append(1) or add(*given)
    found = sums_of(lambda: gpm.consolidate(own, **NO_NOISE))
    private_sums.with_noise, everyones = add, [None] * dist.get_world_size()
    dist.all_gather_object(everyones, ([*found.grams], len(noised)))
    assert sorted(name for names, _ in everyones for name in names) == sorted(expected.grams)
    assert sum(count for _, count in everyones) == sum(map(len, expected.grams.values()))
    for name, gram in found.grams.items():
        assert (gram - expected.grams[name]).norm() < 1e-3, name
        assert found.sigma == expected.sigma
        assert found.examples == pytest.approx(expected.examples, abs=0.01)
    gpm.consolidate(own, **PRIVATE | {"epsilon": 50})
    counts = torch.tensor([layer.samples for layer in gpm.report().layers])
    assert_same_on_all_ranks([*gpm.bases.values(), counts])


def under(layout):
    model = models.mixtral() if layout == "ddp" else models.llama()
    single, ids = copy.deepcopy(model), models.tokens(9, 4)
    if layout == "zero3":
        wrapped, place, count = zero.engine_of(model, 3).module, dist.get_rank(), 2
    else:
        wrapped, (place, count) = parallel(model, layout)
    parts = ids.split({1: [9], 2: [1, 8], 4: [0, 1, 5, 3]}[count])
    own = parts[place].split(3) if len(parts[place]) else []
    assert_as_one_process(single, [ids], GPM(wrapped), own)


@pytest.mark.parametrize(
    "layout", ["ddp", "fsdp", "tp", pytest.param("zero3", marks=pytest.mark.slow)]
)
@on_ranks(2)
def test_unequal_parts_on_two_processes(layout):
    under(layout)


@pytest.mark.parametrize("layout", ["hsdp", "fsdp+tp"])
@on_ranks(4)
def test_on_four_processes_of_which_one_may_have_no_data(layout):
    under(layout)


@on_ranks(2)
def test_a_loader_that_fills_up_with_repeats_gives_each_example_once():
    from accelerate.data_loader import prepare_data_loader

    as_under_torchrun()
    model, x = mlp(), low_rank(11)
    prepared = prepare_data_loader(DataLoader(x, 4), num_processes=2, process_index=dist.get_rank())
    for loader in (DataLoader(x, 4, sampler=DistributedSampler(x)), prepared):
        assert sum(map(len, loader)) > 5
        assert_as_one_process(model, [x], GPM(model), loader)


@on_ranks(2)
def test_what_one_process_gets_wrong_is_refused_in_all():
    gpm, x, rank = GPM(mlp()), low_rank(20), dist.get_rank()
    cases = [
        ([x.roll(rank, 0)], {}, "ranks 0 and 1 recorded the same examples"),
        ([x + rank], {"epsilon": 1 + rank}, "have privacy"),
        ([x + rank], {"epsilon": None, "delta": None} if rank else {}, "have privacy"),
        ([x + rank], {"delta": 0.5 + rank}, "delta is 1.5"),
        ([x / rank], {}, "samples have a NaN or an inf"),
    ]
    for batches, options, message in cases:
        with pytest.raises(ValueError, match=message):
            gpm.consolidate(batches, **PRIVATE | options)
    assert not gpm.report().recordings
    x[:, -1] = 0
    with pytest.raises(ValueError, match="recorded the same examples"):
        GPM(torch.nn.Linear(16, 1)).consolidate([x], **PRIVATE)
