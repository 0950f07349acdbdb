"""Lending NumPy arrays and PyTorch tensors to the library. PyTorch is never imported from here."""
from __future__ import annotations

import itertools
import math
import operator
import sys
from typing import Any, Literal, Optional, Sequence, get_args

import numpy as np

Array = Any
"""A numpy.ndarray or a torch.Tensor."""

# In the order of enum til_ps_type.
TYPE_NAMES = ("float32", "float64", "float16", "bfloat16", "int32", "int64")
_REDUCED_TYPES = {name: code for code, name in enumerate((*TYPE_NAMES, "int8", "uint8", "int16", "bool"))}
_FLOAT32_AS_BFLOAT16 = len(_REDUCED_TYPES)
# In the order of enum til_ps_reduction.
Reduction = Literal["sum", "mean", "min", "max", "product", "band", "bor", "bxor"]
_REDUCTIONS = get_args(Reduction)
_ndarray = np.ndarray
_names_of_dtypes: dict[object, str] = {}


def dtype_name(dtype: Any) -> str:
    """The name of a NumPy dtype, a PyTorch dtype, or what np.dtype() takes."""
    name = _names_of_dtypes.get(dtype)
    if name is None:
        name = str(dtype)
        if name.startswith("torch."):
            name = name[len("torch."):]
        elif name != "bfloat16":
            name = str(np.dtype(dtype))
        _names_of_dtypes[dtype] = name
    return name


def type_code(name: str) -> int:
    if name not in TYPE_NAMES:
        raise TypeError(f"the type is {name}; it must be one of {', '.join(TYPE_NAMES)}")
    return TYPE_NAMES.index(name)


def reduction_codes(dtype: str, op: Reduction, compress: bool) -> tuple[int, int]:
    """The library's type and reduction. Only float32 is compressed."""
    if op not in _REDUCTIONS:
        raise ValueError(f"the reduction is {op!r}; it must be one of {', '.join(_REDUCTIONS)}")
    if dtype not in _REDUCED_TYPES:
        raise TypeError(f"the type is {dtype}; it must be one of {', '.join(_REDUCED_TYPES)}")
    return _FLOAT32_AS_BFLOAT16 if compress and dtype == "float32" else _REDUCED_TYPES[dtype], _REDUCTIONS.index(op)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def describe(array: Array) -> tuple[str, int]:
    """Its type's name and its number of elements."""
    if isinstance(array, _ndarray):
        count = array.size
    elif is_tensor(array):
        count = array.numel()
    else:
        raise TypeError(f"expected a NumPy array or a PyTorch tensor, not {type(array).__name__}")
    return _names_of_dtypes.get(array.dtype) or dtype_name(array.dtype), count


def _block_sizes(shape: tuple[int, ...]) -> set[int]:
    """The number of elements in a row, in a matrix of rows, and so on up to the whole array."""
    return set(itertools.accumulate(reversed(shape), operator.mul)) - {1}


def check(array: Array, dtype: str, shape: tuple[int, ...], owner: str) -> None:
    """Accept `shape`, or that shape with axes merged or split. Any other, such as a transpose, would mix values up."""
    own_dtype, own_count = describe(array)
    if own_dtype != dtype:
        raise TypeError(f"{owner} takes {dtype}, but the array is {own_dtype}")
    if array.shape == shape:
        return
    if own_count != math.prod(shape):
        raise ValueError(f"{owner} takes {math.prod(shape)} elements, but the array has shape {tuple(array.shape)}")
    own, wanted = _block_sizes(array.shape), _block_sizes(shape)
    if own_count and not (own <= wanted or wanted <= own):
        raise ValueError(f"{owner} takes shape {tuple(shape)}, but the array has shape {tuple(array.shape)}; "
                         "transpose or reshape it")


