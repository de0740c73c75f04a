"""A packed batch gives what the padded one gives, and computes each unique real token once."""

import copy

import pytest
import torch
import transformers

from packattn.hf import UnsupportedError, auto_pack
from packattn.hf.auto.state import AutoPackStats
from tests.hf import judge, sweep, tiny, trainers
from tests.hf.auto import sweep as auto_sweep
from tests.hf.auto.batches import (
    ROWS,
    assert_close,
    assert_same_step,
    gradients,
    labels,
    padded,
    tokens_reaching_a_layer,
    twins,
    unique_tokens,
)

REAL, UNIQUE, GIVEN = sum(map(len, ROWS)), unique_tokens(ROWS), padded()["input_ids"].numel()


@pytest.mark.parametrize("side", ["right", "left", "inside"])
def test_a_decoder_computes_each_prefix_once(side):
    stock, model, handle = twins()
    counts, batch = tokens_reaching_a_layer(model), padded(side=side)
    assert_same_step(stock, model, **batch, labels=labels(batch))
    if side == "inside":  # the gaps differ, so later tokens are at other distances
        assert UNIQUE < counts[0] < REAL
    else:
        assert counts == [UNIQUE]
        assert handle.stats == AutoPackStats(GIVEN, REAL, UNIQUE, projected=UNIQUE + 1)


@pytest.mark.parametrize(
    "model_type", ["gpt2", "opt", "roberta", "albert", "mixtral", "hunyuan_v1_dense", "gemma3"]
)
@pytest.mark.filterwarnings("ignore")
def test_each_way_to_count_positions_and_each_kind_of_output(model_type):
    verdicts = sweep.judge_type(model_type, auto_sweep.judge_class)
    others = {name: found for name, found in verdicts.items() if found[0] != judge.MATCHES}
    assert verdicts.keys() - others.keys()
    assert all(name.endswith("QuestionAnswering") for name in others), others


def test_the_sweep_finds_a_wrong_position(monkeypatch):
    monkeypatch.setattr("packattn.hf.auto.positions._COUNT_THE_MASK", ())
    verdict, _ = auto_sweep.judge_class(transformers.OPTModel, tiny.whole_config("opt"))
    assert verdict == judge.WRONG


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("model_type", sweep.read_page()[judge.MATCHES])
def test_no_class_is_wrong(model_type):
    verdicts = sweep.judge_type(model_type, auto_sweep.judge_class)
    assert not {name: found for name, found in verdicts.items() if found[0] in sweep.FAULTS}


def test_given_positions_are_kept():
    stock, model, handle = twins("gpt2")
    batch = padded(side="left")
    positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
    assert_same_step(stock, model, **batch, position_ids=positions, labels=labels(batch))
    assert handle.stats.computed == UNIQUE


@pytest.mark.parametrize(("model_type", "kind"), [("llama", "CausalLM"), ("roberta", "MaskedLM")])
def test_positions_with_no_mask_are_kept(model_type, kind):
    stock, model, handle = twins(model_type, kind)
    ids = torch.tensor([ROWS[0]] * 2)
    assert_same_step(stock, model, input_ids=ids, labels=ids, position_ids=torch.arange(16)[None])
    assert handle.stats.computed == (16 if kind == "CausalLM" else 32)


def test_rows_with_other_token_types_do_not_share():
    stock, model, handle = twins("gpt2")
    batch = padded()
    types = torch.arange(len(ROWS))[:, None].expand_as(batch["input_ids"])
    assert_same_step(stock, model, **batch, token_type_ids=types, labels=labels(batch))
    assert handle.stats.computed == REAL


def test_an_encoder_is_unpadded_and_never_shared():
    stock, model, handle = twins("bert", "PreTraining", {"share_prefixes": True})
    batch = padded([*ROWS, ROWS[0]])
    batch |= {"labels": labels(batch), "next_sentence_label": torch.tensor([0, 1, 1, 0, 1])}
    losses = [x(**batch, token_type_ids=batch["input_ids"] % 2).loss for x in (model, stock)]
    assert_close(*map(gradients, (model, stock), losses))
    assert handle.stats.computed == handle.stats.real == handle.stats.projected - 1


def test_a_decoder_that_is_made_bidirectional_is_not_shared():
    stock, model, handle = twins()
    assert_same_step(stock, model, **padded(), labels=labels(padded()), is_causal=False)
    assert handle.stats.computed == REAL


