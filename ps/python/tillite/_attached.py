"""The objects that a worker has attached to its job's checkpoints."""
from __future__ import annotations

import errno
import random
import sys
from typing import Any, Optional, Protocol

import numpy as np

from . import _core, _state
from .errors import Error


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class RandomState:
    """Attach one to save the global random generators: Python's, NumPy's and, once it is imported, PyTorch's."""

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state()}
        if torch := sys.modules.get("torch"):
            state["torch"] = torch.get_rng_state()
            if torch.cuda.is_initialized():
                state["cuda"] = torch.cuda.get_rng_state()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        if "torch" in state:
            sys.modules["torch"].set_rng_state(state["torch"])
        if "cuda" in state:
            sys.modules["torch"].cuda.set_rng_state(state["cuda"])


def _listed(names: Any) -> str:
    return ", ".join(sorted(names)) or "nothing"


class Attached:
    def __init__(self, native: _core.Job, rank: int) -> None:
        self.is_saving = False
        self._native = native
        self._rank = rank
        self._objects: dict[str, Stateful] = {}
        self._calls: list[list[str]] = []
        # What the checkpoint has and no attach() has asked for yet. None until it is fetched.
        self._saved: Optional[dict[str, Any]] = None
        self._saved_calls: list[list[str]] = []
        self._has_resumed = False
        self._is_own = True

    def _fetch(self) -> dict[str, Any]:
        if self._saved is None:
            try:
                data, owner = self._native.restored_state()
            except Error as error:
                if error.errno != errno.ENODATA:
                    raise
                data, owner, self._has_resumed = b"", self._rank, True
            self._saved, self._saved_calls = _state.loads(data) if data else ({}, [])
            self._has_resumed |= bool(data)
            self._is_own = owner == self._rank
        return self._saved

    def _check_names(self, names: set[str], saved: dict[str, Any]) -> None:
        if unknown := names - saved.keys():
            raise ValueError(f"the job resumed from a checkpoint that has no state for {_listed(unknown)}; it has "
                             f"{_listed([*saved, *self._objects])}. Use the saved keywords, or pass strict=False to "
                             "leave new objects as they are")
        # A worker that borrows another's state may need only part of it. Another call may bring the other keywords.
        expected = {name for call in self._saved_calls if names & set(call) for name in call} & saved.keys()
        if self._is_own and (missing := expected - names):
            raise ValueError(f"the checkpoint also has state for {_listed(missing)}; attach that too, or pass "
                             "strict=False to drop it")

    def add(self, objects: dict[str, Stateful], strict: bool) -> bool:
        if not isinstance(strict, bool):
            raise TypeError("strict must be True or False; attach that object under another keyword")
        for name, each in objects.items():
            if not all(callable(getattr(each, method, None)) for method in ("state_dict", "load_state_dict")):
                raise TypeError(f"{name} is a {type(each).__name__}, which lacks state_dict() or load_state_dict()")
            if name in self._objects:
                raise ValueError(f"{name} is already attached; choose another keyword")
        if strict and not objects:
            raise TypeError("attach() needs objects as keywords, as in attach(model=model)")
        saved = self._fetch()
        if strict and self._has_resumed:
            self._check_names(set(objects), saved)
        restored = [name for name in objects if name in saved]
        for name in restored:
            state = saved[name]
            if _state.has_code(state):
                state = _state.with_code(state, objects[name].state_dict(), name)
            objects[name].load_state_dict(state)

        dropped = [name for call in self._saved_calls if not objects or objects.keys() & set(call) for name in call]
        before = self._objects, self._calls, self._saved
        self._objects, self._calls = {**self._objects, **objects}, [*self._calls, list(objects)]
        self._saved = {name: state for name, state in saved.items() if name not in dropped}
        try:
            self._native.attach(self._dump)
        except BaseException:
            self._objects, self._calls, self._saved = before
            raise
        return bool(restored)

    def _dump(self) -> bytes:
        """A checkpoint between two calls of attach() must keep what the second will ask for."""
        waiting = self._saved or {}
        self.is_saving = True
        try:
            states = {name: each.state_dict() for name, each in self._objects.items()}
        finally:
            self.is_saving = False
        calls = self._calls + [call for call in self._saved_calls if waiting.keys() & set(call)]
        return _state.dumps({**waiting, **states}, calls)

    def check_complete(self) -> None:
        """Training goes on, so whatever has not been attached by now would fall behind the tables."""
        if self._saved and self._objects:
            if self._is_own:
                raise ValueError(f"the checkpoint also has state for {_listed(self._saved)}; attach that before the "
                                 "first step, or call job.attach(strict=False) to drop it")
            self._saved = {}
