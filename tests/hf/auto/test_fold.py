"""From rows to a tree, against the definition: a token is a distinct prefix."""

import numpy as np
import pytest

from packattn.hf.auto import fold
from packattn.layout import segments_of
from tests.hf.auto.batches import unique_tokens


def paths(folded, ids):
    """For each packed token, the ids that it sees, itself included."""
    before = dict(zip(*(x.tolist() for x in reversed(folded.layout.target_indices())), strict=True))
    found = []
    for token, own in enumerate(ids.reshape(-1)[folded.sources].tolist()):
        found.append((*found[before[token]], own) if token in before else (own,))
    return found


@pytest.mark.parametrize("seed", range(4))
def test_each_place_gets_the_one_token_of_its_prefix(seed):
    random = np.random.default_rng(seed)
    for _ in range(100):
        shape = random.integers(1, 9, 2)
        ids = random.choice([1, 256, 2**33], shape)  # whose bytes sort in another order
        real = random.random(shape) < random.choice([0.3, 0.8, 1.0])
        real.flat[random.integers(real.size)] = True
        folded = fold.shared(real, [ids])
        rows = [row[mask].tolist() for row, mask in zip(ids, real, strict=True)]
        assert folded.tokens == unique_tokens(rows)
        assert (folded.spread[~real] == folded.tokens).all()
        seen = paths(folded, ids)
        for row, tokens, mask in zip(rows, folded.spread, real, strict=True):
            expected = [tuple(row[: end + 1]) for end in range(len(row))]
            assert [seen[token] for token in tokens[mask]] == expected


def test_rows_share_only_while_every_input_agrees():
    ids, types = np.ones((2, 5), int), np.array([[0, 0, 0, 1, 1], [0, 0, 1, 1, 1]])
    assert fold.shared(ids == 1, [ids, types]).tokens == 2 + 3 + 3


@pytest.mark.parametrize(
    ("rows", "lengths"),
    [([[1, 2, 3], [2, 2, 0]], [3, 2]), ([[1, 2, 3], [1, 2, 0], [1, 2, 3], [4, 0, 0]], [3, 1])],
    ids=["nothing shared", "prefixes and copies"],
)
def test_rows_that_never_fork_need_no_tree(rows, lengths):
    ids = np.array(rows)
    layout = fold.shared(ids != 0, [ids]).layout
    assert segments_of(layout).tree is None
    assert layout.lengths.tolist() == lengths
