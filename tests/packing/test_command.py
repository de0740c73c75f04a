import gzip
import io
import json
import os
import signal

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

from packattn.cli import main
from packattn.packing import Collator
from packattn.packing.files import parquet

DOCUMENTS = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10], [11, 12, 13, 14, 15, 16]]
JSON_LINES = "".join(json.dumps({"input_ids": ids}) + "\n" for ids in DOCUMENTS)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text(JSON_LINES)


@pytest.fixture
def report(capsys):
    def run(*arguments, capacity=8):
        status = main(["pack", *arguments, "--capacity", str(capacity), "--json", "--quiet"])
        captured = capsys.readouterr()
        return json.loads(captured.out) if status == 0 else captured.err

    return run


def save(content, name="data"):
    with open(name, "wb") as file:
        file.write(content if isinstance(content, bytes) else content.encode())
    return name


def written(folder="out"):
    """Each document's ids and labels, in the order of the input."""
    found = []
    for row in pq.read_table(folder).to_pylist():
        bounds = np.cumsum([0, *row["seq_lengths"]])
        for document, start, stop in zip(row["document_ids"], bounds, bounds[1:], strict=False):
            found.append((document, row["input_ids"][start:stop], row["labels"][start:stop]))
    return [entry[1:] for entry in sorted(found)]


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        "3\n5\n2\n6",
        "\ufeff3\r\n\r\n5\r\n 2 \r\n6.0\r\n\r\n",
        "3\r5\r2\r6.00E+00\r",
        "[3, 5, 2, 6]",
        "[\n 3,\n 5,\n 2,\n 6\n]\n",
        "length,count\n3,1\n5,1\n2,1\n6,1\n7,0\n",
        '\ufeffName; Length \r\n"a;b";3\r\n;\r\nb;5\r\nc;2\r\nd;6\r\n',
        "sep=;\nid;Num Tokens\n1;3\n2;5\n3;2\n4;6\n",
        "id\tlength\n1\t3\n2\t5\n3\t2\n4\t6\n".encode("utf-16"),
        'input_ids\n"[1, 2, 3]"\n[4 5 6 7 8]\n9 10\n"11,12,13,14,15,16"\n',
        "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace("input_ids", "Input_IDs"),
        "\n".join(map(json.dumps, DOCUMENTS)),
        json.dumps([{"input_ids": ids} for ids in DOCUMENTS], indent=2),
        gzip.compress(JSON_LINES.encode(), mtime=0),
        as_npy([3, 5, 2, 6]),
    ],
    ids=lambda content: ascii(content[:16]),
)
def test_files_as_people_save_them(report, content):
    result = report(save(content))
    assert (result["documents"], result["tokens"], result["max_length"]) == (4, 16, 6)
    assert (result["packs"], result["lower_bound"], result["padded_efficiency"]) == (2, 2, 0.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("3\n\n-5\n", "line 3: length must be a whole number from 0"),
        ("length\n1.000\n", "line 2: length must be a whole number"),
        ("length\n1,000\n", "line 2: 2 fields"),
        ("3,1\n5,2\n", "line 1: 2 fields"),
        ("id,length\na,3\nb,4\nTotal,7\n", "line 4: 'Total' looks like a sum"),
        ("length,count\n3\n", "line 2: count must be"),
        ("length,Length\n3,4\n", "line 1: two columns are named 'length'"),
        ('id,length\n"a,3\nb,4\n', "line 2: bad CSV"),
        ("id,size\n1,3\n", "found id, size. Name the right one with --column"),
        ('{"text": "a"}\n', "Text needs --tokenizer"),
        ('{"input_ids": [1]}\n{"input_ids": [1\n', "line 2: bad JSON"),
        ("[\n1,\n\n2 3]", "line 4: bad JSON"),
        ('{"input_ids": [1]}\n{"ids": [1]}\n', "line 2: input_ids is missing"),
        ('{"input_ids": [1, null]}\n', "line 1: input_ids must be a flat list of integers"),
        ('{"input_ids": [1, -2]}\n', "line 1: token ids must be from 0"),
        ('{"input_ids": [1, 2], "labels": [1]}\n', "line 1 has 2 input_ids"),
        (b"id,length\n\xe9,3\n", "line 2: this is not UTF-8"),
        (gzip.compress(JSON_LINES.encode(), mtime=0)[:-12], "cut short"),
        (b"PAR1 and no more", "not a whole Parquet file"),
        ("", "no documents"),
        ("9\n", "longer than the capacity of 8"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_a_bad_file_is_named_with_its_line(report, content, message):
    assert message in report(save(content))


def test_bad_options_are_refused_before_reading(report):
    assert "capacity must be at least 1, got 0" in report("absent", capacity=0)
    assert "--plot must end in" in report("absent", "--plot", "picture.doc")
    assert "absent" in report("absent")
    assert "no split 'train'" in report("data.jsonl", "--split", "train")
    assert "nothing for --out" in report(save("3\n"), "--out", "out")


def test_arrow_sources(report):
    data = datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "source": list("abcd")})
    data.to_parquet("data.parquet")
    data.save_to_disk("saved")
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk("splits")
    for source in (["data.parquet"], ["saved"], ["splits", "--split", "train"]):
        assert report(*source, "--out", "out", "--overwrite")["columns_left_out"] == ["source"]
        assert [ids for ids, _ in written()] == DOCUMENTS
    assert "choose one with --split" in report("splits")
    assert report("out", capacity=16)["documents"] == 4  # its own output is unpacked


