"""`gpm_fast.RowAdamW`: AdamW with one second moment for each output unit of a projected weight.

The class takes the whole rule in plain PyTorch. Its hooks project the gradients, and hand most
weights to the kernels first: see `row_update.py`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import unwrap
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gpm_fast import reference
from gpm_fast._backends.rule import Hyperparameters, Rule, Update
from gpm_fast._distributed.dtensor import sum_terms_
from gpm_fast._model.layers.parts import Region
from gpm_fast._model.scan import classify, scan_model
from gpm_fast._model.sharding import placement_of
from gpm_fast._projection.rounding import Noise, slices_of, store_rounded
from gpm_fast._training.adamw import RULES, AdamW
from gpm_fast._training.backlog import Backlog
from gpm_fast._training.fused import Closure, Takeover, eager, hyperparameters
from gpm_fast._training.optimizers import parameters_of

if TYPE_CHECKING:
    from gpm_fast._training.gpm import GPM

ROWS, BACKLOG = "exp_avg_sq_row", "backlog"


class RowAdamW(AdamW):
    """AdamW with one second moment for each output unit, attached to `gpm`.

    The update then stays orthogonal to the memory, so a step needs half the products and half the
    state. Parameters of a kind that `gpm` never projects take AdamW's own rule. The second moment
    for each unit is from Adam-mini (Zhang et al., ICLR 2025).
    """

    def __init__(
        self,
        params: ParamsT,
        gpm: "GPM",
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        stochastic_rounding: bool | None = None,
    ) -> None:
        if (protected := getattr(gpm, "_protected", None)) is None:
            raise TypeError(f"gpm is a {type(gpm).__name__}; expected a gpm_fast.GPM")
        options: dict[str, Any] = {"maximize": maximize, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, lr, betas, eps, weight_decay, **options)
        self._protected: Any = protected
        self._regions: dict[Tensor, Region | None] = {}
        # These are each vector's ‖g‖²: before the step's projection, and around the user's own.
        self._energies: dict[Tensor, Tensor] = {}
        self._by_hand: dict[Tensor, list[Tensor]] = {}
        gpm.attach(self)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the model and its memory, as a copy is attached to nothing."""
        regions = {weight: self._region(weight) for weight in parameters_of(self)}
        own = {"_protected": None, "_regions": regions, "_energies": {}, "_by_hand": {}}
        return super().__getstate__() | own

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "gpm" in param_group:
            raise ValueError(
                "a wrapper has put gpm among RowAdamW's settings. ZeroRedundancyOptimizer is not "
                "served; give others, such as SAM, a function: lambda p: RowAdamW(p, gpm)"
            )
        _refuse([param_group], "capturable", "fused")
        super().add_param_group(param_group)

    def step(self, closure: Closure | None = None) -> Any:
        return eager(RowAdamW._step)(self, closure)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        groups, rows = state_dict["param_groups"], dict[Tensor, Any]()
        keys = chain.from_iterable(group["params"] for group in groups)
        for key, weight in zip(keys, parameters_of(self), strict=False):
            if saved := state_dict["state"].get(key):
                region = self._region(weight)
                found = tuple(saved[ROWS].shape) if ROWS in saved else None
                if found != (region and region.shape_of_vectors(weight)):
                    raise ValueError(
                        f"parameter {key!r}, of shape {tuple(weight.shape)}, was saved with "
                        "another kind of second moment; RowAdamW resumes only from its own state, "
                        "on the same model and with the same exclude="
                    )
                rows |= {weight: saved} if region else {}
        _refuse(groups)
        # The step keeps these tensors, to settle them, so they must take the new numbers.
        shared = {p: stored_backlog(state) for p, state in self.state.items() if BACKLOG in state}
        super().load_state_dict(state_dict)
        for weight in shared.keys() - rows.keys():
            Backlog().write(shared[weight])
        for weight, saved in rows.items():  # torch has cast them to the weight's dtype.
            state = self.state[weight]
            state[ROWS] = saved[ROWS].to(weight.device, _wide(weight), copy=True)
            state[BACKLOG] = shared.get(weight, _new_backlog()).copy_(saved[BACKLOG])
            state["step"] = state["step"].cpu()

    @torch.no_grad()
    def _step(self, closure: Closure | None) -> Any:
        _refuse(self.param_groups)
        takeover = Takeover(self, closure, rounds_halves=self.stochastic_rounding is not False)
        takeover.updates.append(self._update_remaining_rows)
        try:
            return unwrap(torch.optim.AdamW.step)(self, takeover)
        finally:
            takeover.reveal()
            self._energies, self._by_hand = {}, {}

    def _region(self, weight: Tensor) -> Region | None:
        """Return how a weight's vectors lie, if it is of a kind that takes the rule by rows."""
        if weight not in self._regions and (protected := self._protected):
            # Without the memory's facts, a scan tells the kinds alone.
            scan = classify(scan_model(protected.model, protected.exclude))
            found = {
                t.placement.master: t.sites[0].region._replace(rows=None)
                for t in scan.tensors
                if t.sites
            }
            # The state's shapes cannot wait for a recording, so only this convention gives rows.
            for placement, owners in scan.candidates:
                if len(placement.shape) == 2 and all(n == "weight" for _, n in owners.values()):
                    found[placement.master] = Region(1)
            self._regions = {p: self._regions.get(p, found.get(p)) for p in parameters_of(self)}
        return self._regions.get(weight)

    def _make_state(self, group: Mapping[str, Any], weight: Tensor) -> None:
        region = self._region(weight)
        assert region
        self.state[weight].update(
            {
                "step": torch.zeros((), dtype=torch.float32, device="cpu"),
                "exp_avg": torch.zeros_like(weight),
                ROWS: placement_of(weight).zeros_for_vectors(region, _wide(weight)),
                BACKLOG: _new_backlog(),
            }
        )

    def _note_energies(self, weights: Iterable[Tensor]) -> None:
        """Measure gradients before they are first projected in a step, for the floor."""
        for weight in weights:
            if weight not in self._energies and (region := self._region(weight)):
                self._energies[weight] = _energies(_gradient(weight), region)

    @contextmanager
    def _projecting_by_hand(self) -> Iterator[None]:
        """Measure the share of each vector that the block leaves, which clipping cannot change."""

        def energies() -> dict[Tensor, Tensor]:
            weights = (p for p in parameters_of(self) if p.grad is not None)
            return {p: _energies(_gradient(p), own) for p in weights if (own := self._region(p))}

        before = energies()
        yield
        self._by_hand = {weight: [before[weight], after] for weight, after in energies().items()}

    def _update_remaining_rows(self) -> list[Tensor]:
        """Update the weights that still have a gradient, which have no basis."""
        numbers = {}
        for group in self.param_groups:
            for weight in (p for p in group["params"] if p.grad is not None and self._region(p)):
                if not self.state[weight]:
                    self._make_state(group, weight)
                backlog = Backlog.read(stored := stored_backlog(self.state[weight]))
                numbers[weight], left = backlog.numbers(hyperparameters(group), decays=True)
                Backlog(left).write(stored)
        self._update_rows(numbers)
        return list(numbers)

    def _update_rows(self, numbers: Mapping[Tensor, Hyperparameters]) -> None:
        """Update weights whose gradients are projected. Those cut along their inputs share sums."""
        work, terms = {}, []
        for weight in numbers:
            placement, region = placement_of(weight), self._region(weight)
            assert region
            free = _energies(gradient := _gradient(weight), region)
            by_hand = self._by_hand.get(weight, [free, free])
            energies = torch.stack([free, self._energies.pop(weight, free), *by_hand])
            work[weight] = placement, gradient, energies, region.width(weight)
            terms += [(split, energies)] if (split := placement.split(region)) else []
        sum_terms_(terms)
        for at, weight in enumerate(parameters_of(self) if work else ()):
            if weight not in work:
                continue
            placement, gradient, (free, whole, before, after), width = work[weight]
            whole = whole * torch.where(after > 0, before / after, 1.0)
            squares = free.maximum(reference.ENERGY_FLOOR * whole) / width
            state = self.state[weight]
            # The model may have been cast since the last step.
            state["exp_avg"] = state["exp_avg"].to(weight.dtype)
            state[ROWS] = state[ROWS].to(_wide(weight))
            state["step"] += 1
            w, m, v = (placement.local(t).detach() for t in (weight, state["exp_avg"], state[ROWS]))
            is_stochastic = w.itemsize == 2 and self.stochastic_rounding is not False
            noise = Noise(placement.seed(str(at)), state["step"]) if is_stochastic else None
            _update(w, gradient, m, v, squares, float(state["step"]), numbers[weight], noise)
            torch.autograd.graph.increment_version(weight)


