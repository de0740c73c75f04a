"""Text and chats, in each form that people have, give the right ids and targets."""

import csv
import datetime
import json
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import transformers
import trl

from packattn.hf import PackedTrainer
from packattn.packing.files import corpus
from packattn.packing.text.encoder import Encoder
from packattn.packing.text.forms import Form
from tests.hf.trainers import QUIET, arguments, packed, small, watch
from tests.packing import chats
from tests.packing.chats import (
    CALL,
    LONG,
    REASONED,
    SHORT,
    SYSTEM,
    TOOLS,
    WITH_A_CALL,
    assistant,
    user,
)
from tests.packing.command import in_a_scratch_folder, save, written  # noqa: F401

NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
FOR_THE_ASSISTANT = ("--train-on", "assistant")
FORMS = {
    "messages": [{"messages": x} for x in (SHORT, LONG, REASONED, [*SHORT, assistant("Or IV.")])],
    "tools": [{"messages": WITH_A_CALL, "tools": x} for x in (json.dumps(TOOLS), "[]")],
    "arguments": [{"messages": x} | NO_THINKING for x in (LONG, REASONED)],
    "sharegpt": [{"conversations": [{"from": x["role"], "value": x["content"]} for x in LONG]}],
    "pairs of chats": [{"prompt": LONG[:n], "completion": LONG[n:]} for n in (2, 4, 6)],
    "pairs with arguments": [{"prompt": SHORT[:1], "completion": SHORT[1:]} | NO_THINKING],
    "text": [{"text": x} for x in ("It is 4. ", "", "Done<|im_end|>", "<|begin_of_text|>Once")],
    "pairs of texts": [{"prompt": "What is", "completion": x} for x in (" 2 + 2?", "n't", "")],
}


def as_lines(rows, name="data"):
    return save("\n".join(map(json.dumps, rows)), name)


@pytest.fixture
def run(report):
    def run(*arguments, template="smollm2"):
        chats.tokenizer(template).save_pretrained(folder := f"tokenizer-{template}")
        return report(
            *arguments, "--tokenizer", folder, "--out", "out", "--overwrite", capacity=2048
        )

    return run


@pytest.fixture
def show(run):
    """The documents with their targets marked, and with shorter names for the special tokens."""

    def show(data, *arguments, **options):
        result = run(
            data if isinstance(data, str) else as_lines(data), "--show", "9", *arguments, **options
        )
        assert isinstance(result, dict), result
        texts = [
            re.sub(r"<\|im_start\|>system\nYou are a help.*\n", "", x["text"])
            for x in result["shown"]
        ]
        return [text.replace("<|im_start|>", "<").replace("<|im_end|>", ">") for text in texts]

    return show


def prepared_by_trl(rows, tokenizer, for_the_assistant):
    options = {"max_length": None, "assistant_only_loss": for_the_assistant, "bf16": False}
    if (
        for_the_assistant and "conversations" in rows[0]
    ):  # it checks for messages before it converts
        rows = [trl.maybe_convert_to_chatml(json.loads(json.dumps(row))) for row in rows]
    trainer = trl.SFTTrainer(
        small(attention="eager", vocab_size=len(tokenizer)),
        trl.SFTConfig("trl", **QUIET, **options),
        train_dataset=datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
        processing_class=tokenizer,
    )
    return [(row["input_ids"], [-100, *row["labels"][1:]]) for row in trainer.train_dataset]


def read_by_the_trainer(rows, tokenizer, train_on):
    trainer = PackedTrainer(
        small(), arguments(), processing_class=tokenizer, capacity=2048, train_on=train_on
    )
    batches = [trainer.data_collator([row]) for row in rows]
    return [(batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) for batch in batches]


