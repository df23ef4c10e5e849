"""Each rank records its own data, and all end with the same bases."""

import pytest
import torch
import torch.distributed as dist
from support import models, same_bits
from support.bases import share
from support.ranks import assert_same_on_all_ranks, collectives, mesh_of, on_ranks, parallel
from support.sharded import alone, assert_promise, assert_same_spans, build, own_tokens
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from gpm_fast import GPM, CoverageWarning, update_basis
from gpm_fast._bases.accumulator import Accumulator

pytestmark = pytest.mark.host


@pytest.mark.parametrize("method", ["exact", "randomized", "incremental"])
@on_ranks(4)
def test_each_method_with_unequal_amounts_over_two_tasks(method):
    layer, best = nn.Linear(600, 2), None  # so wide that the streaming methods truly stream
    gpm = GPM(layer, 0.6, 24, method, normalize=False, rebalance=False)
    for task in range(2):
        mixing = torch.randn(600, 600) * 0.9 ** torch.arange(600.0)[:, None]
        parts = [torch.randn(n, 600) @ mixing.roll(n, 0) for n in (700, 0, 3, 300)]
        with gpm.record():
            for rows in parts[dist.get_rank()].split(128) if dist.get_rank() != 1 else ():
                layer(rows)
        rows, basis, report = torch.cat(parts), gpm.bases[""], gpm.report().layers[0]
        best = update_basis(rows, best, threshold=0.6, method="exact")
        assert_same_on_all_ranks([basis])
        assert (report.history[task].samples, report.history[task].method) == (1003, method)
        assert 0.6 <= report.history[task].captured <= share(rows, basis) + 1e-5
        assert basis.shape[1] <= best.shape[1] + (method != "exact")
        if method == "exact":
            assert_same_spans({"": basis}, {"": best})


@on_ranks(4)
def test_the_eigenproblems_are_dealt_out_and_messages_do_not_grow_with_the_samples():
    model, solved, finish = (
        nn.Sequential(*(nn.Linear(12, 12) for _ in range(8))),
        [],
        Accumulator.finish,
    )
    Accumulator.finish = lambda accumulator: solved.append(accumulator) or finish(accumulator)
    sizes = []
    for count in (20, 2000):
        gpm = GPM(model, max_rank=2)
        with collectives() as sent, gpm.record():
            model(torch.randn(count, 12) + dist.get_rank())
        sizes.append(sent["numbers"])
    assert len(solved) == 2 * 2
    assert sizes[1] < 1.1 * sizes[0]


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_ranks(4)
def test_consolidate_with_unequal_padded_batches_leaves_the_model_resharded(layout):
    def batch(length):
        mask = torch.arange(length) < torch.tensor([[length], [2]])
        return {"input_ids": models.tokens(2, length), "attention_mask": mask}

    single, (model, _) = build("llama"), parallel(build("llama"), layout)
    everyones = [[batch(3 + i) for i in range(count)] for count in (0, 3, 1, 2)]
    expected, gpm = GPM(single, threshold=0.8, process_group=alone()), GPM(model, threshold=0.8)
    expected.consolidate([b for own in everyones for b in own], progress=False)
    gpm.consolidate(iter(everyones[dist.get_rank()]), progress=False)
    assert all(isinstance(p, DTensor) == (layout == "fsdp") for p in model.parameters())
    assert_same_spans(gpm.bases, expected.bases)
    assert {layer.history[0].samples for layer in gpm.report().layers} == {34}
    shares = gpm.coverage(everyones[dist.get_rank()], progress=False)
    theirs = expected.coverage([b for own in everyones for b in own], progress=False)
    assert shares == pytest.approx(theirs, abs=1e-4)
    with pytest.raises(ValueError, match="batches is empty"):
        gpm.consolidate([], progress=False)


