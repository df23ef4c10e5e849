"""What the parts that check and measure share: their setting, and ways to make and judge a row."""

import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._backends.cuda.config import MAX_RANK
from gpu_check.summary import Row

GPU = torch.device("cuda", 0)


class Setting(NamedTuple):
    backend: str | None  # None is the default choice
    tiny: bool  # sizes that only show that the code runs

    def takes(self, rank: float) -> bool:
        """Whether the backend has a kernel for this k, or below 1 for this share of d."""
        return self.backend != "cuda" or 1 <= rank <= MAX_RANK


def attempt(name: str, make_row: Callable[[], Row]) -> Row:
    """Return the row, or one that holds its error, so that a failure hides no other row."""
    try:
        return {"name": name} | make_row()
    except Exception as error:  # compilers and drivers raise errors of every kind
        traceback.print_exc()
        return {"name": name, "error": f"{type(error).__name__}: {error}"}


def random_basis(width: int, rank: int) -> Tensor:
    basis: Tensor = torch.linalg.qr(torch.randn(width, rank, device=GPU, dtype=torch.float64)).Q
    return basis


@torch.no_grad()
def drift(before: Tensor, after: Tensor, basis: Tensor) -> float:
    """Return the change of W M, relative to the size of W along any k of its directions."""
    (width, rank), after = basis.shape, after.double()
    change = (after - before.double()) @ basis.to(after)
    return float(change.norm() / (after.norm() * (rank / width) ** 0.5))


@contextmanager
def counted_waits() -> Iterator[list[str]]:
    """Yield a list that, after the block, has the file and line of each wait for the device."""
    waits: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called a synchronizing CUDA operation")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for warning in caught:
        if "called a synchronizing CUDA operation" in str(warning.message):
            waits.append(f"{Path(warning.filename).name}:{warning.lineno}")
        else:
            warnings.warn(warning.message, warning.category, stacklevel=3)
