"""The parameters that are held still and the buffers: they are watched, and small ones copied."""

from collections.abc import Collection, Container, Mapping, Sequence

import torch
from torch import Tensor

from gpm_fast._distributed.dtensor import local_part
from gpm_fast._memory.tolerances import tolerance
from gpm_fast._model.layers.parts import is_plain
from gpm_fast._model.scan import ModelScan

_COPIED_BYTES = 32 << 20  # This holds all biases and norms, but no large embedding.
_NOTHING = torch.zeros(0, device="cpu")


class HeldTensors:
    def __init__(self, scan: ModelScan) -> None:
        self._held = [(id(held.tensor), held.tensor) for held in scan.held()]
        buffers = {own.name: own.slot for own in scan.tensors if own.slot}
        watched = {t.name: p for t in scan.held() if is_plain(p := t.tensor) and not p.is_meta}
        self._parameters: list[Tensor] = list(watched.values())
        self._buffers = list(buffers.values())  # Modules replace theirs, so these are slots.
        self._names = [*watched, *buffers]
        self.buffer_names = buffers.keys()
        self._samples: Tensor | None = None
        self._copies: dict[int, Tensor] = {}

    def tensors(self) -> list[Tensor]:
        buffers = (getattr(module, name, None) for module, name in self._buffers)
        return [*self._parameters, *(_NOTHING if b is None or b.is_meta else b for b in buffers)]

    def drop_gradients(self, selection: Container[int] | None) -> None:
        for key, parameter in self._held:
            if selection is None or key in selection:
                parameter.grad = None

    def forget(self) -> None:
        self._samples, self._copies = None, {}

    def remember(self, samples: Tensor) -> None:
        """Keep the tensors' samples and copies, unless earlier ones are still kept."""
        if self._samples is not None:
            return
        room, tensors = _COPIED_BYTES, [local_part(tensor) for tensor in self.tensors()]
        for at in sorted(range(len(tensors)), key=lambda at: tensors[at].nbytes):
            if (room := room - tensors[at].nbytes) >= 0:
                self._copies[at] = tensors[at].detach().clone()
        self._samples = samples.clone()

    def moved(self, changed: Sequence[float], samples: Tensor) -> list[str]:
        """Return the names of the changed tensors that are more than rounding from their start."""
        if self._samples is None or not any(changed):
            return []
        then, now = self._samples.cpu().double(), samples.cpu().double()
        drifts = ((now - then).norm(dim=1) / then.norm(dim=1)).tolist()
        rows = zip(self._names, self.tensors(), changed, drifts, strict=True)
        return [name for name, t, level, drift in rows if level and drift > tolerance(t.dtype)]

    def without_copy(self, names: Collection[str]) -> list[str]:
        return [n for at, n in enumerate(self._names) if n in names and at not in self._copies]

    def put_back(self, *, habits: Container[str], accepted: Container[str]) -> None:
        """Copy back each parameter whose change is not `accepted`, and the buffers in `habits`."""
        tensors = self.tensors()
        for at, values in self._copies.items():
            name, tensor = self._names[at], local_part(tensors[at])
            is_wanted = name in habits if name in self.buffer_names else name not in accepted
            if is_wanted and tensor.shape == values.shape:
                tensor.detach().copy_(values)

    def align(self, copies: Mapping[int, Tensor]) -> None:
        for key, parameter in self._held:
            if key in copies:
                copies[key].copy_(parameter.detach())
