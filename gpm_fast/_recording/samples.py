"""`Samples`: what one use of a weight shows of its inputs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from gpm_fast._model.layers.parts import Routed


class Samples(NamedTuple):
    """Input vectors, and what their own function knows of padding."""

    rows: Tensor  # A sample lies along the last `axes`. For a sliced stack it has all members'.
    axes: int = 1
    source: Tensor | None = None  # This is the model's own tensor, if `rows` is made from one.
    unfold: Callable[[Tensor], Tensor] | None = None  # It makes a convolution's patches of that.
    keep: Tensor | None = None  # This is the function's own mask.
    is_unpadded: bool = False  # The samples hold no padding, so no mask is theirs.
    is_recurrent: bool = False  # Padding shapes the outputs for real tokens, so it is kept.
    is_routed: bool = False  # The samples are one expert's, in an order that no mask has.
    is_turned: bool = False  # The function had the tokens first, and here the batch is.
    route: Callable[[Tensor | None], Iterator[Routed]] | None = None  # It deals them to experts.

    @property
    def lead(self) -> torch.Size:
        """The shape that counts the samples."""
        return self.rows.shape[: -self.axes]

    @property
    def as_given(self) -> Tensor:
        """The tensor that the model gave to the function."""
        return self.rows if self.source is None else self.source
