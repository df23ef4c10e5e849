"""What a recording must notice of embeddings, so that new rows cannot change recorded outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpm_fast._distributed.dtensor import is_dtensor
from gpm_fast._model.layers.parts import first_input
from gpm_fast._model.scan import ModelScan

_LOOKUPS = ("embedding", "__getitem__", "index_select", "index_copy")
_MET_NEW_TOKEN = (
    "the recorded data has tokens whose rows are named to learn, so its outputs will change as "
    "they do; record data without them, or stop naming them"
)
_HIDDEN_HEAD = (
    "the embedding also serves as a head that is no module, so its new rows are held still; make "
    "that head an nn.Linear with the same weight"
)

MaskFor = Callable[[str, Tensor], Tensor | None]


class EmbeddingWatch:
    """Notices named tokens in the data, and embeddings that are read other than by a lookup."""

    def __init__(self, scan: ModelScan, mask_for: MaskFor) -> None:
        self.hidden_heads: set[str] = set()
        self._named, self._mask_for = scan.tokens.named, mask_for
        self._names = {id(weight): name for name, weight in scan.tokens.tables.items()}
        self._heads = {id(s.weight): s.modules for s in scan.sites if id(s.weight) in self._names}
        self._met: dict[str, Any] = {}

    def see_call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        (name, named), ids = self._named[module], first_input(module, args, kwargs)
        if not is_dtensor(ids):
            is_met = torch.isin(ids, torch.tensor(named, device="cpu").to(ids.device))
            if (mask := self._mask_for(name, ids)) is not None and mask.shape == ids.shape:
                is_met &= mask.to(ids.device) != 0
            self._met[name] = self._met.get(name, False) | is_met.any()

    def see_read(self, function: str, operand: object, is_running: Callable[[Any], int]) -> None:
        key = id(operand)
        is_other_use = key in self._names and function not in _LOOKUPS
        if is_other_use and not any(map(is_running, self._heads.get(key, ()))):
            self.hidden_heads.add(self._names[key])

    def faults(self) -> list[tuple[str, str]]:
        hidden = self.hidden_heads.intersection(name for name, _ in self._named.values())
        met = (name for name, is_met in self._met.items() if is_met and name not in hidden)
        return [*((n, _HIDDEN_HEAD) for n in sorted(hidden)), *((n, _MET_NEW_TOKEN) for n in met)]
