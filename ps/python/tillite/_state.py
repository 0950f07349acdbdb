"""Attached state as bytes: a safetensors file whose metadata holds everything but the arrays, as JSON.

Unlike a pickle it names no class or function, so reading it runs no code.
"""
from __future__ import annotations

import collections
import importlib
import inspect
import json
import struct
import sys
import weakref
from typing import Any, Union

import numpy as np

from ._memory import is_tensor

Buffer = Union[bytes, bytearray]

_DTYPES = {"bool": "BOOL", "uint8": "U8", "int8": "I8", "uint16": "U16", "int16": "I16", "uint32": "U32",
           "int32": "I32", "uint64": "U64", "int64": "I64", "float16": "F16", "bfloat16": "BF16", "float32": "F32",
           "float64": "F64"}
_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.OrderedDict, collections.Counter)}


class Code:
    """Stands for a function in a state, such as the method that OneCycleLR keeps. The running program has its own."""


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, tuple[str, list[int], np.ndarray]] = {}

    def _add(self, path: str, dtype: str, shape: Any, raw: np.ndarray) -> list[Any]:
        name = path if path not in self.arrays and path != "__metadata__" else f"{path}#{len(self.arrays)}"
        self.arrays[name] = (_DTYPES[dtype], list(shape), raw) if dtype in _DTYPES else ("U8", [len(raw)], raw)
        return [name, dtype, list(shape)]

    def _tensor(self, tensor: Any, path: str) -> Any:
        torch = sys.modules["torch"]
        if tensor.is_sparse:
            return {"sparse": [self._tensor(tensor._indices(), f"{path}.indices"),
                               self._tensor(tensor._values(), f"{path}.values"), list(tensor.shape)]}
        if tensor.is_quantized or tensor.is_meta or tensor.layout != torch.strided:
            raise TypeError(f"{path} is a kind of tensor that cannot be attached; keep it as a plain one")
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().reshape(-1))
        raw = flat.view(torch.uint8).numpy() if len(flat) else np.empty(0, np.uint8)
        return {"tensor": self._add(path, str(tensor.dtype).removeprefix("torch."), tensor.shape, raw)}

    def encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, float, str):
            return value
        if is_tensor(value):
            return self._tensor(value, path)
        if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufcSUmM":
            dtype = value.dtype.name if value.dtype.name in _DTYPES and value.dtype.isnative else value.dtype.str
            raw = np.frombuffer(value.tobytes(), np.uint8)
            return {"array" if isinstance(value, np.ndarray) else "scalar": self._add(path, dtype, value.shape, raw)}
        if kind in (bytes, bytearray):
            return {kind.__name__: self._add(path, "uint8", [len(value)], np.frombuffer(bytes(value), np.uint8))}
        if kind in _MAPPINGS.values() or kind is collections.defaultdict:
            items = [[self.encode(key, path), self.encode(each, f"{path}.{key}")] for key, each in value.items()]
            # A module's state_dict() keeps its layers' versions in this attribute.
            versions = self.encode(getattr(value, "_metadata", None), path)
            return {kind.__name__ if kind.__name__ in _MAPPINGS else "dict": [items, versions]}
        if kind in _SEQUENCES.values() or kind is collections.deque:
            parts = [self.encode(each, f"{path}.{index}") for index, each in enumerate(value)]
            return {kind.__name__: [parts, value.maxlen] if kind is collections.deque else parts}
        if kind is complex:
            return {"complex": [value.real, value.imag]}
        if kind.__module__ == "torch" and kind.__name__ in ("Size", "dtype", "device"):
            return {kind.__name__: list(value) if kind.__name__ == "Size" else str(value).removeprefix("torch.")}
        if inspect.isroutine(value) or isinstance(value, weakref.ref):
            return {"code": None}
        raise TypeError(f"{path} is a {kind.__name__}, which cannot be attached; a state_dict() may hold only tensors, "
                        "arrays, numbers, strings, bytes and None, in dicts, lists, tuples and sets")


