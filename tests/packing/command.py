"""A scratch folder for `packattn pack`, and what it wrote there."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest

DOCUMENTS = [[1, 2, 3], [4, 5, 6, 7, 8], [9, 10], [11, 12, 13, 14, 15, 16]]
JSON_LINES = "".join(json.dumps({"input_ids": ids}) + "\n" for ids in DOCUMENTS)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data.jsonl").write_text(JSON_LINES)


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
