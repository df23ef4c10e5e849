"""Permuted MNIST: the paper, and past it."""