def _new_backlog() -> Tensor:
    return torch.tensor(Backlog(), dtype=torch.float64, device="cpu")


def stored_backlog(state: dict[str, Any]) -> Tensor:
    """Return a weight's backlog on the host. A trainer may have moved all state to the device."""
    if not state[BACKLOG].is_cpu:
        state[BACKLOG] = state[BACKLOG].cpu()
    return state[BACKLOG]  # type: ignore[no-any-return]


def _refuse(groups: Sequence[Mapping[str, Any]], *others: str) -> None:
    for name in ("amsgrad", "differentiable", *others):
        if any(group.get(name) for group in groups):
            raise ValueError(f"a parameter group sets {name}, which RowAdamW does not have")


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _gradient(weight: Any) -> Tensor:
    if weight.grad.is_sparse:
        raise RuntimeError("RowAdamW does not support sparse gradients")
    placement = placement_of(weight)
    return placement.local(placement.like_master(weight.grad)).detach()


def _energies(gradient: Tensor, region: Region) -> Tensor:
    axes = tuple(region.axes(gradient))
    norms: Tensor = torch.linalg.vector_norm(gradient, 2, axes, True, dtype=_wide(gradient))
    return norms.square_()


def _update(
    weight: Tensor,
    gradient: Tensor,
    exp_avg: Tensor,
    exp_avg_sq_row: Tensor,
    squares: Tensor,
    step: float,
    numbers: Hyperparameters,
    noise: Noise | None = None,
) -> None:
    """Take the step in place. Half precision goes through slices in fp32, and is rounded once."""
    lr, beta1, beta2, eps, weight_decay, maximize = numbers
    exp_avg_sq_row.lerp_(squares, 1 - beta2)
    sizes = (exp_avg_sq_row / (1 - beta2**step)).sqrt_().add_(eps)
    rates, is_half = (-lr / (1 - beta1**step) / sizes).expand_as(weight), weight.itemsize == 2
    for part in slices_of(weight) if is_half else [slice(None)]:
        w, m, g = (tensor[part].to(rates.dtype) for tensor in (weight, exp_avg, gradient))
        m.lerp_(-g if maximize else g, 1 - beta1)
        if weight_decay:
            w.mul_(1 - lr * weight_decay)
        w.addcmul_(m, rates[part])
        if noise:
            store_rounded(weight[part], w, bits := noise.draw(w))
            store_rounded(exp_avg[part], m, bits >> 8)
        elif is_half:
            weight[part], exp_avg[part] = w, m


def _unfused_step(update: Update, _: Mapping[str, Any]) -> None:
    """Do the work of an unfused step on matrices of rows, for the autotuner to time."""
    for weight, gradient, *state in zip(*update[:2], *update.state, strict=True):
        free, whole = (_energies(gradient, Region(1)) for _ in range(2))
        squares = free.maximum(reference.ENERGY_FLOOR * whole) / weight.shape[1]
        _update(weight, gradient, state[0], state[1], squares, 1.0, update.groups[0])


ROW_ADAMW = Rule(
    "RowAdamW",
    "row_adamw",
    RowAdamW,
    state=("exp_avg", ROWS),
    options={},
    reference=reference.row_adamw_step,
    unfused_step=_unfused_step,
    make_state=RowAdamW._make_state,
    row_state=(ROWS,),
    always_restores=False,
)
RULES.append(ROW_ADAMW)
