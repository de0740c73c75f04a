"""Files and folders as people save them give a clean file's result, or name the cause."""

import bz2
import gzip
import io
import json
import lzma
import re
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from packattn.packing import pack
from packattn.packing.files.histogram import read_histogram
from tests.packing.command import DOCUMENTS, JSON_LINES, in_a_scratch_folder, save, written  # noqa: F401


def saved_by(write, *arguments, **options):
    write(file := io.BytesIO(), *arguments, **options)
    return file.getvalue()


def damaged(data):
    return data[:12] + b"\xff" * 8 + data[20:]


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
        bz2.compress(JSON_LINES.encode()),
        lzma.compress(JSON_LINES.encode()),
        pa.compress(JSON_LINES.encode(), "zstd", asbytes=True),
        JSON_LINES.encode("utf-16-be"),
        JSON_LINES.replace("\n{", "\n\ufeff{"),
        saved_by(np.save, [3, 5, 2, 6]),
        saved_by(np.savetxt, [3, 5, 2, 6]),
        saved_by(np.savetxt, [3, 5, 2, 6], fmt="%f", header="length"),
        '{"lengths": [3, 5, 2, 6]}',
        'length, name\n3, "a, b"\n5, c\n2, d\n6, e\n',
        json.dumps({"Lengths": [3, 5, 2, 6, 7], "Counts": [1, 1, 1, 1, 0]}, indent=1),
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
        (damaged(gzip.compress(JSON_LINES.encode(), mtime=0)), "data, line 1: it is damaged"),
        (damaged(lzma.compress(JSON_LINES.encode())), "data, line 1: it is damaged"),
        (saved_by(np.save, [3, 5])[:-3], "data is not a whole array"),
        (b"3\n" * 9000 + b"\xe9\n", "line 9001: this is not UTF-8"),
        (JSON_LINES + "[" * 100_000 + "]" * 100_000, "line 5: the JSON is nested over the limit"),
        ('{"a": ' * 101 + "1" + "}" * 101, "line 1: the JSON is nested over the limit of 100"),
        ("[" + "1" * 5000 + "]", "line 1: bad JSON"),
        ("length,count\n3,2000000000\n", "line 2: 2,000,000,000 documents, over the limit"),
        ("length,count\n" + "3,150000000\n" * 2, "300,000,000 documents by now, over the limit"),
        ('length\ttext\n3\t"a\n4\tb\n5\tc"\n', "line 2: a quote that opens here closes on line 4"),
        ("Survey\nid,length\na,3\n", "line 2: 2 fields, where the columns are survey"),
        ("Survey,\nid,length\na,3\n", "Any header must be the file's first line"),
        ('{"lengths": [3, 5], "counts": [1]}', "2 in lengths, but 1 in counts"),
        ('{"input_ids": [1, 2], "seq_idx": [0, 1], "seq_lengths": [2]}', "different documents"),
        ("", "no documents"),
        ("9\n", "longer than the capacity of 8"),
    ],
    ids=lambda value: ascii(value[:16]),
)
def test_a_bad_file_is_named_with_its_line(report, content, message):
    assert message in report(save(content))


@pytest.mark.parametrize("header", ["length,counts", "Length;Frequency"])
def test_a_histogram_under_another_header(report, header):
    rows = "\n12,1000\n250,500\n".replace(",", header[6])
    assert report(save(header + rows), capacity=256)["documents"] == 1500


def test_a_column_that_is_not_read_is_named(report):
    assert report(save("id,length,frequency\na,3,9\n"))["columns_left_out"] == ["frequency", "id"]
    assert report(save("length,n\n3,9\n"))["columns_left_out"] == ["n"]
    with pytest.warns(UserWarning, match="not read: n"):
        read_histogram(Path("data"))


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("12,100\n250,5\n", {12: 100, 250: 5}),
        ("12;100\n", {12: 100}),
        ("7\n12\t3\n", {7: 1, 12: 3}),
        ("length,count\n1,200\n7\n5,2000000000", {1: 200, 7: 1, 5: 2_000_000_000}),
        ("812\n1,200\n", "line 2: 1,200 may be one number"),
        (JSON_LINES, {3: 1, 5: 1, 2: 1, 6: 1}),
        ("812\n1,024\n2,048\n", "line 2: 1,024 may be one number"),
        ("1,024\n2,048\n", "line 1: 1,024 may be one number"),
        ("812\n1,024,000\n", "line 2: 3 fields"),
        ("[[12, 1000], [250, 500]]", "holds pairs"),
        ('{"text": "a"}', "found text. Give lengths"),
    ],
)
def test_the_benchmarks_lengths(content, expected):
    if isinstance(expected, dict):
        assert read_histogram(Path(save(content))) == expected
    else:
        with pytest.raises(ValueError, match=expected):
            read_histogram(Path(save(content)))


