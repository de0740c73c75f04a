"""Trees give what each root-to-leaf path gives alone, and keep the promises."""

import random
from functools import partial

import pytest
import torch

from packattn import api
from packattn.backend_checks import accuracy, counting, isolation
from packattn.backend_checks.config import Inputs
from tests.contract.helpers import VARIANTS, check_dropout, cut
from tests.trees import Tree, attend_by_paths, group, random_tree

pytestmark = pytest.mark.targets(without=["cuda"])

SHAPES = {
    "nothing but empty segments": Tree([0, 0, 0], [-1, 0, 0]),
    "empty between": Tree([0, 5, 0, 0, 3, 0, 70, 0, 2], [-1, 0, 1, 2, 3, 1, 5, 0, 7]),
    "a chain 200 deep": Tree([1, 2, 0, 1] * 50, [*range(-1, 199)], [False, True] * 100),
    # Each link has a leaf before the next link, so no path is contiguous.
    "a comb 45 deep": Tree([1] * 90, [-1, *(i - i % 2 for i in range(89))]),
    "1,000 children": group(70, [1, 2, 0, 7] * 250),
    "text, image, text": Tree([30, 130, 40], [-1, 0, 1], [False, True, False]),
}


def matches_paths(config, tree, inputs=None, **options):
    inputs = inputs or config.inputs(tree.tokens + 3)
    results = config.run(inputs, tree.layout(), **options)
    accuracy.compare_with(partial(attend_by_paths, tree, inputs, **options), results, inputs)


def random_window(seed):
    draw = random.Random(seed)
    return draw.choice([0, 1, 5, 40, 64, 90]), draw.choice([-1, -1, 0, 3, 40])


def seeds(target, most):
    return range({"cpu": 5 * most, "interpreted": 1}.get(target.level, most))


@pytest.mark.targets(slow=["interpreted"])
def test_random_trees(target, config):
    for seed in seeds(target, 8):
        matches_paths(config, random_tree(seed))
        matches_paths(config, random_tree(-1 - seed), window=random_window(seed))


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("window", [(-1, -1), (40, -1)], ids=str)
@pytest.mark.parametrize("shape", SHAPES)
def test_extreme_shapes(config, shape, window):
    matches_paths(config, SHAPES[shape], window=window)


@pytest.mark.targets(slow=["interpreted", "emulated"])
@pytest.mark.parametrize(
    "variant",
    [*VARIANTS.values(), {"heads": 14, "kv_heads": 2}, {"dtype": torch.float32}, {"head_dim": 256}],
    ids=str,
)
def test_other_heads_and_dtypes(target, variant):
    config = target.config(**variant)
    for seed, window in enumerate([(-1, -1), (40, 3), (5, -1)]):
        matches_paths(config, random_tree(seed + 1), window=window)
    matches_paths(config, group(130, [30] * 70))


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("window", [(-1, -1), (50, -1), (200, 9)], ids=str)
def test_a_subtree_whose_key_tiles_are_split(config, window):
    """Its splits are cut across runs, and with a window some of them see nothing."""
    wide = group(90, [0, 700, *[33] * 50, 1, 800])
    tree = group(5, [3]) + Tree([3, *wide.lengths], [-1, *(p + 1 for p in wide.parents)])
    matches_paths(config, tree._replace(bidirectional=[i == 3 for i in range(58)]), window=window)