def dumps(states: dict[str, Any], calls: list[list[str]]) -> bytes:
    """`calls` has the keywords of each call of attach()."""
    encoder = _Encoder()
    tree = {name: encoder.encode(state, name) for name, state in states.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt", "tillite": json.dumps({"calls": calls, "states": tree})}}
    # Wider elements go first, so that every array is aligned.
    arrays = sorted(encoder.arrays.items(), key=lambda item: -int("0" + item[1][0].lstrip("BOLUIF")))
    offset = 0
    for name, (dtype, shape, raw) in arrays:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + len(raw)]}
        offset += len(raw)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *(raw.data for _, (_, _, raw) in arrays)])


def _torch_dtype(name: str) -> Any:
    torch = importlib.import_module("torch")
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this PyTorch has no type {name!r}")
    return dtype


class _Decoder:
    def __init__(self, data: Buffer) -> None:
        (length,) = struct.unpack_from("<Q", data)
        self.header = json.loads(data[8:8 + length])
        self._data = memoryview(data)[8 + length:]

    def _array(self, kind: str, name: str, dtype: str, shape: list[int]) -> Any:
        begin, end = self.header[name]["data_offsets"]
        raw = bytearray(self._data[begin:end])
        if kind == "tensor":
            torch, element = importlib.import_module("torch"), _torch_dtype(dtype)
            flat = torch.frombuffer(raw, dtype=element).clone() if raw else torch.empty(0, dtype=element)
            return flat.reshape(shape)
        if kind in ("bytes", "bytearray"):
            return bytes(raw) if kind == "bytes" else raw
        array = np.frombuffer(raw, dtype).reshape(shape)
        return array[()] if kind == "scalar" else array

    def decode(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, body),) = node.items()
        if kind in ("tensor", "array", "scalar", "bytes", "bytearray"):
            return self._array(kind, *body)
        if kind in _MAPPINGS:
            mapping = _MAPPINGS[kind]({self.decode(key): self.decode(each) for key, each in body[0]})
            if body[1] is not None:
                setattr(mapping, "_metadata", self.decode(body[1]))
            return mapping
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.decode, body))
        if kind == "deque":
            return collections.deque(map(self.decode, body[0]), body[1])
        if kind == "complex":
            return complex(*body)
        if kind == "code":
            return Code
        torch = importlib.import_module("torch")
        if kind == "sparse":
            indices, values = self.decode(body[0]), self.decode(body[1])
            if indices.numel() and (indices.min() < 0 or (indices.T >= torch.tensor(body[2][:len(indices)])).any()):
                raise ValueError("a sparse tensor has an index out of range")
            return torch.sparse_coo_tensor(indices, values, body[2])
        return {"Size": torch.Size, "device": torch.device, "dtype": _torch_dtype}[kind](body)


def loads(data: Buffer) -> tuple[dict[str, Any], list[list[str]]]:
    """What dumps() was given. Tensors come on the CPU, and functions as `Code`."""
    try:
        decoder = _Decoder(data)
        root = json.loads(decoder.header["__metadata__"]["tillite"])
        return {name: decoder.decode(node) for name, node in root["states"].items()}, root["calls"]
    except (struct.error, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the checkpoint's attached state is not what Job.attach() writes ({error!r}); "
                         "resume it with the program that saved it") from None


def _children(state: Any) -> list[tuple[Any, Any]]:
    if isinstance(state, dict):
        return list(state.items())
    return list(enumerate(state)) if isinstance(state, (list, tuple)) else []


def has_code(state: Any) -> bool:
    return state is Code or any(has_code(each) for _, each in _children(state))


def with_code(saved: Any, current: Any, path: str) -> Any:
    """`saved`, with the functions that `current` has in the same places."""
    if saved is Code:
        if current is None:
            raise ValueError(f"{path} was a function when it was saved, and this program has none there")
        return current
    if not has_code(saved):
        return saved
    own = dict(_children(current))
    filled = {key: with_code(each, own.get(key), f"{path}.{key}") for key, each in _children(saved)}
    return type(saved)(filled if isinstance(saved, dict) else filled.values())
