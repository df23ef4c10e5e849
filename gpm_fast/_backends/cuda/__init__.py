"""The `cuda` backend: the fused CUDA C++ kernel of csrc/cuda."""