@pytest.mark.parametrize(
    "marks",
    [
        {"position_ids": [0, 1, 2, 0, 1]},
        {"position_ids": [2, 3, 4, 2, 3]},
        {"seq_idx": [0, 0, 0, 1, 1]},
        {"cu_seqlens": [0, 3, 5, 5], "seq_lengths": [3, 2]},
        {
            "input_ids": [0, 1, 2, 3, 4, 5],
            "attention_mask": "0 1 1 1 1 1",
            "position_ids": "1 0 1 2 0 1",
        },
    ],
    ids=lambda marks: "+".join(marks),
)
def test_a_row_that_is_already_packed_holds_two_documents(report, marks):
    report(save(json.dumps({"input_ids": [1, 2, 3, 4, 5]} | marks)), "--out", "out")
    assert written() == [([1, 2, 3], [-100, 2, 3]), ([4, 5], [-100, 5])]


def test_a_length_that_would_split_into_too_many_is_refused(report):
    assert "line 1: length must be a whole number from 0 to 100,000,000" in report(
        save("2000000000"), "--overlong", "split"
    )
    with pytest.raises(ValueError, match="250,000,000 documents, over the limit of 200,000,000"):
        pack([2_000_000_000], 8, overlong="split")


def test_a_quoted_text_of_several_lines_in_a_tsv(report):
    assert report(save('length\tcode\n3\t"if a:\n\tb"\n5\t"c\nd"\n'))["documents"] == 2


def test_rows_that_may_have_merged_are_named(report):
    (warning,) = report(save('length\ttext\n3\t"a\n\tb\n5\tc"\n'))["warnings"]
    assert "line 2: a quote that opens here closes on line 4" in warning


def write_splits(pattern, write):
    for split, rows in {"train": DOCUMENTS, "test": [[7]]}.items():
        (path := Path("folder", pattern.format(split))).parent.mkdir(parents=True, exist_ok=True)
        getattr(datasets.Dataset.from_dict({"input_ids": rows}), write)(path)


@pytest.mark.parametrize(
    ("pattern", "write"),
    [
        ("{}-00000-of-00001.parquet", "to_parquet"),
        ("sft_{}.parquet", "to_parquet"),
        ("data/{}-00000-of-00001.parquet", "to_parquet"),
        ("{}/part.jsonl", "to_json"),
        ("{}.csv", "to_csv"),
        ("{}set.jsonl", "to_json"),
        ("{}_sft-00000-of-00001.parquet", "to_parquet"),
    ],
)
def test_a_folder_gives_one_split(report, pattern, write):
    write_splits(pattern, write)
    (warning,) = report("folder", "--out", "out")["warnings"]
    assert re.search("reading train(_sft)? alone", warning)
    assert [ids for ids, _ in written()] == DOCUMENTS
    assert report("folder", "--split", "test_sft" if "_sft" in pattern else "test")["tokens"] == 1
    assert "no split 'dev', only" in report("folder", "--split", "dev")


def test_no_file_is_passed_over_without_a_word(report):
    Path("folder").mkdir()
    for name in ("a", "b"):
        pq.write_table(pa.table({"input_ids": DOCUMENTS}), f"folder/{name}.parquet")
    for name in ("eval_results.json", "more.jsonl", "README.md", ".hidden"):
        save(JSON_LINES, f"folder/{name}")
    result = report("folder", save("", "empty"))
    assert result["documents"] == 8
    assert result["warnings"] == [
        "folder: not read: eval_results.json, more.jsonl",
        "empty holds no rows",
    ]
    names = [save(JSON_LINES, name) for name in ("train.jsonl", "test.jsonl")]
    assert "test.jsonl is read with train.jsonl" in report(*names)["warnings"][0]


