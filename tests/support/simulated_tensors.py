"""The tensors of the simulated GPU: CPU tensors whose storage is marked, so addresses are real.

`Calls` sees what Python asks of torch: it translates devices, and answers `tensor.device`.
`Operators` sees every operator below autograd, those of a backward pass too: it refuses mixed
devices, counts waits, and marks the results.
"""

import sys
import traceback
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten

_WAIT = "called a synchronizing CUDA operation"  # torch's own words
_NOT_CALLERS = (str(Path(torch.__file__).parent), str(Path(__file__).with_name("simulated_")))
_LAUNCHERS = ("gpm_fast/_backends/cuda/", "gpm_fast/_backends/triton/")
_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray)
_COPIES = (aten.copy_, aten._foreach_copy_)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
# cuSOLVER's status is read on the host. Most solvers do that through the first of these.
_SOLVERS = (aten._linalg_check_errors, aten._linalg_eigh, aten._linalg_svd, aten.linalg_eig)
_WIDE_PRODUCTS = {getattr(aten, name).dtype: getattr(aten, name) for name in ("mm", "bmm", "addmm")}


def is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        is_plain = torch._C._has_storage(tensor) and tensor.layout == torch.strided
        return is_plain and getattr(tensor.untyped_storage(), "on_gpu", False)


