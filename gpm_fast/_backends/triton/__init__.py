"""The `triton` backend. Only `kernel` imports Triton, and only when it is first needed."""