def test_a_folder_of_one_split_or_with_a_stale_card_opens(report):
    write_splits("{}.parquet", "to_parquet")
    splits = [{"split": split, "path": f"{split}.parquet"} for split in ("train", "test")]
    card = json.dumps([{"config_name": "default", "data_files": splits}])
    save(f"---\nconfigs: {card}\n---\n".replace('"data_files":', "data_files:"), "folder/README.md")
    shutil.move("folder/train.parquet", "folder/notes.txt")
    result = report("folder")
    assert (result["tokens"], "card is not followed" in result["warnings"][0]) == (1, True)


@pytest.mark.parametrize("positions", [[0, 1, 50], [[0, 1, 2]] * 3])
def test_positions_that_the_packs_would_not_keep_are_named(report, positions):
    result = report(save(json.dumps({"input_ids": [1, 2, 3], "position_ids": positions})))
    assert (result["documents"], result["columns_left_out"]) == (1, ["position_ids"])


def test_saved_data_sets(report):
    data = datasets.Dataset.from_dict({"input_ids": DOCUMENTS, "source": list("abcd")})
    data.to_parquet("data.parquet")
    pyarrow.feather.write_feather(data.data.table, "data.arrow")
    data.save_to_disk("saved")
    datasets.DatasetDict(train=data, test=data.select([0])).save_to_disk("splits")
    datasets.DatasetDict(a=data, b=data).save_to_disk("unnamed")
    for source in ("data.parquet", "data.arrow", "saved", *Path("saved").glob("*.arrow"), "splits"):
        assert report(str(source), "--out", "out", "--overwrite")["columns_left_out"] == ["source"]
        assert [ids for ids, _ in written()] == DOCUMENTS
    assert "splits a, b; choose one with --split" in report("unnamed")
    assert report("out", capacity=16)["documents"] == 4  # its own output is unpacked


@pytest.mark.parametrize("name", ["folder", "owner/set"])
def test_subsets_of_a_folder_and_of_a_data_set_on_the_hub(report, monkeypatch, name):
    write_splits("a/{}.jsonl", "to_json")
    save('{"input_ids": [1, 2]}', "folder/b.jsonl")
    splits = [{"split": split, "path": f"a/{split}.jsonl"} for split in ("train", "test")]
    configs = [
        {"config_name": "a", "default": True, "data_files": splits},
        {"config_name": "b", "data_files": "b.jsonl"},
    ]
    save(f"---\nconfigs: {json.dumps(configs)}\n---\n", "folder/README.md")
    load, hub = datasets.load_dataset_builder, {"owner/set": "folder"}
    files = ["README.md", "a/test.jsonl", "a/train.jsonl", "b.jsonl"]

    def builder(location, subset):
        found = load(hub.get(location, location), subset)
        for urls in found.config.data_files.values() if location in hub else ():
            urls[:] = [re.sub(".*/folder/", f"hf://datasets/{location}@0a/", url) for url in urls]
        return found

    monkeypatch.setattr(datasets, "load_dataset_builder", builder)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda x, y, **_: Path(hub[x], y))
    result = report(name)
    assert (result["tokens"], "subset a, and not b" in result["warnings"][0]) == (16, True)
    assert report(name, "--split", "test")["tokens"] == 1
    assert report(name, "--subset", "b")["tokens"] == 2
    assert "'c' not found" in report(name, "--subset", "c")
    assert "does not exist" in report("owner/set.jsonl")


def test_a_report_on_lengths_needs_no_extra():
    script = f"""
import sys
sys.path.append({str(Path(__file__).parents[2])!r})
sys.modules.update(dict.fromkeys(["datasets", "pyarrow", "scipy", "tqdm", "transformers"]))
from packattn.cli import main
assert main(["pack", "data", "--capacity", "8"]) == 0
assert main(["pack", "data.jsonl", "--capacity", "8", "--out", "out"]) == 2
"""
    save("3\n5\n")
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert "1 packs of 8" in done.stdout
    assert "--out needs pyarrow: install it, or the `data` extra" in done.stderr
