"""A stand-in for a GPU, which computes on the CPU and refuses to mix devices as CUDA does.

It finds tensors that were left on the wrong device. It says nothing about CUDA's kernels.
"""

import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

DEVICE = torch.device("cpu", 1)

# These take a tensor from either device, for its values or only for its shape.
_EITHER = {"copy_", "expand_as", "view_as", "reshape_as", "_has_compatible_shallow_copy_type"}
_INDEXING = {"__getitem__", "__setitem__", "index_put", "index_put_"}
# Along a dimension these also return indices, which CUDA does not choose repeatably.
_UNREPEATABLE = {"median", "nanmedian", "kthvalue", "mode"}
_HOST_ONLY = {"numpy", "__array__"}


def _on_gpu(tensor):
    # Functorch's wrappers have no storage of their own.
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return hasattr(tensor.untyped_storage(), "on_gpu")


def _placed(result):
    for tensor in _tensors(result):
        with contextlib.suppress(NotImplementedError):
            tensor.untyped_storage().on_gpu = True
    return result


def _tensors(values):
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, dict):
        values = list(values.values())
    is_nested = isinstance(values, list | tuple)
    return [tensor for value in values for tensor in _tensors(value)] if is_nested else []


class MockGpu(TorchFunctionMode):
    """While this is active, the storage of every tensor on `DEVICE` carries a mark."""

    operations = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.__name__
        if name in ("__get__", "__set__"):
            return self._attribute(func, args)
        if name in ("to", "cpu"):
            return self._move(func, args, kwargs)
        tensors = _tensors((args, kwargs))
        if name == "_parse_to" and any(map(_on_gpu, tensors)):
            return (DEVICE, *func(*args, **kwargs)[1:])
        on_gpu = [_on_gpu(tensor) for tensor in tensors]
        if kwargs.get("device") is not None:
            wanted = kwargs["device"] == DEVICE
        elif name in _EITHER or name in _INDEXING:
            wanted = on_gpu[0]
        else:
            wanted = any(on_gpu)
        self.operations += wanted
        if any(on_gpu) and (name in _HOST_ONLY or kwargs.get("generator") is not None):
            raise RuntimeError(f"{name} needs the CPU, and got a tensor on the GPU")
        if any(on_gpu) and name in _UNREPEATABLE and (args[1:] or kwargs):
            raise RuntimeError(f"{name} has no deterministic CUDA kernel")
        if any(on_gpu) and name not in _EITHER and "device" not in kwargs:
            # Indices may come from the CPU, and so may single numbers.
            judged = tensors
            if name in _INDEXING and wanted:
                judged = [args[0], *_tensors(args[2:])]
            if any(tensor.ndim and not _on_gpu(tensor) for tensor in judged):
                raise RuntimeError(f"{name} got tensors on two devices")
        result = func(*args, **kwargs)
        return _placed(result) if wanted else result

    def _attribute(self, func, args):
        name = getattr(func.__self__, "__name__", "")
        if name == "device" and _on_gpu(args[0]):
            return DEVICE
        result = func(*args)
        return _placed(result) if name == "grad" and _on_gpu(args[0]) else result

    def _move(self, func, args, kwargs):
        wanted = was = _on_gpu(args[0])
        for value in (*args[1:], *kwargs.values()):
            if isinstance(value, Tensor):
                wanted = _on_gpu(value)
            elif isinstance(value, torch.device | str):
                wanted = value == DEVICE
        wanted = wanted and func.__name__ == "to"
        result = func(*args, **kwargs)
        if wanted != was:
            result = result.clone()
        return _placed(result) if wanted else result
