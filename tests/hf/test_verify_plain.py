"""`verify` on a model shaped like nanoGPT, sound and then broken in one way at a time."""

import random
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import packattn
from examples.gpt import GPT
from packattn.packing import Collator

WIDTH = 16


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return self.attend(q, k, v).transpose(1, 2).flatten(2)

    def attend(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


class NanoGPT(nn.Module):
    """Its positions count along the row."""

    def __init__(self, extra=nn.Identity, attention=SelfAttention):
        super().__init__()
        torch.manual_seed(0)
        self.wpe, self.wte = nn.Embedding(64, WIDTH), nn.Embedding(50, WIDTH)
        self.attn, self.extra, self.head = attention(), extra(), nn.Linear(WIDTH, 50)

    def forward(self, idx, targets=None):
        return self.predict(idx, torch.arange(idx.shape[1], device=idx.device), targets)

    def predict(self, idx, pos, targets):
        x = self.wte(idx) + self.wpe(pos)
        x = self.extra(x + self.attn(x))
        if targets is None:
            return self.head(x[:, [-1]]), None
        return (logits := self.head(x)), self.loss(logits, targets)

    def loss(self, logits, targets):
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


class PackedGPT(NanoGPT):
    def forward(self, idx, targets=None, pos=None):
        return super().forward(idx, targets) if pos is None else self.predict(idx, pos, targets)


def run(model, **options):
    """The failures by name, and the report."""
    report = packattn.verify(model, **options)
    assert " raised " not in str(report)
    return {finding.name: finding for finding in report.findings if not finding.ok}, report


def only(name, model, **options):
    failures, report = run(model, **options)
    assert list(failures) == [name], str(report)
    assert failures[name].cause is None or failures[name].cause in str(report)
    return failures[name]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_sound_model_passes_every_check(dtype):
    examples = [[3, 4], [3, 4, 5, 6], [9], [3, 4]]
    failures, report = run(PackedGPT().to(dtype), examples=examples, collate=Collator(8, rows=2))
    assert not failures
    assert [finding.name for finding in report.findings] == [
        *("neighbour", "future", "alone", "columns", "training"),
        *("backward", "gradient", "targets", "padding", "loss", "loss_gradient"),
    ]


@pytest.mark.parametrize("arrange", [lambda x: x[..., 0], lambda x: x.mT], ids=["values", "mT"])
def test_an_output_whose_last_axis_is_the_tokens(arrange):
    class Rearranged(PackedGPT):
        def forward(self, idx, pos=None):
            return arrange(super().forward(idx, idx, pos)[0])

    failures, report = run(Rearranged())
    assert not failures
    assert "gradient" in [finding.name for finding in report.findings]


def test_positions_that_do_not_restart():
    finding = only("alone", NanoGPT())
    assert finding.module == "wpe"
    assert finding.cause.startswith("Positions do not restart")


class Shift(nn.Module):
    def forward(self, x):
        return x + F.pad(x, (0, 0, 1, -1))


def test_mixing_outside_attention():
    finding = run(PackedGPT(Shift))[0]["neighbour"]
    assert finding.module == "extra"
    assert finding.cause.startswith("Shift mixes tokens outside attention")


def test_attention_that_packed_cannot_reach():
    class HandWrittenAttention(SelfAttention):
        def attend(self, q, k, v):
            return (q @ k.mT + torch.full((q.shape[2],) * 2, -torch.inf).triu(1)).softmax(-1) @ v

    finding = run(PackedGPT(attention=HandWrittenAttention))[0]["neighbour"]
    assert finding.module == "attn"
    assert "call F.scaled_dot_product_attention" in finding.cause


def test_a_model_that_takes_a_batch_by_keyword_is_run_as_it_is():
    class ByKeyword(NanoGPT):
        def forward(self, input_ids, position_ids):
            return self.predict(input_ids, position_ids, input_ids)[0]

    assert "pass packed=True" in run(ByKeyword())[0]["neighbour"].cause
    assert not run(ByKeyword(), packed=True)[0]
    assert "neighbour" in run(PackedGPT(), packed=False)[0]


def test_a_model_that_takes_boundaries_and_ignores_them():
    class Forgetful(NanoGPT):
        def forward(self, input_ids, layout):
            return self.predict(input_ids, layout.position_ids(), input_ids)[0]

    assert "neighbour" in run(Forgetful())[0]


class BatchNorm(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(WIDTH)

    def forward(self, x):
        return super().forward(x.mT).mT


def test_mixing_in_training_mode_only():
    assert only("training", PackedGPT(BatchNorm)).module == "extra"


def test_a_leak_in_the_backward_only():
    class ShiftedGradient(Shift):
        def forward(self, x):
            return x + ((y := super().forward(x)) - y.detach())

    assert list(run(PackedGPT(ShiftedGradient))[0]) == ["backward", "gradient"]
    assert run(PackedGPT(ShiftedGradient).bfloat16())[0]["backward"].error == 13


def test_a_leak_behind_a_gate_of_zero():
    class Gated(Shift):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return x + self.gate * super().forward(x)

    failures, report = run(PackedGPT(Gated))
    assert list(failures) == ["gradient"]
    assert report.module == "extra.gate"
    assert any("all 0, such as extra.gate" in note for note in report.untested)


def test_targets_that_cross_documents():
    def collate(examples):
        batch = Collator()(examples)
        ids = batch.pop("input_ids")
        return {"idx": ids, "pos": batch["position_ids"], "targets": ids.roll(-1, 1)}

    assert only("targets", PackedGPT(), collate=collate).error == 2


def test_padding_in_an_auxiliary_loss_however_small():
    class WithZLoss(PackedGPT):
        def loss(self, logits, targets):
            return super().loss(logits, targets) + 1e-6 * logits.logsumexp(-1).square().mean()

    assert only("padding", WithZLoss(), collate=Collator(64, rows=1)).error == 64 - 59


def by_row(logits, targets):
    losses = F.cross_entropy(logits.mT, targets, ignore_index=-1, reduction="none")
    return (losses.sum(1) / (targets >= 0).sum(1)).mean()


def test_a_loss_that_goes_by_the_row():
    class ByRow(PackedGPT):
        def loss(self, logits, targets):
            return by_row(logits, targets)

    assert "with one document in each row" in only("loss", ByRow()).cause


def test_a_loss_with_the_right_value_and_the_wrong_gradient():
    class ByRow(PackedGPT):
        def loss(self, logits, targets):
            wrong = by_row(logits, targets)
            return super().loss(logits, targets).detach() + (wrong - wrong.detach())

    assert only("loss_gradient", ByRow()).error > 0.1


class Experts(nn.Module):
    """Moves each token by 2%: by a real leak, or with no gradient, as rounding would."""

    def forward(self, x):
        return x + 0.02 * self.source(x).flip(1)


@pytest.mark.parametrize("leaks", [True, False])
def test_experts_in_bfloat16_have_a_tight_limit_or_the_report_says_so(leaks):
    model = PackedGPT(Experts).bfloat16()
    model.extra.source = torch.clone if leaks else torch.detach
    model.expert = nn.Identity()
    failures, report = run(model)
    assert all(1e-3 < finding.error < 0.1 for finding in report.findings[:2])
    assert list(failures) == ["neighbour", "future"] * leaks
    assert any("a leak under 10" in note for note in report.untested) != leaks


def test_a_column_that_the_model_takes():
    class Weighted(PackedGPT):
        def forward(self, idx, targets=None, pos=None, weights=None):
            logits, loss = super().forward(idx, targets, pos)
            return logits if weights is None or targets is None else logits * weights[
                ..., None
            ], loss

    examples = [{"input_ids": [5] * n, "weights": [2.0] * n, "id": "a"} for n in (3, 6)]
    failures, report = run(Weighted(), examples=examples)
    assert not failures
    assert "columns that the model does not take: id" in report.untested
    failures, _ = run(Weighted(), examples=examples, collate=Collator(ignore_columns=["weights"]))
    assert list(failures) == ["alone", "columns"]
    assert "weights" in failures["columns"].cause


def test_examples_that_are_padded_or_already_packed():
    examples = [
        {"input_ids": [0, 0, 7, 8, 9], "attention_mask": [0, 0, 1, 1, 1]},
        {"input_ids": torch.arange(10, 17), "seq_lengths": [3, 4]},
    ]
    assert not run(PackedGPT(), examples=examples)[0]
    assert not run(PackedGPT(), examples=examples, collate=Collator())[0]
    merging = Collator(ignore_columns=["seq_lengths"])
    assert "neighbour" in run(PackedGPT(), examples=examples, collate=merging)[0]


def test_of_many_examples_it_takes_the_extremes_and_each_column():
    def endless():
        for index in range(10**9):
            extra = {"score": 1.0} if index == 700 else {}
            yield {"input_ids": [7] * {300: 2, 500: 40}.get(index, 5), "id": str(index)} | extra

    seen = set()

    def collate(examples):
        seen.update(example["id"] for example in examples)
        return Collator()(examples)

    assert not run(PackedGPT(), examples=endless(), collate=collate)[0]
    assert seen == {"0", "300", "500", "700"}


def test_the_report_says_what_was_not_tested():
    untested = str(run(PackedGPT().requires_grad_(False))[1]).partition("Not tested:")[2]
    for words in ("random tokens", "over 29 tokens", "padding", "no parameter requires", "dropout"):
        assert words in untested

    class NoBackward(nn.Module):
        def forward(self, x):
            return x.sigmoid().mul_(2)

    report = packattn.verify(PackedGPT(NoBackward))
    assert report.ok
    assert any(note.startswith("gradients: that run raised") for note in report.untested)


class Stateful(nn.Module):
    """Changes all that it can, and nothing that shows in its output."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("table", torch.zeros(1))
        self.bias = nn.Parameter(torch.zeros(2), requires_grad=False)
        self.cache, self.fails = {}, False

    def forward(self, x):
        self.calls += 1
        self.bias.data += 1
        self.table = self.cache[x.shape] = torch.rand(x.shape[1])
        self.last = random.random()
        if self.fails and torch.is_grad_enabled():
            raise KeyboardInterrupt
        return x


@pytest.mark.parametrize("interrupted", [False, True])
def test_the_model_is_left_as_it_was_found(interrupted):
    model = PackedGPT(Stateful)
    model.head.eval()
    model.head.bias.grad = gradient = torch.ones(50)
    model.extra.fails, table = interrupted, model.extra.table
    before = random.getstate(), torch.get_rng_state().tolist()
    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            packattn.verify(model)
    else:
        assert not run(model)[0]

    assert (random.getstate(), torch.get_rng_state().tolist()) == before
    assert [name for name, m in model.named_modules() if not m.training] == ["head"]
    assert [x.grad for x in model.parameters() if x.grad is not None] == [gradient]
    assert gradient.eq(1).all()
    assert not any(x._backward_hooks for x in model.parameters())
    extra = model.extra
    assert (extra.calls, extra.bias.sum(), extra.cache, hasattr(extra, "last")) == (0, 0, {}, False)
    assert extra.table is table


def test_each_gradient_is_freed_before_the_next():
    model, gradients, alive = PackedGPT(), [], []

    def note(gradient):
        gradients.append(weakref.ref(gradient.untyped_storage()))
        alive.append(sum(each() is not None for each in gradients))

    for layer in (model.wte, model.attn.qkv, model.head):
        layer.weight.register_hook(note)
    assert not run(model)[0]
    assert max(alive) == 1


@pytest.mark.parametrize("context", [torch.inference_mode(), torch.device("meta")])
def test_under_the_callers_modes(context):
    model = PackedGPT()
    with context:
        failures, report = run(model)
    assert not failures
    assert report.findings[-1].name == "loss_gradient"


def test_bad_input_is_named():
    class NeedsMore(PackedGPT):
        def forward(self, idx, window):
            return self.predict(idx, idx * 0, idx)

    for model, examples, words in [
        (PackedGPT(), [[1, 2, 3]], "at least 2 documents"),
        (PackedGPT(), [[1, 2], [3, 50]], "the id 50"),
        (PackedGPT(), [{"text": "a"}], "example 0 has no input_ids"),
        (NeedsMore(), None, "no window to give"),
    ]:
        with pytest.raises(ValueError, match=words):
            packattn.verify(model, examples=examples)
    assert packattn.verify(NeedsMore(), window=4).ok
    with pytest.raises(TypeError, match="list or a data set"):
        packattn.verify(PackedGPT(), examples={"input_ids": [[1, 2], [3, 4]]})


@pytest.mark.slow
def test_a_compiled_model():
    assert not run(torch.compile(PackedGPT(), backend="aot_eager", fullgraph=True))[0]
    assert run(torch.compile(PackedGPT(Shift), backend="aot_eager"))[1].module == "_orig_mod.extra"


def test_the_example():
    assert not run(GPT(vocabulary=50, width=16, heads=2, layers=1, positions=64))[0]
