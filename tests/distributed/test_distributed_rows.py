"""`RowAdamW` on several processes ends where one process ends."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import models, relative
from support.ranks import assert_same_on_all_ranks, on_ranks, parallel, run_on_ranks, whole
from support.sharded import alone, build, own_tokens, step
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    get_state_dict,
    set_optimizer_state_dict,
    set_state_dict,
)
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from gpm_fast import GPM, RowAdamW
from gpm_fast._distributed.group import Processes
from gpm_fast._training import step as protected_step

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]
OLD, NEW = own_tokens((0, 1), 2, 10), own_tokens((0, 1), 4, 20)


def rows(model, gpm):
    return RowAdamW(model.parameters(), gpm, 2e-3, eps=1e-4, weight_decay=0.055)


def single_run(name, steps):
    """Return the memory, the first weights and the last, from a process that works alone."""
    model = build(name)
    gpm = models.recorded(
        model, OLD, **({"process_group": alone()} if dist.is_initialized() else {})
    )
    start, optimizer = [whole(p).clone() for p in model.parameters()], rows(model, gpm)
    for _ in range(steps):
        step(model, optimizer, NEW)
    gpm.verify()
    return gpm.state_dict(), start, list(map(whole, model.parameters()))


def assert_ends_alike(model, gpm, start, end):
    dist.barrier() if dist.is_initialized() else None
    assert max(gpm.verify().values()) < 1e-5
    for weight, first, last in zip(model.parameters(), start, end, strict=True):
        error, distance = (whole(weight) - last).norm(), (last - first).norm()
        assert error <= 1e-4 * distance, (error, distance)


def ends_where_one_process_ends(name, layout):
    memory, start, end = single_run(name, 4)
    model, place = parallel(build(name), layout)
    (gpm := GPM(model)).load_state_dict(memory)
    optimizer = rows(model, gpm)
    sent = [step(model, optimizer, NEW.chunk(place[1])[place[0]]) for _ in range(4)][-1]
    assert_ends_alike(model, gpm, start, end)
    is_cut = name == "gpt2" or "tp" in layout
    # The gradients' coefficients, their energies and the restore each take one message.
    assert sent.total() - sent["numbers"] == 3 * is_cut
    assert ("fused with RowAdamW" in gpm.describe()) == (name == "llama")


@pytest.mark.parametrize(
    ("world", "name", "layout"),
    [
        (2, "llama", "ddp"),
        (2, "llama", "fsdp"),
        pytest.param(2, "llama", "tp", marks=pytest.mark.slow),
        pytest.param(4, "gpt2", "fsdp", marks=pytest.mark.slow),
        pytest.param(4, "llama", "fsdp+tp", marks=pytest.mark.slow),
    ],
)
def test_it_ends_where_one_process_ends(world, name, layout):
    run_on_ranks(world, ends_where_one_process_ends, name=name, layout=layout)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@on_ranks(2)
def test_replicas_stay_equal_when_one_alone_verifies_and_saves(tmp_path, dtype):
    model, place = parallel(build("llama").to(dtype), "ddp")
    protected_step._SECONDS_TO_MEET = 0.05
    optimizer = rows(model, gpm := models.recorded(model, own_tokens(place, 1, 10)))
    for number in range(4):
        step(model, optimizer, own_tokens(place, 4, 20))
        if dist.get_rank() == 0:
            gpm.verify()
            gpm.save(tmp_path / str(number))
        assert_same_on_all_ranks(model.parameters())
    gpm.consolidate([own_tokens(place, 1, 30)], progress=False)
    step(model, optimizer, own_tokens(place, 4, 20))
    assert_same_on_all_ranks(model.parameters())


@on_ranks(2)
def test_a_meeting_of_all_processes_does_not_answer_for_the_next_one():
    dist.barrier()
    assert Processes(None).all_come("the same step", 30)
    assert dist.get_rank() or not Processes(None).all_come("the same step", 0.01)


def named(states):
    return dict(zip(("model", "rest"), states, strict=True))


def save_sharded(folder, name):
    memory, *_ = single_run(name, 0)
    model, place = parallel(build(name), "fsdp")
    (gpm := GPM(model)).load_state_dict(memory)
    optimizer = rows(model, gpm)
    for _ in range(3):
        step(model, optimizer, NEW.chunk(place[1])[place[0]])
    # The state makes round trips in its other forms first.
    for option in ("full_state_dict", "flatten_optimizer_state_dict"):
        options = StateDictOptions(**{option: True})
        state = get_optimizer_state_dict(model, optimizer, options=options)
        set_optimizer_state_dict(model, optimizer, state, options=options)
    dcp.save(named(get_state_dict(model, optimizer)), checkpoint_id=folder / "state")
    gpm.save(folder / "memory")


def resume(folder, name):
    _, start, end = single_run(name, 6)
    model, place = parallel(build(name), "fsdp") if dist.is_initialized() else (build(name), (0, 1))
    (gpm := GPM(model)).load(folder / "memory")
    state = named(get_state_dict(model, optimizer := rows(model, gpm)))
    dcp.load(state, checkpoint_id=folder / "state")
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["rest"]
    )
    for _ in range(3):
        step(model, optimizer, NEW.chunk(place[1])[place[0]])
    assert_ends_alike(model, gpm, start, end)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_distributed_checkpoint_resumes_at_any_world_size(tmp_path, name):
    run_on_ranks(4, save_sharded, folder=tmp_path, name=name)
    run_on_ranks(2, resume, folder=tmp_path, name=name)
    resume(tmp_path, name)


@on_ranks(2)
def test_an_empty_shard_takes_its_step_and_keeps_the_same_decay():
    model = fully_shard(torch.nn.Linear(8, 1, bias=False))
    gpm, before = GPM(model), whole(model.weight).clone()
    gpm.import_bases([torch.eye(8)[:, :2]])
    optimizer = rows(model, gpm)
    model(torch.ones(2, 8)).sum().backward()
    optimizer.step()
    assert_same_on_all_ranks([optimizer.state[model.weight]["backlog"][:1]])
    gpm.verify()
    assert relative(whole(model.weight)[:, :2] - before[:, :2], before) < 1e-6
    assert (whole(model.weight)[:, 2:] < before[:, 2:] - 0.002).all()


@on_ranks(2)
def test_a_wrapper_that_deals_out_the_weights_is_refused():
    model, place = parallel(build("llama"), "ddp")
    gpm = models.recorded(model, own_tokens(place, 1, 10))
    with pytest.raises(ValueError, match="ZeroRedundancyOptimizer is not served"):
        ZeroRedundancyOptimizer(model.parameters(), RowAdamW, gpm=gpm)
