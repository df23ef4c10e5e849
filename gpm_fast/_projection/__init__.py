"""Validation, packing and the choice of backend."""
