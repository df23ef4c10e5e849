"""The `triton` backend. Its kernels, and Triton with them, are imported when first needed."""