@on_ranks(2)
def test_sequence_parallelism_counts_each_sample_once():
    def net():
        torch.manual_seed(0)
        return nn.Sequential(
            nn.LayerNorm(12), nn.Linear(12, 20), nn.GELU(), nn.Linear(20, 12), nn.Linear(12, 4)
        )

    single, model, x = net(), net(), torch.randn(3, 8, 12)
    plan = {
        "0": SequenceParallel(),
        "1": ColwiseParallel(input_layouts=Shard(1)),
        "3": RowwiseParallel(output_layouts=Shard(1)),
        "4": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    parallelize_module(model, mesh_of(2), plan)
    expected, gpm = GPM(single, threshold=0.8, process_group=alone()), GPM(model, threshold=0.8)
    expected.consolidate([x], progress=False)
    gpm.consolidate([x.chunk(2, dim=1)[dist.get_rank()]], progress=False)
    assert_same_spans(gpm.bases, expected.bases)
    assert [layer.history[0].samples for layer in gpm.report().layers] == [24] * 3


@pytest.mark.parametrize("is_divided", [False, True])
@on_ranks(2)
def test_a_tensor_parallel_group_may_repeat_or_divide_a_stacks_samples(is_divided):
    def recorded(model, part, **options):
        gpm = GPM(model, threshold=0.7, **options)
        with gpm.record():
            model[0](part)
            model[1](x)
        return gpm

    single, model = (nn.ModuleList([nn.Conv1d(6, 9, 3, groups=3), nn.Linear(8, 4)]) for _ in "ab")
    x = torch.randn(4, 6, 8)
    parallelize_module(model, mesh_of(2), {"1": ColwiseParallel()})
    expected = recorded(single, x, process_group=alone())
    gpm = recorded(model, x.chunk(2)[dist.get_rank()] if is_divided else x)
    assert_same_on_all_ranks(list(gpm.bases.values()))
    assert_same_spans(gpm.bases, expected.bases)
    assert [layer.history[0].samples for layer in gpm.report().layers] == [24] * 4


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@on_ranks(2)
def test_an_error_on_one_rank_is_raised_on_all_and_changes_no_basis(layout):
    model, _ = parallel(nn.Sequential(nn.Linear(12, 12), nn.Linear(12, 3)), layout)
    gpm, is_faulty = GPM(model, threshold=0.5), dist.get_rank() == 1
    rows, finish = torch.randn(2, 30, 12), Accumulator.finish
    gpm.consolidate(rows[:1].unbind(), progress=False)
    before = dict(gpm.bases)

    def with_nan():
        model(rows[1] * (torch.nan if is_faulty else 1))
        model(rows[0])

    def with_own_fault():
        model(rows[1])
        if is_faulty:
            raise KeyError("no such task")

    def with_failing_solver():
        Accumulator.finish = (
            (lambda _: torch.linalg.inv(torch.zeros(2, 2))) if is_faulty else finish
        )
        model(rows[1])

    faults = {with_nan: "NaN", with_own_fault: "no such task", with_failing_solver: "singular"}
    for block, words in faults.items():
        with pytest.raises(Exception, match=words), gpm.record():
            block()
        assert gpm.report().recordings == 1
        assert all(same_bits(gpm.bases[name], basis) for name, basis in before.items())
    Accumulator.finish = finish
    with pytest.raises(ValueError, match="every process must use the same settings"):
        gpm.consolidate(rows.unbind(), threshold=0.9 if is_faulty else 0.8)
    with pytest.raises(ValueError, match=r"threshold is 2"):
        gpm.consolidate(rows.unbind(), threshold=2 if is_faulty else 0.8)
    gpm.consolidate(rows.unbind(), threshold=0.9, progress=False)
    assert gpm.bases["0"].shape[1] > before["0"].shape[1]


@on_ranks(2)
def test_a_layer_that_only_one_rank_reaches():
    experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))
    gpm, rows = GPM(experts, threshold=1.0), torch.randn(2, 3, 8)
    with pytest.warns(CoverageWarning, match="no input"), gpm.record():
        experts[dist.get_rank()](rows[dist.get_rank()])
    assert [basis.shape[1] for basis in gpm.bases.values()] == [3, 3, 0]
    assert all(share(rows[i], gpm.bases[str(i)]) > 0.9999 for i in range(2))


@on_ranks(4)
def test_each_stage_of_a_pipeline_has_its_own_group():
    mesh = mesh_of(2, 2)
    group, stage = mesh.get_group("inner"), mesh.get_local_rank("outer")
    model = build(["llama", "gpt2"][stage])
    with pytest.raises(ValueError, match="give each stage its process_group"):
        GPM(model).consolidate([models.tokens(1, 4)])
    torch.distributed.fsdp.fully_shard(model, mesh=mesh["inner"])
    place = (mesh.get_local_rank("inner"), 2)
    with pytest.raises(ValueError, match="pass a group that covers the whole mesh"):
        GPM(model, process_group=alone()).consolidate([models.tokens(1, 4)])
    gpm = GPM(model, threshold=1.0, process_group=group)
    for _ in range(1 + stage):
        gpm.consolidate([own_tokens(place, 1, 10)], progress=False)
    assert_promise(model, place, gpm=gpm)
