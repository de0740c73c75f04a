"""`PackedTrainer` on iterable data, and its evaluation with no padding."""

import os

import datasets
import numpy as np
import pytest
import torch
import transformers

from packattn.hf import PackedTrainer
from packattn.packing import PackedStream
from tests.hf import tiny
from tests.hf.test_trainer_resume import DOCUMENTS, flat
from tests.hf.trainers import (
    EXAMPLES,
    EXPERTS,
    LENGTHS,
    arguments,
    in_a_scratch_folder,  # noqa: F401
    packed,
    small,
    trained,
    unpacked,
    watch,
)
from tests.ranks import run_on_ranks, set_torchrun_variables

SAVING = {"save_strategy": "steps", "save_steps": 1}


def stream(rows=DOCUMENTS):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(num_shards=2)


def run(checkpoint=None, data=None, capacity=64, **options):
    """The documents of each batch."""
    args = arguments(**{"max_steps": 12, "per_device_train_batch_size": 1} | options)
    calls = watch(model := small())
    data = stream() if data is None else data
    packed(model, data, args, capacity=capacity, buffer_size=6).train(checkpoint)
    firsts = [(call["position_ids"] == 0) & (call["seq_idx"] >= 0) for call in calls]
    return [(x["input_ids"][first] - 5).tolist() for x, first in zip(calls, firsts, strict=True)]


@pytest.mark.parametrize("container", [iter, stream])
def test_a_step_that_the_data_does_not_fill_is_the_unpacked_step(container):
    args = arguments(per_device_train_batch_size=1, gradient_accumulation_steps=8)
    trainer = packed(data=container(EXAMPLES), args=args)
    torch.testing.assert_close(trained(trainer), trained(unpacked()))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_resumes_from_any_step_as_if_unbroken(workers):
    options = {"dataloader_num_workers": workers, "dataloader_persistent_workers": workers > 0}
    batches = run(**SAVING, **options)
    assert sorted(flat(batches)[:24]) == list(range(24)) and len(flat(batches)) > 24  # noqa: PT018
    epoch = next(step for step in range(12) if len(flat(batches[:step])) == 24)
    for step in (1, 4, epoch, epoch + 1):
        assert (
            run(f"out/checkpoint-{step}", output_dir=step * "a", **SAVING, **options)
            == batches[step:]
        )
    assert run("a/checkpoint-2", **options) == batches[2:]


def test_a_resume_reads_only_what_is_left():
    reads = []

    def source():
        return stream().with_format("numpy").map(lambda row: reads.append(1) or row)

    batches = run(data=source(), max_steps=6, **SAVING)
    before = len(reads)
    assert run("out/checkpoint-5", data=source(), max_steps=6) == batches[5:]
    assert len(reads) - before <= 7 < before


def test_a_checkpoint_saved_within_a_step_keeps_that_steps_documents():
    class SavesEarly(transformers.TrainerCallback):  # as `enable_jit_checkpoint` does
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                trainer._save_checkpoint(trainer.model, None)

    args = arguments(max_steps=4, per_device_train_batch_size=1)
    trainer = packed(data=stream(), args=args, capacity=64, buffer_size=6, callbacks=[SavesEarly])
    trainer.train()
    assert run("out/checkpoint-2", max_steps=4) == run(max_steps=4)[2:]


def test_slices_of_a_file_or_a_large_tensor_are_saved_alone():
    tokens = np.memmap("tokens", np.int64, "w+", shape=1 << 20)
    tokens[:100] = np.arange(100) % 50 + 5
    for whole in (tokens, torch.tensor(tokens)):
        rows = [{"input_ids": whole[start : start + 25]} for start in range(0, 100, 25)]
        batches = run(data=iter(rows), max_steps=2, **SAVING)
        assert os.path.getsize("out/checkpoint-1/packed_stream.pt") < 100_000
        assert run("out/checkpoint-1", data=iter(rows), max_steps=2) == batches[1:]


def test_a_stream_truncates_a_packed_row_as_a_list_does():
    row = {"input_ids": [5] * 30, "seq_lengths": [10, 17, 3]}
    with pytest.warns(UserWarning, match="lost 6 tokens"):
        (batch,) = packed(data=iter([row]), overlong="truncate").get_train_dataloader()
    assert batch["cu_seq_lens_q"].tolist() == [0, 10, 24]


