"""Bad input gets an error that names the cause, before anything is written."""

import pytest
import torch
from support import assert_projected, random_basis, same_bits

import gpm_fast
from gpm_fast import Projector


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def from_inference_mode():
    with torch.inference_mode():
        return torch.randn(4, 8)


BAD_TENSORS = {
    "shape": (lambda: torch.randn(8, 5), ValueError, "5 entries along dim -1 .* has 8 rows"),
    "scalar": (lambda: torch.tensor(1.0), ValueError, "dim is -1 but the tensor has shape"),
    "integer": (lambda: torch.ones(4, 8, dtype=torch.int32), TypeError, "dtype torch.int32"),
    "complex": (lambda: torch.ones(4, 8, dtype=torch.complex64), TypeError, "complex64"),
    "fp8": (lambda: torch.ones(4, 8).to(torch.float8_e5m2), TypeError, "float8"),
    "device": (lambda: torch.empty(4, 8, device="meta"), ValueError, "meta device"),
    "sparse": (lambda: torch.eye(8).to_sparse(), ValueError, "sparse"),
    "expanded": (lambda: torch.randn(1, 8).expand(4, 8), ValueError, "expanded"),
    "windows": (lambda: torch.randn(20).unfold(0, 8, 4), ValueError, "overlaps itself"),
    "freed": (lambda: freed(torch.randn(4, 8)), ValueError, "past its storage"),
    "inference": (from_inference_mode, ValueError, "inference tensor"),
    "leaf": (lambda: torch.randn(4, 8, requires_grad=True), ValueError, "requires grad"),
    "numpy": (lambda: torch.randn(4, 8).numpy(), TypeError, "ndarray"),
}


@pytest.mark.parametrize("case", BAD_TENSORS)
@pytest.mark.parametrize("rank", [0, 3, 8])
def test_a_bad_tensor_is_named_and_nothing_is_written(case, rank):
    make, error, cause = BAD_TENSORS[case]
    basis = random_basis(8, rank)
    projector = Projector([random_basis(8, 3), basis], names=["attn", "mlp.up"])
    projector.project_([torch.randn(4, 8), torch.randn(4, 8)])  # so that plans are cached
    good = torch.randn(4, 8)
    before = good.clone()
    with pytest.raises(error, match=rf"layer 1 \(mlp.up\): .*{cause}"):
        projector.project_([good, make()])
    assert same_bits(good, before)
    with pytest.raises(error, match=cause):
        gpm_fast.project_(make(), basis)


def with_entry(value):
    basis = random_basis(8, 3)
    basis[2, 1] = value
    return basis


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: torch.randn(8, 3), ValueError, "not orthonormal"),
        (lambda: random_basis(8, 3) * 1.0001, ValueError, "not orthonormal"),
        (lambda: random_basis(8, 1).repeat(1, 2), ValueError, "not orthonormal"),
        (lambda: with_entry(torch.nan), ValueError, "not finite"),
        (lambda: with_entry(torch.inf), ValueError, "not finite"),
        (lambda: random_basis(8, 3).T, ValueError, "is it transposed"),
        (lambda: torch.ones(1), ValueError, "expected d × k"),
        (lambda: torch.eye(8, dtype=torch.int64), TypeError, "int64"),
        (lambda: freed(random_basis(8, 3)), ValueError, "past its storage"),
        (lambda: None, TypeError, "NoneType"),
    ],
)
def test_a_bad_basis(make, error, cause):
    with pytest.raises(error, match=f"layer 1: basis .*{cause}"):
        Projector([random_basis(8, 3), make()])


def test_changing_a_basis_afterwards_does_not_reach_the_projector():
    basis, g = random_basis(8, 3), torch.randn(4, 8)
    given, out = basis.clone(), g.clone()
    projector = Projector([given])
    given.fill_(torch.nan)
    projector.project_([out])
    assert_projected(out, g, basis)


@pytest.mark.parametrize(
    "views",
    [
        lambda whole: (whole[:, :8],) * 2,
        lambda whole: (whole[:6, :8], whole[5:, :8]),
        lambda whole: (whole[:, :8], whole[:, 7:15]),
        lambda whole: (whole[:8, :8], whole[:8, :8].T),
        lambda whole: (whole[:, :8], whole.view(torch.float16)[:, 8:16]),
    ],
)
def test_tensors_that_overlap_are_refused(views):
    whole = torch.randn(12, 16)
    before = whole.clone()
    projector = Projector([random_basis(8, 3)] * 2)
    with pytest.raises(ValueError, match=r"layer \d and layer \d are the same tensor or overlap"):
        projector.project_(views(whole))
    with pytest.raises(ValueError, match="overlap"):
        projector.restore_(views(whole), projector.anchors(views(whole)))
    assert same_bits(whole, before)


@pytest.mark.parametrize(
    "views",
    [lambda whole: whole.chunk(2, dim=1), lambda whole: (whole[:, ::2], whole[:, 1::2])],
)
def test_interleaved_tensors_that_share_no_element_work(views):
    basis, whole = random_basis(8, 3), torch.randn(12, 16)
    before = whole.clone()
    Projector([basis] * 2).project_(views(whole))
    for out, g in zip(views(whole), views(before), strict=True):
        assert_projected(out, g, basis)


def test_a_tensor_that_overlaps_its_basis_is_refused():
    square = random_basis(8, 8)
    with pytest.raises(ValueError, match="its basis"):
        gpm_fast.project_(square, square[:, :3])


def test_a_tensor_at_an_odd_byte_works():
    basis, g = random_basis(8, 3), torch.randn(4, 8)
    out = torch.frombuffer(bytearray(200), dtype=torch.float32, count=32, offset=1).view(4, 8)
    Projector([basis]).project_([out.copy_(g)])
    assert_projected(out, g, basis)


def test_lists_of_the_wrong_kind_or_length():
    basis = random_basis(8, 3)
    with pytest.raises(TypeError, match="bases is a Tensor; expected a list"):
        Projector(basis)
    with pytest.raises(ValueError, match="got 2 dims for 1 layers"):
        Projector([basis], dims=[0, 1])
    with pytest.raises(TypeError, match="dim is '0'"):
        Projector([basis], dims=["0"])
    with pytest.raises(TypeError, match="tensors is a Tensor"):
        Projector([basis]).project_(torch.randn(1, 8))
    with pytest.raises(ValueError, match="got 0 tensors for 1 layers"):
        Projector([basis]).project_([])


def test_anchors_that_do_not_belong():
    basis, weight = random_basis(8, 3), torch.randn(4, 8)
    projector = Projector([basis])
    anchors = projector.anchors([weight])
    for weights, given, error, cause in [
        ([weight], Projector([basis]).anchors([weight]), ValueError, "another Projector"),
        ([weight], [weight @ basis], TypeError, "anchors is a list"),
        ([weight], projector.anchors([None]), ValueError, "no anchor was taken"),
        ([torch.randn(5, 8)], anchors, ValueError, r"shape \(5, 8\).*taken from \(4, 8\)"),
        ([weight.half()], anchors, ValueError, "float16"),
    ]:
        with pytest.raises(error, match=cause):
            projector.restore_(weights, given)
