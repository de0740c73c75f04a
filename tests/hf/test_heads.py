"""A head gives each document of a packed row its own result, or is refused."""

import pytest
import torch
import transformers
from torch import nn

from packattn import Layout
from packattn.hf import UnsupportedError
from packattn.packing import Collator, pool
from tests.hf import tiny
from tests.hf.test_models import assert_close, pair

DOCUMENTS = tiny.documents((7, 4, 9))
BATCH = Collator()(DOCUMENTS)
IDS, POSITIONS = BATCH["input_ids"], BATCH["position_ids"]
LAYOUT = Layout.from_lengths([7, 4, 9])
UNKNOWN_HEAD = pytest.mark.filterwarnings("ignore:packattn does not know the head")


def custom(forward, attention="packattn", name="Custom"):
    """A user's own model around BERT."""

    def __init__(self, config):
        transformers.BertPreTrainedModel.__init__(self, config)
        self.bert, self.head = transformers.BertModel(config), nn.Linear(32, 2)
        self.post_init()

    members = {"__init__": __init__, "forward": forward}
    kind = type(name, (transformers.BertPreTrainedModel,), members)
    return tiny.build_class(kind, tiny.config("bert"), attention)


def per_token(self, input_ids, position_ids=None, **kwargs):
    return self.head(self.bert(input_ids, position_ids=position_ids, **kwargs)[0])


def each_alone():
    eager = custom(per_token, "eager")
    return [eager(ids[None])[0] for ids in DOCUMENTS]


def test_next_sentence_prediction_in_pretraining():
    model = tiny.model("bert", kind="PreTraining")
    with pytest.raises(UnsupportedError, match=r"BertForPreTraining .* packattn\.packing\.pool"):
        model(**BATCH, next_sentence_label=torch.tensor([0, 1, 0]))


def test_one_document_in_each_row_suits_a_head_for_rows():
    model, eager = pair("llama", "SequenceClassification")
    rows = Collator(10, rows=3)(DOCUMENTS)
    del rows["labels"]
    assert_close(model(**rows).logits, torch.cat([eager(ids[None]).logits for ids in DOCUMENTS]))
    model.config.pad_token_id = 3
    with pytest.raises(UnsupportedError, match=r"padded with config\.pad_token_id, here 3"):
        model(**rows)


@pytest.mark.parametrize("return_dict", [True, False])
def test_only_reading_pooler_output_is_refused(return_dict):
    model, eager = pair("bert", "")
    output = model(IDS, position_ids=POSITIONS, return_dict=return_dict)
    assert_close(output[0][:, 7:11], eager(DOCUMENTS[1][None])[0])
    for use in (nn.Linear(32, 2), lambda x: x[0], lambda x: x.shape, lambda x: x * 2):
        with pytest.raises(UnsupportedError, match="pooler_output is one result for a row"):
            use(output[1])
    assert_close(model(IDS).pooler_output, eager(IDS).pooler_output)


def test_a_custom_head_for_each_token_runs_and_is_named():
    with pytest.warns(UserWarning, match="does not know the head of Custom"):
        found = custom(per_token)(IDS, layout=LAYOUT)
    assert_close(found[0], torch.cat(each_alone()))


@UNKNOWN_HEAD
def test_a_custom_head_that_names_the_layout_gets_it():
    def forward(self, input_ids, position_ids=None, layout=None):
        return pool(per_token(self, input_ids, position_ids, layout=layout)[0], layout, "first")

    assert_close(custom(forward)(IDS, layout=LAYOUT), torch.stack([x[0] for x in each_alone()]))


@UNKNOWN_HEAD
def test_a_custom_head_that_pools_as_many_documents_as_there_are_rows():
    def forward(self, input_ids, position_ids, seq_idx):
        return pool(per_token(self, input_ids, position_ids), seq_idx, "mean")

    rows = Collator(20, rows=3)(DOCUMENTS)
    found = custom(forward)(rows["input_ids"], rows["position_ids"], rows["seq_idx"])
    assert_close(found, torch.stack([x.mean(0) for x in each_alone()]))


@UNKNOWN_HEAD
@pytest.mark.parametrize("reads", ["the first token", "pooler_output"])
def test_a_custom_head_for_rows(reads):
    def forward(self, input_ids, position_ids=None):
        output = self.bert(input_ids, position_ids=position_ids)
        return self.head(output[1] if reads == "pooler_output" else output[0][:, 0])

    assert custom(forward)(IDS).shape == (1, 2)
    with pytest.raises(UnsupportedError, match="for a row"):
        custom(forward)(IDS, POSITIONS)


def test_a_head_for_spans_in_custom_code_or_behind_a_subclass():
    class Spans(transformers.BertForQuestionAnswering):
        def forward(self, input_ids, position_ids=None):
            return super().forward(input_ids, position_ids=position_ids)

    subclass = tiny.build_class(Spans, tiny.config("bert"), "packattn")
    with pytest.warns(UserWarning, match="does not know"), pytest.raises(UnsupportedError):
        subclass(IDS, POSITIONS)
    with pytest.raises(UnsupportedError, match="a row holds several documents"):
        custom(per_token, name="CustomForQuestionAnswering")(IDS, POSITIONS)


@pytest.mark.filterwarnings("error")
def test_a_subclass_of_a_causal_lm_runs_with_no_warning():
    class Scaled(transformers.LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs).logits * 2

    model = tiny.build_class(Scaled, tiny.config("llama"), "packattn")
    assert_close(model(**BATCH)[0], 2 * tiny.alone(tiny.model("llama", "eager"), DOCUMENTS))


