"""Reading a checkpoint, outside any job."""
from __future__ import annotations

import os
from typing import Any, NamedTuple, Union

import numpy as np

from . import _core, _state
from ._memory import TYPE_NAMES


class Rows(NamedTuple):
    """A sparse table: `values[i]` is the row of `ids[i]`, and the ids ascend."""

    ids: np.ndarray
    values: np.ndarray


def _widened(data: bytearray, dtype: str) -> np.ndarray:
    if dtype == "bfloat16":
        # NumPy lacks the type, which is the upper half of a float32.
        return (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    values = np.frombuffer(data, dtype)
    return values.astype(np.float32) if dtype == "float16" else values


def read_checkpoint(path: Union[str, os.PathLike[str]]) -> dict[str, Union[np.ndarray, Rows]]:
    """Each table's values, by name. `path` is one checkpoint, or a folder of them, whose newest is read.

    A dense table is flat. 16-bit floats come as float32.
    """
    tables: dict[str, Union[np.ndarray, Rows]] = {}
    for name, type_code, row_length, value_bytes, id_bytes in _core.read_checkpoint(os.fsencode(path)):
        values = _widened(value_bytes, TYPE_NAMES[type_code])
        if id_bytes is None:
            tables[name] = values
        else:
            ids = np.frombuffer(id_bytes, np.uint64)
            order = ids.argsort()
            tables[name] = Rows(ids[order], values.reshape(-1, row_length)[order])
    return tables


def read_state(path: Union[str, os.PathLike[str]], rank: int = 0) -> dict[str, Any]:
    """The state_dict() of each object that worker `rank` had attached, by keyword. `path` is as above."""
    return _state.loads(_core.read_state(os.fsencode(path), rank))[0]