@pytest.mark.filterwarnings("ignore:so far")
@pytest.mark.parametrize("template", ["smollm2", "llama3_1", "qwen3"])
@pytest.mark.parametrize(
    ("form", "train_on"),
    [(form, "auto") for form in FORMS] + [(x, "assistant") for x in FORMS if "text" not in x],
)
def test_ids_and_labels_are_trls(run, template, form, train_on):
    rows = FORMS[form]
    expected = prepared_by_trl(rows, chats.tokenizer(template), train_on == "assistant")
    result = run(as_lines(rows), "--train-on", train_on, template=template)
    assert written() == expected == read_by_the_trainer(rows, chats.tokenizer(template), train_on)
    assert result["targets"] == sum(x != -100 for _, labels in expected for x in labels) > 0
    assert result["columns_left_out"] == []


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:so far")
@pytest.mark.parametrize("form", FORMS)
def test_ids_and_labels_are_trls_with_smollm2s_own_tokenizer(form):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for train_on in ["auto"] if "text" in form else ["auto", "assistant"]:
        expected = prepared_by_trl(FORMS[form], tokenizer, train_on == "assistant")
        assert read_by_the_trainer(FORMS[form], tokenizer, train_on) == expected


def test_every_template_trains_on_each_answer_once_and_on_nothing_else_that_was_said():
    said = [user("Q1."), assistant("A1."), user("Q2."), assistant("A2."), user("Q3.")]
    checked = []
    for path in sorted(chats.TEMPLATES.glob("*.jinja")):
        if path.stem.endswith("_training"):
            continue
        tokenizer = chats.tokenizer(path.stem)
        tokenizer.add_tokens(re.findall(r"<[^<>\s]+>|\[/?[A-Z_]+\]", tokenizer.chat_template))
        try:
            plain = tokenizer.apply_chat_template(said, tokenize=False)
        except Exception:
            continue  # it needs images, or arguments
        if "A1." in plain:
            ids, labels, _ = Encoder(tokenizer, "assistant")({"x": said}, Form("x"), path.stem)
            found = [re.findall(r"[QA]\d\.", tokenizer.decode(x)) for x in (ids, ids[labels >= 0])]
            assert found == [[x["content"] for x in said], ["A1.", "A2."]], path.stem
            checked.append(path.stem)
    assert len(checked) > 100


def test_a_template_with_markers_is_followed(show):
    save("{% for x in messages %}{{ x.role }}{% generation %}:{% endgeneration %}{% endfor %}", "t")
    assert show([{"messages": SHORT}], "--chat-template", "t", *FOR_THE_ASSISTANT) == [
        "user«:»assistant«:»"
    ]
    save(json.dumps({"chat_template": "{{ messages[1].content }}"}), "t.json")
    assert show([{"messages": SHORT}], "--chat-template", "t.json") == ["It« is 4.»"]


def test_a_template_that_always_prompts_is_not_trained_to(show):
    (text,) = show([{"messages": SHORT * 2}], *FOR_THE_ASSISTANT, template="llama3_1_v2")
    assert re.findall("«(.*?)»", text, re.DOTALL) == ["It is 4.<|eot_id|>"] * 2


