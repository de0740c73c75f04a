"""A file that a release stored keeps opening, whole and with the same values."""

import json
import pickle
import shutil
import sys
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch

import packattn
from bench import counts_plot
from packattn.backends import BACKENDS, gpu, tuning
from packattn.backends.cuda import extension
from packattn.bench import plot, results, table
from packattn.cli import main
from packattn.packing import Collator, PackedBatchSampler

PACK_OPTIONS = ["--capacity", "8", "--overlong", "split", "--json", "--quiet"]


def read_json(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("algorithm", ["best", "lpfhp", "spfhp", "sequential"])
def test_a_sampler_resumes_with_the_same_batches(release, algorithm):
    saved = read_json(release / "sampler-states.json")[algorithm]
    sampler = PackedBatchSampler(**saved["arguments"])
    sampler.load_state_dict(saved["state"])
    assert sampler.state_dict().items() >= saved["state"].items()
    assert list(sampler) == saved["remaining_batches"] != []


@pytest.mark.parametrize("algorithm", ["best", "lpfhp", "spfhp", "sequential"])
def test_a_sampler_resumes_on_another_number_of_ranks(release, algorithm):
    saved = read_json(release / "sampler-states.json")[algorithm]

    def remaining(ranks):
        for rank in range(ranks):
            sampler = PackedBatchSampler(**saved["arguments"] | {"rank": rank, "world_size": ranks})
            sampler.load_state_dict(saved["state"])
            yield from (document for batch in sampler for document in batch)

    assert sorted(remaining(3)) == sorted(remaining(1)) == sorted(remaining(2)) != []


def test_packed_parquet_collates_to_the_documents_that_were_packed(release):
    lines = (release / "documents.jsonl").read_text().splitlines()
    documents = [json.loads(line) for line in lines]
    rows = pq.read_table(release / "packed").to_pylist()
    batch = Collator()(rows)
    owners = torch.tensor([owner for row in rows for owner in row["document_ids"]])
    owners = owners[batch["seq_idx"]]
    for index, document in enumerate(documents):
        assert sorted(batch["input_ids"][owners == index].tolist()) == document["input_ids"]
    unmasked = [
        token
        for document in documents
        for token, is_target in zip(document["input_ids"], document["loss_mask"], strict=True)
        if is_target
    ]
    is_target = torch.isin(batch["input_ids"], torch.tensor(unmasked)) & (batch["position_ids"] > 0)
    assert torch.equal(batch["labels"], batch["input_ids"].where(is_target, -100))


def test_packattn_pack_reads_packed_parquet(release, capsys):
    assert main(["pack", str(release / "packed"), *PACK_OPTIONS]) == 0
    report, stored = json.loads(capsys.readouterr().out), read_json(release / "pack-report.json")
    assert (report["documents"], report["tokens"]) == (stored["padded_rows"], stored["tokens"])


def test_packattn_pack_overwrites_it_with_the_same_packs_and_report(release, tmp_path, capsys):
    out = shutil.copytree(release / "packed", tmp_path / "packed")
    options = [*PACK_OPTIONS, "--out", str(out), "--overwrite"]
    assert main(["pack", str(release / "documents.jsonl"), *options]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report.items() >= read_json(release / "pack-report.json").items()
    stored, written = pq.read_table(release / "packed"), pq.read_table(out)
    assert written.select(stored.column_names).equals(stored, check_metadata=True)


@pytest.fixture
def a100(release, monkeypatch):
    """A GPU with the release's tuning file, whose backends only say that they were chosen."""
    model = gpu.Gpu("NVIDIA A100-SXM4-80GB", "sm_80", 108, 166_912)
    stored = read_json(release / "cache/packattn/tuned/nvidia-a100-sxm4-80gb.json")
    kernels = SimpleNamespace(SOURCE_DIGEST=stored["kernels"], INDEX_LIMIT=2**30)
    monkeypatch.setenv("XDG_CACHE_HOME", str(release / "cache"))
    monkeypatch.setattr(gpu.driver, "describe", lambda device: model)
    monkeypatch.setattr(extension, "why_missing", lambda: None)
    monkeypatch.setattr(extension, "load", lambda: kernels)
    chosen = []
    for name in ("cuda", "triton"):

        def forward(call, name=name):
            chosen.append(name)
            return BACKENDS["torch"].forward(call)

        monkeypatch.setattr(BACKENDS[name], "why_unusable", lambda device: None)
        monkeypatch.setattr(BACKENDS[name], "forward", forward)

    def auto_backend(dtype, head_dim, group):
        q, k = (torch.zeros(4, heads, head_dim, dtype=dtype) for heads in (group, 1))
        packattn.attention(q, k, k, [0, 4])
        return chosen.pop()

    tuning.load.cache_clear()
    yield SimpleNamespace(kernels=kernels, auto_backend=auto_backend)
    tuning.load.cache_clear()


@pytest.mark.filterwarnings("error:packattn is ignoring")
def test_auto_follows_a_tuning_file_for_the_same_kernels(a100):
    on_cuda = {
        (dtype, head_dim, group)
        for dtype in (torch.bfloat16, torch.float16)
        for head_dim in (64, 128)
        for group in (1, 4)
        if a100.auto_backend(dtype, head_dim, group) == "cuda"
    }
    assert on_cuda == {(torch.bfloat16, 64, 4), (torch.float16, 128, 1)}


def test_a_tuning_file_for_other_kernels_gives_a_warning(a100):
    stored, a100.kernels.SOURCE_DIGEST = a100.kernels.SOURCE_DIGEST, "other"
    with pytest.warns(RuntimeWarning, match=f"{stored}.*Run `packattn tune` again"):
        assert a100.auto_backend(torch.bfloat16, 64, 4) == "triton"


def test_benchmark_results_give_their_tables_and_plot(release, tmp_path):
    result, stored = results.read(release / "bench.json"), read_json(release / "bench.json")
    assert result == stored
    assert stored["commit"] in results.describe(result)
    for case in result["cases"]:
        lines = table.case_table(case).splitlines()
        for name in ("packattn-torch", "sdpa-padded"):
            figures = case["contenders"][name]
            (line,) = [line for line in lines if name in line]
            assert table.figure(figures["forward"]["median"] * 1e3) in line
            assert table.figure(figures["tokens_per_second"]) in line
        ours, peer = (case["contenders"][n]["seconds"] for n in ("packattn-torch", "sdpa-padded"))
        assert f"{peer / ours:.2f}" in table.summary([case])
    assert "packattn-triton: unavailable: it needs a GPU" in table.absences(result["cases"])
    plot.draw(result, tmp_path / "plot.svg")
    assert all(word in (tmp_path / "plot.svg").read_text() for word in ("sst2", "sdpa-padded"))


def test_counts_give_their_plot(release, tmp_path, monkeypatch):
    picture = tmp_path / "counts.svg"
    monkeypatch.setattr(sys, "argv", ["counts_plot", str(release / "counts.json"), str(picture)])
    with counts_plot.matplotlib.rc_context():
        counts_plot.main()
    cases = read_json(release / "counts.json")["cases"]
    assert [case["workload"] for case in cases if case["workload"] not in picture.read_text()] == []


@pytest.mark.parametrize(
    ("name", "lengths", "position_ids", "mask"),
    [
        (
            "plain",
            [3, 0, 5],
            [0, 1, 2, 0, 1, 2, 3, 4],
            "x....... xx...... xxx..... ...x.... ...xx... ...xxx.. ...xxxx. ...xxxxx",
        ),
        (
            "padded",
            [2, 0, 3],
            [[0, 1, 0, 0], [0, 0, 1, 2]],
            "x....... xx...... ........ ........ ........ .....x.. .....xx. .....xxx",
        ),
        (
            "shared prefixes",
            [3, 2, 1, 1, 1],
            [0, 1, 2, 3, 4, 3, 0, 1],
            "x....... xx...... xxx..... xxxx.... xxxxx... xxx..x.. ......x. ......xx",
        ),
    ],
    ids=["plain", "padded", "shared prefixes"],
)
def test_a_pickled_layout_shows_each_query_the_same_keys(
    release, name, lengths, position_ids, mask
):
    layout = pickle.loads((release / "layouts.pickle").read_bytes())[name]
    assert (layout.lengths.tolist(), layout.position_ids().tolist()) == (lengths, position_ids)
    q, one_hot = torch.zeros(8, 1, 8), torch.eye(8)[:, None]
    p = packattn.attention(q, q, one_hot, layout)[:, 0]
    assert ["".join("x" if seen else "." for seen in row) for row in p] == mask.split()


def test_an_exported_program_gives_attention_and_its_gradients(release):
    try:
        torch.export.load(release / "exported-control.pt2").module()
    except Exception as error:
        pytest.skip(f"this torch cannot load that release's programs, packattn aside: {error}")
    program = torch.export.load(release / "exported-attention.pt2")
    (q, k, v, _, sinks), _ = program.example_inputs
    cu_seqlens = torch.tensor([0, 7, 11])  # not those that it was traced with
    inputs = [x.requires_grad_() for x in (q, k, v, sinks)]
    out = program.module()(q, k, v, cu_seqlens, sinks)
    options = {"window": (3, 0), "softcap": 2.0, "sinks": sinks}
    expected = packattn.reference_attention(q, k, v, cu_seqlens, **options)
    torch.testing.assert_close(out, expected)
    gradients = (torch.autograd.grad(x.square().sum(), inputs) for x in (out, expected))
    torch.testing.assert_close(*gradients)
