"""The work that the compiled Triton kernels do, counted on the emulator."""

import pytest
import torch

from bench import counts
from packattn import Layout
from packattn.backend_checks import accuracy
from packattn.backends.triton import launch
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.forward import attention_forward
from packattn.bench.case import Case
from packattn.bench.workloads import draw

pytestmark = pytest.mark.targets(only=["triton"], without=["interpreted", "gpu"])
DTYPES = {1: torch.float16, 4: torch.bfloat16}  # by group: those that other tests compile anyway


def counted(gpu, config, lengths, **options):
    gpu.launches.clear()
    config.run(config.inputs(sum(lengths)), Layout.from_lengths(lengths), **options)
    return counts.Counts.of(gpu.launches)


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize(("workload", "most_flops"), [("gsm8k", 2.6), ("sst2", 6.5)])
def test_short_documents_stay_near_the_floor(
    target, gpu, workload, most_flops, group, shrink_cache
):
    """As in a large model, whose packs do not fit L2 and whose short documents are not split."""
    shrink_cache(1)
    kv_heads, tokens = (1, 4096) if group == 1 else (8, 1024)
    config = target.config(DTYPES[group], 128, heads=group * kv_heads, kv_heads=kv_heads)
    lengths = draw(workload, tokens)
    found = counted(gpu, config, lengths)
    case = Case(
        workload, lengths, heads=config.heads, kv_heads=kv_heads, head_dim=128, dtype=config.dtype,
        device=None,
    )  # fmt: skip
    least_bytes, useful = counts.floor(case)
    assert least_bytes <= found.bytes_touched <= 1.1 * least_bytes
    assert useful <= found.tensor_flops <= most_flops * useful
    assert found.launches == (5 if group == 1 else 3)


def test_a_window_skips_the_tiles_outside_it(gpu, config):
    whole = counted(gpu, config, [4096]).tensor_flops
    assert 0 < counted(gpu, config, [4096], window=(128, 0)).tensor_flops <= whole / 5


def test_work_follows_the_real_tiles(gpu, config):
    """One long document does not make short ones cost more, as a grid sized by max_seqlen would."""
    long, short = counted(gpu, config, [1024]), counted(gpu, config, [4] * 250)
    both = counted(gpu, config, [4] * 250 + [1024])
    assert both.tensor_flops == long.tensor_flops + short.tensor_flops > 0
    assert both.instructions <= 1.1 * (long.instructions + short.instructions)


def test_new_lengths_cause_no_new_compile(config, monkeypatch):
    def compiled():
        kernels = attention_forward, attention_backward
        return sum(len(cache[0]) for k in kernels for cache in k.device_caches.values())

    # With no specialisation key, every launch asks Triton, which compiles whatever it tells apart.
    monkeypatch.setattr(launch, "_specialisation_key", lambda *_, **__: None)
    accuracy.check(config, [0, 3, 10], 10)
    before = compiled()
    for lengths in [1], [16], [16] * 16, [17, 0, 200], [1] * 33:
        accuracy.check(config, Layout.from_lengths(lengths), sum(lengths), window=(len(lengths), 0))
    accuracy.check(config._replace(heads=32, kv_heads=16), Layout.from_segment_ids([0, 1, 1]), 3)
    assert compiled() == before > 0
