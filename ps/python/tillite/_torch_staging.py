"""Collectives on CUDA tensors, which pass through pinned memory in pieces.

While one piece is on the network, later ones are copied to the host and earlier ones back to the device. The copies
have streams of their own and the caller does not wait for them, so its backward pass goes on meanwhile.
"""
from __future__ import annotations

import functools
import threading
from concurrent.futures import Future
from typing import Any, Callable, NamedTuple, Optional

import torch
from torch import cuda

from ._torch_threads import in_background
from .request import Request

# Smaller pieces overlap more, and each costs a collective of its own.
PIECE_BYTES = 4 << 20

Start = Callable[[Any, Any], Request]
"""Starts the collective from host memory into host memory. Either may be None, and they may be one tensor."""


def is_staged(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


def _pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    # PyTorch caches pinned blocks, so this allocates only the first time.
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)


def _queue_copy(to: torch.Tensor, source: torch.Tensor) -> None:
    to.copy_(source, non_blocking=True)


@functools.lru_cache(maxsize=None)
def _streams(device: torch.device) -> tuple[Any, Any]:
    """One to the host and one back, so that a copy back never waits for the computation of a later tensor."""
    return cuda.Stream(device), cuda.Stream(device)


class _Piece(NamedTuple):
    host_values: Optional[torch.Tensor]
    host_out: Optional[torch.Tensor]
    out: Optional[torch.Tensor]
    on_host: Any
    """The event after which the collective may start."""
    started: Future[Request]


def _columns(tensor: Optional[torch.Tensor], length: int, start: int, width: int) -> Optional[torch.Tensor]:
    return None if tensor is None else tensor.view(-1, length)[:, start:start + width]


class StagedRequest:
    """Like a Request. When it has ended, the result is on the device, for any stream to use."""

    def __init__(self, start: Start, values: Optional[torch.Tensor], out: Optional[torch.Tensor], length: int,
                 width: int, previous: Optional[StagedRequest]) -> None:
        self.sender: Optional[int] = None
        self.has_started = threading.Event()
        self._result, self._ended = out, Future[None]()
        is_in_place = values is out
        self._values = None if values is None else values.detach().contiguous()
        self._out = self._values if is_in_place else None if out is None else out.detach().contiguous()
        device = next(tensor.device for tensor in (values, out) if tensor is not None)
        to_host, self._to_device = _streams(device)
        # The last piece is always short, if need be empty. Ranks with different sizes then always disagree on a piece.
        parts = [(self._values, self._out)] if length < width else [
            (_columns(self._values, length, at, width), _columns(self._out, length, at, width))
            for at in range(0, length + 1, width)]
        self._pieces = []
        to_host.wait_stream(cuda.current_stream(device))
        with cuda.stream(to_host):
            for its_values, its_out in parts:
                host_values = None if its_values is None else _pinned_like(its_values)
                host_out = host_values if is_in_place else None if its_out is None else _pinned_like(its_out)
                if its_values is not None:
                    _queue_copy(host_values, its_values)
                self._pieces.append(_Piece(host_values, host_out, its_out, to_host.record_event(), Future()))
        in_background(functools.partial(self._start_pieces, start, previous and previous.has_started))
        in_background(self._finish_pieces)

    def _start_pieces(self, start: Start, turn: Optional[threading.Event]) -> None:
        pieces = list(self._pieces)
        try:
            if turn:
                turn.wait()
            while pieces:
                pieces[0].on_host.synchronize()
                request = start(pieces[0].host_values, pieces[0].host_out)
                pieces.pop(0).started.set_result(request)
        except Exception as error:
            pieces[0].started.set_exception(error)
        self.has_started.set()

    def _finish_pieces(self) -> None:
        try:
            # Only in inference mode can a thread write to every tensor, whichever mode it was made in.
            with torch.inference_mode(), cuda.stream(self._to_device):
                for piece in self._pieces:
                    request = piece.started.result()
                    request.wait()
                    if piece.out is not None:
                        _queue_copy(piece.out, piece.host_out)
                if self._result is not None and not self._result.is_contiguous():
                    _queue_copy(self._result.detach(), self._out)
                self._to_device.record_event().synchronize()
            self.sender = getattr(request, "sender", None)
            self._pieces, self._values, self._out = [], None, None
            self._ended.set_result(None)
        except Exception as error:
            self._ended.set_exception(error)

    def wait(self) -> Optional[torch.Tensor]:
        self._ended.result()
        return self._result

    def done(self) -> bool:
        return self._ended.done()


class Stager:
    """Starts one group's requests in the order of the calls, whichever device their tensors are on."""

    def __init__(self) -> None:
        self._last: Optional[StagedRequest] = None

    def start(self, start: Start, values: Optional[torch.Tensor], out: Optional[torch.Tensor], length: int = 0,
              blocks: int = 1) -> Any:
        """With a `length`, each tensor is up to `blocks` rows of that length, and each column can be sent alone."""
        staged = [tensor for tensor in (values, out) if tensor is not None and is_staged(tensor)]
        if not staged:
            if self._last is not None:
                self._last.has_started.wait()
                self._last = None
            return start(values, out)
        width = max(1, PIECE_BYTES // (blocks * staged[0].element_size()))
        self._last = StagedRequest(start, values, out, length, width, self._last)
        return self._last
