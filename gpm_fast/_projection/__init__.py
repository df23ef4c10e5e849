"""Checks tensors, packs bases, and turns a call into launches."""
