import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import packattn
from packattn.packing import Collator, PackedBatchSampler, StepLoss, pool, token_losses
from tests.ranks import run_on_ranks
from tests.trees import random_tree

AVERAGES = ["token", "document"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tokens, self.positions = nn.Embedding(11, 8), nn.Embedding(16, 8)
        self.head = nn.Linear(8, 11)
        self.double()

    def forward(self, input_ids, position_ids, cu_seq_lens_q, **_):
        x = (self.tokens(input_ids) + self.positions(position_ids)).view(-1, 2, 4)
        return self.head(packattn.attention(x, x, x, cu_seq_lens_q).view(*input_ids.shape, 8))


def documents(lengths=(7, 3, 1, 12, 5, 2, 9, 16, 4, 6, 8)):
    generator = torch.Generator().manual_seed(0)
    return [
        {
            "input_ids": torch.randint(11, (length,), generator=generator),
            "loss_mask": torch.rand(length, generator=generator) < 0.7,
        }
        for length in lengths
    ]


def unpacked(examples, average):
    """The loss and gradients, with each document run alone."""
    model, losses = Model(), []
    for example in examples:
        ids, mask = example["input_ids"], example["loss_mask"]
        logits = model(ids, torch.arange(len(ids)), [0, len(ids)])
        losses.append(F.cross_entropy(logits[:-1], ids[1:], reduction="none")[mask[1:]])
    means = [each.mean() for each in losses if len(each)]
    loss = torch.cat(losses).mean() if average == "token" else torch.stack(means).mean()
    loss.backward()
    return loss.detach(), [parameter.grad for parameter in model.parameters()]


def packed(model, examples, average, collate, **options):
    sampler = PackedBatchSampler([len(e["input_ids"]) for e in examples], 16, **options)
    batches = [collate([examples[index] for index in indices]) for indices in sampler]
    step_loss, total = StepLoss(batches, average=average), 0
    for batch in batches:
        loss = step_loss(model(**batch), batch)
        loss.backward()
        total += loss.detach()
    return total, [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("rows", [None, 2])
def test_accumulation_gives_the_unpacked_loss(average, rows):
    result = packed(Model(), documents(), average, Collator(16, rows=rows), rows=rows or 1)
    torch.testing.assert_close(result, unpacked(documents(), average))


def with_losses(*losses):
    """A batch of one document, and logits that give its targets these losses."""
    batch = Collator()([[0] * (len(losses) + 1)])
    logits = [[0, math.log(math.expm1(loss))] for loss in (*losses, 1)]
    return torch.tensor([logits]), batch


def test_the_mean_is_not_a_mean_of_means():
    pairs = [with_losses(4), with_losses(2, 2, 2)]
    for average, expected in [("token", 2.5), ("document", 3)]:
        step_loss = StepLoss([batch for _, batch in pairs], average=average)
        assert sum(step_loss(*pair) for pair in pairs).item() == pytest.approx(expected)


CASES = [(average, lengths) for average in AVERAGES for lengths in [(16,) * 3, (9,), range(1, 14)]]


def on_a_rank(rank):
    logits, batch = with_losses(2, 2, 2) if rank else with_losses(4)
    results = [StepLoss([batch])(logits, batch)]
    for average, lengths in CASES:
        model = DistributedDataParallel(Model())
        results += [packed(model, documents(lengths), average, Collator(), rank=rank, world_size=2)]
    return results


def test_two_ranks_give_the_unpacked_loss_even_when_one_runs_short():
    first, second = run_on_ranks(on_a_rank)
    assert ((first[0] + second[0]) / 2).item() == pytest.approx(2.5)
    for (average, lengths), a, b in zip(CASES, first[1:], second[1:], strict=True):
        loss, gradients = unpacked(documents(lengths), average)
        torch.testing.assert_close(((a[0] + b[0]) / 2, a[1], b[1]), (loss, gradients, gradients))


def test_labels_of_documents():
    examples = [{"input_ids": [1] * n, "label": n % 3} for n in (2, 4, 3)]
    collate = Collator(8, rows=1, max_documents=3, targets="document")
    batches = [collate(examples[:2]), collate(examples[2:]), collate([])]
    step_loss, logits = StepLoss(batches), torch.randn(3, 3, 3)
    total = sum(step_loss(each, batch) for each, batch in zip(logits, batches, strict=True))
    expected = F.cross_entropy(logits.flatten(0, 1)[[0, 1, 3]], torch.tensor([2, 1, 0]))
    torch.testing.assert_close(total, expected)


def test_unshifted_labels_keep_the_first_token():
    batch = Collator(targets="token")([[1, 2], [0]])
    logits = torch.randn(1, 3, 3)
    expected = F.cross_entropy(logits[0], torch.tensor([1, 2, 0]))
    torch.testing.assert_close(StepLoss([batch], shift=False)(logits, batch), expected)


def test_sums_of_log_probabilities_are_those_of_each_document():
    examples, model = documents(), Model()
    batch = Collator(16, rows=8)(examples)
    sums = pool(token_losses(model(**batch), batch["labels"]), batch["seq_idx"], "sum")
    for example, total in zip(examples, sums, strict=True):
        alone = Collator()([example])
        logits, labels = model(**alone)[0, :-1], alone["labels"][0, 1:]
        torch.testing.assert_close(total, F.cross_entropy(logits, labels, reduction="sum"))


@pytest.mark.parametrize(
    ("how", "expected", "gradient"),
    [
        ("sum", [3, 0, 12], [1, 1, 0, 1, 1, 1]),
        ("mean", [1.5, 0, 4], [1 / 2, 1 / 2, 0, 1 / 3, 1 / 3, 1 / 3]),
        ("first", [1, 0, 3], [1, 0, 0, 1, 0, 0]),
        ("last", [2, 0, 5], [0, 1, 0, 0, 0, 1]),
    ],
)
def test_pooling_skips_padding_and_empty_documents(how, expected, gradient):
    values = torch.tensor([1, 2, math.nan, 3, 4, 5], requires_grad=True)
    seq_idx = torch.tensor([[0, 0, -1], [2, 2, 2]])
    pooled = pool(values.view(2, 3, 1), seq_idx, how)
    pooled.sum().backward()
    assert pooled[:, 0].tolist() == expected
    assert values.grad.tolist() == pytest.approx(gradient)
    layout = packattn.Layout.from_segment_ids([1, 1, 0, 2, 2, 2])
    assert pool(values, layout, how).tolist() == expected
    compiled = torch.compile(pool, fullgraph=True, backend="eager")
    assert compiled(values.view(2, 3), seq_idx, how, documents=4).tolist() == [*expected, 0]


def test_pooling_adds_in_float32():
    ones = torch.ones(1024, dtype=torch.bfloat16)
    assert pool(ones, torch.zeros(1024, dtype=torch.int32), "sum").tolist() == [1024]


def test_bad_input_is_named():
    batch = Collator()([[1, 2]])
    with pytest.raises(TypeError, match="list of the step's batches"):
        StepLoss(batch)
    with pytest.raises(ValueError, match="average must be one of"):
        StepLoss([batch], average="mean")
    with pytest.raises(ValueError, match="to match the labels"):
        StepLoss([batch])(torch.zeros(1, 3, 4), batch)
    with pytest.raises(ValueError, match="leading shape"):
        pool(torch.zeros(3), batch["seq_idx"], "sum")
    with pytest.raises(ValueError, match="below documents=1"):
        pool(torch.zeros(2), torch.tensor([0, 1]), "sum", documents=1)


class TestSharedPrefixes:
    @staticmethod
    def run(groups):
        """The layout, its ids and logits, and each response's losses behind its own prefix."""
        model, layout = Model(), packattn.Layout.from_groups(groups)
        ids = torch.randint(11, layout.position_ids().shape)
        parts, alone = iter(ids.split(layout.lengths.tolist())), []
        for _, responses in groups:
            prefix = next(parts)
            for part in [prefix[:0], *(next(parts) for _ in responses)]:
                whole = torch.cat([prefix, part])
                logits = model(whole, torch.arange(len(whole)), [0, len(whole)])
                alone.append(F.cross_entropy(logits[:-1], whole[1:], reduction="sum"))
            alone[-len(responses) :] = [
                each - alone[-len(responses) - 1] for each in alone[-len(responses) :]
            ]
        return model, layout, ids, model(ids, layout.position_ids(), layout), torch.stack(alone)

    @pytest.mark.parametrize(
        "groups", [[(2, [1, 2])], [(3, [2, 0, 4]), (0, [3, 2]), (1, [1]), (4, [0, 1, 1])]]
    )
    def test_each_response_is_scored_from_its_prefix(self, groups):
        model, layout, ids, logits, alone = self.run(groups)
        sums = pool(token_losses(logits, ids, layout=layout), layout, "sum")
        batch = {"labels": ids, "layout": layout}
        mean = StepLoss([batch])(logits, batch)
        torch.testing.assert_close(sums, alone)
        torch.testing.assert_close(mean, alone.sum() / len(layout.target_indices()[1]))
        found, expected = (
            torch.autograd.grad(x.square().sum(), model.tokens.weight) for x in (sums, alone)
        )
        torch.testing.assert_close(found, expected)

    def test_losses_that_went_by_the_row_are_refused(self):
        _, layout, ids, logits, _ = self.run([(2, [1, 2])])
        with torch.inference_mode():
            inferred = token_losses(logits[None], ids[None])[0]
        losses = token_losses(logits, ids)
        for wrong in losses, inferred, (-losses * (ids >= 0)).float():
            with pytest.raises(ValueError, match="Give token_losses layout=layout"):
                pool(wrong, layout, "sum")

    @pytest.mark.parametrize("grad", [True, False])
    def test_those_that_are_right_without_the_layout_are_not(self, grad):
        _, layout, ids, logits, alone = self.run([(2, [1, 2])])
        first = F.cross_entropy(logits[1], ids[3])
        with torch.set_grad_enabled(grad):
            corrected = token_losses(logits, ids)
            corrected[3] = first
            masked = token_losses(logits, ids.index_fill(0, torch.tensor(3), -100))
            torch.testing.assert_close(pool(corrected, layout, "sum"), alone)
            torch.testing.assert_close(pool(masked, layout, "sum")[2], alone[2] - first)

    def test_a_layout_ends_the_targets_at_each_document_and_row(self):
        layout = packattn.Layout.from_segment_ids([[1, 1, 2, 2], [1, 1, 1, 0]])
        logits, labels = torch.zeros(2, 4, 5), torch.ones(2, 4, dtype=torch.int64)
        losses = token_losses(logits, labels, layout=layout)
        torch.testing.assert_close(losses, torch.tensor([[0, 1, 0, 1], [0, 1, 1, 0]]) * math.log(5))
        with pytest.raises(ValueError, match="needs shift=True"):
            token_losses(logits, labels, shift=False, layout=layout)


@pytest.mark.parametrize("seed", range(6))
class TestTrees:
    @staticmethod
    def draw(seed):
        torch.manual_seed(seed)
        return random_tree(seed, 12, lengths=(0, 1, 2, 4))

    @pytest.mark.parametrize("how", ["sum", "mean", "first", "last"])
    def test_pooling_along_paths(self, seed, how):
        tree = self.draw(seed)
        values = torch.randn(tree.tokens + 2, 3)
        values[tree.tokens :] = values[tree.tokens_of([2])] = torch.nan
        paths = [values[tree.tokens_of(tree.path_to(i))] for i in range(12)] + [values[:0]]
        layout = packattn.Layout.from_lengths(map(len, paths))
        expected = pool(torch.cat(paths), layout, how)
        for documents in None, 13:
            found = pool(values, tree.layout(), how, documents=documents, along_paths=True)
            torch.testing.assert_close(found, expected[: documents or 12], equal_nan=True)
        with pytest.raises(ValueError, match="along_paths=True needs a Layout"):
            pool(values, torch.zeros(len(values), dtype=torch.int64), how, along_paths=True)

    def test_each_path_is_a_document_of_the_loss(self, seed):
        tree, model = self.draw(seed)._replace(bidirectional=None), Model()
        layout, ids = tree.layout(), torch.randint(11, (tree.tokens,))
        labels = ids.masked_fill(torch.rand(len(ids)) < 0.3, -100)
        sums, means = [], []
        for path in map(tree.tokens_of, tree.paths()):
            logits = model(ids[path], torch.arange(len(path)), [0, len(path)])
            sums.append(F.cross_entropy(logits[:-1], labels[path][1:], reduction="sum"))
            if targets := int((labels[path][1:] != -100).sum()):
                means.append(sums[-1] / targets)

        logits, batch = (
            model(ids, layout.position_ids(), layout),
            {"labels": labels, "layout": layout},
        )
        found = pool(token_losses(logits, labels, layout=layout), layout, "sum", along_paths=True)
        torch.testing.assert_close(found[[path[-1] for path in tree.paths()]], torch.stack(sums))
        loss = StepLoss([batch], average="document")
        assert loss.count == len(means)
        ours, expected = loss(logits, batch), torch.stack(means).mean()
        torch.testing.assert_close(
            *([x, torch.autograd.grad(x, model.tokens.weight)] for x in (ours, expected))
        )


def test_a_token_that_its_source_sees_has_no_loss():
    layout = packattn.Layout.from_tree([3, 2, 2], [-1, 0, 1], bidirectional=[True, False, True])
    logits, labels = torch.zeros(7, 5), torch.ones(7, dtype=torch.int64)
    batch, is_target = {"labels": labels, "layout": layout}, torch.tensor([0, 0, 0, 1, 1, 1, 0])
    torch.testing.assert_close(token_losses(logits, labels, layout=layout), is_target * math.log(5))
    for average in "token", "document":
        weights = StepLoss([batch], average=average).weights(batch)
        torch.testing.assert_close(weights.float(), is_target / 3)


def test_paths_cannot_be_weighed_from_labels_that_were_shifted():
    batch = {"shift_labels": torch.ones(6), "layout": packattn.Layout.from_groups([(2, [2, 2])])}
    with pytest.raises(ValueError, match="shift_labels give a token one label"):
        StepLoss([batch], average="document")
