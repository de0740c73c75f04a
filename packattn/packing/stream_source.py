"""Reads a stream's source from a saved position, by the cheapest way that loses nothing."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import IterableDataset


class SourceReader:
    """The examples of one DataLoader worker, each with its index in the source.

    Args:
        worker: Its id, and the number of workers. The main process is `(0, 1)`.
        epoch: For the source's `set_epoch`, or -1 to leave it be.
        read: How many examples the source had given.
        state: What `state()` returned then.

    Attributes:
        read: The same, now.
        replays: Whether the source could not go to `read`, and so starts from 0.
        restarts: Whether another reader could start from 0 without moving this one.
        first_state: If it could not, the source's state as the epoch began.
    """

    def __init__(
        self, source: Any, worker: tuple[int, int], epoch: int, read: int = 0, state: Any = None
    ) -> None:
        self._worker = (0, 1) if isinstance(source, IterableDataset) else worker  # it shards itself
        has_indices = isinstance(source, Sequence) or _is_from_datasets(source, "Dataset")
        self._is_stateful = hasattr(source, "state_dict") and hasattr(source, "load_state_dict")
        self.replays, self.restarts = False, has_indices
        if _is_from_datasets(source, "IterableDataset"):
            self.restarts = hasattr(source, "_ex_iterable")
            self._is_stateful = self.restarts and not _has_shuffle_buffer(source._ex_iterable)
            source = _unshared(source) if self.restarts else source
            epoch = (state or {}).get("epoch", epoch)  # it would ignore a state of another epoch
        if epoch >= 0 and hasattr(source, "set_epoch"):
            source.set_epoch(epoch)
        examples: Iterable[Any] = source
        self._from_start = _unshared(source) if self.restarts and not has_indices else source
        if state is not None and self._is_stateful:
            source.load_state_dict(copy.deepcopy(state))
        elif read and has_indices:
            examples = map(source.__getitem__, range(read, len(source)))
        else:
            self.replays, read = read > 0, 0
        self._source, self.read = source, read
        self.first_state = None if self.restarts or read or epoch < 0 else self.state()
        self._examples = iter(examples)

    def first_example(self) -> tuple[int, Any] | None:
        """From a source that `restarts`."""
        return next(SourceReader(self._from_start, self._worker, -1).examples(), None)

    def examples(self, until: int | None = None) -> Iterator[tuple[int, Any]]:
        worker, workers = self._worker
        most = None if until is None else until - self.read
        for example in itertools.islice(self._examples, most):
            index, self.read = self.read, self.read + 1
            if index % workers == worker:
                yield index, example

    def state(self) -> Any:
        return copy.deepcopy(self._source.state_dict()) if self._is_stateful else None


def _unshared(data: Any) -> Any:
    """A `datasets.IterableDataset` with a position and an epoch of its own.

    It shares its stages, which hold the position, with any data set that is derived from it. Its
    epoch is in shared memory, where workers would race to add to it. A deep copy would also copy
    the user's functions and tables.
    """
    clone = object.__new__(type(data))
    vars(clone).update(vars(data), _ex_iterable=_copy_stages(data._ex_iterable), _epoch=data.epoch)
    return clone


def _copy_stages(stage: Any) -> Any:
    stage = copy.copy(stage)
    if hasattr(stage, "ex_iterable"):
        stage.ex_iterable = _copy_stages(stage.ex_iterable)
    if hasattr(stage, "ex_iterables"):
        stage.ex_iterables = list(map(_copy_stages, stage.ex_iterables))
    return stage


def _has_shuffle_buffer(stage: Any) -> bool:
    """`datasets` leaves that buffer out of its state, so a resume would skip what was in it."""
    inputs = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return "BufferShuffled" in type(stage).__name__ or any(
        _has_shuffle_buffer(inner) for inner in inputs if inner is not None
    )


def _is_from_datasets(source: Any, name: str) -> bool:
    return isinstance(source, getattr(sys.modules.get("datasets"), name, ()))
