"""`PackedTrainer`'s loader for an iterable data set, which knows how far the training loop is."""

from __future__ import annotations

import io
import itertools
import pickle
import warnings
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from packattn.hf.trainer_data import ExampleReader
from packattn.packing import PackedStream
from packattn.packing.images import has_images

STATE_FILE, STATE_VERSION = "packed_stream.pt", 1

# What `torch.load` must trust to read NumPy's arrays and numbers.
_NUMPY: list[Any] = [np.ndarray, np.dtype, np.empty(0).__reduce__()[0], np.int8().__reduce__()[0]]
_NUMPY += {type(np.dtype(code)) for code in np.typecodes["All"]}


class _Delivery(NamedTuple):
    """A batch, and where the worker that made it then stood."""

    batch: dict[str, Any]
    worker: int
    state: bytes | None  # its stream's, if the buffer has changed since the last
    taken: int  # all of that state that changes in between
    checksum: int


class _ReadingStream(PackedStream):
    """Buffers each example as the model needs it, so text is tokenised once."""

    reader: ExampleReader

    def _prepare(self, example: Any, index: int) -> Any:
        row = self.reader.select(example, f"example {index}")
        return {key: _owned(x) for key, x in row.items()} if isinstance(row, dict) else _owned(row)


def _owned(value: Any) -> Any:
    """A slice would be saved with its whole storage, and a `np.memmap` could not be loaded."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return np.array(value) if isinstance(value, np.ndarray) else value


class _Batches(IterableDataset[_Delivery | None]):
    """Runs in each worker.

    Attributes:
        states: Where each worker is to start, in the next iteration only.
        next_worker: Whose turn it then is. A `DataLoader` always starts with worker 0.
    """

    def __init__(self, stream: PackedStream, rows: int, collate: Callable[..., Any]) -> None:
        self.stream, self._rows, self._collate = stream, rows, collate
        self.states: dict[int, Any] = {}
        self.next_worker = 0

    def __iter__(self) -> Iterator[_Delivery | None]:
        stream, worker = self.stream, info.id if (info := get_worker_info()) else 0
        state, waits = self.states.get(worker), worker < self.next_worker
        self.states, self.next_worker = {}, 0
        if state is not None:
            stream.load_state_dict(state)
        if waits:
            yield None
        steps, sent = stream._start(), None
        while group := list(itertools.islice(steps, self._rows)):
            position, file = stream._position, None
            if position is not sent:
                torch.save(stream.state_dict(), file := io.BytesIO())
            sent, state = position, None if file is None else file.getvalue()
            yield _Delivery(self._batch(group), worker, state, position.taken, position.checksum)

    def _batch(self, group: list[list[list[Any]]]) -> Any:
        """The examples go whole: the collator removes their padding, and truncates them."""
        examples = [piece[0] for packs in group for piece in packs[self.stream._rank]]
        everyones = (piece[0] for packs in group for pack in packs for piece in pack)
        with_images = filter(has_images, everyones)
        stand_in = min(with_images, key=lambda row: len(row["input_ids"]), default=None)
        return self._collate(examples, stand_in=stand_in)


class StreamLoader(DataLoader[Any]):
    """Workers run ahead of the loop, so each batch comes with its worker's state.

    Attributes:
        checksum: Of the source, up to the last batch. It must be the same on every rank.
        filler: Makes a batch of zero weight.
    """

    dataset: _Batches
    start: Any = None  # these two as in `PackedLoader`
    began: datetime

    def __init__(
        self,
        dataset: Any,
        reader: ExampleReader,
        rows: int,
        collate: Callable[..., Any],
        options: dict[str, Any],
        **loading: Any,
    ) -> None:
        if isinstance(dataset, PackedStream):
            raise ValueError("PackedTrainer packs a stream itself, so give it the stream's source")
        stream = _ReadingStream(dataset, **options)
        stream.reader = reader
        # Its own generator gives the workers of every rank the same seeds.
        batches, generator = _Batches(stream, rows, collate), torch.Generator()
        super().__init__(batches, None, collate_fn=_same, generator=generator, **loading)
        self.filler, self.checksum = partial(collate, []), 0
        self._seed, self._epoch = options["seed"], -1
        self._started: Iterator[_Delivery] | None = None
        self._marked: tuple[int, dict[str, Any]] = -1, {}
        self._has_saved = False
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self._epoch:
            self._epoch, self._started, self._next_worker = epoch, None, 0
            self._states: dict[int, tuple[bytes, int]] = {}
            self.dataset.stream.set_epoch(epoch)
            assert self.generator is not None
            self.generator.manual_seed(self._seed + epoch)

    def __iter__(self) -> Iterator[dict[str, Any]]:  # type: ignore[override]
        deliveries, self._started = self._started or self._deliveries(), None
        for batch, worker, state, taken, self.checksum in deliveries:
            self._states[worker] = state or self._states[worker][0], taken
            self._next_worker = (worker + 1) % max(self.num_workers, 1)
            yield batch

    def mark(self, step: int) -> None:
        """Before a step draws its batches. A checkpoint may be saved before they are learnt."""
        self._marked = step, self._place()

    def save(self, folder: Path, step: int) -> None:
        place = self._marked[1] if self._marked[0] == step else self._place()
        if not self._has_saved and place["states"]:
            self._has_saved = True
            try:
                _load(next(iter(place["states"].values()))[0])
            except pickle.UnpicklingError as error:
                warnings.warn(f"resuming from {folder} will fail: {error}", stacklevel=2)
        states = {
            worker: (torch.frombuffer(bytearray(state), dtype=torch.uint8), taken)
            for worker, (state, taken) in place["states"].items()
        }
        about = {"version": STATE_VERSION, "workers": self.num_workers}
        torch.save(about | place | {"states": states}, folder / STATE_FILE)

    def _place(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "next_worker": self._next_worker, "states": {**self._states}}

    def resume(self, folder: Path) -> int:
        """Goes to where `save` was called. Returns the epoch that the next batch is in."""
        saved = torch.load(folder / STATE_FILE, weights_only=True)
        if saved.get("version") != STATE_VERSION:
            raise ValueError(f"its state is of version {saved.get('version')!r}; upgrade packattn")
        if max(saved["workers"], 1) != max(self.num_workers, 1):
            raise ValueError(
                f"dataloader_num_workers was {saved['workers']} and is {self.num_workers}"
            )
        self.set_epoch(saved["epoch"])
        self._next_worker = self.dataset.next_worker = saved["next_worker"]
        for worker, (tensor, taken) in saved["states"].items():
            self._states[worker] = (data := tensor.numpy().tobytes()), taken
            state = _load(data)
            state["position"]["taken"] = taken
            self.dataset.states[worker] = state
        deliveries = self._deliveries()
        first = list(itertools.islice(deliveries, 1))
        self.dataset.states, self.dataset.next_worker = {}, 0
        self._started = itertools.chain(first, deliveries)
        if not first:  # `Trainer` would take an empty epoch for the end of the data
            self.set_epoch(self._epoch + 1)
        return self._epoch

    def _deliveries(self) -> Iterator[_Delivery]:
        return filter(None, super().__iter__())


def _load(state: bytes) -> Any:
    with torch.serialization.safe_globals(_NUMPY):
        return torch.load(io.BytesIO(state), weights_only=True)


def _same(delivery: Any) -> Any:
    return delivery
