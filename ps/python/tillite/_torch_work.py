"""What a call of the torch.distributed backend returns."""
from __future__ import annotations

import datetime
import threading
import time
from typing import Any, Callable, Optional, Sequence

import torch
import torch.distributed as dist

from ._torch_threads import in_background
from .errors import Timeout

_POLL_SECONDS = 0.0005
# PyTorch 1.13 has the class, but not under this name.
_Base: Any = getattr(dist, "Work", None) or dist.distributed_c10d.Work


class Work(_Base):
    """Ends when all its `requests` have, and `finish` has then put their results in place."""

    def __init__(self, requests: Sequence[Any], outputs: list[Any], finish: Optional[Callable[[], object]] = None,
                 on_use: Optional[Callable[[Work], object]] = None) -> None:
        super().__init__()
        self._requests, self.outputs, self._finish, self._on_use = requests, outputs, finish, on_use
        self._finishing = threading.Lock()
        self._has_ended = False
        self._error: Optional[Exception] = None
        self._future: Optional[torch.futures.Future] = None

    def complete(self) -> None:
        """Wait for the end, and keep the error if there is one."""
        try:
            for request in self._requests:
                request.wait()
            with self._finishing:
                if self._finish is not None:
                    # Inference mode belongs to a thread, and this one may not be the caller's.
                    with torch.inference_mode(any(each.is_inference() for each in self.outputs)), torch.no_grad():
                        self._finish()
                    self._finish = None
        except Exception as error:
            self._error = self._error or error
        self._has_ended = True

    def _note_use(self) -> None:
        on_use, self._on_use = self._on_use, None
        if on_use is not None:
            on_use(self)

    def wait(self, timeout: Optional[datetime.timedelta] = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    raise Timeout(f"the operation is still running after {timeout.total_seconds():g} s of wait()")
                time.sleep(_POLL_SECONDS)
        self.complete()
        self._note_use()
        if self._error is not None:
            raise self._error
        return True

    def is_completed(self) -> bool:
        has_ended = all(request.done() for request in self._requests)
        if has_ended:
            self.complete()
        return has_ended

    done = is_completed
    """So that a work can be a request of another."""

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Optional[Exception]:
        self.is_completed()
        return self._error

    def result(self) -> list[Any]:
        self.wait()
        return self.outputs

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        self.wait()
        return int(self._requests[0].sender)

    source_rank = _source_rank

    def get_future(self) -> torch.futures.Future:
        if self._future is None:
            devices = {tensor.device for tensor in self.outputs if tensor.is_cuda}
            ended = torch.futures.Future(devices=list(devices) or None)
            # To C++, set_exception() sets a value like any other, which crashes DDP. A callback that raises does not.
            self._future = ended.then(lambda future: future.value())
            # DDP may wait only for the future, or only for the work and then read the future's value.
            if self._has_ended:
                self._complete_future(ended)
            else:
                in_background(lambda: self._complete_future(ended))
            self._note_use()
        return self._future

    def _complete_future(self, ended: torch.futures.Future) -> None:
        self.complete()
        if self._error is None:
            ended.set_result(self.outputs)
        else:
            ended.set_exception(self._error)