def test_a_mask_that_is_not_causal_cannot_be_shared_by_mistake(monkeypatch):
    _, model, _ = twins("bert", "")
    for layer in model.encoder.layer:
        layer.attention.self.is_causal = True
    with pytest.raises(UnsupportedError, match="needs share_prefixes=False"):
        model(**padded([ROWS[0], ROWS[0][:3]]))


def test_embeddings_are_unpadded_and_each_row_keeps_its_gradient():
    stock, model, handle = twins()
    batch = padded(side="left")
    embeddings = stock.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
    given = {"attention_mask": batch["attention_mask"], "labels": labels(batch)}
    losses = [x(inputs_embeds=embeddings, **given).loss for x in (model, stock)]
    assert_close(*(torch.autograd.grad(loss, embeddings) for loss in losses))
    assert handle.stats.computed == REAL


def test_a_batch_with_no_mask_still_shares():
    stock, model, handle = twins()
    ids = torch.tensor([ROWS[0][:12], ROWS[2]])
    assert_same_step(stock, model, input_ids=ids, labels=ids)
    assert handle.stats.computed == unique_tokens(ids.tolist())


def test_a_batch_with_nothing_to_drop_keeps_its_rows():
    stock, model, _ = twins()
    shapes, batch = [], padded([ROWS[0][:6], ROWS[1]])
    model.model.layers[0].register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape))
    assert_same_step(stock, model, **batch, labels=labels(batch))
    assert shapes == [(2, 6, 32)]


@pytest.mark.parametrize("rows", [[ROWS[0], []], [[7], []], [[7], [7]]], ids=str)
def test_empty_rows_and_single_tokens(rows):
    stock, model, _ = twins("mixtral", "", output_router_logits=True)
    batch = padded(rows)
    real = batch["attention_mask"] != 0
    actual, expected = model(**batch), stock(**batch)
    assert_close(actual.last_hidden_state[real], expected.last_hidden_state[real])
    assert_close(*(x.router_logits[1][real.flatten()] for x in (actual, expected)))
    assert (
        (actual.last_hidden_state / actual.last_hidden_state.norm(dim=-1, keepdim=True))
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32, torch.int32])
def test_a_mask_of_any_dtype(dtype):
    stock, model, handle = twins()
    batch = padded()
    mask = batch["attention_mask"].to(dtype)
    assert_same_step(stock, model, **batch | {"attention_mask": mask}, labels=labels(batch))
    assert handle.stats.computed == UNIQUE


def test_positional_arguments_tuples_and_a_direct_forward():
    stock, model, handle = twins("bert", "")
    ids, mask = padded().values()
    options = {"return_dict": False, "output_hidden_states": True}
    (last, pooled, hidden), expected = (x.forward(ids, mask, **options) for x in (model, stock))
    assert_close(pooled, expected[1])
    assert_close([x[mask != 0] for x in hidden], [x[mask != 0] for x in expected[2]])
    assert hidden[-1] is last
    assert handle.stats.computed == REAL


def test_the_balancing_loss_counts_a_shared_token_for_each_row():
    stock, model, handle = twins("mixtral", **trainers.EXPERTS)
    assert_same_step(stock, model, **padded(), labels=labels(padded()))
    assert_close(model(**padded()).aux_loss, stock(**padded()).aux_loss)
    assert handle.stats.computed == 2 * UNIQUE


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_two_batches_before_the_backward(reentrant):
    found = []
    for model in twins("mistral")[:2]:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        both = padded(), padded(ROWS[1:], "left")
        found.append(gradients(model, sum(model(**x, labels=labels(x)).loss for x in both)))
    assert_close(*found)


def test_a_checkpoint_around_the_whole_model():
    stock, model, _ = twins()
    batch = padded() | {"labels": labels(padded())}
    loss = torch.utils.checkpoint.checkpoint(model, **batch, use_reentrant=False).loss
    assert_close(gradients(model, loss), gradients(stock, stock(**batch).loss))


