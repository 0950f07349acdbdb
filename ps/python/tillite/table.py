"""Tables. Every request takes a `priority`, where above 0 is urgent, and a `timeout` in seconds."""
from __future__ import annotations

import collections
import math
import operator
import os
from typing import TYPE_CHECKING, Any, Literal, Optional, Sequence, Union

import numpy as np

from . import _core, _memory
from ._memory import Array, check, destination, source
from .errors import InvalidArgument, with_python_names
from .options import Initializer, Optimizer, Sum, initializer_fields
from .request import Request, nanoseconds

if TYPE_CHECKING:
    from .job import Job
    from .reader import Reader

Consistency = Literal["sync", "async", "stale"]

_CONSISTENCIES = ("sync", "async", "stale")
_NARROW_STORAGES = ("bfloat16", "float16")
_PUSH, _PULL, _PUSH_PULL, _SET, _READ = 1, 2, 3, 4, 10
# How many changes this process has started in each table. It goes by name, as a process may open a table twice.
_versions: collections.Counter[str] = collections.Counter()


def _unsigned(name: str, value: int, bits: int, least: int = 0) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}; it must be an int")
    if not least <= operator.index(value) < 2**bits:
        raise ValueError(f"{name} is {value}; it must be from {least} to 2**{bits} - 1")
    return operator.index(value)


def _bytes(name: str, size: Union[int, str]) -> int:
    try:
        return _unsigned(name, _core.parse_size(size) if isinstance(size, str) else size, 64)
    except (InvalidArgument, TypeError):
        kind = ValueError if isinstance(size, str) else TypeError
        raise kind(f'{name} is {size!r}; it must be an int of bytes, or a size such as "64M" or "1G"') from None


def _storage_code(storage: Any, dtype: str) -> int:
    """As enum til_ps_storage."""
    full = "float32" if dtype in _NARROW_STORAGES else dtype
    try:
        return (full, *_NARROW_STORAGES).index(full if storage is None else _memory.dtype_name(storage))
    except (TypeError, ValueError):
        raise ValueError(f"the storage is {storage!r}; it must be {full}, bfloat16 or float16") from None


class Table:
    """What dense and sparse tables share. Making one that exists opens it, if the options agree."""

    def __init__(self, job: Job, name: str, *, dtype: Any = "float32", optimizer: Optimizer = Sum(),
                 consistency: Consistency = "sync", staleness: int = 0, initializer: Initializer = 0, seed: int = 0,
                 average: bool = False, deterministic: bool = False, check_finite: bool = False, evict: bool = False,
                 continue_without_leavers: bool = False, memory_limit: Union[int, str] = 0, storage: Any = None,
                 admit_after: int = 0, admit_memory: Union[int, str] = 0, expire_after: int = 0, _length: int,
                 _row_length: int) -> None:
        if consistency not in _CONSISTENCIES:
            raise ValueError(f"the consistency is {consistency!r}; it must be one of {', '.join(_CONSISTENCIES)}")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"the optimizer must be one of tillite's, such as tillite.SGD(0.1), not {optimizer!r}")
        self.name = name
        self.dtype = _memory.dtype_name(dtype)
        self.optimizer = optimizer
        self.consistency = consistency
        self.learning_rate: float = getattr(optimizer, "lr", 0.0)
        """The last that this worker gave."""
        self._job = job._native
        self._label = f'table "{name}"'
        switches = (average, deterministic, check_finite, evict, continue_without_leavers)
        try:
            self._handle, self.restored = self._job.open_table(
                name, _unsigned("the size", _length, 64), _unsigned("the row length", _row_length, 32),
                _memory.type_code(self.dtype), _CONSISTENCIES.index(consistency), _unsigned("staleness", staleness, 32),
                sum(1 << bit for bit, on in enumerate(switches) if on), initializer_fields(initializer),
                _unsigned("seed", seed, 64), _bytes("memory_limit", memory_limit), optimizer._fields(),
                _storage_code(storage, self.dtype), _unsigned("admit_after", admit_after, 32),
                _bytes("admit_memory", admit_memory), _unsigned("expire_after", expire_after, 64))
        except InvalidArgument as error:
            error.args = (with_python_names(str(error), name),)
            raise

    def _attach(self, reader: Reader, name: str, dtype: str, handle: object) -> None:
        """In place of __init__(), for a table that a reader has found. It keeps the reader open."""
        self.name, self.dtype, self._label = name, dtype, f'table "{name}"'
        self._reader, self._job, self._handle = reader, reader._native, handle

    def __deepcopy__(self, memo: object) -> Table:
        """A copy of a model shares its tables."""
        return self

    @property
    def _identity(self) -> tuple[object, int]:
        """The same for every opening of a table. A name is not enough, as a dropped table's can be used again."""
        return self._job, self._job.table_address(self._handle)

    def _note_change(self) -> None:
        _versions[self.name] += 1

    def set_learning_rate(self, lr: float) -> None:
        """For this worker's later pushes and, from then on, everyone's."""
        self._job.set_learning_rate(self._handle, lr)
        self.learning_rate = lr

    def import_file(self, path: Union[str, os.PathLike[str]], name: Optional[str] = None, *,
                    values_only: bool = False) -> None:
        """Overwrite the values from a safetensors file, as set() would. One worker calls it, before a barrier.

        `name` is that of the exported table or of the tensor, by default this table's. The optimizer's state is read
        too if the file has it, unless `values_only`; otherwise it starts afresh.
        """
        self._note_change()
        self._job.import_file(self._handle, os.fsencode(path), name, values_only)

    def drop(self) -> None:
        """Remove the table from the job, for every worker. Its name is then free for a new table."""
        self._job.drop_table(self._handle)


