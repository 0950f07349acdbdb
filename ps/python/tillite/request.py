"""An operation that has started."""
from __future__ import annotations

import threading
from typing import Optional

import numpy as np

from . import _core, _memory
from ._memory import Array


def nanoseconds(timeout: Optional[float]) -> int:
    if timeout is None:
        return 0
    if isinstance(timeout, str) or not timeout > 0:
        raise ValueError(f"the timeout is {timeout!r}; it must be a positive number of seconds")
    return max(1, int(min(timeout, 1e9) * 1e9))


class Request:
    """Leave its arrays alone until it has ended. It keeps them alive, even if it is dropped."""

    __slots__ = ("_copying", "_native", "_result", "_staging")

    def __init__(self, native: _core.Request, result: Optional[Array] = None, staging: Optional[Array] = None) -> None:
        self._native = native
        self._result = result
        self._staging = staging
        if staging is not None:
            # Of several threads that wait, only one may copy: a later copy would undo the first's changes.
            self._copying = threading.RLock()

    def wait(self) -> Array:
        """Return the result, if there is one, or raise the error. After Ctrl-C it may be waited for again."""
        self._native.wait()
        if self._staging is not None:
            with self._copying:
                if self._staging is not None:
                    _memory.copy_back(self._result, self._staging)
                    self._staging = None
        return self._result

    def done(self) -> bool:
        """Whether wait() would return at once."""
        return self._native.done()


class Message(Request):
    """A receive in a group."""

    __slots__ = ()

    @property
    def sender(self) -> Optional[int]:
        """The sender's rank in the group, or None until the message has arrived."""
        return self._native.sender()


class Receipt(Request):
    """A receive, whose array is made from what arrived."""

    __slots__ = ("_dtype",)

    def __init__(self, native: _core.Request, dtype: np.dtype) -> None:
        super().__init__(native)
        self._dtype = dtype

    def wait(self) -> Array:
        self._native.wait()
        return np.frombuffer(self._native, self._dtype)  # type: ignore[call-overload]
