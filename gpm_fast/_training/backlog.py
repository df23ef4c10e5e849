"""`Backlog`: the decay and the restore that a weight's steps have put off, and when they are due.

Two things move W M between restores. Each rounding of the weight adds noise, whose variances add
up. The products' rounding leaks a share of the whole gradient into the update, which at worst adds
up in full. Decay would need a third product, A Mᵀ, so it waits for a restore too.
"""

from collections.abc import Container, Iterable
from math import hypot
from typing import NamedTuple
from zlib import crc32

from torch import Tensor

from gpm_fast._backends.precision import matmul_precision
from gpm_fast._backends.rule import Hyperparameters
from gpm_fast._memory.tolerances import PRODUCT_TOLERANCES
from gpm_fast._model.sites import ProtectedTensor
from gpm_fast._projection.rounding import scale_rounded
from gpm_fast._training.protections import Tensors, local_values
from gpm_fast.reference import ENERGY_FLOOR

MOST_UNRESTORED_STEPS = 64
_LEAST_DECAY = 1 - 1e-3  # No weight is further than this from its decayed value.
# These are in machine epsilons: one stochastic rounding, and what a damped restore leaves.
_NOISE, _RESIDUE = 0.3, 0.33


class DriftModel(NamedTuple):
    """What one weight's drift depends on, besides its steps."""

    width: int
    rank: int
    anchor: float  # This is the root mean square of its entries.
    eps: float  # This is the machine epsilon of the weight.
    bias: float  # Each rounding of the weight may lose this share of it in the same direction.
    leak: float  # The projection leaves this share of a gradient's norm in the basis.
    bound: float


class Backlog(NamedTuple):
    """An optimiser's state has these numbers in one fp64 tensor on the host."""

    decay: float = 1.0  # The part outside the basis is still to be multiplied by this.
    roundings: int = 1  # The weight has had so many since its restore, which counts too.
    size: float = 0.0  # This is the root mean square of the weight, as it was last measured.
    leak: float = 0.0  # This is an estimate, and so is the next.
    leak_rate: float = 0.0  # The first moment leaks this much in a step at a rate of 1.
    is_due: bool = False  # The next step must restore.
    basis: int = 0  # This is a checksum of the basis to which the first moment is orthogonal.
    step: int = 0  # It seeds the rounding of a decay between two steps.

    @staticmethod
    def read(stored: Tensor) -> "Backlog":
        return Backlog(*stored.tolist())

    def write(self, stored: Tensor) -> None:
        stored.numpy()[:] = self

    def stepped(
        self, model: DriftModel, group: Hyperparameters, step: int, ratio: float, restores: bool
    ) -> tuple["Backlog", bool]:
        """Return the backlog after a step, and whether a restore must follow that at once.

        `ratio` is a typical vector's gradient norm over the root of its last second moment.
        """
        lr, (_, beta1, beta2, *_) = float(group.lr), group
        # An anchor may be 0, as a new adapter's is, and then the weight's own size counts.
        anchor = max(model.anchor if model.anchor > self.size / 1024 else self.size, 1e-30)
        unit, rate = model.leak / (anchor * model.rank**0.5), self.leak_rate
        floor = (model.width / ENERGY_FLOOR) ** 0.5  # No first update is larger before projection.
        if step > 1:
            ratio = min(floor / (1 - beta2) ** 0.5, ratio * (1 - beta2 ** (step - 1)) ** 0.5)
            rate += (1 - beta1) * (unit * ratio - rate)
            added = lr * rate / (1 - beta1 ** (step - 1))
        else:
            added = lr * unit * floor
        # Rounding to nearest can lose the same part of every update, and the weight may be growing.
        added += model.bias * (self.size + lr * (step % MOST_UNRESTORED_STEPS)) / anchor
        roundings, leak = (1, added) if restores else (self.roundings + 1, self.leak + added)
        noise, residue = _NOISE * model.eps * self.size / anchor, _RESIDUE * model.eps
        # A restore of its own clears a leak, but would only repeat the noise.
        if is_urgent := hypot(leak, residue, _NOISE * model.eps) > model.bound:
            roundings, leak = 1, 0.0
        is_due = hypot(leak + added, residue, noise * (roundings + 1) ** 0.5) > model.bound
        numbers = (self.decay, roundings, self.size, leak, rate, is_due, self.basis, step)
        return Backlog(*numbers), is_urgent

    def is_decay_due(self, group: Hyperparameters, step: int) -> bool:
        """Return whether a step must decay. All shards of a weight get the same answer."""
        decay = self.decay * (1 - float(group.lr) * group.weight_decay)
        return step % MOST_UNRESTORED_STEPS == 0 or decay < _LEAST_DECAY

    def numbers(self, group: Hyperparameters, *, decays: bool) -> tuple[Hyperparameters, float]:
        """Return a step's numbers, and the decay that is then left.

        An update is enlarged by the decay that is put off, which later gives the exact result.
        """
        lr = float(group.lr)
        decay = self.decay * (1 - lr * group.weight_decay)
        if decays and lr:
            return group._replace(lr=lr, weight_decay=(1 - decay) / lr), 1.0
        return group._replace(lr=lr / decay, weight_decay=0.0), decay


class Backlogs:
    """The backlogs that optimisers have left with a `ProtectedStep`. It shares their tensors."""

    def __init__(self) -> None:
        self._stored: dict[ProtectedTensor, Tensor] = {}
        self.rounds_to_nearest = False

    def __getitem__(self, own: ProtectedTensor) -> Backlog:
        return Backlog.read(self._stored[own]) if own in self._stored else Backlog()

    def add(self, stored: Tensors, *, nearest: bool) -> None:
        self._stored |= stored
        self.rounds_to_nearest = nearest

    def forget(self, tensors: Container[ProtectedTensor]) -> None:
        self._stored = {own: t for own, t in self._stored.items() if own not in tensors}

    def owed(self, *, for_checkpoint: bool) -> list[ProtectedTensor]:
        """Return the weights that are owed a restore or a decay.

        A checkpoint holds the decay that is left, and half weights' anchors, so it needs neither.
        """
        backlogs = {own: self[own] for own in self._stored}
        if for_checkpoint:
            return [own for own, b in backlogs.items() if b.leak and own.tensor.itemsize > 2]
        return [own for own, b in backlogs.items() if b.leak or b.decay != 1]

    def checksum(self, weights: Iterable[ProtectedTensor]) -> int:
        """Return a number that is equal on replicas that have taken the same steps."""
        return crc32(repr([self[own] for own in weights]).encode())

    def largest_leak(self, own: ProtectedTensor) -> float:
        """Return the drift that a weight's steps may have left, with room for a low estimate."""
        leak = self[own].leak
        return leak and 3 * leak + PRODUCT_TOLERANCES[matmul_precision()]

    def clear(self, own: ProtectedTensor, *, decays: bool) -> None:
        """Note that a weight is about to be restored, and with `decays` apply its decay."""
        backlog = self[own]._replace(roundings=1, leak=0.0)
        if decays and backlog.decay != 1:
            seed = own.placement.seed(f"{own.name} {backlog.step}")
            values = local_values(own).detach()
            scale_rounded(values, backlog.decay, None if self.rounds_to_nearest else seed)
            backlog = backlog._replace(decay=1.0)
        backlog.write(self._stored[own])
