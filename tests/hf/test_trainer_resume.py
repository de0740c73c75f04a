"""A resumed run sees each document once an epoch, or does not start."""

import json
import os
import shutil
from pathlib import Path

import datasets
import pytest

from packattn.hf import trainer_data
from tests.hf.trainers import (
    arguments,
    in_a_scratch_folder,  # noqa: F401
    packed,
    small,
    watch,
)
from tests.ranks import run_on_ranks, set_torchrun_variables

# Each is known by its tokens. They make eight packs of 64.
DOCUMENTS = [{"input_ids": [5 + index] * (9 + index * 7 % 24)} for index in range(24)]
STATE = "PackedSamplerState"


def run(checkpoint=None, data=DOCUMENTS, capacity=64, **options):
    """The documents of each batch."""
    epoch = {"max_steps": -1, "num_train_epochs": 1, "per_device_train_batch_size": 2}
    calls = watch(model := small())
    packed(model, data, arguments(**epoch | options), capacity=capacity).train(checkpoint)
    return [
        (call["input_ids"][(call["position_ids"] == 0) & (call["seq_idx"] >= 0)] - 5).tolist()
        for call in calls
    ]


def flat(batches):
    return [document for batch in batches for document in batch]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The checkpoints of one epoch, and its batches."""
    folder = tmp_path_factory.mktemp("run")
    batches = run(output_dir=folder, save_strategy="steps", save_steps=1)
    assert (len(batches), sorted(flat(batches))) == (4, list(range(24)))
    return folder, batches


def with_state(checkpoint, state):
    """A copy with another sampler state, or with none, as packattn 0.1.0 wrote it."""
    file = Path(shutil.copytree(checkpoint, "copy"), "trainer_state.json")
    progress = json.loads(file.read_text())
    assert progress["stateful_callbacks"].pop(STATE)["version"] == 1
    progress["stateful_callbacks"] |= {STATE: state} if state else {}
    file.write_text(json.dumps(progress))
    return "copy"


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"restore_callback_states_from_checkpoint": True, "save_strategy": "epoch"},
        {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2},
        {"seed": 7, "data_seed": 42},
    ],
)
def test_the_rest_of_the_epoch_follows(saved, options):
    folder, batches = saved
    assert flat(run(folder / "checkpoint-2", **options)) == flat(batches[2:])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"capacity": 48}, "capacity was 64 and is 48"),
        ({"capacity": 66}, "capacity was 64 and is 66"),  # as many packs, but other ones
        ({"seed": 7}, "seed was 42 and is 7"),
        ({"capacity": 48, "per_device_train_batch_size": 1}, "capacity was 64 and is 48"),
        ({"data": DOCUMENTS[1:]}, "train_dataset was"),
        ({"data": [{"input_ids": [5] * len(x["input_ids"])} for x in DOCUMENTS]}, "train_dataset"),
    ],
)
def test_a_change_that_would_repeat_documents_is_named(saved, change, cause):
    with pytest.raises(ValueError, match=f"would repeat some documents and skip others: {cause}"):
        run(saved[0] / "checkpoint-2", **change)


@pytest.mark.parametrize(("rows", "accumulation"), [(1, 1), (1, 4), (3, 1), (2, 2)])
def test_the_batch_size_may_change_and_the_run_resume_again(saved, rows, accumulation):
    folder, batches = saved
    options = {"per_device_train_batch_size": rows, "gradient_accumulation_steps": accumulation}
    options |= {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": 1}
    seen = flat(run(folder / "checkpoint-1", **options))
    left = len(flat(batches[1:]))
    assert (seen[:left], sorted(seen[left:])) == (flat(batches[1:]), list(range(24)))
    last = max(Path("out").glob("checkpoint-*"), key=lambda path: int(path.name[11:]))
    progress = json.loads((last / "trainer_state.json").read_text())
    assert (progress["epoch"], progress["global_step"]) == (2, progress["max_steps"])

    again = flat(run("out/checkpoint-2", **options))
    step = packed(data=DOCUMENTS, capacity=64).get_train_dataloader().batch_sampler.packs
    assert again == seen[len(flat(step[2 : 2 + rows * accumulation])) :]


def test_the_last_checkpoint_is_checked_too(saved):
    with pytest.raises(ValueError, match="capacity was 64 and is 48"):
        run(True, output_dir=saved[0], capacity=48)


def test_between_epochs_the_packs_may_change(saved):
    batches = run(saved[0] / "checkpoint-4", num_train_epochs=2, seed=7)
    assert sorted(flat(batches)) == list(range(24))


def test_ignore_data_skip_starts_the_epoch_again(saved):
    batches = run(saved[0] / "checkpoint-2", capacity=48, ignore_data_skip=True)
    assert 0 < len(flat(batches)) == len(set(flat(batches)))


def test_a_state_of_version_1_resumes(saved):
    """Users' checkpoints hold this, so never edit it."""
    sampler = {"version": 1, "digest": "5336664dcbf300ef", "epoch": 0, "step": 2, "world_size": 1}
    settings = {"capacity": 64, "overlong": "error", "seed": 42, "world_size": 1}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}
    settings |= {"train_dataset": "4c8908a5cd34af93"}
    state = {"version": 1, "sampler": sampler, "settings": settings, "counts_padding": False}
    batches = run(with_state(saved[0] / "checkpoint-2", state))
    assert batches == [[13, 6, 0, 19, 12, 5], [22, 15, 1, 14, 17, 10]]


