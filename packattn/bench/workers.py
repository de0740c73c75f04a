"""Runs work in another process, which contains a hang, a crash or a sticky CUDA error.

A worker is killed when it is closed, and when its parent dies of any cause. So is whatever it has
started, such as compilers.
"""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import pickle
import signal
import traceback
from collections.abc import Callable, Iterable
from multiprocessing import connection
from typing import Any, TypeVar

from packattn.bench.process_tree import ProcessTree

Returned = TypeVar("Returned")

_EXIT_SECONDS = 10.0  # a killed process may wait for the GPU's driver


class Failed(Exception):
    """A call raised, crashed or ran out of time. The message says which."""


class Worker:
    """A spawned process that takes one call at a time, and keeps its modules' state between calls.

    It starts in the background, with this process's environment. Functions, arguments and results
    must pickle. It survives an exception, and is closed by a crash or a time-out.
    """

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, child_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(child_end,))
        self._process.start()
        child_end.close()
        pid = self._process.pid
        self.tree = ProcessTree(pid) if pid and os.name == "posix" else None
        self.busy = False  # a call's result has yet to be taken
        atexit.register(self.close)

    @property
    def closed(self) -> bool:
        return self._pipe.closed

    def submit(self, function: Callable[..., object], *arguments: object) -> None:
        """Start `function(*arguments)`, and do not wait for it."""
        if self.closed:
            raise Failed("its process has ended")
        if self.busy:
            raise RuntimeError("take the result of a worker's call before submitting another")
        message = pickle.dumps((function, arguments))
        with contextlib.suppress(ConnectionError):  # it has died, and `result` will say how
            self._pipe.send_bytes(message)
        self.busy = True

    def result(self, time_limit: float | None = None) -> Any:
        """What the submitted call returned, waiting at most `time_limit` seconds from now."""
        if not self.busy:
            raise RuntimeError("this worker has no call to give the result of")
        self.busy = False
        if not self._pipe.poll(None if time_limit is None else max(time_limit, 0)):
            self.close()
            raise Failed(f"it did not finish within {time_limit:g} s")
        try:
            error, trace, value = pickle.loads(self._pipe.recv_bytes())
        except (EOFError, ConnectionError):
            self._process.join(_EXIT_SECONDS)
            self.close()
            raise Failed(
                f"its process ended with {describe_exit(self._process.exitcode)}"
            ) from None
        if error:
            raise Failed(error) from Exception(f"in the worker:\n{trace}")
        return value

    def call(
        self, function: Callable[..., Returned], *arguments: object, time_limit: float | None = None
    ) -> Returned:
        self.submit(function, *arguments)
        value: Returned = self.result(time_limit)
        return value

    def close(self) -> None:
        """Kill the process, and all that it started."""
        if self.closed:
            return
        if self.tree:
            self.tree.kill()
        self._process.kill()
        self._process.join(_EXIT_SECONDS)
        self._pipe.close()
        self.busy = False
        atexit.unregister(self.close)

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def ready(workers: Iterable[Worker], time_limit: float | None = None) -> list[Worker]:
    """Those busy workers whose `result` would not wait. Waits up to `time_limit` for the first."""
    busy = {worker._pipe: worker for worker in workers if worker.busy}
    found = connection.wait(list(busy), time_limit) if busy else []
    return [worker for pipe, worker in busy.items() if pipe in found]


def describe_exit(code: int | None) -> str:
    return f"signal {-code} ({signal.strsignal(-code)})" if code and code < 0 else f"status {code}"


def _serve(pipe: connection.Connection) -> None:
    if os.name == "posix":
        os.setsid()
        os.set_inheritable(pipe.fileno(), False)  # or a child of ours would hide our crash
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes()))


def _answer(message: bytes) -> bytes:
    try:
        function, arguments = pickle.loads(message)
        return pickle.dumps((None, None, function(*arguments)))
    except Exception as error:
        return pickle.dumps((f"{type(error).__name__}: {error}", traceback.format_exc(), None))
