"""The bytes that a `GPM` holds."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpm_fast._distributed.dtensor import local_part


def bytes_held(roots: object, model: nn.Module, optimizers: Iterable[Optimizer]) -> dict[str, int]:
    """Return, for each device, the bytes of all tensors that `roots` keep alive.

    Whole storages count, each once. Those of the model and the optimisers do not.
    """
    parameters = list(model.parameters())
    states = [optimizer.state for optimizer in optimizers]
    theirs = _storages([parameters, [p.grad for p in parameters], list(model.buffers()), states])
    totals = Counter[str]()
    for (device, address), size in _storages(roots).items():
        if (device, address) not in theirs:
            totals[str(device)] += size
    return dict(+totals)


def _storages(root: object) -> dict[tuple[torch.device, int], int]:
    found, waiting, seen = {}, [root], {id(root): root}
    while waiting:
        item = waiting.pop()
        if not isinstance(item, Tensor):
            new = {id(inner): inner for inner in _contents(item) if id(inner) not in seen}
            seen |= new
            waiting += new.values()
        elif _owns_dense_memory(local := local_part(item)):
            storage = local.untyped_storage()
            found[local.device, storage.data_ptr()] = storage.nbytes()
    return found


def _owns_dense_memory(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided
    return is_dense and not hasattr(tensor, "is_borrowed")


def _contents(item: Any) -> Iterator[object]:
    """Yield what a container, or an object of this package, refers to."""
    if isinstance(item, Mapping):
        yield from item.values()
    elif isinstance(item, tuple | list | set | frozenset):
        yield from item
    elif isinstance(item, partial):
        yield from (item.func, item.args, item.keywords)
    elif isinstance(item, MethodType):
        yield item.__self__
    elif isinstance(item, FunctionType):
        for cell in item.__closure__ or ():
            with suppress(ValueError):  # The variable has no value.
                yield cell.cell_contents
    elif type(item).__module__.startswith("gpm_fast.") and not isinstance(item, Optimizer):
        yield from getattr(item, "__dict__", {}).values()
