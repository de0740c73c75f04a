"""Packing for data that can only be iterated."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, get_args

from torch.utils.data import IterableDataset, get_worker_info

from packattn.packing import columns
from packattn.packing.examples import TOKEN_COLUMNS, as_array, unbatched
from packattn.packing.images import IMAGE_COLUMNS
from packattn.packing.packer import Packer
from packattn.packing.pieces import Overlong, check_choice, check_integer, check_limits

_PATIENCE = 4  # rounds that a document may wait for a fuller pack


class _Waiting(NamedTuple):
    example: Any
    length: int
    since: int


class PackedStream(IterableDataset[list[Any]]):
    """Yields packs, as lists of examples, while holding at most `buffer_size` of them.

    Use it as `DataLoader(stream, batch_size=None, collate_fn=Collator())`. When the buffer is full
    it is packed. The fullest packs are yielded, and the emptiest, up to half of the buffer, wait a
    few rounds for more documents.

    A plain iterable is split round-robin among DataLoader workers. An `IterableDataset` has to
    shard itself among them, as it does without packing. Sharding by rank is the source's job too.

    Args:
        examples: What `Collator` takes: lists of token ids, or mappings with `input_ids`.
        capacity, max_documents, overlong, seed: As for `pack`.
        algorithm: "lpfhp", which is best fit, or "sequential", which keeps the order.

    Attributes:
        lost_documents, lost_tokens: What this iteration has dropped or truncated so far. A worker
            counts in its own copy, so the first loss also gives a warning.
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
    ) -> None:
        check_choice(algorithm, "algorithm", ("lpfhp", "sequential"))
        check_choice(overlong, "overlong", get_args(Overlong))
        self._capacity, self._max_documents = check_limits(capacity, max_documents)
        self._buffer_size = check_integer(buffer_size, "buffer_size")
        self._seed = check_integer(seed, "seed", least=0)
        self._examples, self._algorithm, self._overlong = examples, algorithm, overlong
        self.lost_documents = self.lost_tokens = 0

    def __iter__(self) -> Iterator[list[Any]]:
        self.lost_documents = self.lost_tokens = 0
        pieces = self._pieces()
        buffer: list[_Waiting] = []
        for turn in itertools.count():
            arrivals = itertools.islice(pieces, self._buffer_size - len(buffer))
            buffer += [_Waiting(example, length, turn) for example, length in arrivals]
            ended = len(buffer) < self._buffer_size
            lengths = [waiting.length for waiting in buffer]
            packer = Packer(lengths, self._capacity, self._algorithm, self._max_documents, "error")
            packs = [[buffer[i] for i in pack] for pack in packer.deal(self._seed, turn)]
            held = set() if ended else self._hold_back(packs, turn)
            buffer = [waiting for index in sorted(held) for waiting in packs[index]]
            for index in range(len(packs)):
                if index not in held:
                    yield [waiting.example for waiting in packs[index]]
            del packs
            if ended:
                return

    def _hold_back(self, packs: list[list[_Waiting]], turn: int) -> set[int]:
        if self._algorithm == "sequential":
            return {len(packs) - 1} if len(packs) > 1 else set()
        held, room = set(), self._buffer_size // 2
        tokens = [sum(waiting.length for waiting in pack) for pack in packs]
        for index in sorted(range(len(packs)), key=tokens.__getitem__):
            patient = all(turn - waiting.since < _PATIENCE for waiting in packs[index])
            if patient and tokens[index] < self._capacity and len(packs[index]) <= room:
                held.add(index)
                room -= len(packs[index])
        return held

    def _pieces(self) -> Iterator[tuple[Any, int]]:
        numbered: Iterable[tuple[int, Any]] = enumerate(self._examples)
        worker = get_worker_info()
        if worker is not None and not isinstance(self._examples, IterableDataset):
            numbered = itertools.islice(numbered, worker.id, None, worker.num_workers)
        capacity = self._capacity
        for index, example in numbered:
            example = _unpadded(example, index)
            length = len(example["input_ids"] if isinstance(example, Mapping) else example)
            if length <= capacity:
                yield example, length
            elif self._overlong == "error":
                raise ValueError(
                    f"example {index} has {length} tokens, over the capacity of {capacity}. Raise "
                    "that, or set overlong to 'drop', 'truncate' or 'split'"
                )
            else:
                kept = {"drop": 0, "truncate": capacity, "split": length}[self._overlong]
                self._count_loss(index, length, kept)
                for start in range(0, kept, capacity):
                    stop = min(start + capacity, length)
                    yield _cut(example, start, stop, index), stop - start

    def _count_loss(self, index: int, length: int, kept: int) -> None:
        if kept < length and not self.lost_tokens:
            warnings.warn(
                f"overlong={self._overlong!r} lost {length - kept} tokens of example {index}; "
                "later losses are counted in lost_tokens",
                stacklevel=2,
            )
        self.lost_documents += not kept
        self.lost_tokens += length - kept


def _unpadded(example: Any, index: int) -> Any:
    example = unbatched(example) if isinstance(example, Mapping) else example
    ids = example.get("input_ids") if isinstance(example, Mapping) else example
    if isinstance(ids, str) or not hasattr(ids, "__len__"):
        raise ValueError(f"example {index} must be token ids or have input_ids; tokenise it first")
    if not isinstance(example, Mapping) or example.get("attention_mask") is None:
        return example
    real = as_array(example["attention_mask"]) != 0
    return example if real.all() else _select(example, real, index)


def _cut(example: Any, start: int, stop: int, index: int) -> Any:
    if not isinstance(example, Mapping):
        return example[start:stop]
    if example.get("seq_lengths") is not None:
        raise ValueError("an example with seq_lengths is already packed, and cannot be cut")
    if inputs := columns.model_inputs(example):
        raise ValueError(
            f"example {index} is over the capacity, and cutting it would not cut its "
            f"{', '.join(sorted(inputs))} to match. Raise the capacity, or set overlong to 'drop'"
        )
    part = _select(example, slice(start, stop), index)
    if part.get("position_ids") is not None:
        part["position_ids"] = as_array(part["position_ids"]) - start
    return part


def _select(example: Mapping[str, Any], tokens: Any, index: int) -> dict[str, Any]:
    """These tokens, in every column that has a number for each token."""
    part, length = dict(example), len(example["input_ids"])
    for key, value in example.items():
        known = key in TOKEN_COLUMNS and as_array(value).ndim > 0
        is_whole = key in ("label", "seq_lengths") or key in IMAGE_COLUMNS
        if is_whole or not (known or columns.is_numeric_array(value)):
            continue
        if len(value) == length:
            part[key] = as_array(value)[tokens]
        elif known:
            raise ValueError(f"example {index} has {length} input_ids, but {len(value)} {key}")
    return part