def test_a_newer_state_is_refused(saved):
    with pytest.raises(ValueError, match=r"version 2.*Upgrade packattn"):
        run(with_state(saved[0] / "checkpoint-2", {"version": 2}))


def test_a_checkpoint_with_no_state_resumes_and_is_checked_as_far_as_it_can_be(saved):
    folder, batches = saved
    old = with_state(folder / "checkpoint-2", None)
    with pytest.warns(UserWarning, match="holds no sampler state"):
        assert run(old, save_strategy="steps", save_steps=1) == batches[2:]
    assert run("out/checkpoint-3") == batches[3:]
    with pytest.raises(ValueError, match="would repeat some documents"):
        run(old, capacity=48)


def test_a_run_that_took_padding_for_tokens_keeps_its_packs(monkeypatch):
    rows = [[5 + index] * 3 + [0] * 29 for index in range(8)]
    data = datasets.Dataset.from_dict(
        {"input_ids": rows, "attention_mask": [[1] * 3 + [0] * 29] * 8}
    )
    options = {"data": data, "per_device_train_batch_size": 1, "save_strategy": "steps"}
    with monkeypatch.context() as patch:
        patch.setattr(trainer_data.ExampleReader, "lengths", lambda *_: [32] * 8)
        batches = run(**options, save_steps=1, output_dir="old")
    with pytest.warns(UserWarning, match="holds no sampler state"):
        assert run(with_state("old/checkpoint-1", None), **options, save_steps=1) == batches[1:]
    assert run("out/checkpoint-3", **options) == batches[3:]


def on_a_rank(rank, ranks, folder, checkpoint):
    set_torchrun_variables(rank, ranks)
    os.chdir(folder)
    options = {"ddp_backend": "gloo", "per_device_train_batch_size": 1, "capacity": 32}
    return run(checkpoint, output_dir=f"{ranks}", save_strategy="steps", save_steps=1, **options)


@pytest.mark.slow
def test_a_run_moves_from_4_ranks_to_3_and_to_1(tmp_path):
    four = run_on_ranks(on_a_rank, 4, tmp_path, None, world_size=4)
    three = run_on_ranks(on_a_rank, 3, tmp_path, "4/checkpoint-2", world_size=3)
    one = run("3/checkpoint-3", capacity=32)
    before = [batch for rank in four for batch in rank[:2]]
    for after in flat(three), [rank[0] for rank in three] + one:
        assert sorted(flat(before + after)) == list(range(24))
