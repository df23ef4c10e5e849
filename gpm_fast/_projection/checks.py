"""What every tensor must pass before a kernel sees its address. Messages start with `label`."""

import torch
from torch import Tensor

from gpm_fast._linalg import to_fp64

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
ORTHONORMAL_ENOUGH = 9e-6  # Results promise 1e-5, after they are rounded to fp32.
PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def check_dense(label: str, tensor: object, role: str = "tensor") -> None:
    """Refuse all but an ordinary floating-point tensor with values of its own."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{label}: {role} is a {type(tensor).__name__}; expected a torch.Tensor")
    kind = type(tensor)
    if kind not in PLAIN_TYPES and kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{label}: {role} is a {kind.__name__}; expected a plain tensor")
    if tensor.layout is not torch.strided or tensor.is_nested:
        found = "nested" if tensor.is_nested else f"sparse or blocked ({tensor.layout})"
        raise ValueError(f"{label}: {role} is {found}; expected a dense tensor")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{label}: {role} has dtype {tensor.dtype}; "
            "expected float32, bfloat16, float16 or float64"
        )
    if tensor.is_meta:
        raise ValueError(f"{label}: {role} is on the meta device, which holds no values")


def check_basis_shape(label: str, basis: Tensor) -> None:
    check_dense(label, basis, "basis")
    if basis.ndim != 2 or basis.shape[1] > basis.shape[0]:
        hint = "; is it transposed?" if basis.ndim == 2 else ""
        raise ValueError(
            f"{label}: basis has shape {tuple(basis.shape)}; expected d × k with k ≤ d{hint}"
        )
    check_storage(label, basis, extent(basis), "basis")


def check_orthonormal(label: str, basis: Tensor) -> float:
    """Refuse a basis that is not orthonormal, and return the largest entry of |MᵀM − I|."""
    check_basis_shape(label, basis)
    if basis.shape[1] == 0:
        return 0.0
    wide = to_fp64(basis)
    if not wide.isfinite().all():
        raise ValueError(f"{label}: basis is not finite: it has a NaN or an inf")
    excess = wide.T @ wide
    excess.diagonal().sub_(1)
    error = excess.abs().max().item()
    limit = max(1e-4, 2 * torch.finfo(basis.dtype).eps)
    if not error <= limit:
        raise ValueError(
            f"{label}: basis is not orthonormal: an entry of MᵀM − I is {error:.2g}, and "
            f"{basis.dtype} allows {limit:.2g}; torch.linalg.qr(basis).Q has the same span"
        )
    # Many small errors can still add up to columns that nearly depend on each other.
    if error * len(excess) > 0.5:
        excess.diagonal().add_(0.5)
        if torch.linalg.cholesky_ex(excess).info:
            raise ValueError(f"{label}: basis is not orthonormal: its columns are nearly dependent")
    return error


def check_dim(label: str, dim: object) -> None:
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"{label}: dim is {dim!r}; expected an integer")


def check_fit(label: str, tensor: Tensor, dim: int, width: int, device: torch.device) -> None:
    if not -tensor.ndim <= dim < tensor.ndim:
        raise ValueError(f"{label}: dim is {dim} but the tensor has shape {tuple(tensor.shape)}")
    if tensor.shape[dim] != width:
        raise ValueError(
            f"{label}: tensor of shape {tuple(tensor.shape)} has {tensor.shape[dim]} entries along "
            f"dim {dim} but its basis has {width} rows; is dim right?"
        )
    if tensor.device != device:
        raise ValueError(
            f"{label}: tensor is on device {tensor.device} but its basis is on {device}"
        )


def extent(tensor: Tensor) -> int:
    """Return the bytes from the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def fits_storage(tensor: Tensor, span: int) -> bool:
    """Return whether the storage holds `span` bytes. Offloading libraries shrink storages."""
    held = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
    return not span or int(tensor.storage_offset()) * tensor.element_size() + span <= held


def check_storage(label: str, tensor: Tensor, span: int, role: str = "tensor") -> None:
    if not fits_storage(tensor, span):
        held = tensor.untyped_storage().nbytes()
        raise ValueError(
            f"{label}: {role} reaches past its storage of {held} bytes; was the storage freed?"
        )


def check_writable(label: str, tensor: Tensor, *, may_require_grad: bool) -> None:
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise ValueError(f"{label}: an inference tensor cannot be changed outside inference mode")
    if not may_require_grad:
        check_untracked(label, tensor)


def check_untracked(label: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{label}: tensor requires grad, and autograd cannot follow this write; "
            "use torch.no_grad(), or gpm_fast.project for a differentiable result"
        )
