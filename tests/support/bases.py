"""Checks on bases."""

import torch

WORKED_EXAMPLE = torch.tensor([[2.0, 2.0], [1.0, -1.0]])


def share(samples, basis):
    samples = samples.double()
    return ((samples @ basis.double()).square().sum() / samples.square().sum()).item()


def assert_orthonormal(basis):
    gram = basis.double().T @ basis.double()
    assert torch.allclose(gram, torch.eye(len(gram)).double(), rtol=0, atol=1e-5)


def assert_same_span(a, b):
    assert a.shape == b.shape
    assert torch.allclose(a @ a.T, b @ b.T, atol=1e-5)
