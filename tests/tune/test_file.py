"""The file that `packattn tune` saves, and what `auto` and `triton` make of it."""

import json
import threading
import warnings

import pytest
import torch

from packattn import backends
from packattn.arguments import build_call
from packattn.backends import cuda, triton, tuning
from packattn.backends.triton import tiles
from packattn.backends.triton.grids import grids_for
from packattn.backends.tuning import FORMS, Choice, Form
from packattn.cli import main

FORM = Form(torch.bfloat16, 64, True)
TABLE = tiles.plan_for("sm_80", 2, 64)
PLAN = TABLE._replace(forward=tiles.alternatives(TABLE.forward)[0])
EVERYTHING = Choice(frozenset(FORMS), {64: PLAN})


def auto(form=FORM, **options):
    """The backend that a new process would take."""
    tuning.load.cache_clear()
    q, k = (torch.zeros(4, heads, form.dim, dtype=form.dtype) for heads in (1 + form.grouped, 1))
    return backends.choose(build_call(q, k, k, [0, 4], **options))


def test_auto_takes_cuda_only_for_the_forms_that_it_won(a100):
    assert auto() is triton
    tuning.save(a100, Choice([FORM]), {})
    assert [form for form in FORMS if auto(form) is cuda] == [FORM]
    assert auto(softcap=1.0) is triton


def test_a_result_for_another_model_does_not_count(a100):
    tuning.save(a100._replace(name="NVIDIA A30"), EVERYTHING, {})
    assert auto() is triton


def test_a_result_in_the_repository_counts_until_the_user_has_one(a100):
    tuning.save(a100, EVERYTHING, {}).parent.rename(tuning.KEPT)
    assert auto() is cuda
    tuning.save(a100, Choice(), {})
    assert auto() is triton


def test_a_result_does_not_outlive_the_extension(a100, monkeypatch):
    tuning.save(a100, EVERYTHING, {})
    with monkeypatch.context() as patch:
        patch.setattr(cuda.extension, "why_missing", lambda: "its kernels are not built")
        assert auto() is triton


def test_saved_tiles_serve_their_head_dim_in_16_bits_whatever_the_pack(a100):
    def forward_tiles(dtype, dim, tokens=100, slots=3):
        shape = torch.Size([tokens, 2, dim])
        grids = grids_for(a100, dtype, shape, shape, dim, slots, False, -1, 0, False)
        return grids.launches[-1].kernel.tiles

    tuning.save(a100, Choice(plans={64: PLAN}), {})
    assert forward_tiles(torch.bfloat16, 64) == PLAN.forward != TABLE.forward
    assert forward_tiles(torch.float16, 64, tokens=100_000, slots=1) == PLAN.forward
    for dtype, dim in (torch.float32, 64), (torch.bfloat16, 48), (torch.bfloat16, 128):
        assert forward_tiles(dtype, dim) == tiles.plan_for("sm_80", dtype.itemsize, dim).forward


def test_a_file_with_no_tiles_as_the_first_release_wrote_it(a100):
    record = {"format": "packattn-tuning", "version": 1, "gpu": a100.name, "arch": "sm_80"}
    record |= {"kernels": cuda.extension.load().SOURCE_DIGEST, "evidence": {}}
    record["cuda"] = ["bfloat16, head size 64, grouped heads"]
    tuning.save(a100, Choice(), {}).write_text(json.dumps(record))
    assert tuning.load(a100) == Choice({FORM})


def edited(**fields):
    return lambda text: json.dumps(json.loads(text) | fields).encode()


DAMAGE = {
    "empty": lambda text: b"",
    "cut short": lambda text: text[: len(text) // 2],
    "binary": lambda text: b"\xff\xfe\x00\x9f\x80",
    "deep": lambda text: b"[" * 100_000,
    "a list": lambda text: b"[]",
    "no list of forms": edited(cuda=7),
    "a later version": edited(version=tuning.VERSION + 1),
    "other kernels": edited(kernels="0" * 16),
    "another Triton": edited(triton_kernels="0" * 16),
    "no plans": edited(triton_tiles=[7]),
    "half a plan": edited(triton_tiles={"64": {"forward": PLAN.forward}}),
    "tiles that were never tried": edited(
        triton_tiles={"64": PLAN._replace(forward=PLAN.forward._replace(step=48))._asdict()}
    ),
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
    writers = [threading.Thread(target=write, args=[forms]) for forms in (FORMS, [FORM])]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for writer in writers:
            writer.start()
        while True:
            assert auto() is cuda
            if not any(writer.is_alive() for writer in writers):
                break
    assert list(path.parent.iterdir()) == [path]