def write_csv(name, rows, **options):
    with open(name, "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], **options)
        writer.writeheader()
        writer.writerows(rows)
    return name


@pytest.mark.parametrize("template", ["llama3_1", "qwen3"])
def test_every_way_to_store_a_chat_gives_the_same(run, template):
    other = {"type": "function", "function": {"name": "time", "arguments": {"content": 1}}}
    rows = [
        {"messages": WITH_A_CALL, "tools": TOOLS} | NO_THINKING,
        {"messages": [SHORT[0], assistant("", tool_calls=[other])], "tools": []} | NO_THINKING,
    ]
    run(as_lines(rows), template=template)
    expected = written()
    strings = [{key.title(): json.dumps(x) for key, x in row.items()} for row in rows]
    pq.write_table(pa.Table.from_pylist(rows), "structs")
    pq.write_table(pa.Table.from_pylist(strings), "strings")
    datasets.Dataset.from_list(rows, on_mixed_types="use_json").to_parquet("json")
    tables = write_csv("commas", strings), write_csv("tabs", strings, delimiter="\t")
    for name in ("structs", "strings", "json", *tables, as_lines(strings)):
        assert run(name, template=template)["columns_left_out"] == []
        assert written() == expected, name


def test_sharegpts_roles_are_the_templates(show):
    turns = {"human": "How cold is Oslo?", "function_call": json.dumps(CALL["function"])}
    turns |= {"observation": "3 degrees", "gpt": "It is 3 degrees."}
    chat = [{"from": role, "value": text} for role, text in turns.items()]
    given = show([{"conversations": chat, "system": "Be brief."}], template="qwen3")
    assert given == show([{"messages": [SYSTEM, *WITH_A_CALL[:4]]}], template="qwen3")


def test_other_spellings_of_a_message(show):
    chat = [{"id": 1, "Role": "User", "Content": "How cold is Oslo?"}]
    chat += [{"role": "assistant", "content": None, "function_call": CALL["function"]}]
    given = show([{"chat": json.dumps(chat)}], "--column", "chat", template="qwen3")
    assert given == show([{"messages": WITH_A_CALL[:2]}], template="qwen3")
    assert show([{"prompt": '[{"value": 3}] is ', "completion": "JSON"}])[0].startswith('[{"value"')


def test_alpaca_is_a_prompt_and_a_completion(show, run):
    rows = [{"instruction": "Add.", "input": x, "output": "4"} for x in ("2 + 2", "")]
    expected = [f"<user\nAdd.{x}>\n<assistant\n«4>\n»" for x in ("\n\n2 + 2", "")]
    assert show(rows) == show(write_csv("table", rows), "--column", "instruction") == expected
    pairs = [{"prompt": f"Add.{x}\n\n", "completion": "4"} for x in ("\n\n2 + 2", "")]
    assert show(rows, template=None) == show(pairs)
    with_text = [row | {"text": "rendered"} for row in rows]
    assert run(as_lines(with_text))["columns_left_out"] == ["input", "instruction", "output"]
    assert show(with_text, *FOR_THE_ASSISTANT) == expected
    (text,) = show([rows[1] | {"system": "S", "history": [["Q", "A"]]}])
    assert text == "<system\nS>\n<user\nQ>\n<assistant\nA>\n" + expected[1]


def test_flags_map_other_columns(show, run):
    rows = [{"Passage": "P", "Question": "Q", "Answer": 4, "id": 1}]
    assert "found passage, question, answer, id. Name yours with --prompt" in run(as_lines(rows))
    flags = ["--prompt-column", "passage", "--prompt-column", "Question"]
    assert show(rows, *flags, "--completion-column", "answer") == [
        "<user\nP\n\nQ>\n<assistant\n«4>\n»"
    ]
    assert "a column named reply" in run("data", *flags, "--completion-column", "reply")


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        (
            "a.txt",
            'Well, well, well.\r\n\r\n"No," she said.\r\n',
            ["Well, well, well.", '"No," she said.'],
        ),
        ("a.txt", "Speech, text, and more\nA, b, c\n", ["Speech, text, and more", "A, b, c"]),
        ("a.txt", "# Text\na\n", ["# Text", "a"]),
        ("a.tsv", "text\na, b\n", ["a, b"]),
        ("a.TXT", "[1] Notes\n1984\n", ["[1] Notes", "1984"]),
        ("a.txt", "1984\n{a}", ["1984", "{a}"]),
        ("a.txt", 'id;Text\n1;"a\nb"\n', ["a\nb"]),
        ("a.txt", '{"text": "a"}\n', ["a"]),
        ("a.jsonl", '"a, b"\n"c\\nd"\n', ["a, b", "c\nd"]),
        ("a", '"a"\n"b"\n', ["a", "b"]),
        ("a", '"text"\n"b"\n', ["b"]),
        ("a.json", '["a", "b"]', ["a", "b"]),
        ("a.csv", "messages\nsee you at 5\n", ["see you at 5"]),
    ],
)
def test_plain_text(show, name, content, texts):
    assert [re.sub("[«»>]", "", text) for text in show(save(content, name))] == texts


