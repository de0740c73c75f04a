"""Reads a stream's source from a saved position, by the cheapest way that loses nothing."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset


class SourceReader:
    """The examples of one DataLoader worker, each with its index in the source.

    Args:
        worker: Its id, and the number of workers. The main process is `(0, 1)`.
        read: How many examples the source had given.
        state: What `state()` returned then.

    Attributes:
        read: The same, now.
        replays: Whether the source could not go to `read`, and so starts from 0.
    """

    def __init__(self, source: Any, worker: tuple[int, int], read: int, state: Any) -> None:
        self._worker = (0, 1) if isinstance(source, IterableDataset) else worker  # it shards itself
        self._is_stateful, self.replays = _resumes_exactly(source), False
        examples: Iterable[Any]
        if read and state is not None and self._is_stateful:
            examples = _from_state(source, copy.deepcopy(state))
        elif read and (isinstance(source, Sequence) or _is_from_datasets(source, "Dataset")):
            examples = map(source.__getitem__, range(read, len(source)))
        else:
            examples, self.replays, read = source, read > 0, 0
        self._source, self._examples, self.read = source, iter(examples), read

    def examples(self, until: int | None = None) -> Iterator[tuple[int, Any]]:
        worker, workers = self._worker
        most = None if until is None else until - self.read
        for example in itertools.islice(self._examples, most):
            index, self.read = self.read, self.read + 1
            if index % workers == worker:
                yield index, example

    def state(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._is_stateful else None


def set_epoch(source: Any, epoch: int) -> None:
    shared = getattr(source, "_epoch", None)
    if _is_from_datasets(source, "IterableDataset") and isinstance(shared, Tensor):
        shared.fill_(epoch)  # its own method adds to shared memory, so workers would race
    elif hasattr(source, "set_epoch"):
        source.set_epoch(epoch)


def _from_state(source: Any, state: Any) -> Iterator[Any]:
    if not _is_from_datasets(source, "IterableDataset"):
        source.load_state_dict(state)
        yield from source
        return
    # It ignores a state in any other epoch than the state's, and applies it to every pass of that.
    set_epoch(source, state.get("epoch", source.epoch))
    source.load_state_dict(state)
    examples = iter(source)
    first = list(itertools.islice(examples, 1))
    source.load_state_dict({})
    yield from itertools.chain(first, examples)


def _resumes_exactly(source: Any) -> bool:
    if _is_from_datasets(source, "IterableDataset"):
        return hasattr(source, "_ex_iterable") and not _has_shuffle_buffer(source._ex_iterable)
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def _has_shuffle_buffer(stage: Any) -> bool:
    """`datasets` leaves that buffer out of its state, so a resume would skip what was in it."""
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return "BufferShuffled" in type(stage).__name__ or any(
        _has_shuffle_buffer(inner) for inner in inputs if inner is not None
    )


def _is_from_datasets(source: Any, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), name, ()))
