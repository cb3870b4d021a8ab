"""CPU tensors that enforce a GPU's rules, so that a stray host tensor fails without a GPU too."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

GPU = torch.device("cuda")
CPU = torch.device("cpu")
_INDEXING = ("__getitem__", "__setitem__")
_NONDETERMINISTIC = ("cumsum", "cumsum_", "index_add", "index_add_", "scatter_add", "scatter_add_")
_MAY_MIX = ("copy_", "_has_compatible_shallow_copy_type")


def is_on_gpu(value):
    return getattr(value, "_is_on_fake_gpu", False)


def _list_instances(tree, leaf_type):
    """List the leaves of `leaf_type`. torch's `tree_leaves` takes longer than most operations."""
    if isinstance(tree, leaf_type):
        return [tree]
    if isinstance(tree, tuple | list):
        return [leaf for branch in tree for leaf in _list_instances(branch, leaf_type)]
    return []


def _mark_device(result, gpu):
    for tensor in _list_instances(result, Tensor):
        tensor._is_on_fake_gpu = gpu
    return result


def _replace_device(value):
    return CPU if isinstance(value, torch.device) else value


class FakeGpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = func.__name__
        kwargs = kwargs or {}
        if func == Tensor.device.__get__:
            return GPU if is_on_gpu(args[0]) else CPU
        if func == Tensor.data.__set__:
            _mark_device(args[0], is_on_gpu(args[1]))
        if name in ("numpy", "__array__") and is_on_gpu(args[0]):
            raise TypeError("A GPU tensor was given to numpy")
        if name in _NONDETERMINISTIC and is_on_gpu(args[0]) and args[0].is_floating_point():
            raise RuntimeError(f"{name} of floats differs from run to run on CUDA")
        if name == "_parse_to":
            return func(*args, **kwargs)

        arguments = [*args, *kwargs.values()]
        tensors = _list_instances(arguments, Tensor)
        devices = [value for value in arguments if isinstance(value, torch.device)]
        gpu = devices[0].type == "cuda" if devices else any(map(is_on_gpu, tensors))
        if devices:
            args, kwargs = tree_map(_replace_device, (args, kwargs))
        if name in ("to", "cpu"):
            gpu = name == "to" and (gpu if devices else is_on_gpu(tensors[-1]))
            moved = func(*args, **kwargs)
            return _mark_device(moved if gpu == is_on_gpu(args[0]) else moved.clone(), gpu)

        if name in _INDEXING and is_on_gpu(args[0]):
            tensors = _list_instances(args[2:], Tensor)  # a GPU tensor takes indices from the host
        if gpu and name not in _MAY_MIX and any(t.ndim and not is_on_gpu(t) for t in tensors):
            raise RuntimeError(f"{name} was given tensors of two devices")
        return _mark_device(func(*args, **kwargs), gpu)
