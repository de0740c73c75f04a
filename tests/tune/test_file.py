"""The file that `packattn tune` saves, and what `auto` and `triton` make of it."""

import json
import threading
import warnings

import pytest
import torch

from packattn import Layout, backends
from packattn.arguments import build_call
from packattn.backends import cuda, gpu, triton, tuning
from packattn.backends.triton import launch
from packattn.backends.triton.tiles import alternatives, default_tiles
from packattn.backends.tuning import KEYS, Choice, TuningKey
from packattn.cli import main

KEY = TuningKey(torch.bfloat16, 64, gqa=True)
DEFAULTS = default_tiles("sm_80", 64)
TUNED = DEFAULTS._replace(forward=alternatives(DEFAULTS.forward)[0])
EVERYTHING = Choice(frozenset(KEYS), {64: TUNED})


def auto(key=KEY, **options):
    """The backend that a new process would take."""
    tuning.load.cache_clear()
    q, k = (torch.zeros(4, heads, key.head_dim, dtype=key.dtype) for heads in (1 + key.gqa, 1))
    return backends.choose(build_call(q, k, k, [0, 4], **options))


def test_auto_takes_cuda_only_for_the_keys_that_it_won(a100):
    assert auto() is triton
    tuning.save(a100, Choice([KEY]), {})
    assert [key for key in KEYS if auto(key) is cuda] == [KEY]
    assert auto(softcap=1.0) is cuda
    assert auto(dropout_p=0.1) is triton


def test_each_model_has_its_own_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    a30 = gpu.Gpu("NVIDIA A30", "sm_80", multiprocessors=56, shared_memory=166_912)
    assert tuning.user_file(a30) == tmp_path / "packattn/tuned/nvidia-a30.json"


def test_a_result_in_the_repository_counts_until_the_user_has_one(a100):
    tuning.save(a100, EVERYTHING, {}).parent.rename(tuning.KEPT)
    assert auto() is cuda
    tuning.save(a100, Choice(), {})
    assert auto() is triton


def test_a_result_does_not_outlive_the_extension(a100, monkeypatch):
    tuning.save(a100, EVERYTHING, {})
    assert auto() is cuda
    with monkeypatch.context() as patch:
        patch.setattr(cuda.extension, "why_missing", lambda: "its kernels are not built")
        assert auto() is triton
        assert tuning.load(a100) == EVERYTHING._replace(cuda=frozenset())


def test_saved_tiles_serve_their_head_dim_in_16_bits_whatever_the_pack(a100):
    def forward_tile(dtype, head_dim, lengths=(30, 30, 40)):
        x = torch.empty(sum(lengths), 2, head_dim, dtype=dtype)
        call = build_call(x, x, x, Layout.from_lengths(lengths))
        return launch._setup(call, x.device).grids[-1].kernel.tile

    tuning.save(a100, Choice(tiles={64: TUNED}), {})
    assert forward_tile(torch.bfloat16, 64) == TUNED.forward != DEFAULTS.forward
    assert forward_tile(torch.float16, 64, lengths=[100_000]) == TUNED.forward
    for dtype, head_dim in (torch.float32, 64), (torch.bfloat16, 48), (torch.bfloat16, 128):
        defaults = default_tiles("sm_80", head_dim, element_size=dtype.itemsize)
        assert forward_tile(dtype, head_dim) == defaults.forward


def test_a_file_with_no_tiles_as_the_first_release_wrote_it(a100):
    record = {"format": "packattn-tuning", "version": 1, "gpu": a100.name, "arch": "sm_80"}
    record |= {"kernels": cuda.extension.load().SOURCE_DIGEST, "evidence": {}}
    record["cuda"] = ["bfloat16, head size 64, grouped heads"]
    tuning.save(a100, Choice(), {}).write_text(json.dumps(record))
    assert tuning.load(a100) == Choice({KEY})


def test_tiles_are_stored_by_kernel_as_rows_of_six_numbers(a100):
    stored = json.loads(tuning.save(a100, EVERYTHING, {}).read_text())
    assert stored["triton_tiles"] == {
        "64": {
            "short_forward": [32, 32, 32, 2, 3, 0],
            "short_backward": [32, 32, 32, 2, 3, 0],
            "forward": [128, 64, 64, 8, 3, 0],
            "backward": [64, 32, 64, 4, 3, 64],
        }
    }


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields).encode()


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[: len(text) // 2],
    "binary": lambda text: b"\xff\xfe\x00\x9f\x80",
    "deep": lambda text: b"[" * 100_000,
    "a list": lambda text: b"[]",
    "no list of keys": edited(cuda=7),
    "a later version": edited(version=tuning.VERSION + 1),
    "other kernels": edited(kernels="0" * 16),
    "another Triton": edited(triton_kernels="0" * 16),
    "no sets of tiles": edited(triton_tiles=[7]),
    "half a set of tiles": edited(triton_tiles={"64": {"forward": TUNED.forward}}),
    "tiles that were never tried": edited(
        triton_tiles={"64": TUNED._replace(forward=TUNED.forward._replace(block_n=48))._asdict()}
    ),
    "another model": edited(gpu="NVIDIA A30"),
    "another architecture": edited(arch="sm_86"),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_a_file_that_cannot_be_used_costs_one_warning(a100, damage):
    path = tuning.save(a100, EVERYTHING, {})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.warns(RuntimeWarning, match="Run `packattn tune` again") as caught:
        assert (auto(), tuning.load(a100)) == (triton, Choice())
    assert len(caught) == 1


def test_a_directory_in_the_files_place(a100, capsys):
    tuning.user_file(a100).mkdir(parents=True)
    with pytest.warns(RuntimeWarning, match="ignoring"):
        assert auto() is triton
    assert main(["tune", "--device", "cpu"]) == 2
    assert "cannot write" in capsys.readouterr().err


def test_a_reader_among_writers_always_sees_a_whole_file(a100):
    def write(winners):
        for _ in range(100):
            tuning.save(a100, Choice(winners), {"padding": "x" * 100_000})

    path = tuning.save(a100, EVERYTHING, {})
    writers = [threading.Thread(target=write, args=[keys]) for keys in (KEYS, [KEY])]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for writer in writers:
            writer.start()
        while True:
            assert auto() is cuda
            if not any(writer.is_alive() for writer in writers):
                break
    assert list(path.parent.iterdir()) == [path]
