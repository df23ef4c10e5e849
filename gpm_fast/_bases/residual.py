"""The samples' part outside the old basis, by the projection kernel."""

from collections.abc import Iterator

from torch import Tensor

from gpm_fast._backends.cuda.config import MAX_RANK
from gpm_fast._backends.interface import Backend
from gpm_fast._bases.pieces import Piece
from gpm_fast._projection.projector import Projector


class Residual:
    def __init__(self, backend: Backend, old: Tensor) -> None:
        self._dtype = backend.moment_dtype
        # Blocks of a basis are orthogonal, so they can be removed one after another.
        blocks = old.split(MAX_RANK, dim=1) if backend.name == "cuda" else [old]
        self._projectors = [Projector([m], backend=backend.name) for m in blocks if m.shape[1]]

    def __bool__(self) -> bool:
        return bool(self._projectors)

    def of(self, piece: Piece) -> Iterator[tuple[Tensor, Tensor]]:
        """As `Piece.staged`; the energies are still those of the whole samples."""
        for rows, energies in piece.staged(self._dtype):
            for projector in self._projectors:
                projector.project_([rows])
            yield rows, energies


def largest_bound(total: float, residual_total: float, residual_energies: Tensor) -> float:
    """The samples' largest energy on a first task; after that, at most k + 1 times it."""
    return min(total, max(0.0, total - residual_total) + float(residual_energies[0]))
