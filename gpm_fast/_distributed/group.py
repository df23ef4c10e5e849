"""Messages and agreement between the processes of a group. One process is a group of one."""

import builtins
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeAlias, TypeVar
from uuid import uuid4

import torch
import torch.distributed as dist
from torch import Tensor

from gpm_fast._torch_compat import default_store

Group: TypeAlias = "dist.ProcessGroup"
T = TypeVar("T")
_SAME_CALLS = "every process must use the same settings, and load the same memory"


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def check_group(group: object) -> None:
    if group is not None and not (dist.is_available() and isinstance(group, dist.ProcessGroup)):
        raise TypeError(
            f"process_group is a {type(group).__name__}; expected a ProcessGroup that this process "
            "belongs to, such as mesh.get_group()"
        )


class SharedGroup:
    """Holds a process group, which cannot be copied, so that copies of its owner share it."""

    def __init__(self, group: "Group | None") -> None:
        check_group(group)
        self.group = group

    def __deepcopy__(self, _: object) -> "SharedGroup":
        return self


class Processes:
    """Sends messages within a group, or with None among all. Each process makes the same calls."""

    def __init__(self, group: "Group | None") -> None:
        self._group = group
        self.size = dist.get_world_size(group) if is_distributed() else 1
        self.index = dist.get_rank(group) if self.size > 1 else 0

    @property
    def are_several(self) -> bool:
        return self.size > 1

    def global_rank(self, index: int) -> int:
        """Return torch's number for a process, whose `index` counts within the group."""
        return index if self._group is None else dist.get_global_rank(self._group, index)

    def each(self, work: Callable[[], T]) -> list[T]:
        """Return what `work` gives in each process. An error in one is raised in all."""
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

    def all_come(self, occasion: str, seconds: float) -> bool:
        """Return whether all processes call this within some time. All that do get one answer."""
        if not self.are_several:
            return True
        store, end = _store(), time.monotonic() + seconds
        key = f"meeting/{self.global_rank(0)} {self.size} {occasion}"
        key += f" {store.add(f'{key}/turns of {self.index}', 1)}"  # A run may be repeated.
        store.set(f"{key}/{self.index}", "")
        everyone = [f"{key}/{index}" for index in range(self.size)]
        while not ((met := store.check(everyone)) or store.check([key]) or time.monotonic() > end):
            time.sleep(0.002)
        return bool(store.compare_set(key, "", str(met)) == b"True")

    def from_process(self, source: int, item: T) -> T:
        box = [item]
        if self.are_several:
            dist.broadcast_object_list(box, group=self._group, group_src=source)
        return box[0]

    def broadcast_(self, source: int, tensor: Tensor) -> None:
        if self.are_several and tensor.numel():
            sent = tensor.to(_carrier(self._group, tensor.device)).contiguous()
            dist.broadcast(sent, group=self._group, group_src=source)
            tensor.copy_(sent)

    def sum_(self, tensor: Tensor) -> None:
        sent = tensor.to(_carrier(self._group, tensor.device))
        dist.all_reduce(sent, group=self._group)
        tensor.copy_(sent)

    def swap(self, out: Sequence[Tensor], to: int, into: Sequence[Tensor], source: int) -> None:
        """Send and receive at once. Only the processes that it names need to call it."""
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
        """Run the caller's own code. If it fails in one process, the others raise at its end.

        The news goes through the store: the others may be inside a collective of the model's.
        """
        if not self.are_several:
            yield
            return
        name, store = self.from_process(0, uuid4().hex), _store()
        try:
            yield
        except BaseException as error:
            store.set(f"{name}/{self.index}", _in_words(error))
            raise
        store.set(f"{name}/{self.index}", "")
        try:
            failures = [store.get(f"{name}/{index}").decode() for index in range(self.size)]
        except dist.DistError as error:
            raise RuntimeError(f"another process has died or is stuck; {why_late}") from error
        self._raise_first(failures)

    def _raise_first(self, failures: Sequence[str]) -> None:
        for index, failure in enumerate(failures):
            if failure:
                name, _, message = failure.partition(": ")
                is_ours = name in ("ValueError", "TypeError", "MemoryError")
                kind = getattr(builtins, name) if is_ours else RuntimeError
                raise kind(f"on rank {self.global_rank(index)}: {message if is_ours else failure}")


def first_come(question: str, answer: Callable[[], str]) -> str:
    """Return the answer of whichever process asked first, so that none waits for a later one.

    If `answer` fails there, the others get an empty text.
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
    return default_store(f"gpm_fast/{attempt}")


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _carrier(group: "Group | None", device: torch.device) -> torch.device:
    """Return the device to send from: NCCL needs a GPU, and gloo mostly the CPU."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if backends.get(device.type, "gloo") != "gloo":
        return device
    return torch.device("cpu" if "cpu" in backends else next(iter(backends)))


class Description(NamedTuple):
    """What processes compare of one layer."""

    form: Mapping[str, object]
    checksum: float = 0.0


def checksum(basis: Tensor) -> float:
    """Return a number that depends only on the span, so that rounding barely moves it."""
    probe = torch.arange(len(basis), dtype=torch.float32, device=basis.device).square_().cos_()
    return float(torch.mv(basis.detach().float().T, probe).square().sum())


def describe_basis(basis: Tensor, **settings: object) -> Description:
    form = {"d": len(basis), "k": basis.shape[1], "dtype": basis.dtype}
    return Description(settings | form, checksum(basis))


def check_alike(processes: Processes, layers: Sequence[Mapping[str, Description]]) -> None:
    """Raise on all processes if any one's layers, given by name, differ from the first's."""
    for rank, theirs in enumerate(layers):
        same_order = list(layers[0]) == list(theirs)
        for name in {**layers[0], **theirs}:
            one, other = layers[0].get(name), theirs.get(name)
            if one is None or other is None or not same_order:
                cause = "have different layers; for a pipeline, give each stage its process_group"
            elif odd := next((k for k in one.form if one.form[k] != other.form[k]), None):
                cause = (
                    f"have {odd} {one.form[odd]} and {other.form[odd]} for {name}; {_SAME_CALLS}"
                )
            elif not math.isclose(one.checksum, other.checksum, rel_tol=1e-4, abs_tol=1e-6):
                cause = f"have different bases for {name}; {_SAME_CALLS}"
            else:
                continue
            raise ValueError(
                f"ranks {processes.global_rank(0)} and {processes.global_rank(rank)} {cause}"
            )