def test_datasets_loads_the_output_in_several_files(report, monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_TOKENS", 4)
    monkeypatch.setattr(parquet, "_GROUPS_IN_A_FILE", 2)
    result = report("data.jsonl", "--out", "out", "--overlong", "split", capacity=4)
    assert len(os.listdir("out")) == 2
    data = datasets.load_dataset("out", split="train", cache_dir="cache")
    assert len(data) == result["packs"] == 4
    batch = Collator()(list(data))
    assert sorted(batch["input_ids"][0].tolist()) == list(range(1, 17))
    assert batch["labels"][0].tolist() == [label for row in data for label in row["labels"]]
    about = json.loads(pq.read_table("out").schema.metadata[b"packattn"])
    assert about == {"version": 1, "capacity": 4}


def test_masks_become_labels_and_lost_targets_are_counted(report):
    rows = [([1, 2, 3], [0, 0, 1]), ([4, 5, 6, 7, 8], [0, 0, 0, 0, 1]), ([9, 9], [0, 0])]
    text = "\n".join(json.dumps({"input_ids": ids, "completion_mask": m}) for ids, m in rows)
    result = report(save(text), "--out", "out", "--overlong", "truncate", capacity=4)
    assert [labels for _, labels in written()] == [[-100, -100, 3], [-100] * 4, [-100] * 2]
    assert (result["lost_tokens"], result["documents_truncated_to_no_target"]) == (1, 1)
    assert result["documents_with_no_target"] == 1


def test_empty_documents_are_counted_and_not_written(report):
    result = report(save("[[], [1, 2], []]"), "--out", "out", "--max-documents", "1")
    assert (result["empty_documents"], written()) == (2, [([1, 2], [-100, 2])])


def test_text_is_tokenised(report):
    from tests.hf.tiny import tokenizer

    words = tokenizer()
    words.save_pretrained("tokenizer")
    w1, w2, w3, user, assistant = words.encode("w1 w2 w3 user assistant")
    end = words.eos_token_id
    question, answer = {"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}
    chat = [user, w1, end, assistant, w2, end]
    for content, ids, labels in [
        ('Text;id\r\n"w1\nw2";1\r\n', [w1, w2, end], [-100, w2, end]),
        ({"prompt": "w1 w2", "completion": " w3"}, [w1, w2, w3, end], [-100, -100, w3, end]),
        ({"messages": [question, answer]}, chat, [-100, *chat[1:]]),
        ({"prompt": [question], "completion": [answer]}, chat, [-100] * 4 + [w2, end]),
    ]:
        name = save(content if isinstance(content, str) else json.dumps(content))
        result = report(name, "--tokenizer", "tokenizer", "--out", "out", "--overwrite")
        assert (result["tokens"], written()) == (len(ids), [(ids, labels)])
    assert "line 1: a prompt needs" in report(save('{"prompt": "w1"}'), "--tokenizer", "tokenizer")


def test_nothing_is_overwritten_unasked(report, tmp_path):
    report("data.jsonl", "--out", "out", "--plot", "packs.png")
    assert (tmp_path / "packs.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in report("data.jsonl", "--out", "out")
    assert "--overwrite" in report("data.jsonl", "--plot", "packs.png")
    assert "must lie outside" in report("out", "--out", "out", "--overwrite")
    save("mine", "out/notes.txt")
    assert "other than earlier packs" in report("data.jsonl", "--out", "out", "--overwrite")
    assert (tmp_path / "out/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "derive"),
    [
        ("sample.parquet", lambda table: table[:1]),
        ("test-00000-of-00001.parquet", lambda table: table[:1]),
        ("train-00001-of-00002.parquet", lambda table: table[:1]),
        ("train-00000-of-00001.parquet", lambda table: table.append_column("score", table[0])),
    ],
)
def test_a_file_derived_from_the_packs_is_not_overwritten(report, name, derive):
    report("data.jsonl", "--out", "out")
    derived = derive(pq.read_table("out"))
    assert b"packattn" in derived.schema.metadata
    pq.write_table(derived, f"out/{name}")
    assert "other than earlier packs" in report("data.jsonl", "--out", "out", "--overwrite")
    assert pq.read_table(f"out/{name}").equals(derived)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_leaves_things_as_they_were(report, monkeypatch, number):
    report("data.jsonl", "--out", "out")
    before, write = written(), parquet.write_parquet

    def interrupted(folder, corpus, packs, _):
        write(folder, corpus, packs, lambda _: signal.raise_signal(number))

    monkeypatch.setattr(parquet, "write_parquet", interrupted)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        status = main(["pack", save("[[1]]"), "--capacity", "8", "--out", "out", "--overwrite"])
    except SystemExit as stop:
        status = stop.code
    finally:
        signal.signal(signal.SIGINT, handler)
    assert status == 128 + number
    assert (written(), sorted(os.listdir())) == (before, ["data", "data.jsonl", "out"])


def test_the_report_in_words_with_progress(capsys):
    assert main(["pack", "data.jsonl", "--capacity", "5", "--overlong", "drop"]) == 0
    captured = capsys.readouterr()
    assert "2 packs of 5, 0.00% padding" in captured.out
    assert "1 documents, 6 tokens" in captured.out
    assert "Reading: 4 rows" in captured.err
