"""`nn.Conv1d`, `2d` and `3d`. A sample is one patch of one group's channels."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from gpm_fast._model.layers.parts import Part, Region, behaves_as, first_input
from gpm_fast._torch_compat import conv_padding

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d


def parts(module: nn.Module) -> list[Part]:
    kind = next((k for k in (nn.Conv1d, nn.Conv2d, nn.Conv3d) if behaves_as(module, k)), None)
    if kind is None or not isinstance(module, Convolution):
        return []
    size, is_grouped = module.out_channels // module.groups, module.groups > 1
    return [
        Part(
            kind.__name__,
            "weight",
            Region(1, (group * size, (group + 1) * size) if is_grouped else None, flattens=True),
            _patches,
            str(group) if is_grouped else "",
            sample_axes=1 + len(module.kernel_size),
            member=group if is_grouped else None,
        )
        for group in range(module.groups)
    ]


def _patches(module: Convolution, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Return a view of shape (batch, *positions, channels, *kernel); a copy could be huge."""
    x, axes = first_input(module, args, kwargs), len(module.kernel_size)
    x = x if x.ndim == axes + 2 else x[None]
    mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
    x = functional.pad(x, conv_padding(module), mode)
    geometry = zip(module.kernel_size, module.stride, module.dilation, strict=True)
    for axis, (size, stride, dilation) in enumerate(geometry, 2):
        x = x.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
    return x.movedim(1, 1 + axes)