@pytest.mark.parametrize(
    ("template", "row", "counts"),
    [
        (
            "smollm2",
            {"messages": [SHORT[0], assistant(None, tool_calls=[CALL] * 2)], "tools": TOOLS},
            {"unrendered_tool_calls": 6, "unrendered_tools": 3},
        ),
        ("qwen3", {"messages": WITH_A_CALL, "tools": TOOLS}, {}),
        (
            "qwen3",
            {"messages": [{"role": "human", "content": "a"}, *SHORT]},
            {"unrendered_messages": 3},
        ),
        (
            "qwen3",
            {"messages": [user([{"type": "text", "text": "a"}]), SHORT[1]]},
            {"unrendered_messages": 3},
        ),
        ("qwen3", {"messages": [SHORT[0], assistant("a", weight=0)]}, {"turns_of_weight_0": 3}),
        (
            "smollm2",
            {"messages": [SHORT[0], {"role": "bot", "content": "a"}]},
            {"chats_with_no_answer": 3},
        ),
        ("smollm2", {"messages": REASONED[:4]}, {"unrendered_reasoning": 3}),
        (
            "llama3_1",
            {"messages": [SHORT[0], assistant("a", tool_calls=[CALL])]},
            {"unrendered_messages": 3},
        ),
        (
            "llama3_1",
            {"messages": [SHORT[0], assistant([{"type": "text", "text": "a"}])]},
            {"unrendered_messages": 3},
        ),
        ("smollm2", {"prompt": "a", "completion": json.dumps(SHORT)}, {"texts_that_hold_chats": 3}),
        ("glm4moe", {"messages": SHORT}, {"turns_with_no_end": 3}),
    ],
)
def test_what_a_template_leaves_out_is_counted_in_a_warning(run, template, row, counts):
    result = run(as_lines([row] * 3), *FOR_THE_ASSISTANT, template=template)
    assert result.items() >= counts.items()
    assert [int(re.search(r"\d", text)[0]) for text in result["warnings"]] == [*counts.values()]


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"text": "a"}, {"text": "\ud83d"}], [], "line 2: text holds a lone surrogate, '\\ud83d'"),
        ([{"messages": [user("\udc00")]}], [], "line 1: messages holds a lone surrogate"),
        ([{"messages": SHORT}, {"text": "a"}], [], "line 2: messages is missing"),
        ([{"messages": SHORT}, {"messages": "a"}], [], "line 2 is plain text, but data, line 1 is"),
        ([{"messages": str(SHORT)}], [], "line 1: messages is not valid JSON"),
        ([{"messages": json.dumps(SHORT)[:-5]}], [], "line 1: messages is not valid JSON"),
        ([{"messages": [{"speaker": "a"}]}], [], "message 0 of messages needs role and content"),
        ([{"messages": [SHORT[0], assistant(None)]}], [], "message 1 of messages has no content"),
        ([{"conversations": [{"from": "gpt", "text": "a"}]}], [], "has no content"),
        ([{"messages": SHORT, "text": "a"}], [], "text and messages could each be the document"),
        ([{"prompt": SHORT[:1], "completion": "a"}], [], "a completion of the same form"),
        (
            [{"messages": SHORT, "chat_template_kwargs": {"max_length": 2}}],
            [],
            "cannot set max_length",
        ),
        ([{"text": "a"}], FOR_THE_ASSISTANT, "line 1: this is plain text, which has no assistant"),
        ([{"text": "a"}], ["--chat-template", str(chats.TEMPLATES / "qwen3.jinja")], "not be used"),
        ([{"messages": SHORT}], ["--chat-template", __file__ + "x"], "test_chats.pyx"),
    ],
)
def test_a_bad_row_is_named(run, rows, flags, message):
    assert message in run(as_lines(rows), *flags)


