"""Runs one function over batches on several cores, in order, with few batches in flight."""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from packattn import devices

_Batch = TypeVar("_Batch")
_Result = TypeVar("_Result")

_MOST_BY_DEFAULT = 16  # the process that reads the files cannot feed more
_BEFORE_STARTING = 4  # batches. Small data is done before the processes would be up
_function: Callable[[Any], Any]


def default_processes() -> int:
    return min(devices.cores(), _MOST_BY_DEFAULT)


def map_in_order(
    function: Callable[[_Batch], _Result], batches: Iterable[_Batch], processes: int
) -> Iterator[_Result]:
    """Each process gets `function` once. Close the iterator to stop them early."""
    batches, pending = iter(batches), deque[Future[_Result]]()
    for count, batch in enumerate(batches, 1):
        yield function(batch)
        if processes > 1 and count == _BEFORE_STARTING:
            break
    else:
        return
    pool = ProcessPoolExecutor(processes, initializer=_start, initargs=(function,))
    try:
        for batch in batches:
            pending.append(pool.submit(_run, batch))
            if len(pending) > 2 * processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        raise OSError("a worker was killed, perhaps for memory. Lower --num-proc") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(function: Callable[[Any], Any]) -> None:
    global _function
    _function = function
    gc.freeze()  # or each full collection walks all of torch, and copies its pages
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Or a killed run's workers would wait for ever, holding the lock on its scratch folder."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(batch: Any) -> Any:
    return _function(batch)
