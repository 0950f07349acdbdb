"""A read-only client of a training job, or of servers that serve its checkpoints."""
from __future__ import annotations

import weakref
from typing import Union

from . import _memory
from .job import Setting, _open
from .request import nanoseconds
from .table import DenseTable, SparseTable

_READER_ROLE = 8


class Reader:
    """Connect to the job at the `scheduler` setting, to pull from its tables.

    Keywords are settings, as for Job. The job never waits for a reader, and nothing that a reader does can fail it.
    Any thread may use the reader. Leaving its `with` block, or the program, closes it.
    """

    def __init__(self, **settings: Setting) -> None:
        self._native = _open(settings, _READER_ROLE, "Reader")
        self._close = weakref.finalize(self, self._native.close)

    def table(self, name: str, *, wait: float = 0) -> Union[DenseTable, SparseTable]:
        """Open a table by its name, waiting up to `wait` seconds for it to exist.

        Pulls make no rows, and anything that would change the table raises an error. A dense table is flat.
        """
        handle, type_code, length, row_length = self._native.find_table(name, nanoseconds(wait) if wait else 0)
        table: Union[DenseTable, SparseTable]
        if length:
            table = DenseTable.__new__(DenseTable)
            table.shape, table.size = (length,), length
        else:
            table = SparseTable.__new__(SparseTable)
            table.row_length = row_length
        table._attach(self, name, _memory.TYPE_NAMES[type_code], handle)
        return table

    def latency(self, quantile: float) -> float:
        """The time in seconds that this share of the finished pulls did not exceed."""
        return self._native.latency(quantile) / 1e9

    def close(self) -> None:
        """Finish the pulls that have started, and disconnect. It raises nothing if the job has ended."""
        self._close()

    def __deepcopy__(self, memo: object) -> Reader:
        return self

    def __enter__(self) -> Reader:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