@pytest.mark.parametrize("name", ["position_ids", "cu_seq_lens_q", "seq_idx", "layout"])
def test_boundaries_that_only_the_backbone_is_given(name):
    def forward(self, input_ids):
        return per_token(self, input_ids, **{name: (BATCH | {"layout": LAYOUT})[name]})

    assert_close(custom(forward)(IDS)[0], torch.cat(each_alone()))


@UNKNOWN_HEAD
def test_a_second_batch_of_the_same_shape_has_its_own_boundaries():
    other = Collator()(DOCUMENTS[::-1])

    def forward(self, input_ids, position_ids):
        return per_token(self, other["input_ids"], other["position_ids"])

    assert_close(custom(forward)(IDS, POSITIONS)[0], torch.cat(each_alone()[::-1]))


def test_a_custom_models_own_positions_are_not_boundaries():
    def forward(self, input_ids):
        positions = (torch.arange(20)[None] + 1) // 2
        return per_token(self, input_ids, positions, attention_mask=torch.ones_like(input_ids))

    assert_close(custom(forward)(IDS), custom(forward, "eager")(IDS))


def test_a_documents_first_label_is_not_predicted_by_its_neighbour():
    model, eager = pair()
    losses = [eager(ids[None], labels=ids[None]).loss * (len(ids) - 1) for ids in DOCUMENTS]
    assert_close(model(IDS, position_ids=POSITIONS, labels=IDS).loss, sum(losses) / 17)
    with pytest.warns(UserWarning, match="not -100 at each document's first token"):
        model.forward(IDS, position_ids=POSITIONS, labels=IDS)


def test_electras_loss_leaves_padding_out():
    model, eager = pair("electra", "PreTraining")
    rows = Collator(32, rows=1)(DOCUMENTS)
    losses = [eager(ids[None], labels=ids[None] % 2).loss * len(ids) for ids in DOCUMENTS]
    assert_close(model(**rows | {"labels": rows["input_ids"] % 2}).loss, sum(losses) / 20)


def test_gpt2s_choice_head_reads_the_last_real_token():
    kind, config = transformers.GPT2DoubleHeadsModel, tiny.config("gpt2")
    model, eager = (tiny.build_class(kind, config, name) for name in ("packattn", "eager"))
    ids = nn.utils.rnn.pad_sequence(DOCUMENTS, batch_first=True)
    expected = torch.cat([eager(ids[None]).mc_logits for ids in DOCUMENTS])
    assert_close(model(ids, attention_mask=ids != 0).mc_logits, expected)


def test_logits_to_keep():
    model, eager = pair()
    with pytest.warns(UserWarning, match="logits_to_keep=1 keeps the end of each row"):
        model(IDS, position_ids=POSITIONS, logits_to_keep=1)
    last = torch.tensor([6, 10, 19])
    logits = model(IDS, position_ids=POSITIONS, logits_to_keep=last).logits[0]
    assert_close(logits, tiny.alone(eager, DOCUMENTS)[last])


@UNKNOWN_HEAD
@pytest.mark.filterwarnings("ignore:logits_to_keep")
def test_shapes_that_a_custom_head_may_return():
    def returning(result):
        def forward(self, input_ids, position_ids, logits_to_keep=0):
            return result(per_token(self, input_ids, position_ids))

        return custom(forward)

    scores = returning(lambda x: x[POSITIONS == 0][None, :, 0])(IDS, POSITIONS)
    assert_close(scores[0], torch.stack([x[0, 0] for x in each_alone()]))
    with pytest.warns(UserWarning, match="output 'spread' has one entry for a row"):
        returning(lambda x: {"logits": x, "spread": x.std().view(1)})(IDS, POSITIONS)
    last = returning(lambda x: x[:, -1:])
    assert last(IDS, POSITIONS, logits_to_keep=1).shape == (1, 1, 2)
    with pytest.raises(UnsupportedError, match="has one entry for a row"):
        last(IDS, POSITIONS)


def test_left_padding_that_both_a_mask_and_seq_idx_mark():
    model, eager = pair("llama", "SequenceClassification")
    ids = nn.utils.rnn.pad_sequence(DOCUMENTS, batch_first=True, padding_side="left")
    mask = (ids != 0).long()
    assert_close(model(ids, mask, seq_idx=mask - 1).logits, eager(ids, mask).logits)


def test_siglip_pools_a_column_of_padding():
    kind, config = transformers.SiglipTextModel, tiny.whole_config("siglip_text_model")
    model, eager = (tiny.build_class(kind, config, name) for name in ("packattn", "eager"))
    ids = nn.utils.rnn.pad_sequence(DOCUMENTS, batch_first=True)
    assert_close(model(ids).pooler_output, eager(ids).pooler_output)
    with pytest.raises(UnsupportedError, match="last column, which attention_mask marks"):
        model(ids, (ids != 0).long()).pooler_output.norm()
    with pytest.raises(UnsupportedError, match="were not seen"):
        model.forward(ids, (ids != 0).long())


@pytest.mark.parametrize("name", ["BertGenerationEncoder", "BertGenerationDecoder"])
def test_classes_whose_names_follow_no_pattern(name):
    kind, config = getattr(transformers, name), tiny.config("bert-generation", is_decoder=True)
    model, eager = (tiny.build_class(kind, config, name) for name in ("packattn", "eager"))
    expected = torch.cat([eager(ids[None])[0] for ids in DOCUMENTS], 1)
    assert_close(model(IDS, position_ids=POSITIONS)[0], expected)