@pytest.mark.targets(slow=["triton-sm_80", "interpreted"])
def test_every_option_at_once(target):
    config = target.config(heads=3, head_dim_v=32)
    for seed in seeds(target, 6):
        tree = random_tree(seed) if seed else group(70, [40] * 60) + random_tree(0)
        torch.manual_seed(seed)
        inputs = config.inputs(tree.tokens + 2, seed=seed)
        inputs = inputs._replace(d_lse=torch.randn(3, len(inputs.q)).to(config.device))
        options = {
            "window": random_window(seed) if seed % 2 else (-1, -1),
            "softcap": (0.5, 30.0)[seed // 2 % 2],
            "alibi_slopes": torch.rand(tree.parents.count(-1), 3).to(config.device) / 4,
            "sinks": torch.randn(3).to(config.device),
        }
        matches_paths(config, tree, inputs, **options)


@pytest.mark.targets(slow=["triton-sm_80", "interpreted"], without=["cpu"])
def test_dropout_draws_the_mask_of_the_torch_backend(config):
    for seed, window in enumerate([None, (40, 3), (5, -1)]):
        tree = random_tree(seed + 1)
        options = {"dropout_p": 0.3, "window": window}
        check_dropout(config, config.inputs(tree.tokens), tree.layout(), seed, options)


@pytest.mark.targets(only=["cpu"])
def test_dropout_has_the_right_gradients_and_a_draw_for_each_pair(target):
    config, tree = target.config(torch.float64, head_dim=3), Tree([2, 1, 2, 2], [-1, 0, 1, 0])

    def attend(q, k, v, sinks, layout=tree.layout()):  # noqa: B008
        torch.manual_seed(0)
        return api.run(q, k, v, layout, dropout_p=0.5, sinks=sinks)

    leaves = [x.requires_grad_() for x in (*config.inputs(7)[:3], torch.ones(2).double())]
    assert torch.autograd.gradcheck(attend, leaves)

    q = torch.zeros(96, 1, 8)
    is_kept = attend(q, q, torch.eye(96)[:, None], None, Tree([32] * 3, [-1, 0, 1]).layout())[0] > 0
    for same in is_kept[64:, 0, :32] == is_kept[64:, 0, 32:64], is_kept[64:, 0, :64]:
        assert 0.4 < same.float().mean() < 0.6


@pytest.mark.targets(only=["cpu"])
def test_the_reference_and_float64_are_exact(target):
    for backend in "reference", "torch":
        config = target.config(torch.float64, head_dim=8)._replace(backend=backend)
        for seed in range(20):
            options = {"window": random_window(seed), "alibi_slopes": torch.tensor([0.5, 0.1])}
            matches_paths(config, random_tree(seed), **options if seed % 2 else {})


@pytest.mark.parametrize(
    ("window", "mask"),
    [
        (None, "x....... xxx..... xxx..... xxxx.... xxx.x... xxx.xx.. x.....xx x.....xx"),
        ((1, -1), "x....... xxx..... .xx..... ..xx.... ..x.x... ....xx.. x.....xx ......xx"),
        ((2, 0), "x....... xxx..... xxx..... .xxx.... .xx.x... ..x.xx.. x.....xx x.....xx"),
    ],
    ids=str,
)
def test_the_keys_that_each_query_sees(config, window, mask):
    tree = Tree([1, 2, 1, 2, 2], [-1, 0, 1, 1, 0], [False, True, False, False, True])
    q, k, v, d_out = map(torch.zeros_like, config.inputs(8)[:4])
    v[:, :, :8] = d_out[:, :, :8] = torch.eye(8)[:, None]
    results = config.run(Inputs(q, k, v, d_out), tree.layout(), window=window)
    for p in results["out"][:, 0, :8], results["dv"][:, 0, :8].T:
        assert ["".join("x" if seen else "." for seen in row) for row in p] == mask.split()


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("window", [None, (0, -1), (63, -1), (70, 20)], ids=str)
def test_no_pair_is_lost_or_counted_twice(config, window):
    tree = Tree(
        [65, 63, 0, 1, 64, 129, 17, 16, 70, 3],
        [-1, 0, 1, 2, 2, 0, 5, 5, -1, 8],
        [i in (1, 5, 9) for i in range(10)],
    )
    counting.check(config, tree.layout(), tree.tokens + 2, window=window)


@pytest.mark.targets(without=["torch-gpu"], slow=["interpreted"])
@pytest.mark.parametrize("window", [None, (40, -1)], ids=str)
def test_a_tree_gets_the_same_bits_anywhere_in_a_pack(config, window):
    before, after = random_tree(1), group(3, [1] * 40)
    for tree in random_tree(2, roots=False), group(70, [50] * 45):
        pack, own = before + tree + after, slice(before.tokens, before.tokens + tree.tokens)
        inputs = config.inputs(pack.tokens + 5)
        alone = config.run(cut(inputs, own.start, own.stop), tree.layout(), window=window)
        for x in inputs[:4]:
            x[: own.start], x[own.stop :] = torch.nan, torch.inf
        packed = config.run(inputs, pack.layout(), window=window)
        isolation.require_same_bits(isolation.rows(packed, own), alone, "in a pack")
        assert not any(packed[name][pack.tokens :].any() for name in ("out", "dq", "dk", "dv"))


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize("window", [None, (40, -1)], ids=str)
def test_nan_in_a_branch_reaches_only_the_key_gradients_of_its_ancestors(config, window):
    tree = Tree([70, 5, 9, 66, 1, 30, 3], [-1, 0, 1, 1, 0, 0, 5], [i == 1 for i in range(7)])
    inputs, layout = config.inputs(tree.tokens), tree.layout()
    clean = config.run(inputs, layout, window=window)
    for branch in range(1, 7):
        below = [i for i in range(7) if branch in tree.path_to(i)]
        poison = partial(torch.index_fill, dim=0, index=tree.tokens_of(below).to(config.device))
        found = config.run(inputs.map(partial(poison, value=torch.nan)), layout, window=window)
        for segment in set(range(7)) - set(below):
            ours, expected = (isolation.rows(x, tree.tokens_of([segment])) for x in (found, clean))
            if segment in tree.path_to(branch):
                del ours["dk"], ours["dv"]
            isolation.require_same_bits(ours, expected, f"with NaN in segment {branch}")


@pytest.mark.targets(slow=["interpreted"])
@pytest.mark.parametrize(("length", "is_heads_first"), [(3, False), (3, True), (1, False)])
def test_a_tree_may_span_the_rows_of_a_batch(config, length, is_heads_first):
    layout, inputs = Tree([1] * 6, [-1, 0, 1, 2, 1, 4]).layout(), config.inputs(6)
    rows = inputs.map(lambda x: x.unflatten(0, (-1, length)))
    if is_heads_first:
        rows = rows.map(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2))
    found = {n: x if n == "lse" else x.flatten(0, 1) for n, x in config.run(rows, layout).items()}
    isolation.require_same_bits(found, config.run(inputs, layout), "in rows")
