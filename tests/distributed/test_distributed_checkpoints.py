"""The memory file between world sizes, beside other checkpoints; and what is refused."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
from support import ROOT, models, relative, same_bits
from support.ranks import (
    as_under_torchrun,
    assert_same_on_all_ranks,
    mesh_of,
    on_ranks,
    parallel,
    run_on_ranks,
    torchrun,
    whole,
)
from support.sharded import adamw, assert_promise, build, own_tokens, step
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

from gpm_fast import GPM
from gpm_fast._memory import file

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::gpm_fast.PrivacyWarning")]


def save_on_four(folder):
    model, place = parallel(build("gpt2"), "hsdp")
    gpm, optimizer = assert_promise(model, place)
    writes, write = [], file.write
    file.write = lambda *arguments: writes.append(1) or write(*arguments)
    gpm.save(folder / "memory.safetensors")
    assert (folder / "memory.safetensors").exists()
    dist.all_reduce(count := torch.tensor(len(writes)))
    assert count == 1
    model.reshard()
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=folder / "weights")
    old = torch.cat([own_tokens((rank, 4), 1, 10) for rank in range(4)])
    kept = models.evaluate(model, old)
    if dist.get_rank() == 0:
        gpm.save(folder / "by one.safetensors")
        torch.save((old, kept, dict(gpm.bases)), folder / "expected")


def resume(folder):
    old, kept, bases = torch.load(folder / "expected")
    model, place = (
        parallel(build("gpt2"), "fsdp") if dist.is_initialized() else (build("gpt2"), (0, 1))
    )
    gpm, optimizer = GPM(model), adamw(model)
    gpm.load(folder / ("memory.safetensors" if place[0] else "by one.safetensors"))
    assert all(same_bits(gpm.bases[name], basis) for name, basis in bases.items())
    gpm.attach(optimizer)
    state = dict(enumerate(get_state_dict(model, optimizer)))  # it steps, and so takes anchors
    dcp.load(state, checkpoint_id=folder / "weights")
    set_state_dict(model, optimizer, model_state_dict=state[0], optim_state_dict=state[1])
    before = [whole(weight).clone() for weight in model.parameters()]
    for _ in range(3):
        step(model, optimizer, own_tokens(place, 4, 30))
    assert not all(map(torch.equal, map(whole, model.parameters()), before))
    assert relative(models.evaluate(model, old) - kept, kept) < 1e-4


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_file_loads_at_any_world_size_beside_a_distributed_checkpoint(tmp_path):
    run_on_ranks(4, save_on_four, folder=tmp_path)
    run_on_ranks(2, resume, folder=tmp_path)
    resume(tmp_path)


@on_ranks(2)
def test_a_failed_save_is_raised_on_each_rank_and_a_missing_load_is_noticed(tmp_path):
    model, place = parallel(build("llama"), "ddp")
    gpm = models.recorded(model, own_tokens(place, 1, 0))
    with pytest.raises(OSError, match="there is no folder"):
        gpm.save(tmp_path / "absent" / "memory.safetensors")
    gpm.save(tmp_path / "memory.safetensors")
    gpm, optimizer = GPM(model), adamw(model)
    if dist.get_rank() == 0:
        gpm.load(tmp_path / "memory.safetensors")
    with pytest.raises(ValueError, match="load the same memory"):
        gpm.attach(optimizer)


@pytest.mark.slow
@on_ranks(2)
def test_the_trainers_callback_under_ddp(tmp_path):
    from gpm_fast.integrations.transformers import GPMCallback

    as_under_torchrun()
    model, old = build("llama"), own_tokens((dist.get_rank(), 2), 1, 0)
    gpm, kept = models.recorded(model, old), models.evaluate(model, old)
    data = [{"input_ids": row, "labels": row} for row in own_tokens((0, 1), 16, 5)]

    def train(model, gpm, steps, checkpoint=None):
        options = {"learning_rate": 1e-2, "save_steps": 2, "per_device_train_batch_size": 2}
        arguments = hf.TrainingArguments(
            tmp_path, max_steps=steps, use_cpu=True, ddp_backend="gloo", report_to=[], **options
        )
        trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[GPMCallback(gpm)])
        trainer.train(resume_from_checkpoint=checkpoint)
        assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)
        assert_same_on_all_ranks(model.parameters())
        assert relative(models.evaluate(model, old) - kept, kept) < 1e-4
        assert not torch.equal(model.lm_head.weight, build("llama").lm_head.weight)

    train(model, gpm, 2)
    dist.barrier()
    model = build("llama")
    train(model, GPM(model), 4, str(tmp_path / "checkpoint-2"))


@on_ranks(2)
def test_an_optimiser_that_shards_only_its_state_is_protected():
    model, place = parallel(build("llama"), "ddp")
    old = own_tokens(place, 1, 0)
    gpm, kept = models.recorded(model, old), models.evaluate(model, old)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
    gpm.attach(optimizer)
    for seed in range(4):
        step(model, optimizer, own_tokens(place, 4, 9 + seed))
    assert relative(models.evaluate(model, old) - kept, kept) < 1e-4
    assert_same_on_all_ranks(model.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("original", [False, True])
@on_ranks(2)
def test_fsdp1_is_refused(original):
    inner = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    early = GPM(inner)
    model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=original)
    for gpm in (early, GPM(model)):
        with pytest.raises(ValueError, match=r"FSDP1.*use FSDP2.*or DeepSpeed"):
            gpm.attach(adamw(model))


@on_ranks(2)
def test_an_optimiser_on_other_copies_of_the_weights_is_refused():
    model = nn.Linear(4, 4)
    unsharded = adamw(model)
    masters = torch.optim.AdamW([p.detach().clone().requires_grad_() for p in model.parameters()])
    model, _ = parallel(model, "fsdp")
    with torch.no_grad():
        model(torch.ones(4))
    for optimizer in (unsharded, masters, adamw(model)):  # the last holds the gathered weights
        with pytest.raises(
            ValueError, match=r"holds none of this model's.*Give it the model's own"
        ):
            GPM(model).attach(optimizer)


@pytest.mark.parametrize("is_flat", [False, True])
def test_master_copies_beside_real_parameters_are_refused(is_flat):
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 3))
    weights, biases = ([getattr(layer, name) for layer in model] for name in ("weight", "bias"))
    masters = [weight.detach().clone() for weight in weights]
    masters = [nn.utils.parameters_to_vector(masters)] if is_flat else masters
    with pytest.raises(ValueError, match=r"other tensors in place of.*Give it the model's own"):
        GPM(model).attach(torch.optim.AdamW(biases + masters))
    GPM(model).attach(torch.optim.AdamW([*biases, torch.zeros(7, 3)]))


@on_ranks(4)
def test_ddp_around_tensor_parallelism_is_refused():
    model, mesh = nn.Sequential(nn.Linear(4, 4)), mesh_of(2, 2)
    parallelize_module(model, mesh["inner"], {"0": RowwiseParallel()})
    model = nn.parallel.DistributedDataParallel(model, device_mesh=mesh["outer"])
    with pytest.raises(ValueError, match=r"DDP around tensor parallelism.*FSDP2"):
        GPM(model).attach(adamw(model))


@pytest.mark.slow
def test_the_example_under_torchrun(tmp_path):
    out = torchrun(ROOT / "examples/train_sharded.py", "--save", tmp_path / "memory")
    first, _, last = (line.partition(":")[2].split() for line in out.stdout.splitlines()[-3:])
    assert float(last[0]) < float(first[0]) + 0.02 < 0.1
    assert max(map(float, last)) < 1.5
    assert file.read(tmp_path / "memory").memory.recordings == 3
