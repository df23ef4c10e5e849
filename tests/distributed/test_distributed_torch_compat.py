"""Each private name of torch.distributed that the package uses still does what it is used for."""

import pytest
import torch
import torch.distributed as dist
from support.ranks import mesh_of, on_ranks
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

from gpm_fast import _torch_compat as compat

pytestmark = pytest.mark.host


@on_ranks(2)
def test_distributed_insides():
    model = fully_shard(nn.Sequential(nn.Linear(4, 4, bias=False)), mesh=mesh_of(2))
    shard = model[0].weight
    assert compat.local_tensor(shard).data_ptr() == shard.to_local().data_ptr()
    model.unshard()
    assert compat.fsdp_modules(model[0]) == [model]
    [(slot, found)] = compat.fsdp_shards(model)
    assert slot == (model[0], "weight")
    assert found is shard is not model[0].weight

    compat.default_store("test").add("count", 1)
    dist.barrier()
    assert compat.default_store("test").add("count", 0) == 2
    for overlaps in (False, True):
        parameters = nn.Linear(2, 2).parameters()
        zero = ZeroRedundancyOptimizer(parameters, torch.optim.SGD, overlap_with_ddp=overlaps)
        assert compat.steps_during_backward(zero) == overlaps
