"""`make gpu-check`: proves and measures the GPU kernels on a machine that has no network."""
