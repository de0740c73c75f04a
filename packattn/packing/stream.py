"""Packing for data that can only be iterated."""

from __future__ import annotations

import dataclasses
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from packattn.packing import slicing
from packattn.packing.balance import match_by_cost
from packattn.packing.examples import as_array
from packattn.packing.packer import Packer
from packattn.packing.pieces import Overlong, check_choice, check_integer, check_limits
from packattn.packing.stream_source import SourceReader

STATE_VERSION = 1
_SAMPLED = 16  # ids of each example, for the checksum
_PATIENCE = 4  # rounds that a document may wait for a fuller pack


class _Piece(NamedTuple):
    example: Any  # as the source gave it, so that a state is as easy to store as the examples are
    place: int  # in the source
    start: int
    length: int
    since: int  # the round in which it entered the buffer


@dataclasses.dataclass
class _Position:
    """Where an epoch stands. Within a round only `taken` changes, so a state is cheap to take."""

    # Lists of `_Piece`s, as plain tuples. These lists are replaced, never changed.
    ready: list[list[Any]] = dataclasses.field(default_factory=list)  # packs, in their order
    held: list[Any] = dataclasses.field(default_factory=list)  # waiting for a fuller pack
    overflow: list[Any] = dataclasses.field(default_factory=list)  # of a split document
    taken: int = 0  # packs of `ready`, by all ranks
    rounds: int = 0
    ended: bool = False  # whether the source has
    read: int = 0  # examples that it has given
    checksum: int = 0  # of those
    first: int | None = None  # the checksum after the first
    source: Any = None  # its own state
    lost_documents: int = 0
    lost_tokens: int = 0

    @property
    def finished(self) -> bool:
        return self.ended and self.taken >= len(self.ready)


