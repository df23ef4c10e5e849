import pytest
import torch
from support.simulated_gpu import simulated_gpu


@pytest.fixture
def gpu():
    if torch.cuda.is_available():
        pytest.skip("beside a real GPU, Triton compiles its kernels; `make gpu-check` runs them")
    with simulated_gpu() as device:
        yield device
