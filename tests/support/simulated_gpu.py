"""A simulated cuda:0, on which the package's GPU paths run without a GPU.

The `cuda` backend is the real launcher on the host twin, and `triton` is the real launcher on
Triton's interpreter. Mixed devices raise, and waits and launches are counted. There is one stream,
on which all work is done at once; CUDA graphs, autocast and the allocator are not modelled.
"""

import sys
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from types import SimpleNamespace
from unittest import mock

import torch

from gpm_fast._backends.triton.launcher import TritonBackend
from support import twin
from support.interpreter import streamline_interpreter
from support.simulated_tensors import GPU, HOST, Device, calling_files, is_gpu, on_gpu, tensors_in

_MEMORY = 80 << 30
_PROPERTIES = SimpleNamespace(
    name="simulated GPU",
    major=8,
    minor=9,  # the twin has this chip's shared memory
    multi_processor_count=2,  # few, so that small layers fill it
    L2_cache_size=1 << 10,
    total_memory=_MEMORY,
)


class SimulatedGpu(Device):
    def __init__(self):
        super().__init__()
        self.launches = Counter()  # by backend and kernel

    def launched(self, backend):
        """Return the names of the backend's kernels that have run."""
        return {kernel for own, kernel in self.launches if own == backend}

    def count_launch(self, backend, kernel):
        self.launches[backend, kernel] += 1
        self.clock += self.costs[backend]


@contextmanager
def simulated_gpu():
    """Yield the device. Triton must be in its interpreter's mode."""
    import_module("torch._dynamo")  # optimisers import it, and it must not remember this GPU
    gpu = SimulatedGpu()
    with ExitStack() as stack:
        for owner, replacements in [*_torch_parts(gpu), *_triton_parts(gpu), *_small_checks()]:
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        stack.enter_context(_module_replaced("gpm_fast._backends.cuda._native", _Twin(gpu)))
        _clear_caches()
        stack.callback(_clear_caches)
        stack.enter_context(gpu.calls)
        stack.enter_context(gpu.operators)
        yield gpu


def _torch_parts(gpu):
    def constant(value):
        return lambda *_, **__: value

    def synchronize(*_):
        gpu.wait("synchronize")

    class Event:
        def __init__(self, **_):
            self._time = None

        def record(self, stream=None):
            self._time = gpu.clock

        def elapsed_time(self, end):
            return end._time - self._time

        def synchronize(self):
            synchronize()

    def backward(*args, real=torch.autograd._engine_run_backward, **kwargs):
        with gpu.calling_back():
            return real(*args, **kwargs)

    def grouped(lists, *args, real=torch._C._group_tensors_by_device_and_dtype):
        """Optimisers and clipping take their devices from these keys."""
        groups = real(lists, *args).items()
        return {(group[0][0][0].device, dtype): group for (_, dtype), group in groups}

    def storage_at(address, device, nbytes, real=torch._C._construct_storage_from_data_pointer):
        storage = real(address, HOST, nbytes)
        storage.on_gpu = is_gpu(device)
        return storage

    stream = SimpleNamespace(
        cuda_stream=twin.TwinBackend.STREAM, synchronize=synchronize, is_capturing=constant(False)
    )
    shared = {"is_available": True, "device_count": 1, "current_stream": stream}
    accelerator = shared | {"current_accelerator": torch.device("cuda"), "current_device_index": 0}
    cuda = shared | {
        "is_initialized": True,
        "current_device": 0,
        "device": nullcontext(),
        "device_of": nullcontext(),
        "get_device_properties": _PROPERTIES,
        "get_device_name": _PROPERTIES.name,
        "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "mem_get_info": (_MEMORY, _MEMORY),
        **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated"], 0),
        **dict.fromkeys(["manual_seed_all", "empty_cache", "reset_peak_memory_stats"]),
    }
    for module, answers in ((torch.cuda, cuda), (torch.accelerator, accelerator)):
        yield module, {name: constant(answer) for name, answer in answers.items()}
        yield module, {"synchronize": synchronize}
    set_mode = partial(setattr, gpu, "sync_debug_mode")
    yield torch.cuda, {"Event": Event, "CUDAGraph": _no_graphs, "set_sync_debug_mode": set_mode}
    yield torch, {"Generator": _Generator}
    yield torch.autograd, {"_engine_run_backward": backward}
    yield torch._C, {"_group_tensors_by_device_and_dtype": grouped}
    yield torch._C, {"_construct_storage_from_data_pointer": storage_at}


def _no_graphs():
    raise RuntimeError("the simulated GPU has no CUDA graphs")


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self._is_gpu = is_gpu(device)

    @property
    def device(self):
        return GPU if self._is_gpu else HOST


def _triton_parts(gpu):
    executor = import_module("triton.runtime.interpreter").GridExecutor
    kernels = import_module("gpm_fast._backends.triton.kernel")
    assert kernels.INTERPRETED, "the simulated GPU needs TRITON_INTERPRET=1 from the start"
    streamline_interpreter()

    def launch(self, *args, _real=executor.__call__, **kwargs):
        if not all(map(on_gpu, tensors_in((args, kwargs)))):
            raise ValueError("Pointer argument cannot be accessed from Triton (cpu tensor?)")
        gpu.count_launch("triton", self.fn.__name__)
        if not _is_timed_by_the_autotuner():
            with gpu.setting(is_hidden=True):
                _real(self, *args, **kwargs)

    def begin(self, device, real=TritonBackend.__init__):
        """The launcher takes the interpreter for a GPU's compiler, and so takes no CPU tensors."""
        with mock.patch.object(kernels, "INTERPRETED", False):
            real(self, device)

    yield executor, {"__call__": launch}
    yield TritonBackend, {"__init__": begin}


def _is_timed_by_the_autotuner():
    """Such a launch only advances the clock: it has been checked, and nothing reads its result."""
    files = list(calling_files())
    tuner = next((at for at, file in enumerate(files) if file.endswith("/autotune.py")), 0)
    # A benchmark's timing may be what starts the autotuner, and then lies further out.
    return any(file.endswith("gpm_fast/_timing.py") for file in files[:tuner])


def _small_checks():
    """The autotuner checks the kernels for bases at a size that would take the twin minutes."""
    yield import_module("gpm_fast._backends.trials"), {"_GRAM_SHAPE": (70, 72, 24)}


class _Twin:
    """The native module of the `cuda` backend. The twin is built when it is first used."""

    __spec__ = None

    def __init__(self, gpu):
        self._gpu = gpu

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        function = getattr(twin.TwinBackend(HOST)._native(), name)

        def counted(*args):
            if _is_timed_by_the_autotuner():
                return self._gpu.count_launch("cuda", name)
            before = twin.variable("launches").value
            result = function(*args)
            for _ in range(twin.variable("launches").value - before):
                self._gpu.count_launch("cuda", name)
            return result

        return counted if callable(function) else function


@contextmanager
def _module_replaced(name, module):
    real, sys.modules[name] = sys.modules.get(name), module
    try:
        yield
    finally:
        del sys.modules[name]
        sys.modules.update({name: real} if real else {})


def _clear_caches():
    """The package remembers facts and choices for each device, and this one comes and goes."""
    for name, module in list(sys.modules.items()):
        for value in list(vars(module).values()) if name.startswith("gpm_fast.") else ():
            # The training's cache makes it install its global hook only once.
            if hasattr(type(value), "cache_clear") and "._training." not in value.__module__:
                value.cache_clear()
