"""The `cpu` backend: the fused C++ kernels of csrc/cpu."""
