"""Samples in, orthonormal columns out: one file for each method, and one rank rule."""
