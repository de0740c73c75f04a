import json
import multiprocessing
import os
import signal

import datasets
import numpy as np
import pyarrow.parquet as pq
import pytest

from packattn.cli import main
from packattn.packing import Collator, pack
from packattn.packing.files import parquet, plot
from packattn.packing.files.staging import clear_abandoned, staged
from tests.packing.command import DOCUMENTS, in_a_scratch_folder, save, written  # noqa: F401


def test_bad_options_are_refused_before_reading(report):
    assert "capacity must be at least 1, got 0" in report("absent", capacity=0)
    assert "--plot must end in" in report("absent", "--plot", "picture.doc")
    assert "absent" in report("absent")
    assert "no split 'train'" in report("data.jsonl", "--split", "train")
    assert "--train-on applies to text" in report("absent", "--train-on", "assistant")
    assert "go together" in report("absent", "--tokenizer", "absent", "--prompt-column", "a")
    assert "--num-proc must be at least 1" in report("absent", "--num-proc", "0")
    assert "nothing for --out" in report(save("3\n"), "--out", "out")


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


def test_the_report_counts_the_targets_that_are_written(report):
    for overlong, targets in {"drop": 3, "truncate": 9, "split": 10}.items():
        result = report("data.jsonl", "--overlong", overlong, "--out", overlong, capacity=4)
        labels = [label for _, labels in written(overlong) for label in labels]
        assert result["targets"] == targets == len(labels) - labels.count(-100)


def test_show_marks_the_ids_that_are_trained_on(capsys):
    save('{"input_ids": [1, 2, 3, 4, 5], "loss_mask": [1, 1, 0, 1, 1]}\n' * 3)
    assert main(["pack", "data", "--capacity", "4", "--overlong", "truncate", "--show", "2"]) == 0
    shown = "data, line {}: 5 tokens, over the capacity of 4; 2 «targets»\n1 «2» 3 «4» 5\n\n"
    assert capsys.readouterr().out.startswith(shown.format(1) + shown.format(2) + "Documents")


@pytest.mark.parametrize("documents", [10, 5000])
def test_the_plot_has_one_scale(documents):
    packs = pack(np.random.default_rng(0).integers(1, 30, documents), 64)
    padded, packed = plot.draw(packs).axes
    assert (padded.get_xlim(), padded.get_ylim()) == (packed.get_xlim(), packed.get_ylim())
    for axes, rows in ((padded, documents), (packed, len(packs))):
        room, *bars = (
            np.ptp(path.vertices, axis=0).prod() for x in axes.collections for path in x.get_paths()
        )
        assert room == rows * 64
        assert sum(bars) == pytest.approx(packs.tokens, rel=0.02)


def test_a_rerun_clears_the_scratch_folder_of_a_killed_run(report, tmp_path):
    report("data.jsonl", "--out", "out")
    before = written()

    def run_and_die(started):
        with staged(tmp_path / "out") as new:
            (tmp_path / "out").rename(new.with_name("old"))  # as between the two renames
            started.set()
            signal.pause()

    context = multiprocessing.get_context("fork")
    process = context.Process(target=run_and_die, args=(started := context.Event(),))
    process.start()
    assert started.wait(60)
    clear_abandoned(tmp_path / "out")
    assert len(list(tmp_path.glob(".out*"))) == 1  # a run that is alive keeps its folder
    process.kill()
    process.join()
    assert "holds earlier packs" in report("data.jsonl", "--out", "out")
    assert (written(), sorted(os.listdir())) == (before, ["data.jsonl", "out"])


def test_the_report_in_words_with_progress(capsys):
    assert main(["pack", "data.jsonl", "--capacity", "5", "--overlong", "drop"]) == 0
    captured = capsys.readouterr()
    assert "2 packs of 5, 0.00% padding" in captured.out
    assert "1 documents, 6 tokens" in captured.out
    assert "Reading: 4 rows" in captured.err