def test_what_would_lose_documents_is_refused():
    run(max_steps=3, **SAVING)
    for changes, cause in [
        ({"capacity": 48}, "capacity=64, and cannot resume with 48"),
        ({"dataloader_num_workers": 2}, "dataloader_num_workers was 0 and is 2"),
        ({"data": stream(DOCUMENTS[::-1])}, "examples are not those"),
        ({"data": DOCUMENTS}, "train_dataset was iterable"),
    ]:
        with pytest.raises(ValueError, match=f"would repeat some documents.*{cause}"):
            run("out/checkpoint-1", **changes)
    with pytest.raises(ValueError, match="which an iterator cannot"):
        run(data=iter(DOCUMENTS), auto_find_batch_size=True)
    with pytest.raises(ValueError, match="packs a stream itself"):
        run(data=PackedStream(DOCUMENTS, 64))


def on_a_rank(rank, ranks, folder, checkpoint, workers):
    set_torchrun_variables(rank, ranks)
    os.chdir(folder)
    options = {"ddp_backend": "gloo", "capacity": 32, "dataloader_num_workers": workers}
    options |= {"dataloader_multiprocessing_context": "fork"} if workers else {}
    if checkpoint is None and not workers:
        with pytest.raises(ValueError, match="the ranks read different examples"):
            run(data=stream([{"input_ids": [5 + rank] * 32}] * 9), **options)
        losses = [
            packed(args=arguments(ddp_backend="gloo", per_device_eval_batch_size=1)).evaluate(data)
            for data in (EXAMPLES, stream(EXAMPLES))
        ]
        assert losses[0]["eval_loss"] == pytest.approx(losses[1]["eval_loss"])
    return run(checkpoint, output_dir=f"{ranks}", max_steps=9, **SAVING, **options)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_a_run_moves_from_4_ranks_to_3(tmp_path, workers):
    four = run_on_ranks(on_a_rank, 4, tmp_path, None, workers, world_size=4)
    three = run_on_ranks(on_a_rank, 3, tmp_path, "4/checkpoint-1", workers, world_size=3)
    steps = [[rank[0] for rank in four], *zip(*three, strict=True)]
    assert sorted(flat(flat(steps))[:24]) == list(range(24))


@pytest.mark.parametrize("container", [list, stream])
def test_evaluation_runs_no_padding_and_gives_a_row_for_each_example(container):
    args = {"per_device_eval_batch_size": 4}
    calls = watch(model := small())
    ours = packed(model, args=arguments(**args)).predict(container(EXAMPLES))
    theirs = unpacked(args=arguments(**args)).predict(container(EXAMPLES))
    assert [call["input_ids"].shape for call in calls] == [(1, 41), (1, 27)]
    assert ours.metrics["test_loss"] == pytest.approx(theirs.metrics["test_loss"])
    assert ours.predictions.shape == (len(LENGTHS), max(LENGTHS), tiny.VOCABULARY)
    np.testing.assert_array_equal(ours.label_ids[:, 1:], theirs.label_ids[:, 1:])
    real = theirs.label_ids != -100
    np.testing.assert_allclose(ours.predictions[real], theirs.predictions[real], atol=1e-5)


def test_a_subclass_that_reads_the_rows_still_gets_them():
    class Counting(PackedTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            lengths.extend(inputs["attention_mask"].sum(1).tolist())
            return super().compute_loss(model, inputs, *args, **kwargs)

    lengths = []
    Counting(small(), arguments(), capacity=24).evaluate(EXAMPLES)
    assert lengths == LENGTHS


def test_every_output_with_a_value_for_each_token_returns_to_its_row():
    def outputs(make, attention):
        trainer = make(small("mixtral", attention, output_hidden_states=True, **EXPERTS))
        batch = next(iter(trainer.get_test_dataloader(EXAMPLES)))
        loss, values, _ = trainer.prediction_step(trainer.model.eval(), batch, False)
        real = batch["attention_mask"].bool()
        aux_loss, logits, hidden, (router,) = values
        return loss, aux_loss, logits[real], hidden[-1][real], router[real.flatten()]

    torch.testing.assert_close(outputs(packed, "packattn"), outputs(unpacked, "eager"))
