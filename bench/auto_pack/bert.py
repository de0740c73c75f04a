"""BERT's two tasks in Krell et al. 2021 (arXiv 2107.02027), as padded batches of a text's words.

The lengths follow the paper's histograms. `PackedBatchSampler` chooses each batch's examples, so
that every batch has about as many real tokens.
"""

from __future__ import annotations

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from examples import text
from packattn.bench.workloads import draw_one
from packattn.packing import PackedBatchSampler

PAD, CLS, SEP, MASK, UNKNOWN, FIRST_WORD = range(6)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_EXAMPLES, _MASKED_SHARE, _QUESTION = 20_000, 0.15, 12

Example = dict[str, Tensor]


class Task(NamedTuple):
    head: str
    workload: str
    length: int  # to which every example is padded
    make: Callable[[Tensor, int, random.Random], Example]


def words_of_docstrings(vocabulary: int) -> Tensor:
    words = re.findall(rb"\w+|\S", b" ".join(text.python_docstrings()).lower())
    commonest = Counter(words).most_common(vocabulary - FIRST_WORD)
    ids = {word: number for number, (word, _) in enumerate(commonest, FIRST_WORD)}
    return torch.tensor([ids.get(word, UNKNOWN) for word in words])


def _pair(first: Tensor, second: Tensor) -> Example:
    ids = torch.cat([F.pad(first, (1, 0), value=CLS), F.pad(second, (1, 1), value=SEP)])
    types = (torch.arange(len(ids)) > len(first) + 1).long()
    return {"input_ids": ids, "token_type_ids": types, "attention_mask": torch.ones_like(ids)}


def _passage(words: Tensor, length: int, chance: random.Random) -> Tensor:
    return words[(start := chance.randrange(len(words) - length)) : start + length].clone()


def _masked_pair(words: Tensor, length: int, chance: random.Random) -> Example:
    """Half the time, the second half comes from elsewhere in the text."""
    first, second = _passage(words, length - 3, chance).tensor_split(2)
    if is_random := chance.random() < 0.5:
        second = _passage(words, len(second), chance)
    example = _pair(first, second)
    ids = example["input_ids"]
    masked = torch.tensor([chance.random() < _MASKED_SHARE for _ in ids]) & (ids >= UNKNOWN)
    example |= {"input_ids": ids.masked_fill(masked, MASK), "labels": ids.where(masked, -100)}
    return example | {"next_sentence_label": torch.tensor(int(is_random))}


def _span(words: Tensor, length: int, chance: random.Random) -> Example:
    """The answer is a span of random words in a passage. The question says nothing of it."""
    passage, size = _passage(words, length - 3 - _QUESTION, chance), chance.randint(2, 6)
    start, last_word = chance.randrange(len(passage) - size), int(words.max())
    noise = [chance.randint(FIRST_WORD, last_word) for _ in range(size)]
    passage[start : start + size] = torch.tensor(noise)
    first = torch.tensor(start + _QUESTION + 2)
    example = _pair(_passage(words, _QUESTION, chance), passage)
    return example | {"start_positions": first, "end_positions": first + size - 1}


PRETRAINING = Task("BertForPreTraining", "wikipedia", 512, _masked_pair)
SPANS = Task("BertForQuestionAnswering", "squad", 384, _span)


def batches(task: Task, words: Tensor, packs: int) -> Iterator[Example]:
    """Each has the examples that fill `packs` rows, with a row for each example."""
    chance = random.Random(0)
    lengths = [draw_one(task.workload, chance) for _ in range(_EXAMPLES)]
    for indices in PackedBatchSampler(lengths, task.length, rows=packs):
        examples = [task.make(words, lengths[index], chance) for index in indices]
        yield {
            key: torch.stack([_padded(key, x[key], task) for x in examples]) for key in examples[0]
        }


def _padded(key: str, x: Tensor, task: Task) -> Tensor:
    fill = -100 if key == "labels" else PAD
    return F.pad(x, (0, task.length - len(x)), value=fill) if x.ndim else x
