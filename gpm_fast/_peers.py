"""Talk between the ranks of a process group. A single process is a group of one."""

import builtins
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

Group: TypeAlias = "dist.ProcessGroup"
T = TypeVar("T")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def check_group(group: object) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"process_group is a {type(group).__name__}; expected a ProcessGroup that this rank "
            "belongs to, such as mesh.get_group()"
        )


class Peers:
    """Every rank must make the same calls. Ranks are numbered within the group; None is all."""

    def __init__(self, group: "Group | None") -> None:
        self._group = group
        self.size = dist.get_world_size(group) if is_distributed() else 1
        self.rank = dist.get_rank(group) if self.size > 1 else 0

    @property
    def are_several(self) -> bool:
        return self.size > 1

    def global_rank(self, rank: int) -> int:
        return rank if self._group is None else dist.get_global_rank(self._group, rank)

    def each(self, work: Callable[[], T]) -> list[T]:
        """What `work` gives on each rank. If it fails on one, it is raised on all."""
        if not self.are_several:
            return [work()]
        answers: list[Any] = [None] * self.size
        try:
            answer = work()
        except Exception as error:
            dist.all_gather_object(answers, (None, _in_words(error)), self._group)
            raise
        dist.all_gather_object(answers, (answer, ""), self._group)
        self._raise_first([failure for _, failure in answers])
        return [answer for answer, _ in answers]

    def from_rank(self, rank: int, item: T) -> T:
        box = [item]
        if self.are_several:
            dist.broadcast_object_list(box, group=self._group, group_src=rank)
        return box[0]

    def broadcast_(self, rank: int, tensor: Tensor) -> None:
        if self.are_several and tensor.numel():
            sent = tensor.to(_carrier(self._group, tensor.device)).contiguous()
            dist.broadcast(sent, group=self._group, group_src=rank)
            tensor.copy_(sent)

    def sum_(self, tensor: Tensor) -> None:
        sent = tensor.to(_carrier(self._group, tensor.device))
        dist.all_reduce(sent, group=self._group)
        tensor.copy_(sent)

    def swap(self, out: Sequence[Tensor], to: int, into: Sequence[Tensor], source: int) -> None:
        """Sends and receives at once. Only the ranks that it names need to call it."""
        sent, received = (
            [t.to(_carrier(self._group, t.device)) for t in side] for side in (out, into)
        )
        steps = [
            dist.P2POp(step, tensor, self.global_rank(peer), self._group)
            for step, tensors, peer in ((dist.isend, sent, to), (dist.irecv, received, source))
            for tensor in tensors
        ]
        for request in dist.batch_isend_irecv(steps) if steps else ():
            request.wait()
        for tensor, values in zip(into, received, strict=True):
            tensor.copy_(values)

    @contextmanager
    def ending_together(self, why_late: str) -> Iterator[None]:
        """For the caller's own code. If it fails on one rank, the others raise at its end.

        The news goes through the store: the others may be inside a collective of the model's.
        """
        if not self.are_several:
            yield
            return
        name, store = self.from_rank(0, uuid4().hex), _store()
        try:
            yield
        except BaseException as error:
            store.set(f"{name}/{self.rank}", _in_words(error))
            raise
        store.set(f"{name}/{self.rank}", "")
        try:
            failures = [store.get(f"{name}/{rank}").decode() for rank in range(self.size)]
        except dist.DistError as error:
            raise RuntimeError(f"another rank has died or is stuck; {why_late}") from error
        self._raise_first(failures)

    def _raise_first(self, failures: Sequence[str]) -> None:
        for rank, failure in enumerate(failures):
            if failure:
                name, _, message = failure.partition(": ")
                is_ours = name in ("ValueError", "TypeError", "MemoryError")
                kind = getattr(builtins, name) if is_ours else RuntimeError
                raise kind(f"on rank {self.global_rank(rank)}: {message if is_ours else failure}")


def first_come(question: str, answer: Callable[[], str]) -> str:
    """Of all the job's ranks, the first to ask answers for the rest. None waits for a later one.

    If it fails there, the rest get an empty answer.
    """
    store, found = _store(), ""
    if store.add(f"{question}/asked", 1) > 1:
        return str(store.get(question), "utf-8")
    try:
        found = answer()
    finally:
        store.set(question, found)
    return found


def _store() -> Any:
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")  # the store outlives a restart
    store = dist.distributed_c10d._get_default_store()
    return torch._C._distributed_c10d.PrefixStore(f"gpm_fast/{attempt}", store)


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _carrier(group: "Group | None", device: torch.device) -> torch.device:
    """NCCL sends only from a GPU, and gloo only some messages from there."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if backends.get(device.type, "gloo") != "gloo":
        return device
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))