def empty(shape: tuple[int, ...], dtype: str, like: Optional[Array] = None) -> Array:
    """An array of the same kind as `like`, and on its device."""
    if like is not None and is_tensor(like):
        torch = sys.modules["torch"]
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)
    if dtype == "bfloat16":
        raise TypeError("NumPy has no bfloat16: pass a PyTorch tensor as `out`")
    return np.empty(shape, dtype)


def _host_tensor(tensor: Array) -> Array:
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided:
        raise TypeError(f"expected a dense tensor, not {tensor.layout}")
    # PyTorch caches pinned blocks, so this allocates only the first time.
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)


def _is_plain(tensor: Array) -> bool:
    return bool(tensor.is_cpu and not tensor.is_sparse and tensor.is_contiguous())


def _by_address(tensor: Array) -> tuple[int, int, Array]:
    return tensor.data_ptr(), tensor.numel() * tensor.element_size(), tensor


def extent(array: Array) -> Optional[tuple[int, int]]:
    """The address and size of an array that requests use in place. None for one that is empty, or that they copy."""
    if not describe(array)[1]:
        return None
    if isinstance(array, _ndarray):
        return (array.ctypes.data, array.nbytes) if array.flags.c_contiguous else None
    return _by_address(array)[:2] if _is_plain(array) else None


def source(array: Array) -> object:
    """What the extension reads: the array itself, or a copy of one that is strided or on a device."""
    if isinstance(array, _ndarray):
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be sent")
        return array if array.flags.c_contiguous else np.ascontiguousarray(array)
    return _by_address(array if _is_plain(array) else _host_tensor(array).copy_(array.detach()))


def lend_parts(tensor: Array, counts: Sequence[int]) -> list[object]:
    """What the extension takes for consecutive parts of a contiguous CPU tensor, each of so many rows."""
    address, row_bytes = tensor.data_ptr(), math.prod(tensor.shape[1:]) * tensor.element_size()
    return [(address + start * row_bytes, count * row_bytes, tensor)
            for start, count in zip(itertools.accumulate([0, *counts]), counts)]


def destination(array: Array) -> tuple[object, Optional[Array]]:
    """What the extension writes, and the stand-in, if one is needed, to be given to copy_back()."""
    if isinstance(array, _ndarray):
        if array.dtype.hasobject:
            raise TypeError("an array of Python objects cannot be received")
        if array.flags.c_contiguous:
            return array, None
        staging = np.empty(array.shape, array.dtype)
        return staging, staging
    if _is_plain(array):
        return _by_address(array), None
    staging = _host_tensor(array)
    return _by_address(staging), staging


def copy_back(array: Array, staging: Array) -> None:
    if isinstance(array, _ndarray):
        array[...] = staging
    else:
        # Inference mode belongs to a thread, and this one may not be the thread that made the tensor.
        with sys.modules["torch"].inference_mode(array.is_inference()):
            array.detach().copy_(staging)


def ids_of(ids: Any) -> Array:
    """64-bit ids, from any integers. A negative id and the unsigned one with the same bits name the same row."""
    if is_tensor(ids):
        if dtype_name(ids.dtype) == "int64":
            return ids
        if ids.is_floating_point() or ids.is_complex() or dtype_name(ids.dtype) == "bool":
            raise TypeError(f"ids must be integers, not {ids.dtype}")
        return ids.long()
    array = np.asarray(ids)
    if array.dtype.kind == "f" and not isinstance(ids, _ndarray):
        # NumPy makes floats of an empty list, and of one with ids on both sides of 2**63.
        exact = np.array(ids, object)
        if all(isinstance(one, (int, np.integer)) for one in exact.flat):
            return np.array([int(one) % 2**64 for one in exact.flat], np.uint64).reshape(exact.shape)
    if array.dtype.kind not in "iu":
        raise TypeError(f"ids must be integers of at most 64 bits, not {array.dtype}")
    return array.astype(np.uint64 if array.dtype.kind == "u" else np.int64, copy=False)