class PackedStream(IterableDataset[list[Any]]):
    """Yields packs, as lists of examples, from a buffer of `buffer_size` of them.

    Use it as `DataLoader(stream, batch_size=None, collate_fn=Collator())`. When the buffer is full
    it is packed. The fullest packs are yielded, and the emptiest, up to half of the buffer, wait a
    few rounds for more documents.

    Every rank reads the whole source, forms the same packs, and yields one in `world_size`. So
    ranks take equal numbers of steps without communicating, and one that runs short gets `[]`.
    Give each the same examples in the same order.

    A plain iterable is split round-robin among DataLoader workers. An `IterableDataset` has to
    shard itself among them, as it does without packing.

    Args:
        examples: What `Collator` takes: lists of token ids, or mappings with `input_ids`.
        capacity, max_documents, overlong, seed: As for `pack`.
        algorithm: "lpfhp", which is best fit, or "sequential", which keeps the order.
        rank, world_size: This process's place among those that share the data.

    Attributes:
        lost_documents, lost_tokens: What this epoch has dropped or truncated so far, on all ranks.
            A worker counts in its own copy, so the first loss also gives a warning.
    """

    def __init__(
        self,
        examples: Iterable[Any],
        capacity: int,
        *,
        buffer_size: int = 4096,
        algorithm: Literal["lpfhp", "sequential"] = "lpfhp",
        max_documents: int | None = None,
        overlong: Overlong = "error",
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        check_choice(algorithm, "algorithm", ("lpfhp", "sequential"))
        check_choice(overlong, "overlong", get_args(Overlong))
        self._capacity, self._max_documents = check_limits(capacity, max_documents)
        self._buffer_size = check_integer(buffer_size, "buffer_size")
        self._seed = check_integer(seed, "seed", least=0)
        self._world_size = check_integer(world_size, "world_size")
        self._rank = check_integer(rank, "rank", least=0, most=self._world_size - 1)
        self._examples, self._algorithm, self._overlong = examples, algorithm, overlong
        self.lost_documents = self.lost_tokens = 0
        # Workers have copies of the stream, and share these with the main process.
        self._shared_epoch = torch.tensor(-1, device="cpu").share_memory_()  # -1 until it is set
        self._in_workers = torch.tensor(False, device="cpu").share_memory_()
        # Where this copy stands, in which epoch, and which worker a loaded position belongs to.
        self._position, self._epoch, self._worker = _Position(), -1, _this_worker()
        self._resumes = False  # whether the next iteration starts there
        self._begun: tuple[int, Any] = -1, None  # an unfinished epoch, and its first source state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for shared in (self._shared_epoch, self._in_workers):
            shared.share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Shuffle for this epoch, and pass it to the source if that has `set_epoch` too.

        If it is already the present one, a loaded position is kept.
        """
        epoch = check_integer(epoch, "epoch", least=0)
        if epoch != max(self._epoch, 0):
            self._position, self._resumes = _Position(), False
            self._in_workers.fill_(False)
        self._epoch = epoch
        self._shared_epoch.fill_(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the epoch stands, with the examples in the buffer. It is the same on every rank."""
        if self._in_workers and get_worker_info() is None:
            raise ValueError(
                "this stream runs in a DataLoader's workers, and only they know where it stands. "
                "Use torchdata's StatefulDataLoader and save its state, or set num_workers=0"
            )
        return {
            "version": STATE_VERSION,
            "epoch": self._epoch,
            "worker": list(self._worker if self._resumes else _this_worker()),
            "options": self._options(),
            "position": dict(vars(self._position)),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration continue from `state`, on any number of ranks."""
        if state.get("version") != STATE_VERSION or "position" not in state:
            raise ValueError(
                f"a stream reads a stream's states of version {STATE_VERSION}, got version "
                f"{state.get('version')!r} with {', '.join(state)}"
            )
        for name, value in self._options().items():
            if (saved := state["options"][name]) != value:
                raise ValueError(
                    f"the state holds packs for {name}={saved!r}, and cannot resume with {value!r}"
                )
        position, in_worker = _Position(**state["position"]), get_worker_info() is not None
        if self._shared_epoch > max(state["epoch"], 0) and (position.finished or in_worker):
            return  # torchdata loads late, after the loop has moved on
        self._epoch, self._position, self._resumes = state["epoch"], position, True
        self._worker = state["worker"][0], state["worker"][1]
        if not in_worker:
            self._in_workers.fill_(False)
        if state["epoch"] >= 0:
            self._shared_epoch.fill_(state["epoch"])

    def __iter__(self) -> Iterator[list[Any]]:
        return (self._examples_of(packs[self._rank]) for packs in self._start())

    def _start(self) -> Iterator[list[list[Any]]]:
        """An iterator over the steps, each with a pack for every rank."""
        self._in_workers.fill_(get_worker_info() is not None)
        epoch = int(self._shared_epoch)
        if not self._resumes or max(epoch, 0) != max(self._epoch, 0):
            self._position = _Position()
        elif self._position.rounds and self._worker != _this_worker():
            raise ValueError(
                "the state is that of worker {} of {}, and cannot resume in worker {} of {}. Keep "
                "num_workers, and with workers load the state into torchdata's "
                "StatefulDataLoader".format(*self._worker, *_this_worker())
            )
        self._epoch = epoch
        # Loaders make iterators that they never use, so a position is kept until the first `next`.
        self._resumes &= not self._position.finished
        return self._steps(self._position)

    def _steps(self, position: _Position) -> Iterator[list[list[Any]]]:
        self._resumes, source, width = False, None, self._world_size
        self.lost_documents, self.lost_tokens = position.lost_documents, position.lost_tokens
        while not position.finished:
            packs = position.ready[position.taken : position.taken + width]
            if len(packs) == width or position.ended:
                position.taken += len(packs)
                yield packs + [[]] * (width - len(packs))
            else:
                position.ready, position.taken = packs, 0
                source = source or self._open(position)
                self._position = position = self._next_round(position, source)

    def _open(self, position: _Position) -> SourceReader:
        state = position.source
        if not position.read and self._begun[0] == self._epoch >= 0:
            state = self._begun[1]  # torchdata drops an iterator that has filled its buffer
            if state is None and isinstance(self._examples, Iterator):
                raise ValueError(
                    "this epoch was begun before, and the source is an iterator that cannot start "
                    "again. Give an iterable whose __iter__ does, or one with state_dict"
                )
        source = SourceReader(self._examples, _this_worker(), self._epoch, position.read, state)
        if not position.read:
            self._begun = self._epoch, source.first_state
        elif not self._is_same_data(source, position):
            raise ValueError(
                f"the source's first {position.read:,} examples are not those that the state was "
                "saved after, so resuming would repeat some documents and skip others. Give it "
                "the same data, in the same order"
            )
        return source

    def _is_same_data(self, source: SourceReader, position: _Position) -> bool:
        """Compares all that has to be read again, or else the first example if that can be had."""
        if source.replays:
            checksum = 0
            for index, example in source.examples(until=position.read):
                checksum = self._read(example, index, checksum)[2]
            return (source.read, checksum) == (position.read, position.checksum)
        if not source.restarts or position.first is None:
            return True
        first = source.first_example()
        return first is not None and self._read(first[1], first[0], 0)[2] == position.first

    def _next_round(self, before: _Position, source: SourceReader) -> _Position:
        """Fills the buffer and packs it. An error from the source leaves `before` as it was."""
        now = dataclasses.replace(before, rounds=before.rounds + 1)
        arrivals = [_Piece(*piece) for piece in before.overflow]
        room, examples = max(self._buffer_size - len(before.held), 0), source.examples()
        while len(arrivals) < room and not now.ended:
            if (arrival := next(examples, None)) is None:
                now.ended, self._begun = True, (-1, None)
            else:
                arrivals += self._pieces(*arrival, now)
        if source.read > before.read:  # until it is read, a source may not show a loaded state
            now.read, now.source = source.read, source.state()
        now.overflow = [tuple(piece) for piece in arrivals[room:]]
        buffer = [_Piece(*piece) for piece in before.held]
        buffer += [piece._replace(since=before.rounds) for piece in arrivals[:room]]

        lengths, seed = [x.length for x in buffer], (self._seed, before.rounds, max(self._epoch, 0))
        packer = Packer(lengths, self._capacity, self._algorithm, self._max_documents, "error")
        packs = [[buffer[i] for i in pack] for pack in packer.deal(*seed)]
        held = set() if now.ended else self._hold_back(packs, before.rounds)
        now.held = [tuple(piece) for index in sorted(held) for piece in packs[index]]
        ready = [list(map(tuple, pack)) for index, pack in enumerate(packs) if index not in held]
        now.ready = self._balanced(before.ready + ready, (*seed, 1))
        return now

    def _hold_back(self, packs: list[list[_Piece]], turn: int) -> set[int]:
        if self._algorithm == "sequential":
            return {len(packs) - 1} if len(packs) > 1 else set()
        held, room = set(), self._buffer_size // 2
        tokens = [sum(piece.length for piece in pack) for pack in packs]
        for index in sorted(range(len(packs)), key=tokens.__getitem__):
            patient = all(turn - piece.since < _PATIENCE for piece in packs[index])
            if patient and tokens[index] < self._capacity and len(packs[index]) <= room:
                held.add(index)
                room -= len(packs[index])
        return held

    def _balanced(self, packs: list[list[Any]], seed: tuple[int, ...]) -> list[list[Any]]:
        if self._world_size == 1 or self._algorithm == "sequential":
            return packs
        whole = len(packs) - len(packs) % self._world_size
        costs = np.array([sum(_Piece(*x).length ** 2 for x in pack) for pack in packs[:whole]])
        return [packs[i] for i in match_by_cost(costs, self._world_size, seed).flat] + packs[whole:]

    def _prepare(self, example: Any, index: int) -> Any:
        """What the buffer keeps of an example."""
        return example

    def _read(self, example: Any, index: int, checksum: int) -> tuple[Any, int, int]:
        """That, its length, and the checksum with its length and a sample of its ids."""
        example = self._prepare(example, index)
        ids = slicing.ids_of(slicing.unpadded(example, index))
        sample = as_array(ids[:: len(ids) // _SAMPLED + 1]).tolist()
        return example, len(ids), zlib.crc32(repr((len(ids), sample)).encode(), checksum)

    def _pieces(self, index: int, example: Any, position: _Position) -> list[_Piece]:
        example, length, position.checksum = self._read(example, index, position.checksum)
        position.first = position.checksum if position.first is None else position.first
        capacity = self._capacity
        if length <= capacity:
            return [_Piece(example, index, 0, length, 0)]
        if self._overlong == "error":
            raise ValueError(
                f"example {index} has {length} tokens, over the capacity of {capacity}. Raise "
                "that, or set overlong to 'drop', 'truncate' or 'split'"
            )
        kept = {"drop": 0, "truncate": capacity, "split": length}[self._overlong]
        if kept < length and not position.lost_tokens:
            warnings.warn(
                f"overlong={self._overlong!r} lost {length - kept} tokens of example {index}; "
                "later losses are counted in lost_tokens",
                stacklevel=2,
            )
        self.lost_documents = position.lost_documents = position.lost_documents + (not kept)
        self.lost_tokens = position.lost_tokens = position.lost_tokens + length - kept
        starts = range(0, kept, capacity)
        return [_Piece(example, index, start, min(capacity, kept - start), 0) for start in starts]

    def _examples_of(self, pack: list[Any]) -> list[Any]:
        examples = []
        for example, index, start, length, _ in pack:
            example = slicing.unpadded(example, index)
            is_whole = length == len(slicing.ids_of(example))
            examples.append(
                example if is_whole else slicing.cut(example, start, start + length, index)
            )
        return examples

    def _options(self) -> dict[str, Any]:
        """Those that the packs in a state depend on."""
        names = ("capacity", "max_documents", "overlong")
        return {name: getattr(self, f"_{name}") for name in names}


def _this_worker() -> tuple[int, int]:
    worker = get_worker_info()
    return (0, 1) if worker is None else (worker.id, worker.num_workers)