@pytest.mark.parametrize(
    ("share_prefixes", "training", "computed"),
    [("auto", True, REAL), ("auto", False, UNIQUE), (True, True, UNIQUE), (False, False, REAL)],
)
@pytest.mark.parametrize(
    ("model_type", "noise"),
    [("llama", "attention_dropout"), ("gpt2", "resid_pdrop"), ("mixtral", "router_jitter_noise")],
)
def test_noise_stops_sharing(model_type, noise, share_prefixes, training, computed):
    _, model, handle = twins(model_type, "", {"share_prefixes": share_prefixes}, **{noise: 0.1})
    model.train(training)(**padded())
    assert handle.stats.computed == computed


def test_dropout_that_a_trainer_turns_off_later():
    _, model, handle = twins("gpt2", "")
    for module in model.train().modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    model(**padded())
    assert handle.stats.computed == UNIQUE


def test_neftune_keeps_its_scale_and_stops_sharing():
    stock, model, handle = twins(kind="")
    largest = []
    for each in (stock, model):
        clean = each(**padded(), output_hidden_states=True).hidden_states[0]
        transformers.integrations.neftune.activate_neftune(each.train(), 5.0)
        noisy = each(**padded(), output_hidden_states=True).hidden_states[0]
        largest.append((noisy - clean).abs().max())
    torch.testing.assert_close(*largest, rtol=0.02, atol=0)
    assert handle.stats.computed == UNIQUE + REAL
    assert model.embed_tokens.neftune_noise_alpha == 5.0


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("keep", [0, 14, torch.tensor([0, 3])], ids=["all", "last", "chosen"])
def test_the_projection_of_some_columns(mode, keep):
    stock, model, handle = twins()
    batch = padded(side="left")
    with mode():
        actual, expected = (x(**batch, logits_to_keep=keep).logits for x in (model, stock))
    real = batch["attention_mask"][:, slice(-keep, None) if isinstance(keep, int) else keep] != 0
    assert_close(actual[real], expected[real])
    assert (handle.stats.projected <= UNIQUE + 1 < real.numel()) or not isinstance(keep, int)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_hidden_states_that_were_changed_in_place_are_all_projected(mode):
    def steer_each_row(module, args, output):
        output.last_hidden_state.add_(torch.arange(len(ROWS))[:, None, None])

    stock, model, _ = twins()
    found = []
    for each in (model, stock):
        each.model.register_forward_hook(steer_each_row)
        with mode():
            found.append(each(**padded()).logits[padded()["attention_mask"] != 0])
    assert_close(*found)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_column_for_the_loss_is_not_an_input(checkpointing):
    stock, model, handle = twins()
    if checkpointing:
        model.train().gradient_checkpointing_enable()
    columns = {"margin": torch.ones(2), "sample_id": ["a"] * 4, "return_loss": True}
    assert_same_step(stock, model, **padded(), labels=labels(padded()), **columns)
    assert handle.stats.computed == UNIQUE


def test_a_head_of_ones_own_in_a_plain_module():
    class Ranker(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.score = tiny.model("llama", "sdpa", ""), torch.nn.Linear(32, 1)

        def forward(self, input_ids, attention_mask):
            hidden = self.body(input_ids, attention_mask).last_hidden_state
            return (self.score(hidden)[..., 0] * attention_mask).sum()

    stock = Ranker()
    stats = auto_pack(model := copy.deepcopy(stock)).stats
    assert_close(*(gradients(x, x(**padded())) for x in (model, stock)))
    assert stats.computed == UNIQUE


def test_a_batch_that_is_already_packed_keeps_its_documents_apart():
    stock, model, _ = twins()
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": row} for row in ROWS])
    alone = tiny.alone(stock, map(torch.tensor, ROWS))
    assert_close(model(**batch).logits[0], alone)
    ids, positions = batch["input_ids"], batch["position_ids"]
    with pytest.warns(UserWarning, match="keeps them apart"):
        assert_close(model(ids, torch.ones_like(ids), positions).logits[0], alone)
    assert_close(model(ids, (positions == 0).cumsum(1)).logits[0], alone)


@pytest.mark.parametrize("attention", ["sdpa", "packattn"])
def test_a_jump_in_positions_means_what_it_meant_before(attention):
    stock = tiny.model("llama", attention, num_hidden_layers=1)
    auto_pack(model := copy.deepcopy(stock))
    columns = torch.arange(padded()["input_ids"].shape[1])[None]
    positions = columns + 50 * (columns > 4)
    real = padded()["attention_mask"] != 0
    assert_close(*(x(**padded(), position_ids=positions).logits[real] for x in (model, stock)))
