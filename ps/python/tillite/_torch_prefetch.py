"""Pulls that start before their rows are needed, and start again if this worker changes the table meanwhile."""
from __future__ import annotations

import weakref
from typing import Optional

from . import _core
from .table import SparseTable


class Pull:
    """The rows of `ids`, on their way into `out`. Both come from _memory.lend_parts()."""

    __slots__ = ("table", "ids", "out", "_creates", "_request", "_version", "__weakref__")

    def __init__(self, table: SparseTable, ids: object, out: object, creates: bool) -> None:
        self.table, self.ids, self.out, self._creates = table, ids, out, creates
        self._request: Optional[_core.Request] = None
        self._version = table._version

    def is_outdated(self) -> bool:
        return self._version != self.table._version

    def start(self) -> None:
        if self._request is not None:
            self._request.wait()
        self._version = self.table._version
        self._request = self.table._start_lent_pull(self.ids, self.out, self._creates)

    def start_after_next_push(self) -> None:
        """A table's requests run in order, so the pull then sees the push, and nobody has to wait in between."""
        _after_next_push[self] = None

    def start_if_needed(self, creates: bool, may_be_stale: bool) -> None:
        _after_next_push.pop(self, None)
        if self._request is None or (self.is_outdated() and not may_be_stale) or creates != self._creates:
            self._creates = creates
            self.start()

    def wait(self) -> None:
        assert self._request is not None
        self._request.wait()


_after_next_push: weakref.WeakKeyDictionary[Pull, None] = weakref.WeakKeyDictionary()


def resume_prefetches() -> None:
    """Called when a step's pushes have been started."""
    for pull in list(_after_next_push) if _after_next_push else ():
        if pull.is_outdated():
            _after_next_push.pop(pull, None)
            pull.start()
