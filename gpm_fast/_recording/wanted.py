"""What a recording is asked to make of each layer."""

from typing import NamedTuple

from torch import Tensor

from gpm_fast._bases.settings import Settings


class Wanted(NamedTuple):
    basis: Tensor  # This is the old one.
    settings: Settings
    energies: Tensor  # These belong to the old columns.