def tensors_in(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


class Device:
    """The state of the simulated GPU. Its clock advances by `costs`, never by real time."""

    def __init__(self):
        self.waits = []  # the file, line and cause of each
        self.costs = {"cuda": 0.01, "torch": 0.05, "triton": 0.1}  # ms for a launch or an operator
        self.clock = 0.0
        self.sync_debug_mode = "default"
        self.is_hidden = False  # the simulation's own work sees plain CPU tensors
        self.target = None  # whether the call under way names the GPU, if it names a device
        self.has_gpu_arguments = False
        self.calls, self.operators = Calls(self), Operators(self)

    def wait(self, cause):
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
            frame = frame.f_back
        file, line = frame.f_code.co_filename, frame.f_lineno
        self.waits.append(f"{file}:{line} ({cause})")
        if self.sync_debug_mode == "error":
            raise RuntimeError(f"{_WAIT} ({cause})")
        if self.sync_debug_mode == "warn":
            warnings.warn_explicit(f"{_WAIT} ({cause})", UserWarning, file, line)

    @contextmanager
    def setting(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    @contextmanager
    def calling_back(self):
        """Simulate again in the Python code that torch calls: hooks, and custom operators."""
        with ExitStack() as stack:
            if self.calls not in _get_current_function_mode_stack():
                stack.enter_context(self.calls)
            stack.enter_context(self.setting(is_hidden=False, target=None))
            yield


class Calls(TorchFunctionMode):
    def __init__(self, device):
        self._device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if self._device.is_hidden or name in ("_parse_to", "device"):
            return func(*args, **kwargs)
        if name == "__get__":
            asked = getattr(func.__self__, "__name__", "")
            return _PROPERTIES[asked] if asked in _PROPERTIES and on_gpu(args[0]) else func(*args)
        if name in ("to", "cuda", "cpu", "pin_memory"):
            return getattr(self, f"_{name}")(*args, **kwargs)
        kwargs.pop("pin_memory", None)
        if func in _FROM_DATA or name == "new_tensor":
            return self._from_data(func, args, kwargs)
        has_gpu = any(map(on_gpu, tensors_in((args, kwargs))))
        target = None if kwargs.get("device") is None else is_gpu(kwargs["device"])
        if target:
            kwargs["device"] = HOST
        self._check(func, name, args, kwargs, has_gpu if target is None else target)
        with self._device.setting(target=target, has_gpu_arguments=has_gpu):
            return func(*args, **kwargs)

    def _check(self, func, name, args, kwargs, is_on_gpu):
        generator = kwargs.get("generator")
        if generator is not None and is_gpu(generator.device) != is_on_gpu:
            raise RuntimeError(f"Expected the generator on the tensor's device ({name})")
        if name == "__set__" and getattr(func.__self__, "__name__", "") == "grad":
            if args[1] is not None and on_gpu(args[0]) != on_gpu(args[1]):
                raise RuntimeError("Expected a gradient on the same device as its tensor")
        elif name == "data_ptr" and not is_on_gpu and _is_in_a_launcher():
            raise RuntimeError("Expected a GPU kernel's tensors on the same device, but found cpu")
        elif name in ("numpy", "__array__") and is_on_gpu and not kwargs.get("force"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        elif name in ("numpy", "tolist", "__repr__") and is_on_gpu:
            self._device.wait(name)

    def _to(self, tensor, *args, copy=False, **kwargs):
        other = args[0] if args and isinstance(args[0], torch.Tensor) else None
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        source = GPU if on_gpu(tensor) else tensor.device
        device = GPU if other is not None and on_gpu(other) else device or source
        crosses = is_gpu(device) != is_gpu(source)
        if crosses and not non_blocking and tensor.numel():
            self._device.wait(f"a copy to {device.type}")
        options = {"copy": copy or crosses, "memory_format": memory_format or torch.preserve_format}
        with self._device.setting(target=is_gpu(device)):
            moved = tensor.to(HOST if is_gpu(device) else device, dtype or tensor.dtype, **options)
        if crosses and moved.grad_fn:
            moved.register_hook(lambda grad: grad.to(source))
        return moved

    def _cuda(self, tensor, device=None, non_blocking=False):
        return self._to(tensor, GPU, non_blocking=non_blocking)

    def _cpu(self, tensor):
        return self._to(tensor, HOST)

    def _pin_memory(self, tensor):
        if on_gpu(tensor):
            raise RuntimeError("only dense CPU tensors can be pinned")
        return tensor.clone()

    def _from_data(self, func, args, kwargs):
        """The values are gathered where they are, and then copied."""
        device = kwargs.pop("device", None)
        if device is None and func not in _FROM_DATA and on_gpu(args[0]):
            device = GPU
        if isinstance(args[-1], list | tuple):
            for _ in filter(on_gpu, tensors_in(args[-1])):
                self._device.wait("a tensor in a list")
        with self._device.setting(has_gpu_arguments=False):
            made = func(*args, **kwargs)
        return made if device is None else self._to(made, GPU if is_gpu(device) else device)


class Operators(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        device, kwargs = self._device, kwargs or {}
        if device.is_hidden:
            return func(*args, **kwargs)
        if func.namespace == "gpm_fast":
            with self, device.calling_back():
                return _redispatch(func, args, kwargs)
        if _is_composite(func):  # autograd takes these apart, but does not always run
            with self:
                return _redispatch(func, args, kwargs)
        with device.setting(is_hidden=True):
            given = tensors_in((args, kwargs))
            storages = [t.untyped_storage() for t in given if torch._C._has_storage(t)]
            if has_gpu := any(map(on_gpu, given)):
                self._check(func, args, kwargs, given)
            result = _run(func, args, kwargs)
            # A factory that runs inside a call makes what the call's arguments are.
            inferred = has_gpu if given else device.has_gpu_arguments
            if inferred if device.target is None else device.target:
                for tensor in tensors_in(result):
                    if not any(tensor.untyped_storage() is storage for storage in storages):
                        tensor.untyped_storage().on_gpu = True
                if not func.is_view and "empty" not in func.name():
                    device.clock += device.costs["torch"]
        return result

    def _check(self, func, args, kwargs, given):
        family, hosts = func.overloadpacket, [tensor for tensor in given if not on_gpu(tensor)]
        if family in _COPIES:
            is_scalar = all(not t.ndim for t in hosts) and all(map(on_gpu, tensors_in(args[0])))
            if hosts and not is_scalar and not (args[2:] or [kwargs.get("non_blocking")])[0]:
                self._device.wait("a copy between devices")
        elif family in _INDEXING:
            self._check_indexing(func, *args[:3])
        elif hosts and family is not aten.set_:
            is_written = func._schema.is_mutable and not all(
                map(on_gpu, _written(func, args, kwargs))
            )
            if is_written or family in (aten.cat, aten.stack) or any(t.ndim for t in hosts):
                raise _mixed(func)
        if family in _SOLVERS or (family not in _INDEXING and _reads_values(func, kwargs)):
            self._device.wait(func.name())

    def _check_indexing(self, func, tensor, indices, values=None):
        indices, has_values = tensors_in(indices), values is not None and values.ndim
        if not on_gpu(tensor) or (has_values and not on_gpu(values)):
            raise _mixed(func)
        if not all(map(on_gpu, indices)):
            self._device.wait("indices from the host")
        elif any(index.dtype == torch.bool for index in indices) and (values is None or has_values):
            self._device.wait("a boolean index")


def _run(func, args, kwargs):
    if func in _WIDE_PRODUCTS:  # the CPU has no `out_dtype`
        *operands, dtype = args
        return _WIDE_PRODUCTS[func](*(t.float() for t in operands), **kwargs).to(dtype)
    return func(*args, **kwargs)


def _redispatch(func, args, kwargs):
    return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)


@cache
def _is_composite(func):
    keys = torch._C.DispatchKey
    has = func.has_kernel_for_dispatch_key
    explicit = (
        keys.CPU,
        keys.CompositeExplicitAutograd,
        keys.CompositeExplicitAutogradNonFunctional,
    )
    return has(keys.CompositeImplicitAutograd) and not any(map(has, explicit))


def _reads_values(func, kwargs):
    """Whether the result, or its shape, depends on values that the host must then have."""
    is_sized = torch.Tag.dynamic_output_shape not in func.tags or kwargs.get("output_size")
    return torch.Tag.data_dependent_output in func.tags or not is_sized


def _written(func, args, kwargs):
    parameters = func._schema.arguments
    values = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    return tensors_in([values.get(p.name) for p in parameters if p.is_write])


def _mixed(func):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({func.name()})"
    )


def calling_files():
    """Yield the file of each call that is under way, from the innermost outward."""
    return (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))


def _is_in_a_launcher():
    return any(folder in file for file in calling_files() for folder in _LAUNCHERS)
