"""Each check fails loudly when the private detail of torch behind it changes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import checkpoint

import packattn
from packattn import torch_private


def test_a_private_name_that_has_gone_is_named():
    with pytest.raises(ImportError, match=r"relies on torch\._C\._gone, which torch 2\.") as error:
        torch_private.lookup("_C._gone")
    assert torch.__version__ in str(error.value)


def test_a_module_is_no_longer_called_through_the_method_that_hf_overrides(monkeypatch):
    torch_private.check_module_call()
    monkeypatch.setattr(nn.Module, "__call__", lambda module, *args: module.forward(*args))
    with pytest.raises(RuntimeError, match="should call its `_call_impl`"):
        torch_private.check_module_call()


@pytest.fixture
def first_packed_block():
    """Runs a `packed` block as the first of a process, which is the one that checks torch."""

    def run():
        with packattn.packed([0, 1, 4]):
            F.scaled_dot_product_attention(*torch.zeros(3, 1, 1, 4, 16))

    torch_private.check_checkpointing.cache_clear()
    return run


def test_the_check_passes_under_the_callers_modes_and_draws_no_random_number(first_packed_block):
    state = torch.get_rng_state()
    with torch.inference_mode():
        first_packed_block()
    assert torch_private.check_checkpointing.cache_info().currsize == 1
    assert torch.equal(torch.get_rng_state(), state)


def test_function_apply_is_no_longer_on_the_python_stack(first_packed_block, monkeypatch):
    monkeypatch.setattr(torch_private, "_FUNCTION_APPLY", None)
    with pytest.raises(RuntimeError, match=r"different in torch 2\..*Function\.apply"):
        first_packed_block()


def test_a_checkpoint_no_longer_runs_its_recompute_fn(first_packed_block, monkeypatch):
    class KeepsItsFirstFunction(checkpoint._CheckpointFrame):
        def __setattr__(self, name, value):
            if name != "recompute_fn" or name not in vars(self):
                super().__setattr__(name, value)

    monkeypatch.setattr(checkpoint, "_CheckpointFrame", KeepsItsFirstFunction)
    with pytest.raises(RuntimeError, match=r"different in torch 2\..*recompute_fn"):
        first_packed_block()


def test_a_module_keeps_its_hooks_elsewhere():
    module = nn.Identity()
    del module._forward_pre_hooks
    with pytest.raises(RuntimeError, match=r"different in torch 2\..*_forward_pre_hooks"):
        torch_private.has_forward_pre_hooks(module)


def test_removing_hooks_leaves_the_others():
    calls = []
    ours, theirs = (lambda *_, name=name: calls.append(name) for name in ("ours", "theirs"))
    module = nn.Identity()
    for hook in (ours, theirs):
        module.register_forward_pre_hook(hook, with_kwargs=True)
        module.register_forward_hook(hook, always_call=True)
    torch_private.remove_forward_hooks(module, [ours])
    module(0)
    assert calls == ["theirs", "theirs"]