def test_several_processes_write_what_one_does(run, monkeypatch):
    monkeypatch.setattr(corpus, "_BATCH_TOKENS", 200)
    rows = [{"messages": [user("a " * (index % 9)), assistant(str(index))]} for index in range(200)]
    results = []
    for processes in "12":
        results.append((run(as_lines(rows), "--num-proc", processes), pq.read_table("out")))
    assert results[0] == results[1]
    assert "line 201: messages is missing" in run(as_lines([*rows, {}]), "--num-proc", "2")
    assert not list(Path().glob(".out*"))


@pytest.mark.parametrize(
    "container",
    [
        list,
        datasets.Dataset.from_list,
        lambda x: datasets.Dataset.from_list(x).to_iterable_dataset(),
    ],
)
def test_the_trainer_trains_and_evaluates_on_chats(container):
    rows = [{"messages": x, "id": 1} for x in (SHORT, WITH_A_CALL, WITH_A_CALL)]
    tokenizer = chats.tokenizer()
    calls = watch(model := small(vocab_size=len(tokenizer)))
    options = {"processing_class": tokenizer, "train_on": "assistant", "capacity": 512}
    trainer = packed(model, container(rows), **options)
    with pytest.warns(
        UserWarning, match="(so far, .* 1|^the chat template leaves out 2) tool calls"
    ):
        trainer.train()
    with pytest.warns(UserWarning, match="tool calls"):
        trainer.evaluate(container(rows))
    for call in calls:
        targets = tokenizer.decode(call["labels"][call["labels"] >= 0]).split("<|im_end|>\n")
        assert sorted(filter(None, targets)) == ["It is 3 degrees."] * 2 + ["It is 4."] * 3
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"messages": SHORT}, {"processing_class": None}, "pass processing_class"),
        ({"messages": SHORT, "images": ["a.png"]}, {}, "a tokenizer would drop images"),
        ({"text": "a", "labels": [1]}, {}, "has labels but no input_ids"),
        (
            {"input_ids": [1, 2]},
            {"train_on": "assistant"},
            "cannot find the assistant in example 0",
        ),
    ],
)
def test_the_trainer_drops_nothing_of_a_row(row, options, message):
    with pytest.raises(ValueError, match=message):
        packed(data=[row], **{"processing_class": chats.tokenizer()} | options).train()


def test_ignoring_a_rows_own_labels_keeps_the_prompt_out_of_the_targets():
    row, options = (
        {"prompt": "What is", "completion": " 4"},
        {"processing_class": chats.tokenizer()},
    )
    plain = packed(data=[row], **options)
    ignoring = packed(data=[row | {"labels": 1}], ignore_columns=["labels"], **options)
    (expected,), (batch,) = plain.get_train_dataloader(), ignoring.get_train_dataloader()
    assert batch["labels"].tolist() == expected["labels"].tolist()


@pytest.mark.parametrize("container", [list, iter])
def test_a_template_with_a_date_resumes_on_another_day(container, monkeypatch):
    def run(year, checkpoint=None):
        clock = type("Clock", (), {"now": lambda: datetime.datetime(year, 1, 2)})
        monkeypatch.setattr("packattn.hf.trainer.datetime", clock)
        calls = watch(model := small(vocab_size=len(tokenizer)))
        args = arguments(
            max_steps=2, per_device_train_batch_size=1, save_strategy="steps", save_steps=1
        )
        data = container([{"messages": SHORT}] * 2)
        packed(model, data, args, processing_class=tokenizer, capacity=160).train(checkpoint)
        return [tokenizer.decode(call["input_ids"][0]) for call in calls]

    tokenizer = chats.tokenizer("llama3_2")
    _, second = run(2001)
    assert "02 Jan 2001" in second
    assert run(2002, "out/checkpoint-1") == [second]
