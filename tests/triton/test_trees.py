"""What trees cost in the Triton kernels, and what their launches depend on."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from bench import counts
from packattn import Layout
from packattn.arguments import build_call
from packattn.backends import triton
from packattn.backends.triton import launch
from packattn.backends.triton.kernel import CachedKernel
from packattn.backends.triton.kernels.backward import attention_backward
from packattn.backends.triton.kernels.forward import attention_forward
from tests.trees import Tree, group, random_tree

pytestmark = pytest.mark.targets(only=["triton"], without=["interpreted", "gpu"])


def counted(gpu, config, layout, **options):
    gpu.launches.clear()
    config.run(config.inputs(int(layout.lengths.sum())), layout, **options)
    return counts.Counts.of(gpu.launches)


def check_cost(gpu, config):
    tree = counted(gpu, config, group(512, [64] * 8).layout())
    document = counted(gpu, config, Layout.from_lengths([1024]))
    pairs = 512 * 513 // 2 + 8 * (64 * 512 + 64 * 65 // 2)
    useful = 7 * 2 * pairs * config.heads * config.head_dim  # two GEMMs forward, and five back
    assert tree.launches <= document.launches
    assert tree.bytes_touched <= 1.15 * document.bytes_touched
    assert useful <= tree.tensor_flops <= 1.6 * useful


def test_a_group_costs_no_more_than_a_document_of_its_tokens(gpu, config):
    check_cost(gpu, config)


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (2, 2), (4, 1)])
def test_that_holds_for_other_heads(target, gpu, heads, kv_heads):
    check_cost(gpu, target.config(head_dim=128, heads=heads, kv_heads=kv_heads))


@pytest.mark.targets(slow=["triton-sm_80"])
def test_a_window_skips_the_tiles_outside_it_in_every_branch(gpu, config):
    tree = Tree([128, 448, 448, 448, 448], [-1, 0, 1, 1, 0])
    one_document = counted(gpu, config, Layout.from_lengths([tree.tokens]), window=(64, 0))
    found = counted(gpu, config, tree.layout(), window=(64, 0))
    assert 0.9 <= found.tensor_flops / one_document.tensor_flops <= 1.1


def test_a_new_tree_causes_no_new_compile(config, monkeypatch):
    def compiled():
        kernels = attention_forward, attention_backward
        return sum(len(cache[0]) for k in kernels for cache in k.device_caches.values())

    # With no specialisation key, every launch asks Triton, which compiles whatever it tells apart.
    monkeypatch.setattr(launch, "_specialisation_key", lambda *_, **__: None)
    config.run(config.inputs(5), group(3, [2]).layout())
    before = compiled()
    for tree in Tree([1], [-1]), group(16, [16] * 15), random_tree(1), random_tree(2, 33):
        config.run(config.inputs(tree.tokens), tree.layout(), window=(len(tree.parents), -1))
    assert compiled() == before > 0


def test_launches_depend_on_shapes_alone(config, monkeypatch):
    """So a CUDA graph that was captured with one tree replays with another."""

    def launches(tree):
        found = []

        def record(kernel, programs, key, stream, arguments):
            shapes = [getattr(x, "shape", x) for x in tree_leaves(arguments)]
            found.append((kernel, programs, shapes))

        monkeypatch.setattr(CachedKernel, "launch", record)
        config.run(config.inputs(3000), tree.layout())
        return found

    monkeypatch.setattr(CachedKernel, "takes_addresses", lambda *_: False)
    assert launches(group(70, [90] * 29)) == launches(random_tree(0, 30)) != []


def test_a_tree_that_passes_the_tokens_leads_to_no_access_out_of_bounds(config):
    """Its check may still be in flight. The emulator faults on such an access."""
    tree = group(5, [9]) + group(130, [40] * 50) + random_tree(3)
    whole = build_call(*config.inputs(tree.tokens)[:3], tree.layout(), window=(150, -1))
    expected = triton.forward(whole)[0]
    for tokens in 14, 100, 300:
        q, k, v = (x[:tokens].clone() for x in whole[:3])
        call = whole._replace(q=q, k=k, v=v)
        out, lse = triton.forward(call)
        triton.backward(call, out, lse, d_out=out, d_lse=None)
        assert torch.equal(out[:14], expected[:14])