class DenseTable(Table):
    """A tensor that is spread over the servers, and pushed or pulled whole."""

    def __init__(self, job: Job, name: str, shape: Union[int, Sequence[int]], **options: Any) -> None:
        sizes = shape if isinstance(shape, Sequence) and not isinstance(shape, str) else (shape,)
        self.shape = tuple(_unsigned("a dimension", size, 64, least=1) for size in sizes)
        self.size = math.prod(self.shape)
        rowwise = getattr(options.get("optimizer"), "rowwise", False) and self.shape
        super().__init__(job, name, _length=self.size, _row_length=self.shape[-1] if rowwise else 0, **options)

    def _start(self, operation: int, values: Optional[Array], out: Optional[Array], priority: int,
               timeout: Optional[float]) -> Request:
        lent_values = lent_out = staging = None
        if operation != _PULL:
            check(values, self.dtype, self.shape, self._label)
            lent_values = source(values)
        if operation == _PULL or operation == _PUSH_PULL:
            if out is None:
                out = _memory.empty(self.shape, self.dtype, values)
            elif out is not values:
                check(out, self.dtype, self.shape, self._label)
            lent_out, staging = destination(out)
        timeout_ns = 0 if timeout is None else nanoseconds(timeout)
        return Request(self._job.start_dense(self._handle, operation, lent_values, lent_out, priority, timeout_ns),
                       out, staging)

    def push(self, values: Array, *, priority: int = 0, timeout: Optional[float] = None) -> None:
        self._start(_PUSH, values, None, priority, timeout).wait()

    def pull(self, out: Optional[Array] = None, *, priority: int = 0, timeout: Optional[float] = None) -> Array:
        return self._start(_PULL, None, out, priority, timeout).wait()

    def push_pull(self, values: Array, out: Optional[Array] = None, *, priority: int = 0,
                  timeout: Optional[float] = None) -> Array:
        """Push, then pull, in one exchange. `out` may be `values`."""
        return self._start(_PUSH_PULL, values, out, priority, timeout).wait()

    def set(self, values: Array, *, priority: int = 0, timeout: Optional[float] = None) -> None:
        """Overwrite the values, outside any round and past the optimizer: to load weights, before a barrier."""
        self._start(_SET, values, None, priority, timeout).wait()

    def start_push(self, values: Array, *, priority: int = 0, timeout: Optional[float] = None) -> Request:
        return self._start(_PUSH, values, None, priority, timeout)

    def start_pull(self, out: Optional[Array] = None, *, priority: int = 0, timeout: Optional[float] = None) -> Request:
        return self._start(_PULL, None, out, priority, timeout)

    def start_push_pull(self, values: Array, out: Optional[Array] = None, *, priority: int = 0,
                        timeout: Optional[float] = None) -> Request:
        return self._start(_PUSH_PULL, values, out, priority, timeout)


