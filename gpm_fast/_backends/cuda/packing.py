"""The basis as mma's second operands, so that a lane's 16-byte load is two of them.

There is one copy for each product, of shape (step along d, 16 directions, lane, 16 bytes). A lane
is (group of 8, word of 4), and its bytes are (operand of 2, register of 2, elements of a word).
"""

import torch
from torch import Tensor

from gpm_fast._backends.cuda.config import CHUNK_BYTES, padded_rank
from gpm_fast._backends.interface import basis_divisor


def pack(basis: Tensor, dtype: torch.dtype) -> Tensor:
    (width, rank), per_word = basis.shape, 4 // dtype.itemsize
    shape = (width + -width % (CHUNK_BYTES // dtype.itemsize), padded_rank(rank))
    padded = basis.new_zeros(shape, dtype=dtype)
    padded[:width, :rank] = basis
    loads = padded_rank(rank) // 16

    # G M sums along d: registers and words run along d, operands and groups along k.
    first = padded.view(-1, 2, 4, per_word, loads, 2, 8).permute(0, 4, 6, 2, 5, 1, 3)
    if dtype == torch.float32:
        # Both operands run along k. Groups 2t and 2t + 1 take rows t and t + 4 of the step, which
        # is where the lane that gets their sums holds its values of G.
        second = padded.view(-1, 2, 4, loads, 2, 2, 4).permute(0, 3, 2, 1, 6, 4, 5)
    else:  # the first copy's roles of d and k, exchanged
        second = padded.view(-1, 2, 8, loads, 2, 4, 2).permute(0, 3, 2, 5, 1, 4, 6)
    return torch.cat([first.flatten() / basis_divisor(width, dtype), second.flatten()])
