"""`packattn.compat` against the functions that it stands in for."""

import pytest
import torch
from torch.nn.attention import varlen

from packattn import compat

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="the peers need a GPU")


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(300, 3, 4, 64, dtype=torch.float16, device="cuda", requires_grad=True)


@pytest.fixture
def offsets():
    return torch.tensor([0, 1, 70, 300], dtype=torch.int32, device="cuda")


def assert_agree(call, ours, theirs, leaf):
    """`call` returns the output and the LSE first. Each side rounds to float16 a few times."""

    def results(function):
        out, lse = call(function)[:2]
        return out, lse, torch.autograd.grad(out, leaf, out.detach().cos())

    torch.testing.assert_close(results(ours), results(theirs), rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "options", [{}, {"causal": True}, {"window_size": (20, 3)}, {"softcap": 2.0}, "alibi"], ids=str
)
@pytest.mark.parametrize("name", ["", "_varlen", "_varlen_qkvpacked", "_varlen_kvpacked"])
def test_flash_attn(qkv, offsets, name, options):
    flash_attn = pytest.importorskip("flash_attn.flash_attn_interface")
    if options == "alibi":
        options = {"alibi_slopes": torch.rand(4, device="cuda")}
    arguments = {
        "": qkv.unflatten(0, (2, 150)).unbind(2),
        "_varlen": (*qkv.unbind(1), offsets, offsets, 230, 230),
        "_varlen_qkvpacked": (qkv, offsets, 230),
        "_varlen_kvpacked": (qkv[:, 0], qkv[:, 1:], offsets, offsets, 230, 230),
    }[name]
    functions = (getattr(module, f"flash_attn{name}_func") for module in (compat, flash_attn))
    assert_agree(lambda f: f(*arguments, return_attn_probs=True, **options), *functions, qkv)


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (20, 0)], ids=str)
def test_varlen_attn(qkv, offsets, window):
    arguments = (*qkv.unbind(1), offsets, offsets, 230, 230)
    options = {"window_size": window, "return_aux": varlen.AuxRequest(lse=True)}
    assert_agree(lambda f: f(*arguments, **options), compat.varlen_attn, varlen.varlen_attn, qkv)