class SparseTable(Table):
    """Rows named by 64-bit ids, made on first use.

    Ids may have any shape and order. A push sums the rows of a repeated id; in a set, the last one wins.
    """

    def __init__(self, job: Job, name: str, row_length: int, **options: Any) -> None:
        self.row_length = _unsigned("the row length", row_length, 32, least=1)
        super().__init__(job, name, _length=0, _row_length=row_length, **options)

    @property
    def _version(self) -> int:
        """How many changes this process has started, from which a prefetch knows whether its rows are current."""
        return _versions[self.name]

    def _check(self, rows: Array, shape: tuple[int, ...]) -> None:
        check(rows, self.dtype, shape, self._label)
        if len(shape) > 2:
            check(rows, self.dtype, (math.prod(shape[:-1]), self.row_length), self._label)

    def _start(self, operation: int, ids: Any, rows: Optional[Array], out: Optional[Array], priority: int,
               timeout: Optional[float]) -> Request:
        ids = _memory.ids_of(ids)
        shape = (*ids.shape, self.row_length)
        lent_rows = lent_out = staging = None
        if operation != _PULL and operation != _READ:
            self._check(rows, shape)
            lent_rows = source(rows)
            self._note_change()
        if operation & _PULL:
            if out is None:
                out = _memory.empty(shape, self.dtype, ids if rows is None else rows)
            self._check(out, shape)
            lent_out, staging = destination(out)
        return Request(self._job.start_rows(self._handle, operation, source(ids), lent_rows, lent_out, priority,
                                            nanoseconds(timeout)), out, staging)

    def _start_lent_pull(self, lent_ids: object, lent_out: object, create: bool) -> _core.Request:
        """Without checks, for a caller that has laid out the memory of many tables' pulls at once."""
        return self._job.start_rows(self._handle, _PULL if create else _READ, lent_ids, None, lent_out, 0, 0)

    def push(self, ids: Any, rows: Array, *, priority: int = 0, timeout: Optional[float] = None) -> None:
        self._start(_PUSH, ids, rows, None, priority, timeout).wait()

    def pull(self, ids: Any, out: Optional[Array] = None, *, create: bool = True, priority: int = 0,
             timeout: Optional[float] = None) -> Array:
        """With `create=False` the table stays as it is, and an id that has no row gives its initial values."""
        return self._start(_PULL if create else _READ, ids, None, out, priority, timeout).wait()

    def push_pull(self, ids: Any, rows: Array, out: Optional[Array] = None, *, priority: int = 0,
                  timeout: Optional[float] = None) -> Array:
        return self._start(_PUSH_PULL, ids, rows, out, priority, timeout).wait()

    def set(self, ids: Any, rows: Array, *, priority: int = 0, timeout: Optional[float] = None) -> None:
        """Overwrite the rows, outside any round and past the optimizer."""
        self._start(_SET, ids, rows, None, priority, timeout).wait()

    def delete(self, ids: Any) -> None:
        """Remove the rows and their optimizer state, outside any round. Ids that have no row are ignored."""
        self._note_change()
        self._job.delete_rows(self._handle, source(_memory.ids_of(ids)))

    def row_count(self) -> int:
        return self._job.count_rows(self._handle)

    def ids(self) -> np.ndarray:
        """The ids that have rows, as ascending uint64."""
        return np.frombuffer(self._job.list_ids(self._handle), np.uint64)

    def start_push(self, ids: Any, rows: Array, *, priority: int = 0, timeout: Optional[float] = None) -> Request:
        return self._start(_PUSH, ids, rows, None, priority, timeout)

    def start_pull(self, ids: Any, out: Optional[Array] = None, *, create: bool = True, priority: int = 0,
                   timeout: Optional[float] = None) -> Request:
        return self._start(_PULL if create else _READ, ids, None, out, priority, timeout)

    def start_push_pull(self, ids: Any, rows: Array, out: Optional[Array] = None, *, priority: int = 0,
                        timeout: Optional[float] = None) -> Request:
        return self._start(_PUSH_PULL, ids, rows, out, priority, timeout)
