"""`project` and `project_`: one tensor, one call, a basis taken on trust."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from gpm_fast._backends.select import Chooser
from gpm_fast._projection import checks
from gpm_fast._projection.layer import Layer
from gpm_fast._projection.packed_basis import PackedBasis
from gpm_fast._projection.plan import Plan


def project(g: Tensor, basis: Tensor, *, dim: int = -1, backend: str | None = None) -> Tensor:
    """Return g − M(Mᵀg) for each vector along `dim`. It is differentiable in `g` only.

    `basis` must have orthonormal columns; `Projector` checks that, and is faster for repeated use.
    """
    if torch.compiler.is_compiling():
        return _project_op(g, basis.detach(), dim, backend)  # type: ignore[no-any-return]
    checks.check_dense("project", g)
    checks.check_dense("project", basis, "basis")
    checks.check_dim("project", dim)
    result: Tensor = _Project.apply(g, basis.detach(), dim, backend)
    return result


def project_(g: Tensor, basis: Tensor, *, dim: int = -1, backend: str | None = None) -> Tensor:
    """Project `g` in place, and return it."""
    if torch.compiler.is_compiling():
        if g.requires_grad and torch.is_grad_enabled():
            return g.copy_(project(g, basis, dim=dim, backend=backend))
        _project_op_(g, basis.detach(), dim, backend)
        return g
    checks.check_dense("project_", g)
    has_tangent = forward_ad.unpack_dual(g).tangent is not None
    if has_tangent or (g.requires_grad and not g.is_leaf and torch.is_grad_enabled()):
        return g.copy_(project(g, basis, dim=dim, backend=backend))
    return _in_place("project_", g, basis, dim, backend)


def _in_place(label: str, g: Tensor, basis: Tensor, dim: int, backend: str | None) -> Tensor:
    checks.check_basis_shape(label, basis)
    packed = PackedBasis(label, basis, basis.device, one_off=True)
    plan = Plan().project({0: Layer(label, packed, dim, Chooser(backend, g.device))}, [g])
    plan.keep_clear_of(1, "its basis", basis)
    plan.run([g, basis])
    return g


class _Project(torch.autograd.Function):
    """The projection is linear and symmetric, so it is its own derivative in both directions."""

    @staticmethod
    def forward(g: Tensor, basis: Tensor, dim: int, backend: str | None) -> Tensor:
        checks.check_storage("project", g, checks.extent(g))
        return _in_place("project", g.clone(), basis, dim, backend)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, basis, ctx.dim, ctx.backend = inputs
        ctx.save_for_backward(basis)
        ctx.save_for_forward(basis)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _Project.jvp(ctx, grad), None, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Tensor:
        return project(tangents[0], ctx.saved_tensors[0], dim=ctx.dim, backend=ctx.backend)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *args: Any) -> tuple[Tensor, int]:
        g, basis, dim, backend = args
        if in_dims[1] is not None:
            raise ValueError("project: vmap can run over g, but not over the basis")
        batched = g.movedim(in_dims[0], 0)
        return project(batched, basis, dim=dim + (dim >= 0), backend=backend), 0


# The same two as operators, for torch.compile. Eager calls are spared the dispatcher's cost.
@torch.library.custom_op("gpm_fast::project", mutates_args=())
def _project_op(g: Tensor, basis: Tensor, dim: int, backend: str | None) -> Tensor:
    return _Project.forward(g, basis, dim, backend)


@torch.library.custom_op("gpm_fast::project_", mutates_args=["g"])
def _project_op_(g: Tensor, basis: Tensor, dim: int, backend: str | None) -> None:
    _in_place("project_", g, basis, dim, backend)


def _op_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _project_op(grad, ctx.saved_tensors[0], ctx.dim, ctx.backend), None, None, None


_project_op.register_fake(lambda g, basis, dim, backend: g.clone())
_project_op.register_autograd(_op_backward, setup_context=_Project.setup_context)
