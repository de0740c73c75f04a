"""What a model computes over all its tokens, or from a row's length, goes by documents."""

import pytest
import torch
import transformers

from packattn import Layout
from packattn.hf import UnsupportedError
from packattn.packing import Collator
from tests.hf import tiny
from tests.hf.test_models import assert_close, assert_same_gradients, pair

DOCUMENTS = tiny.documents((9, 7))
PADDED = Collator(64, rows=1)(DOCUMENTS)


def gradients_of(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def only(*keys):
    return {key: PADDED[key] for key in keys}


@pytest.fixture(scope="module")
def mixtral():
    """The model, and the balancing loss of the documents in a row each, with its gradients."""
    model, eager = pair("mixtral", output_router_logits=True)
    ids = torch.nn.utils.rnn.pad_sequence(DOCUMENTS, batch_first=True)
    loss = eager(ids, attention_mask=(ids != 0).long()).aux_loss
    return model, loss.detach(), gradients_of(eager, loss)


@pytest.mark.parametrize(
    "boundaries",
    [
        only(*PADDED.keys() - {"input_ids"}),
        only("seq_idx"),
        only("cu_seq_lens_q", "position_ids"),
        only("cu_seq_lens_q", "seq_idx") | {"attention_mask": torch.ones(1, 64)},
        {"layout": Layout.from_lengths([9, 7])},
        {"attention_mask": PADDED["seq_idx"] + 1},
    ],
    ids=lambda boundaries: "+".join(sorted(boundaries)),
)
def test_the_balancing_loss_leaves_padding_out(mixtral, boundaries):
    model, expected, expected_gradients = mixtral
    loss = model(PADDED["input_ids"], **boundaries).aux_loss
    assert_close(loss, expected)
    assert_same_gradients(gradients_of(model, loss), expected_gradients)


@pytest.mark.parametrize(("multiple", "pad"), [(64, 0), (64, 3), (17, 0), (None, 0)])
def test_the_balancing_loss_leaves_trls_padding_out(mixtral, multiple, pad):
    from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

    model, expected, expected_gradients = mixtral
    collate = DataCollatorForLanguageModeling(pad, padding_free=True, pad_to_multiple_of=multiple)
    loss = model(**collate([{"input_ids": ids.tolist()} for ids in DOCUMENTS])).aux_loss
    assert_close(loss, expected)
    assert_same_gradients(gradients_of(model, loss), expected_gradients)


def test_the_balancing_loss_of_one_padded_document_asked_for_by_keyword():
    model, eager = pair("mixtral")
    batch = Collator(64, rows=1)(DOCUMENTS[:1])
    output = model(batch["input_ids"], seq_idx=batch["seq_idx"], output_router_logits=True)
    assert_close(output.aux_loss, eager(DOCUMENTS[0][None], output_router_logits=True).aux_loss)


@pytest.mark.parametrize("return_dict", [True, False])
@pytest.mark.parametrize("collate", [Collator(), Collator(8, rows=2)])
def test_a_filler_batch_has_no_loss_and_reaches_every_parameter(mixtral, collate, return_dict):
    model = mixtral[0]
    loss, aux_loss = model(**collate([]), return_dict=return_dict)[:2]
    assert loss == aux_loss == 0
    found = gradients_of(model, loss + aux_loss)
    assert found.keys() == dict(model.named_parameters()).keys()
    assert not any(gradient.any() for gradient in found.values())


def test_a_shared_prefix_under_a_balancing_loss_is_named(mixtral):
    with pytest.warns(UserWarning, match="counts a shared prefix once"):
        mixtral[0](PADDED["input_ids"][:, :6], layout=Layout.from_groups([(2, [3, 1])]))


@pytest.mark.parametrize(("name", "kind"), [("llama", "CausalLM"), ("bert", "MaskedLM")])
def test_a_filler_batch_has_no_loss_in_a_dense_model(name, kind):
    model = tiny.model(name, kind=kind)
    loss = model(**Collator()([])).loss
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients_of(model, loss).values())


@pytest.mark.parametrize(
    ("attribute", "value", "effect"),
    [
        ("capacity_factor", 1.25, "capacity_factor makes tokens compete"),
        ("expert_capacity", 8, "expert_capacity makes tokens compete"),
        ("seq_aux", True, "seq_aux takes a balancing loss for each row"),
        ("norm", torch.nn.BatchNorm1d(32), "norm normalises over more than one token"),
    ],
)
def test_a_custom_layer_that_goes_by_all_its_tokens_is_named(attribute, value, effect):
    model = tiny.model("llama").train()
    setattr(model.model.layers[1].mlp, attribute, value)
    with pytest.warns(UserWarning, match=rf"layers\.1\.mlp\.{effect}"):
        model(**PADDED)


def test_esms_token_dropout_goes_by_a_rows_share_of_masks():
    model, eager = pair("esm", "MaskedLM", token_dropout=True, mask_token_id=4)
    batch = Collator()(DOCUMENTS)
    assert_close(model(**batch).logits[0], tiny.alone(eager, DOCUMENTS))
    batch["input_ids"][0, 2] = 4
    with pytest.raises(UnsupportedError, match="token_dropout scales a row"):
        model(**batch)


def test_a_subclass_that_takes_no_mask_is_told_that_padding_counts():
    class Short(transformers.MixtralForCausalLM):
        def forward(self, input_ids, position_ids=None):
            return super().forward(input_ids, position_ids=position_ids)

    model = tiny.build_class(Short, tiny.config("mixtral", output_router_logits=True), "packattn")
    with pytest.warns(UserWarning, match="load-balancing loss counts padding"):
        model(PADDED["input_ids"], layout=Layout.from_lengths([9, 7]))


@pytest.mark.filterwarnings("ignore:packattn has not been checked")
def test_mobileberts_trigrams_cross_documents():
    with pytest.raises(UnsupportedError, match="trigram_input is a convolution"):
        tiny.model("mobilebert", kind="MaskedLM")(**PADDED)
