"""Reading a checkpoint, outside any job."""
from __future__ import annotations

import json
import os
import pathlib
from typing import NamedTuple, Optional, Union

import numpy as np

from . import _core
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


def saved_seed(folder: Optional[str], table: str) -> Optional[int]:
    """The table's seed in the newest checkpoint of a `checkpoint-dir`. None if that cannot be read, or lacks it."""
    if folder is None:
        return None
    try:
        finished = {int(number): path for path in pathlib.Path(folder).glob("checkpoint-*")
                    if (number := path.name.removeprefix("checkpoint-")).isdecimal()}
        manifest = json.loads((finished[max(finished)] / "manifest.json").read_bytes())
        return {each["name"]: int(each["options"]["seed"]) for each in manifest["tables"]}.get(table)
    except (OSError, ValueError, KeyError):
        return None
